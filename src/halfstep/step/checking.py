"""Looks now and then for what float16 gets wrong while it stays finite, and repairs that."""

from collections.abc import Callable

from halfstep.diagnosis.comparison import NEAR_LIMIT
from halfstep.diagnosis.plan_result import CLOSE
from halfstep.diagnosis.result import IMPRECISE
from halfstep.step import examination, measuring, messages, repairing
from halfstep.step.examination import Diagnoses
from halfstep.step.measuring import Gap, Measurement
from halfstep.step.messages import Messages
from halfstep.step.repairing import Proposal
from halfstep.step.repeatable import RepeatableCall

INTERVAL = 199
"""The most steps or calls from one check to the next. A prime meets alternating sources too."""

# Rounding keeps its size while the gradients of a run that converges shrink, so their relative
# error grows. A fault makes the absolute error grow too.
_DISTANCE_GROWTH = 4.0
_PEAK_GROWTH = 1.5

_HIGH_SCALE = 2.0**10  # A fall to here is only a rule's search for its level.
_SCALE_FALL = 2.0**10

# On some batches, rounding flips a ReLU that matters. So a routine check believes a moderate error
# only if it stands out from the run's usual ones, and comes back in the next batches.
_MODERATE = 0.25
_ERROR_GROWTH = 10.0
_SECOND_LOOKS = 2

_LEAST_GAIN = 3.0  # Short of coming close, `full_range` has to divide the error by this.

_NO_MEMORY = "there is not enough memory to compare float16 with a reference. Use smaller batches."
_UNCHECKED = "Values that are wrong but finite would go unnoticed. Inf and NaN are still healed."


class Checker:
    """The checks of one run, or of one model's calls. Only an alarming one leads to a diagnosis."""

    def __init__(self, told: Messages) -> None:
        self._told = told
        self._wait = 0  # Steps until the next check.
        self._misses = 0  # Checks in a row that showed nothing.
        self._has_measured = False
        self._has_told_of_repeating = False
        self._pieces = 1  # Of each micro-batch, for the last check to fit in memory.
        self._harmless_distance = 0.0
        self._harmless_peak = 0.0
        self._checked_scale = 0.0
        self._usual_error = 0.0
        self._is_routine = False  # Whether only the passing of time has made the check due.
        self._looks_left = 0  # In which a moderate error that was just found has to come back.

    def is_due(self) -> bool:
        """Count a step or a call, and say whether it is to be checked."""
        self._wait -= 1
        return self._wait <= 0

    def check_next(self) -> None:
        """The model or its data have changed, so check the next step or call."""
        self._wait = 0
        self._is_routine = False

    def note_scale(self, scale: float) -> None:
        """A scale that has collapsed may leave little of the gradients, so check the next step."""
        if scale < self._checked_scale / _SCALE_FALL:
            self._wait = 0

    def measure(
        self, call: RepeatableCall, scale: float = 1.0, pieces: int = 1, number: int = 0
    ) -> Measurement:
        """Make the check, and set the time of the next.

        Args:
            call: The model with its batch.
            scale: The run's loss scale.
            pieces: Into how many to split each micro-batch at first.
            number: Of the steps before this one. A run that resumes is checked on the same steps.
        """
        pieces = max(pieces, self._pieces)
        found = measuring.measure(call, scale, pieces, may_be_rough=self._has_measured)
        self._pieces = found.pieces
        self._checked_scale = min(scale, _HIGH_SCALE)
        self._wait = INTERVAL - number % INTERVAL
        if found.unrepeatable and not self._has_told_of_repeating:
            self._has_told_of_repeating = True
            messages.announce(f"{found.unrepeatable} {_UNCHECKED}")
        if found.gap is not None or not found.is_float16 or found.unrepeatable:
            self._has_measured = True
            self._misses = 0
            return found
        # The batch is bad, or is about to be healed, or is to give lazy layers their weights.
        self._wait = min(self._wait, 4**self._misses)
        self._misses += 1
        if found.lacks_memory and self._misses > 1:
            self._told.tell_once("memory for checks", f"{_NO_MEMORY} {_UNCHECKED}")
        elif found.error and self._misses > 1:
            self._told.tell_of_error("check float16 against float32", found.error, _UNCHECKED)
        return found

    def weigh(self, gap: Gap | None) -> bool:
        """Return whether it calls for a diagnosis. If not, remember it, or look again soon."""
        if gap is None:
            return False
        if gap.error <= CLOSE:
            self._harmless_distance = gap.distance
        may_be_chance = self._is_routine and gap.error < _MODERATE
        looks_left = self._looks_left
        self._is_routine = True
        self._looks_left = 0
        if self._is_near_limit(gap):
            return True
        stands_out = gap.error > min(_ERROR_GROWTH * self._usual_error, IMPRECISE)
        if not self._is_far(gap) or (may_be_chance and not stands_out):
            self._usual_error = max(self._usual_error, gap.error)
            self._look_again(looks_left - 1)
            return False
        if may_be_chance and not looks_left:
            self._look_again(_SECOND_LOOKS)
            return False
        return True

    def _look_again(self, looks: int) -> None:
        if looks > 0:
            self._looks_left = looks
            self._wait = 0

    def _is_far(self, gap: Gap) -> bool:
        return gap.error > CLOSE and gap.distance > _DISTANCE_GROWTH * self._harmless_distance

    def _is_near_limit(self, gap: Gap) -> bool:
        return gap.peak > max(NEAR_LIMIT, _PEAK_GROWTH * self._harmless_peak)

    def find_repair(
        self, call: RepeatableCall, found: Measurement, scale: float = 1.0
    ) -> Proposal | None:
        """Diagnose the batch of an alarming check. The repair that is returned was seen to work."""
        gap = found.gap
        assert gap is not None
        is_far = self._is_far(gap)
        what = f"is {gap.error:.0%} from float32" if is_far else "is near its limit"
        messages.announce(f"float16 {what}. {repairing.MAY_TAKE_MINUTES}")
        diagnoses = examination.diagnose(call, found.pieces)

        def measure_again() -> Gap | None:
            return measuring.measure(call, scale, found.pieces).gap

        proposal = repairing.propose(call.plan(), diagnoses.reports)
        if proposal is None and is_far and diagnoses.is_wrong(gap.error):
            proposal = _full_range_if_better(call, diagnoses, gap, measure_again)
        if proposal is not None:
            self._harmless_distance = 0.0
            self.check_next()
            return proposal
        self._usual_error = max(self._usual_error, gap.error)
        self._harmless_distance = gap.distance
        self._harmless_peak = max(self._harmless_peak, gap.peak)
        self._tell_of_no_repair(diagnoses, gap)
        return None

    def _tell_of_no_repair(self, diagnoses: Diagnoses, gap: Gap) -> None:
        if diagnoses.error:
            consequence = f"float16 is {gap.error:.1%} from float32, and no layer was changed."
            self._told.tell_of_error("diagnose the batch", diagnoses.error, consequence)
        elif not diagnoses.are_comparable:
            messages.announce(
                "The model draws random numbers that cannot be replayed, so float16 cannot be "
                f"compared with float32. {_UNCHECKED}"
            )
        elif gap.error > IMPRECISE and diagnoses.is_wrong(gap.error):
            self._told.tell_once("digits", _about_digits(diagnoses, gap))
        else:
            messages.announce("No layer is at fault, and none was changed.")


def _full_range_if_better(
    call: RepeatableCall, diagnoses: Diagnoses, gap: Gap, measure_again: Callable[[], Gap | None]
) -> Proposal | None:
    proposal = repairing.propose_full_range(call, diagnoses)
    if proposal is None:
        return None
    undo = call.repair(proposal.plan)
    try:
        rescaled = measure_again()
    finally:
        undo()
    is_better = rescaled is not None and rescaled.error <= max(CLOSE, gap.error / _LEAST_GAIN)
    return proposal if is_better else None


def _about_digits(diagnoses: Diagnoses, gap: Gap) -> str:
    found = f" {examination.in_a_line(diagnoses.reports[0])}" if diagnoses.reports else ""
    return (
        f"float16 is {gap.error:.0%} from float32 on this batch, and no repair brings it close."
        f"{found} Range is not the cause: the model needs more digits than float16 products have. "
        "It magnifies any rounding, as BatchNorm does on tiny batches. Compare a short run with "
        "float32, and use float32 if they differ. No layer was changed for it."
    )
