"""Accelerate: float16 where, and as, `Accelerator(mixed_precision="fp16")` has it on CUDA.

That is in the model's `forward`, whose outputs are widened, and inside `accelerator.autocast()`.
Arithmetic that a loss does on those outputs stays in float32.
"""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

from halfstep import _patching
from halfstep.torch import _compat, _watch

_ORIGINAL_FORWARD = "_original_forward"
"""Where Accelerate keeps the `forward` that it has wrapped."""


class MixedPrecision:
    """Turns that on for a block. Between blocks, the model is free to be repaired or saved."""

    def __init__(self) -> None:
        self._is_on = False
        # A compiled model would be compiled anew for each new wrapper, so the last one is kept.
        self._forward: tuple[Callable[..., Any], str] | None = None  # With its device.
        self._wrapper: Callable[..., Any] | None = None

    @contextlib.contextmanager
    def on(self, accelerator: Any, model: nn.Module) -> Iterator[None]:
        """The block. One that is inside another changes nothing."""
        if self._is_on:
            yield
            return
        device = _compat.autocast_device(model)
        autocast = functools.partial(_autocast, accelerator, device)

        def wrap_forward() -> contextlib.AbstractContextManager[None]:
            return _patching.method_replaced(model, "forward", self._wrapped(model.forward, device))

        wrapping = _watch.Wrapping(model, _patching.Liftable(wrap_forward))
        token = _watch.WRAPPING.set(wrapping)
        self._is_on = True
        try:
            with wrapping.block, _patching.method_replaced(accelerator, "autocast", autocast):
                yield
        finally:
            self._is_on = False
            _watch.WRAPPING.reset(token)

    def _wrapped(self, forward: Callable[..., Any], device: str) -> Callable[..., Any]:
        if self._wrapper is None or (forward, device) != self._forward:
            self._forward = (forward, device)
            self._wrapper = convert_outputs_to_fp32(torch.autocast(device, torch.float16)(forward))
        return self._wrapper


def _autocast(accelerator: Any, device: str, autocast_handler: Any = None) -> torch.autocast:
    handler = autocast_handler or accelerator.autocast_handler
    return torch.autocast(device, torch.float16, **(handler.to_kwargs() if handler else {}))


def remove_bfloat16_autocast(model: nn.Module) -> None:
    """Take off what a bfloat16 accelerator has left on the model, or on any module inside it.

    That autocast would overrule the float16 one around it. TRL may since have put the wrapper in a
    closure, from which `unwrap_model` cannot take it without dropping TRL's `forward` too. So the
    autocast is taken out of the wrapper, wherever that is.
    """
    for module in model.modules():
        wrappers = _wrappers_under(vars(module).get("forward"))
        for wrapper in wrappers:
            if _autocast_dtype(wrapper) == torch.bfloat16:
                wrapper.model_forward = wrapper.model_forward.__wrapped__
        if wrappers and not any(map(_autocast_dtype, wrappers)):
            _restore_forward(module, wrappers)


def _restore_forward(module: nn.Module, wrappers: list[ConvertOutputsToFp32]) -> None:
    """A wrapper that is under another library's stays, and only widens the outputs."""
    attributes = vars(module)
    original = attributes.pop(_ORIGINAL_FORWARD, None)
    is_outermost = getattr(attributes["forward"], "__wrapped__", None) in wrappers
    if original is not None and is_outermost:
        attributes["forward"] = original


def _autocast_dtype(wrapper: ConvertOutputsToFp32) -> torch.dtype | None:
    """That of the autocast which decorates what the wrapper calls, if one does."""
    for value in _closed_over(wrapper.model_forward):
        if isinstance(value, torch.autocast):
            dtype: torch.dtype = value.fast_dtype
            return dtype
    return None


def _wrappers_under(forward: object) -> list[ConvertOutputsToFp32]:
    """Accelerate's wrappers, among the callables that `forward` is made of."""
    found: dict[int, object] = {}
    pending = [forward]
    while pending:
        value = pending.pop()
        if callable(value) and not isinstance(value, nn.Module | type) and id(value) not in found:
            found[id(value)] = value
            pending += _held_by(value)
    return [value for value in found.values() if isinstance(value, ConvertOutputsToFp32)]


def _held_by(function: object) -> list[object]:
    if inspect.ismethod(function):
        return [function.__func__]
    held = [*getattr(function, "__dict__", {}).values(), *_closed_over(function)]
    if isinstance(function, functools.partial):
        held += [function.func, *function.args, *function.keywords.values()]
    return held


def _closed_over(function: object) -> list[object]:
    if not inspect.isfunction(function) or function.__closure__ is None:
        return []
    return gc.get_referents(*function.__closure__)  # Reading an empty cell would raise an error.
