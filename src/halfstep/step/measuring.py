"""Two quick passes that tell how far float16 is from its reference. They watch no layer."""

import functools
import math
from typing import NamedTuple

from halfstep._errors import NotFloat16Error, is_out_of_memory
from halfstep.diagnosis import ranges
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.plan import ALL_RESCALED, Plan
from halfstep.diagnosis.ranges import Range
from halfstep.diagnosis.runs import ReferenceRun, Runs
from halfstep.diagnosis.trace import Trace
from halfstep.step.messages import describe_error
from halfstep.step.repeatable import RepeatableCall, in_pieces

_LOWER_SCALE_BY = 32.0
_LOWEST_SCALE = 2.0**-24  # A retry may go far below 1, and be applied there with little left.


class Gap(NamedTuple):
    """Between float16 and the reference: in the gradients or, if there are none, in the result."""

    error: float  # Relative to the reference's size.
    distance: float  # Absolute.
    peak: float  # The largest value that float16 had to hold in the forward pass.


class Measurement(NamedTuple):
    """The worst that any rank saw."""

    gap: Gap | None = None  # `None` unless both passes were finite.
    loss: float | None = None  # The size of the reference's, if it was finite.
    pieces: int = 1  # Of each micro-batch, for the passes to fit in memory.
    error: str | None = None  # What kept the reference from being run.
    is_float16: bool = True
    lacks_memory: bool = False  # Whether that is the `error`.
    unrepeatable: str | None = None  # Why a pass could not be taken back, and so none was made.


def measure(
    call: RepeatableCall, scale: float, pieces: int, may_be_rough: bool = False
) -> Measurement:
    """Run the batch both ways, and leave everything as it was.

    Args:
        call: The model with its batch.
        scale: The highest loss scale to use.
        pieces: Into how many to split each micro-batch at first.
        may_be_rough: Whether one micro-batch will do, and `full_range` where float32 is slow.
    """
    unrepeatable = next(filter(None, call.gather(call.why_unrepeatable())), None)
    if unrepeatable:
        return Measurement(unrepeatable=unrepeatable)
    try:
        own = _within_memory(call, scale, pieces, may_be_rough)
    except NotFloat16Error:
        own = Measurement(is_float16=False)
    except Exception as error:  # The user's code may raise anything. The caller tells of it.
        own = Measurement(error=describe_error(error), lacks_memory=is_out_of_memory(error))
    return _worst(call.gather(own))


def _within_memory(
    call: RepeatableCall, scale: float, pieces: int, may_be_rough: bool
) -> Measurement:
    """If float32 does not fit in any number of pieces, `full_range` is the reference."""
    against = functools.partial(_measure, call, scale, may_be_rough)
    try:
        return in_pieces(functools.partial(against, None), pieces)[0]
    except Exception as error:  # Frameworks share no class for running out of memory.
        if not is_out_of_memory(error):
            raise
    return in_pieces(functools.partial(against, ALL_RESCALED), pieces)[0]


def _measure(
    call: RepeatableCall, scale: float, may_be_rough: bool, stand_in: Plan | None, pieces: int
) -> Measurement:
    probe = call.probe()
    batches = call.micro_batches(pieces)
    probe.build(batches[0])
    if not probe.computes_in_float16(batches[0]):
        return Measurement(is_float16=False)
    runs = Runs(probe)
    if may_be_rough and probe.float32_is_slow:
        stand_in = ALL_RESCALED
    measurements = []
    for batch in batches[:1] if may_be_rough else batches:
        run_reference = functools.partial(
            runs.reference, batch, probe.has_loss, watching=False, stand_in=stand_in
        )
        reference = call.together(run_reference)
        full = reference.full
        if any(call.gather(full.result_broken or full.gradients_broken)):
            return Measurement(pieces=pieces)
        half = _in_float16(call, runs, reference, scale)
        gap = None if half is None else _gap(full, half)
        loss = None if full.loss is None else abs(full.loss)
        measurements.append(Measurement(gap, loss, pieces))
    return _worst(measurements)


def _in_float16(
    call: RepeatableCall, runs: Runs, reference: ReferenceRun, scale: float
) -> Trace | None:
    """The pass at a scale that the gradients fit, or `None` if it fails on some rank."""
    gradients = reference.full.weight_gradients.values()
    largest = max((gradient.peak for gradient in gradients), default=0.0)
    scale = min(scale, Window.keeping_finite(largest).scale)
    scale = min(call.gather(scale))
    while True:
        try:
            half = call.together(functools.partial(runs.repeat, reference, Plan(), scale))
        except Exception as error:  # The call itself is going to raise it, and be healed then.
            if is_out_of_memory(error):
                raise
            return None
        if any(call.gather(half.result_broken)):
            return None
        if not any(call.gather(half.gradients_broken)):
            return half
        if scale <= _LOWEST_SCALE:
            return None
        scale /= _LOWER_SCALE_BY


def _gap(full: Trace, half: Trace) -> Gap:
    pairs: list[tuple[Range, Range]]
    if full.weight_gradients:
        keys = [key for key in full.weight_gradients if key in half.weight_gradients]
        pairs = [(half.weight_gradients[key], full.weight_gradients[key]) for key in keys]
        distance, size = ranges.distance_and_size(pairs, half.scale)
    elif full.loss is not None and half.loss is not None:
        distance = abs(half.loss - full.loss)
        size = abs(full.loss)
    else:
        pairs = list(zip(half.outputs, full.outputs, strict=False))
        distance, size = ranges.distance_and_size(pairs)
    error = distance / size if size and math.isfinite(size) else 0.0
    return Gap(error, distance, half.float16_peak)


def _worst(measurements: list[Measurement]) -> Measurement:
    gaps = [each.gap for each in measurements if each.gap is not None]
    gap = None
    if len(gaps) == len(measurements):
        furthest = max(gaps, key=lambda each: each.error)
        gap = furthest._replace(peak=max(each.peak for each in gaps))
    return Measurement(
        gap=gap,
        loss=max((each.loss for each in measurements if each.loss is not None), default=None),
        pieces=max(each.pieces for each in measurements),
        error=next((each.error for each in measurements if each.error), None),
        is_float16=all(each.is_float16 for each in measurements),
        lacks_memory=any(each.lacks_memory for each in measurements),
    )
