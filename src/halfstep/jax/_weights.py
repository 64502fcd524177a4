"""The trainable arrays in a pytree of parameters."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from halfstep._arrays.jax import PyTree
from halfstep.core import checks


def _is_weight(leaf: PyTree) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


class Weights:
    """Parts the weights from other leaves, such as the functions in an Equinox module."""

    def __init__(self, params: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(params, is_leaf=lambda x: x is None)
        self._constants = [None if _is_weight(leaf) else leaf for leaf in leaves]

    def of(self, params: PyTree) -> PyTree:
        """The tree with `None` for all but the weights."""
        return jax.tree.map(lambda leaf: leaf if _is_weight(leaf) else None, params)

    def whole(self, weights: PyTree) -> PyTree:
        """The inverse of `of`."""
        pairs = zip(
            jax.tree.leaves(weights, is_leaf=lambda x: x is None), self._constants, strict=True
        )
        return jax.tree.unflatten(self._structure, [c if w is None else w for w, c in pairs])


def named(params: PyTree) -> Iterator[tuple[str, PyTree]]:
    for path, leaf in jax.tree.leaves_with_path(params):
        yield jax.tree_util.keystr(path, simple=True, separator="/") or "params", leaf


def check_weights(params: PyTree) -> None:
    half = [name for name, leaf in named(params) if getattr(leaf, "dtype", None) == jnp.float16]
    checks.no_float16_weights(half, "cast them with `.astype(jnp.float16)` inside the loss")


def holds_more_than_weights(params: PyTree) -> bool:
    return not all(_is_weight(leaf) or isinstance(leaf, float) for leaf in jax.tree.leaves(params))
