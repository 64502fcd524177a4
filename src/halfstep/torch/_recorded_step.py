"""The step of a loop that someone else owns, and that has made the first attempt itself."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep._errors import is_out_of_memory
from halfstep.core.settings import StepOptions
from halfstep.step import program
from halfstep.step.engine import Batch, Logs, Pass, StepResult
from halfstep.torch import _compat, _lockstep
from halfstep.torch._engine import Part, TorchEngine, TorchSnapshot
from halfstep.torch._recording import Recording
from halfstep.torch._repeatable import Subject, TorchStep, in_float32
from halfstep.torch._scaler import Scaler
from halfstep.torch._updater import UnscalingUpdater

T = TypeVar("T")

_MADE_BY_THE_TRAINER = (
    "The trainer made these inputs, in a part of the step that is not run again. If it computes "
    "them in float16, that may be the cause. Then apply `halfstep.full_range` to the models that "
    "it runs there."
)


class RecordedStep(TorchStep):
    """It leaves the true gradients in `.grad`, for the loop to clip and apply."""

    def __init__(
        self,
        subject: Subject,
        recording: Recording,
        optimizer: Optimizer,
        scaler: Scaler,
        options: StepOptions,
    ) -> None:
        super().__init__(subject, recording.scope, optimizer, scaler, options)
        batches = [recorded.batch for recorded in recording.passes]
        self.batch = batches[0] if len(batches) == 1 else batches
        self._recording = recording
        self._has_first_attempt = True  # Its gradients are in `.grad`, and have not been judged.
        self._needs_loss: set[int] = set()  # The passes that only float16 has left without one.
        self.has_unchecked_pass = False  # One without a loss, which did not fit in float32.
        if any(recorded.restore_inputs for recorded in recording.passes):
            self.doubt_of_inputs = _MADE_BY_THE_TRAINER

    def find_lost_losses(self) -> bool:
        """Whether a pass that gave no loss does give one in float32.

        A step may return nothing on purpose, or because its loss was not finite. In the second
        case, the step fails as if the loss had been returned.
        """
        for number, recorded in enumerate(self._recording.passes):
            if recorded.loss is None and self._has_loss_in_float32(number):
                self._needs_loss.add(number)
        return bool(self._needs_loss)

    def _has_loss_in_float32(self, number: int) -> bool:
        recorded = self._recording.passes[number]
        model, loss_fn = self._subject
        assert loss_fn is not None
        try:
            with self._recording.visiting(number), in_float32(model):
                loss = loss_fn(model, recorded.inputs)
            return isinstance(loss, Tensor) and bool(loss.isfinite())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.has_unchecked_pass = True
            return False

    def _rewound(self) -> contextlib.AbstractContextManager[None]:
        return self._recording.visiting(0)

    def start_over(self) -> None:
        self.rewind()
        self._has_first_attempt = False

    def _run(self, pieces: int) -> StepResult:
        recording = self._recording
        is_first = self._has_first_attempt
        self._has_first_attempt = False
        first = self._first_attempt() if is_first else None
        carried = self._scope.carried() if first is None else recording.carried
        count = len(recording.passes)
        # The data of each part is the number of the pass to replay.
        parts = [Part(number, is_last=number == count - 1) for number in range(count)]
        options = self.options
        if count > 1:
            options = dataclasses.replace(options, accumulation_steps=count)
        return program.run_step(
            TorchEngine(self._scope, self._optimizer, self._replay, self._scaler.ranks),
            UnscalingUpdater(self._scaler, self._optimizer, self._untrained()),
            options,
            Part(parts) if count > 1 else parts[0],
            before=TorchSnapshot(carried, recording.rewind),
            first=first,
        )

    def _untrained(self) -> list[Tensor]:
        """The model's weights that get gradients from these passes, but are not optimized."""
        untrained = self._recording.carried.untrained
        if not (untrained and self._scope.owns_all_gradients):
            return []
        in_model = set(map(id, self._scope.model.parameters()))
        return [weight for weight in untrained if id(weight) in in_model]

    def _first_attempt(self) -> Pass:
        for recorded in self._recording.passes:
            if recorded.error is not None:
                self._is_in_pass = True
                raise recorded.error
        passes = enumerate(self._recording.passes)
        first, *rest = [self._share(number, recorded.loss) for number, recorded in passes]
        loss = sum(rest, first)
        return Pass(self._scope.trained, {"loss": loss}, arrays.is_finite(loss).to(self._device))

    def _replay(self, part: Part) -> Logs:
        self._is_in_pass = True
        loss = self._recording.replay(part.data)
        self._is_in_pass = False
        return {"loss": self._share(part.data, loss)}

    def _share(self, number: int, loss: Tensor | None) -> Tensor:
        """A pass's share of the step's loss."""
        if loss is not None:
            return arrays.widen(arrays.local(loss.detach())).reshape(())
        return torch.tensor(math.nan if number in self._needs_loss else 0.0, device=self._device)

    def rewind(self) -> None:
        self._recording.rewind()

    def restore_batch(self) -> None:
        self._recording.restore_batches()

    def _parts(self) -> list[Batch]:
        return [self._recording.passes[number].inputs for number in self._numbers_with_loss()]

    def _set_up_for(self, number: int) -> None:
        self._recording.set_up_for(self._numbers_with_loss()[number])

    def _numbers_with_loss(self) -> list[int]:
        passes = enumerate(self._recording.passes)
        return [n for n, each in passes if each.loss is not None or n in self._needs_loss]


def redo_in_float32_if_failed(recording: Recording, ranks: arrays.Group) -> None:
    """Run the latest pass again in float32, if its loss is not finite on some rank.

    The loop is about to give that pass's results to hooks, which will not run again. The step
    still counts as failed, and is healed as a whole once it is complete.
    """
    model = recording.scope.model
    device = recording.scope.main_device
    loss = recording.passes[-1].loss
    if loss is None:  # The step may have dropped a loss that was not finite.
        loss = torch.tensor(math.nan, device=device)
    if arrays.are_finite([loss], ranks):
        return
    recording.rewind_latest()
    with _compat.without_gradient_sync(model):
        try:
            with in_float32(model):
                _lockstep.run_together(recording.replay_latest, model, ranks, device)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        recording.rewind_latest()  # The healer will tell that float32 does not fit.
        recording.replay_latest()


def in_float32_after(error: Exception, recording: Recording, run: Callable[[], T]) -> T:
    """The latest pass has raised. Return what `run` gives from its start in float32, if anything.

    The loop can then go on to the end of the update, where the error is healed or raised.

    Raises:
        Exception: That error, if float32 raises too.
    """
    recording.rewind_latest()
    recording.passes[-1].restore_batch()
    model = recording.scope.model
    _compat.forget_unfinished_pass(model)
    with contextlib.suppress(Exception):  # The user is to see the first error, and no other.
        with _compat.without_gradient_sync(model), in_float32(model):
            result = run()
        recording.passes[-1].error = error
        return result
    recording.rewind_latest()
    raise error
