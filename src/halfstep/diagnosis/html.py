"""The report as HTML, with no scripts and nothing to fetch."""

import math

import jinja2

from halfstep._text import printable
from halfstep.diagnosis.backward import HEADROOM
from halfstep.diagnosis.findings import TITLES
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.result import Result
from halfstep.diagnosis.summary import figures, plan_sections

# The chart's ends, as powers of two.
_LEFT = -32
_RIGHT = 28


def _position(size: float) -> float:
    """Where a size lies on the chart, in percent."""
    exponent = math.log2(size) if size > 0 else _LEFT
    exponent = min(max(exponent, _LEFT), _RIGHT)
    return round(100 * (exponent - _LEFT) / (_RIGHT - _LEFT), 1)


def _printable_if_text(value: object) -> object:
    """Markup that the template made is a subclass of `str`, and has to stay as it is."""
    return printable(value) if type(value) is str else value


def render(report: Result, whole_page: bool) -> str:
    """A page of its own if `whole_page`, and else a fragment for a notebook."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("halfstep.diagnosis", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable_if_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["position"] = _position
    # Gradients are drawn as a backward pass would hold them, at a scale that works.
    low, high = report.scale_window or (1.0, 1.0)
    scale = max(low, high / 2**HEADROOM)
    return environment.get_template("report.html").render(
        report=report,
        whole_page=whole_page,
        titles=TITLES,
        figures=list(figures(report)),
        plan_sections=list(plan_sections(report)),
        flagged={finding.layer for finding in report.findings},
        scale=scale,
        scale_exponent=round(math.log2(scale)),
        largest=FLOAT16_MAX,
    )
