"""Guards a step that calls its optimizers itself, as a GAN's does. They share one scale."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from halfstep import _patching
from halfstep._arrays import torch as arrays
from halfstep.core import machine
from halfstep.core.state import Observation
from halfstep.torch import _optimizers
from halfstep.torch._carried import ModelSnapshot
from halfstep.torch._copies import MutationCache
from halfstep.torch._names import OptimizerHistory
from halfstep.torch._scaler import Scaler


class ManualSteps:
    """The optimizer steps of one model. Each moves the scale."""

    def __init__(self, scaler: Scaler, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._scaler = scaler
        self._model = model
        self._optimizers = optimizers
        self._cache = MutationCache()
        self._history = OptimizerHistory()
        self._has_checked_weights = False
        self._measured: dict[int, Tensor] = {}  # The sums of the optimizers that are unscaled.
        self._applied: dict[int, bool] = {}  # By optimizer, for its latest step on this batch.

    @torch.no_grad()
    def unscale(self, optimizer: Optimizer) -> None:
        """Measure the optimizer's gradients and divide them by the scale, unless that is done."""
        if id(optimizer) in self._measured:
            return
        scaler = self._scaler
        scaler.store.scale_on(_optimizers.main_device(optimizer))
        gradients = _optimizers.gradients(optimizer)
        # The bad loss may be another optimizer's, so it counts only on top of bad gradients.
        total = scaler.measure(gradients, scaler.loss_check, only_if_overflowed=True)
        self._measured[id(optimizer)] = total
        _optimizers.divide_gradients_(optimizer, scaler.scale)

    @torch.no_grad()
    def before_backward(self) -> None:
        """Scale again what was unscaled for clipping, since more gradients may be added to it."""
        for optimizer in self._optimizers:
            total = self._measured.pop(id(optimizer), None)
            if total is not None:
                # Clipping may have hidden an overflow. NaN keeps it, until `zero_grad`.
                factor = self._scaler.scale + total * 0
                arrays.multiply_(_optimizers.gradients(optimizer), factor)

    def step(self, optimizer: Optimizer, **kwargs: Any) -> None:
        """Step the optimizer, unless its gradients overflowed, and move the scale."""
        scaler = self._scaler
        self.unscale(optimizer)
        total = self._measured.pop(id(optimizer)).item()
        old_scale = scaler.store.read().scale
        accepted = machine.accepts(old_scale, Observation(total**0.5))
        with torch.autocast(_optimizers.main_device(optimizer).type, enabled=False):
            _optimizers.step_if(optimizer, accepted, None, **kwargs)
        self._applied[id(optimizer)] = accepted
        self._history.note(optimizer, accepted)
        scaler.loss_check = None
        scaler.advance(total, like_stock=True)
        self._rescale_others(optimizer, scaler.store.read().scale / old_scale)
        scaler.poll(self._history.explain)

    def _rescale_others(self, stepped: Optimizer, factor: float) -> None:
        """Bring the gradients that other optimizers still hold to the new scale."""
        if factor == 1:
            return
        held: dict[int, Tensor] = {}
        for other in self._optimizers:
            if other is not stepped and id(other) not in self._measured:
                held |= {id(gradient): gradient for gradient in _optimizers.gradients(other)}
        arrays.multiply_(list(held.values()), torch.tensor(factor))

    @contextlib.contextmanager
    def batch(self, schedulers: list[LRScheduler]) -> Iterator[None]:
        """Hold back the schedulers of skipped steps, and roll back if all were skipped."""
        self._check_weights_once()
        before = ModelSnapshot(self._model, self._cache)
        self._applied = {}
        with contextlib.ExitStack() as undo:
            for scheduler in schedulers:
                step = functools.partial(self._unless_skipped, scheduler.optimizer, scheduler.step)
                undo.enter_context(_patching.method_replaced(scheduler, "step", step))
            try:
                yield
            finally:
                before.keep_finite_if(any(self._applied.values()) or not self._applied)

    def _check_weights_once(self) -> None:
        if not self._has_checked_weights:
            weights = _optimizers.trained_by_path(self._model, self._optimizers)
            _optimizers.refuse_float16(weights)
            self._has_checked_weights = True
            _optimizers.warn_of_bfloat16(weights)

    def _unless_skipped(
        self, optimizer: Optimizer, step: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        if self._applied.get(id(optimizer), True):
            step(*args, **kwargs)
