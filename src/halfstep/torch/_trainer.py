"""The trainer: one whole training step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from halfstep import _interrupts
from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import Group
from halfstep.core import checks, formats, machine, settings
from halfstep.core.rules import Rule
from halfstep.core.sam import SAM
from halfstep.core.status import Status
from halfstep.step import program
from halfstep.step.engine import Batch, Logs
from halfstep.torch import _batches, _compat, _scaler
from halfstep.torch._engine import Part, TorchEngine, backward_zeros, loss_and_logs
from halfstep.torch._patient import TorchPatient


class Trainer:
    """One loss-scaled training step under autocast. The loop around it is yours.

    A step waits on the device if there is a scheduler, `retries`, `heal` or `weight_fn`, or if
    the optimizer is not fused; otherwise only every `stall_after` steps.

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
        heal: Repair the model whenever float16 fails on a batch that float32 can train on.
        accumulation_steps: Split each batch into this many micro-batches.
        weight_fn: `weight_fn(micro_batch)` counts what its loss is a mean over, such as its
            tokens. The update is then that of the whole batch, over all ranks. By default, rows.
        dtype: The autocast dtype. `torch.float32` turns autocast off.
        process_group: The ranks that decide together; by default all, if there are several.
    """

    _weight_fn: Callable[..., Tensor | float] | None = None  # Earlier pickles lack it.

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
        trained = set(map(id, _scaler.parameters(optimizer)))
        _scaler.refuse_float16({n: p for n, p in model.named_parameters() if id(p) in trained})
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self._loss_fn, self._dtype = loss_fn, dtype
        self._weight_fn = checks.function("weight_fn", weight_fn)
        if clip_norm is not None:
            clip_norm = checks.number("clip_norm", clip_norm, 0, math.inf)
        self._clip_norm = clip_norm
        self._options = settings.StepOptions(sam, retries, accumulation_steps, heal)
        self._scaler = _scaler.Scaler(settings.choose_rule(rule), process_group)

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch. Return `loss`, `loss_scale` and `skipped_steps`, as 0-d tensors.

        Raises:
            halfstep.StallError: After `stall_after` hopeless skips in a row.
        """
        scaler, options, optimizer = self._scaler, self._options, self.optimizer
        repeats = bool(options.retries or options.sam or options.heal)
        if self._device.type == "cuda" and arrays.is_capturing():
            raise RuntimeError("The trainer cannot be captured in a CUDA graph. `GradScaler` can.")
        scaler.scale_on(self._device)
        must_know = options.retries > 0 or options.heal or self.scheduler is not None
        updater = _scaler.TorchUpdater(scaler, optimizer, self._clip_norm, must_know)

        def run(pieces: int) -> Logs:
            steps = options.accumulation_steps * pieces
            engine = TorchEngine(self.model, optimizer, self._backward, scaler, repeats)
            divided = (
                options if pieces == 1 else dataclasses.replace(options, accumulation_steps=steps)
            )
            return program.run_step(engine, updater, divided, self._divided(batch, steps))

        def parts() -> list[Batch]:
            steps, weigh = options.accumulation_steps, self._weight_fn
            every = [part for part, _ in _batches.split(batch, steps)] if steps > 1 else [batch]
            return [part for part in every if weigh is None or weigh(part)] or every

        loss_fn = self._loss_fn if self._dtype == torch.float16 else None
        patient = TorchPatient(self.model, optimizer, scaler, loss_fn, batch, parts, run, True)
        with _interrupts.deferred():
            logs = patient.step(options)
            if self.scheduler is not None and machine.was_applied(scaler.state):
                self.scheduler.step()
        patient.poll()
        return {name: torch.as_tensor(value) for name, value in logs.items()}

    @property
    def _device(self) -> torch.device:
        return _scaler.main_device(self.optimizer)

    def _divided(self, batch: Batch, steps: int) -> Part:
        pieces = _batches.split(batch, steps) if steps > 1 else [(batch, 1)]
        total = sum(rows for _, rows in pieces)
        parts = [Part(data, rows / total, is_last=False) for data, rows in pieces]
        if self._weight_fn is not None:
            parts = _weighed(parts, self._weight_fn, self._device, self._scaler.ranks)
        parts[-1] = parts[-1]._replace(is_last=True)
        return Part(parts) if steps > 1 else parts[0]

    def _backward(self, part: Part) -> Logs:
        device = self._device
        with _compat.autocast_for(self.model, self._dtype):
            result = self._loss_fn(self.model, part.data)
        loss, extra = loss_and_logs(result)
        if not part.share:
            backward_zeros(loss)
            logs = {**extra, "loss": arrays.widen(loss).reshape(())}
            return {name: torch.zeros_like(torch.as_tensor(x)) * 0.0 for name, x in logs.items()}
        loss = arrays.widen(loss).reshape(()) * part.share
        (loss * self._scaler.scale_on(device).to(loss.device)).backward()
        logs = {name: torch.as_tensor(x).detach() * part.share for name, x in extra.items()}
        return {**logs, "loss": loss.detach()}

    def _halfstep_subject(self) -> tuple[object, ...]:
        """What `diagnose` is to try."""
        return self.model, self._loss_fn, None, None

    def status(self) -> Status:
        """The scaler's state. May wait on the device."""
        return self._scaler.status()

    def state_dict(self) -> dict[str, Any]:
        """The scaler's state and any repairs. Save it beside the model's and the optimizer's."""
        return self._scaler.state_dict()

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Resume from `state_dict`, under this trainer's rule, and with the repairs that it had."""
        self._scaler.replace(self._scaler.parse(state_dict)[1])
        self._scaler.load_healing(state_dict, self.model)


def _weighed(
    parts: list[Part], weight_fn: Callable[[Batch], Any], device: torch.device, group: Group
) -> list[Part]:
    """Give each part its share of what all ranks hold. DDP and FSDP2 then average the ranks."""
    if group is arrays.ALONE:
        raise ValueError("`weight_fn` needs every rank on every step, so it cannot run under join.")
    counts = [torch.as_tensor(weight_fn(part.data)) for part in parts]
    if any(count.numel() != 1 for count in counts):
        shape = tuple(counts[0].shape)
        raise ValueError(f"`weight_fn` must return one number. Received: shape {shape}")
    weights = torch.stack([count.reshape(()).float() for count in counts]).tolist()
    total = sum(weight if weight >= 0 else math.nan for weight in weights)
    if (ranks := arrays.world_size(group)) > 1:
        total = arrays.sum_over_ranks(torch.tensor(total, device=device), group).item() / ranks
    if not math.isfinite(total):
        raise ValueError(
            f"`weight_fn` must return a number, 0 or more, on every rank. Received: {weights}"
        )
    if not total:  # The whole batch is a mean of nothing, and is whatever the loss makes of that.
        return parts
    shared = [p._replace(share=w / total) for p, w in zip(parts, weights, strict=True)]
    return shared if ranks > 1 else [part for part in shared if part.share]
