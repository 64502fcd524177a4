"""The step program for a loop that someone else owns, and that makes the first attempt itself."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import _interrupts
from halfstep._arrays import torch as arrays
from halfstep.core import formats, machine, settings
from halfstep.core.alarms import Advice
from halfstep.core.rules import Rule
from halfstep.core.state import Observation, Scalar
from halfstep.step import program
from halfstep.step.engine import Batch, Logs, Pass
from halfstep.step.healing import HEALED
from halfstep.torch import _compat, _scaler
from halfstep.torch._batches import map_arrays
from halfstep.torch._counters import Counters
from halfstep.torch._engine import Part, TorchEngine
from halfstep.torch._grad_scaler import GradScaler
from halfstep.torch._patient import TorchPatient

Backward = Callable[[Batch], Tensor]
"""Adds a micro-batch's scaled gradients to `.grad`, and returns its share of the loss."""


class _Step(TorchEngine):
    """The micro-batches of one update. Each can be run again, with the random state that it had."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: _scaler.Scaler,
        repeats: bool,
        owners: Iterable[object],
    ) -> None:
        super().__init__(model, optimizer, self._again, scaler, repeats)
        self.before, self.is_as_the_loop_left_it = super().snapshot(), True
        self.batches: list[Batch] = []
        self.losses: list[Tensor] = []
        self._runs: list[tuple[Callable[[], None], Backward]] = []
        self._owners, self._uncount = [*owners] if repeats else [], contextlib.ExitStack()

    def bookmark(self) -> Callable[[], None]:
        return arrays.bookmark_randomness([self._device]) if self._repeats_passes else lambda: None

    def add(self, batch: Batch, backward: Backward) -> None:
        self.batches.append(batch)
        self._runs.append((self.bookmark(), backward))
        self._counters = Counters(self._owners)

    def note_counts(self) -> None:
        for undo in self._counters.undoing():
            self._uncount.callback(undo)

    def drop_last(self) -> None:
        del self.batches[-1], self._runs[-1]

    def _again(self, part: Part) -> Logs:
        rewind, backward = self._runs[part.data]
        rewind()
        self._counters = Counters(self._owners)
        try:
            return {"loss": backward(self.batches[part.data])}
        finally:
            self.note_counts()

    def snapshot(self) -> object:  # type: ignore[override]
        return self.before

    def begin_attempt(self) -> None:
        if not self.is_as_the_loop_left_it:
            super().begin_attempt()
            self._uncount.close()

    def gradients(self, batch: Batch) -> Pass:
        if self.is_as_the_loop_left_it:
            self.is_as_the_loop_left_it, loss = False, torch.stack(self.losses).sum()
            return Pass(self._parameters, {"loss": loss}, loss.isfinite().to(self._device))
        count = len(self.batches)
        parts = [Part(index, is_last=index == count - 1) for index in range(count)]
        return self.accumulate(super().gradients, count, Part(parts))


class _Unscaling(_scaler.TorchUpdater):
    """Clipping and the optimizer's step are left to the loop."""

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        if accepted:
            self._scaler.unscale_(_scaler.gradients(self._optimizer))


class Guard(GradScaler):
    """Call `micro_batch` before each forward pass, and `finish` after the last backward one."""

    def __init__(self, rule: Rule | None, retries: int, heal: bool, advice: Advice) -> None:
        super().__init__("cpu", rule=settings.choose_rule(rule))
        self.options = settings.StepOptions(retries=retries, heal=heal)
        self._scaler.advice = advice
        self._step: _Step | None = None
        self._checked_weights_of: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Lightning sends its plugins to the processes that it spawns."""
        rule, options = self.rule, self.options
        return Guard, (rule, options.retries, options.heal, self._scaler.advice), self.state_dict()

    def __setstate__(self, state: formats.Stored) -> None:
        self.load_state_dict(state)

    @property
    def was_applied(self) -> bool:
        return machine.was_applied(self._scaler.host_state())

    def logs(self) -> dict[str, float]:
        status = self.status()
        logs = dict(zip(program.SCALER_LOGS, (status.scale, status.skipped_steps), strict=True))
        return logs | ({HEALED: status.healed_steps} if self.options.heal else {})

    def resume(self, state_dict: formats.Stored, model: nn.Module) -> None:
        """Load this class's state, with its repairs, or the stock scaler's."""
        self._scaler.load_healing(state_dict.get("halfstep", {}), model)
        self.load_state_dict(state_dict)

    def update_after(self, optimizer: Optimizer) -> None:
        """`update` for this optimizer alone. Others may have been unscaled, to be clipped."""
        others = {key: x for key, x in self._progress.items() if key != id(optimizer)}
        self._progress = {id(optimizer): self._progress[id(optimizer)]}
        try:
            self.update()
        finally:
            self._progress = others

    def forget_step(self) -> None:
        """For a loop that starts anew after an exception."""
        self._step = self._loss_check = None

    def micro_batch(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        batch: Batch,
        backward: Backward,
        owners: Iterable[object],
    ) -> None:
        """`model` is the one that runs, in DDP or not. `backward` can run this batch again.

        `owners` are the objects on which a pass may keep counters.
        """
        if self._checked_weights_of != id(optimizer):
            _scaler.refuse_float16(dict(model.named_parameters()))
            self._checked_weights_of = id(optimizer)
        repeats = bool(self.options.retries or self.options.heal)
        self._step = self._step or _Step(model, optimizer, self._scaler, repeats, owners)
        self._step.add(batch, backward)

    def note_loss(self, loss: Tensor | None) -> None:
        """The share of the loss of the micro-batch that the loop has just run, if it had one."""
        assert self._step is not None
        if loss is None:
            self._step.drop_last()
        else:
            self._step.note_counts()
            self._step.losses.append(arrays.widen(arrays.local(loss.detach())).reshape(()))

    def finish(
        self, model: nn.Module, optimizer: Optimizer, loss_fn: Callable[..., object]
    ) -> Tensor | None:
        """Return the loss. If `was_applied`, `.grad` now holds the true gradients."""
        step, scaler, scaled = self._step, self._scaler, self._loss_check is not None
        self.forget_step()
        if step is None or not step.losses:
            return None
        if not scaled:
            raise ValueError(
                "The training step did not go through its framework's own backward call, so its "
                "loss was not scaled. Call `self.accelerator.backward(loss)` in it."
            )
        updater, resume = _Unscaling(scaler, optimizer, None, must_know=True), step.bookmark()

        def run(pieces: int) -> Logs:
            return program.run_step(step, updater, self.options, None)

        batch = step.batches[0] if len(step.batches) == 1 else step.batches
        patient = TorchPatient(model, optimizer, scaler, loss_fn, batch, step.batches.copy, run)
        with _interrupts.deferred():
            loss = patient.step(self.options)["loss"]
            resume()
        self._loss_check = None
        patient.poll()
        return loss


@contextlib.contextmanager
def in_float16(model: nn.Module) -> Iterator[None]:
    """Autocast, with the model's outputs widened, so that the loss is taken in float32."""

    def widen(module: nn.Module, args: object, outputs: object) -> object:
        return map_arrays(lambda x: x.float() if x.dtype is torch.float16 else x, outputs)

    with (
        _compat.autocast_for(model, torch.float16),
        model.register_forward_hook(widen),
    ):
        yield
