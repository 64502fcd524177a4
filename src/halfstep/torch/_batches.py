"""Splitting a batch into micro-batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from halfstep.core.state import Tensor as Array
from halfstep.step.engine import Batch


def map_arrays(function: Callable[[Array], object], tree: Batch) -> Batch:
    """Apply `function` to each tensor or array in nested sequences, mappings and dataclasses.

    A container is copied only if something in it changes.
    """
    if isinstance(tree, Tensor | np.ndarray):
        return function(tree)
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(tree, tuple | list):
        items = enumerate(tree)
    elif isinstance(tree, MutableMapping):
        items = tree.items()
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    changes = {k: new for k, old in items if (new := map_arrays(function, old)) is not old}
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


def split(batch: Batch, steps: int) -> list[tuple[Batch, float]]:
    """Micro-batches, each with its share of the examples."""
    sizes = {len(array) for array in arrays_in(batch) if array.ndim}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"accumulation_steps={steps} splits the batch along the first dimension, which all its "
            f"tensors must share. Received: first dimensions {sorted(sizes)}"
        )
    [size] = sizes
    parts = np.array_split(np.arange(size), min(steps, size))
    return [(_slice(batch, part[0], part[-1] + 1), len(part) / size) for part in parts]


def _slice(batch: Batch, start: int, stop: int) -> Batch:
    return map_arrays(lambda x: x[start:stop] if x.ndim else x, batch)
