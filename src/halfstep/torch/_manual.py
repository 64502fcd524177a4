"""Guards a step that calls its optimizers itself, as a GAN's does. They share one scale."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from halfstep import _patching
from halfstep._arrays import torch as arrays
from halfstep.torch import _scaler
from halfstep.torch._carried import Carried
from halfstep.torch._copies import Habits
from halfstep.torch._guard import Guard


class ManualSteps:
    def __init__(self, guard: Guard, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._guard, self._model, self._optimizers = guard, model, optimizers
        self._habits = Habits()
        self._unscaled: set[int] = set()
        self._applied: dict[int, bool] = {}  # By optimizer, for its latest step on this batch.

    def unscale(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._unscaled:
            self._unscaled.add(id(optimizer))
            self._guard.unscale_(optimizer)

    def step(self, optimizer: Optimizer, **kwargs: Any) -> None:
        """Gradients that other optimizers still hold are brought to the new scale."""
        guard, before = self._guard, self._guard.get_scale()
        with torch.autocast(_scaler.parameters(optimizer)[0].device.type, enabled=False):
            guard.step(optimizer, **kwargs)
        torch.clear_autocast_cache()  # It holds float16 casts of the old weights.
        self._unscaled.discard(id(optimizer))
        guard.update_after(optimizer)
        self._applied[id(optimizer)] = guard.was_applied
        if (factor := guard.get_scale() / before) != 1:
            waiting = (
                o for o in self._optimizers if o is not optimizer and id(o) not in self._unscaled
            )
            held = {id(g): g for other in waiting for g in _scaler.gradients(other)}
            arrays.multiply_([*held.values()], torch.tensor(factor))

    @contextlib.contextmanager
    def batch(self, schedulers: list[LRScheduler]) -> Iterator[None]:
        """Hold back the schedulers of skipped steps, and roll back if all were skipped."""

        def unless_skipped(scheduler: LRScheduler) -> Callable[..., None]:
            step, key = scheduler.step, id(scheduler.optimizer)
            return lambda *args, **kwargs: (
                step(*args, **kwargs) if self._applied.get(key, True) else None
            )

        before, self._applied = Carried(self._model, self._habits), {}
        with contextlib.ExitStack() as undo:
            for scheduler in schedulers:
                undo.enter_context(
                    _patching.method_replaced(scheduler, "step", unless_skipped(scheduler))
                )
            try:
                yield
            finally:
                before.keep_finite_if(any(self._applied.values()) or not self._applied)
