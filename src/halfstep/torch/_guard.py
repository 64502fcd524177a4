"""Guards the updates of a loop that someone else owns, as Transformers and Lightning do theirs."""

import contextlib
import enum
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import _interrupts
from halfstep._arrays import torch as arrays
from halfstep.core import formats, machine, settings
from halfstep.core.alarms import Advice
from halfstep.core.rules import Rule
from halfstep.core.status import StallMonitor, Status
from halfstep.diagnosis.plan import Plan
from halfstep.step import examination
from halfstep.step.engine import Batch, StepResult, scaler_logs
from halfstep.step.healing import HEALED_STEPS
from halfstep.step.supervisor import Supervisor
from halfstep.torch import _optimizers, _own_passes, _precision, _reach, _stock
from halfstep.torch._copies import MutationCache
from halfstep.torch._moments import Scope
from halfstep.torch._others import Models, OtherModels
from halfstep.torch._recorded_step import RecordedStep, in_float32_after, redo_in_float32_if_failed
from halfstep.torch._recording import RecordedPass, Recording
from halfstep.torch._repeatable import Subject
from halfstep.torch._scaler import Scaler
from halfstep.torch._watch import Watch

T = TypeVar("T")


class Phase(enum.Enum):
    """How far the present update has got."""

    BETWEEN_STEPS = "between steps"
    IN_PASS = "inside a pass"
    BETWEEN_PASSES = "between passes"
    DECIDED = "after the step was decided"


class Guard:
    """The scaler and the supervisor of such a loop, with the record of its present update.

    For each update, the loop's integration calls:

    1. `begin_pass` and `end_pass` around each micro-batch, whose loss goes through `scale`.
    2. `decide`, which retries and heals. If it says so, the loop then steps its optimizer.
    3. `end_step`, once the loop has stepped its scheduler and counted the step.

    If a pass raises, it calls `go_on_after`. After an exception it calls `abandon_step`.
    """

    def __init__(self, rule: Rule | None, retries: int, heal: bool, advice: Advice) -> None:
        self.options = settings.StepOptions(retries=retries, heal=heal)
        self.scaler = Scaler(settings.choose_rule(rule), monitor=StallMonitor(advice))
        self.supervisor = Supervisor(self.scaler.monitor)
        self.phase = Phase.BETWEEN_STEPS
        self.recording: Recording | None = None
        self._cache = MutationCache()
        self._checked = weakref.WeakSet[object]()  # The optimizers seen so far.
        self._unpickled_plan = Plan()  # That of a model which this process may not have.
        self._followed: weakref.ref[nn.Module] | None = None
        self._has_scaled = False  # In the present update.
        self._about_no_loss: str | None = None  # If one of its passes had none.
        self._has_told_of_no_loss = False
        self._step: RecordedStep | None = None
        self._signals = contextlib.ExitStack()
        self._own_pass = contextlib.ExitStack()
        self._others = OtherModels() if heal else None
        self.watch = Watch()

    def __reduce__(self) -> tuple[object, ...]:
        """Lightning sends its plugins to the processes that it spawns."""
        options = self.options
        arguments = (self.scaler.rule, options.retries, options.heal, self.scaler.monitor.advice)
        return Guard, arguments, self.state_dict()

    def __setstate__(self, stored: formats.Stored) -> None:
        # A model that was pickled beside it has its repairs already.
        self._load(stored, repair=functools.partial(setattr, self, "_unpickled_plan"))

    # One update

    def begin_pass(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        owners: Sequence[object],
        batch: Batch,
        run: Callable[[], Tensor | None],
        owns_all_gradients: bool,
    ) -> RecordedPass:
        """The loop is about to run a micro-batch.

        Args:
            model: The model that runs, in DDP or not.
            optimizer: Its optimizer.
            owners: Other objects whose methods run in a pass, such as a trainer.
            batch: The micro-batch.
            run: Makes the forward and backward pass again, and returns its share of the loss.
            owns_all_gradients: Whether the loop zeroes and clips those of the whole model, and not
                only the optimizer's.
        """
        self.end_step()  # In case a loop of the user's own left out the hook that calls it.
        self._expect("A micro-batch was begun", Phase.BETWEEN_STEPS, Phase.BETWEEN_PASSES)
        if self.recording is None:
            self._check_once(model, optimizer)
            repeats = self.options.repeats_passes
            generators = _reach.global_generators([model, *owners]) if repeats else []
            trained = _optimizers.parameters(optimizer)
            scope = Scope(
                model, trained, self._cache, owners, generators, owns_all_gradients, self._others
            )
            self.recording = Recording(scope, repeats)
        recorded = self.recording.begin_pass(batch, run)
        self.phase = Phase.IN_PASS
        self._own_pass.enter_context(_own_passes.of_step(model, self.options.heal))
        return recorded

    def _check_once(self, model: nn.Module, optimizer: Optimizer) -> None:
        if optimizer not in self._checked:
            weights = dict(model.named_parameters())
            _optimizers.refuse_float16(weights)
            self._checked.add(optimizer)
            self.scaler.joins.follow_models_in(model)
            _optimizers.warn_of_bfloat16(weights)

    def follow(self, model: nn.Module) -> None:
        """The loop is about to run this model. A search or a second fold brings a new one."""
        if self._followed is not None:
            if self._followed() is model:
                return
            self.supervisor.healer.start_on_another_model()
        _precision.apply_carried(model)
        self._followed = weakref.ref(model)
        self._unpickled_plan = Plan()

    def watch_calls_of(self, model: nn.Module, owners: Sequence[object]) -> None:
        """With `heal`, heal the calls of these models that are outside the training passes."""
        if self._others is not None:
            self.watch.over(model, [*owners, *self._others.seen()])

    def end_evaluation(
        self, model: nn.Module, owners: Sequence[object], device: torch.device
    ) -> None:
        """All ranks have come to the end of a loop, and a checkpoint may follow."""
        if self._others is not None:
            Models(model, [*owners, *self._others.seen()]).share_plans(self.scaler.group, device)

    def plan(self) -> Plan:
        """That of the latest model."""
        model = None if self._followed is None else self._followed()
        return self._unpickled_plan if model is None else _precision.current_plan(model)

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply a micro-batch's loss by the scale."""
        self._has_scaled = True
        return self.scaler.scale_loss(loss)

    def go_on_after(self, error: Exception, run: Callable[[], T]) -> T:
        """The pass has raised. With `heal`, give the loop what `run` returns in float32 instead.

        Raises:
            Exception: That error, unless float16 may be its cause.
        """
        recording = self.recording
        if not self.options.heal or recording is None or recording.has_open_gap:
            raise error
        if not examination.could_be_healed(error, arrays.world_size(self.scaler.group) == 1):
            raise error
        return in_float32_after(error, recording, run)

    def replay_latest(self) -> Tensor:
        """For `go_on_after`: the whole of a pass that has a loss, forward and backward."""
        assert self.recording is not None
        loss = self.recording.replay_latest()
        assert loss is not None
        return loss

    def end_pass(self, loss: Tensor | None, is_last: bool) -> None:
        """The loop has run the micro-batch. `loss` is its share of the loss, if it had one."""
        self._expect("A micro-batch was ended", Phase.IN_PASS)
        assert self.recording is not None
        self.recording.passes[-1].loss = None if loss is None else loss.detach()
        if not is_last:
            if self.options.heal:
                redo_in_float32_if_failed(self.recording, self.scaler.ranks)
            self.recording.open_gap()
        self._own_pass.close()
        self.phase = Phase.BETWEEN_PASSES

    def decide(self, subject: Subject, optimizer: Optimizer) -> StepResult | None:
        """Judge the passes, and run them again if need be. `.grad` then holds the true gradients.

        Signals are held back from here to `end_step`.

        Returns:
            The result, or `None` if no pass had a loss.
        """
        self._expect("The optimizer was stepped", Phase.BETWEEN_PASSES)
        assert self.recording is not None
        self._signals.enter_context(_interrupts.deferred())
        step = RecordedStep(subject, self.recording, optimizer, self.scaler, self.options)
        losses = [each.loss for each in self.recording.passes if each.loss is not None]
        if losses and not self._has_scaled:
            raise ValueError(
                "The training step did not go through its framework's own backward call, so its "
                "loss was not scaled. Call `self.accelerator.backward(loss)` in it."
            )
        has_lost_loss = self.options.heal and step.find_lost_losses()
        if losses or has_lost_loss:
            self.scaler.store.scale_on(self.recording.scope.main_device)
            with _own_passes.of_step(self.recording.scope.model, self.options.heal):
                result = self.supervisor.run(step)
            self._step = step
        else:
            result = None
            self.recording.carried.keep_finite_if(True)
            self.scaler.store.write(machine.after_missing_loss(self.scaler.store.read()))
        if len(losses) < len(self.recording.passes) and not has_lost_loss:
            self._about_no_loss = self._advice_for_no_loss(step)
        self.phase = Phase.DECIDED
        return result

    def end_step(self) -> None:
        """Deliver the signals, warnings and errors that were held back while the step was made."""
        if self.phase is not Phase.DECIDED:
            return
        step = self._step
        about_no_loss = self._about_no_loss
        self.abandon_step()
        if about_no_loss:
            self._tell_of_no_loss(about_no_loss)
        if step is not None:
            self.watch.count_step(self.supervisor.healer.seems_to_diverge)
            self.supervisor.report(step)

    def abandon_step(self) -> None:
        """Forget the present update, as for a loop that starts anew after an exception."""
        if self.recording is not None and self.phase is not Phase.DECIDED:
            self.recording.carried.keep_finite_if(True)
        self.phase = Phase.BETWEEN_STEPS
        self.recording = None
        self._step = None
        self._has_scaled = False
        self._about_no_loss = None
        self._own_pass.close()
        self._signals.close()

    def _expect(self, event: str, *phases: Phase) -> None:
        if self.phase not in phases:
            raise RuntimeError(
                f"{event} {self.phase.value}. halfstep needs each update to be one or more calls "
                "of `training_step`, followed by one step of the optimizer."
            )

    def _advice_for_no_loss(self, step: RecordedStep) -> str:
        if step.has_unchecked_pass:
            return "float16 may be the cause, but float32 runs out of memory on that batch."
        if self.options.heal:
            return "It does so in float32 too, so float16 is not the cause."
        healing = self.scaler.monitor.advice.whole_step.format("heal=True")
        return (
            "If it does so when its loss is not finite, float16 may be the cause: with "
            f"{healing}, such a batch is trained on whenever float32 can."
        )

    def _tell_of_no_loss(self, advice: str) -> None:
        if self._has_told_of_no_loss:
            return
        self._has_told_of_no_loss = True
        warnings.warn(
            "`training_step` returned None, so the model learns nothing from that batch. An update "
            f"with no loss at all counts in `skipped_steps`. {advice} This is said once.",
            RuntimeWarning,
            stacklevel=3,
        )

    # The state

    @property
    def was_applied(self) -> bool:
        """Whether the latest update is to reach the optimizer."""
        return machine.was_applied(self.scaler.store.read())

    def status(self) -> Status:
        """The scaler's state."""
        return self.supervisor.status(self.scaler.store.read())

    def logs(self) -> dict[str, float]:
        """What the loop's logs gain."""
        logs = scaler_logs(self.scaler.store.read())
        if self.options.heal:
            logs[HEALED_STEPS] = self.supervisor.healer.healed_steps
        return logs

    def state_dict(self) -> dict[str, Any]:
        """The state and the repairs, in a form that the stock scaler loads too."""
        return _stock.state_dict(self.scaler, self.supervisor.healer.record(self.plan()))

    def load_state_dict(self, stored: formats.Stored, model: nn.Module | None) -> None:
        """Load this class's state, with its repairs, or the stock scaler's."""

        def repair(plan: Plan) -> None:
            if model is None:
                raise ValueError("This state holds repairs. Resume from it with `ckpt_path`.")
            _precision.apply(model, plan)

        if model is not None:
            self.follow(model)
        self._load(stored, repair)

    def _load(self, stored: formats.Stored, repair: Callable[[Plan], None]) -> None:
        record = stored.get("halfstep", {}).get("healing")
        self.supervisor.healer.load_state_dict(record, self.plan(), repair)
        _stock.load_state_dict(self.scaler, stored, keep_rule=True)

    def take_over_from(self, other: "Guard") -> None:
        """Go on from another guard of the same model, under this one's rule and options."""
        self.scaler.replace(other.scaler.store.read())
        self.supervisor.healer = other.supervisor.healer
        self._followed = other._followed
        other.watch.end()
