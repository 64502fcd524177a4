"""The lines that a user of a Transformers model should add, after a diagnosis."""

from halfstep.diagnosis.report import Report

_TO_TRAIN = "  halfstep.transformers.prepare(trainer, heal=True)"
_FULL_RANGE = "  model = halfstep.full_range(model)"
_CARRIED = "  model = halfstep.repair(model)"
_FROM_REPORT = '  model = halfstep.repair(model, "report.json")'


def lines_to_add(report: Report, carries_a_plan: bool, full_range_works: bool) -> str:
    """What to write to run the model in float16, and to train it. Each was seen to work."""
    lines = []
    if carries_a_plan:
        lines += ["It carries a plan, and was tried with that. After loading it, add:", _CARRIED]
    if full_range_works:
        lines += ["To run it in float16, add this after loading it:", _FULL_RANGE]
    if report.float32_layers:
        opening = "Or, for more speed," if full_range_works else "To run it in float16,"
        lines += [f"{opening} write the plan with --json report.json, and add:", _FROM_REPORT]
    if report.ok or report.float32_layers or full_range_works:
        lines += ["To train it in float16, add:", _TO_TRAIN]
    return "\n".join(["", *lines])
