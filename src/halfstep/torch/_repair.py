"""Keeps one module in float32, and keeps it so. Pickles of repaired modules name this file.

It overrides methods on the instance. Hooks will not do, as a caller may call `forward` itself, and
a wrapping module would rename the weights.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep.torch import _compat
from halfstep.torch._batches import map_arrays

HALVES = (torch.float16, torch.bfloat16)

_PINNED = "_halfstep_float32"
OVERRIDES = ("forward", _compat.CONVERT, _compat.REPLICATE, _compat.SCRIPT, _PINNED)
"""The attributes that a repair may set on a module."""


def _widened(x: Any) -> Any:
    """`x`, with every half-precision tensor in it as float32."""
    if isinstance(x, Tensor):
        return x.float() if x.dtype in HALVES else x
    if type(x) is tuple:
        return tuple([_widened(item) for item in x])
    if not torch.compiler.is_compiling():
        return map_arrays(_widened_array, x)
    # The compiler cannot trace `map_arrays`, so there only the plain containers are opened.
    if type(x) is list:
        return [_widened(item) for item in x]
    if type(x) is dict:
        return {key: _widened(item) for key, item in x.items()}
    return x


def _widened_array(array: Any) -> Any:
    """NumPy's arrays stay as they are."""
    return _widened(array) if isinstance(array, Tensor) else array


class _WideWeights(TorchFunctionMode):
    """Widens each weight as it is used, where it is stored or gathered in half precision."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Any = None,
    ) -> object:
        return func(*_widened(args), **_widened(kwargs or {}))


class _Forward:
    """Stands in for one module's `forward`. A class, so that it is copied and pickled with it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # Another library, such as Accelerate, may have set `forward` on the instance before.
        self.replaced: Callable[..., object] | None = vars(module).get("forward")

    def _original(self, *args: object, **kwargs: object) -> object:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    # These three make it look like the method, whose signature Transformers reads.
    __name__ = "forward"

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> CodeType:
        return type(self.module).forward.__code__


class Float32Forward(_Forward):
    """Runs the module in float32, whatever its inputs, its weights and autocast say."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            _compat.compile_backward_without_autocast()
        args = _widened(args)
        kwargs = {name: _widened(value) for name, value in kwargs.items()}
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast(_compat.ACCELERATOR, enabled=False),
        ):
            if not _uses_half_weights(self.module):
                return self._original(*args, **kwargs)
            with _WideWeights():
                return self._original(*args, **kwargs)


class AutocastForward(_Forward):
    """For a module with half-precision weights, which a float32 neighbour now hands float32."""

    def __init__(self, module: nn.Module, device: str, dtype: torch.dtype) -> None:
        super().__init__(module)
        self.device = device
        self.dtype = dtype

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.is_autocast_enabled(self.device):
            return self._original(*args, **kwargs)
        with torch.autocast(self.device, self.dtype):
            return self._original(*args, **kwargs)


def _uses_half_weights(module: nn.Module) -> bool:
    # Attention uses its children's weights without calling them.
    weights = list(module.parameters(recurse=isinstance(module, nn.MultiheadAttention)))
    # A list, because older compilers cannot trace `any` over a generator.
    are_half = [weight.dtype in HALVES for weight in weights]
    return any(are_half)


def _do_nothing(module: nn.Module, args: object) -> None:
    """A hook in pickles of the first release."""


def is_pinned(module: nn.Module) -> bool:
    """Whether the module is kept in float32. In old pickles only its `forward` shows that."""
    return _PINNED in vars(module) or isinstance(vars(module).get("forward"), Float32Forward)


def set_forward(module: nn.Module, make: Callable[[nn.Module], _Forward] | None) -> None:
    """Take off any `AutocastForward`, and then override `forward` with what `make` returns."""
    attributes = vars(module)
    current = attributes.get("forward")
    if isinstance(current, AutocastForward):
        del attributes["forward"]
        if current.replaced is not None:
            attributes["forward"] = current.replaced
    if make is not None:
        attributes["forward"] = make(module)
        attributes[_compat.REPLICATE] = functools.partial(_replica, module)


def pin(module: nn.Module) -> None:
    """Keep the module in float32, and each one inside it, which may be called on its own."""
    for part in module.modules():
        attributes = vars(part)
        if _PINNED in attributes or isinstance(part, torch.jit.ScriptModule):
            continue
        if not is_pinned(part):
            set_forward(part, Float32Forward)
        attributes[_PINNED] = True
        attributes[_compat.CONVERT] = functools.partial(_convert_but_keep_wide, part)
        attributes[_compat.SCRIPT] = functools.partial(for_torchscript, part)
        _compat.leave_fused_path(part)
        widen_storage(part)


def can_widen(tensor: Tensor | None) -> bool:
    """Whether the tensor is in half precision, and may be stored in float32 instead."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
        return False
    if tensor.dtype == torch.bfloat16:
        # It may be in training, and its optimizer's slots would no longer match.
        return not tensor.requires_grad
    return tensor.dtype == torch.float16


def widen_storage(module: nn.Module) -> None:
    """Store the module's own tensors in float32, as callers cast inputs to `weight.dtype`."""
    buffers, weights = _compat.tables(module)
    for name, buffer in buffers.items():
        if can_widen(buffer):
            buffers[name] = buffer.float()
    for weight in filter(can_widen, weights.values()):
        weight.data = weight.data.float()
        weight.grad = None


def _convert_but_keep_wide(
    module: nn.Module, convert: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    """Stands in for what `.half()` and `.to()` call. Tensors move, but are never narrowed."""

    def convert_unless_narrowing(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        narrowed = converted.dtype in HALVES and tensor.dtype not in HALVES
        return tensor.to(converted.device) if narrowed else converted

    return _compat.apply_to_tensors(module, convert_unless_narrowing, *args, **kwargs)


def _replica(module: nn.Module) -> nn.Module:
    """The copy for `DataParallel`, whose `forward` would otherwise still run the original."""
    replica = _compat.replicate(module)
    forward = vars(replica).get("forward")
    if isinstance(forward, _Forward):
        own_forward = copy.copy(forward)
        own_forward.module = replica
        vars(replica)["forward"] = own_forward
    return replica


def for_torchscript(module: nn.Module) -> nn.Module:
    """What `torch.jit.script` gets in place of the module, since it cannot compile an override."""
    warnings.warn(
        "torch.jit.script compiles the modules' own code, so the scripted copy is not repaired. "
        "torch.export, torch.compile and torch.jit.trace keep the repair.",
        RuntimeWarning,
        stacklevel=1,
    )
    return _without_overrides(module)


def _without_overrides(module: nn.Module) -> nn.Module:
    """A copy that shares the weights, and has none of the repair's attributes."""
    children = {
        name: None if child is None else _without_overrides(child)
        for name, child in _compat.children(module).items()
    }
    attributes = {name: value for name, value in vars(module).items() if name not in OVERRIDES}
    attributes[_compat.CHILDREN] = children
    plain = object.__new__(type(module))
    vars(plain).update(attributes)
    return plain


def _pass_on_pin(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module that takes the place of a pinned one, as PEFT's adapters do, is pinned too."""
    old = _compat.children(parent).get(name)
    if child is not None and old is not None and is_pinned(old):
        pin(child)


nn.modules.module.register_module_module_registration_hook(_pass_on_pin)
