"""The hooks by which Accelerate and diffusers move weights and inputs between devices.

They go by attributes, so they need no import of either library.
"""

from typing import Any

import torch
from torch import nn

_INNER_FORWARD = "_old_forward"
"""What Accelerate's hook calls, and what it makes `forward` again when it is removed."""

_ACCELERATES_HOOK = "_hf_hook"
_DIFFUSERS_HOOKS = "_diffusers_hook"


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of the module runs such a hook first."""
    attributes = vars(module)
    return _ACCELERATES_HOOK in attributes or _DIFFUSERS_HOOKS in attributes


def place_of_forward(module: nn.Module) -> tuple[dict[str, Any], str]:
    """The table and the key of the module's `forward`, inside any hooks."""
    attributes = vars(module)
    if _ACCELERATES_HOOK in attributes and _INNER_FORWARD in attributes:
        return attributes, _INNER_FORWARD
    registry = attributes.get(_DIFFUSERS_HOOKS)
    if registry is not None and registry._fn_refs:
        innermost = vars(registry._fn_refs[0])
        return innermost, "forward" if innermost["original_forward"] is None else "original_forward"
    return attributes, "forward"


def devices_of(module: nn.Module) -> list[torch.device]:
    """Where Accelerate's hooks on the module bring its weights for a pass."""
    hook = vars(module).get(_ACCELERATES_HOOK)
    devices = [getattr(each, "execution_device", None) for each in getattr(hook, "hooks", [hook])]
    return [torch.device(device) for device in devices if device is not None]
