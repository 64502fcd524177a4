"""The diagnosis of a model made of layers: screen it, compare its passes, search, and report."""

import itertools
import math
from collections.abc import Iterator

from halfstep._errors import is_out_of_memory
from halfstep.diagnosis import backward, blame, reporting, screening
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.batches import Batches
from halfstep.diagnosis.comparison import TraceComparison
from halfstep.diagnosis.finding_log import FindingLog
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.plan_result import CLOSE, DOUBTFUL, PlanResult
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.runs import Progress, ReferenceRun, Runs
from halfstep.diagnosis.search import Search
from halfstep.diagnosis.trace import LOSS, Batch, Probe, Trace

_KEPT = 8  # A plan is verified on so many batches, and on as many more of those that failed.

_NO_REFERENCE = (
    "It computes in half precision whatever it is given, so the reference is not float32."
)


class Analysis:
    """One diagnosis.

    Args:
        probe: Runs the model.
        progress: Is told of each pass as it goes.
        thorough: If false, it asks only what is wrong with these training steps, and tries neither
            evaluation mode nor layers on zeros.
    """

    def __init__(
        self, probe: Probe, progress: Progress | None = None, thorough: bool = True
    ) -> None:
        self._probe = probe
        self._thorough = thorough
        self._runs = Runs(probe, progress)
        self._findings = FindingLog(probe)
        self._notes: list[str] = []
        self._also_evaluates = thorough
        self._batches_tried = 0
        self._references: list[ReferenceRun] = []  # Those that are kept, to verify plans on.
        self._unrepaired = PlanResult(frozenset(), [])  # How those went in float16.

    def report(self, readings: list[Batches]) -> Report:
        """Diagnose the model on the first reading of the batches that it accepts."""
        rewind = self._runs.bookmark()
        try:
            self._screen(readings)
            if self._findings:
                return self._report(repaired=None, window=None)
            search = Search(self._runs, self._references, self._unrepaired, self._findings)
            wanted = self._failing_on_zeros(search.float16_layers) if self._thorough else set()
            repaired = search.best(wanted)
        finally:
            rewind()
        if repaired is None:
            self._findings.point_out_casts()
        self._check_digits()
        self._note_caveats(repaired)
        window = None if repaired is None else search.window(repaired.plan)
        return self._report(repaired, window)

    def _screen(self, readings: list[Batches]) -> None:
        """Run every batch in float32 and in float16, and find what no plan could cure."""
        reading, first, other_batches = self._first_reference(readings)
        self._findings.extend(screening.check_weights(self._probe.weights()))
        if self._findings:
            return
        for reference in itertools.chain([first], map(self._reference, other_batches)):
            self._batches_tried += 1
            if reference.full.result_broken or reference.full.gradients_broken:
                self._explain_float32_failure(reference)
                self._references.append(reference)
                return
            self._compare([reference, *self._in_evaluation(reference.batch)])
        note = reading.note_on_the_rest(self._batches_tried)
        if note:
            self._notes.append(note)
        self._check_for_gradients()

    def _reference(self, batch: Batch) -> ReferenceRun:
        """The float32 run in the main mode, which is training unless the model has no loss."""
        return self._runs.reference(batch, training=self._probe.has_loss)

    def _first_reference(
        self, readings: list[Batches]
    ) -> tuple[Batches, ReferenceRun, Iterator[Batch]]:
        """The first reading that the model accepts, its first batch's run, and the rest."""
        errors: list[Exception] = []
        for reading in readings:
            batches = iter(reading)
            try:
                first = _first_batch(batches)
                self._probe.build(first)
                return reading, self._reference(first), batches
            except Exception as error:  # A batch that is misread can fail in any way, anywhere.
                if is_out_of_memory(error):
                    raise
                errors.append(error)
                self._runs.passes = 0
        raise errors[0]

    def _in_evaluation(self, batch: Batch) -> list[ReferenceRun]:
        """The batch's float32 run in evaluation mode, if that is wanted and can be had."""
        if not (self._also_evaluates and self._probe.has_loss and self._probe.has_modes):
            return []
        try:
            reference = self._runs.reference(batch, training=False)
        except Exception as error:  # Some models give no loss in evaluation mode.
            if not blame.is_models_fault(error):
                raise
            self._give_up_evaluation(f"the loss function raises {type(error).__name__}")
            return []
        if reference.full.result_broken:
            self._give_up_evaluation("the loss is not finite")
            return []
        return [reference]

    def _give_up_evaluation(self, reason: str) -> None:
        self._notes.append(f"Evaluation mode was left out: there {reason} in float32 too.")
        self._also_evaluates = False

    def _explain_float32_failure(self, reference: ReferenceRun) -> None:
        """Add the finding for a reference run that is not finite."""
        self._findings.extend(screening.check_inputs(self._probe, reference.batch))
        if self._findings:
            return
        trace = reference.full
        if trace.narrow_at:
            self._findings.add("no_reference", trace.narrow_at, _NO_REFERENCE)
        elif trace.result_broken:
            path, detail = _where_the_result_breaks(trace)
            self._findings.add("float32_fails", path, detail)
        else:
            path = TraceComparison(self._probe.layers, trace, trace).broken_gradient().path
            self._findings.add("float32_fails", path, "The loss is finite, but gradients are not.")

    def _compare(self, references: list[ReferenceRun]) -> None:
        """Run one batch in float16, in each of its modes, and keep it if plans should see it."""
        windows = backward.layer_windows(self._probe.layers, [references[0].full])
        scale = Window.common(windows.values()).scale
        comparisons = [self._runs.compare(reference, Plan(), scale) for reference in references]
        result = PlanResult(frozenset(), comparisons)
        if self._batches_tried == 1 and result.error > CLOSE:
            self._check_repeatability(references[0], comparisons)

        is_notable = not result.works or result.error > DOUBTFUL or comparisons[0].predicted()
        has_room = len(self._references) < 2 * _KEPT * len(references)
        if self._batches_tried <= _KEPT or (is_notable and has_room):
            self._references.extend(references)
            self._unrepaired.comparisons.extend(comparisons)

    def _check_repeatability(
        self, reference: ReferenceRun, comparisons: list[TraceComparison]
    ) -> None:
        """Stop comparing values if float32 does not even agree with itself."""
        half = comparisons[0].half
        if half.raised or half.result_broken or half.gradients_broken:
            return  # That needs no comparison of values.
        if not self._runs.is_repeatable(reference):
            self._runs.repeatable = False
            for comparison in comparisons:
                comparison.drift.comparable = False

    def _check_for_gradients(self) -> None:
        """Say so if the model has a loss, and yet no batch gave any weight a gradient."""
        if not self._probe.has_loss:
            return
        for reference in self._references:
            if any(gradient.peak for gradient in reference.full.weight_gradients.values()):
                return
        if any(weight.trainable for weight in self._probe.weights()):
            self._findings.add("no_gradient", None, "All gradients are missing or zero in float32.")
        else:
            self._notes.append("No weight is trainable, so no backward pass was tried.")

    def _failing_on_zeros(self, float16_layers: set[str]) -> set[str]:
        """Add the findings about epsilons, and return their layers."""
        check = screening.check_epsilons(self._probe, float16_layers)
        self._findings.extend(check.findings)
        self._notes.extend(check.notes())
        return {finding.layer for finding in check.findings if finding.layer}

    def _check_digits(self) -> None:
        """Say so if a model that has float32's range is still far from float32."""
        result = self._unrepaired
        kinds = {origin.kind for each in result.comparisons for origin in each.failures}
        is_finite = kinds <= {"wrong_values"} and math.isfinite(result.error)
        if self._probe.has_full_range and is_finite and result.error > CLOSE:
            what = "gradients" if self._probe.has_loss else "outputs"
            detail = f"All of it is rescaled, and its {what} are {result.error:.1%} from float32's."
            self._findings.add("needs_digits", None, detail)

    def _note_caveats(self, repaired: PlanResult | None) -> None:
        """Say what the verdict does not rest on."""
        narrow = [run.full.narrow_at for run in self._references if run.full.narrow_at]
        if narrow and not self._findings:
            self._findings.add("no_reference", narrow[0], _NO_REFERENCE)
        elif narrow:
            self._notes.append(f"{narrow[0]}: {_NO_REFERENCE}")
        if repaired and not all(each.drift.comparable for each in repaired.comparisons):
            self._notes.append(
                "The model draws random numbers that could not be replayed, so float16's values "
                "were checked for inf and NaN, but not compared with float32's."
            )

    def _report(self, repaired: PlanResult | None, window: Window | None) -> Report:
        return reporting.make_report(
            self._probe,
            findings=list(self._findings),
            notes=[*self._probe.notes, *self._notes],
            references=[reference.full for reference in self._references],
            unrepaired=self._unrepaired,
            repaired=repaired,
            window=window,
            passes=self._runs.passes,
            batches=self._batches_tried,
        )


def _first_batch(batches: Iterator[Batch]) -> Batch:
    try:
        return next(batches)
    except StopIteration:
        raise ValueError("`diagnose` needs at least one batch. Received: none") from None


def _where_the_result_breaks(trace: Trace) -> tuple[str, str]:
    """The layer in which a float32 pass first holds NaN or inf, and a sentence about it."""
    scope = next((event.scope for event in trace.events if event.broken), None)
    what = "The output is not finite" if trace.loss is None else f"The loss is {trace.loss}"
    detail = f"{what} in float32, and NaN or inf first appears here"
    if scope is None:
        return LOSS, f"{detail}."
    if scope.site:
        return scope.path, f"{detail}: in {scope.site}."
    return scope.path, f"{detail}."
