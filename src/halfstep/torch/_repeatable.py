"""A PyTorch step as healing sees it: what the trainer's and the recorded one have in common."""

import abc
import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep._errors import NotFloat16Error
from halfstep.core.settings import StepOptions
from halfstep.core.state import Scalar, State
from halfstep.core.status import StallMonitor, explain_with_weights
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe, Trace
from halfstep.step.engine import Batch, StepResult
from halfstep.step.repeatable import RepeatableCall, RepeatableStep, Undo
from halfstep.torch import (
    _batches,
    _compat,
    _dropout,
    _lockstep,
    _operations,
    _precision,
    _users_state,
)
from halfstep.torch._moments import Moment, Scope, bookmark_batch
from halfstep.torch._others import Models
from halfstep.torch._probe import ModelProbe
from halfstep.torch._scaler import Scaler

T = TypeVar("T")

_MOST_RANKS_DIAGNOSED = 2  # Of those whose loss was not finite.


class Subject(NamedTuple):
    """What a diagnosis runs, and a repair changes."""

    model: nn.Module
    loss_fn: Callable[..., object] | None  # `None` unless the model computes in float16.


class MicroBatch(NamedTuple):
    """A micro-batch for a probe."""

    data: Batch
    number: int | None = None  # Its place in the step, unless it is another rank's.


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """A block in which the model computes nothing in half precision."""
    with (
        _compat.EAGER,
        _precision.as_reference(model),
        _operations.watched(Trace(1.0), is_reference=True),
    ):
        yield


class TorchStep(RepeatableStep):
    """One update of one optimizer."""

    def __init__(
        self,
        subject: Subject,
        scope: Scope,
        optimizer: Optimizer,
        scaler: Scaler,
        options: StepOptions,
    ) -> None:
        self.rule = scaler.rule
        self.options = options
        self._subject = subject
        self._scope = scope
        self._optimizer = optimizer
        self._scaler = scaler
        self._loss: Scalar = 0.0  # This rank's, in the latest attempt.
        self._is_in_pass = False  # It stays true after an exception in a forward or backward pass.
        self._users_functions: list[object] = []  # A check leaves no mark in their variables.
        self.shared_batches: list[Batch] | None = None  # The batches that all ranks diagnose.

    @abc.abstractmethod
    def _run(self, pieces: int) -> StepResult:
        """Run the step program, with each micro-batch in so many pieces."""

    @abc.abstractmethod
    def _parts(self) -> list[Batch]:
        """The usual micro-batches."""

    def _set_up_for(self, number: int) -> None:
        """Bring about the state in which the loop ran that micro-batch."""

    def attempt(self, float32: bool = False, pieces: int = 1) -> StepResult:
        if self.options.heal and self._scaler.ranks is arrays.ALONE:
            raise ValueError("`heal` needs every rank on every step, so it cannot run under join.")
        self._is_in_pass = False
        earlier_retries = self.read_state().retried if self.options.heal else 0
        with in_float32(self._subject.model) if float32 else contextlib.nullcontext():
            result = self._run(pieces)
        self._loss = result.logs["loss"]
        if self.options.heal:
            self.note_retries(self.read_state().retried - earlier_retries)
        return result

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        self.share_repairs()
        scope = self._scope
        self._users_functions = _users_state.functions_of(
            scope.modules, [self._subject.loss_fn, *scope.owners]
        )
        try:
            with self._rewound(), _dropout.off_unless_on_cpu(scope.modules, self._device):
                yield
        finally:
            self._users_functions = []

    def _rewound(self) -> contextlib.AbstractContextManager[None]:
        """A block in which all is as it was before the step's first pass."""
        return contextlib.nullcontext()

    def share_repairs(self) -> bool:
        return not self.is_alone and self._models().share_plans(self._scaler.ranks, self._device)

    def why_unrepeatable(self) -> str | None:
        owners = [self._subject.model, *self._scope.owners]
        return _users_state.about_iterators(self.batch, self._users_functions, owners)

    def can_go_on_after(self, error: Exception) -> bool:
        return self._is_in_pass

    def bookmark(self) -> Undo:
        return Moment(self._scope, whole=True).restore

    def read_state(self) -> State:
        return self._scaler.store.read()

    def write_state(self, state: State) -> None:
        self._scaler.store.write(state)

    def weights_are_finite(self) -> bool:
        return arrays.are_finite(self._scope.trained, self._scaler.ranks)

    def look_for_trouble(self, monitor: StallMonitor) -> None:
        """The scaler asks its monitor, since only it knows when that would be a wait."""
        self._scaler.poll(explain_with_weights(self.weights_are_finite))

    def micro_batches(self, pieces: int) -> list[Batch]:
        is_own = self.shared_batches is None
        parts = self._parts() if self.shared_batches is None else self.shared_batches
        batches = []
        for number, part in enumerate(parts):
            split = [part] if pieces == 1 else [data for data, _ in _batches.split(part, pieces)]
            batches += [MicroBatch(data, number if is_own else None) for data in split]
        return batches

    def probe(self) -> Probe:
        if self._subject.loss_fn is None:
            raise NotFloat16Error("The model does not compute in float16.")
        return _StepProbe(self._subject, self._scope, self._set_up_for, self._users_functions)

    def _models(self) -> Models:
        return Models(self._subject.model, _owners_of_models(self._scope))

    def plan(self) -> Plan:
        return self._models().plan()

    def plan_with_full_range(self) -> Plan:
        return self._models().plan_with_full_range()

    def repair(self, plan: Plan) -> Undo:
        return self._models().repair(plan)

    @property
    def is_alone(self) -> bool:
        return arrays.world_size(self._scaler.group) == 1

    @property
    def _device(self) -> torch.device:
        return self._scope.main_device

    def gather(self, value: T) -> list[T]:
        return arrays.gather(value, self._scaler.ranks, self._device)

    def together(self, run: Callable[[], T]) -> T:
        return _lockstep.run_together(run, self._scope.model, self._scaler.ranks, self._device)

    def each_to_diagnose(self) -> Iterator[RepeatableCall]:
        """A pass may hold collectives, as under FSDP2, so all ranks diagnose the same batches."""
        if self.is_alone:
            yield self
            return
        device = self._device
        failed = self.gather(not math.isfinite(self._loss))
        chosen = [rank for rank, fails in enumerate(failed) if fails][:_MOST_RANKS_DIAGNOSED]
        offer = None
        if not chosen or torch.distributed.get_rank(self._scaler.group) in chosen:
            offer = (_moved(self._parts(), "cpu"), torch.initial_seed())
        for parts, seed in filter(None, self.gather(offer)):
            with _seeded(seed, device):
                yield self._with_batches(_moved(parts, device))

    def _with_batches(self, parts: list[Batch]) -> "TorchStep":
        step = copy.copy(self)
        step.shared_batches = parts
        return step


def _owners_of_models(scope: Scope) -> list[object]:
    """Only healing looks at other models. A stall's report is for `repair(model, report)`."""
    return scope.all_owners() if scope.others else []


class _StepProbe(ModelProbe):
    """Runs a micro-batch as the step ran it, and takes back all that the run changes."""

    def __init__(
        self,
        subject: Subject,
        scope: Scope,
        set_up_for: Callable[[int], None],
        users_functions: list[object],
    ) -> None:
        super().__init__(subject.model, subject.loss_fn, _owners_of_models(scope))
        self._scope = scope
        self._set_up_for = set_up_for
        self._users_functions = users_functions

    def held_objects(self) -> Iterable[object]:
        return [*self._scope.attributes().generators, *self._scope.generators]

    def run(self, batch: MicroBatch, trace: Trace, plan: Plan | None) -> None:
        with contextlib.ExitStack() as undo:
            undo.callback(Moment(self._scope).restore_values)
            if batch.number is not None:
                self._set_up_for(batch.number)
                # That may have put in containers that the first moment has not seen.
                undo.callback(Moment(self._scope).restore_values)
            undo.callback(bookmark_batch(batch.data))
            undo.callback(_users_state.bookmark(self._users_functions))
            super().run(batch.data, trace, plan)

    def _set_mode(self, model: nn.Module, training: bool, undo: contextlib.ExitStack) -> None:
        """Each module stays in the mode in which the step runs it."""

    def _meet(self, undo: contextlib.ExitStack, other: nn.Module) -> None:
        super()._meet(undo, other)
        self._scope.meet(other)


def _moved(tree: Batch, device: torch.device | str) -> Batch:
    return _batches.map_arrays(lambda x: x.to(device) if isinstance(x, Tensor) else x, tree)


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """A block in which all ranks draw the same numbers."""
    rewind = arrays.bookmark_randomness([device])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    try:
        yield
    finally:
        rewind()
