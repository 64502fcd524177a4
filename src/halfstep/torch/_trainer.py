"""The trainer: one whole training step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import Group
from halfstep.core import checks, formats, settings
from halfstep.core.rules import Rule
from halfstep.core.sam import SAM
from halfstep.core.status import Status
from halfstep.step.engine import Batch, Logs
from halfstep.step.supervisor import Supervisor
from halfstep.torch import _optimizers, _own_passes, _precision, _reach, _scaler
from halfstep.torch._copies import MutationCache
from halfstep.torch._moments import Scope
from halfstep.torch._others import OtherModels
from halfstep.torch._trainer_step import Recipe, TrainerStep
from halfstep.torch._watch import Watch

_NOT_PICKLED = ("_cache", "_others", "_watch")


class Trainer:
    """One loss-scaled training step under autocast. The loop around it is yours.

    A step waits on the device if there is a scheduler, `retries`, `heal` or `weight_fn`, or if
    the optimizer is not fused. Otherwise it waits only for one number of the step before, and
    only once its own forward pass is queued, so the device never runs dry.

    Args:
        loss_fn: `loss_fn(model, batch)`. It returns the mean loss over the batch, or that and a
            dict of scalars to log.
        model: A module with float32 weights. It may be compiled, or wrapped in DDP or FSDP2.
        optimizer: Its optimizer.
        scheduler: Stepped after each applied step.
        clip_norm: Clip the true gradients to this global 2-norm.
        rule: How the scale moves; `halfstep.Adaptive()` by default.
        sam: Train with sharpness-aware minimization.
        retries: How often to run a batch again, at a lower scale, if it overflows.
        heal: Repair the model wherever float16 fails or is wrong, in training or in evaluation.
        accumulation_steps: Split each batch into this many micro-batches.
        weight_fn: `weight_fn(micro_batch)` counts what its loss is a mean over, such as its
            tokens. The update is then that of the whole batch, over all ranks. By default, rows.
        dtype: The autocast dtype. `torch.float32` turns autocast off.
        process_group: The ranks that decide together; by default all, if there are several.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Tensor | tuple[Tensor, Logs]],
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        clip_norm: float | None = None,
        *,
        rule: Rule | None = None,
        sam: SAM | None = None,
        retries: int = 0,
        heal: bool = False,
        accumulation_steps: int = 1,
        weight_fn: Callable[[Batch], Tensor | float] | None = None,
        dtype: torch.dtype = torch.float16,
        process_group: Group = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a torch.nn.Module. Received: model={model!r}")
        if dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(
                f"`dtype` must be torch.float16, bfloat16 or float32. Received: dtype={dtype!r}"
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError(
                "ReduceLROnPlateau needs a validation metric, which the trainer does not have. "
                "Leave out `scheduler`, and step it yourself."
            )
        weights = _optimizers.trained_by_path(model, [optimizer])
        _optimizers.refuse_float16(weights)
        if dtype == torch.float16:
            _optimizers.warn_of_bfloat16(weights)
        if clip_norm is not None:
            clip_norm = checks.number("clip_norm", clip_norm, 0, math.inf)
        if dtype == torch.float16:
            _precision.apply_carried(model)
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._loss_fn = loss_fn
        self._dtype = dtype
        self._weight_fn = checks.function("weight_fn", weight_fn)
        self._clip_norm = clip_norm
        self._options = settings.StepOptions(sam, retries, accumulation_steps, heal)
        self._scaler = _scaler.Scaler(settings.choose_rule(rule), process_group)
        self._scaler.joins.follow_models_in(model)
        self._supervisor = Supervisor(self._scaler.monitor)
        self._start_in_this_process()
        self._watch_calls(self._scope().owners)

    def _start_in_this_process(self) -> None:
        """Make the attributes that a pickle leaves out."""
        self._cache = MutationCache()
        self._others = OtherModels() if self._options.heal else None
        self._watch = Watch()

    def _watch_calls(self, owners: Sequence[object]) -> None:
        """With `heal`, heal the calls that the user makes to evaluate, predict or generate."""
        if self._options.heal:
            self._watch.over(self.model, owners)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """Read a pickle. Those of the first two releases lack some attributes."""
        scaler = stored["_scaler"]
        stored.setdefault("_weight_fn", None)
        stored.setdefault("_supervisor", Supervisor(scaler.monitor, scaler.released_healer))
        vars(self).update(stored)
        self._start_in_this_process()
        scaler.joins.follow_models_in(self.model)

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch. Return `loss`, `loss_scale` and `skipped_steps`, as 0-d tensors.

        Raises:
            halfstep.StallError: After `stall_after` hopeless skips in a row.
        """
        if _optimizers.main_device(self.optimizer).type == "cuda" and arrays.is_capturing():
            raise RuntimeError("The trainer cannot be captured in a CUDA graph. `GradScaler` can.")
        recipe = Recipe(
            loss_fn=self._loss_fn,
            dtype=self._dtype,
            weight_fn=self._weight_fn,
            clip_norm=self._clip_norm,
            has_scheduler=self.scheduler is not None,
        )
        scope = self._scope()
        step = TrainerStep(batch, recipe, scope, self.optimizer, self._scaler, self._options)
        own_passes = _own_passes.of_step(self.model, self._options.heal)
        with own_passes, self._supervisor.running(step) as result:
            if self.scheduler is not None and result.applied:
                self.scheduler.step()
        self._watch.count_step(self._supervisor.healer.seems_to_diverge)
        self._watch_calls(scope.all_owners())
        return {name: _as_tensor(value) for name, value in result.logs.items()}

    def _scope(self) -> Scope:
        """What the passes of a step may change."""
        trained = _optimizers.parameters(self.optimizer)
        named = _reach.named_by(self._loss_fn)
        owners = _reach.owners_of(self._loss_fn, named)
        generators = []
        if self._options.repeats_passes:
            generators = _reach.generators_of(self._loss_fn, named)
            generators += _reach.global_generators([self.model])
        return Scope(self.model, trained, self._cache, owners, generators, others=self._others)

    def _halfstep_subject(self) -> tuple[object, ...]:
        """What `diagnose` is to try."""
        return self.model, self._loss_fn, None, None

    def status(self) -> Status:
        """The scaler's state. May wait on the device."""
        return self._supervisor.status(self._scaler.store.read())

    def state_dict(self) -> dict[str, Any]:
        """The scaler's state and any repairs. Save it beside the model's and the optimizer's."""
        record = self._supervisor.healer.record(_precision.current_plan(self.model))
        return self._scaler.state_dict(record)

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Resume from `state_dict`, under this trainer's rule, and with the repairs that it had."""
        _, state = _scaler.parse(state_dict)
        repair = functools.partial(_precision.apply, self.model)
        current = _precision.current_plan(self.model)
        self._supervisor.healer.load_state_dict(state_dict.get("healing"), current, repair)
        self._scaler.replace(state)


def _as_tensor(log: object) -> Tensor:
    return log if isinstance(log, Tensor) else torch.as_tensor(log)
