"""Finds and keeps a model's repairs. It knows nothing of optimizers and loss scales."""

from collections.abc import Callable
from typing import NamedTuple

from halfstep._text import printable
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.diagnosis.report import Report
from halfstep.step import examination

_LAYERS_NAMED = 4
_TITLES = {Treatment.RESCALED: "Rescaled", Treatment.FLOAT32: "Kept in float32"}


class Proposal(NamedTuple):
    """A repair that a diagnosis calls for, and that has not been kept yet."""

    plan: Plan  # With the layers of all earlier repairs.
    changes: dict[str, Treatment]
    reports: list[Report]

    @property
    def highest_scale(self) -> float | None:
        """The highest loss scale at which the repaired model's gradients fit in float16."""
        tops = [report.scale_window[1] for report in self.reports if report.scale_window]
        return min(tops, default=None)

    def describe(self) -> str:
        """What the user is told once it is kept."""
        sentences = ["halfstep repaired the model.", examination.in_a_line(self.reports[0])]
        for treatment, title in _TITLES.items():
            paths = [path for path in self.changes if self.changes[path] == treatment]
            if paths:
                sentences.append(f"{title} from now on: {_listed(paths)}.")
        share = min(report.float16_share or 0.0 for report in self.reports)
        sentences.append(f"{share:.0%} of the multiply-adds are still in float16.")
        return " ".join(sentences)


def _listed(paths: list[str]) -> str:
    text = printable(", ".join(paths[:_LAYERS_NAMED]))
    if len(paths) > _LAYERS_NAMED:
        text += f" and {len(paths) - _LAYERS_NAMED} more"
    return text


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
        before = self.plan.treatments
        changes = {path: new for path, new in plan.treatments.items() if new != before.get(path)}
        return Proposal(plan, changes, with_plans) if changes else None

    def keep(self, proposal: Proposal) -> None:
        """Note that the proposal was applied to the model, and worked."""
        self.plan = proposal.plan

    def resume(self, stored: Plan, repair: Callable[[Plan], object]) -> None:
        """Apply a checkpoint's plan. Repairs that were made after the checkpoint stay."""
        plan = stored | self.plan
        if plan.treatments != self.plan.treatments:
            repair(plan)
        self.plan = plan
