"""A JAX trainer as healing sees it. All processes hold the same global batch, so none confers."""

import dataclasses
from collections.abc import Callable

import jax

from halfstep.core.state import State
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe
from halfstep.step.engine import Batch, Logs
from halfstep.step.patient import Patient


@dataclasses.dataclass
class JaxPatient(Patient):
    batch: Batch
    steps: int
    _attempt: Callable[[Batch, bool, int], Logs]
    _probe: Callable[[], Probe]
    _repair: Callable[[Plan], None]
    _read: Callable[[], State]
    _write: Callable[[State], None]

    can_split = True
    state = property(lambda self: self._read(), lambda self, new: self._write(new))

    def _count(self, pieces: int) -> int:
        """The fewest micro-batches that are small enough, and divide the batch."""
        rows = max((len(x) for x in jax.tree.leaves(self.batch) if x.ndim), default=1)
        counts = range(self.steps * pieces, rows + 1, self.steps)
        return next((count for count in counts if rows % count == 0), rows)

    def attempt(self, float32: bool = False, pieces: int = 1) -> Logs:
        return self._attempt(
            self.batch, float32, pieces if pieces == 1 else self._count(pieces) // self.steps
        )

    def micro_batches(self, pieces: int) -> list[Batch]:
        def piece(x: jax.Array, index: int) -> jax.Array:
            return x[index * len(x) // count : (index + 1) * len(x) // count] if x.ndim else x

        if (count := self._count(pieces)) == 1:
            return [self.batch]
        return [jax.tree.map(lambda x, i=i: piece(x, i), self.batch) for i in range(count)]

    def probe(self) -> Probe:
        return self._probe()

    def repair(self, plan: Plan) -> None:
        self._repair(plan)
