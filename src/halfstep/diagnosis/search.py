"""The search for a small plan that works. Every plan that it returns was run."""

import functools
from collections.abc import Collection, Iterator

from halfstep.diagnosis import backward, rescaling, roles
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.comparison import Origin, TraceComparison
from halfstep.diagnosis.cures import Cures
from halfstep.diagnosis.cutting import Cutter
from halfstep.diagnosis.finding_log import FindingLog
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.plan_result import CLOSE, DOUBTFUL, PlanResult
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.runs import ReferenceRun, Runs
from halfstep.diagnosis.trace import ROOT

_MOST_WIDENINGS = 10  # The last of them tries the whole model.
_LOWER_SCALE_BY = 10  # Powers of two, for gradients that overflow where no tap sees them.

_MOST_REFINEMENTS = 6
_CURES_PER_SUSPECT = 3
_LEAST_GAIN = 3  # A refinement has to divide the error by this.
_LEAST_SHARE_KEPT = 0.6  # Of the float16 multiply-adds, if the error was tolerable already.


class Search:
    """Finds a plan, and adds what it learns on the way to the findings.

    Most often it is enough to rescale the layers that float32's ranges point to. Otherwise there
    are four stages. Widening puts layers in float32 until nothing fails. Refining adds layers that
    bring the gradients closer to float32's. Cutting takes out those that were added in vain.
    Rescaling gives products back to float16. The number of passes does not grow with the depth of
    the model.

    Args:
        runs: Makes the passes.
        references: The float32 runs that each plan is compared with.
        unrepaired: How those went in float16, with the model as it is.
        findings: Where to add what is found.
    """

    def __init__(
        self,
        runs: Runs,
        references: list[ReferenceRun],
        unrepaired: PlanResult,
        findings: FindingLog,
    ) -> None:
        self._runs = runs
        self._references = references
        self._unrepaired = unrepaired
        self._findings = findings
        self._layers = runs.probe.layers
        self._cures = Cures(runs.probe)
        self._windows = backward.layer_windows(self._layers, [run.full for run in references])
        self._ceiling = Window()  # Lowered if a backward pass overflows within the layers' windows.

    def best(self, wanted: set[str]) -> PlanResult | None:
        """The best plan that holds the `wanted` layers, or `None` if none was found to work."""
        needed = self._with_twins(wanted | self._predicted())
        result = self._rescaled_at_once(needed)
        if result is None:
            result = self._in_float32(needed)
            if result is None:
                return None
            result = rescaling.most_rescaled(self._runs.probe, self._try, result)
        return rescaling.with_promoted(self._runs.probe, self._try, self._unrepaired, result)

    def _rescaled_at_once(self, needed: set[str]) -> PlanResult | None:
        """The plan that rescales these layers and the obvious cures, if nothing more is needed."""
        plan = set(needed)
        for comparison, origin in _forward_faults(self._unrepaired):
            plan |= self._cures.smallest_beyond((), comparison, origin)
        plan = self._with_twins(plan)
        rescaled = rescaling.with_products(self._runs.probe, self._unrepaired, plan)
        if not rescaled:
            return None
        result = self._try(plan, rescaled)
        windows = self._windows_as_seen(result)
        if not result.works or result.error > CLOSE or backward.misfits(windows):
            return None
        self._windows |= windows
        self._cures_for(_forward_faults(self._unrepaired), self._unrepaired)  # For the findings.
        return result

    def _in_float32(self, needed: set[str]) -> PlanResult | None:
        """The best plan that holds those layers, with all its products in float32."""
        result, plans_tried = self._widened(self._unrepaired, needed)
        if result is None:
            return None
        misfits = self._misfits(result)
        if misfits:
            needed = needed | self._with_twins(misfits)
            result, _ = self._widened(result, needed | result.plan)
            if result is None:
                return None
        refined = self._refined(result)
        if plans_tried <= 1 and refined is result:  # No cure was added in vain.
            return result
        return self._cut(refined, needed)

    def window(self, plan: Collection[str]) -> Window:
        """The loss scales that suit all the layers that the plan leaves in float16."""
        return Window.common([self._ceiling, *self._float16_windows(plan).values()])

    @functools.cached_property
    def float16_layers(self) -> set[str]:
        """The layers that compute in float16, or might have if the pass had got as far."""
        found = {path for path, layer in self._layers.items() if layer.casts_inputs}
        for comparison in self._unrepaired.comparisons:
            exits = [event for event in comparison.half.events if not event.entering]
            found |= {event.path for event in exits if event.half}
            finished = {event.path for event in exits}
            found |= {event.path for event in comparison.full.events} - finished
        for path, layer in reversed(self._layers.items()):
            if path in found and layer.parent:
                found.add(layer.parent)
        return found

    def _float16_windows(self, plan: Collection[str]) -> dict[str, Window]:
        in_float16 = self.float16_layers - self._cures.covered_by(plan)
        return {path: window for path, window in self._windows.items() if path in in_float16}

    def _with_twins(self, plan: Collection[str]) -> set[str]:
        twins = roles.with_twins(self._layers, plan) & self.float16_layers
        return set(plan) | twins

    def _try(self, plan: Collection[str], rescaled: Collection[str] = ()) -> PlanResult:
        """Run every batch under the plan."""
        scale = self.window(plan).scale
        layers = sorted(self._cures.shortest(plan))
        applied = Plan(tuple(layers), rescaled_layers=tuple(sorted(rescaled)))
        comparisons = [self._runs.compare(run, applied, scale) for run in self._references]
        in_effect = rescaling.in_effect(self._runs.probe, comparisons, rescaled)
        return PlanResult(frozenset(plan), comparisons, in_effect)

    def _predicted(self) -> set[str]:
        """The layers that float32's ranges call for, before any plan is tried."""
        plan: set[str] = set()
        for comparison in self._unrepaired.comparisons:
            # Statistics that are still settling make large values in evaluation. They will pass.
            is_evaluation = self._runs.probe.has_loss and not comparison.full.training
            if is_evaluation and not comparison.failures:
                continue
            for origin in comparison.predicted():
                self._findings.add_origin(origin, comparison)
                plan |= self._cures.smallest_beyond((), comparison, origin)
            carriers = comparison.carriers()
            plan.update(carriers)
            if carriers and not self._findings and not comparison.failures:
                detail = "Its input is over 25% of float16's limit."
                self._findings.add("near_limit", carriers[0], detail)
        if self._runs.probe.may_be_served_in_half and (plan or not self._unrepaired.works):
            plan |= self._needed_when_served()
        return plan

    def _needed_when_served(self) -> set[str]:
        """A plan is also for serving, where no float32 weight or input widens a layer's values."""
        plan: set[str] = set()
        for comparison in self._unrepaired.comparisons:
            for origin in comparison.spared():
                plan |= next(filter(None, self._cures.nearby(comparison, origin)), set())
        return plan

    def _windows_as_seen(self, result: PlanResult) -> dict[str, Window]:
        """A layer that did not starve did well enough, whatever its window foretold."""
        highest = self.window(result.plan).high
        starved = {path for comparison in result.comparisons for path in comparison.drift.starved()}
        windows = self._float16_windows(result.plan)
        for path, window in windows.items():
            if path not in starved:
                windows[path] = window._replace(low=min(window.low, highest))
        return windows

    def _misfits(self, result: PlanResult) -> set[str]:
        """If no scale suits all layers, and some were seen to starve, the fewest to take out."""
        self._windows |= self._windows_as_seen(result)
        misfits = backward.misfits(self._float16_windows(result.plan))
        for path, kind in misfits.items():
            low, high = self._windows[path]
            bound = f"2**{high} or less" if kind == "gradient_overflow" else f"2**{low} or more"
            detail = f"Its gradients need a loss scale of {bound}, which does not suit the rest."
            self._findings.add(kind, path, detail)
        return set(misfits)

    def _widened(self, result: PlanResult, plan: set[str]) -> tuple[PlanResult | None, int]:
        """Widen the plan by what is seen to fail, until it works. Also count the plans tried."""
        plans_tried = 0
        while not (result.works and plan <= result.plan):
            if plans_tried > _MOST_WIDENINGS:
                return None, plans_tried
            faults = _forward_faults(result)
            scale_was_lowered = False
            if not faults and plan <= result.plan:  # Then it is the backward pass that fails.
                scale_was_lowered = self._lower_ceiling(plan)
                if not scale_was_lowered:
                    faults = _backward_faults(result)
            plan = self._with_twins(plan | self._cures_for(faults, result))
            if plans_tried == _MOST_WIDENINGS - 1:
                plan = self._cures.with_contents({ROOT})
            if plan == result.plan and not scale_was_lowered:
                return None, plans_tried
            result = self._try(plan)
            plans_tried += 1
        return result, plans_tried

    def _lower_ceiling(self, plan: set[str]) -> bool:
        """Lower the scale of all later passes, once, if there is room. Return whether it did.

        Gradients inside a layer, which no tap sees, can be larger than those at its ends.
        """
        window = self.window(plan)
        lowered = window.high - _LOWER_SCALE_BY
        if self._ceiling != Window() or lowered < window.low:
            return False
        self._ceiling = Window(high=lowered)
        return True

    def _cures_for(
        self, faults: list[tuple[TraceComparison, Origin]], failed: PlanResult
    ) -> set[str]:
        """The next cure for each fault. The faults that are the model's own become findings."""
        cures: set[str] = set()
        for comparison, origin in faults:
            if failed is self._unrepaired or not self._comes_of_the_plan(origin):
                self._findings.add_origin(origin, comparison)
            cures |= self._cures.smallest_beyond(failed.plan, comparison, origin)
        return cures

    def _comes_of_the_plan(self, origin: Origin) -> bool:
        """A repaired layer hands on large values, and in a dtype that the next may refuse."""
        raised_before = any(each.half.raised for each in self._unrepaired.comparisons)
        is_new_exception = origin.kind == "raises" and not raised_before
        return origin.input_peak > FLOAT16_MAX or is_new_exception

    def _refined(self, result: PlanResult) -> PlanResult:
        """Where precision drains away, keep a cure only if it is seen to help."""
        tried: set[frozenset[str]] = set()
        for _ in range(_MOST_REFINEMENTS):
            is_under_repair = bool(self._findings) or self._runs.probe.has_full_range
            tolerated = CLOSE if is_under_repair else DOUBTFUL
            if not result.error > tolerated:
                break
            comparison = result.worst
            refinement = next(self._refinements(result.plan, comparison, tried), None)
            if refinement is None:
                break
            origin, plan = refinement
            tried.add(plan)
            candidate = self._try(plan)
            if _is_worth_it(candidate, result):
                self._findings.add_origin(origin, comparison)
                result = candidate
        return result

    def _refinements(
        self, plan: frozenset[str], comparison: TraceComparison, tried: set[frozenset[str]]
    ) -> Iterator[tuple[Origin, frozenset[str]]]:
        """The wider plans that have not been tried, each with the suspect that it is meant for."""
        for origin in comparison.suspects():
            cures = [cure for cure in self._cures.nearby(comparison, origin) if cure]
            for cure in cures[:_CURES_PER_SUSPECT]:
                wider = frozenset(self._with_twins(plan | cure))
                if wider != plan and wider not in tried:
                    yield origin, wider

    def _cut(self, result: PlanResult, needed: set[str]) -> PlanResult:
        """Give back to float16 what cures that did not help have left in the plan."""

        def run(plan: Collection[str]) -> PlanResult:
            return self._try(plan) if plan else self._unrepaired

        return Cutter(self._runs.probe, run, result, needed).smallest()


def _forward_faults(result: PlanResult) -> list[tuple[TraceComparison, Origin]]:
    return [(each, origin) for each in result.comparisons for origin in each.failures]


def _backward_faults(result: PlanResult) -> list[tuple[TraceComparison, Origin]]:
    broken = [each for each in result.comparisons if each.half.gradients_broken]
    return [(each, each.broken_gradient()) for each in broken]


def _is_worth_it(candidate: PlanResult, current: PlanResult) -> bool:
    """Whether a wider plan is so much more precise that it pays for what it takes from float16."""
    if not (candidate.works and candidate.error < current.error / _LEAST_GAIN):
        return False
    is_cheap = candidate.float16_share > _LEAST_SHARE_KEPT * current.float16_share
    return is_cheap or current.error > DOUBTFUL
