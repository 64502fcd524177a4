"""Rescaled `scaled_dot_product_attention`.

A fused kernel keeps its scores in float32, so only what goes in and comes out has to fit float16.
The softmax needs the true scores, so each channel of the queries is multiplied by what that of the
keys is divided by. The kernel's own backward pass is used too: `_Leave` scales the gradient that
goes into it, and sends that scale to `_Enter` as the gradient of a token between the two.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from halfstep.torch._rescaled import scales
from halfstep.torch._rescaled.matmul import matmul
from halfstep.torch._rescaled.scales import RESULT_BITS, Narrowed

_WITHIN_A_HEAD = (-2, -1)

# Values multiply the gradient inside the kernel, so they cannot have all of the range.
_VALUE_BITS = 5

# A key's gradient sums over all queries, so queries are kept smaller than keys, by this squared.
_QUERY_DISCOUNT = 8

# A channel whose largest query times its largest key is below 2 to this power adds nothing that
# the softmax notices. It is scaled up to that, which keeps its digits for the gradients.
_NEGLIGIBLE_EXPONENT = -20

# A mask entry below minus 2 to this power, as -1e9 is, absorbs ordinary scores in float32.
_ABSORBING_EXPONENT = 29


class _Settings(NamedTuple):
    dropout: float
    is_causal: bool
    scale: float


class _Scales(NamedTuple):
    """Each has one entry for each head, and the first two have one for each channel of it."""

    query: Tensor
    key: Tensor
    value: Tensor
    largest_query: Tensor  # Once it is scaled.
    largest_key: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention`."""
    if enable_gqa:  # Where there is no FlashAttention, as on a T4, the kernel would use float32.
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if abs(scale) > 1:  # It would magnify what is taken to be negligible.
        query = query.float() * scale
        scale = 1.0
    settings = _Settings(dropout_p, is_causal, scale)
    if _can_fuse(query, key, value, attn_mask, settings):
        return _fused(query, key, value, attn_mask, settings)
    return _unfused(query, key, value, attn_mask, settings)


def _can_fuse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: _Settings
) -> bool:
    if mask is not None and mask.requires_grad:
        return False
    if settings.dropout == 1 or (settings.dropout > 0 and query.is_cpu):  # It has no such kernel.
        return False
    if query.ndim != 4 or key.shape[:-1] != value.shape[:-1]:
        return False
    return query.shape[:2] == key.shape[:2] and key.ndim == 4


def _unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: _Settings
) -> Tensor:
    """Two rescaled products, with the softmax between them in float32."""
    scores = matmul(query * settings.scale, key.mT)
    if settings.is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return matmul(functional.dropout(weights, settings.dropout), value)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: _Settings
) -> Tensor:
    head_scales = _head_scales(query.detach(), key.detach(), value.detach())
    balanced = query.detach() / head_scales.query
    # A query that still does not fit, times some key, is above 2**29 in one channel. It is scaled
    # down, as such scores pick one key at any scale.
    row_scales = scales.scales_for(scales.peaks(balanced, -1), RESULT_BITS).clamp_min(1.0)
    divisors = row_scales
    narrow_mask = mask
    if mask is not None and mask.dtype != torch.bool:
        narrow_mask, tops = scales.shared(mask, "mask", _narrow_mask)
        divisors = row_scales.masked_fill(tops < -(2.0**_ABSORBING_EXPONENT), math.inf)

    *narrowed, token = _Enter.apply(query, key, value, balanced, divisors, head_scales)
    result = functional.scaled_dot_product_attention(
        narrowed[0],
        narrowed[1],
        narrowed[2],
        narrow_mask,
        settings.dropout,
        settings.is_causal,
        scale=settings.scale,
    )
    links = [scales.link_to(operand) for operand in (query, key, value)]
    detached = [operand.detach() for operand in narrowed]
    return _Leave.apply(result, token, *links, *detached, row_scales, mask, head_scales, settings)


def _narrow_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mask in float16, less each row's top, which the softmax does not notice. And the tops."""
    for dim in range(mask.ndim - 1):
        if mask.stride(dim) == 0:  # It was expanded, and need not be written out.
            mask = mask.narrow(dim, 0, 1)
    tops = mask.float().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    return (mask - tops).half(), tops


def _head_scales(query: Tensor, key: Tensor, value: Tensor) -> _Scales:
    """Unless a channel is negligible, its scales for the queries and the keys multiply to one."""
    query_size = scales.peaks(query, -2)
    key_size = scales.peaks(key, -2)
    negligible_score = 2.0**_NEGLIGIBLE_EXPONENT
    mean_size = (query_size.sqrt() * key_size.sqrt()).clamp_min(math.sqrt(negligible_score))
    key_target = (mean_size * _QUERY_DISCOUNT).clamp_max(2.0 ** (RESULT_BITS - 1))
    key_scales = scales.scales_for(key_size / key_target, 1)
    when_negligible = scales.scales_for(query_size * _QUERY_DISCOUNT / mean_size, 1)
    is_negligible = query_size * key_size < negligible_score
    query_scales = torch.where(is_negligible, when_negligible, key_scales.reciprocal())
    # A kernel may take a row of NaN scores for a masked one, and give zeros for it.
    nan_unless_finite = (mean_size * 0).sum(-1, keepdim=True)
    value_scales = scales.scales_for(scales.peaks(value, _WITHIN_A_HEAD), _VALUE_BITS)
    largest_query = (query_size / query_scales).amax(-1, keepdim=True)
    return _Scales(
        query=query_scales,
        key=key_scales,
        value=value_scales + nan_unless_finite,
        largest_query=largest_query.clamp_max(2.0**RESULT_BITS),
        largest_key=(key_size / key_scales).amax(-1, keepdim=True),
    )


def _gradient_scales(gradient: Tensor, head_scales: _Scales, settings: _Settings) -> Tensor:
    """Those under which nothing in the kernel's backward pass can overflow."""
    rows = scales.sums(gradient, -1)
    largest_value = 2.0**_VALUE_BITS
    # A score's gradient is at most half of its row's sum times the largest value, and those of a
    # row add up to at most four times that.
    per_query = (head_scales.largest_query * (abs(settings.scale) * largest_value / 2)).clamp_min(1)
    per_key = (head_scales.largest_key * abs(settings.scale)).clamp_min(1) * (2 * largest_value)
    of_keys_and_values = rows.sum(-2, keepdim=True) * per_query
    of_queries = rows.amax(-2, keepdim=True) * per_key
    bound = of_keys_and_values.maximum(of_queries) / (1 - settings.dropout)
    return scales.scales_for(bound, RESULT_BITS)


class _Enter(torch.autograd.Function):
    """Narrows the operands, and widens their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        balanced_query: Tensor,
        row_divisors: Tensor,
        head_scales: _Scales,
    ) -> tuple[Tensor, ...]:
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(head_scales.query, head_scales.key, head_scales.value)
        return (
            scales.narrow(balanced_query, row_divisors).values,
            scales.narrow(key, head_scales.key).values,
            scales.narrow(value, head_scales.value).values,
            torch.zeros_like(head_scales.value),
        )

    @staticmethod
    def backward(
        ctx: Any, of_query: Tensor, of_key: Tensor, of_value: Tensor, gradient_scales: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if gradient_scales is None:  # `_Leave` has sent the gradients by another way.
            return None, None, None, None, None, None
        query_scales, key_scales, value_scales = ctx.saved_tensors
        score_scales = gradient_scales * value_scales
        for_query = of_query * (score_scales * key_scales)
        for_key = of_key * (score_scales * query_scales)
        return for_query, for_key, of_value * gradient_scales, None, None, None


class _Leave(torch.autograd.Function):
    """Widens the result, and narrows its gradient.

    It is given the operands too, for second derivatives, which no fused kernel has.
    """

    @staticmethod
    def forward(
        ctx: Any,
        result: Tensor,
        token: Tensor,
        query_link: Tensor | None,
        key_link: Tensor | None,
        value_link: Tensor | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        row_scales: Tensor,
        mask: Tensor | None,
        head_scales: _Scales,
        settings: _Settings,
    ) -> Tensor:
        ctx.settings = settings
        links = (query_link, key_link, value_link)
        ctx.save_for_backward(*links, query, key, value, row_scales, mask, *head_scales)
        return result * head_scales.value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        links = saved[:3]
        query, key, value, row_scales, mask = saved[3:8]
        head_scales = _Scales(*saved[8:])
        for_the_rest = [None] * 7
        if torch.is_grad_enabled():  # This pass is to be differentiated in its turn.
            operands = [
                Narrowed(query, row_scales * head_scales.query),
                Narrowed(key, head_scales.key),
                Narrowed(value, head_scales.value),
            ]
            for_links = _unfused_gradients(gradient, operands, links, mask, ctx.settings)
            return None, None, *for_links, *for_the_rest
        gradient_scales = _gradient_scales(gradient, head_scales, ctx.settings)
        narrowed = scales.narrow(gradient, gradient_scales)
        return narrowed.values, gradient_scales, None, None, None, *for_the_rest


def _unfused_gradients(
    gradient: Tensor,
    operands: list[Narrowed],
    links: tuple[Tensor | None, ...],
    mask: Tensor | None,
    settings: _Settings,
) -> list[Tensor | None]:
    """The gradient of each link, in a form that can be differentiated."""
    if settings.dropout > 0:
        raise NotImplementedError(
            "A fused attention kernel with dropout has no second derivative. Set the dropout to 0, "
            'or compute attention step by step, as attn_implementation="eager" does.'
        )
    query, key, value = map(scales.restored, operands, links)
    result = _unfused(query, key, value, mask, settings)
    wanted = [operand for operand in (query, key, value) if operand.requires_grad]
    gradients = iter(torch.autograd.grad(result, wanted, gradient, create_graph=True))
    return [None if link is None else next(gradients) for link in links]
