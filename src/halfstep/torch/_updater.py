"""The step program's updaters in PyTorch: one that steps the optimizer, and one that does not."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep.core import machine
from halfstep.core.state import HOST, Observation, Scalar, State
from halfstep.step.engine import SCALER_LOGS, Logs, Pass, Updater, scaler_logs
from halfstep.torch import _batches, _optimizers
from halfstep.torch._scaler import Scaler
from halfstep.torch._state_store import PendingState

_CLIP_EPSILON = 1e-6  # That of `torch.nn.utils.clip_grad_norm_`.


class TorchUpdater(Updater):
    """A scaler with one optimizer. The rule always runs on the host.

    Unless `must_know`, a fused optimizer skips a bad step by itself, and the host learns of it
    only when the next loss is scaled.
    """

    xp = HOST

    def __init__(
        self, scaler: Scaler, optimizer: Optimizer, clip_norm: float | None, must_know: bool
    ) -> None:
        self.rule = scaler.rule
        self._scaler = scaler
        self._optimizer = optimizer
        self._clip_norm = clip_norm
        self._must_know = must_know
        self._accepted: Scalar = False
        self._total: Scalar = None

    @property
    def state(self) -> State:
        return self._scaler.store.read()

    @state.setter
    def state(self, state: State) -> None:
        self._scaler.store.write(state)

    def _gradients(self) -> list[Tensor]:
        return _optimizers.gradients(self._optimizer)

    @torch.no_grad()
    def observe(self, result: Pass) -> Observation:
        # 0 / 1 is zero, and 0 / 0 is NaN.
        loss_check = torch.zeros_like(self._scaler.scale) / result.loss_finite
        total = self._scaler.measure(self._gradients(), loss_check)
        if result.overflowed is not False:
            total = total + torch.where(result.overflowed, math.inf, 0.0)
        self._total = _optimizers.verdict_for(self._optimizer, total, self._must_know)
        return machine.observation_from_sum(self._total)

    def update(self, result: Pass) -> None:
        observation = self.observe(result)
        self._accepted = machine.accepts(self.state.scale, observation)
        self.apply(result, observation, self._accepted)
        self._scaler.advance(self._total)

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        divisor = self._scaler.scale
        if self._clip_norm is not None:  # The norm is known, so clipping needs no pass of its own.
            excess = (observation.norm / divisor + _CLIP_EPSILON) / self._clip_norm
            divisor = divisor * excess.clamp(min=1.0)
        _optimizers.step_if(self._optimizer, accepted, divisor)

    def was_applied(self) -> Scalar:
        return self._accepted

    def logs(self) -> Logs:
        store = self._scaler.store
        if store.pending is None:
            return super().logs()
        device = self._scaler.scale.device
        return {name: _PendingLog.of(store.pending, name, device) for name in SCALER_LOGS}


class UnscalingUpdater(TorchUpdater):
    """Leaves the true gradients in `.grad`. Someone else's loop clips them, and steps.

    Transformers clips by the norm of all the model's gradients. So those of `untrained` weights,
    which the optimizer does not have, are checked and unscaled too.
    """

    def __init__(self, scaler: Scaler, optimizer: Optimizer, untrained: list[Tensor]) -> None:
        super().__init__(scaler, optimizer, clip_norm=None, must_know=True)
        self._untrained = untrained

    def _gradients(self) -> list[Tensor]:
        others = [weight.grad for weight in self._untrained if weight.grad is not None]
        return super()._gradients() + others

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        arrays.multiply_(self._gradients(), self._scaler.scale.reciprocal())


class _PendingLog(Tensor):
    """A log of the state after a pending step. It waits for the step only when it is used."""

    read: Callable[[], Tensor]

    @classmethod
    def of(cls, pending: PendingState, name: str, device: torch.device) -> "_PendingLog":
        """The log of that name."""

        @functools.cache
        def read() -> Tensor:
            return torch.as_tensor(scaler_logs(pending.read())[name], device=device)

        log = torch.empty((), device="cpu").as_subclass(cls)
        log.read = read
        return log

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        args, kwargs = _batches.map_arrays(_plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _plain(array: object) -> object:
    return array.read() if isinstance(array, _PendingLog) else array
