"""The scaler's state as the user sees it, and the polling that turns trouble into a message."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from halfstep.core import alarms, machine
from halfstep.core.alarms import Advice
from halfstep.core.rules import Rule
from halfstep.core.state import Outcome, State

_LONGEST_POLL_INTERVAL = 100

_CAUSES = {
    Outcome.APPLIED: None,
    Outcome.OVERFLOW: "gradient overflow",
    Outcome.NON_FINITE_LOSS: "non-finite loss",
    Outcome.OVERFLOW_AT_MIN_SCALE: "gradient overflow at min_scale",
}


class StallError(RuntimeError):
    """Training has stopped making progress, and no loss scale can cure it.

    Attributes:
        batch: A failing batch, where halfstep holds it; else `None`.
        report: Its diagnosis, or `None`.
    """

    batch: Any = None
    report: Any = None


class _Evidence(NamedTuple):
    """What `Status.check` needs beyond the public numbers."""

    monitor: "StallMonitor"  # It remembers which warnings were given already.
    overflows: int  # Among the last 1,000 or so steps.
    bad_losses: int


@dataclasses.dataclass(frozen=True)
class Status:
    """A scaler's state, as Python values.

    Attributes:
        scale: The loss scale of the next step.
        applied_steps: Steps that reached the optimizer.
        skipped_steps: Steps that were dropped. A batch that was retried and applied is not one.
        retried_steps: How many times a batch was run again at a lower scale.
        last_step_skipped: Whether the latest step was dropped.
        stalled: Whether the latest `stall_after` steps were all hopeless skips.
        cause: Why the latest step was skipped, or `None`.
        zero_steps: Applied steps in a row whose gradients were all zero.
        healed_steps: Batches that float16 failed on, and that `heal=True` applied all the same.
    """

    scale: float
    applied_steps: int
    skipped_steps: int
    retried_steps: int
    last_step_skipped: bool
    stalled: bool
    cause: str | None
    zero_steps: int = 0
    healed_steps: int = 0

    _evidence: dataclasses.InitVar[_Evidence | None] = None
    """From the monitor that read this status. It is no field, so `asdict` stays plain data."""

    def __post_init__(self, evidence: _Evidence | None) -> None:
        object.__setattr__(self, "_evidence", evidence)

    def check(self) -> None:
        """Raise `StallError` if the run is stalled. Warn if it drops batches, or learns nothing."""
        evidence = vars(self).get("_evidence")
        evidence = evidence or _Evidence(StallMonitor(), overflows=0, bad_losses=0)
        evidence.monitor.warn_or_raise(self, evidence.overflows, evidence.bad_losses)

    def __getstate__(self) -> dict[str, object]:
        return dataclasses.asdict(self)


Explain: TypeAlias = Callable[[Status], str]
"""Says what a front end knows about a stall. It is called on every rank, on the same step."""


class StallMonitor:
    """Warns of one scaler's troubles, each once, and raises `StallError` when it is stalled.

    It reads the state only on the steps at which a stall could first have come about. That
    schedule depends on the state alone, so all ranks raise on the same step.
    """

    # Pickles from the first release lack these.
    advice = alarms.TORCH
    _told_at = 0

    def __init__(self, advice: Advice = alarms.TORCH) -> None:
        self.advice = advice
        self._due = 0  # Steps until the next look at the state.
        self._warned = False  # Of gradients that are all zero.
        self._told_at = 0  # The power of ten of the skips at the last warning of them.

    def reset(self) -> None:
        """Look again after the next step, because the state was replaced."""
        self._due = 0

    def status(self, state: State, healed_steps: int = 0) -> Status:
        """Read a state whose values are on the host."""
        outcome = Outcome(int(machine.outcome_of(state)))
        evidence = _Evidence(
            self, machine.recent_overflows(state), machine.recent_bad_losses(state)
        )
        return Status(
            scale=float(state.scale),
            applied_steps=int(state.applied),
            skipped_steps=int(state.skipped),
            retried_steps=int(state.retried),
            last_step_skipped=outcome is not Outcome.APPLIED,
            stalled=bool(machine.is_stalled(state)),
            cause=_CAUSES[outcome],
            zero_steps=int(state.zeros),
            healed_steps=healed_steps,
            _evidence=evidence,
        )

    def after(
        self, steps: int, rule: Rule, read: Callable[[], State], explain: Explain | None = None
    ) -> None:
        """Note that `steps` more steps ran. `read` fetches the state to the host."""
        self._due -= steps
        if self._due > 0:
            return
        state = read()
        status = self.status(state)
        if status.stalled and explain:
            raise self.stall(status, explain(status))
        status.check()
        self._due = _LONGEST_POLL_INTERVAL
        if rule.stall_after is not None:
            self._due = min(self._due, rule.stall_after - int(state.hopeless))

    def warn_or_raise(self, status: Status, overflows: int, bad_losses: int) -> None:
        """Tell of what `status` shows. The counts are of the last 1,000 or so steps."""
        if status.stalled:
            raise self.stall(status, steps_so_far(status))
        if status.zero_steps >= alarms.LONG_RUN_OF_ZEROS and not self._warned:
            self._warned = True
            alarms.warn_of_zeros(self.advice)
        skipped = status.skipped_steps
        if skipped < self._told_at:  # Another run, or an earlier checkpoint.
            self._told_at = 0
        if overflows + bad_losses >= alarms.MANY_SKIPS and skipped >= 10 * self._told_at:
            self._told_at = 10 ** round(math.log10(skipped))
            alarms.warn_of_skips(skipped, status.applied_steps, overflows, bad_losses, self.advice)

    def stall(self, status: Status, details: str) -> StallError:
        """The error for a stalled run, with the front end's `details` in its message."""
        if status.cause == _CAUSES[Outcome.NON_FINITE_LOSS]:
            why = alarms.BAD_LOSS
        else:
            why = alarms.bad_gradients(status.scale)
        return StallError(
            f"Training has stalled: {status.cause}, step after step. {why} {details} "
            + alarms.find_it(self.advice)
        )


Watch = StallMonitor  # Released pickles name it so.


def steps_so_far(status: Status) -> str:
    """The counts, for the message of a stall."""
    return f"Steps: {status.skipped_steps} skipped and {status.applied_steps} applied so far."


def explain_with_weights(are_finite: Callable[[], bool]) -> Explain:
    """For a front end that rolls back whole steps. It claims only what `are_finite` has seen."""
    return lambda status: f"{steps_so_far(status)} {alarms.about_weights(are_finite())}"
