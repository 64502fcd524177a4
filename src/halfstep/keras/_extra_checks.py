"""Says when other data calls for a check before the next routine one."""

from keras import tree

from halfstep.keras import _measuring
from halfstep.keras._backends import replicas
from halfstep.step.checking import INTERVAL
from halfstep.step.engine import Batch

_LOOPS_CHECKED_AT_FIRST = 8
_GROWTH = 4.0  # Batches of one source seldom differ by so much.


class ExtraChecks:
    """Those of one kind of call: training, evaluation, prediction or generation."""

    def __init__(self) -> None:
        self._checked_loops = 0
        self._batches = 0
        self._peaks: dict[int, float] = {}  # By the array's place, when it last called for a check.

    def is_loop_due(self, steps: int = 0) -> bool:
        """Whether a loop that begins is checked. Many short ones are not, as that would slow them.

        Args:
            steps: How many the model was trained for, unless they are this object's batches.
        """
        allowed = _LOOPS_CHECKED_AT_FIRST + (steps + self._batches) // INTERVAL
        if self._checked_loops >= allowed:
            return False
        self._checked_loops += 1
        return True

    def is_batch_due(self, batch: Batch) -> bool:
        """Count the batch, and say whether its values are far larger than any that were checked."""
        self._batches += 1
        if not replicas.is_only_process():  # All ranks have to check at once.
            return False
        has_grown = False
        for place, array in enumerate(tree.flatten(batch)):
            if not _measuring.is_float(array):
                continue
            peak = _measuring.finite_peak(array)
            if peak > _GROWTH * self._peaks.get(place, 0.0):
                self._peaks[place] = peak
                has_grown = True
        return has_grown
