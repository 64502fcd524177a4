"""`repair(function, trainer)`: a function that follows a trainer's plan, and heals as it does."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from halfstep._arrays.jax import PyTree, is_traced
from halfstep._errors import IndivisibleBatchError
from halfstep.diagnosis.plan import Plan
from halfstep.jax._call_probe import CallProbe
from halfstep.jax._gauges import BrokenProducts
from halfstep.jax._nnx import Changes, Mutables
from halfstep.jax._precision import Mixing
from halfstep.jax._programs import Programs
from halfstep.jax._repaired import Function
from halfstep.jax._tracing import Split
from halfstep.jax._watcher import is_float_array
from halfstep.step.calls import Answer, AnsweringCall, CallHealer
from halfstep.step.engine import Batch
from halfstep.step.repeatable import Undo

_UNDER_A_TRANSFORMATION = (
    "A function from halfstep.repair(function, trainer) is being traced, as by jax.jit. There it "
    "has the plan of this moment, and cannot heal. It compiles itself, so call it directly, and "
    "put any transformation inside: halfstep.repair(jax.vmap(function), trainer)."
)


class Follower:
    """Runs the calls of one function. What it heals is its own, and does not reach the trainer.

    Args:
        trainers_mixing: Gives the dtype and the plan that the trainer has now.
        heals: Whether the trainer does.
    """

    def __init__(self, trainers_mixing: Callable[[], Mixing], heals: bool) -> None:
        self._trainers_mixing = trainers_mixing
        self._healer = CallHealer("Evaluation") if heals else None
        self._has_told_of_tracing = False
        self.own_plan = Plan()
        self.programs = Programs()

    @property
    def mixing(self) -> Mixing:
        """If it heals, a layer that it lacks is no error: it finds out for itself what it needs."""
        mixing = self._trainers_mixing().keeping(self.own_plan)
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
        returned: PyTree
        if self._healer is None:
            mixing = self.mixing
            plain = functools.partial(_with_changes, mixing)
            returned = self.programs.get(mixing.name, plain, given).run(given)
        else:
            returned = self._healer.run(_Call(self, given))
        Mutables(call).apply(returned.changes)
        return returned.result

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


class _Call(AnsweringCall):
    """One call, as healing sees it."""

    def __init__(self, follower: Follower, given: Split) -> None:
        self._follower = follower
        self.batch = given

    def attempt(self, float32: bool = False) -> Answer:
        outcome = self._outcome(float32)
        is_finite = not outcome.has_broken_result
        if is_finite and outcome.has_broken_product and not float32:
            # Rows of padding, which the function leaves out later, may be NaN in any dtype.
            is_finite = bool(self._outcome(float32=True).has_broken_product)
        return Answer(outcome.returned, is_finite)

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
    returned, reading = BrokenProducts().run(functools.partial(_with_changes, mixing), (call,), {})
    outputs = filter(is_float_array, jax.tree.leaves(returned.result))
    are_broken = [_is_broken(output) for output in outputs if output.size]
    return _Outcome(returned, jnp.any(jnp.array(are_broken)), reading > 0)


def _is_broken(output: jax.Array) -> jax.Array:
    """A -inf among other values is taken for a mask."""
    return ~(output < math.inf).all() | (output == -math.inf).all()
