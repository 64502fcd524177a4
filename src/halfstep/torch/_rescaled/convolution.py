"""Rescaled convolutions.

A convolution relates an image, a kernel and a result. Each of the three can be had from the other
two: the result by the convolution itself, the image by the transposed one, and the kernel as its
gradient is. The derivatives of each of these are the other two, so one function serves them all.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from halfstep.torch._halves import warn_of_float16_gradient
from halfstep.torch._rescaled import scales
from halfstep.torch._rescaled.scales import RESULT_BITS, Narrowed

Sizes = int | Sequence[int]

_RESULT = "result"  # From an image and a kernel.
_IMAGE = "image"  # From a result and a kernel.
_KERNEL = "kernel"  # From an image and a result.


class _Geometry(NamedTuple):
    """Of a convolution that is not transposed."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    image_size: list[int]
    kernel_shape: list[int]


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Stands in for `conv1d`, `conv2d` and `conv3d`."""
    if input.ndim < weight.ndim:
        return convolve(input[None], weight, bias, stride, padding, dilation, groups)[0]
    dilations = _for_each_axis(dilation, weight)
    if padding == "same":
        input = _padded_to_keep_size(input, weight, dilations)
    geometry = _Geometry(
        stride=_for_each_axis(stride, weight),
        padding=_for_each_axis(0 if isinstance(padding, str) else padding, weight),
        dilation=dilations,
        groups=groups,
        image_size=list(input.shape[2:]),
        kernel_shape=list(weight.shape),
    )
    return _with_bias(_solve(_RESULT, input, weight, geometry), bias)


def convolve_transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Stands in for `conv_transpose1d`, `conv_transpose2d` and `conv_transpose3d`."""
    if input.ndim < weight.ndim:
        settings = (stride, padding, output_padding, groups, dilation)
        return convolve_transposed(input[None], weight, bias, *settings)[0]
    geometry = _Geometry(
        stride=_for_each_axis(stride, weight),
        padding=_for_each_axis(padding, weight),
        dilation=_for_each_axis(dilation, weight),
        groups=groups,
        image_size=[],
        kernel_shape=list(weight.shape),
    )
    extras = _for_each_axis(output_padding, weight)
    for axis, least in enumerate(_least_image_size(input, geometry)):
        geometry.image_size.append(least + extras[axis])
        if extras[axis] >= geometry.stride[axis]:  # Such an image would give a longer result.
            later_axes = [0, 0] * (len(extras) - 1 - axis)
            input = functional.pad(input, [*later_axes, 0, extras[axis] // geometry.stride[axis]])
    return _with_bias(_solve(_IMAGE, input, weight, geometry), bias)


def _for_each_axis(sizes: Sizes, weight: Tensor) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * (weight.ndim - 2) if len(listed) == 1 else listed


def _padded_to_keep_size(image: Tensor, weight: Tensor, dilations: list[int]) -> Tensor:
    amounts: list[int] = []
    for axis, dilation in enumerate(dilations):
        total = dilation * (weight.shape[2 + axis] - 1)
        amounts = [total // 2, total - total // 2, *amounts]  # The last axis comes first.
    return functional.pad(image, amounts)


def _least_image_size(result: Tensor, geometry: _Geometry) -> list[int]:
    """With a stride, images of several sizes give a result of this size."""
    size = []
    for axis, stride in enumerate(geometry.stride):
        reach = geometry.dilation[axis] * (geometry.kernel_shape[2 + axis] - 1) + 1
        size.append((result.shape[2 + axis] - 1) * stride + reach - 2 * geometry.padding[axis])
    return size


def _with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + _along_channels(bias, result)


def _along_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape([-1] + [1] * (like.ndim - 2))


def _by_group(kernel: Tensor, geometry: _Geometry) -> Tensor:
    """With dimensions for the groups, the result's channels and the image's, then the window."""
    return torch.unflatten(kernel, 0, (geometry.groups, -1))


def _by_sample(tensor: Tensor, wanted: str, geometry: _Geometry) -> Narrowed:
    bits = scales.left_bits(_terms(wanted, geometry))
    sizes = scales.peaks(tensor, list(range(1, tensor.ndim)))
    return scales.narrow(tensor, scales.scales_for(sizes, bits))


def _solve(wanted: str, first: Tensor, second: Tensor, geometry: _Geometry) -> Tensor:
    """The third of image, kernel and result, given the other two."""
    if not (torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)):
        return _from_samples(wanted, _by_sample(first, wanted, geometry), second, geometry)
    link = scales.link_to(first) if second.requires_grad else None
    return _Convolution.apply(first, second, link, wanted, geometry)


def _from_samples(wanted: str, first: Narrowed, second: Tensor, geometry: _Geometry) -> Tensor:
    if wanted == _KERNEL:
        return _kernel(first, second, geometry)
    return _by_kernel(wanted, first, second, geometry)


def _terms(wanted: str, geometry: _Geometry) -> int:
    """How many are summed for an entry of the result, or else of the image."""
    results, images, *window = geometry.kernel_shape
    channels = images if wanted == _RESULT else results // geometry.groups
    return channels * math.prod(window)


def _by_kernel(wanted: str, samples: Narrowed, kernel: Tensor, geometry: _Geometry) -> Tensor:
    """The result or the image. Each sample, and each channel that comes out, has its own scale."""
    grouped = _by_group(kernel, geometry)
    summed_channels = 2 if wanted == _RESULT else 1
    sizes = scales.sums(grouped, [summed_channels, *range(3, grouped.ndim)])
    bits = RESULT_BITS - scales.left_bits(_terms(wanted, geometry))
    narrowed = scales.narrow(grouped, scales.scales_for(sizes, bits))
    extras = [0] * len(geometry.stride)
    if wanted == _IMAGE:
        for axis, least in enumerate(_least_image_size(samples.values, geometry)):
            extras[axis] = geometry.image_size[axis] - least
    values = torch.convolution(
        samples.values,
        narrowed.values.flatten(0, 1),
        None,
        geometry.stride,
        geometry.padding,
        geometry.dilation,
        wanted == _IMAGE,
        extras,
        geometry.groups,
    )
    return values * (samples.scales * _along_channels(narrowed.scales, values))


def _kernel(image: Narrowed, result: Tensor, geometry: _Geometry) -> Tensor:
    """It sums over the samples, so their scales go into the other operand."""
    all_but_channels = [0, *range(2, result.ndim)]
    bits = scales.left_bits(result.numel() // result.shape[1])
    weighted = result * image.scales
    left_scales = scales.scales_for(scales.peaks(weighted, all_but_channels), bits)
    right_sizes = scales.sums(image.values, all_but_channels)
    right_scales = scales.scales_for(right_sizes, RESULT_BITS - bits)
    _, values, _ = torch.ops.aten.convolution_backward(
        scales.narrow(weighted, left_scales).values,
        scales.narrow(image.values, right_scales).values,
        image.values.new_empty(geometry.kernel_shape),
        None,
        geometry.stride,
        geometry.padding,
        geometry.dilation,
        False,
        [0] * len(geometry.stride),
        geometry.groups,
        [False, True, False],
    )
    window = [1] * len(geometry.stride)
    of_results = left_scales.reshape(geometry.groups, -1, 1, *window)
    of_images = right_scales.reshape(geometry.groups, 1, -1, *window)
    return values * (of_results * of_images).flatten(0, 1)


class _Convolution(torch.autograd.Function):
    """It keeps its first operand in float16, and only if the second one needs a gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        link: Tensor | None,
        wanted: str,
        geometry: _Geometry,
    ) -> Tensor:
        ctx.wanted = wanted
        ctx.geometry = geometry
        samples = _by_sample(first, wanted, geometry)
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(second, samples.values, samples.scales, link)
        else:
            ctx.save_for_backward(second, None, None, None)
        return _from_samples(wanted, samples, second, geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        second, first_values, first_scales, link = ctx.saved_tensors
        for_first = None
        for_second = None
        if ctx.needs_input_grad[0]:
            for_first = _gradient_of_first(ctx.wanted, gradient, second, ctx.geometry)
        if ctx.needs_input_grad[1]:
            warn_of_float16_gradient(second)
            first = scales.restored(Narrowed(first_values, first_scales), link)
            for_second = _gradient_of_second(ctx.wanted, gradient, first, ctx.geometry)
        return for_first, for_second, None, None, None


def _gradient_of_first(
    wanted: str, gradient: Tensor, second: Tensor, geometry: _Geometry
) -> Tensor:
    if wanted == _RESULT:
        return _solve(_IMAGE, gradient, second, geometry)
    if wanted == _IMAGE:
        return _solve(_RESULT, gradient, second, geometry)
    return _solve(_IMAGE, second, gradient, geometry)


def _gradient_of_second(
    wanted: str, gradient: Tensor, first: Tensor, geometry: _Geometry
) -> Tensor:
    if wanted == _RESULT:
        return _solve(_KERNEL, first, gradient, geometry)
    if wanted == _IMAGE:
        return _solve(_KERNEL, gradient, first, geometry)
    return _solve(_RESULT, first, gradient, geometry)
