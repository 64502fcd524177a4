"""What the host does around every whole step, in all front ends."""

import contextlib
import warnings
from collections.abc import Iterator

from halfstep import _interrupts
from halfstep.core.state import State
from halfstep.core.status import StallError, StallMonitor, Status
from halfstep.step import examination
from halfstep.step.engine import StepResult
from halfstep.step.healing import Healer
from halfstep.step.repeatable import RepeatableStep

_USERS_FRAME = 6  # From a warning here to the caller of a trainer's `step`.


class Supervisor:
    """Runs the steps of one training run: heals them, tells of trouble, and stops a stalled run."""

    def __init__(self, monitor: StallMonitor, healer: Healer | None = None) -> None:
        self.monitor = monitor
        self.healer = healer or Healer()

    def status(self, state: State) -> Status:
        """Read a state whose values are on the host."""
        return self.monitor.status(state, self.healer.healed_steps)

    @contextlib.contextmanager
    def running(self, step: RepeatableStep) -> Iterator[StepResult]:
        """Run the step, and let the block finish it, as by stepping a scheduler.

        Ctrl-C, warnings and `StallError` all wait for the end of the block. Whichever of them ends
        the run, no part of its state is a step behind another.
        """
        with _interrupts.deferred():
            yield self.run(step)
        self.report(step)

    def run(self, step: RepeatableStep) -> StepResult:
        """The first half of `running`, for a loop whose step does not fit in a block."""
        if not step.options.heal:
            return step.attempt()
        if not self.monitor.advice.heals:
            self.monitor.advice = self.monitor.advice._replace(heals=True)
        return self.healer.step(step, self.monitor.advice)

    def report(self, step: RepeatableStep) -> None:
        """The second half: give the healer's messages, and look for trouble."""
        self._give_messages(step)
        try:
            step.look_for_trouble(self.monitor)
        except StallError as stall:
            _add_diagnosis(stall, step)
            raise

    def _give_messages(self, step: RepeatableStep) -> None:
        for message in self.healer.told.take():
            state = step.read_state()
            number = state.applied + state.skipped
            warnings.warn(f"Step {number:,}: {message}", RuntimeWarning, stacklevel=_USERS_FRAME)


def _add_diagnosis(stall: StallError, step: RepeatableStep) -> None:
    """Give the error the batch that has just failed, and its diagnosis."""
    if step.batch is None:
        return
    step.restore_batch()
    stall.batch = step.batch
    diagnoses = examination.diagnose(step)
    if diagnoses.reports:
        stall.report = diagnoses.reports[0]
        found = (
            f"The last batch, `error.batch`, was diagnosed: {examination.in_a_line(stall.report)}"
        )
        has_bad_input = any(finding.kind == "bad_input" for finding in stall.report.findings)
        if has_bad_input and step.doubt_of_inputs:
            found += f" {step.doubt_of_inputs}"
        stall.args = (f"{stall}\n{found} The rest is in `error.report`.",)
    elif diagnoses.error:
        failed = "The last batch is `error.batch`. halfstep could not diagnose it"
        stall.args = (f"{stall}\n{failed}, because of this error:\n{diagnoses.error}",)
        stall.__cause__ = diagnoses.exception
