"""Each of PyTorch's functions that holds a product, and what stands in for it.

The arguments have PyTorch's names, since callers may give them by keyword.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.torch._rescaled import attention, convolution, einsum
from halfstep.torch._rescaled.matmul import matmul


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    if input.ndim == 1:
        return _matmul(input[None], other).squeeze(-1 if other.ndim == 1 else -2)
    if other.ndim == 1:
        return matmul(input, other[:, None]).squeeze(-1)
    return matmul(input, other)


def _reflected_matmul(input: Tensor, other: Tensor) -> Tensor:
    return _matmul(other, input)


def _mm(input: Tensor, mat2: Tensor) -> Tensor:
    return matmul(input, mat2)


def _mv(input: Tensor, vec: Tensor) -> Tensor:
    return _matmul(input, vec)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.ndim > 1 and weight.ndim > 1:
        return matmul(input, weight.mT, bias)
    return _added(bias, _matmul(input, weight.t()), beta=1, alpha=1)


def _added(addend: Tensor | None, product: Tensor, beta: float, alpha: float) -> Tensor:
    if alpha != 1:
        product = product * alpha
    if addend is None or beta == 0:  # Then the addend may hold anything, even NaN.
        return product
    return product.add(addend, alpha=beta)


def _addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    if beta == 1 and alpha == 1:
        return matmul(mat1, mat2, input)
    return _added(input, matmul(mat1, mat2), beta, alpha)


def _addmm_in_place(input: Tensor, *operands: Tensor, **options: Any) -> Tensor:
    return input.copy_(_addmm(input, *operands, **options))


def _addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(input, _matmul(mat, vec), beta, alpha)


def _baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _addmm(input, batch1, batch2, beta=beta, alpha=alpha)


def _addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _added(input, matmul(batch1, batch2).sum(0), beta, alpha)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = einsum.einsum("...i,oij,...j->...o", input1, weight, input2)
    return _added(bias, product, beta=1, alpha=1)


def _einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """The operands may come in one list."""
    tensors: list[Tensor] = []
    for operand in operands:
        tensors.extend([operand] if isinstance(operand, Tensor) else operand)
    return einsum.einsum(equation, *tensors)


def _multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    result = tensors[0]
    for tensor in tensors[1:]:
        result = _matmul(result, tensor)
    return result


def _grouped(
    input: Tensor, mat2: Tensor, offs: Tensor, bias: None = None, out_dtype: object = None
) -> Tensor:
    """The rows up to each offset meet one expert's matrix. Any rows beyond the last give zeros."""
    ends = offs.tolist()
    *groups, rest = input.tensor_split(ends)
    pairs = zip(groups, mat2.unbind(), strict=True)
    results = [matmul(rows, matrix) for rows, matrix in pairs if len(rows)]
    zeros = input.new_zeros(len(rest), mat2.shape[-1], dtype=torch.float32)
    return torch.cat([*results, zeros])


STAND_INS: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "bilinear": _bilinear,
    "matmul": _matmul,
    "linalg_matmul": _matmul,
    "__matmul__": _matmul,
    "__rmatmul__": _reflected_matmul,
    "mm": _mm,
    "bmm": _mm,
    "mv": _mv,
    "addmm": _addmm,
    "addmm_": _addmm_in_place,
    "addmv": _addmv,
    "baddbmm": _baddbmm,
    "addbmm": _addbmm,
    "linalg_multi_dot": _multi_dot,
    "einsum": _einsum,
    "tensordot": einsum.tensordot,
    "conv1d": convolution.convolve,
    "conv2d": convolution.convolve,
    "conv3d": convolution.convolve,
    "conv_transpose1d": convolution.convolve_transposed,
    "conv_transpose2d": convolution.convolve_transposed,
    "conv_transpose3d": convolution.convolve_transposed,
    "scaled_dot_product_attention": attention.attend,
    "_grouped_mm": _grouped,
    "transformers::grouped_mm_fallback": _grouped,  # What it calls instead, on a T4.
}
"""By the name of the function, which is the same for a method of a tensor."""

GROUPED = ("_grouped_mm", "transformers::grouped_mm_fallback")

WITHOUT_STAND_IN = (
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "lstm_cell",
    "gru_cell",
    "rnn_tanh_cell",
    "rnn_relu_cell",
    "flex_attention",
    "chain_matmul",
    "inner",
    "conv_tbc",
    "convolution",
    "baddbmm_",
    "addbmm_",
    "_sparse_mm",
)
"""These hold products too, which run in float32."""
