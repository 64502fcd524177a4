import html.parser
import io
import json
import re
from pathlib import Path

import pytest
from rich.console import Console

from halfstep import Report

FIXTURE = Path(__file__).parents[1] / "fixtures/report_v1.json"
HOSTILE = '<script>alert(1)</script>"[bold red]\x1b[2J:smile:'


def test_format_1_opens_whole():
    saved = json.loads(FIXTURE.read_text())
    report = Report.from_json(FIXTURE.read_text())
    assert (report.ok, report.culprits, report.float32_layers) == (False, ["1"], ["1", "2", "3"])
    again = json.loads(report.to_json())
    assert all(again[key] == saved[key] for key in saved.keys() - {"version", "verdict", "fix"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    text = FIXTURE.read_text().replace("\n", "\r\n")
    assert Report.from_json(text.encode(encoding)).float32_layers == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a halfstep"),
        ("[]", "not a halfstep"),
        ("{}", "no 'version'"),
        ('{"version": 4}', "upgrade"),
    ],
)
def test_other_json_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Report.from_json(text)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_a_layers_name_stays_text_everywhere():
    report = Report.from_json(FIXTURE.read_text().replace('"1"', json.dumps(HOSTILE)))
    shown, terminal = HOSTILE.replace("\x1b", "\\x1b"), io.StringIO()
    Console(file=terminal, width=200).print(report)
    for source in (report.to_html(), report._repr_html_()):
        assert "script" not in Page(source).tags
        assert shown in Page(source).text
    assert shown in terminal.getvalue()
    assert shown in str(report)


def test_the_page_stands_alone_and_leads_with_verdict_and_fix():
    report = Report.from_json(FIXTURE.read_text())
    source = report.to_html()
    body = Page(source[source.index("</style>") :])
    assert body.text.strip().startswith(f"{report.verdict}\n{report.fix}")
    assert body.tags.count("i") == 2 * len(report.layers)
    assert not re.search(r"https?:|src=|href=|url\(", source)
