"""PyTorch's private names and halfstep's patches, each with the reason for it.

The batched kernels, whose names are private too, are in `halfstep._arrays.torch`.
"""

import functools
import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from halfstep._patching import Shared
from halfstep.torch._batches import map_arrays

T = TypeVar("T")

COMPILED_MODULE = "_orig_mod"
"""What `torch.compile` adds to the path of every module inside the one that it wraps."""

EAGER = Shared(lambda: torch.compiler.set_stance("force_eager"))
"""Compiled code ignores hooks that are added later. The only switch for that is process-wide."""


def takes_scale(optimizer: Optimizer) -> bool:
    """Whether the optimizer can unscale and skip inside its own kernel, as fused ones do."""
    if not getattr(optimizer, "_step_supports_amp_scaling", False):
        return False
    # An older protocol hands the optimizer the stock scaler, whose private state it then reads.
    return type(optimizer).__module__.startswith("torch.optim") or (
        "grad_scaler" not in inspect.signature(optimizer.step).parameters
    )


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own buffers and parameters. The public iterators hide those that are `None`."""
    return module._buffers, module._parameters


def is_pytorchs_own(cls: type) -> bool:
    """FSDP2 gives a user's module a subclass of its own, which lists the original second."""
    return (cls.__bases__[-1] if issubclass(cls, FSDPModule) else cls).__module__.startswith(
        "torch."
    )


def is_fully_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule)


def instances_of(cls: type[T]) -> list[T]:
    """All that exist. A scaler is given only optimizers, which do not lead back to their models."""
    return [x for x in gc.get_objects() if issubclass(type(x), cls)]


def joins(model: DistributedDataParallel) -> bool:
    """Whether `join` has been used on the model."""
    return hasattr(model, "_join_config") and model._join_config.enable


class _AfterJoin:
    """Stands in for the last thing that `join` does on every rank. A copy of the model drops it."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.model, self.listeners = weakref.ref(model), list[weakref.WeakMethod[Any]]()

    def __call__(self, is_last_joiner: bool) -> None:
        model: Any = self.model()
        DistributedDataParallel._sync_final_model(model, is_last_joiner)
        for listener in filter(None, (reference() for reference in self.listeners)):
            listener(model.process_group, model._authoritative_rank)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (DistributedDataParallel._sync_final_model, self.model())


def after_join(model: DistributedDataParallel, listener: Callable[[Any, int], None]) -> None:
    """Tell a method the group and the rank that went furthest. `model.join()` takes no hooks."""
    if not isinstance(hook := vars(model).get("_sync_final_model"), _AfterJoin):
        hook = vars(model)["_sync_final_model"] = _AfterJoin(model)
    hook.listeners.append(weakref.WeakMethod(listener))


def do_nothing(module: nn.Module, args: object) -> None:
    pass


class Float32Forward:
    """Stands in for one module's `forward`. A class, so that it is copied and pickled with it.

    Hooks will not do: a caller may call `forward` itself, and a wrapping module renames weights.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., object] | None = vars(module).get("forward")
        # A transformer layer's fused inference path calls no submodule, unless one has a hook.
        self.hook = module.register_forward_pre_hook(do_nothing)

    def __call__(self, *args: object, **kwargs: object) -> object:
        devices = []

        def widen(x: object) -> object:
            if not isinstance(x, Tensor):
                return x
            devices.append(x.device.type)
            return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x

        args, kwargs = map_arrays(widen, (args, kwargs))
        with torch.autocast(devices[0] if devices else "cpu", enabled=False):
            if self.replaced is not None:
                return self.replaced(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)
