"""Measures JAX arrays on their devices, for the diagnosis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from halfstep.core.state import Tensor
from halfstep.diagnosis import ranges
from halfstep.diagnosis.ranges import Range, Reduction

_FEW_VALUES = 512  # No more than a sample has, so they are fetched whole, and nothing is compiled.


class JaxMeter(ranges.Meter):
    """Compiles each reduction once for each size. It takes sharded arrays, and NumPy's."""

    xp = jnp

    def measure(self, array: Tensor, masks: bool = True, half: bool = False) -> Range:
        if _is_measured_on_host(array):
            return ranges.measure(_on_host(array), masks, half)
        return super().measure(array, masks, half)

    def flat(self, array: Tensor) -> Tensor:
        return _flat(array)

    def run(self, reduction: Reduction, *arguments: Tensor) -> tuple[Tensor, ...]:
        return _reduced(reduction, *arguments)

    def to_host(self, arrays: tuple[Tensor, ...]) -> list[np.ndarray]:
        return jax.device_get([_within_reach(array) for array in arrays])

    def ends(self, array: Tensor) -> np.ndarray:
        """The least and the greatest value, or NaN if it holds any. float16 stays float16."""
        if _is_measured_on_host(array):
            values = _on_host(array)
            return np.array([values.min(), values.max()]) if values.size else values.reshape(0)
        return _on_host(_ends(array))


METER = JaxMeter()


def flattened(array: jax.Array) -> jax.Array:
    """What `Meter.flat` gives, inside a compiled function."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):  # JAX refuses to merge axes that are sharded explicitly.
        reshard = getattr(jax, "reshard", None) or jax.sharding.reshard
        array = reshard(array, sharding.update(spec=jax.P()))
    values = array.reshape(-1)
    return values.astype(jnp.float32) if values.itemsize < 4 else values


_flat = jax.jit(flattened)


@functools.partial(jax.jit, static_argnums=0)
def _reduced(reduction: Reduction, *arguments: jax.Array) -> tuple[jax.Array, ...]:
    return reduction(jnp, *arguments)


@jax.jit
def _ends(array: jax.Array) -> jax.Array:
    """`jnp.max` drops NaN from large arrays."""
    ends = jnp.stack([array.min(), array.max()])
    return jnp.where(jnp.isnan(array).any(), jnp.nan, ends)


def _is_measured_on_host(array: Tensor) -> bool:
    return not isinstance(array, jax.Array) or array.size <= _FEW_VALUES


def _within_reach(array: Tensor) -> Tensor:
    """The array, with the parts that other processes hold. All of them have to ask at once."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return array
    return multihost_utils.process_allgather(array, tiled=True)


def _on_host(array: Tensor) -> np.ndarray:
    """All the values. bfloat16, which NumPy does not take for a float, is widened."""
    values = np.asarray(_within_reach(array))
    return values if values.dtype.kind == "f" else values.astype(np.float32)
