"""Turns a call with any pytrees, in and out, into a jaxpr over their arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from halfstep._arrays.jax import PyTree
from halfstep.jax._nnx import Mutables, is_variable
from halfstep.jax._partition import partition

_BOXES = ("value", "raw_value")  # What Flax adds to the path of a variable's array.

Path: TypeAlias = tuple[object, ...]
Shown: TypeAlias = Callable[[Path, Any], Any]


def is_array(leaf: object) -> bool:
    """Whether the leaf is traced. Any other is passed as it is."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"  # Objects, bytes and strings.
    return isinstance(leaf, jax.Array)


def path_name(path: Sequence[object]) -> str:
    """A leaf's path as users write it, such as "encoder/kernel"."""
    keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
    if keys and keys[-1] in _BOXES:
        keys.pop()
    return "/".join(keys) or "params"


def _as_key(leaf: object) -> tuple[type, object]:
    """Its type tells 1 from `True`."""
    try:
        hash(leaf)
    except TypeError:
        return type(leaf), repr(leaf)
    return type(leaf), leaf


class Split:
    """A pytree's arrays, apart from all else in it. Variables that it shares stay shared.

    Attributes:
        arrays: The arrays. That of a shared variable is there once.
        paths: The path of each array. For a shared variable it is the first.
    """

    def __init__(self, tree: PyTree) -> None:
        # A node is a variable, or else a leaf.
        nodes_with_paths, self._structure = jax.tree.flatten_with_path(tree, is_leaf=is_variable)
        distinct_nodes: list[PyTree] = []
        distinct_paths = []
        index_by_variable_id: dict[int, int] = {}
        self._index_by_position: list[int] = []  # Both tables point into `distinct_nodes`.
        for path, node in nodes_with_paths:
            if id(node) in index_by_variable_id:
                self._index_by_position.append(index_by_variable_id[id(node)])
                continue
            if is_variable(node):
                index_by_variable_id[id(node)] = len(distinct_nodes)
            self._index_by_position.append(len(distinct_nodes))
            distinct_nodes.append(node)
            distinct_paths.append(path)

        self.arrays, inner_paths, self._remainder = partition(distinct_nodes, is_array)
        self.paths = [
            (*distinct_paths[node_key.idx], *path_in_node)
            for node_key, *path_in_node in inner_paths
        ]

    @property
    def signature(self) -> Hashable:
        """Equal for trees that differ only in the values of their arrays."""
        others = tuple(map(_as_key, self._remainder.leaves))
        types = tuple(map(jax.typeof, self.arrays))
        sharing = tuple(self._index_by_position)
        return self._structure, sharing, self._remainder.structure, others, types

    @property
    def static_leaves(self) -> list[object]:
        """The leaves that are no arrays."""
        return [leaf for leaf in self._remainder.leaves if leaf is not None]

    def release(self) -> list[jax.Array]:
        """Give up the arrays, which must not outlive their trace. `join` still works."""
        arrays = self.arrays
        self.arrays = []
        return arrays

    def join(self, arrays: Sequence[jax.Array]) -> PyTree:
        """A tree like the original, with these arrays in place of its own."""
        distinct_nodes = self._remainder.filled(arrays)
        nodes = [distinct_nodes[index] for index in self._index_by_position]
        return jax.tree.unflatten(self._structure, nodes)


class Traced:
    """`function(*args, **kwargs)` as a jaxpr. The function may itself be a module with weights.

    Args:
        function: What to trace.
        args: Its positional arguments.
        kwargs: Its other arguments.
        shown: Given an array's path and the array, what the function is to see in its place.

    Attributes:
        arrays: The arrays in the function and its arguments, which are the jaxpr's inputs.
        paths: The path of each, in the tuple `(function, args, kwargs)`.
        keywords: The names in `kwargs`.
        closed: The jaxpr, with its constants.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        args: PyTree,
        kwargs: PyTree,
        shown: Shown | None = None,
    ) -> None:
        self._given = Split((function, args, kwargs))
        self._mutables = Mutables((function, args, kwargs))
        self.function = function
        self.arrays = self._given.arrays
        self.paths: list[Path] = list(self._given.paths)
        self.keywords = list(kwargs)
        inputs = map(shown, self.paths, self.arrays) if shown else self.arrays
        self.closed = jax.make_jaxpr(self._call_on_arrays)(*inputs)

    def _call_on_arrays(self, *arrays: jax.Array) -> list[jax.Array]:
        """Return the arrays in the result, and in what changed in Flax NNX modules."""
        given = self._given.join(arrays)
        copies = Mutables(given)
        before = copies.snapshot()
        function, args, kwargs = given
        result = function(*args, **kwargs)
        self._returned = Split((result, copies.changes_since(before)))
        return self._returned.release()

    def finish(self, arrays: Sequence[jax.Array]) -> PyTree:
        """Make the function's result from the jaxpr's, and update the modules that it changed."""
        result, changes = self._returned.join(arrays)
        self._mutables.apply(changes)
        return result
