"""The order of the wrapper's variables, which files share with the stock wrapper's.

The stock order is: `iterations`, the learning rate, `step_counter`, `dynamic_scale`, and then the
inner optimizer's variables. halfstep's two vectors follow those.
"""

from collections.abc import Sequence
from typing import TypeVar

import keras

from halfstep.core.state import Tensor
from halfstep.keras._state import Variables

T = TypeVar("T")

_STEP_COUNTER = 2
_DYNAMIC_SCALE = 3
_STOCK_OWN_COUNT = 4
_VECTOR_COUNT = 2
_MOST_IN_AN_UNBUILT_OPTIMIZER = 2  # `iterations`, and the learning rate unless it is a schedule.


def in_file_order(tracked: Sequence[T]) -> list[T]:
    """Move the vectors to the end. Keras lists them before the inner optimizer's variables."""
    first_inner = _STOCK_OWN_COUNT + _VECTOR_COUNT
    vectors = tracked[_STOCK_OWN_COUNT:first_inner]
    return [*tracked[:_STOCK_OWN_COUNT], *tracked[first_inner:], *vectors]


def stock_part(entries: Sequence[T]) -> list[T]:
    """Of one entry for each of the wrapper's variables, those that the stock wrapper has too."""
    return list(entries[:-_VECTOR_COUNT])


def scaler_part(entries: Sequence[Tensor]) -> Variables:
    """Of one entry for each of the wrapper's variables, those that hold the scaler's state."""
    floats, ints = entries[-_VECTOR_COUNT:]
    return Variables(entries[_STEP_COUNTER], entries[_DYNAMIC_SCALE], floats, ints)


def was_saved_unbuilt(saved: Sequence[Tensor]) -> bool:
    """Whether there are as many values as a wrapper has before its slots are made."""
    inner_count = len(saved) - _STOCK_OWN_COUNT
    return 0 < inner_count <= _MOST_IN_AN_UNBUILT_OPTIMIZER


def match(variables: Sequence[keras.Variable], saved: Sequence[Tensor]) -> bool:
    """Whether the values are those of such variables. Their number alone can mislead."""
    return _shapes_and_kinds(variables) == _shapes_and_kinds(saved)


def _shapes_and_kinds(tensors: Sequence[Tensor]) -> list[tuple[tuple[int, ...], bool]]:
    return [(tuple(x.shape), keras.backend.is_int_dtype(str(x.dtype))) for x in tensors]
