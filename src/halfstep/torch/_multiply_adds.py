"""Counts the multiply-adds of PyTorch's products, convolutions, attention and recurrent kernels.

`torch.utils.flop_counter` has no formula for a matrix times a vector, for the CPU's attention or
for a recurrent layer, which would leave those out of a report's share of float16.
"""

import math
from typing import Any

from torch import Tensor

from halfstep.integrations import bitsandbytes


def multiply_adds(name: str, args: tuple[Any, ...], result: Any) -> int:
    """Those of one call of the ATen operation with that name, or 0 if it holds no product."""
    if name in ("mm", "bmm", "mv"):
        return _of_product(left=args[0], result=result)
    if name in bitsandbytes.PRODUCTS:
        return _of_product(left=args[0], result=result[0] if isinstance(result, tuple) else result)
    if name in ("_grouped_mm", "grouped_mm_fallback"):
        return _of_product(left=args[0], result=result)
    if name in ("addmm", "addmm_", "baddbmm", "addmv"):  # These take what is added first.
        return _of_product(left=args[1], result=result)
    if name == "convolution":
        inputs, weight, _bias, _stride, _padding, _dilation, transposed, *_ = args
        positions = inputs.numel() if transposed else result.numel()
        return positions * math.prod(weight.shape[1:])
    if name.startswith("_scaled_dot_product"):
        query, key, value, *_ = args
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        return scores * (query.shape[-1] + value.shape[-1])
    if name == "mkldnn_rnn_layer":
        inputs, input_weight, hidden_weight, *_ = args
        return _of_recurrence(inputs, [input_weight, hidden_weight])
    if name == "_cudnn_rnn":
        inputs, weights, *_ = args
        return _of_recurrence(inputs, weights)
    return 0


def _of_product(left: Tensor, result: Tensor) -> int:
    return result.numel() * left.shape[-1]


def _of_recurrence(inputs: Tensor, weights: list[Tensor]) -> int:
    """Each matrix is used once for each step of each sequence."""
    steps = math.prod(inputs.shape[:-1])
    return steps * sum(weight.numel() for weight in weights if weight.ndim > 1)
