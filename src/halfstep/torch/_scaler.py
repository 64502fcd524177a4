"""What `GradScaler` and `Trainer` share: measure the gradients, apply or skip, keep the state."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import Group
from halfstep.core import alarms, checks, formats, machine, settings
from halfstep.core.rules import Rule
from halfstep.core.state import FLOAT_FIELDS, HOST, Namespace, Observation, Scalar, State
from halfstep.core.status import Explain, Status, Watch
from halfstep.step.engine import Pass, Updater
from halfstep.step.healing import Healer
from halfstep.torch import _precision
from halfstep.torch._compat import takes_scale
from halfstep.torch._copies import Habits
from halfstep.torch._ranks import Joins


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def gradients(optimizer: Optimizer) -> list[Tensor]:
    return [
        g for group in optimizer.param_groups for p in group["params"] if (g := p.grad) is not None
    ]


def refuse_float16(named: dict[str, Tensor]) -> None:
    half = [name for name, p in named.items() if p.requires_grad and p.dtype == torch.float16]
    checks.no_float16_weights(half, "call `model.float()`, and run it under `torch.autocast`")


def _skips_on_device(optimizer: Optimizer) -> bool:
    """Whether the optimizer can be left to skip a step without the host knowing.

    Not in a step that creates its slots: a skipped fused SGD leaves its momentum uninitialized.
    """
    if not takes_scale(optimizer):
        return False
    if "momentum" not in optimizer.defaults:
        return bool(optimizer.state)
    groups = (group for group in optimizer.param_groups if group["momentum"])
    return all(p in optimizer.state or p.grad is None for g in groups for p in g["params"])


def verdict_for(optimizer: Optimizer, total: Tensor, must_know: bool = False) -> Scalar:
    """The sum over ranks: left on the device if the optimizer can do without the host's knowing."""
    total = arrays.number_if_on_cpu(total)
    if isinstance(total, Tensor) and (must_know or not _skips_on_device(optimizer)):
        return total.item()
    return total


class Scaler:
    """The state, as Python numbers after a step that waited, and as tensors after one that did not.

    `scale` is always a tensor, on the device, and is updated in place.
    """

    _had_gradients = False

    def __init__(self, rule: Rule, group: Group = None) -> None:
        self.rule, self.group = rule, group
        self.state = machine.start(rule)
        self.scale: Tensor | None = None
        self._watch = Watch()
        self._joins.look_for_models(group)

    @functools.cached_property
    def _joins(self) -> Joins:
        return Joins(self.host_state, self.replace)

    @functools.cached_property
    def healer(self) -> Healer:
        return Healer(self._watch)

    advice = property(
        lambda self: self._watch.advice, lambda self, new: setattr(self._watch, "advice", new)
    )

    @functools.cached_property
    def habits(self) -> Habits:
        return Habits()

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_joins", "habits")}

    @property
    def ranks(self) -> Group:
        """Those that decide on this step together."""
        return arrays.ALONE if self._joins.in_use() else self.group

    def scale_on(self, device: torch.device) -> Tensor:
        if self.scale is None:
            self._joins.look_for_models(self.group)
            self.scale = torch.full((), self.state.scale, dtype=torch.float32, device=device)
        return self.scale.to(device, non_blocking=True)

    def host_state(self) -> State:
        """The state as Python numbers. Waits on the device if it is there."""
        if not isinstance(self.state.scale, Tensor):
            return self.state
        split = len(FLOAT_FIELDS)
        floats, ints = torch.stack(self.state[:split]), torch.stack(self.state[split:])
        return State(*floats.tolist(), *ints.tolist())

    def replace(self, state: State, rule: Rule | None = None) -> None:
        self.rule = rule or self.rule
        self.store(machine.adopt(self.rule, state))
        self._watch.reset()

    def store(self, state: State) -> None:
        if isinstance(state.scale, Tensor):
            assert self.scale is not None
            state = self._as_tensors(state)
            self.scale.copy_(state.scale)
        else:
            state = machine.in_float32(state)
            moved = isinstance(self.state.scale, Tensor) or state.scale != self.state.scale
            if moved and self.scale is not None:
                self.scale.fill_(state.scale)
        self.state = state

    def measure(
        self, grads: list[Tensor], loss_finite: Scalar, only_if_overflowed: bool = False
    ) -> Tensor:
        """The total for `machine.observation_from_sum`. One collective, and no wait."""
        assert self.scale is not None
        self._had_gradients |= bool(grads)
        ranks = arrays.world_size(group := self.ranks)
        share = arrays.squares(grads, self.scale.device, ranks)
        if group is arrays.ALONE:  # The ranks' gradients are the same, but their losses are not.
            return machine.summand(torch, share, True)
        if only_if_overflowed and loss_finite is not True:
            loss_finite = loss_finite | (share < math.inf)
        return arrays.sum_over_ranks(machine.summand(torch, share, loss_finite), group)

    @property
    def xp(self) -> Namespace:
        return torch if isinstance(self.state.scale, Tensor) else HOST

    def state_beside(self, total: Scalar) -> State:
        """Move the state to the device or to the host, wherever `total` is, and return it."""
        self.state = (
            self._as_tensors(self.state) if isinstance(total, Tensor) else self.host_state()
        )
        return self.state

    def unscale_(self, grads: list[Tensor], divisor: Tensor | None = None) -> None:
        divisor = self.scale if divisor is None else divisor
        assert divisor is not None
        arrays.multiply_(grads, divisor.reciprocal())

    def step(
        self,
        optimizer: Optimizer,
        accepted: Scalar,
        divisor: Tensor | None,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Divide the gradients by `divisor`, if given, and step, unless not `accepted`."""
        if accepted is False:
            return None
        step: Callable[..., object] = optimizer.step
        if not takes_scale(optimizer):
            if divisor is not None:
                self.unscale_(gradients(optimizer), divisor)
            return step(*args, **kwargs)
        if (own := getattr(optimizer, "grad_scale", None)) is not None:
            divisor = own if divisor is None else divisor * own
        fused: Any = optimizer
        fused.grad_scale = divisor
        fused.found_inf = None if accepted is True else (~accepted).float()
        try:
            return step(*args, **kwargs)
        finally:
            del fused.grad_scale, fused.found_inf

    def _as_tensors(self, state: State) -> State:
        assert self.scale is not None
        device = self.scale.device
        dtypes = (torch.float32 if name in FLOAT_FIELDS else torch.int64 for name in State._fields)
        return State(
            *(
                x.to(dtype)
                if isinstance(x, Tensor)
                else torch.full((), x, dtype=dtype, device=device)
                for x, dtype in zip(state, dtypes, strict=True)
            )
        )

    def status(self) -> Status:
        return self._watch.status(self.host_state())

    def poll(self, explain: Explain) -> None:
        """Count a step, and if it is time to look, warn of trouble or raise `StallError`."""
        if not self._had_gradients and arrays.world_size(self.group) == 1:
            self._had_gradients = True
            alarms.warn_of_no_gradients(self._watch.advice)
        self._watch.after(1, self.rule, self.host_state, explain)

    def state_dict(self) -> dict[str, Any]:
        content = {"rule": settings.rule_to_dict(self.rule), "state": self.host_state()._asdict()}
        if self._watch.healed_steps or self.healer.plan.layers:
            content["healing"] = self.healer.state_dict()
        return formats.TORCH_SCALER.write(content)

    def load_healing(self, saved: formats.Stored, model: nn.Module) -> None:
        """Repair the model as it was when `state_dict` was saved."""
        self.healer.load_state_dict(
            saved.get("healing"), functools.partial(_precision.apply, model)
        )

    @staticmethod
    def parse(saved: formats.Stored) -> tuple[Rule, State]:
        content = formats.TORCH_SCALER.read(saved)
        return settings.rule_from_dict(content["rule"]), State(**content["state"])


class TorchUpdater(Updater):
    """A scaler with one optimizer. If `must_know`, the host learns the outcome of every step."""

    def __init__(
        self, scaler: Scaler, optimizer: Optimizer, clip_norm: float | None, must_know: bool
    ) -> None:
        self._scaler, self._optimizer, self.rule = scaler, optimizer, scaler.rule
        self._clip_norm, self._must_know = clip_norm, must_know

    xp = property(lambda self: self._scaler.xp)
    state = property(lambda self: self._scaler.state, lambda self, new: self._scaler.store(new))

    @torch.no_grad()
    def observe(self, result: Pass) -> Observation:
        total = self._scaler.measure(gradients(self._optimizer), result.loss_finite)
        total = verdict_for(self._optimizer, total, self._must_know)
        self._scaler.state_beside(total)
        return machine.observation_from_sum(total)

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        divisor = self._scaler.scale
        assert divisor is not None
        if self._clip_norm is not None:  # The norm is known, so clipping needs no pass of its own.
            excess = (observation.norm / divisor + 1e-6) / self._clip_norm
            divisor = divisor * excess.clamp(min=1.0)
        self._scaler.step(self._optimizer, accepted, divisor)
