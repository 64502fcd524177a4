"""Splitting a batch into micro-batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping, Sized
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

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
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(tree, tuple | list):
        items = enumerate(tree)
    elif isinstance(tree, MutableMapping):
        items = tree.items()
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    changes = {k: new for k, old in items if (new := map_arrays(function, old, is_leaf)) is not old}
    if not changes:
        return tree
    if isinstance(tree, tuple):
        values = [changes.get(index, old) for index, old in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    result = copy.copy(tree)
    for key, new in changes.items():
        if isinstance(result, list | MutableMapping):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def arrays_in(tree: Batch) -> list[Array]:
    found = []

    def collect(array: Array) -> Array:
        found.append(array)
        return array

    map_arrays(collect, tree)
    return found


def split(batch: Batch, steps: int) -> list[tuple[Batch, int]]:
    """Micro-batches, each with its number of examples."""
    arrays = {len(array) for array in arrays_in(batch) if array.ndim}
    is_ragged = len(arrays) > 1  # As with lists of images, each of its own size.
    sizes = set(map(len, _columns(batch))) if is_ragged or not arrays else arrays
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"accumulation_steps={steps} splits the batch along the first dimension, which all its "
            f"tensors must share. Received: first dimensions {sorted(arrays or sizes)}"
        )
    [size] = sizes

    def is_column(node: object) -> bool:
        if not isinstance(node, list | tuple) or len(node) != size:
            return False
        if node is batch:
            return all(isinstance(item, str | bytes) for item in node)
        # A tuple of numbers is more likely a shape. Collating makes lists and tuples of strings.
        is_shape = isinstance(node, tuple) and all(isinstance(item, Number) for item in node)
        return is_ragged or not (is_shape or arrays_in(node))

    def rows(start: int, stop: int) -> Batch:
        return map_arrays(lambda x: x[start:stop] if getattr(x, "ndim", 1) else x, batch, is_column)

    parts = np.array_split(np.arange(size), min(steps, size))
    return [(rows(part[0], part[-1] + 1), len(part)) for part in parts]


def _columns(batch: Batch) -> list[Sized]:
    """The arrays and lists that the batch is made of, or itself if it is a list of texts."""
    found: list[Sized] = []

    def is_column(node: object) -> bool:
        return isinstance(node, list | tuple) and (
            node is not batch or all(isinstance(item, str | bytes) for item in node)
        )

    map_arrays(lambda x: found.append(x) or x, batch, is_column)  # type: ignore[func-returns-value]
    return [x for x in found if getattr(x, "ndim", 1)]
