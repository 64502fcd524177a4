"""Makes a plan that works smaller, by trying it without some of its layers."""

import collections
from collections.abc import Callable, Collection
from typing import TypeAlias

from halfstep.diagnosis import roles
from halfstep.diagnosis.cures import Cures
from halfstep.diagnosis.plan_result import CLOSE, PlanResult
from halfstep.diagnosis.trace import Probe

_MOST_CUTS = 16

# A smaller plan is accepted if its error has grown by at most this factor, or is negligible.
_ERROR_GROWTH = 1.25
_NEGLIGIBLE_ERROR = CLOSE / 2

_Groups: TypeAlias = list[set[str]]
"""Sets of twins. The layers of each stay in the plan or go together."""


class Cutter:
    """Bisects a plan. A layer that cannot go is opened, to see which of its parts can.

    Args:
        probe: That of the model.
        run: Runs every batch under a plan.
        result: The plan to start from, which works.
        needed: The layers that stay in any case.
    """

    def __init__(
        self,
        probe: Probe,
        run: Callable[[Collection[str]], PlanResult],
        result: PlanResult,
        needed: set[str],
    ) -> None:
        self._layers = probe.layers
        self._cures = Cures(probe)
        self._run = run
        self._best = result
        self._needed = needed
        self._largest_error = max(_ERROR_GROWTH * result.error, _NEGLIGIBLE_ERROR)
        self._cuts_tried = 0
        self._with_products = {
            path for comparison in result.comparisons for path, _ in comparison.full.multiply_adds
        }

    def smallest(self) -> PlanResult:
        """The smallest plan that was found to work about as well."""
        removable = self._cures.shortest(self._best.plan) - self._needed
        pending = collections.deque([self._grouped(removable)])
        while pending and self._cuts_tried < _MOST_CUTS:
            groups = pending.popleft()
            if groups:
                pending.extend(self._cut(groups))
        return self._best

    def _cut(self, groups: _Groups) -> list[_Groups]:
        """Try without these groups, or else with only what is inside them. Return what is next."""
        paths = {path for group in groups for path in group}
        covered = self._cures.covered_by(paths)
        rest = set(self._best.plan - covered) | self._needed
        if self._adopt_if_as_good(rest):
            return []
        if len(groups) > 1:
            middle = len(groups) // 2
            return [groups[:middle], groups[middle:]]
        children = {path for path in covered if self._layers[path].parent in paths}
        removable = children - self._needed
        if removable and self._adopt_if_as_good(rest | children):
            return [self._grouped(removable)]
        return []

    def _adopt_if_as_good(self, plan: set[str]) -> bool:
        self._cuts_tried += 1
        result = self._run(plan)
        is_as_good = result.works and result.error <= self._largest_error
        if is_as_good:
            self._best = result
        return is_as_good

    def _grouped(self, paths: set[str]) -> _Groups:
        """These layers by role. The groups that hold a product, and so cost most, come first."""
        groups = roles.grouped(self._layers, paths)
        return sorted(groups, key=self._holds_a_product, reverse=True)

    def _holds_a_product(self, group: set[str]) -> bool:
        return bool(self._cures.with_contents(group) & self._with_products)
