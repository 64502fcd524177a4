"""Wording that the terminal and the page share."""

import math
from collections.abc import Iterator

from halfstep.diagnosis.result import Result


def figures(report: Result) -> Iterator[tuple[str, str]]:
    """The label and the text of each figure that the report has."""
    repaired = ", repaired" if report.float32_layers else ""
    rows = [
        ("Loss in float32", report.float32_loss, ".6g"),
        ("Loss in float16", report.float16_loss, ".6g"),
        ("Loss in float16, repaired", report.repaired_loss, ".6g"),
        (f"Gradient error{repaired}", report.gradient_error, ".2%"),
        (f"Output error{repaired}", report.output_error, ".2%"),
        (f"Multiply-adds in float16{repaired}", report.float16_share, ".0%"),
    ]
    for label, value, number_format in rows:
        if value is not None:
            yield label, format(value, number_format)
    if report.scale_window:
        low, high = map(math.log2, report.scale_window)
        yield f"Loss scales that work{repaired}", f"2**{low:.0f} to 2**{high:.0f}"
    if report.batches:
        noun = "batch" if report.batches == 1 else "batches"
        modes = " and ".join(report.modes)
        yield "Tried", f"{report.batches} {noun}, in {modes} mode"


def plan_sections(report: Result) -> Iterator[tuple[str, list[str]]]:
    """The heading and the layers of each treatment that the plan uses."""
    rescaled = set(report.rescaled_layers)
    wide = [path for path in report.float32_layers if path not in rescaled]
    if rescaled:
        yield "Layers to rescale, whose products stay in float16", report.rescaled_layers
    if wide:
        yield "Layers to keep in float32", wide
