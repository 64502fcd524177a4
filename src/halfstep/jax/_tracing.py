"""Turns a call with any pytrees, in and out, into a jaxpr over their arrays."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from halfstep._arrays.jax import PyTree

_BOXES = ("value", "raw_value")  # What Flax adds to the path of a variable's array.


def _is_variable(node: object) -> bool:
    """Whether it is a Flax NNX variable, which a module changes in place."""
    return any(c.__name__ == "Variable" and "nnx" in c.__module__ for c in type(node).__mro__)


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array)


def path_name(path: Sequence[object]) -> str:
    keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
    return "/".join(keys[:-1] if keys and keys[-1] in _BOXES else keys) or "params"


class Split:
    """A pytree's arrays, apart from all else in it. Variables that it shares stay shared."""

    def __init__(self, tree: PyTree) -> None:
        pairs, self._structure = jax.tree.flatten_with_path(tree, is_leaf=_is_variable)
        keys = [id(node) if _is_variable(node) else -place for place, (_, node) in enumerate(pairs)]
        distinct = dict(reversed([*zip(keys, pairs, strict=True)]))
        self._keys, self._order = keys, [*dict.fromkeys(keys)]
        self.variables = [distinct[key][1] for key in self._order if key > 0]
        leaves, self._inner = jax.tree.flatten_with_path([distinct[key][1] for key in self._order])
        self._static = [None if _is_array(leaf) else leaf for _, leaf in leaves]
        found = [(path, leaf) for path, leaf in leaves if _is_array(leaf)]
        self.arrays = [leaf for _, leaf in found]
        self.paths = [(*distinct[self._order[path[0].idx]][0], *path[1:]) for path, _ in found]

    @property
    def description(self) -> str:
        """Equal for trees that differ only in their arrays."""
        return repr((self._structure, self._static))

    def join(self, arrays: Sequence[jax.Array]) -> PyTree:
        given = iter(arrays)
        nodes = jax.tree.unflatten(
            self._inner, [next(given) if x is None else x for x in self._static]
        )
        by_key = dict(zip(self._order, nodes, strict=True))
        return jax.tree.unflatten(self._structure, [by_key[key] for key in self._keys])


class Traced:
    """`function(*args, **kwargs)` as a jaxpr. The function may itself be a module with weights."""

    def __init__(self, function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> None:
        self._given = Split((function, args, kwargs))
        self.arrays = self._given.arrays
        self.closed = jax.make_jaxpr(self._flat)(*self.arrays)

    @property
    def weight_paths(self) -> list[str | None]:
        """Each array's path, if it is in the function or, failing that, its first argument."""
        places = [tuple(getattr(key, "idx", None) for key in p[:2]) for p in self._given.paths]
        depth = 1 if any(place[0] == 0 for place in places) else 2
        wanted = (0,) if depth == 1 else (1, 0)
        pairs = zip(places, self._given.paths, strict=True)
        return [
            path_name(path[depth:]) if place[:depth] == wanted else None for place, path in pairs
        ]

    def _flat(self, *arrays: jax.Array) -> list[jax.Array]:
        function, args, kwargs = given = self._given.join(arrays)
        variables = Split(given).variables
        before = [_content(variable) for variable in variables]
        result = function(*args, **kwargs)
        changed = {
            index: _content(variable)
            for index, (variable, old) in enumerate(zip(variables, before, strict=True))
            if _content(variable) is not old
        }
        self._returned = Split((result, changed))
        return self._returned.arrays

    def finish(self, arrays: Sequence[jax.Array]) -> PyTree:
        """The function's result, with what it did to its arguments' variables done to them too."""
        result, changed = self._returned.join(arrays)
        for index, value in changed.items():
            self._given.variables[index][...] = value
        return result


def _content(variable: PyTree) -> PyTree:
    return next(iter(jax.tree.leaves(variable)), None)
