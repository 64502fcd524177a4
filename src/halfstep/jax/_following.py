"""`repair(function, trainer)`: a function that follows a trainer's plan, and heals as it does."""

import functools
import math
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from halfstep._arrays.jax import PyTree, is_traced
from halfstep._errors import IndivisibleBatchError, is_out_of_memory
from halfstep.diagnosis.comparison import NEAR_LIMIT
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.jax import _static_leaves
from halfstep.jax._call_probe import CallProbe
from halfstep.jax._gauges import HiddenFailures
from halfstep.jax._model import Carry
from halfstep.jax._nnx import Changes, Mutables
from halfstep.jax._precision import Mixing
from halfstep.jax._programs import Programs
from halfstep.jax._repaired import Function
from halfstep.jax._tracing import Split
from halfstep.jax._watcher import is_float_array
from halfstep.step.calls import Answer, AnsweringCall, CallHealer
from halfstep.step.check_budget import CheckBudget
from halfstep.step.engine import Batch
from halfstep.step.repeatable import Undo

_HIGHEST_WIDE_MASK = -5e8  # Code that is written for float32 adds -1e9, or less.

_UNDER_A_TRANSFORMATION = (
    "A function from halfstep.repair(function, trainer) is being traced, as by jax.jit. There it "
    "has the plan of this moment, and cannot heal. It compiles itself, so call it directly, and "
    "put any transformation inside: halfstep.repair(jax.vmap(function), trainer)."
)
_CLOSES_OVER_THE_TRAINER = (
    "A function from halfstep.repair(function, trainer) reads the trainer's arrays by itself, so "
    "it is compiled again after every step. Pass them as arguments: function(trainer.params, x)."
)


class Training(NamedTuple):
    """What a follower sees of its trainer at one moment."""

    mixing: Mixing
    carry: Carry
    updates: int  # It grows whenever the carry is replaced.
    seems_to_diverge: bool


class Follower:
    """Runs the calls of one function. What it heals is its own, and does not reach the trainer.

    Args:
        training: Gives the trainer as it is now.
        heals: Whether the trainer does.

    Attributes:
        has_masks: Whether its results are masked, so that -inf in them is on purpose.
    """

    def __init__(self, training: Callable[[], Training], heals: bool) -> None:
        self._training = training
        self._healer = CallHealer("Evaluation") if heals else None
        self._lock = threading.RLock()  # A heal tries out plans, which no other call may see.
        self._budget = CheckBudget()
        self._updates_seen = training().updates
        self._closes_over_trainer = False
        self._is_overflow_harmless = False  # Going by a check of these weights.
        self._has_told_of_tracing = False
        self.has_masks = False
        self.own_plan = Plan()
        self.programs = Programs()

    @property
    def mixing(self) -> Mixing:
        """If it heals, a layer that it lacks is no error: it finds out for itself what it needs."""
        mixing = self._training().mixing.keeping(self.own_plan)
        checks_names = self._healer is None
        return mixing._replace(is_repair=True, widens_results=True, checks_names=checks_names)

    @property
    def plan(self) -> Plan:
        """The trainer's, with this function's own repairs."""
        return self.mixing.plan

    def run(self, fun: Function, args: PyTree, kwargs: PyTree) -> PyTree:
        """Run one call. NNX modules change once, by the attempt whose result is returned."""
        call = (fun, args, kwargs)
        given = Split(call)
        if _is_under_a_transformation(given):
            self._tell_of_tracing()
            return self.mixing.run(*call)
        _static_leaves.check_arguments(given)
        with self._lock:
            training = self._training()
            self._catch_up_with(training)
            if self._healer is None:
                returned = self._run_plainly(given)
            else:
                returned = self._run_healing(given, self._healer)
            _static_leaves.check_result(returned.result)
            Mutables(call).apply(returned.changes)
            self._look_for_closure_over(training.carry)
        return returned.result

    def _catch_up_with(self, training: Training) -> None:
        """The first call after training is checked, unless the two alternate too often for that."""
        updates = training.updates - self._updates_seen
        self._updates_seen = training.updates
        self._budget.earn(updates + 1)
        if updates and self._closes_over_trainer:
            self.programs = Programs()
        if self._healer is None:
            return
        self._healer.is_run_diverging = training.seems_to_diverge
        if updates and self._budget.spend():
            self._healer.check_next()
            self._is_overflow_harmless = False
            self.has_masks = False

    def _run_plainly(self, given: Split) -> "_Returned":
        mixing = self.mixing
        plain = functools.partial(_with_changes, mixing)
        return self.programs.get(mixing.name, plain, given).run(given)

    def _run_healing(self, given: Split, healer: CallHealer) -> "_Returned":
        """Heal the call, and look into an overflow that the healer has let pass."""
        call = _Call(self, given)
        healer.run(call)
        outcome = call.latest
        if not outcome.has_overflowed:
            return outcome.returned
        if outcome.has_broken_result or outcome.has_broken_product or healer.is_run_diverging:
            # No layer is changed for bad rows or a diverging run, but the rest has to be right.
            return call.returned_in_float32() or outcome.returned
        if not self._is_overflow_harmless:
            plan = self.plan
            healer.check_next()
            healer.run(call)
            self._is_overflow_harmless = self.plan == plan
        return call.latest.returned

    def _look_for_closure_over(self, carry: Carry) -> None:
        """The next step replaces those arrays, and may free them."""
        if not self._closes_over_trainer and self.programs.close_over_any(carry):
            self._closes_over_trainer = True
            warnings.warn(_CLOSES_OVER_THE_TRAINER, RuntimeWarning, stacklevel=4)

    def _tell_of_tracing(self) -> None:
        if self._healer is not None and not self._has_told_of_tracing:
            self._has_told_of_tracing = True
            warnings.warn(_UNDER_A_TRANSFORMATION, RuntimeWarning, stacklevel=4)


class _Returned(NamedTuple):
    """A call's result, and what it would change in Flax NNX modules."""

    result: PyTree
    changes: Changes


class _Outcome(NamedTuple):
    """What a call returned, and whether NaN or inf was in that or on the way to it."""

    returned: _Returned
    has_broken_result: jax.Array
    has_broken_product: jax.Array
    has_overflowed: jax.Array  # In float16, whether or not that did harm.
    minus_infs: jax.Array  # How many the result holds.
    masks: jax.Array  # How many of its values look masked, be they finite or not.


class _Call(AnsweringCall):
    """One call, as healing sees it.

    Attributes:
        latest: The outcome of the last attempt.
    """

    latest: _Outcome

    def __init__(self, follower: Follower, given: Split) -> None:
        self._follower = follower
        self.batch = given

    def attempt(self, float32: bool = False) -> Answer:
        outcome = self._outcome(float32)
        is_finite = not outcome.has_broken_result
        if is_finite and not float32:
            is_finite = self._is_no_worse_than_float32(outcome)
        self.latest = outcome
        return Answer(outcome.returned, is_finite)

    def _is_no_worse_than_float32(self, outcome: _Outcome) -> bool:
        """Rows of padding that are left out later may be NaN in any dtype, and masks are -inf."""
        follower = self._follower
        has_new_minus_infs = not follower.has_masks and bool(outcome.minus_infs)
        if not (outcome.has_broken_product or has_new_minus_infs):
            return True
        reference = self._outcome(float32=True)
        if has_new_minus_infs:
            follower.has_masks = bool(reference.masks >= outcome.minus_infs)
            if not follower.has_masks:
                return False
        return bool(reference.has_broken_product or not outcome.has_broken_product)

    def returned_in_float32(self) -> _Returned | None:
        """What the call returns in float32, unless that runs out of memory."""
        try:
            return self._outcome(float32=True).returned
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _outcome(self, float32: bool) -> _Outcome:
        mixing = self._follower.mixing
        if float32:
            mixing = mixing.in_float32()
        gauged = functools.partial(_gauged, mixing)
        return self._follower.programs.get(mixing.name, gauged, self.batch).run(self.batch)

    def rewind(self) -> None:
        """Attempts change nothing."""

    def micro_batches(self, pieces: int) -> list[Batch]:
        if pieces > 1:
            raise IndivisibleBatchError("A function's arguments cannot be split.")
        return [self.batch]

    def probe(self) -> CallProbe:
        probe = CallProbe(self.batch, self._follower.mixing)
        probe.programs = self._follower.programs
        return probe

    def plan(self) -> Plan:
        return self._follower.plan

    def repair(self, plan: Plan) -> Undo:
        before = self._follower.own_plan
        self._follower.own_plan = plan
        return functools.partial(setattr, self._follower, "own_plan", before)

    def advice_on_repair(self) -> str:
        return "To serve with this repair, pass the repaired function to halfstep.plan_of."


def _is_under_a_transformation(given: Split) -> bool:
    """Inside `jit`, even a new array is traced."""
    return any(map(is_traced, given.arrays)) or is_traced(jnp.zeros(()))


def _with_changes(mixing: Mixing, call: PyTree) -> _Returned:
    mutables = Mutables(call)
    before = mutables.snapshot()
    result = mixing.run(*call)
    return _Returned(result, mutables.changes_since(before))


def _gauged(mixing: Mixing, call: PyTree) -> _Outcome:
    returned, reading = HiddenFailures().run(functools.partial(_with_changes, mixing), (call,), {})
    outputs = list(filter(is_float_array, jax.tree.leaves(returned.result)))
    are_broken = [_is_broken(output) for output in outputs if output.size]
    minus_infs = [jnp.sum(output == -math.inf) for output in outputs]
    masks = [jnp.sum(_looks_masked(output)) for output in outputs]
    return _Outcome(
        returned,
        has_broken_result=jnp.any(jnp.array(are_broken)),
        has_broken_product=reading[0] > 0,
        has_overflowed=reading[1] > 0,
        minus_infs=jnp.sum(jnp.array(minus_infs)),
        masks=jnp.sum(jnp.array(masks)),
    )


def _looks_masked(output: jax.Array) -> jax.Array:
    """A score with float16's lowest value added is -inf there, and a little lower in float32."""
    values = output.astype(jnp.float32)
    has_float16_mask = jnp.abs(values + FLOAT16_MAX) < NEAR_LIMIT
    return (has_float16_mask & (values <= -FLOAT16_MAX)) | (values <= _HIGHEST_WIDE_MASK)


def _is_broken(output: jax.Array) -> jax.Array:
    """A -inf among other values may be a mask."""
    return ~(output < math.inf).all() | (output == -math.inf).all()
