"""A JAX trainer's step, as healing sees it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from halfstep.core.state import State
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe
from halfstep.jax._run import Run
from halfstep.step.engine import Batch, StepResult
from halfstep.step.repeatable import RepeatableStep, Undo


class JaxStep(RepeatableStep):
    """A run with one batch. All processes hold the same global batch, so none confers."""

    can_split = True

    def __init__(
        self,
        run: Run,
        batch: Batch,
        *,
        probe: Callable[[], Probe],
        plan: Callable[[], Plan],
        full_range: Callable[[], Plan],
        apply: Callable[[Plan], Undo],
        advice: Callable[[], str],
    ) -> None:
        """The functions are the trainer's, since only it knows what kind of model it has."""
        self.rule = run.rule
        self.options = run.options
        self.batch = batch
        self._run = run
        self._probe = probe
        self._plan = plan
        self._full_range = full_range
        self._apply = apply
        self._advice = advice
        self._rewind = run.bookmark_randomness() if self.options.heal else None

    def attempt(self, float32: bool = False, pieces: int = 1) -> StepResult:
        if pieces > 1:
            pieces = self._count_micro_batches(pieces) // self.options.accumulation_steps
        if not self.options.heal:
            return self._run.attempt(self.batch, float32, pieces)
        earlier_retries = self._run.read_retries()
        result = self._run.attempt(self.batch, float32, pieces)
        self.note_retries(self._run.read_retries() - earlier_retries)
        return result

    def _count_micro_batches(self, pieces: int) -> int:
        """The fewest micro-batches that are small enough, and divide the batch."""
        steps = self.options.accumulation_steps
        rows = max((len(x) for x in jax.tree.leaves(self.batch) if x.ndim), default=1)
        for count in range(steps * pieces, rows + 1, steps):
            if rows % count == 0:
                return count
        return rows

    def micro_batches(self, pieces: int) -> list[Batch]:
        count = self._count_micro_batches(pieces)
        if count == 1:
            return [self.batch]
        parts = [_part(self.batch, index, count) for index in range(count)]
        weight_fn = self._run.model.weight_fn
        if weight_fn is None:
            return parts
        # The step leaves out one that counts for nothing, whose loss is 0 / 0.
        return [part for part in parts if weight_fn(part) != 0] or parts

    def can_go_on_after(self, error: Exception) -> bool:
        return self._run.is_whole

    def rewind(self) -> None:
        assert self._rewind is not None
        self._rewind()

    def bookmark(self) -> Undo:
        return self._run.bookmark_randomness()

    def read_state(self) -> State:
        return self._run.read_scaler()

    def write_state(self, state: State) -> None:
        self._run.write_scaler(state)

    def weights_are_finite(self) -> bool:
        weights = jax.tree.leaves(self._run.carry.params)
        return all(jnp.isfinite(weight).all() for weight in weights)

    def probe(self) -> Probe:
        return self._probe()

    def plan(self) -> Plan:
        return self._plan()

    def plan_with_full_range(self) -> Plan:
        return self._full_range()

    def advice_on_repair(self) -> str:
        return self._advice()

    def repair(self, plan: Plan) -> Undo:
        compiled = self._run.steps
        undo_plan = self._apply(plan)
        self._run.steps = {}

        def undo() -> None:
            undo_plan()
            self._run.steps = compiled

        return undo


def _part(batch: Batch, index: int, count: int) -> Batch:
    """One of `count` equal parts of the batch."""

    def rows(array: jax.Array) -> jax.Array:
        if not array.ndim:
            return array
        size = len(array) // count
        return _rows_from(array, index * size, size)

    return jax.tree.map(rows, batch)


def _rows_from(array: jax.Array, start: int, size: int) -> jax.Array:
    """So many rows. JAX refuses to slice an axis that is sharded explicitly."""
    sharding = array.sharding
    if not (isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes):
        return array[start : start + size]
    whole = jax.device_put(array, jax.NamedSharding(sharding.mesh, jax.P()))
    rows = whole[start : start + size]
    shards = len(array) // sharding.shard_shape(array.shape)[0]
    return jax.device_put(rows, sharding) if size % shards == 0 else rows
