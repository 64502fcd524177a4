"""Splitting a batch into micro-batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping, Sized
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from halfstep._errors import IndivisibleBatchError
from halfstep.core.state import Tensor as Array
from halfstep.step.engine import Batch


def map_arrays(
    function: Callable[[Array], object],
    tree: Batch,
    is_leaf: Callable[[object], bool] | None = None,
) -> Batch:
    """Apply `function` to each tensor or array in nested sequences, mappings and dataclasses.

    A container is copied only if something in it changes.
    """
    if isinstance(tree, Tensor | np.ndarray) or (is_leaf and is_leaf(tree)):
        return function(tree)
    changes = {}
    for key, old in _items(tree):
        new = map_arrays(function, old, is_leaf)
        if new is not old:
            changes[key] = new
    return _changed(tree, changes) if changes else tree


def _items(tree: Batch) -> Iterable[tuple[Any, Any]]:
    """What a container holds, by index, key or field. Anything else holds nothing."""
    if isinstance(tree, tuple | list):
        return enumerate(tree)
    if isinstance(tree, MutableMapping):
        return tree.items()
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return ()


def _changed(tree: Batch, changes: dict[Any, object]) -> Batch:
    """A copy of the container, with those items replaced."""
    if isinstance(tree, tuple):
        values: list[Any] = [changes.get(index, old) for index, old in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    result = copy.copy(tree)
    for key, new in changes.items():
        if isinstance(result, list | MutableMapping):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def arrays_in(tree: Batch, is_leaf: Callable[[object], bool] | None = None) -> list[Array]:
    """All that `map_arrays` would give to its function."""
    found = []

    def collect(array: Array) -> Array:
        found.append(array)
        return array

    map_arrays(collect, tree, is_leaf)
    return found


def split(batch: Batch, steps: int) -> list[tuple[Batch, int]]:
    """Micro-batches, each with its number of examples."""
    lengths = {len(array) for array in arrays_in(batch) if array.ndim}
    is_ragged = len(lengths) > 1  # As with lists of images, each of its own size.
    sizes = set(map(len, _columns(batch))) if is_ragged or not lengths else lengths
    if len(sizes) != 1 or 0 in sizes:
        raise IndivisibleBatchError(
            f"accumulation_steps={steps} splits the batch along the first dimension, which all its "
            f"tensors must share. Received: first dimensions {sorted(lengths or sizes)}"
        )
    [size] = sizes

    def is_column(node: object) -> bool:
        """Whether it is a list with one item for each example."""
        if not isinstance(node, list | tuple) or len(node) != size:
            return False
        if node is batch:
            return _are_texts(node)
        # A tuple of numbers is more likely a shape. Collating makes lists and tuples of strings.
        is_shape = isinstance(node, tuple) and all(isinstance(item, Number) for item in node)
        return is_ragged or not (is_shape or arrays_in(node))

    def rows(start: int, stop: int) -> Batch:
        return map_arrays(lambda x: x[start:stop] if _has_rows(x) else x, batch, is_column)

    parts = np.array_split(np.arange(size), min(steps, size))
    return [(rows(part[0], part[-1] + 1), len(part)) for part in parts]


def _columns(batch: Batch) -> list[Sized]:
    """The arrays and lists that the batch is made of, or itself if it is a list of texts."""

    def is_column(node: object) -> bool:
        return isinstance(node, list | tuple) and (node is not batch or _are_texts(node))

    return [column for column in arrays_in(batch, is_column) if _has_rows(column)]


def _are_texts(items: Iterable[object]) -> bool:
    return all(isinstance(item, str | bytes) for item in items)


def _has_rows(column: object) -> bool:
    """Lists do, and so do all arrays but scalars."""
    return getattr(column, "ndim", 1) > 0
