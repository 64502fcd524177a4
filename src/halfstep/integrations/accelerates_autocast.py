"""The autocast that an accelerator with mixed precision leaves on a model's `forward`.

It goes by names, so it needs no import of Accelerate.
"""

import functools
import gc
import inspect
from typing import Any

import torch
from torch import nn

_ORIGINAL_FORWARD = "_original_forward"
"""Where Accelerate keeps the `forward` that it has wrapped."""

_WRAPPER_CLASS = "ConvertOutputsToFp32"


def is_float16(module: nn.Module) -> bool:
    """Whether the module has such an autocast, and not one for bfloat16."""
    attributes = vars(module)
    if _ORIGINAL_FORWARD not in attributes:
        return False
    return torch.bfloat16 not in map(_autocast_dtype, _wrappers_under(attributes.get("forward")))


def remove_bfloat16(model: nn.Module) -> None:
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


def _restore_forward(module: nn.Module, wrappers: list[Any]) -> None:
    """A wrapper that is under another library's stays, and only widens the outputs."""
    attributes = vars(module)
    original = attributes.pop(_ORIGINAL_FORWARD, None)
    is_outermost = getattr(attributes["forward"], "__wrapped__", None) in wrappers
    if original is not None and is_outermost:
        attributes["forward"] = original


def _autocast_dtype(wrapper: Any) -> torch.dtype | None:
    """That of the autocast which decorates what the wrapper calls, if one does."""
    for value in _closed_over(wrapper.model_forward):
        if isinstance(value, torch.autocast):
            dtype: torch.dtype = value.fast_dtype
            return dtype
    return None


def _wrappers_under(forward: object) -> list[Any]:
    """Accelerate's wrappers, among the callables that `forward` is made of."""
    found: dict[int, object] = {}
    pending = [forward]
    while pending:
        value = pending.pop()
        if callable(value) and not isinstance(value, nn.Module | type) and id(value) not in found:
            found[id(value)] = value
            pending += _held_by(value)
    return [value for value in found.values() if type(value).__name__ == _WRAPPER_CLASS]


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
