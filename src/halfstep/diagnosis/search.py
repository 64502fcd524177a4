"""The search for a small plan that works. Every plan that it returns was run."""

import collections
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from halfstep.diagnosis import backward, roles
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.cures import Cures
from halfstep.diagnosis.findings import Findings
from halfstep.diagnosis.forward import NEAR_LIMIT, Forward, Origin
from halfstep.diagnosis.runs import Case, Runs
from halfstep.diagnosis.trace import ROOT

_MOST_WIDENINGS, _MOST_REFINEMENTS, _MOST_CUTS = 10, 6, 16

_CLOSE = 0.02  # A plan whose gradients are this close to float32's is good.
_DOUBTFUL = 0.05  # A model in which nothing fails is looked into from here on.


class Trial(NamedTuple):
    """A plan, and how each case went with it."""

    plan: frozenset[str]
    forwards: list[Forward]

    @property
    def works(self) -> bool:
        return not any(f.failures or f.half.gradients_broken for f in self.forwards)

    def distance(self, forward: Forward) -> float:
        """Of the gradients from float32's or, where there are none, of the result."""
        drift, has_gradients = forward.drift, any(f.full.weight_gradients for f in self.forwards)
        return drift.comparable * (
            (drift.gradient_error or 0) if has_gradients else drift.result_error
        )

    @property
    def error(self) -> float:
        return max(map(self.distance, self.forwards))

    @property
    def float16_share(self) -> float:
        counts = self.forwards[0].half.multiply_adds
        if total := counts.total():
            return sum(count for (_, half), count in counts.items() if half) / total
        return float(any(event.half for event in self.forwards[0].half.events))


class Search:
    """The number of passes does not grow with the depth of the model."""

    def __init__(self, runs: Runs, cases: list[Case], first: Trial, findings: Findings) -> None:
        self._runs, self._cases, self._first, self._findings = runs, cases, first, findings
        self._layers, self._cures = runs.probe.layers, Cures(runs.probe)
        self._windows = backward.layer_windows(self._layers, [case.full for case in cases])
        self._ceiling = Window()  # Lowered if a backward pass overflows within the others.

    @functools.cached_property
    def halves(self) -> set[str]:
        """The layers that compute in float16, or might have if the pass had got as far."""
        found = {path for path, layer in self._layers.items() if layer.casts_inputs}
        for forward in self._first.forwards:
            exits = [event for event in forward.half.events if not event.entering]
            found |= {event.path for event in exits if event.half}
            found |= {event.path for event in forward.full.events} - {e.path for e in exits}
        for path, layer in reversed(self._layers.items()):
            if path in found and layer.parent:
                found.add(layer.parent)
        return found

    def window(self, plan: Collection[str]) -> Window:
        return Window.common([self._ceiling, *self._half_windows(plan).values()])

    def _half_windows(self, plan: Collection[str]) -> dict[str, Window]:
        halves = self.halves - self._cures.reach(plan)
        return {path: window for path, window in self._windows.items() if path in halves}

    def _with_twins(self, plan: Collection[str]) -> set[str]:
        return {*plan} | roles.with_twins(self._layers, plan) & self.halves

    def _try(self, plan: Collection[str]) -> Trial:
        scale, pins = self.window(plan).scale, self._cures.shortest(plan)
        return Trial(frozenset(plan), [self._runs.compare(c, pins, scale) for c in self._cases])

    def best(self, wanted: set[str]) -> Trial | None:
        """Start from `wanted` and what the float32 ranges call for."""
        foreseen = self._with_twins(self._foreseen(wanted))
        trial, count = self._widened(self._first, foreseen)
        if trial and (misfits := self._misfits(trial)):
            foreseen |= self._with_twins(misfits)
            trial = self._widened(trial, foreseen | trial.plan)[0]
        if trial is None:
            return None
        refined = self._refined(trial)
        return self._cut(refined, foreseen) if count > 1 or refined is not trial else trial

    def _foreseen(self, plan: set[str]) -> set[str]:
        for forward in self._first.forwards:
            # Statistics that are still settling make large values in evaluation. They will pass.
            if self._runs.probe.has_loss and not (forward.full.training or forward.failures):
                continue
            for origin in forward.predicted():
                self._findings.add_origin(origin, forward)
                plan |= self._cures.next(forward, origin, ())
            plan.update(carriers := [*forward.carriers()])
            if carriers and not self._findings and not forward.failures:
                self._findings.add(
                    "near_limit", carriers[0], "Its input is over 25% of float16's limit."
                )
        return plan

    def _misfits(self, trial: Trial) -> set[str]:
        """If no scale suits all layers, and some were seen to starve, the fewest to take out."""
        windows, high = self._half_windows(trial.plan), self.window(trial.plan).high
        starved = {path for forward in trial.forwards for path in forward.drift.starved()}
        for path in windows.keys() - starved:
            self._windows[path] = windows[path] = Window(
                min(windows[path].low, high), windows[path].high
            )
        misfits = backward.misfits(windows)
        for path, kind in misfits.items():
            low, high = windows[path]
            bound = f"2**{high} or less" if kind == "gradient_overflow" else f"2**{low} or more"
            detail = f"Its gradients need a loss scale of {bound}, which does not suit the rest."
            self._findings.add(kind, path, detail)
        return {*misfits}

    def _widened(self, trial: Trial, plan: set[str]) -> tuple[Trial | None, int]:
        """Widen the plan by what is seen to fail, until it works. Also count the plans tried."""
        for count in range(_MOST_WIDENINGS + 1):
            if trial.works and plan <= trial.plan:
                return trial, count
            ceiling = self._ceiling
            plan = self._with_twins(plan | self._cures_for(trial, plan))
            if count == _MOST_WIDENINGS - 1:
                plan = self._cures.inside({ROOT})
            if plan == trial.plan and ceiling == self._ceiling:
                break
            trial = self._try(plan)
        return None, count

    def _cures_for(self, trial: Trial, planned: set[str]) -> set[str]:
        faults = [(forward, origin) for forward in trial.forwards for origin in forward.failures]
        if not faults and planned <= trial.plan:
            # Gradients inside a layer, which no tap sees, can be larger than those at its ends.
            window = self.window(planned)
            if self._ceiling == Window() and window.high - 10 >= window.low:
                self._ceiling = Window(high=window.high - 10)
                return set()
            faults = [(f, f.broken_gradient()) for f in trial.forwards if f.half.gradients_broken]
        cures: set[str] = set()
        for forward, origin in faults:
            if trial is self._first or not self._comes_of_the_plan(origin, forward):
                self._findings.add_origin(origin, forward)
            cures |= self._cures.next(forward, origin, trial.plan)
        return cures

    def _comes_of_the_plan(self, origin: Origin, forward: Forward) -> bool:
        """A repaired layer hands on large values, and in a dtype that the next may refuse."""
        first_raised = any(f.half.raised for f in self._first.forwards)
        return origin.input_peak > 4 * NEAR_LIMIT or (origin.kind == "raises" and not first_raised)

    def _refined(self, trial: Trial) -> Trial:
        """Where precision drains away, keep a cure only if it is seen to help."""
        tried = set[frozenset[str]]()
        while trial.error > (_CLOSE if self._findings else _DOUBTFUL):
            forward = max(trial.forwards, key=trial.distance)
            options = (
                (origin, plan)
                for origin in forward.suspects()
                for cure in [*filter(None, self._cures.local(forward, origin))][:3]
                if (plan := frozenset(self._with_twins(trial.plan | cure)))
                not in {*tried, trial.plan}
            )
            if len(tried) == _MOST_REFINEMENTS or (option := next(options, None)) is None:
                break
            tried.add(option[1])
            better = self._try(option[1])
            is_worth_it = (
                trial.error > _DOUBTFUL or better.float16_share > 0.6 * trial.float16_share
            )
            if better.works and better.error < trial.error / 3 and is_worth_it:
                self._findings.add_origin(option[0], forward)
                trial = better
        return trial

    def _cut(self, trial: Trial, needed: set[str]) -> Trial:
        """Give back to float16 what cures that did not help have left in the plan."""
        limit, cuts = max(1.25 * trial.error, _CLOSE / 2), 0
        pending = collections.deque([self._by_role(self._cures.shortest(trial.plan) - needed)])

        def accepts(plan: set[str]) -> bool:
            nonlocal trial, cuts
            cuts += 1
            smaller = self._try(plan) if plan else self._first
            if good := smaller.works and smaller.error <= limit:
                trial = smaller
            return good

        while pending and cuts < _MOST_CUTS:
            if groups := pending.popleft():
                pending += self._cut_groups(groups, trial.plan, needed, accepts)
        return trial

    def _cut_groups(
        self,
        groups: list[set[str]],
        plan: frozenset[str],
        needed: set[str],
        accepts: Callable[[set[str]], bool],
    ) -> list[list[set[str]]]:
        """Try without these groups, or else with only what is inside them. Return what is next."""
        paths = set().union(*groups)
        rest = (plan - self._cures.reach(paths)) | needed
        if accepts({*rest}):
            return []
        if len(groups) > 1:
            return [groups[: len(groups) // 2], groups[len(groups) // 2 :]]
        children = {p for p, x in self._layers.items() if x.parent in paths} & self._cures.reach(
            paths
        )
        opens = children - needed and accepts({*rest, *children})
        return [self._by_role(children - needed)] if opens else []

    def _by_role(self, paths: set[str]) -> list[set[str]]:
        """In groups that stay or go together, with those that hold a product first."""
        counted = {path for f in self._first.forwards for path, _ in f.full.multiply_adds}
        groups: list[set[str]] = []
        for path in filter(paths.__contains__, self._layers):
            if not any(path in group for group in groups):
                groups.append(roles.with_twins(self._layers, {path}) & paths)
        return sorted(groups, key=lambda group: not self._cures.inside(group) & counted)
