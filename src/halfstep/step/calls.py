"""`heal=True` for a call that updates nothing: an evaluation, a prediction, or a token."""

import abc
import contextlib
import warnings
from typing import NamedTuple

from halfstep._errors import is_out_of_memory
from halfstep.step import examination, messages, repairing
from halfstep.step.checking import Checker
from halfstep.step.messages import Messages
from halfstep.step.repairing import Proposal
from halfstep.step.repeatable import RepeatableCall

_FLOAT32_FROM_NOW = (
    "float16 fails on a batch for which no repair works, not even halfstep.full_range. Such "
    "batches are run in float32, so their results are right, but each takes several times as long."
)
_DIVERGING = (
    "float16 fails, and the training run seems to be diverging: its loss and its weights have "
    "grown manyfold. No layer is changed for it, and such batches are run in float32."
)
_NO_MEMORY = "float16 fails, no repair works, and float32 runs out of memory. Use smaller batches."


class Answer(NamedTuple):
    """What a call returned."""

    value: object
    is_finite: bool  # On every rank. A mask's -inf counts as finite.


class AnsweringCall(RepeatableCall):
    """A call that gives the same answer however often it is attempted."""

    @abc.abstractmethod
    def attempt(self, float32: bool = False) -> Answer:
        """Make the call."""

    @abc.abstractmethod
    def rewind(self) -> None:
        """Take back all that attempts have changed, such as metrics, caches and random state."""


class CallHealer:
    """Heals the calls of one model or function. The repairs belong to the model.

    Args:
        title: What its warnings begin with, such as "Evaluation".
        told: Where its messages wait, if it shares that with other healers.
    """

    def __init__(self, title: str, told: Messages | None = None) -> None:
        self._title = title
        self._told = told or Messages()
        self._checker = Checker(self._told)
        self._unplanned = 0  # Calls that were made in float32 since the last repair.
        self.is_run_diverging = False  # Its owner says so. Then no layer is changed.

    def check_next(self) -> None:
        """A loop over other data begins, so compare its first call with float32."""
        self._checker.check_next()

    def run(self, call: AnsweringCall) -> object:
        """Make the call, and return float32's result or warn why not."""
        if self._checker.is_due() and not self.is_run_diverging:
            self._check(call)
        try:
            answer = call.attempt()
        except Exception as error:  # The user's code may raise anything.
            healed = self.recover_from(error, call)
            if healed is None:
                raise
            answer = healed
        else:
            if not answer.is_finite:
                answer = self._recover(call) or self._as_it_is(call)
        for message in self._told.take():
            warnings.warn(f"{self._title}: {message}", RuntimeWarning, stacklevel=2)
        return answer.value

    def _check(self, call: AnsweringCall) -> None:
        found = self._checker.measure(call)
        if not self._checker.weigh(found.gap):
            return
        proposal = self._checker.find_repair(call, found)
        if proposal is not None:
            call.repair(proposal.plan)
            self._tell_of(proposal, call)

    def recover_from(self, error: Exception, call: AnsweringCall) -> Answer | None:
        """The answer of a call that has raised this, if float16 was the cause and can be cured."""
        if not examination.could_be_healed(error, call.is_alone):
            return None
        call.rewind()
        cause = examination.cause_of_error(call)
        return None if cause is None else self._mend(call, cause.pieces)

    def _recover(self, call: AnsweringCall) -> Answer | None:
        call.rewind()
        check = examination.check_in_float32(call, pieces=1)
        if check.failure:
            message = f"the result holds NaN or inf. {check.failure} No layer was changed for it."
            self._told.tell_once("bad batch", message)
        if check.failure or not check.is_float16:
            return None
        return self._mend(call, check.pieces)

    def _as_it_is(self, call: AnsweringCall) -> Answer:
        call.rewind()
        return call.attempt()

    def _mend(self, call: AnsweringCall, pieces: int) -> Answer | None:
        """Try a plan, `full_range` and float32, for a batch that float32 was not seen to fail."""
        if self.is_run_diverging:
            self._told.tell_once("diverging", _DIVERGING)
            return self._attempt_in_float32(call)
        if self._unplanned in repairing.SEARCH_AFTER:
            messages.announce(f"float16 has failed. {repairing.MAY_TAKE_MINUTES}")
            diagnoses = examination.diagnose(call, pieces)
            for proposal in repairing.proposals(call, diagnoses):
                answer = self._attempt_repaired(call, proposal)
                if answer is not None:
                    return answer
            if diagnoses.error:
                consequence = "The batch is tried in float32."
                self._told.tell_of_error("diagnose the batch", diagnoses.error, consequence)
        return self._attempt_in_float32(call)

    def _attempt_repaired(self, call: AnsweringCall, proposal: Proposal) -> Answer | None:
        """Keep the repair only if the answer is then finite."""
        with contextlib.ExitStack() as undo:
            undo.callback(call.repair(proposal.plan))
            undo.callback(call.rewind)
            try:
                answer = call.together(call.attempt)
            except Exception:  # The repair has not cured it. If float32 does not, that raises.
                return None
            if not answer.is_finite:
                return None
            undo.pop_all()
        self._unplanned = 0
        self._tell_of(proposal, call)
        return answer

    def _attempt_in_float32(self, call: AnsweringCall) -> Answer | None:
        try:
            answer = call.together(lambda: call.attempt(float32=True))
        except Exception as error:  # Frameworks share no class for running out of memory.
            if not is_out_of_memory(error):
                raise
            self._told.tell_once("memory", _NO_MEMORY)
            return None
        if self.is_run_diverging:
            return answer
        self._unplanned += 1
        if answer.is_finite:
            self._told.tell_once("float32", _FLOAT32_FROM_NOW)
        else:
            self._told.tell_once("bad batch", "the result holds NaN or inf in float32 too.")
        return answer

    def _tell_of(self, proposal: Proposal, call: AnsweringCall) -> None:
        self._told.tell(f"{proposal.description} {call.advice_on_repair()}".rstrip())
