"""The step of `halfstep.torch.Trainer`, which makes every attempt itself."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import Group
from halfstep.core.settings import StepOptions
from halfstep.step import program
from halfstep.step.engine import Batch, Logs, StepResult
from halfstep.torch import _batches, _compat
from halfstep.torch._attributes import AttributeSnapshot
from halfstep.torch._engine import Part, TorchEngine, TorchSnapshot, backward_zeros, loss_and_logs
from halfstep.torch._moments import Scope
from halfstep.torch._repeatable import Subject, TorchStep
from halfstep.torch._scaler import Scaler
from halfstep.torch._updater import TorchUpdater


class Recipe(NamedTuple):
    """The trainer's arguments that say how a batch becomes an update."""

    loss_fn: Callable[..., object]
    dtype: torch.dtype
    weight_fn: Callable[[Batch], Tensor | float] | None
    clip_norm: float | None
    has_scheduler: bool


class TrainerStep(TorchStep):
    """One batch for the trainer."""

    can_split = True

    def __init__(
        self,
        batch: Batch,
        recipe: Recipe,
        scope: Scope,
        optimizer: Optimizer,
        scaler: Scaler,
        options: StepOptions,
    ) -> None:
        loss_fn = recipe.loss_fn if recipe.dtype == torch.float16 else None
        super().__init__(Subject(scope.model, loss_fn), scope, optimizer, scaler, options)
        self.batch = batch
        self._containers = AttributeSnapshot(batches=[batch])
        self._recipe = recipe
        self._before: TorchSnapshot | None = None  # The start of the latest attempt.

    def _run(self, pieces: int) -> StepResult:
        recipe = self._recipe
        options = self.options
        if pieces > 1:
            steps = options.accumulation_steps * pieces
            options = dataclasses.replace(options, accumulation_steps=steps)
        parts = self._divided(options.accumulation_steps)
        batch = Part(parts) if options.accumulation_steps > 1 else parts[0]
        repeated = [part.data for part in parts] if options.repeats_passes else None
        group = self._scaler.ranks
        engine = TorchEngine(self._scope, self._optimizer, self._backward, group, repeated)
        must_know = options.retries > 0 or options.heal or recipe.has_scheduler
        updater = TorchUpdater(self._scaler, self._optimizer, recipe.clip_norm, must_know)
        self._before = engine.snapshot()
        return program.run_step(engine, updater, options, batch, before=self._before)

    def rewind(self) -> None:
        assert self._before is not None
        self._before.restore()

    def restore_batch(self) -> None:
        self._containers.restore()

    def _parts(self) -> list[Batch]:
        steps = self.options.accumulation_steps
        weight_fn = self._recipe.weight_fn
        parts = (
            [part for part, _ in _batches.split(self.batch, steps)] if steps > 1 else [self.batch]
        )
        if weight_fn is None:
            return parts
        return [part for part in parts if weight_fn(part)] or parts

    def _divided(self, steps: int) -> list[Part]:
        """The micro-batches, each with its share of the update."""
        pieces = _batches.split(self.batch, steps) if steps > 1 else [(self.batch, 1)]
        total = sum(rows for _, rows in pieces)
        parts = [Part(data, rows / total, is_last=False) for data, rows in pieces]
        if self._recipe.weight_fn is not None:
            parts = _weighed(parts, self._recipe.weight_fn, self._device, self._scaler.ranks)
        parts[-1] = parts[-1]._replace(is_last=True)
        return parts

    def _backward(self, part: Part) -> Logs:
        self._is_in_pass = True
        logs = self._add_gradients(part)
        self._is_in_pass = False
        return logs

    def _add_gradients(self, part: Part) -> Logs:
        model = self._scope.model
        with _compat.autocast_for(model, self._recipe.dtype):
            result = self._recipe.loss_fn(model, part.data)
        loss, extra = loss_and_logs(result)
        loss = arrays.widen(loss).reshape(())
        logs = {name: torch.as_tensor(value).detach() for name, value in extra.items()}
        scale = self._scaler.store.scale_on(self._device).to(loss.device)
        if not part.share:
            backward_zeros(loss)
            logs["loss"] = loss.detach()
            # The product makes floats of integer logs, as that with any other share does.
            return {name: torch.zeros_like(value) * 0.0 for name, value in logs.items()}
        if part.share != 1:
            loss = loss * part.share
        (loss * scale).backward()
        logs = {name: value * part.share for name, value in logs.items()}
        return {**logs, "loss": loss.detach()}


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
    ranks = arrays.world_size(group)
    if ranks > 1:
        total = arrays.sum_over_ranks(torch.tensor(total, device=device), group).item() / ranks
    if not math.isfinite(total):
        raise ValueError(
            f"`weight_fn` must return a number, 0 or more, on every rank. Received: {weights}"
        )
    if not total:  # The whole batch is a mean of nothing, and is whatever the loss makes of that.
        return parts
    shared = [p._replace(share=w / total) for p, w in zip(parts, weights, strict=True)]
    return shared if ranks > 1 else [part for part in shared if part.share]
