"""Runs a model's passes: each batch in each mode, once in float32, then under any plan."""

import inspect
from collections.abc import Callable, Collection
from typing import NamedTuple

from halfstep import _randomness
from halfstep.diagnosis import blame, lines
from halfstep.diagnosis.forward import Forward
from halfstep.diagnosis.trace import Batch, Probe, Trace

Progress = Callable[[str, float | None], None]
"""Takes a description of the pass that is running, and how much of it is done, if known."""


class Case(NamedTuple):
    """A batch, with its float32 pass in one mode."""

    batch: Batch
    full: Trace
    rewind: Callable[[], None]


class Runs:
    def __init__(self, probe: Probe, progress: Progress) -> None:
        self.probe, self._progress = probe, progress
        self.passes, self.repeatable = 0, True

    @property
    def _generators(self) -> list[object]:
        found = [*self.probe.held_objects()]
        if inspect.isfunction(self.probe.loss_code):
            names = inspect.getclosurevars(self.probe.loss_code)
            found += [*names.nonlocals.values(), *names.globals.values()]
        return found

    def _trace(self, name: str, scale: float, training: bool, events: int = 0) -> Trace:
        self.passes += training or not self.probe.has_loss
        title = f"Pass {self.passes}: {name}" + ", in evaluation mode" * (not training)
        trace: Trace = Trace(
            scale,
            training,
            lambda: self._progress(title, len(trace.events) / events if events else None),
        )
        return trace

    def bookmark(self) -> Callable[[], None]:
        """Return a function that rewinds every generator within reach to where it is now."""
        framework, others = self.probe.bookmark_randomness(), _randomness.bookmark(self._generators)

        def rewind() -> None:
            framework()
            others()

        return rewind

    def _run(self, case: Case, trace: Trace, float32: Collection[str] | None) -> None:
        """Each pass over a case draws the same numbers, and the data loader's go on undisturbed."""
        resume = self.bookmark()
        try:
            case.rewind()
            self.probe.run(case.batch, trace, float32)
        finally:
            resume()

    def reference(self, batch: Batch, training: bool, watching: bool = True) -> Case:
        case = Case(batch, self._trace("float32", 1.0, training), self.bookmark())
        case.full.watching = watching
        self._run(case, case.full, None)
        return case

    def compare(self, case: Case, plan: Collection[str], scale: float) -> Forward:
        """An exception is one more way in which float16 fails."""
        name = "trying a repair" if plan else "float16"
        trace = self._trace(name, scale, case.full.training, len(case.full.events))
        try:
            self._run(case, trace, plan)
        except Exception as error:
            if not blame.is_models_fault(error):
                raise
            trace.raised = lines.raised(error)
        forward = Forward(self.probe.layers, case.full, trace)
        if not self.repeatable:
            forward.drift.comparable = False
        return forward

    def is_repeatable(self, case: Case) -> bool:
        """Whether float32 agrees with itself. It does not if it draws numbers out of our reach."""
        self._run(case, again := self._trace("float32 again", 1.0, case.full.training), None)
        drift = Forward(self.probe.layers, case.full, again).drift
        return max(drift.result_error, drift.gradient_error or 0.0) < 0.005
