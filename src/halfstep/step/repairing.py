"""Finds and keeps a model's repairs. It knows nothing of optimizers and loss scales."""

from collections.abc import Callable
from typing import NamedTuple

from halfstep._text import printable
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.report import Report
from halfstep.step import examination

_LAYERS_NAMED = 4


class Proposal(NamedTuple):
    """A repair that a diagnosis calls for, and that has not been kept yet."""

    plan: Plan  # With the layers of all earlier repairs.
    added: list[str]
    reports: list[Report]

    @property
    def highest_scale(self) -> float | None:
        """The highest loss scale at which the repaired model's gradients fit in float16."""
        tops = [report.scale_window[1] for report in self.reports if report.scale_window]
        return min(tops, default=None)

    def describe(self) -> str:
        """What the user is told once it is kept."""
        layers = printable(", ".join(self.added[:_LAYERS_NAMED]))
        if len(self.added) > _LAYERS_NAMED:
            layers += f" and {len(self.added) - _LAYERS_NAMED} more"
        share = min(report.float16_share or 0.0 for report in self.reports)
        return (
            f"halfstep repaired the model. {examination.in_a_line(self.reports[0])} Kept in "
            f"float32 from now on: {layers}. {share:.0%} of the multiply-adds are still in float16."
        )


class Repairer:
    """The one owner of the plan that healing has applied to a model."""

    def __init__(self, plan: Plan | None = None) -> None:
        self.plan = plan or Plan()

    def propose(self, reports: list[Report]) -> Proposal | None:
        """The repair that the reports call for, unless it would change nothing."""
        with_plans = [report for report in reports if report.float32_layers]
        plan = self.plan
        for report in with_plans:
            plan = plan | report.plan()
        added = [path for path in plan.layers if path not in self.plan.layers]
        return Proposal(plan, added, with_plans) if added else None

    def keep(self, proposal: Proposal) -> None:
        """Note that the proposal was applied to the model, and worked."""
        self.plan = proposal.plan

    def resume(self, stored: Plan, repair: Callable[[Plan], object]) -> None:
        """Apply a checkpoint's plan. Repairs that were made after the checkpoint stay."""
        plan = stored | self.plan
        if set(plan.layers) != set(self.plan.layers):
            repair(plan)
        self.plan = plan
