"""Watches a pass's operations, below autocast and autograd, and keeps a reference in float32."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep._arrays import torch as arrays
from halfstep.diagnosis.trace import Trace
from halfstep.torch import _compat
from halfstep.torch._batches import arrays_in, map_arrays
from halfstep.torch._repair import HALVES

# What a seed gives can depend on the dtype, so these draw in float32 in both passes.
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal", "native_dropout"}
_DRAWS_IN_PLACE = {"normal_", "uniform_", "bernoulli_", "exponential_"}
_FUSED_WITH_DROPOUT = ("_scaled_dot_product", "_cudnn_rnn")  # Their masks cannot be matched.


def _widened(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return torch.float32 if x in HALVES else x
        return x.float() if x.dtype in HALVES else x

    return map_arrays(widen, tree, lambda x: isinstance(x, torch.dtype))


def _multiply_adds(name: str, args: tuple[Any, ...], result: Any) -> int:
    if name in ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv"):
        return result.numel() * args["add" in name].shape[-1]
    if name == "convolution":
        return (args[0] if args[6] else result).numel() * math.prod(args[1].shape[1:])
    if name.startswith("_scaled_dot_product"):
        query, key, value = args[:3]
        return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        weights = args[1] if name == "_cudnn_rnn" else args[1:3]
        return math.prod(args[0].shape[:-1]) * sum(w.numel() for w in weights if w.ndim > 1)
    return 0


class _Watching(_compat.TorchDispatchMode):
    def __init__(self, trace: Trace, is_reference: bool) -> None:
        super().__init__()
        self._trace, self._run = trace, self._in_float32 if is_reference else self._as_it_is

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        name = func.overloadpacket.__name__
        result = self._run(name, func, args, kwargs or {})
        if self._trace.loss is None and (count := _multiply_adds(name, args, result)):
            self._trace.count_product(count, arrays_in(result)[0].dtype == torch.float16)
        return result

    def _in_float32(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
        """Nothing is narrowed, and a weight is widened only for as long as it is being used."""
        if func.is_view or (name == "_to_copy" and _compat.is_in_backward()):
            return func(*args, **kwargs)
        if _compat.writes_in_place(func):
            return (
                func(*args[:1], *_widened(args[1:]), **kwargs)
                if _is_wide(args[:1])
                else func(*args, **kwargs)
            )
        if func.namespace == "aten":
            return func(*_widened(args), **_widened(kwargs))
        if not _is_wide(result := func(*args, **kwargs)):
            self._trace.narrow_at = self._trace.narrow_at or self._trace.path
        return result

    def _as_it_is(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
        if name in _DRAWS_IN_PLACE and not _is_wide(args[0]):
            return args[0].copy_(func(*_widened(args), **kwargs))
        if (
            name in _DRAWS
            and (dtype := kwargs.get("dtype") or getattr(args[0], "dtype", None)) in HALVES
        ):
            result = func(*_widened(args), **_widened(kwargs))
            return map_arrays(lambda x: x.to(dtype) if x.is_floating_point() else x, result)
        is_fused = name.startswith(_FUSED_WITH_DROPOUT) and not name.endswith("cpu")
        if is_fused and self._trace.training:
            self._trace.note_unmatched_draw()
        return func(*args, **kwargs)


def _is_wide(tree: object) -> bool:
    return not any(isinstance(x, Tensor) and x.dtype in HALVES for x in arrays_in(tree))


@contextlib.contextmanager
def watched(trace: Trace, is_reference: bool) -> Iterator[None]:
    """A model's own autocast stays off in a reference, and is float16 otherwise."""

    def off(switch: Callable[..., None], *args: object) -> None:
        switch(*args[:-1], False)

    def float16(choose: Callable[..., None], device: str, dtype: torch.dtype) -> None:
        choose(device, torch.float16 if dtype == torch.bfloat16 else dtype)

    with contextlib.ExitStack() as stack:
        for device in ("cpu", _compat.ACCELERATOR):  # These put back the caller's own settings.
            stack.enter_context(torch.autocast(device, enabled=False))
        patch, detour = (
            (_compat.AUTOCAST_SWITCH, off) if is_reference else (_compat.AUTOCAST_DTYPE, float16)
        )
        stack.enter_context(patch.through(detour))
        if is_reference:
            stack.enter_context(arrays.TRUE_FLOAT32)
        stack.enter_context(_Watching(trace, is_reference))
        yield
