"""bitsandbytes: how its layers store their weights, and the products in its kernels.

It goes by the names of classes, so a model that has no such layer needs no import of it.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_PACKAGE = "bitsandbytes"
_LARGEST_INT8 = 127
_REPACKS_ON_CPU = "support_avx512bf16_for_cpu"

PRODUCTS = ("gemm_4bit", "gemv_4bit", "int8_scaled_mm", "int8_mixed_scaled_mm")
"""The kernels that multiply their first argument by a quantized weight."""

DEQUANTIZERS = ("dequantize_4bit", "dequantize_blockwise")


def dequantizes(operator: str) -> bool:
    """Whether that operator reads packed codes, which may be stored as if they were floats."""
    return operator.removeprefix(f"{_PACKAGE}::").partition(".")[0] in DEQUANTIZERS


def _is_a(module: nn.Module, name: str) -> bool:
    classes = type(module).__mro__
    return any([cls.__name__ == name and cls.__module__.startswith(_PACKAGE) for cls in classes])


def is_linear(module: nn.Module) -> bool:
    """Whether it is one of the quantized linear layers."""
    return _is_a(module, "Linear4bit") or _is_a(module, "Linear8bitLt")


def keeps_its_own_state(cls: type) -> bool:
    """Such a layer's first pass moves and repacks its tensors. To undo a part would ruin it."""
    return any(each.__module__.startswith(_PACKAGE) for each in cls.__mro__)


def has_stock_forward(module: nn.Module) -> bool:
    """Whether it is a quantized linear layer, and no subclass has added to what that computes."""
    return is_linear(module) and type(module).forward.__module__.startswith(_PACKAGE)


def is_packed(weight: Tensor) -> bool:
    """Whether it holds 4-bit codes. For FSDP they are stored as if they were floats."""
    return getattr(weight, "quant_state", None) is not None


def weight_maker(layer: Any) -> Callable[[], Tensor] | None:
    """A function that dequantizes the layer's weight. `None` if that is not stored quantized."""
    if _is_a(layer, "Linear4bit"):
        return _of_4_bits(layer)
    if layer.weight.dtype != torch.int8:
        return None
    # The layer's first pass moves the scales from the weight to the state.
    row_peaks = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    return functools.partial(_from_8_bits, layer.weight.data, row_peaks)


def _of_4_bits(layer: Any) -> Callable[[], Tensor] | None:
    functional = importlib.import_module(f"{_PACKAGE}.functional")
    # FSDP drops the state from the weight, and the layer keeps another reference for that case.
    state = getattr(layer.weight, "quant_state", None) or layer.quant_state
    if state is None:
        return None
    if getattr(state, "packing_format_for_cpu", False):  # Only its own CPU kernel reads that.
        unpack = functional._convert_weight_packed_for_cpu_inverse
        layer.weight.data, state = unpack(layer.weight.data, state)
        if state.absmax.ndim == 2:  # It leaves the scales transposed, unless it quantizes them.
            state.absmax = state.absmax.T.flatten().float()
    return functools.partial(functional.dequantize_4bit, layer.weight.data.view(-1, 1), state)


def _from_8_bits(levels: Tensor, row_peaks: Tensor) -> Tensor:
    """In float16, from which such a weight is always quantized."""
    steps = row_peaks[:, None] / _LARGEST_INT8
    return torch.mul(levels, steps, out=torch.empty_like(levels, dtype=torch.float16))


@contextlib.contextmanager
def weights_left_in_place(model: nn.Module) -> Iterator[None]:
    """On some CPUs, a pass in evaluation mode would repack 4-bit weights, for good."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if vars(module).get(_REPACKS_ON_CPU):
                undo.callback(setattr, module, _REPACKS_ON_CPU, True)
                setattr(module, _REPACKS_ON_CPU, False)
        yield


def computes_in_float16(module: nn.Module) -> bool:
    """Whether it is a quantized layer that does so on any input, as all 8-bit ones do."""
    return is_linear(module) and getattr(module, "compute_dtype", torch.float16) == torch.float16
