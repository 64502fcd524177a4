"""Collects the findings of one diagnosis, and puts their evidence into words."""

import dataclasses
from collections.abc import Iterable, Iterator

from halfstep.diagnosis import hints, lines
from halfstep.diagnosis.comparison import Origin, TraceComparison
from halfstep.diagnosis.findings import RISKS, Finding
from halfstep.diagnosis.lines import Line
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.trace import LOSS, Probe, Raised

_KINDS_THAT_ZEROS_CAUSE = ("overflow", "wrong_values", "wrong_gradients", "gradient_overflow")
_RECIPROCALS = ("div", "integer_pow", "pow", "rsqrt")  # A tiny constant makes these large.


class FindingLog:
    """The first finding of each kind in each layer. It is false while it is empty."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._found: dict[tuple[str, str | None], Finding] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def __iter__(self) -> Iterator[Finding]:
        """The findings, less the mere risks in layers that fail outright."""
        failing = {layer for kind, layer in self._found if kind not in RISKS}
        for finding in self._found.values():
            if finding.kind not in RISKS or finding.layer not in failing:
                yield finding

    def add(self, kind: str, layer: str | None, detail: str) -> None:
        self._found.setdefault((kind, layer), Finding(kind, layer, detail))

    def extend(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.add(finding.kind, finding.layer, finding.detail)

    def add_origin(self, origin: Origin, comparison: TraceComparison) -> None:
        """Add the finding for a place where trouble starts."""
        if ("epsilon", origin.path) in self._found:  # That explains it.
            return
        raised = comparison.half.raised
        if origin.kind == "raises" and raised:
            detail = self._describe_exception(origin, raised)
        else:
            zero_hint = self._zero_hint(origin, comparison)
            detail = _describe(origin, bool(zero_hint)) + self._mask_hint(origin) + zero_hint
        if self._probe.has_loss and not comparison.half.training:
            detail += " This is in evaluation mode."
        self.add(origin.kind, origin.path, detail)

    def point_out_casts(self) -> None:
        """For when no plan works: add any cast to float16 that is written in a layer's code."""
        for key, finding in self._found.items():
            hint = hints.for_cast(self._lines_of(finding.layer))
            self._found[key] = dataclasses.replace(finding, detail=finding.detail + hint)

    def _describe_exception(self, origin: Origin, raised: Raised) -> str:
        where = f" at {raised.line}, `{raised.source}`" if raised.line else ""
        detail = f"It runs in float32. In float16 it stops{where}, with {raised.message}."
        if "overflow" in raised.message:
            raising_line = Line(raised.line or "", raised.source)
            detail += hints.for_mask([raising_line, *self._lines_of(origin.path)])
        return detail

    def _mask_hint(self, origin: Origin) -> str:
        """A mask's constant may be the cause, if no value that was seen is too large."""
        if origin.kind == "near_limit" or max(origin.peak, origin.input_peak) > FLOAT16_MAX:
            return ""
        if origin.site:
            return hints.for_mask([Line(origin.site.line, origin.site.source)])
        return hints.for_mask(self._lines_of(origin.path))

    def _zero_hint(self, origin: Origin, comparison: TraceComparison) -> str:
        """So may a constant that is to keep a log, a root or a divisor away from zero."""
        if origin.kind not in _KINDS_THAT_ZEROS_CAUSE:
            return ""
        divides = origin.site is not None and origin.site.operation in _RECIPROCALS
        if origin.input_peak > FLOAT16_MAX or (origin.peak > FLOAT16_MAX and not divides):
            return ""
        if origin.site:
            code = self._probe.loss_code
            near = [Line(site.line, site.source) for site in comparison.sites_up_to(origin)]
        else:
            code = self._code_of(origin.path)
            # A default may have been overridden. The layer's setting shows what it is.
            near = [line for line in lines.of(code) if not line.code.startswith("def ")]
        layer = self._probe.layers.get(origin.path)
        return (
            hints.for_epsilon(near)
            or hints.for_named_epsilon(near, lines.numbers_in_reach(code))
            or hints.for_setting(layer.epsilon if layer else None)
        )

    def _lines_of(self, path: str | None) -> Iterator[Line]:
        return lines.of(self._code_of(path))

    def _code_of(self, path: str | None) -> object:
        """The user's code for that layer, or else for the loss."""
        layer = self._probe.layers.get(path or LOSS)
        return layer.code if layer else self._probe.loss_code


def _describe(origin: Origin, has_tiny_constant: bool) -> str:
    """The evidence for an origin, in a sentence or two."""
    subject = _subject(origin)
    if origin.kind == "near_limit":
        share = origin.peak / FLOAT16_MAX
        text = f"Values reach {origin.peak:.3g}, which is {share:.0%} of float16's limit."
    elif origin.kind == "rounded":
        text = (
            f"{subject} casts whole numbers up to {origin.peak:.0f}, such as ids or positions, to "
            "float16, which rounds those above 2048. Keep them in an integer dtype, or repair the "
            "model."
        )
    elif origin.kind == "wrong_values":
        text = (
            f"{subject} gives finite values that are far from float32's: something inside "
            "overflows, underflows, cancels or is rounded."
        )
    elif origin.kind == "wrong_gradients":
        text = f"{subject} gives finite gradients that are far from float32's."
    elif origin.kind == "gradient_overflow":
        text = "Gradients are inf or NaN in float16, even at a low loss scale."
    elif origin.site:
        text = _describe_overflow_of_operation(origin)
    else:
        text = _describe_overflow_of_layer(origin, has_tiny_constant)
    if origin.site and subject not in text:
        text += f" This is {subject}."
    return text


def _subject(origin: Origin) -> str:
    """What a sentence calls the place."""
    if origin.path == LOSS:
        return "The arithmetic in the loss function"
    if origin.between:
        return "The arithmetic between its layers"
    return str(origin.site) if origin.site else "It"


def _describe_overflow_of_operation(origin: Origin) -> str:
    subject = _subject(origin)
    if origin.peak > FLOAT16_MAX:
        return f"{subject} reaches {origin.peak:.3g}; float16 ends at 65504."
    text = f"{subject} gives inf or NaN in float16 only"
    if origin.input_peak > FLOAT16_MAX:
        return f"{text}: an operand reaches {origin.input_peak:.3g}."
    return f"{text}."


def _describe_overflow_of_layer(origin: Origin, has_tiny_constant: bool) -> str:
    if origin.input_peak > FLOAT16_MAX:
        return f"Its input reaches {origin.input_peak:.3g}, which does not fit float16."
    if origin.peak > FLOAT16_MAX:
        subject = _subject(origin) if origin.between else "Its output"
        return f"{subject} reaches {origin.peak:.3g}; float16 ends at 65504."
    if origin.between or has_tiny_constant:
        return f"{_subject(origin)} gives inf or NaN in float16, from finite values."
    return f"The overflow is inside it: its output, up to {origin.peak:.3g}, would fit float16."
