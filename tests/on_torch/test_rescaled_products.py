"""Each rescaled product against float64, over float32's range and in both passes."""

import functools
import math

import pytest
import torch
from support.torch_device import DEVICE
from support.torch_products import Products
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from halfstep import full_range

pytestmark = pytest.mark.usefixtures("on_torch_device")

ROUNDING = 2e-3  # A few roundings to ten bits.


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def rescaled(function):
    return full_range(Call(function))


def draw(shape, size=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator, device="cpu") * size).to(DEVICE)


def error(actual, expected, dim=None):
    """The relative distance, of the whole or of the worst slice."""
    difference = torch.linalg.vector_norm(actual.cpu().double() - expected.cpu(), dim=dim)
    return (difference / torch.linalg.vector_norm(expected.cpu(), dim=dim)).max().item()


def both_passes(function, operands, gradient_size=1.0):
    """The result, and then each operand's gradient."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = function(*leaves)
    gradient = draw(result.shape, gradient_size, seed=9).to(result.device, result.dtype)
    return [result, *torch.autograd.grad(result, leaves, gradient)]


def in_float64(operands):
    return [operand.cpu().double() for operand in operands]


def assert_like_float64(function, operands, gradient_size=1.0, tolerance=ROUNDING):
    with Products() as products:
        actual = both_passes(rescaled(function), operands, gradient_size)
    expected = both_passes(function, in_float64(operands), gradient_size)
    assert [(each.shape, each.dtype) for each in actual] == [
        (each.shape, torch.float32) for each in expected
    ]
    assert max(map(error, actual, expected)) < tolerance
    assert all(each.isfinite().all() for each in actual)
    assert (products.float16_share, products.host_reads) == (1, 0)


def einsum(equation):
    return functools.partial(torch.einsum, equation)


def with_settings(function, **settings):
    return functools.partial(function, **settings)


BILINEAR = {
    "linear": (F.linear, (2, 5, 48), (40, 48)),
    "linear, of a short sum": (F.linear, (7, 4), (40, 4)),
    "linear, of a vector": (F.linear, (48,), (6, 48)),
    "linear, by keyword": (lambda x, w: F.linear(input=x, weight=w), (3, 48), (6, 48)),
    "operator": (lambda a, b: a @ b, (2, 3, 5, 40), (2, 3, 40, 6)),
    "broadcast": (torch.matmul, (3, 1, 5, 8), (2, 8, 6)),
    "matrix on the left": (torch.matmul, (5, 8), (2, 8, 6)),
    "vector on the left": (torch.matmul, (8,), (2, 8, 6)),
    "mv": (torch.mv, (9, 8), (8,)),
    "bmm": (torch.Tensor.bmm, (2, 5, 8), (2, 8, 6)),
    "many rows": (F.linear, (33000, 3), (2, 3)),
    "einsum": (einsum("bqhd,bkhd->bhqk"), (2, 5, 3, 8), (2, 6, 3, 8)),
    "einsum, implicit": (einsum("...ij,...kj"), (2, 1, 5, 8), (3, 6, 8)),
    "einsum, with a diagonal and a sum": (einsum("iijx,jk->ki"), (5, 5, 8, 2), (8, 6)),
    "tensordot": (with_settings(torch.tensordot, dims=([0, 2], [1, 0])), (4, 5, 3), (3, 4, 6)),
    "conv1d": (with_settings(F.conv1d, stride=2, padding=1), (2, 4, 12), (6, 4, 3)),
    "conv2d": (with_settings(F.conv2d, stride=(2, 3), groups=2), (2, 4, 8, 9), (6, 2, 3, 2)),
    "conv2d, same": (
        with_settings(F.conv2d, padding="same", dilation=(1, 2)),
        (4, 7, 7),
        (3, 4, 2, 3),
    ),
    "depthwise": (with_settings(F.conv2d, groups=4, padding=1), (2, 4, 5, 5), (8, 1, 3, 3)),
    "conv3d": (F.conv3d, (2, 3, 4, 4, 4), (4, 3, 2, 2, 2)),
    "transposed": (
        with_settings(F.conv_transpose2d, stride=2, padding=1, output_padding=1, groups=2),
        (2, 4, 4, 5),
        (4, 3, 3, 3),
    ),
}
each_product = pytest.mark.parametrize(
    ("function", "left", "right"), BILINEAR.values(), ids=BILINEAR
)


@each_product
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1e6, 1e6, 1e9), (1e-9, 1e-6, 1e-12), (1e30, 1e-30, 1), (1, 1, 1e-30)]
)
def test_over_the_range_of_float32(function, left, right, sizes):
    assert_like_float64(function, [draw(left, sizes[0]), draw(right, sizes[1], 1)], sizes[2])


@each_product
def test_a_loss_scale_changes_no_bit(function, left, right):
    operands = [draw(left), draw(right, seed=1)]
    _, *plain = both_passes(rescaled(function), operands)
    _, *scaled = both_passes(rescaled(function), operands, 2.0**30)
    assert all(torch.equal(a * 2.0**30, b) for a, b in zip(plain, scaled, strict=True))


@each_product
def test_zeros_give_zeros_and_nan_or_inf_comes_out(function, left, right):
    operands = [draw(left), draw(right, seed=1)]
    for index in range(2):
        changed = list(operands)
        changed[index] = torch.zeros_like(operands[index])
        passes = both_passes(rescaled(function), changed)
        assert not passes[0].any()
        assert not passes[2 - index].any()
        assert passes[1 + index].isfinite().all()
        for bad in (math.nan, math.inf):
            changed[index] = operands[index].clone()
            changed[index].view(-1)[0] = bad
            is_broken = ~function(*changed).isfinite()
            assert not rescaled(function)(*changed)[is_broken].isfinite().any()
    for bad in (math.nan, math.inf):
        _, *gradients = both_passes(rescaled(function), operands, bad)
        assert not any(gradient.isfinite().all() for gradient in gradients)


def penalty_gradients(function, operands):
    """Those of a gradient penalty."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = function(*leaves)
    first = torch.autograd.grad(result.square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


@each_product
def test_second_derivatives(function, left, right):
    operands = [draw(left, 1e3), draw(right, 1e2, seed=1)]
    with Products() as products:
        actual = penalty_gradients(rescaled(function), operands)
    assert max(map(error, actual, penalty_gradients(function, in_float64(operands)))) < 3 * ROUNDING
    has_outer_products = len(left) == 1 or len(right) == 1
    assert products.float16_share == (2 / 3 if has_outer_products else 1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 5, 48), (6, 48), (6,)]),
        (torch.addmm, [(6,), (5, 8), (8, 6)]),
        (with_settings(torch.baddbmm, beta=0.5, alpha=3), [(2, 5, 6), (2, 5, 8), (2, 8, 6)]),
        (torch.addbmm, [(5, 6), (2, 5, 8), (2, 8, 6)]),
        (torch.addmv, [(5,), (5, 8), (8,)]),
        (F.bilinear, [(2, 3, 5), (2, 3, 6), (4, 5, 6), (4,)]),
        (F.conv2d, [(2, 3, 5, 5), (4, 3, 2, 2), (4,)]),
        (einsum("ab,bc,cd->da"), [(4, 5), (5, 6), (6, 7)]),
        (lambda *matrices: torch.linalg.multi_dot(matrices), [(4, 5), (5, 6), (6, 7)]),
        (lambda x: x @ x, [(6, 6)]),
    ],
)
def test_other_numbers_of_operands(function, shapes):
    assert_like_float64(function, [draw(shape, 1e5, seed) for seed, shape in enumerate(shapes)])


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [(F.linear, (0, 8), (4, 8)), (torch.matmul, (3, 0), (0, 4)), (F.conv1d, (0, 2, 5), (3, 2, 2))],
)
def test_empty_operands(function, left, right):
    operands = [draw(left), draw(right)]
    torch.testing.assert_close(
        both_passes(rescaled(function), operands), both_passes(function, operands)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_small_tokens_and_channels_keep_their_digits_beside_huge_ones(dtype):
    x = draw((6, 64)) * torch.tensor([1e12, 1e-12, 1, 1e5, 1, 1])[:, None]
    x[2, 0] = 1e6  # The weights ignore this outlier.
    weight = draw((40, 64), 0.02, seed=1)
    weight[:, 0] = 0
    weight[3] *= 1e5
    weight = weight.to(dtype)
    actual = rescaled(F.linear)(x, weight)
    layer = full_range(nn.Linear(64, 40, bias=False).to(dtype))
    layer.weight.data = weight
    expected = F.linear(*in_float64([x, weight]))
    for result in (actual, layer(x)):
        assert error(result[:, 4:], expected[:, 4:], dim=1) < 2 * ROUNDING


@pytest.mark.parametrize(("function", "shape"), [(F.linear, (6, 48)), (F.conv1d, (6, 4, 9))])
def test_a_huge_token_with_a_tiny_gradient_does_not_drown_the_others(function, shape):
    def normalized(x, weight):
        return F.normalize(function(x, weight).flatten(1))

    x = draw(shape)
    x[0] *= 1e12
    assert_like_float64(normalized, [x, draw((8, *shape[1:]), seed=1)])


def test_an_outer_product_is_exact():
    positions = torch.arange(5000.0, 5008.0)[:, None]
    frequencies = draw((1, 8))
    assert torch.equal(rescaled(torch.matmul)(positions, frequencies), positions @ frequencies)


def test_integers_and_float64_are_left_as_they_are():
    x = draw((4, 4)).cpu().double()
    assert torch.equal(rescaled(torch.matmul)(x, x), x @ x)
    whole = (x * 1e4).long()
    assert torch.equal(rescaled(torch.matmul)(whole, whole), whole @ whole)


# Attention

SEES = draw((2, 1, 6, 7), seed=5).cpu() > -0.5
SEES[0, 0, 0] = False
BIAS = draw((1, 4, 6, 7), seed=6).cpu()


def attention(mask=None, **settings):
    def attend(query, key, value):
        placed = None if mask is None else mask.to(query.device)
        if placed is not None and placed.is_floating_point():
            placed = placed.to(query.dtype)
        return F.scaled_dot_product_attention(query, key, value, placed, **settings)

    return attend


ATTENTION = {
    "plain": (attention(), 4),
    "causal": (attention(is_causal=True, scale=0.1), 4),
    "grouped": (attention(enable_gqa=True), 2),
    "broadcast": (attention(), 1),
    "boolean mask": (attention(SEES), 4),
    "boolean mask, broadcast": (attention(SEES), 1),
    "large bias": (attention(BIAS + 1e5), 4),
    "infinite mask": (attention(BIAS.masked_fill(~SEES, -math.inf)), 4),
}
each_attention = pytest.mark.parametrize(("function", "heads"), ATTENTION.values(), ids=ATTENTION)


def heads_of(sizes, heads=4):
    shapes = [(2, 4, 6, 16), (2, heads, 7, 16), (2, heads, 7, 16)]
    return [
        draw(shape, size, seed)
        for seed, (shape, size) in enumerate(zip(shapes, sizes, strict=True))
    ]


@each_attention
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (1e8, 1e-8, 1e12, 1e9), (1e-7, 1e7, 1e-9, 1e-12), (1e-9, 1e-9, 1, 1)]
)
def test_attention_over_the_range(function, heads, sizes):
    assert_like_float64(function, heads_of(sizes[:3], heads), sizes[3], tolerance=2 * ROUNDING)


@each_attention
def test_second_derivatives_of_attention(function, heads):
    operands = heads_of((1, 1, 1e6), heads)
    actual = penalty_gradients(rescaled(function), operands)
    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradients(function, in_float64(operands))
    assert max(map(error, actual, expected)) < 5 * ROUNDING


def test_attention_stays_fused():
    with Products() as products:
        both_passes(rescaled(attention()), [x.cpu() for x in heads_of((1, 1, 1e6))])
    assert not products.names["bmm"]


@pytest.mark.parametrize("size", [1e3, 1e6, 1e15])
def test_huge_scores_pick_the_same_keys_and_give_finite_gradients(size):
    operands = heads_of((size, size, 1))
    result, *gradients = both_passes(rescaled(attention()), operands)
    assert error(result, attention()(*in_float64(operands))) < ROUNDING
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_huge_last_token_leaves_the_earlier_ones_as_they_were():
    operands = [x[:, :, :6].clone() for x in heads_of((1, 1, 1))]
    for operand in operands:
        operand[:, :, -1] *= 1e5
    function = attention(is_causal=True)
    assert error(rescaled(function)(*operands), function(*in_float64(operands)), -1) < 3 * ROUNDING


def test_queries_and_keys_with_outliers_in_different_channels():
    query, key, value = (draw((1, 1, 16, 16), seed=seed) for seed in range(3))
    query[..., 0], key[..., 0] = 1e7, 0
    query[..., 1], key[..., 1] = 0, 1e7
    attend = F.scaled_dot_product_attention
    expected = attend(*in_float64([query, key, value]))
    assert error(rescaled(attend)(query, key, value), expected) < ROUNDING


def test_attention_with_a_huge_scale():
    operands = [draw((1, 2, 8, 8), size, seed) for seed, size in enumerate([1e-4, 1e-3, 1])]
    assert_like_float64(with_settings(F.scaled_dot_product_attention, scale=3e6), operands)


def test_rows_that_minus_1e9_hides_wholly_get_the_mean_as_in_float32():
    query, key, value = (draw((1, 1, 4, 8), seed=seed) for seed in range(3))
    result = rescaled(F.scaled_dot_product_attention)(query, key, value, torch.full((4, 4), -1e9))
    assert error(result, value.double().mean(-2, keepdim=True).expand_as(value)) < ROUNDING


def test_a_transposed_convolution_whose_output_padding_is_as_long_as_its_stride():
    function = with_settings(F.conv_transpose2d, output_padding=(1, 0), dilation=2)
    assert_like_float64(function, [draw((2, 3, 4, 5)), draw((3, 2, 2, 2), seed=1)])


def test_rows_that_a_finite_mask_hides_wholly_are_as_in_float32():
    zeros = torch.zeros(6, 7)
    function = attention(zeros.masked_fill(~SEES.to(zeros.device), torch.finfo(torch.float32).min))
    operands = heads_of((1, 1, 1e6))
    assert error(rescaled(function)(*operands), function(*operands).double(), -1) < 2 * ROUNDING


def test_a_learned_bias_gets_its_gradient():
    operands = [*heads_of((1, 1, 1e6)), BIAS.to(DEVICE)]
    assert_like_float64(F.scaled_dot_product_attention, operands, 1e-12, 2 * ROUNDING)


def test_dropout_in_attention_draws_the_masks_of_float32():
    operands = [x.cpu() for x in heads_of((1, 1, 1e6))]
    results = []
    for function in (rescaled(attention(dropout_p=0.3)), attention(dropout_p=0.3)):
        torch.manual_seed(0)
        results.append(both_passes(function, operands))
    assert max(map(error, *results)) < 2 * ROUNDING


def test_all_queries_on_one_key_do_not_overflow_its_gradient():
    query = torch.ones(1, 1, 1024, 16)
    key = torch.zeros(1, 1, 2, 16)
    value = torch.stack([torch.ones(16), -torch.ones(16)])[None, None]
    operands = [x.requires_grad_() for x in (query * 4, key, value)]
    rescaled(attention())(*operands).sum().backward()
    assert error(key.grad[0, 0, 0], torch.full((16,), 1024 * 8.0).double()) < ROUNDING


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_or_inf_comes_out_of_attention(index, bad):
    operands = heads_of((1, 1, 1))
    operands[index][0, 0, 0, 0] = bad
    result = rescaled(attention())(*operands)
    assert not result[0, 0].isfinite().all()
    assert result[1].isfinite().all()


def test_attention_on_zeros():
    operands = heads_of((0, 0, 0))
    assert not any(each.any() for each in both_passes(rescaled(attention()), operands)[:3])
