"""The report in a terminal."""

import io

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from halfstep._text import printable
from halfstep.diagnosis.findings import RISKS, TITLES
from halfstep.diagnosis.result import Result
from halfstep.diagnosis.summary import figures

_MOST_ROWS = 20


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style, overflow="fold")  # A plain str would be read as markup.


def _rest(count: int) -> list[Text]:
    more = count - _MOST_ROWS
    return [_text(f"... and {more} more, in the JSON and HTML reports.", "dim")] * (more > 0)


def renderable(report: Result) -> RenderableType:
    parts: list[RenderableType] = [
        _text(
            report.verdict,
            f"bold {'green' if report.ok else 'yellow' if report.at_risk else 'red'}",
        ),
        _text(report.fix, "bold"),
    ]
    if report.findings:
        parts.append("")
    for finding in report.findings[:_MOST_ROWS]:
        style = "yellow" if finding.kind in RISKS else "red"
        parts.append(_text(TITLES[finding.kind], style) + _text(f"  {finding.layer or ''}"))
        parts.append(_text(f"  {finding.detail}", "dim"))
    parts += _rest(len(report.findings))
    if report.float32_layers:
        parts += ["", _text("Layers to keep in float32", "bold")]
        parts += [_text(f"  {path}") for path in report.float32_layers[:_MOST_ROWS]]
        parts += _rest(len(report.float32_layers))
    table = Table.grid(Column(), Column(), padding=(0, 2))
    for row in figures(report):
        table.add_row(*map(_text, row))
    return Group(*parts, "", table, *(_text(note, "dim") for note in report.notes))


def plain(report: Result) -> str:
    out = io.StringIO()
    Console(file=out, width=100, color_system=None, force_jupyter=False).print(renderable(report))
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines()).rstrip()
