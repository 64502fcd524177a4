"""One step of a PyTorch model, from its attempts to the look for trouble that follows it."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep.core.settings import StepOptions
from halfstep.core.state import Scalar, State
from halfstep.core.status import explain_with_weights
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe, Trace
from halfstep.step.engine import Batch, Logs
from halfstep.step.patient import Patient, examining_stalls
from halfstep.torch import _batches, _compat, _operations, _precision, _scaler
from halfstep.torch._probe import ModelProbe

T = TypeVar("T")


@dataclasses.dataclass
class TorchPatient(Patient):
    model: nn.Module
    optimizer: Optimizer
    scaler: _scaler.Scaler
    loss_fn: Callable[..., object] | None  # `None` unless the model runs in float16.
    batch: Batch
    parts: Callable[[], list[Batch]]
    run: Callable[[int], Logs]  # The step program, with each part in so many pieces.
    can_split: bool = False
    _loss: Scalar = 0.0  # This rank's, in the latest attempt.

    def step(self, options: StepOptions) -> Logs:
        if options.heal:
            return self.scaler.healer.step(self, self.scaler.rule, options.retries)
        return self._run(1)

    def _run(self, pieces: int) -> Logs:
        logs = self.run(pieces)
        self._loss = logs["loss"]
        return logs

    def poll(self) -> None:
        def weights_are_finite() -> bool:
            return arrays.are_finite(_scaler.parameters(self.optimizer), self.scaler.ranks)

        with examining_stalls(lambda: self):
            self.scaler.poll(explain_with_weights(weights_are_finite))

    @property
    def is_alone(self) -> bool:  # type: ignore[override]
        return arrays.world_size(self.scaler.group) == 1

    @property
    def state(self) -> State:
        return self.scaler.host_state()

    @state.setter
    def state(self, state: State) -> None:
        self.scaler.store(state)

    def attempt(self, float32: bool = False, pieces: int = 1) -> Logs:
        if self.scaler.ranks is arrays.ALONE:
            raise ValueError("`heal` needs every rank on every step, so it cannot run under join.")
        with contextlib.ExitStack() as stack:
            if float32:
                stack.enter_context(_compat.EAGER)
                stack.enter_context(_precision.as_reference(self.model, frozen_only=True))
                stack.enter_context(_operations.watched(Trace(1.0), is_reference=True))
            return self._run(pieces)

    def micro_batches(self, pieces: int) -> list[Batch]:
        if pieces == 1:
            return self.parts()
        return [piece for part in self.parts() for piece, _ in _batches.split(part, pieces)]

    def probe(self) -> Probe:
        if self.loss_fn is None:
            raise NotImplementedError("The model does not compute in float16.")
        return ModelProbe(self.model, self.loss_fn)

    def repair(self, plan: Plan) -> None:
        _precision.apply(self.model, plan)
        torch.compiler.reset()  # Compiled code does not notice that a `forward` was replaced.

    def gather(self, value: T) -> list[T]:
        return arrays.gather(value, self.scaler.ranks)

    def each_to_diagnose(self) -> Iterator[Patient]:
        """A pass may hold collectives, as under FSDP2, so all ranks diagnose the same batches."""
        if self.is_alone:
            yield self
            return
        device = _scaler.parameters(self.optimizer)[0].device

        def moved(tree: Batch, to: torch.device | str) -> Batch:
            return _batches.map_arrays(lambda x: x.to(to) if isinstance(x, Tensor) else x, tree)

        suspected = self.gather(not math.isfinite(self._loss))
        chosen = [rank for rank, failed in enumerate(suspected) if failed][:2]
        is_chosen = not chosen or torch.distributed.get_rank(self.scaler.group) in chosen
        offer = (moved(self.parts(), "cpu"), torch.initial_seed()) if is_chosen else None
        for parts, seed in filter(None, self.gather(offer)):
            shared = copy.copy(self)
            shared.parts = functools.partial(moved, parts, device)
            rewind = arrays.bookmark_randomness([device])
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield shared
            rewind()
