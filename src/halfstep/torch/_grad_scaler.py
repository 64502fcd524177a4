"""The drop-in replacement for `torch.amp.GradScaler`."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import _interrupts
from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import DTensor, Group
from halfstep.core import formats, machine, settings
from halfstep.core.rules import Backoff, Fixed, Rule
from halfstep.core.sam import SAM
from halfstep.core.state import Observation, Scalar
from halfstep.core.status import Status
from halfstep.step import program
from halfstep.step.engine import Logs
from halfstep.torch import _optimizers, _reach, _stock
from halfstep.torch._carried import ModelSnapshot
from halfstep.torch._copies import MutationCache
from halfstep.torch._engine import Part, TorchEngine
from halfstep.torch._moments import Scope
from halfstep.torch._names import OptimizerHistory, named
from halfstep.torch._scaler import Scaler
from halfstep.torch._state_store import Mode

_STOCK_SCALE = 2.0**16


@dataclasses.dataclass
class _Progress:
    """One optimizer's progress since the last `update`."""

    total: Scalar = None  # The sum of squares over all ranks, once the gradients are measured.
    unscaled: bool = False
    stepped: bool = False
    overflowed: Scalar = False  # In one of SAM's first passes.
    buffers: ModelSnapshot | None = None  # As they were before SAM's passes.


class GradScaler(torch.amp.GradScaler):
    """Scales the loss, unscales the gradients and skips bad steps, as `torch.amp.GradScaler` does.

    Giving `growth_factor`, `backoff_factor` or `growth_interval` selects `halfstep.Backoff`, which
    matches the stock class. `update` raises `halfstep.StallError` when training has stalled.

    Args:
        device: The type of device, such as "cuda" or "cpu".
        init_scale: The first scale; by default that of `rule`, or else 2**16.
        growth_factor: As in the stock class.
        backoff_factor: As in the stock class.
        growth_interval: As in the stock class.
        enabled: If false, every method passes its call through.
        rule: How the scale moves; `halfstep.Adaptive` by default.
        process_group: The ranks that decide together; by default all, if there are several.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float | None = None,
        growth_factor: float | None = None,
        backoff_factor: float | None = None,
        growth_interval: int | None = None,
        enabled: bool = True,
        *,
        rule: Rule | None = None,
        process_group: Group = None,
    ) -> None:
        super().__init__(device, enabled=enabled)
        if init_scale is None and rule is None:
            init_scale = _STOCK_SCALE
        chosen: Rule = Fixed(1)
        if self.is_enabled():
            chosen = settings.choose_rule(
                rule,
                init_scale,
                growth_factor=growth_factor,
                backoff_factor=backoff_factor,
                growth_interval=growth_interval,
            )
        self._scaler = Scaler(chosen, process_group)
        self._scaler.joins.follow_all_models(process_group)
        self._device_type = device
        self._rule_was_given = rule is not None
        self._progress: dict[int, _Progress] = {}
        self._checked_for: dict[int, int] = {}  # By optimizer: how many gradients it had then.
        self._cache = MutationCache()
        self._history = OptimizerHistory()

    @property
    def rule(self) -> Rule:
        """The rule that moves the scale."""
        return self._scaler.rule

    # These four private methods, and `_scale`, are the stock class's. Libraries use them.

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        self._scaler.joins.follow_all_models(self._scaler.group)
        self._scale = self._scaler.store.scale_on(torch.device(dev))

    def _get_growth_tracker(self) -> int:
        return self._scaler.store.read().calm

    def _found_inf_per_device(self, optimizer: Optimizer) -> dict[Any, Tensor]:
        total = self._progress_of(optimizer).total
        if total is None:
            return {}
        found = torch.as_tensor(total).isfinite().logical_not().float()
        return {found.device: found}

    def _check_inf_per_device(self, optimizer: Optimizer) -> dict[Any, Tensor]:
        self._measure(optimizer, verb="_check_inf_per_device")
        return self._found_inf_per_device(optimizer)

    # A step

    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor, or each in an iterable, by the scale, in float32."""
        if not self.is_enabled():
            return outputs
        if isinstance(outputs, Tensor):
            if self._scaler.store.scale is None:
                self._lazy_init_scale_growth_tracker(outputs.device)
            return self._scaler.scale_and_check(outputs)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"Expected a tensor, or an iterable of tensors. Received: {outputs!r}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _progress_of(self, optimizer: Optimizer) -> _Progress:
        return self._progress.setdefault(id(optimizer), _Progress())

    def _measure(self, optimizer: Optimizer, verb: str) -> None:
        """Note the sum over ranks of the optimizer's gradients. `verb` is the caller's name."""
        scaler = self._scaler
        gradients = _optimizers.gradients(optimizer)
        if self._checked_for.get(id(optimizer)) != len(gradients):
            self._check_weights(optimizer)
            self._checked_for[id(optimizer)] = len(gradients)
        if scaler.store.scale is None:
            if gradients or arrays.world_size(scaler.ranks) == 1:
                raise AssertionError(
                    f"{verb}() was called, but the loss was never scaled. Call "
                    "`scaler.scale(loss).backward()` first."
                )
            self._lazy_init_scale_growth_tracker(torch.device(self._device_type))  # To vote.
        scaler.store.keep_scale_of_gradients()
        # As in the stock class, and since it may be another optimizer's, a bad loss counts only on
        # top of bad gradients. But a rank that holds a shard of them cannot tell if they are.
        is_sharded = bool(gradients) and isinstance(gradients[0], DTensor)
        has_one_optimizer = len(self._checked_for) == 1
        loss_decides = is_sharded and has_one_optimizer and not isinstance(self.rule, Backoff)
        progress = self._progress_of(optimizer)
        progress.total = scaler.measure(
            gradients, scaler.loss_check, only_if_overflowed=not loss_decides
        )
        if progress.overflowed is not False:
            progress.total = progress.total + torch.where(progress.overflowed, math.inf, 0.0)

    def _check_weights(self, optimizer: Optimizer) -> None:
        trained = [w for w in _optimizers.parameters(optimizer) if w.grad is not None]
        float16 = [weight for weight in trained if weight.dtype == torch.float16]
        _optimizers.refuse_float16(named(optimizer, float16))
        is_for_float16 = self.rule.max_scale != 1  # `Fixed(1)` guards a bfloat16 run.
        if is_for_float16 and id(optimizer) not in self._checked_for:
            bfloat16 = [weight for weight in trained if weight.dtype == torch.bfloat16]
            _optimizers.warn_of_bfloat16(named(optimizer, bfloat16))

    @torch.compiler.disable
    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the optimizer's gradients in place, to clip or inspect them. Does not wait."""
        if not self.is_enabled():
            return
        progress = self._progress_of(optimizer)
        if progress.stepped:
            raise RuntimeError("unscale_() is being called after step().")
        if progress.unscaled:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()."
            )
        self._measure(optimizer, "unscale_")
        _optimizers.divide_gradients_(optimizer, self._scaler.scale)
        progress.unscaled = True

    @torch.compiler.disable
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients and call `optimizer.step`, unless they overflowed.

        Waits on the device, unless the optimizer is fused.
        """
        if not self.is_enabled():
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        scaler = self._scaler
        progress = self._progress_of(optimizer)
        if progress.stepped:
            raise RuntimeError("step() has already been called since the last update().")
        if not progress.unscaled:
            with torch.no_grad():
                self._measure(optimizer, "step")
        progress.total = _optimizers.verdict_for(optimizer, progress.total)
        is_in_graph = scaler.store.mode is Mode.PINNED and isinstance(progress.total, Tensor)
        scale = scaler.scale if is_in_graph else scaler.store.read().scale
        accepted = machine.accepts(scale, Observation(progress.total**0.5))
        if progress.buffers is not None:
            progress.buffers.keep_finite_if(accepted)
        divisor = None if progress.unscaled else scaler.scale
        result = _optimizers.step_if(optimizer, accepted, divisor, *args, **kwargs)
        progress.stepped = True
        self._history.note(optimizer, accepted)
        return result

    @torch.compiler.disable
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the scale, or set it to `new_scale`. Call this once, after all optimizers' steps.

        Waits on the device only when a stall is near, or `new_scale` is given.

        Raises:
            halfstep.StallError: After `stall_after` hopeless skips in a row.
        """
        if not self.is_enabled():
            return
        scaler = self._scaler
        totals = [
            progress.total for progress in self._progress.values() if progress.total is not None
        ]
        if new_scale is None and not totals:
            raise AssertionError("update() was called before step(): no gradients were checked.")
        if new_scale is not None:
            new_scale = self._checked(new_scale)
            calm = self._get_growth_tracker()
        self._progress = {}
        scaler.loss_check = None
        if totals:
            first, *rest = [
                arrays.read_if_on_host(t) if isinstance(t, Tensor) else t for t in totals
            ]
            scaler.advance(sum(rest, first), like_stock=True)
        if new_scale is not None:
            scaler.replace(scaler.store.read()._replace(scale=new_scale, calm=calm))
        if totals:
            scaler.poll(self._history.explain)

    def _checked(self, new_scale: float | Tensor) -> float:
        scale = float(new_scale)
        rule = self.rule
        if not rule.min_scale <= scale <= rule.max_scale:
            raise ValueError(
                f"`new_scale` must lie within the rule's bounds, {rule.min_scale:g} to "
                f"{rule.max_scale:g}. Received: new_scale={scale!r}"
            )
        return scale

    def status(self) -> Status:
        """The scaler's state. May wait on the device."""
        return self._scaler.monitor.status(self._scaler.store.read())

    def sam_backward(
        self, loss_fn: Callable[[], Tensor], model: nn.Module, optimizer: Optimizer, sam: SAM
    ) -> Tensor:
        """In place of `scale(loss).backward()`: add SAM's scaled gradients to `.grad`.

        Calls `loss_fn`, which enters autocast itself, twice with the same random state. The weights
        come back bit for bit, and the model's buffers move once, or not at all if `step` skips.

        Returns:
            The loss at the present weights, detached.
        """
        if not isinstance(sam, SAM):
            raise TypeError(f"`sam` must be halfstep.SAM(...). Received: sam={sam!r}")
        generators = _reach.generators_of(loss_fn, _reach.named_by(loss_fn))
        scope = Scope(model, _optimizers.parameters(optimizer), self._cache, generators=generators)
        before = scope.carried()

        def backward(_: Part) -> Logs:
            loss = loss_fn()
            self.scale(loss).backward()
            return {"loss": loss.detach()}

        engine = TorchEngine(scope, optimizer, backward, self._scaler.ranks, repeated=[])
        with _interrupts.deferred():
            result = program.sharpness_aware(engine, sam, engine.gradients, Part(None))
        if self.is_enabled():
            progress = self._progress_of(optimizer)
            progress.overflowed = result.overflowed | progress.overflowed
            progress.buffers = progress.buffers or before
        return result.logs["loss"]

    # The stock class's settings. Under another rule they read as its defaults.

    def _set(self, **classic: Any) -> None:
        rule = dataclasses.replace(_stock.as_backoff(self.rule), **classic)
        self._scaler.replace(self._scaler.store.read(), rule)

    def get_scale(self) -> float:
        """The current scale, or 1 if disabled. May wait on the device."""
        return self._scaler.store.read().scale if self.is_enabled() else 1.0

    def get_growth_factor(self) -> float:
        return _stock.as_backoff(self.rule).growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._set(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return _stock.as_backoff(self.rule).backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return _stock.as_backoff(self.rule).growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._set(growth_interval=new_interval)

    # Storage

    def state_dict(self) -> dict[str, Any]:
        """The stock class's five entries, and the rest of the state under "halfstep"."""
        return _stock.state_dict(self._scaler) if self.is_enabled() else {}

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Load this class's state or the stock one's, with its settings unless `rule` was given."""
        if self.is_enabled():
            _stock.load_state_dict(self._scaler, state_dict, keep_rule=self._rule_was_given)

    def __getstate__(self) -> dict[str, Any]:
        if self._progress:
            raise AssertionError("A GradScaler can be pickled only between update() and a step.")
        return {
            "device": self._device_type,
            "enabled": self.is_enabled(),
            "state": self.state_dict(),
        }

    def __setstate__(self, state: formats.Stored) -> None:
        GradScaler.__init__(self, state["device"], enabled=state["enabled"])
        self.load_state_dict(state["state"])
