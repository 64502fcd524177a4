"""Chooses the dtypes on which `full_range` and `repair` trace a function.

Only types are exchanged here, and no array is copied.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from halfstep._arrays.jax import PyTree
from halfstep.jax._operations import HALVES
from halfstep.jax._tracing import Path, Shown, Traced, path_name

_FLOAT32 = jnp.dtype("float32")

# How a function refuses a dtype, as for the carry of a loop or for cuDNN.
_REFUSALS = (AssertionError, NotImplementedError, TypeError, ValueError)


def trace(fun: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> Traced:
    """Trace it on float32 if it allows, so that it takes none of its precautions for float16."""
    return _first_accepted(fun, args, kwargs, [_widened, None])


def trace_with_any_cache(fun: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> Traced:
    """Trace it on what it was given, which may be the float32 cache that it last returned."""
    return _first_accepted(fun, args, kwargs, [None])


def _first_accepted(
    fun: Callable[..., PyTree], args: PyTree, kwargs: PyTree, choices: Sequence[Shown | None]
) -> Traced:
    """Try each of the choices, and then a cache in half precision."""
    with_half_caches = [functools.partial(_with_cache_in, half) for half in HALVES]
    for shown in (*choices, *with_half_caches):
        try:
            return Traced(fun, args, kwargs, shown)
        except _REFUSALS:
            continue  # An error that has another cause is raised again by the last trace.
    return Traced(fun, args, kwargs)


def with_float32_weights(
    traced: Traced, weights: set[Path], args: PyTree, kwargs: PyTree
) -> Traced | None:
    """Trace the call again as if the arrays with those paths were float32, if it allows."""

    def shown(path: Path, array: jax.Array) -> object:
        return _widened(path, array) if path in weights else array

    try:
        return Traced(traced.function, args, kwargs, shown)
    except _REFUSALS:
        return None


def _widened(path: Path, array: jax.Array) -> object:
    return jax.typeof(array).update(dtype=_FLOAT32) if array.dtype in HALVES else array


def _with_cache_in(half: jax.typing.DTypeLike, path: Path, array: jax.Array) -> object:
    """Flax writes keys and values only to a cache of the dtype that its layer was given.

    That cache has to be float32 to hold them, and a repaired function returns it so.
    """
    is_wide_cache = array.dtype == _FLOAT32 and "cache" in path_name(path)
    return jax.typeof(array).update(dtype=half) if is_wide_cache else array
