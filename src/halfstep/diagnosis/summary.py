"""Wording that the terminal and the page share."""

import math
from collections.abc import Iterator

from halfstep.diagnosis.result import Result


def figures(report: Result) -> Iterator[tuple[str, str]]:
    repaired = ", repaired" if report.float32_layers else ""
    losses = {
        "Loss in float32": report.float32_loss,
        "Loss in float16": report.float16_loss,
        "Loss in float16, repaired": report.repaired_loss,
    }
    yield from ((name, f"{loss:.6g}") for name, loss in losses.items() if loss is not None)
    if report.gradient_error is not None:
        yield f"Gradient error{repaired}", f"{report.gradient_error:.2%}"
    if report.output_error is not None:
        yield f"Output error{repaired}", f"{report.output_error:.2%}"
    if report.float16_share is not None:
        yield f"Multiply-adds in float16{repaired}", f"{report.float16_share:.0%}"
    if report.scale_window:
        low, high = (f"2**{math.log2(scale):.0f}" for scale in report.scale_window)
        yield f"Loss scales that work{repaired}", f"{low} to {high}"
    if report.batches:
        batches = f"{report.batches} batch{'es' * (report.batches > 1)}"
        yield "Tried", f"{batches}, in {' and '.join(report.modes)} mode"
