"""The report in a terminal."""

import io
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from halfstep._text import printable
from halfstep.diagnosis.findings import RISKS, TITLES
from halfstep.diagnosis.result import Result
from halfstep.diagnosis.summary import figures, plan_sections

_MOST_ROWS = 20
_PLAIN_WIDTH = 100
_BLANK_LINE = ""


def renderable(report: Result, fix: str | None = None) -> RenderableType:
    """The report in colour, for a Rich console. `fix` replaces its own advice."""
    return Group(
        _text(report.verdict, f"bold {_verdict_colour(report)}"),
        _text(fix or report.fix, "bold"),
        *_findings(report),
        *_plan(report),
        _BLANK_LINE,
        _figures_table(report),
        *(_text(note, "dim") for note in report.notes),
    )


def plain(report: Result) -> str:
    """The report with no colour and no trailing spaces."""
    out = io.StringIO()
    console = Console(file=out, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False)
    console.print(renderable(report))
    lines = [line.rstrip() for line in out.getvalue().splitlines()]
    return "\n".join(lines).rstrip()


def _verdict_colour(report: Result) -> str:
    if report.ok:
        return "green"
    return "yellow" if report.at_risk else "red"


def _findings(report: Result) -> Iterator[RenderableType]:
    if not report.findings:
        return
    yield _BLANK_LINE
    for finding in report.findings[:_MOST_ROWS]:
        colour = "yellow" if finding.kind in RISKS else "red"
        yield _text(TITLES[finding.kind], colour) + _text(f"  {finding.layer or ''}")
        yield _text(f"  {finding.detail}", "dim")
    yield from _rows_left_out(len(report.findings))


def _plan(report: Result) -> Iterator[RenderableType]:
    for heading, paths in plan_sections(report):
        yield _BLANK_LINE
        yield _text(heading, "bold")
        for path in paths[:_MOST_ROWS]:
            yield _text(f"  {path}")
        yield from _rows_left_out(len(paths))


def _rows_left_out(rows: int) -> Iterator[Text]:
    if rows > _MOST_ROWS:
        yield _text(f"... and {rows - _MOST_ROWS} more, in the JSON and HTML reports.", "dim")


def _figures_table(report: Result) -> Table:
    table = Table.grid(Column(), Column(), padding=(0, 2))
    for label, value in figures(report):
        table.add_row(_text(label), _text(value))
    return table


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style, overflow="fold")  # A plain str would be read as markup.
