"""The policy of a training step: the order of its passes, when to retry, and what to keep."""

import contextlib
import functools
import math
from collections.abc import Iterator

from halfstep.core import machine
from halfstep.core.sam import SAM, stride
from halfstep.core.settings import StepOptions
from halfstep.core.state import HOST, Scalar, State, select
from halfstep.step.engine import (
    Batch,
    Differentiate,
    Engine,
    Logs,
    Pass,
    Snapshot,
    StepResult,
    Updater,
)


def run_step(
    engine: Engine,
    updater: Updater,
    options: StepOptions,
    batch: Batch,
    *,
    before: Snapshot = None,
    first: Pass | None = None,
) -> StepResult:
    """Train on one batch: apply it, at a lower scale if need be, or else change nothing.

    A batch that is skipped has used up its random draws, as one that is applied has.

    Args:
        engine: The model with its loss.
        updater: The optimizer with its scale.
        options: What the step does beyond scaling.
        batch: What the engine is given.
        before: The engine's snapshot at the start of the step, if the caller has taken it.
        first: The first pass, if someone else's loop has made it already.
    """
    differentiate = _differentiation(engine, options)
    retries = options.most_retries(updater.rule)
    before = engine.snapshot() if before is None else before

    def make_pass() -> Pass:
        engine.begin_attempt()
        with _recovering(engine, before):
            return differentiate(batch)

    def update(result: Pass) -> None:
        if result.gradients is not None:
            updater.update(result)

    def commit(result: Pass) -> Logs:
        return engine.commit(before, result, updater.was_applied()) | updater.logs()

    if not retries:
        result = make_pass() if first is None else first
        update(result)
        logs = commit(result)
        return StepResult(updater.was_applied(), logs)

    start = updater.state

    def attempt(count: Scalar) -> tuple[Scalar, Logs]:
        # Even the first attempt is made inside a compiled loop, so that the model is compiled once.
        # There `is_retry` is a tensor, and restoring what has not changed yet does no harm.
        is_retry = count > 0
        may_be_retry = is_retry is not False
        if may_be_retry:
            engine.restore(before)
            _lower_scale_if(is_retry, updater)
        scale = updater.state.scale
        result = make_pass() if first is None or may_be_retry else first
        update(result)
        state = updater.state
        again = machine.can_retry(state) & (count < retries)
        if may_be_retry:
            xp = updater.xp
            settled = machine.after_retries(xp, updater.rule, start, state, scale)
            updater.state = select(xp, is_retry & xp.logical_not(again), settled, state)
        return again, commit(result)

    with _undoing_retries(updater, start):
        logs = engine.loop(attempt)
    return StepResult(updater.was_applied(), logs)


def _lower_scale_if(is_retry: Scalar, updater: Updater) -> None:
    state = updater.state
    lowered = machine.begin_retry(updater.xp, updater.rule, state)
    updater.state = select(updater.xp, is_retry, lowered, state)


@contextlib.contextmanager
def _undoing_retries(updater: Updater, start: State) -> Iterator[None]:
    """After an exception, leave no scale behind that was lowered only for a retry."""
    try:
        yield
    except BaseException:
        if updater.xp is HOST and updater.state.applied == start.applied:
            updater.state = start
        raise


def sharpness_aware(engine: Engine, sam: SAM, differentiate: Differentiate, batch: Batch) -> Pass:
    """The gradients from `rho` uphill, with the logs, statistics and metrics of the first pass."""
    before = engine.snapshot()
    with _recovering(engine, before):
        first = engine.look_ahead(differentiate, batch)
        if first.gradients is None:
            return first
        after_first = engine.snapshot()
        squares, lifted_squares = engine.sam_squares(sam, first.gradients)
        finite = squares < math.inf
        step = stride(engine.xp, sam, squares, lifted_squares)
        with engine.uphill(sam, first.gradients, step, finite):
            engine.restore(before)
            second = differentiate(batch)
        engine.restore(after_first)
    first = first._replace(overflowed=engine.xp.logical_not(finite))
    return first.plus(second, second.gradients, first.logs)


def _differentiation(engine: Engine, options: StepOptions) -> Differentiate:
    """Nest SAM and accumulation around the engine's plain pass."""
    sam = options.sam
    steps = options.accumulation_steps
    differentiate: Differentiate = engine.gradients
    if sam and sam.per_micro_batch:
        differentiate = functools.partial(sharpness_aware, engine, sam, differentiate)
    if steps > 1:
        differentiate = functools.partial(engine.accumulate, differentiate, steps)
    if sam and not sam.per_micro_batch:
        differentiate = functools.partial(sharpness_aware, engine, sam, differentiate)
    return differentiate


@contextlib.contextmanager
def _recovering(engine: Engine, before: Snapshot) -> Iterator[None]:
    """After an exception, put the model back as it was."""
    try:
        yield
    except BaseException:
        engine.recover(before)
        raise
