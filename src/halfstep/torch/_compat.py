"""PyTorch's private names and halfstep's patches, each with the reason for it.

The batched kernels, whose names are private too, are in `halfstep._arrays.torch`.
"""

import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._patching import Shared
from halfstep.torch._batches import map_arrays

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


def buffer_slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each buffer with its module and name. `named_buffers` takes several times as long."""
    for module in model.modules():
        yield from ((module, name, x) for name, x in module._buffers.items() if x is not None)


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
