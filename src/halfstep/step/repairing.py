"""The repair that a diagnosis calls for. It knows nothing of optimizers and loss scales."""

from typing import NamedTuple

from halfstep._text import listed
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.diagnosis.report import Report
from halfstep.step import examination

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
                sentences.append(f"{title} from now on: {listed(paths)}.")
        share = min(report.float16_share or 0.0 for report in self.reports)
        sentences.append(f"{share:.0%} of the multiply-adds are still in float16.")
        return " ".join(sentences)


def propose(current: Plan, reports: list[Report]) -> Proposal | None:
    """The repair of a model that has the `current` plan, unless it would change nothing."""
    with_plans = [report for report in reports if report.float32_layers]
    plan = current
    for report in with_plans:
        plan = plan | report.plan()
    before = current.treatments
    changes = {path: new for path, new in plan.treatments.items() if new != before.get(path)}
    return Proposal(plan, changes, with_plans) if changes else None
