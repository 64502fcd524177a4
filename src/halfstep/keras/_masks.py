"""Measures a model's predictions for the record that tells a mask's -inf from an overflow's."""

import math
from collections.abc import Callable

from halfstep.core.state import Tensor
from halfstep.keras import _measuring
from halfstep.step.masks import Masks, Shares


def are_masks(outputs: list[Tensor], masks: Masks, in_float32: Callable[[], list[Tensor]]) -> bool:
    """Whether all that is not finite in the outputs is a mask that float32 gives too."""
    if not _measuring.hold_only_masks(outputs):
        return False
    shares = _shares_not_finite(outputs)
    if masks.is_known(shares):
        return True
    return masks.confirm(shares, _shares_not_finite(in_float32()))


def _shares_not_finite(tensors: list[Tensor]) -> Shares:
    return tuple(
        _measuring.count_not_finite(tensor) / max(math.prod(tensor.shape), 1) for tensor in tensors
    )
