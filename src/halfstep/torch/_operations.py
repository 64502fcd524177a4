"""Watches a pass's operations, below autocast and autograd, and keeps a reference in float32."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep._arrays import torch as arrays
from halfstep.diagnosis.trace import Trace
from halfstep.integrations import bitsandbytes
from halfstep.torch import _compat, _own_passes, _treated
from halfstep.torch._batches import arrays_in, map_arrays
from halfstep.torch._halves import HALVES
from halfstep.torch._multiply_adds import multiply_adds

# What a seed gives can depend on the dtype, so these draw in float32 in both passes.
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal", "native_dropout"}
_DRAWS_IN_PLACE = {"normal_", "uniform_", "bernoulli_", "exponential_"}
_FUSED_WITH_DROPOUT = ("_scaled_dot_product", "_cudnn_rnn")  # Their masks cannot be matched.


@contextlib.contextmanager
def watched(trace: Trace, is_reference: bool) -> Iterator[None]:
    """Count the block's products in `trace`. If `is_reference`, compute all of it in float32.

    A model's own autocast stays off in a reference, and is float16 otherwise.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_own_passes.marked())
        for device in ("cpu", _compat.ACCELERATOR):  # These put back the caller's own settings.
            stack.enter_context(torch.autocast(device, enabled=False))
        if is_reference:
            stack.enter_context(_compat.AUTOCAST_SWITCH.through(_keep_autocast_off))
            stack.enter_context(arrays.TRUE_FLOAT32)
            stack.enter_context(_InFloat32(trace))
        else:
            stack.enter_context(_compat.AUTOCAST_DTYPE.through(_autocast_to_float16))
            stack.enter_context(_InFloat16(trace))
        yield


def _keep_autocast_off(set_enabled: Callable[..., None], *args: object) -> None:
    device = args[:-1]  # Older callers name none.
    set_enabled(*device, False)


def _autocast_to_float16(set_dtype: Callable[..., None], device: str, dtype: torch.dtype) -> None:
    set_dtype(device, torch.float16 if dtype == torch.bfloat16 else dtype)


class _Counting(_compat.TorchDispatchMode):
    """Runs each operation as a subclass says, and counts the products of the forward pass."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        name = func.overloadpacket.__name__
        result = self._run(name, func, args, kwargs or {})
        is_forward_pass = self._trace.loss is None
        count = multiply_adds(name, args, result) if is_forward_pass else 0
        if count:
            self._trace.count_product(count, half=arrays_in(result)[0].dtype == torch.float16)
        return result

    def _run(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
        raise NotImplementedError


class _InFloat32(_Counting):
    """Nothing is narrowed, and a weight is widened only for as long as it is being used."""

    def _run(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
        if func.is_view or _treated.is_as_written():
            return func(*args, **kwargs)
        # Autograd casts each gradient to the dtype of its tensor, and checks that it has it.
        if _compat.is_in_backward() and (
            name == "_to_copy" or _compat.differentiates_half_precision()
        ):
            return func(*args, **kwargs)
        if _compat.writes_in_place(func):
            target = args[:1]
            operands = args[1:] if _holds_half(target) else _widened(args[1:])
            return func(*target, *operands, **kwargs)
        if func.namespace == "aten":
            return func(*_widened(args), **_widened(kwargs))
        # A custom kernel may take nothing but half precision, so it is only watched.
        result = func(*args, **kwargs)
        is_a_stored_weight = name in bitsandbytes.DEQUANTIZERS
        if _holds_half(result) and not is_a_stored_weight and self._trace.narrow_at is None:
            self._trace.narrow_at = self._trace.path
        return result


class _InFloat16(_Counting):
    """Operations run as they are, but draw the random numbers that float32 would."""

    def _run(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
        if name in _DRAWS_IN_PLACE and _holds_half(args[0]):
            drawn = func(*_widened(args), **kwargs)
            return args[0].copy_(drawn)
        if name in _DRAWS:
            dtype = kwargs.get("dtype") or getattr(args[0], "dtype", None)
            if dtype in HALVES:
                drawn = func(*_widened(args), **_widened(kwargs))
                return map_arrays(lambda x: x.to(dtype) if x.is_floating_point() else x, drawn)
        has_own_dropout = name.startswith(_FUSED_WITH_DROPOUT) and not name.endswith("cpu")
        if has_own_dropout and self._trace.training:
            self._trace.note_unmatched_draw()
        return func(*args, **kwargs)


def _holds_half(tree: object) -> bool:
    return any(isinstance(x, Tensor) and x.dtype in HALVES for x in arrays_in(tree))


def _widened(tree: Any) -> Any:
    """An operation's arguments, with float32 for each tensor and dtype in half precision."""

    def widen(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return torch.float32 if x in HALVES else x
        return x.float() if x.dtype in HALVES else x

    return map_arrays(widen, tree, lambda x: isinstance(x, torch.dtype))
