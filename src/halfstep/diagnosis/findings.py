"""What can be found, and how each is put into words."""

import dataclasses
from collections.abc import Iterable, Iterator

from halfstep.diagnosis import lines
from halfstep.diagnosis.forward import Forward, Origin
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.trace import LOSS, Probe

TITLES = {
    "bad_input": "Non-finite input",
    "bad_weights": "Non-finite weights",
    "float16_weights": "float16 weights",
    "float32_fails": "Non-finite in float32 too",
    "no_gradient": "No gradient reaches the weights",
    "no_reference": "No float32 reference could be had",
    "overflow": "Forward overflow",
    "raises": "float16 raises an error",
    "rounded": "Whole numbers are rounded",
    "wrong_values": "Wrong values",
    "wrong_gradients": "Wrong gradients",
    "gradient_overflow": "Gradient overflow",
    "gradient_underflow": "Gradient underflow",
    "epsilon": "Epsilon is zero",
    "near_limit": "Close to the limit",
}

# Keeping layers in float32 cures none of these.
FIXES = {
    "bad_input": "Clean the data: replace or drop the NaN and inf values.",
    "bad_weights": "Go back to a checkpoint whose weights are finite.",
    "float16_weights": "Keep the weights in float32, and only compute in float16.",
    "float32_fails": (
        "This is not a float16 problem. Look there for a log, square root or division at zero, "
        "or for a run that has diverged."
    ),
    "no_gradient": (
        "The model cannot learn, in any dtype. Look in the loss for a detach, a stop_gradient, "
        "an argmax, or a trip through NumPy or Python numbers."
    ),
    "no_reference": (
        "Nothing was found, but that proves little. Take the half-precision arithmetic out of that "
        "layer, and diagnose again."
    ),
}

RISKS = ("near_limit", "epsilon")
"""These do no harm on the data that was tried."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong.

    Attributes:
        kind: What is wrong, such as "overflow".
        layer: The path of the layer, or `None` if the fault is in no layer.
        detail: The evidence, in a sentence.
    """

    kind: str
    layer: str | None
    detail: str


class Findings:
    """The first finding of each kind in each layer."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._found = probe, dict[tuple[str, str | None], Finding]()

    def __bool__(self) -> bool:
        return bool(self._found)

    def __iter__(self) -> Iterator[Finding]:
        failing = {layer for kind, layer in self._found if kind not in RISKS}
        return (f for f in self._found.values() if f.kind not in RISKS or f.layer not in failing)

    def add(self, kind: str, layer: str | None, detail: str) -> None:
        self._found.setdefault((kind, layer), Finding(kind, layer, detail))

    def extend(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.add(*dataclasses.astuple(finding))

    def _lines(self, path: str | None) -> Iterator[lines.Line]:
        layer = self._probe.layers.get(path or LOSS)
        return lines.of(layer.code if layer else self._probe.loss_code)

    def add_origin(self, origin: Origin, forward: Forward) -> None:
        if ("epsilon", origin.path) in self._found:  # That explains it.
            return
        detail = _describe(origin)
        if origin.kind == "raises" and (raised := forward.half.raised):
            at = f" at {raised.line}, `{raised.source}`" if raised.line else ""
            detail = f"It runs in float32. In float16 it stops{at}, with {raised.message}."
            own = [(raised.line or "", raised.source), *self._lines(origin.path)]
            detail += lines.mask_hint(own) * ("overflow" in raised.message)
        elif origin.kind != "near_limit" and max(origin.peak, origin.input_peak) <= FLOAT16_MAX:
            own = [origin.site[1:3]] if origin.site else [*self._lines(origin.path)]
            detail += lines.mask_hint(own)
        if self._probe.has_loss and not forward.half.training:
            detail += " This is in evaluation mode."
        self.add(origin.kind, origin.path, detail)

    def point_out_casts(self) -> None:
        """For when no plan works."""
        for key, finding in self._found.items():
            hint = lines.cast_hint(self._lines(finding.layer))
            self._found[key] = dataclasses.replace(finding, detail=finding.detail + hint)


def _describe(origin: Origin) -> str:
    peak, place = f"{origin.peak:.3g}", "The arithmetic between its layers"
    if origin.path == LOSS:
        place = "The arithmetic in the loss function"
    subject = place if origin.between else str(origin.site or "It")
    by_kind = {
        "near_limit": (
            f"Values reach {peak}, which is {origin.peak / FLOAT16_MAX:.0%} of float16's limit."
        ),
        "rounded": (
            f"{subject} casts whole numbers up to {origin.peak:.0f}, such as ids or positions, to "
            "float16, which rounds those above 2048. Keep them in an integer dtype, or repair the "
            "model."
        ),
        "wrong_values": (
            f"{subject} gives finite values that are far from float32's: something inside "
            "overflows, underflows, cancels or is rounded."
        ),
        "wrong_gradients": f"{subject} gives finite gradients that are far from float32's.",
        "gradient_overflow": "Gradients are inf or NaN in float16, even at a low loss scale.",
    }
    if origin.kind in by_kind:
        text = by_kind[origin.kind]
        return text if not origin.site or subject in text else f"{text} This is {subject}."
    if origin.site and origin.peak <= FLOAT16_MAX:
        return f"{subject} gives inf or NaN in float16 only" + (
            f": an operand reaches {origin.input_peak:.3g}."
            if origin.input_peak > FLOAT16_MAX
            else "."
        )
    if origin.site:
        return f"{subject} reaches {peak}; float16 ends at 65504."
    if origin.input_peak > FLOAT16_MAX:
        return f"Its input reaches {origin.input_peak:.3g}, which does not fit float16."
    if origin.peak > FLOAT16_MAX:
        return f"{place if origin.between else 'Its output'} reaches {peak}; float16 ends at 65504."
    if origin.between:
        return f"{place} gives inf or NaN in float16, from finite values."
    return f"The overflow is inside it: its output, up to {peak}, would fit float16."
