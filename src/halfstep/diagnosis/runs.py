"""Runs a model's passes: each batch in each mode, once in float32, then under any plan."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from halfstep import _randomness
from halfstep.diagnosis import blame, lines
from halfstep.diagnosis.comparison import TraceComparison
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Batch, Probe, Trace

Progress = Callable[[str, float | None], None]
"""Takes a description of the pass that is running, and how much of it is done, if known."""

_SAME_RESULT = 0.005  # Kernels that add in no fixed order make two passes differ by less.


class ReferenceRun(NamedTuple):
    """A batch, with its float32 pass in one mode."""

    batch: Batch
    full: Trace
    rewind: Callable[[], None]  # Puts the random generators where that pass found them.


class Runs:
    """Makes the passes of one diagnosis. All those over one batch draw the same random numbers.

    Attributes:
        passes: How many were made, not counting the evaluation of a model that has a loss.
        repeatable: Set it to false if the model draws numbers that cannot be replayed. Later
            comparisons then look only for inf and NaN.
    """

    def __init__(self, probe: Probe, progress: Progress | None = None) -> None:
        self.probe = probe
        self.passes = 0
        self.repeatable = True
        self._progress = progress

    def reference(
        self, batch: Batch, training: bool, watching: bool = True, stand_in: Plan | None = None
    ) -> ReferenceRun:
        """Run a batch in float32, or under a plan that stands in for that.

        Unless `watching`, nothing is recorded of the layers.
        """
        trace = self._new_trace("float32", training)
        trace.watching = watching
        reference = ReferenceRun(batch, trace, self.bookmark())
        self._run(reference, trace, stand_in)
        return reference

    def repeat(self, reference: ReferenceRun, plan: Plan, scale: float) -> Trace:
        """Run the batch again in float16, and watch no layer. The model's exception comes out."""
        trace = self._new_trace("float16", reference.full.training, scale)
        trace.watching = False
        self._run(reference, trace, plan)
        return trace

    def alone(self, batch: Batch, scale: float) -> Trace:
        """Run a batch in float16, with no reference. The model's exception comes out."""
        trace = self._new_trace("float16", self.probe.has_loss, scale)
        trace.watching = False
        self._run(ReferenceRun(batch, trace, self.bookmark()), trace, Plan())
        return trace

    def compare(self, reference: ReferenceRun, plan: Plan, scale: float) -> TraceComparison:
        """Run the batch again in float16, where the model's exception is one more way to fail."""
        name = "trying a repair" if plan.layers else "float16"
        trace = self._new_trace(name, reference.full.training, scale, len(reference.full.events))
        try:
            self._run(reference, trace, plan)
        except Exception as error:
            if not blame.is_models_fault(error):
                raise
            trace.raised = lines.raised(error)
        comparison = TraceComparison(self.probe.layers, reference.full, trace)
        if not self.repeatable:
            comparison.drift.comparable = False
        return comparison

    def is_repeatable(self, reference: ReferenceRun) -> bool:
        """Whether float32 agrees with itself. It does not if it draws numbers out of our reach."""
        again = self._new_trace("float32 again", reference.full.training)
        self._run(reference, again, plan=None)
        drift = TraceComparison(self.probe.layers, reference.full, again).drift
        return max(drift.result_error, drift.gradient_error or 0.0) < _SAME_RESULT

    def bookmark(self) -> Callable[[], None]:
        """Return a function that rewinds every generator within reach to where it is now."""
        rewind_framework = self.probe.bookmark_randomness()
        rewind_others = _randomness.bookmark(self._possible_generators())

        def rewind() -> None:
            rewind_framework()
            rewind_others()

        return rewind

    def _possible_generators(self) -> list[object]:
        """All that the layers hold, and all that the loss function refers to."""
        found = list(self.probe.held_objects())
        if inspect.isfunction(self.probe.loss_code):
            variables = inspect.getclosurevars(self.probe.loss_code)
            found.extend(variables.nonlocals.values())
            found.extend(variables.globals.values())
        return found

    def _new_trace(
        self, name: str, training: bool, scale: float = 1.0, expected_events: int = 0
    ) -> Trace:
        """Count a pass, and return an empty trace that reports its progress."""
        if training or not self.probe.has_loss:
            self.passes += 1
        title = f"Pass {self.passes}: {name}"
        if not training:
            title += ", in evaluation mode"

        def report_progress(events: int) -> None:
            if self._progress is not None:
                self._progress(title, events / expected_events if expected_events else None)

        return Trace(scale, training, report_progress)

    def _run(self, reference: ReferenceRun, trace: Trace, plan: Plan | None) -> None:
        """Draw the numbers that the reference drew, and let the data loader's go on undisturbed."""
        resume = self.bookmark()
        try:
            reference.rewind()
            self.probe.run(reference.batch, trace, plan)
        finally:
            resume()
