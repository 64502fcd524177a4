"""The powers of two that make a product's operands fit float16.

Values that are added up into one result share a scale, and all others have their own: each row and
column of a matrix product, and each sample, group and output channel of a convolution.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

PEAK_EXPONENT = 14
"""The largest value under a scale lands between 2**14 and 2**15, where it cannot round to inf."""

LEFT = 0
RIGHT = 1

# The layout of a float32.
_MANTISSA_BITS = 23
_BIAS = 127
_LOWEST_EXPONENT = -126
_HIGHEST_EXPONENT = 127

_EXPONENT_OF_ZEROS = -512  # So low that zeros never decide the scale of what they multiply.


class Narrowed(NamedTuple):
    """An operand in float16.

    Attributes:
        values: The operand, divided by its scales.
        exponents: Those of the scales, in a shape that broadcasts to the product's result.
    """

    values: jax.Array
    exponents: jax.Array


class _Peaks(NamedTuple):
    """The largest magnitude under each scale, laid out to broadcast to two shapes."""

    for_operand: jax.Array
    for_result: jax.Array


def narrowed(
    operand: jax.Array, side: int, result_shape: Sequence[int], params: Mapping[str, Any]
) -> Narrowed:
    """The left or the right operand of the product that has those parameters."""
    operand = operand.astype(jnp.float32)
    # An inf or a NaN stays one under any scale, and must not cost its neighbours their digits.
    magnitudes = jnp.where(jnp.isfinite(operand), jnp.abs(operand), 0)
    if not isinstance(params["dimension_numbers"], jax.lax.ConvDimensionNumbers):
        peaks = _peaks_of_matrix(magnitudes, side, len(result_shape), params)
    elif side == LEFT:
        peaks = _peaks_of_images(magnitudes, result_shape, params)
    else:
        peaks = _peaks_of_kernel(magnitudes, params)
    # Zeros are left unscaled. XLA folds a constant factor of the operand into its scale, which
    # could then overflow, and make them NaN.
    values = times_powers_of_two(operand, -_scale_exponents(peaks.for_operand, of_zeros=0))
    exponents = _scale_exponents(peaks.for_result, of_zeros=_EXPONENT_OF_ZEROS)
    return Narrowed(values.astype(jnp.float16), exponents)


def times_powers_of_two(array: jax.Array, *exponents: jax.Array | int) -> jax.Array:
    """The float32 array times 2**sum(exponents), even where that power does not fit float32."""
    total = sum(_broadcast_like(array, each) for each in exponents)
    half = total >> 1
    return array * _power_of_two(half) * _power_of_two(total - half)


def _broadcast_like(array: jax.Array, exponents: jax.Array | int) -> jax.Array:
    """Under explicit sharding, a result need not be split as its operands' scales are."""
    exponents = jnp.asarray(exponents, jnp.int32)
    sharding = jax.typeof(array).sharding
    return jax.lax.broadcast_in_dim(
        exponents,
        array.shape,
        range(exponents.ndim),
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def _power_of_two(exponents: Any) -> jax.Array:
    """The nearest that is a normal float32. It is made of bits, because `exp2` is inexact."""
    biased = jnp.clip(exponents, _LOWEST_EXPONENT, _HIGHEST_EXPONENT) + _BIAS
    return jax.lax.bitcast_convert_type(biased << _MANTISSA_BITS, jnp.float32)


def _scale_exponents(peaks: jax.Array, of_zeros: int) -> jax.Array:
    biased = jax.lax.bitcast_convert_type(peaks, jnp.int32) >> _MANTISSA_BITS
    return jnp.where(peaks > 0, biased - _BIAS - PEAK_EXPONENT, of_zeros)


def _peaks_of_matrix(
    magnitudes: jax.Array, side: int, result_rank: int, params: Mapping[str, Any]
) -> _Peaks:
    """The result's axes are the batch axes, the left's free axes, and the right's free axes."""
    contracting_axes, batch_axes = params["dimension_numbers"]
    batch = list(batch_axes[side])
    taken = {*batch, *contracting_axes[side]}
    free = [axis for axis in range(magnitudes.ndim) if axis not in taken]
    first_free = len(batch) if side == LEFT else result_rank - len(free)
    in_result = [*range(len(batch)), *range(first_free, first_free + len(free))]
    peaks = _largest_at_each(magnitudes, batch + free)
    return _Peaks(
        _placed(peaks, batch + free, magnitudes.ndim), _placed(peaks, in_result, result_rank)
    )


def _peaks_of_kernel(magnitudes: jax.Array, params: Mapping[str, Any]) -> _Peaks:
    _, kernel_axes, result_axes = params["dimension_numbers"]
    peaks = _largest_at_each(magnitudes, [kernel_axes[0]])
    rank = magnitudes.ndim
    return _Peaks(_placed(peaks, [kernel_axes[0]], rank), _placed(peaks, [result_axes[1]], rank))


def _peaks_of_images(
    magnitudes: jax.Array, result_shape: Sequence[int], params: Mapping[str, Any]
) -> _Peaks:
    """A group of input channels, or else of samples, makes one group of output channels."""
    image_axes, _, result_axes = params["dimension_numbers"]
    channel_groups = params["feature_group_count"]
    sample_groups = params["batch_group_count"]
    by_channel = _largest_at_each(magnitudes, image_axes[:2])
    samples, channels = by_channel.shape
    if channel_groups > 1:
        grouped = by_channel.reshape(samples, channel_groups, channels // channel_groups)
        for_result = grouped.max(axis=2, initial=0)
        for_operand = _repeated(for_result, channels)
    else:
        for_operand = by_channel.max(axis=1, keepdims=True, initial=0)
        for_result = for_operand
    if sample_groups > 1:
        for_result = for_operand.reshape(sample_groups, samples // sample_groups).T
    if channel_groups > 1 or sample_groups > 1:
        for_result = _repeated(for_result, result_shape[result_axes[1]])
    rank = magnitudes.ndim
    return _Peaks(
        _placed(for_operand, image_axes[:2], rank), _placed(for_result, result_axes[:2], rank)
    )


def _repeated(by_group: jax.Array, channels: int) -> jax.Array:
    """A column for each channel, from one for each group."""
    samples, groups = by_group.shape
    spread = jax.lax.broadcast_in_dim(by_group, (samples, groups, channels // groups), (0, 1))
    return spread.reshape(samples, channels)


def _largest_at_each(magnitudes: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The maximum over all other axes. Those that are left come in the order given."""
    others = [axis for axis in range(magnitudes.ndim) if axis not in axes]
    peaks = magnitudes.max(axis=others, initial=0)
    return peaks.transpose([sorted(axes).index(axis) for axis in axes])


def _placed(peaks: jax.Array, axes: Sequence[int], rank: int) -> jax.Array:
    """An array of that rank, with the axes of `peaks` at `axes`. All others have size 1."""
    in_order = peaks.transpose([axes.index(axis) for axis in sorted(axes)])
    return jnp.expand_dims(in_order, [axis for axis in range(rank) if axis not in axes])
