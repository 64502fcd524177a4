"""How the batches went in float16 under one plan."""

from typing import NamedTuple

from halfstep.diagnosis.comparison import TraceComparison

CLOSE = 0.02  # A plan whose error is below this is good.
DOUBTFUL = 0.05  # A model in which nothing fails is looked into from this error on.


class PlanResult(NamedTuple):
    """A plan, with a comparison for each reference run. The empty plan is the model as it is."""

    plan: frozenset[str]
    comparisons: list[TraceComparison]
    rescaled: frozenset[str] = frozenset()  # Those of the plan whose products stay in float16.

    @property
    def works(self) -> bool:
        """Whether no pass fails, forward or backward. It may still be imprecise."""
        return not any(each.failures or each.half.gradients_broken for each in self.comparisons)

    @property
    def error(self) -> float:
        """That of the worst batch."""
        return self._error_of(self.worst)

    @property
    def worst(self) -> TraceComparison:
        """The comparison that is furthest from float32."""
        return max(self.comparisons, key=self._error_of)

    @property
    def float16_share(self) -> float:
        """Of the multiply-adds. For a model with none, 1 if anything is float16, and else 0."""
        trace = self.comparisons[0].half
        total = trace.multiply_adds.total()
        if total == 0:
            return float(any(event.half for event in trace.events))
        in_float16 = sum(count for (_, half), count in trace.multiply_adds.items() if half)
        return in_float16 / total

    def _error_of(self, comparison: TraceComparison) -> float:
        """How far the gradients are from float32's or, for a model with none, the result."""
        if not comparison.drift.comparable:
            return 0.0
        if any(each.full.weight_gradients for each in self.comparisons):
            return comparison.drift.gradient_error or 0.0
        return comparison.drift.result_error
