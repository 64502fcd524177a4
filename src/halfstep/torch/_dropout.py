"""Turns dropout off where float16 and float32 could not be given the same masks."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from halfstep.torch import _compat


@contextlib.contextmanager
def off_unless_on_cpu(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """An accelerator's attention and recurrent kernels draw masks that depend on the dtype.

    Models give those kernels their rates from attributes, such as `attention_dropout`.
    """
    with contextlib.ExitStack() as undo:
        for module in () if device.type == "cpu" else modules:
            for name, rate in _rates_of(module).items():
                undo.callback(setattr, module, name, rate)
                setattr(module, name, 0.0)
        yield


def _rates_of(module: nn.Module) -> dict[str, float]:
    if isinstance(module, _compat.DROPOUT):
        return {"p": module.p}
    named = {name: value for name, value in vars(module).items() if "drop" in name.lower()}
    return {name: value for name, value in named.items() if type(value) is float and 0 < value < 1}
