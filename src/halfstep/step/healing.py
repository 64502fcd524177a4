"""`heal=True`: what the host does with a batch on which float16 fails, loudly or in silence."""

import contextlib
from collections.abc import Callable
from typing import Any

from halfstep._errors import is_out_of_memory
from halfstep.core import formats, machine
from halfstep.core.alarms import Advice
from halfstep.core.state import HOST, State
from halfstep.diagnosis.plan import Plan
from halfstep.step import examination, messages, repairing
from halfstep.step.checking import Checker
from halfstep.step.divergence import Divergence
from halfstep.step.engine import StepResult, scaler_logs
from halfstep.step.messages import Messages
from halfstep.step.repairing import Proposal
from halfstep.step.repeatable import MOST_PIECES, RepeatableStep, in_pieces

HEALED_STEPS = "healed_steps"

_FLOAT32_STEPS_BEFORE_WARNING = 5
_LOWER_SCALE_BY = 16.0

_FAILS_IN_FLOAT32 = "the batch was skipped, because it fails in float32 too."
_NO_MEMORY = "the batch was skipped, because float32 runs out of memory on it."
_APPLIED_TOO_LOW = (
    "the batch had been applied before that repair, at a loss scale so low that it may have kept "
    "little of its gradient. Later batches get the repair."
)


class Healer:
    """One run's healing, and its counts. The repairs belong to the model.

    A heal is whole or undone. Unless the batch is applied, the model, the scaler and the random
    state end as the skip of the first attempt left them. After an exception, the step does not
    count at all.
    """

    def __init__(self) -> None:
        self.healed_steps = 0
        self.told = Messages()
        self.start_on_another_model()

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """Read a pickle. The second release kept a copy of the plan, and the count elsewhere."""
        Healer.__init__(self)
        if "plan" in stored:
            stored["healed_steps"] = getattr(stored["_watch"], "healed_steps", 0)
        vars(self).update({name: stored[name] for name in vars(self) if name in stored})

    def start_on_another_model(self) -> None:
        """Forget what was learnt of an earlier model."""
        self._unplanned = 0  # Steps that were applied in float32 since the last repair.
        self._pieces = 1  # Of each micro-batch, for the repaired model to fit in memory.
        self._checker = Checker(self.told)
        self._divergence = Divergence()

    def check_next(self) -> None:
        """The weights may have been replaced, so compare the next step with float32."""
        self._checker.check_next()
        self._divergence = Divergence()

    def check_other_data(self) -> None:
        """The same run goes on with other data, so compare the next step with float32."""
        self._checker.check_next()

    @property
    def seems_to_diverge(self) -> bool:
        """Going by the latest step. Then an evaluation that fails is no reason to repair."""
        return self._divergence.is_suspected

    def step(self, step: RepeatableStep, advice: Advice) -> StepResult:
        """Train on the step's batch, unless float32 cannot either."""
        healed_before = self.healed_steps
        is_checked = self._checker.is_due()
        if is_checked:
            self._check(step)
        try:
            result = self._first_attempt(step)
        except Exception as error:  # The user's code may raise anything.
            healed = self._recover_from(error, step, advice)
            if healed is None:
                raise
            result = _with_scaler_logs(healed, step)
        else:
            if not result.applied:
                result = _with_scaler_logs(self._recover_or_undo(step, advice) or result, step)
            elif step.was_retried_deeply and not is_checked:
                self._check_afterwards(step)
        self.healed_steps = min(self.healed_steps, healed_before + 1)
        self._checker.note_scale(float(result.logs["loss_scale"]))
        if step.is_alone:
            self._divergence.note_loss(step, abs(float(result.logs.get("loss", 0.0))))
        return result._replace(logs=result.logs | {HEALED_STEPS: self.healed_steps})

    def _check_afterwards(self, step: RepeatableStep) -> None:
        """The next batch gets the old scale back, so only this one can show what was lost."""
        healed_before = self.healed_steps
        self._checker.check_next()
        step.restore_batch()
        self._check(step, is_applied=True)
        if self.healed_steps > healed_before:
            self.told.tell_once("applied too low", _APPLIED_TOO_LOW)

    def _check(self, step: RepeatableStep, is_applied: bool = False) -> None:
        """Before the step is applied, repair what is wrong but finite, or is about to overflow."""
        state = step.read_state()
        with step.at_start():
            number = state.applied + state.skipped
            if is_applied:
                number -= 1
            found = self._checker.measure(step, state.scale, self._pieces, number)
            self._divergence.note_start(step, found.loss)
            if not self._checker.weigh(found.gap) or self._is_diverging(step, found.loss):
                return
            proposal = self._checker.find_repair(step, found, state.scale)
        if proposal is not None:
            if not is_applied:
                step.start_over()
            step.repair(proposal.plan)
            self.healed_steps += 1
            self._tell_of_repair(step, proposal)

    def _first_attempt(self, step: RepeatableStep) -> StepResult:
        """Repairs take memory, which smaller pieces make up for."""
        # Other ranks would wait for ever on one that ran out of memory and began again.
        if not (self.healed_steps and step.can_split and step.is_alone):
            return step.attempt(pieces=self._pieces)
        result, self._pieces = in_pieces(lambda pieces: step.attempt(pieces=pieces), self._pieces)
        return result

    def _recover_or_undo(self, step: RepeatableStep, advice: Advice) -> StepResult | None:
        """The result of the attempt that was applied, if any was."""
        skipped = step.read_state()
        before = machine.without_last_skip(HOST, skipped)
        return_to_skip = step.bookmark()
        step.rewind()
        try:
            result = self._recover(step, before, advice)
        except BaseException:  # The pass that raised has put the model back.
            step.write_state(before)
            raise
        if result is None:
            return_to_skip()
            step.write_state(skipped)
        else:
            self.healed_steps += 1
        return result

    def _recover_from(
        self, error: Exception, step: RepeatableStep, advice: Advice
    ) -> StepResult | None:
        """The result of a step that has raised this, if float16 was the cause."""
        if not (step.can_go_on_after(error) and examination.could_be_healed(error, step.is_alone)):
            return None
        before = step.read_state()
        step.rewind()
        cause = examination.cause_of_error(step, before.scale)
        step.rewind()
        if cause is None:
            return None
        result = None
        try:
            if cause.is_of_the_scale:
                result = self._attempt_at_lower_scales(step, before)
                if result is not None:
                    return result
            result = self._mend(step, before, cause.pieces, advice)
        finally:
            if result is None:
                step.rewind()
                step.write_state(before)
        if result is not None:
            self.healed_steps += 1
        return result

    def _recover(self, step: RepeatableStep, before: State, advice: Advice) -> StepResult | None:
        """Ask float32 first. `before` is the scaler's state without the skip."""
        check = examination.check_in_float32(step, self._pieces)
        step.rewind()
        if check.failure:
            self._tell_of_skip("the batch was skipped.", check.failure)
            return None
        if check.error:
            self._tell_of_error("check the batch in float32", check.error, advice)
        if self._is_diverging(step, check.loss):
            return self._attempt_in_float32(step, before, check.pieces)
        return self._mend(step, before, check.pieces, advice)

    def _is_diverging(self, step: RepeatableStep, loss: float | None) -> bool:
        evidence = self._divergence.evidence(step, loss)
        if evidence:
            self.told.tell_once(
                "divergence",
                f"the run is diverging. {evidence} Lower the learning rate, or clip the gradients. "
                "No layer is changed for it, and a batch on which float16 fails is run in float32.",
            )
        return evidence is not None

    def _mend(
        self, step: RepeatableStep, before: State, pieces: int, advice: Advice
    ) -> StepResult | None:
        """Try ever costlier remedies: a plan, `full_range`, and a step in float32."""
        if step.share_repairs():
            result = self._attempt_at(step, before, before.scale)
            if result is not None:
                return result
        if self._unplanned in repairing.SEARCH_AFTER:
            number = before.applied + before.skipped + 1
            messages.announce(f"Step {number:,} has failed. {repairing.MAY_TAKE_MINUTES}")
            diagnoses = examination.diagnose(step, pieces)
            step.rewind()
            for proposal in repairing.proposals(step, diagnoses):
                result = self._attempt_repaired(step, before, proposal)
                if result is not None:
                    return result
            if diagnoses.error:
                self._tell_of_error("diagnose the batch", diagnoses.error, advice)
        result = self._attempt_in_float32(step, before, pieces)
        if result is not None:
            self._count_unplanned(advice)
        return result

    def _attempt_repaired(
        self, step: RepeatableStep, before: State, proposal: Proposal
    ) -> StepResult | None:
        """Keep the repair only if the batch is then applied."""
        scale = before.scale
        if proposal.highest_scale is not None:
            scale = min(scale, proposal.highest_scale / 2)
        with contextlib.ExitStack() as undo:
            undo.callback(step.repair(proposal.plan))
            result = self._attempt_at(step, before, scale)
            if result is None:
                return None
            undo.pop_all()
        self._checker.check_next()
        self._tell_of_repair(step, proposal)
        return result

    def _attempt_at_lower_scales(self, step: RepeatableStep, before: State) -> StepResult | None:
        """For a step that raises when its gradients overflow, and so cannot retry by itself."""
        scale = before.scale
        while True:
            lower = machine.adopt(step.rule, before._replace(scale=scale / _LOWER_SCALE_BY)).scale
            if lower >= scale or scale <= 1:
                return None
            scale = lower
            result = self._attempt_at(step, before, scale)
            if result is not None:
                return result

    def _attempt_at(self, step: RepeatableStep, before: State, scale: float) -> StepResult | None:
        """An attempt at the nearest scale that the rule allows. Unless applied, it is rewound."""
        start = machine.adopt(step.rule, before._replace(scale=scale))
        try:
            result, pieces = _attempt_within_memory(step, start, self._pieces, float32=False)
        except Exception as error:  # It is not cured. If float32 does not cure it, that raises.
            if not step.can_go_on_after(error):
                raise
            result = None
        if result is None or not result.applied:
            step.rewind()
            return None
        last = step.read_state()
        step.write_state(machine.after_retries(HOST, step.rule, before, last, start.scale))
        self._pieces = pieces
        return result

    def _attempt_in_float32(
        self, step: RepeatableStep, before: State, pieces: int
    ) -> StepResult | None:
        """The last resort. It needs no loss scale, and teaches the rule nothing."""
        result, _ = _attempt_within_memory(step, before._replace(scale=1.0), pieces, float32=True)
        if result is None:
            self._tell_of_skip(_NO_MEMORY)
            return None
        if not result.applied:
            self._tell_of_skip(_FAILS_IN_FLOAT32)
            return None
        step.write_state(machine.after_float32_step(HOST, before))
        return result

    def _count_unplanned(self, advice: Advice) -> None:
        self._unplanned += 1
        if self._unplanned == _FLOAT32_STEPS_BEFORE_WARNING:
            self.told.tell(
                f"float16 has failed on {self._unplanned} batches for which no plan worked, and "
                "halfstep.full_range did not either. They were applied in float32, so none is "
                f"lost, but each takes several steps' time. Run {advice.diagnose} on one to see "
                "why."
            )

    def _tell_of_repair(self, step: RepeatableStep, proposal: Proposal) -> None:
        self._unplanned = 0
        self.told.tell(f"{proposal.description} {step.advice_on_repair()}".rstrip())

    def _tell_of_skip(self, message: str, detail: str | None = None) -> None:
        sentences = [message, detail, "No layer was changed for it."]
        self.told.tell_once(message, " ".join(sentence for sentence in sentences if sentence))

    def _tell_of_error(self, task: str, error: str, advice: Advice) -> None:
        consequence = (
            "Where no repair works, the step is tried in float32, which takes several steps' time. "
            f"Run {advice.diagnose} to see the traceback."
        )
        self.told.tell_of_error(task, error, consequence)

    def record(self, plan: Plan) -> dict[str, Any] | None:
        """`state_dict`, or `None` if there is nothing for a checkpoint to keep."""
        return self.state_dict(plan) if self.healed_steps or plan.layers else None

    def state_dict(self, plan: Plan) -> dict[str, Any]:
        """The record of repairs, for a model that has this plan."""
        return formats.HEALING.write(
            {
                "plan": plan.to_dict(),
                "pieces": self._pieces,
                HEALED_STEPS: self.healed_steps,
                "unplanned": self._unplanned,
            }
        )

    def load_state_dict(
        self, stored: formats.Stored | None, current: Plan, repair: Callable[[Plan], object]
    ) -> None:
        """Resume from a record. With none, the counts start over.

        Args:
            stored: The record.
            current: The model's plan. Repairs that were made after the checkpoint stay.
            repair: Applies a plan to the model. It is called only if the record's adds anything.
        """
        content = formats.HEALING.read(stored or Healer().state_dict(Plan()))
        counts = [content.get(name) for name in ("pieces", HEALED_STEPS, "unplanned")]
        if "plan" not in content or not all(type(count) is int for count in counts):
            raise ValueError("The checkpoint's record of repairs is damaged.")
        plan = current | Plan.from_dict(content["plan"])
        if plan.treatments != current.treatments:
            repair(plan)
        self.healed_steps = content[HEALED_STEPS]
        self._unplanned = content["unplanned"]
        self._pieces = max(self._pieces, content["pieces"])
        self.check_next()


def _with_scaler_logs(result: StepResult, step: RepeatableStep) -> StepResult:
    """Healing has moved the scaler since the attempt logged it."""
    return result._replace(logs=result.logs | scaler_logs(step.read_state()))


def _attempt_within_memory(
    step: RepeatableStep, state: State, pieces: int, float32: bool
) -> tuple[StepResult | None, int]:
    """An attempt from that state, and how many pieces it took. `None` if none were enough."""

    def attempt(pieces: int) -> StepResult:
        step.write_state(state)
        return step.together(lambda: step.attempt(float32, pieces))

    try:
        return in_pieces(attempt, pieces, MOST_PIECES if step.can_split else 1)
    except Exception as error:  # Frameworks share no class for running out of memory.
        if not is_out_of_memory(error):
            raise
    return None, pieces
