"""The rescaled matrix product, to which all others but convolutions and fused attention reduce."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.torch import _compat
from halfstep.torch._halves import warn_of_float16_gradient
from halfstep.torch._rescaled import scales
from halfstep.torch._rescaled.scales import RESULT_BITS, Narrowed

# A short sum leaves the right operand so much range that one scale serves all its columns. With
# many columns that saves a pass over the result, which is most of an adapter's second product.
_SHORT_SUM = 32
_MANY_COLUMNS = 512

# Beyond this, float16 values that were not scaled for the sum leave the left operand no range.
_LONG_SUM = 2**15


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` in float32, from float16 products. Both have two or more dimensions."""
    is_outer_product = left.shape[-1] == 1  # It sums nothing, and often gives angles.
    if is_outer_product or left.numel() == 0 or right.numel() == 0:
        # A backward pass may run under autocast.
        with _compat.autocast_off("cpu"), _compat.autocast_off(_compat.ACCELERATOR):
            result = left.float() @ right.float()
        return result if bias is None else result + bias
    if not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)):
        return _multiply(left, right, bias)
    if left is right:  # The compiler refuses a function that is given one tensor twice.
        right = right.view_as(right)
    link = scales.link_to(left) if right.requires_grad else None
    return _Product.apply(left, right, bias, link)


def by_constant(left: Tensor, make_right: Callable[[], Tensor], rescaled: bool) -> Tensor:
    """`left @ make_right()`, for a frozen matrix too large to keep for the backward pass."""
    return _ByConstant.apply(left, make_right, rescaled)


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """The product, with no regard for its derivatives."""
    if right.dtype == torch.float16:
        return _by_float16(left, right, scales.kept(right, _factor_for_left), bias)
    return _by_columns(_rows(left), right, bias)


def _row_sizes(left: Tensor) -> Tensor:
    return scales.rounded_down(scales.peaks(left, -1))


def _narrow_rows(left: Tensor) -> Narrowed:
    sizes = scales.shared(left, "sizes", _row_sizes)
    bits = scales.left_bits(left.shape[-1])
    return scales.narrow(left, scales.times(sizes, 2.0 ** (1 - bits)))


def _rows(left: Tensor) -> Narrowed:
    """Each row has its own scale, so a small token keeps its digits beside a huge one."""
    return scales.shared(left, "rows", _narrow_rows)


def _column_scales(right: Tensor) -> Tensor:
    terms = right.shape[-2]
    sizes = scales.sums(right, -2)
    if terms <= _SHORT_SUM and right.shape[-1] >= _MANY_COLUMNS:
        sizes = sizes.amax(-1, keepdim=True)
    return scales.scales_for(sizes, RESULT_BITS - scales.left_bits(terms))


def _by_columns(rows: Narrowed, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """The product with a right operand that has to be converted, and so can be scaled for free."""
    is_stored = right.dtype == torch.bfloat16
    column_scales = scales.kept(right, _column_scales) if is_stored else _column_scales(right)
    result = rows.values @ scales.narrow(right, column_scales).values
    if column_scales.shape[-1] == 1:
        return _widened(result, rows.scales * column_scales, bias)
    return _widened(result * rows.scales, column_scales, bias)


def _factor_for_left(right: Tensor) -> Tensor:
    """What turns the size of a left row into its scale, if `right` is used as it is."""
    largest_column = scales.sums(right, -2).amax().clamp_min(1.0)
    return scales.scales_for(largest_column, RESULT_BITS - 1)


def _by_float16(left: Tensor, right: Tensor, factor: Tensor, bias: Tensor | None = None) -> Tensor:
    """The product with a float16 right operand, which is not copied. The left one makes room."""
    sizes = scales.shared(left, "sizes", _row_sizes)
    rows = scales.narrow(left, scales.times(sizes, factor))
    return _widened(rows.values @ right, rows.scales, bias)


def _widened(result: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    """Scale back, widen and add the bias, in one kernel."""
    return result * factors if bias is None else torch.addcmul(bias, result, factors)


class _Product(torch.autograd.Function):
    """It keeps the left operand in float16, and only if the right one needs a gradient."""

    @staticmethod
    def forward(
        ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None, link: Tensor | None
    ) -> Tensor:
        ctx.left_shape = left.shape
        ctx.bias_shape = None if bias is None else bias.shape
        if not ctx.needs_input_grad[1]:
            ctx.save_for_backward(right, None, None, None)
            return _multiply(left, right, bias)
        rows = _rows(left)
        ctx.save_for_backward(right, rows.values, rows.scales, link)
        return _by_columns(rows, right, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        right, left_values, left_scales, link = ctx.saved_tensors
        left = Narrowed(left_values, left_scales)
        for_left = None
        for_right = None
        for_bias = None
        if not ctx.needs_input_grad[1]:
            for_left = matmul(gradient, right.mT)
        elif torch.is_grad_enabled():  # This pass is to be differentiated in its turn.
            for_left = matmul(gradient, right.mT)
            wide_left = scales.restored(left, link)
            for_right = matmul(_as_rows(wide_left, right).mT, _as_rows(gradient, right))
        else:
            rows = _rows(gradient)
            if ctx.needs_input_grad[0]:
                for_left = _by_columns(rows, right.mT)
            for_right = _gradient_of_right(left, rows, right)
        if for_left is not None:
            for_left = for_left.sum_to_size(ctx.left_shape)
        if for_right is not None:
            warn_of_float16_gradient(right)
            for_right = for_right.sum_to_size(right.shape)
        if ctx.bias_shape is not None and ctx.needs_input_grad[2]:
            for_bias = gradient.sum_to_size(ctx.bias_shape)
        return for_left, for_right, for_bias, None


def _as_rows(tensor: Tensor, right: Tensor) -> Tensor:
    """If all of a batch meets the same matrix, its gradient is one sum over all the rows."""
    return tensor.flatten(0, -2) if right.ndim == 2 else tensor


def _gradient_of_right(left: Narrowed, gradient: Narrowed, right: Tensor) -> Tensor:
    """`left.mT @ gradient`, which sums over rows that all have different scales.

    Both scales go into the narrower operand. A huge token with a tiny gradient then weighs what it
    should, and the wider operand is used as it is.
    """
    weights = left.scales * gradient.scales
    left_is_narrower = left.values.shape[-1] < gradient.values.shape[-1]
    narrower, wider = (left, gradient) if left_is_narrower else (gradient, left)
    weighted = _as_rows(narrower.values * weights, right).mT
    values = _as_rows(wider.values, right)
    if values.shape[-2] <= _LONG_SUM:
        result = _by_float16(weighted, values, _factor_for_left(values))
    else:
        result = _by_columns(_rows(weighted), values)
    return result if left_is_narrower else result.mT


class _ByConstant(torch.autograd.Function):
    """The right operand is made again for each pass, by dequantizing or widening what is stored."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, make_right: Callable[[], Tensor], rescaled: bool) -> Tensor:
        ctx.make_right = make_right
        ctx.rescaled = rescaled
        right = make_right()
        if not rescaled or left.numel() == 0:
            return left.float() @ right.float()
        if right.dtype == torch.float16:
            return _by_float16(left, right, _factor_for_left(right))
        return _by_columns(_rows(left), right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        make_right = ctx.make_right
        with _compat.autocast_off("cpu"), _compat.autocast_off(_compat.ACCELERATOR):
            return by_constant(gradient, lambda: make_right().mT, ctx.rescaled), None, None
