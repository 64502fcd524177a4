"""The trainable arrays in a pytree of parameters."""

import jax
import jax.numpy as jnp
import numpy as np

from halfstep._arrays.jax import PyTree
from halfstep.core import checks
from halfstep.jax._partition import partition


def _is_weight(leaf: PyTree) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


class Weights:
    """Separates the weights from other leaves, such as the functions in an Equinox module."""

    def __init__(self, params: PyTree) -> None:
        self._remainder = partition(params, _is_weight).remainder

    def of(self, params: PyTree) -> PyTree:
        """The tree with `None` for all but the weights."""
        return jax.tree.map(lambda leaf: leaf if _is_weight(leaf) else None, params)

    def whole(self, weights: PyTree) -> PyTree:
        """The inverse of `of`."""
        return self._remainder.filled(jax.tree.leaves(weights))


def check_weights(params: PyTree) -> None:
    """Refuse to train float16 weights, and warn of bfloat16 ones."""
    checks.no_float16_weights(
        _names_with_dtype(params, jnp.float16),
        "cast them with `.astype(jnp.float16)` inside the loss",
    )
    checks.warn_of_bfloat16_weights(
        _names_with_dtype(params, jnp.bfloat16),
        "cast them with `.astype(jnp.float32)` first, and to half precision inside the loss",
    )


def _names_with_dtype(params: PyTree, dtype: jax.typing.DTypeLike) -> list[str]:
    names = []
    for path, leaf in jax.tree.leaves_with_path(params):
        if getattr(leaf, "dtype", None) == dtype:
            names.append(jax.tree_util.keystr(path, simple=True, separator="/") or "params")
    return names


def holds_more_than_weights(params: PyTree) -> bool:
    """Whether `jax.grad` would refuse some leaf of the tree."""
    return not all(_is_weight(leaf) or isinstance(leaf, float) for leaf in jax.tree.leaves(params))
