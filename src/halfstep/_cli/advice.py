"""The lines that a user of a Transformers model should write, after a diagnosis."""

import json
from typing import NamedTuple

from halfstep.diagnosis.report import Report

SEE_THE_END = "The lines that repair it are at the end."

_TO_TRAIN = [
    "To train it in float16, add this line. Load it with dtype=torch.float32, unless you train "
    "only adapters.",
    "  halfstep.transformers.prepare(trainer, heal=True)",
]


class Circumstances(NamedTuple):
    """What the advice depends on, besides the report."""

    carries_a_plan: bool
    full_range_works: bool  # It was seen to, for a model that needs a repair.
    report_file: str | None


def lines_to_add(report: Report, known: Circumstances) -> str:
    """What to write to run the model in float16, and to train it."""
    lines = []
    if known.carries_a_plan:
        lines.append("It carries a plan, and was tried with that. After loading it, add:")
        lines.append("  model = halfstep.repair(model)")
    if known.full_range_works:
        lines.append("To run it in float16, load it with dtype=torch.float16, and add:")
        lines.append("  model = halfstep.full_range(model)")
    if report.float32_layers:
        lines += _to_apply_the_plan(known)
    if report.ok or report.float32_layers or known.full_range_works:
        lines += _TO_TRAIN
    return "\n".join(["", *lines])


def _to_apply_the_plan(known: Circumstances) -> list[str]:
    opening = "To run it in float16, load it with dtype=torch.float16,"
    if known.full_range_works:
        opening = "Or, for more speed, load it in the same way,"
    if known.report_file is None:
        opening += " write its plan with --json report.json,"
    file = json.dumps(known.report_file or "report.json")
    return [f"{opening} and add:", f"  model = halfstep.repair(model, {file})"]
