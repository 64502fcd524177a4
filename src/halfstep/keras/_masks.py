"""Tells the -inf of a mask in a model's predictions from that of an overflow."""

import math
from collections.abc import Callable

from halfstep.core.state import Tensor
from halfstep.keras import _measuring

_MOST_SHARES = 8  # With more, the masks follow the data, and float32 would have to run every batch.


class Masks:
    """Remembers which shares of the outputs were -inf in float32 too."""

    def __init__(self) -> None:
        self._shares: set[tuple[float, ...]] = set()

    def explain(self, outputs: list[Tensor], in_float32: Callable[[], list[Tensor]]) -> bool:
        """Whether all that is not finite in the outputs is a mask that float32 gives too."""
        if not _measuring.hold_only_masks(outputs):
            return False
        if len(self._shares) >= _MOST_SHARES:
            return True
        shares = _shares_not_finite(outputs)
        if shares not in self._shares and sum(shares) > sum(_shares_not_finite(in_float32())):
            return False
        self._shares.add(shares)
        return True


def _shares_not_finite(tensors: list[Tensor]) -> tuple[float, ...]:
    return tuple(
        _measuring.count_not_finite(tensor) / max(math.prod(tensor.shape), 1) for tensor in tensors
    )
