"""Checks that need no pass through the whole model: of its inputs, weights and epsilons."""

import dataclasses
import enum
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from halfstep.diagnosis import blame, hints, lines
from halfstep.diagnosis.findings import Finding
from halfstep.diagnosis.ranges import ROUNDS_TO_ZERO
from halfstep.diagnosis.trace import Batch, Layer, Probe, Weight


def check_inputs(probe: Probe, batch: Batch) -> Iterator[Finding]:
    """Find the arrays of a batch that hold NaN, or an infinity that is not a mask."""
    for index, array in enumerate(probe.inputs(batch)):
        if probe.meter.measure(array).broken:
            count = probe.meter.count_not_finite(array)
            shape = tuple(array.shape)
            detail = f"Array {index} of the batch, of shape {shape}, holds {count} NaN or inf."
            yield Finding("bad_input", None, detail)


def check_weights(weights: Iterable[Weight]) -> Iterator[Finding]:
    """Find the weights that are not finite, and the trainable ones that are stored in float16."""
    for weight in weights:
        # Other buffers may hold inf on purpose: a mask, or the least value seen so far.
        must_be_finite = weight.trainable or weight.is_statistic
        ends = [weight.values.min(initial=0), weight.values.max(initial=0)]
        if np.isnan(ends).any() or (must_be_finite and np.isinf(ends).any()):
            yield Finding("bad_weights", weight.path, f"{weight.name!r} holds NaN or inf.")
        elif weight.trainable and weight.values.dtype == np.float16:
            yield Finding("float16_weights", weight.path, f"{weight.name!r} is stored in float16.")


class _OnZeros(enum.Enum):
    """How a layer fared on an input of zeros."""

    FAILS = enum.auto()  # In float16 only.
    UNHARMED = enum.auto()
    RAISES = enum.auto()
    NOT_RUN = enum.auto()  # It was never called, or not with just one tensor.


@dataclasses.dataclass
class EpsilonCheck:
    """What `check_epsilons` found.

    Attributes:
        findings: One for each layer that fails on zeros in float16.
        harmless: The layers whose epsilon is zero in float16, but which work on zeros.
        untried: The layers that raised an error on zeros, or have such an epsilon and were not run.
    """

    findings: list[Finding] = dataclasses.field(default_factory=list)
    harmless: list[str] = dataclasses.field(default_factory=list)
    untried: list[str] = dataclasses.field(default_factory=list)

    def notes(self) -> Iterator[str]:
        """Sentences about the layers that gave no finding."""
        if self.harmless:
            yield (
                f"{len(self.harmless)} layer(s), from {self.harmless[0]} on, have an epsilon that "
                "would be zero in float16, but were not harmed by it."
            )
        if self.untried:
            yield (
                f"{len(self.untried)} layer(s), from {self.untried[0]} on, could not be run on "
                "zeros alone, so they were not checked for a constant that is zero in float16."
            )


def check_epsilons(probe: Probe, float16_layers: Collection[str]) -> EpsilonCheck:
    """Try layers on zeros, where an epsilon is all that stands before NaN.

    Of `float16_layers`, it tries the leaves that have a tiny epsilon, and those that the user
    wrote, whose constants cannot be seen.
    """
    check = EpsilonCheck()
    known: dict[tuple[str, float | None], _OnZeros] = {}  # For tiny epsilons, by kind and epsilon.
    for path, layer in probe.layers.items():
        is_tiny = _has_tiny_epsilon(layer)
        is_suspect = is_tiny or layer.code is not None
        if not (is_suspect and layer.is_leaf and path in float16_layers):
            continue

        outcome = known.get((layer.kind, layer.epsilon)) or _try_on_zeros(probe, layer)
        if is_tiny and outcome in (_OnZeros.FAILS, _OnZeros.UNHARMED):
            known[layer.kind, layer.epsilon] = outcome

        if outcome is _OnZeros.FAILS:
            check.findings.append(_epsilon_finding(layer))
        elif is_tiny and outcome is _OnZeros.UNHARMED:
            check.harmless.append(path)
        elif is_tiny or outcome is _OnZeros.RAISES:
            check.untried.append(path)
    return check


def _has_tiny_epsilon(layer: Layer) -> bool:
    return layer.epsilon is not None and layer.epsilon <= ROUNDS_TO_ZERO


def _try_on_zeros(probe: Probe, layer: Layer) -> _OnZeros:
    """Run the layer on zeros in both precisions, and see whether float16 alone goes wrong."""
    try:
        half = probe.on_zeros(layer.path, half=True)
        full = probe.on_zeros(layer.path, half=False)
    except Exception as error:  # A layer may refuse zeros, or need arguments that it was not given.
        if not blame.is_models_fault(error):
            raise
        return _OnZeros.RAISES
    if half is None or full is None:
        return _OnZeros.NOT_RUN
    if full.broken:  # No epsilon guards it in float32 either.
        return _OnZeros.UNHARMED
    gains_minus_inf = half.masked_inf and not full.masked_inf
    vanishes = _has_tiny_epsilon(layer) and half.peak == 0 and full.peak > 0
    if half.broken or gains_minus_inf or vanishes:
        return _OnZeros.FAILS
    return _OnZeros.UNHARMED


def _epsilon_finding(layer: Layer) -> Finding:
    subject = "A small constant in it"
    if _has_tiny_epsilon(layer):
        subject = f"Its epsilon, {layer.epsilon:g},"
    detail = f"{subject} is zero in float16, so it fails on an input of zeros."
    own_lines = list(lines.of(layer.code))
    hint = hints.for_epsilon(own_lines)
    hint = hint or hints.for_named_epsilon(own_lines, lines.numbers_in_reach(layer.code))
    return Finding("epsilon", layer.path, detail + hint)
