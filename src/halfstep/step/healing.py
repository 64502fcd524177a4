"""`heal=True`: what the host does with a batch that no lower loss scale could save."""

import contextlib
from collections.abc import Callable
from typing import Any

from halfstep._errors import is_out_of_memory
from halfstep.core import formats, machine
from halfstep.core.alarms import Advice
from halfstep.core.state import HOST, State
from halfstep.diagnosis.plan import Plan
from halfstep.step import examination, repairing
from halfstep.step.engine import StepResult, scaler_logs
from halfstep.step.repairing import Proposal
from halfstep.step.repeatable import MOST_PIECES, RepeatableStep, in_pieces

HEALED_STEPS = "healed_steps"

_FLOAT32_STEPS_BEFORE_WARNING = 5

# After a search that found no plan, the next ones are made after 1, 4, 16, ... float32 steps.
_SEARCH_AFTER = frozenset({0, *(4**power for power in range(16))})

_FAILS_IN_FLOAT32 = "the batch was skipped, because it fails in float32 too."
_NO_MEMORY = "the batch was skipped, because float32 runs out of memory on it."


class Healer:
    """One run's healing, and its counts. The repairs belong to the model.

    A heal is whole or undone. Unless the batch is applied, the model, the scaler and the random
    state end as the skip of the first attempt left them. After an exception, the step does not
    count at all.
    """

    def __init__(self) -> None:
        self.healed_steps = 0
        self._unplanned = 0  # Steps that were applied in float32 since the last repair.
        self._pieces = 1  # Of each micro-batch, for the repaired model to fit in memory.
        self._told: set[str] = set()
        self._messages: list[str] = []

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """Read a pickle. The second release kept a copy of the plan, and the count elsewhere."""
        if "plan" in stored:
            del stored["plan"]
            stored["healed_steps"] = getattr(stored.pop("_watch"), "healed_steps", 0)
            stored["_messages"] = []
        vars(self).update(stored)

    def start_on_another_model(self) -> None:
        """Forget what was learnt of an earlier model."""
        self._unplanned = 0
        self._pieces = 1

    def take_messages(self) -> list[str]:
        """What the user has yet to be told."""
        messages = self._messages
        self._messages = []
        return messages

    def step(self, step: RepeatableStep, advice: Advice) -> StepResult:
        """Train on the step's batch, unless float32 cannot either."""
        result = self._first_attempt(step)
        if not result.applied:
            result = self._recover_or_undo(step, advice) or result
            logs = result.logs | scaler_logs(step.read_state())
            result = result._replace(logs=logs)
        return result._replace(logs=result.logs | {HEALED_STEPS: self.healed_steps})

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

    def _recover(self, step: RepeatableStep, before: State, advice: Advice) -> StepResult | None:
        """Try ever costlier remedies. `before` is the scaler's state without the skip."""
        check = examination.check_in_float32(step, self._pieces)
        step.rewind()
        if check.failure:
            self._tell_of_skip("the batch was skipped.", check.failure)
            return None
        if check.error:
            self._tell_of_error("check the batch in float32", check.error, advice)
        proposal = self._search(step, check.pieces, advice)
        if proposal is not None:
            result = self._attempt_repaired(step, before, proposal)
            if result is not None:
                return result
        return self._attempt_in_float32(step, before, check.pieces, advice)

    def _search(self, step: RepeatableStep, pieces: int, advice: Advice) -> Proposal | None:
        if self._unplanned not in _SEARCH_AFTER:
            return None
        diagnoses = examination.diagnose(step, pieces)
        step.rewind()
        if diagnoses.error:
            self._tell_of_error("diagnose the batch", diagnoses.error, advice)
        return repairing.propose(step.plan(), diagnoses.reports)

    def _attempt_repaired(
        self, step: RepeatableStep, before: State, proposal: Proposal
    ) -> StepResult | None:
        """Keep the repair only if the batch is then applied."""
        scale = before.scale
        if proposal.highest_scale is not None:
            scale = min(scale, proposal.highest_scale / 2)
        start = machine.adopt(step.rule, before._replace(scale=scale))
        with contextlib.ExitStack() as undo:
            undo.callback(step.repair(proposal.plan))
            result, pieces = _attempt_within_memory(step, start, self._pieces, float32=False)
            if result is None or not result.applied:
                step.rewind()
                return None
            undo.pop_all()
        last = step.read_state()
        step.write_state(machine.after_retries(HOST, step.rule, before, last, start.scale))
        self._pieces = pieces
        self._unplanned = 0
        self._messages.append(f"{proposal.describe()} {step.advice_on_repair()}".rstrip())
        return result

    def _attempt_in_float32(
        self, step: RepeatableStep, before: State, pieces: int, advice: Advice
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
        self._unplanned += 1
        if self._unplanned == _FLOAT32_STEPS_BEFORE_WARNING:
            self._messages.append(
                f"float16 has failed on {self._unplanned} batches for which no plan of float32 "
                "layers was found. They were applied in float32, so none is lost, but each takes "
                f"several steps' time, and evaluation in float16 may give NaN. Run "
                f"{advice.diagnose} on one to see why."
            )
        return result

    def _tell_of_skip(self, message: str, detail: str | None = None) -> None:
        sentences = [message, detail, "No layer was changed for it."]
        self._tell_once(message, " ".join(sentence for sentence in sentences if sentence))

    def _tell_of_error(self, task: str, error: str, advice: Advice) -> None:
        self._tell_once(
            error.partition(":")[0],  # Its type. The rest may differ from batch to batch.
            f"float16 failed, and halfstep could not {task}, because of this error:\n{error}\n"
            "Where no repair is found, the step is tried in float32, which takes several "
            f"steps' time. Run {advice.diagnose} to see the traceback.",
        )

    def _tell_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._messages.append(f"{message} This is said once.")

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
