"""Keeps one module in float32, and keeps it so. Pickles of repaired modules name this file.

It overrides methods on the instance. Hooks will not do, as a caller may call `forward` itself, and
a wrapping module would rename the weights.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep.torch import _compat
from halfstep.torch._batches import map_arrays

HALVES = (torch.float16, torch.bfloat16)

_PINNED = "_halfstep_float32"
OVERRIDES = ("forward", _compat.CONVERT, _compat.REPLICATE, _compat.SCRIPT, _PINNED)


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.float() if x.dtype in HALVES else x
    if type(x) is tuple or (type(x) is list and torch.compiler.is_compiling()):
        return type(x)([_widened(item) for item in x])
    if torch.compiler.is_compiling():
        return {key: _widened(item) for key, item in x.items()} if type(x) is dict else x
    return map_arrays(lambda array: _widened(array) if isinstance(array, Tensor) else array, x)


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
        self.replaced: Callable[..., object] | None = vars(module).get("forward")

    def _original(self, *args: object, **kwargs: object) -> object:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    # Transformers reads the signature.
    __wrapped__ = property(lambda s: s.replaced or type(s.module).forward.__get__(s.module))
    __code__ = property(lambda self: type(self.module).forward.__code__)
    __name__ = "forward"


class Float32Forward(_Forward):
    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            _compat.compile_backward_without_autocast()
        args, kwargs = _widened(args), {name: _widened(x) for name, x in kwargs.items()}
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast(_compat.ACCELERATOR, enabled=False),
        ):
            if not any([p.dtype in HALVES for p in _weights_used_by(self.module)]):  # noqa: C419
                return self._original(*args, **kwargs)
            with _WideWeights():
                return self._original(*args, **kwargs)


class AutocastForward(_Forward):
    """For a module with half-precision weights, which a float32 neighbour now hands float32."""

    def __init__(self, module: nn.Module, device: str, dtype: torch.dtype) -> None:
        super().__init__(module)
        self.device, self.dtype = device, dtype

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.is_autocast_enabled(self.device):
            return self._original(*args, **kwargs)
        with torch.autocast(self.device, self.dtype):
            return self._original(*args, **kwargs)


def _weights_used_by(module: nn.Module) -> list[nn.Parameter]:
    return list(module.parameters(recurse=isinstance(module, nn.MultiheadAttention)))


def _do_nothing(module: nn.Module, args: object) -> None:
    """A hook in pickles of the first release."""


def is_pinned(module: nn.Module) -> bool:
    return _PINNED in vars(module) or isinstance(vars(module).get("forward"), Float32Forward)


def set_forward(module: nn.Module, make: Callable[[nn.Module], _Forward] | None) -> None:
    """Override `forward`, in place of any `AutocastForward`."""
    own = vars(module)
    if isinstance(own.get("forward"), AutocastForward) and (below := own.pop("forward").replaced):
        own["forward"] = below
    if make is not None:
        own["forward"] = make(module)
        own[_compat.REPLICATE] = functools.partial(_replica, module)


def pin(module: nn.Module) -> None:
    """Keep the module in float32, and each one inside it, which may be called on its own."""
    for part in module.modules():
        if _PINNED in vars(part) or isinstance(part, torch.jit.ScriptModule):
            continue
        if not is_pinned(part):
            set_forward(part, Float32Forward)
        vars(part)[_PINNED] = True
        vars(part)[_compat.CONVERT] = functools.partial(_convert_but_keep_wide, part)
        vars(part)[_compat.SCRIPT] = functools.partial(for_torchscript, part)
        _compat.leave_fused_path(part)
        widen_storage(part)


def can_widen(tensor: Tensor | None) -> bool:
    """A bfloat16 weight may be in training, and its optimizer's slots would no longer match."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.dtype == torch.float16 or (tensor.dtype in HALVES and not tensor.requires_grad)


def widen_storage(module: nn.Module) -> None:
    """Callers cast their input to `weight.dtype`, so that has to say float32 too."""
    buffers, weights = _compat.tables(module)
    buffers |= {name: buffer.float() for name, buffer in buffers.items() if can_widen(buffer)}
    for weight in filter(can_widen, weights.values()):
        weight.data, weight.grad = weight.data.float(), None


def _convert_but_keep_wide(
    module: nn.Module, convert: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    def keeping(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        narrowed = converted.dtype in HALVES and tensor.dtype not in HALVES
        return tensor.to(converted.device) if narrowed else converted

    return _compat.apply_to_tensors(module, keeping, *args, **kwargs)


def _replica(module: nn.Module) -> nn.Module:
    replica = _compat.replicate(module)
    if isinstance(forward := vars(replica).get("forward"), _Forward):
        vars(replica)["forward"] = own = object.__new__(type(forward))
        vars(own).update(vars(forward), module=replica)
    return replica


def for_torchscript(module: nn.Module) -> nn.Module:
    warnings.warn(
        "torch.jit.script compiles the modules' own code, so the scripted copy is not repaired. "
        "torch.export, torch.compile and torch.jit.trace keep the repair.",
        RuntimeWarning,
        stacklevel=1,
    )
    return _without_overrides(module)


def _without_overrides(module: nn.Module) -> nn.Module:
    """A copy that shares the weights."""
    plain = object.__new__(type(module))
    vars(plain).update({name: x for name, x in vars(module).items() if name not in OVERRIDES})
    children = _compat.children(module).items()
    vars(plain)[_compat.CHILDREN] = {
        name: x if x is None else _without_overrides(x) for name, x in children
    }
    return plain


def _pass_on_pin(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module that takes the place of a pinned one, as PEFT's adapters do, is pinned too."""
    old = _compat.children(parent).get(name)
    if child is not None and old is not None and is_pinned(old):
        pin(child)


nn.modules.module.register_module_module_registration_hook(_pass_on_pin)
