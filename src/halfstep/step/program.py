"""The policy of a training step: the order of its passes, when to retry, and what to keep."""

import contextlib
import functools
import math
from collections.abc import Iterator

from halfstep.core import machine
from halfstep.core.sam import SAM, stride
from halfstep.core.settings import StepOptions
from halfstep.core.state import Scalar, select
from halfstep.step.engine import Batch, Differentiate, Engine, Logs, Pass, Snapshot, Updater

SCALER_LOGS = ("loss_scale", "skipped_steps")
APPLIED = "applied"  # A log for the healer, which takes it out again.


def run_step(engine: Engine, updater: Updater, options: StepOptions, batch: Batch) -> Logs:
    """Train on one batch: apply it, at a lower scale if need be, or else change nothing.

    With `heal`, the host waits for each step anyway, so retries are left to `healing.Healer`.
    """
    differentiate, before = _differentiation(engine, options), engine.snapshot()

    def attempt(count: Scalar) -> tuple[Scalar, Logs]:
        # Even the first attempt is made inside a compiled loop, so that the model is compiled once.
        # There `count` is a tensor, and restoring what has not changed yet does no harm.
        if (retrying := count > 0) is not False:
            engine.restore(before)
            lowered = machine.begin_retry(updater.xp, updater.rule, state := updater.state)
            updater.state = select(updater.xp, retrying, lowered, state)
        engine.begin_attempt()
        with _recovering(engine, before):
            result = differentiate(batch)
        if result.gradients is not None:
            update(updater, result)
        state = updater.state
        logs = engine.commit(before, result, machine.was_applied(state))
        logs |= zip(SCALER_LOGS, (state.scale, state.skipped), strict=True)
        if options.heal:
            logs[APPLIED] = machine.was_applied(state)
            engine.revoke_unless(logs[APPLIED], before)
        return machine.can_retry(state) & (count < options.retries), logs

    return engine.loop(attempt) if options.retries and not options.heal else attempt(0)[1]


def update(updater: Updater, result: Pass) -> None:
    """Apply or skip the gradients of a pass, and move the scale."""
    observation, state = updater.observe(result), updater.state
    if result.overflowed is not False:
        norm = updater.xp.where(result.overflowed, math.inf, observation.norm)
        observation = observation._replace(norm=norm)
    updater.apply(result, observation, machine.accepts(state.scale, observation))
    updater.state = updater.advance(state, observation)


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
    sam, steps = options.sam, options.accumulation_steps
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
    try:
        yield
    except BaseException:
        engine.recover(before)
        raise
