"""Takes some leaves out of a pytree, and puts others in their places."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from halfstep._arrays.jax import PyTree


class Remainder(NamedTuple):
    """A pytree with some leaves taken out. It keeps none of them alive."""

    structure: Any
    leaves: list[Any]  # `None` marks each gap. JAX never gives `None` as a leaf.

    def filled(self, values: Iterable[Any]) -> PyTree:
        """The whole tree, with `values` in the gaps, in order."""
        remaining = iter(values)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


class Partition(NamedTuple):
    """The leaves that were taken out of a pytree, their paths in it, and what was left."""

    taken: list[Any]
    paths: list[jax.tree_util.KeyPath]
    remainder: Remainder


def partition(tree: PyTree, is_taken: Callable[[Any], bool]) -> Partition:
    """Take the leaves for which `is_taken` holds out of `tree`."""
    leaves_with_paths, structure = jax.tree.flatten_with_path(tree)
    taken = []
    paths = []
    left: list[Any] = []
    for path, leaf in leaves_with_paths:
        if is_taken(leaf):
            taken.append(leaf)
            paths.append(path)
            left.append(None)
        else:
            left.append(leaf)
    return Partition(taken, paths, Remainder(structure, left))
