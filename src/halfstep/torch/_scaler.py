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
from halfstep.core.status import Explain, StallMonitor, Status
from halfstep.step.engine import Pass, Updater
from halfstep.step.healing import Healer
from halfstep.torch import _precision
from halfstep.torch._compat import takes_scale
from halfstep.torch._copies import Habits
from halfstep.torch._handover import Board, Later
from halfstep.torch._ranks import Joins


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def gradients(optimizer: Optimizer) -> list[Tensor]:
    return [
        g for group in optimizer.param_groups for p in group["params"] if (g := p.grad) is not None
    ]


def main_device(optimizer: Optimizer) -> torch.device:
    """That of its first weight that is not on the CPU, if it has one."""
    weights = (p for group in optimizer.param_groups for p in group["params"])
    return next((p.device for p in weights if not p.is_cpu), torch.device("cpu"))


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
    total = arrays.read_if_on_host(total)
    if isinstance(total, Tensor) and (must_know or not _skips_on_device(optimizer)):
        return total.item()
    return total


class Scaler:
    """The state, as Python numbers after a step that waited, and as tensors after one that did not.

    `scale` is always a tensor, on the device, and is updated in place. A step can also be
    deferred: the rule then runs on the host when the scale is next needed. Once a CUDA graph has
    been captured, the state is kept on a `Board`.
    """

    _had_gradients = is_graphed = False
    _deferred: tuple[Later, Callable[..., State]] | None = None
    _board: Board

    def __init__(self, rule: Rule, group: Group = None) -> None:
        self.rule, self.group = rule, group
        self.state = machine.start(rule)
        self.scale: Tensor | None = None
        self._watch = StallMonitor()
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
        state, unfit = self.host_state(), ("_joins", "habits", "_board", "is_graphed")
        return {name: x for name, x in vars(self).items() if name not in unfit} | {"state": state}

    @property
    def ranks(self) -> Group:
        """Those that decide on this step together."""
        return arrays.ALONE if self._joins.in_use() else self.group

    def scale_on(self, device: torch.device) -> Tensor:
        if self.scale is None:
            self._joins.look_for_models(self.group)
            self.scale = torch.full((), self.state.scale, dtype=torch.float32, device=device)
        if "_board" not in vars(self):  # Memory cannot be pinned during a capture.
            self._board = Board(self.scale)
        self.catch_up()
        if self.is_graphed:
            self.scale.copy_(self._board.on_device().scale)
        return self.scale.to(device, non_blocking=True)

    def defer(self, total: Tensor, advance: Callable[..., State]) -> None:
        self._deferred = Later(total), advance

    def catch_up(self) -> None:
        """Run the rule for a step that was deferred, and notice a capture."""
        on_device = self._deferred is not None or (self.scale is not None and self.scale.is_cuda)
        if self._deferred is not None:
            (total, advance), self._deferred = self._deferred, None
            observation = machine.observation_from_sum(total.read())
            self.store(advance(HOST, self.rule, self.state, observation))
        if on_device and not self.is_graphed and arrays.is_capturing():
            self._board.write(self.state)
            self.is_graphed = True

    def keep_scale_of_gradients(self) -> None:
        """Catch up, but not on the scale: a loss that was not scaled since has met the old one."""
        if self._deferred is not None:
            scale = self.state.scale
            self.catch_up()
            self.store(self.state._replace(scale=scale))

    def host_state(self) -> State:
        """The state as Python numbers. Waits on the device if it is there."""
        if self._deferred is not None:
            self.catch_up()
        if self.is_graphed:
            return self._board.read()
        if not isinstance(self.state.scale, Tensor):
            return self.state
        split = len(FLOAT_FIELDS)
        floats, ints = torch.stack(self.state[:split]), torch.stack(self.state[split:])
        return State(*floats.tolist(), *ints.tolist())

    def replace(self, state: State, rule: Rule | None = None) -> None:
        self.rule, self._deferred = rule or self.rule, None
        self.store(machine.adopt(self.rule, state))
        self._watch.reset()

    def store(self, state: State) -> None:
        if isinstance(state.scale, Tensor):
            assert self.scale is not None
            state = self._as_tensors(state)
            self.scale.copy_(state.scale)
        else:
            state = machine.in_float32(state)
            moved = self.xp is torch or state.scale != self.state.scale
            if moved and self.scale is not None:
                self.scale.fill_(state.scale)
        if self.is_graphed:
            self._board.write(state)
        self.state = state

    def measure(
        self, grads: list[Tensor], loss_check: Tensor | None, only_if_overflowed: bool = False
    ) -> Tensor:
        """The sum of all ranks' `machine.summand`, in few kernels, one collective, and no wait.

        `loss_check` is zero, or NaN if the loss was not finite.
        """
        assert self.scale is not None
        self._had_gradients |= bool(grads)
        ranks = arrays.world_size(group := self.ranks)
        share = arrays.squares(grads, self.scale.device, ranks).nan_to_num(math.inf, math.inf)
        # Under `join` the ranks' gradients are the same, but their losses are not.
        if loss_check is not None and group is not arrays.ALONE:
            blamed = share + loss_check
            share = share.where(share < math.inf, blamed) if only_if_overflowed else blamed
        return arrays.sum_over_ranks(share, group)

    @property
    def xp(self) -> Namespace:
        return torch if isinstance(self.state.scale, Tensor) else HOST

    def state_beside(self, total: Scalar) -> State:
        """Move the state to the device or to the host, wherever `total` is, and return it."""
        if not isinstance(total, Tensor):
            self.state = self.host_state()
        else:
            self.state = (
                self._board.on_device() if self.is_graphed else self._as_tensors(self.state)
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
            if divisor is not None and not takes_scale(optimizer):
                self.unscale_(gradients(optimizer), divisor)  # As the stock class leaves them.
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
        if accepted is not True:
            fused.found_inf = (~accepted).float()
        elif type(optimizer).__module__.startswith("torch.optim"):
            fused.found_inf = None  # It spares them a kernel. Others expect a tensor.
        else:
            fused.found_inf = torch.zeros((), device=parameters(optimizer)[0].device)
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
        if self.is_graphed and arrays.is_capturing():
            return
        # A deferred step is waited for only if it could be the one that stalls the run.
        limit = self.rule.stall_after or math.inf
        waits = self._deferred is None or self.state.hopeless + 1 >= limit
        if waits and self._deferred is not None:
            self._watch.reset()
        self._watch.after(1, self.rule, self.host_state if waits else lambda: self.state, explain)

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
        check = torch.where(result.loss_finite, 0.0, math.nan)
        total = self._scaler.measure(gradients(self._optimizer), check)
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
