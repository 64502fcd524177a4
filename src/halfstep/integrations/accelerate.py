"""Accelerate: float16 where, and as, `Accelerator(mixed_precision="fp16")` has it on CUDA.

That is in the model's `forward`, whose outputs are widened, and inside `accelerator.autocast()`.
Arithmetic that a loss does on those outputs stays in float32.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import nn

from halfstep import _patching
from halfstep.torch import _compat, _watch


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
