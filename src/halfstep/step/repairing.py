"""The repairs to try, in their order. This knows nothing of optimizers and loss scales."""

from collections.abc import Iterator
from typing import NamedTuple

from halfstep._text import listed
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.diagnosis.report import Report
from halfstep.step import examination
from halfstep.step.examination import Diagnoses
from halfstep.step.repeatable import RepeatableCall

MAY_TAKE_MINUTES = "The model is being diagnosed, which can take minutes."

SEARCH_AFTER = frozenset({0, *(4**power for power in range(16))})
"""Once no repair has worked, the next searches are made after 1, 4, 16, ... float32 passes."""

_TITLES = {Treatment.RESCALED: "Rescaled", Treatment.FLOAT32: "Kept in float32"}
_REPAIRED = "halfstep repaired the model."


class Proposal(NamedTuple):
    """A repair that has not been kept yet."""

    plan: Plan  # With the layers of all earlier repairs.
    description: str  # What the user is told once it is kept.
    highest_scale: float | None = None  # At which the repaired model's gradients fit in float16.


def proposals(call: RepeatableCall, diagnoses: Diagnoses) -> Iterator[Proposal]:
    """The plan that was found, and then `full_range`. Neither comes if it would change nothing."""
    planned = propose(call.plan(), diagnoses.reports)
    if planned is not None:
        yield planned
    whole = propose_full_range(call, diagnoses, had_plan=planned is not None)
    if whole is not None:
        yield whole


def propose(current: Plan, reports: list[Report]) -> Proposal | None:
    """The repair of a model that has the `current` plan, unless it would change nothing."""
    with_plans = [report for report in reports if report.float32_layers]
    plan = current
    for report in with_plans:
        plan = plan | report.plan()
    before = current.treatments
    changes = {path: new for path, new in plan.treatments.items() if new != before.get(path)}
    if not changes:
        return None
    tops = [report.scale_window[1] for report in with_plans if report.scale_window]
    return Proposal(plan, _describe(changes, with_plans), min(tops, default=None))


def _describe(changes: dict[str, Treatment], reports: list[Report]) -> str:
    sentences = [_REPAIRED, examination.in_a_line(reports[0])]
    for treatment, title in _TITLES.items():
        paths = [path for path in changes if changes[path] == treatment]
        if paths:
            sentences.append(f"{title} from now on: {listed(paths)}.")
    share = min(report.float16_share or 0.0 for report in reports)
    sentences.append(f"{share:.0%} of the multiply-adds are still in float16.")
    return " ".join(sentences)


def propose_full_range(
    call: RepeatableCall, diagnoses: Diagnoses, had_plan: bool = False
) -> Proposal | None:
    """The repair that needs no diagnosis, unless the model has it already."""
    plan = call.plan_with_full_range()
    if not diagnoses.is_float16 or plan.treatments == call.plan().treatments:
        return None
    if diagnoses.error:
        why = f"halfstep could not diagnose the batch, because of this error:\n{diagnoses.error}\n"
    elif had_plan:
        why = "The plan that the diagnosis found was not enough. "
    elif diagnoses.reports:
        why = f"{examination.in_a_line(diagnoses.reports[0])} The diagnosis found no plan. "
    else:
        why = "The diagnosis found no layer at fault, and so no plan. "
    done = (
        "So all of the model is rescaled from now on, as by halfstep.full_range. Its products "
        "stay in float16."
    )
    return Proposal(plan, f"{_REPAIRED} {why}{done}")
