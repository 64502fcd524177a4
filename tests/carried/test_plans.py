"""`Plan` as users handle it, and as it may come from a file that someone else wrote."""

import json
import zlib

import numpy as np
import pytest
from support.stored import FIXTURES
from support.ways.on_torch import PLAIN, Net

from halfstep import Plan, Report, plan_of, repair
from halfstep.step import records

PLAN = Plan(["net.0", "net.1"], rescaled_layers=["net.1"])
ESCAPE = "\x1b[2J"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_goes_through_json_and_a_file(encoding, tmp_path):
    plan = plan_of(repair(Net(), PLAN))
    assert (plan.layers, plan.rescaled_layers) == (("net.0", "net.1"), ("net.1",))
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(json.loads(plan.to_json()), indent=1), encoding, newline="\r\n")
    assert Plan.from_json(path.read_bytes()) == plan == plan_of(repair(Net(), path))
    np.testing.assert_allclose(PLAIN.output(repair(Net(), str(path))), PLAIN.expected(), atol=0.01)


def test_a_model_with_no_repair_has_an_empty_plan_and_may_be_let_through():
    model = Net()
    assert plan_of(model).layers == ()
    assert repair(model, missing_ok=True) is model
    assert "forward" not in vars(model)
    with pytest.raises(ValueError, match=r"carries no plan.*missing_ok=True"):
        repair(model)


def stored(**entries):
    return json.dumps(
        {"version": 2, "layers": [], "structure": [], "rescaled_layers": []} | entries
    )


MALFORMED = {
    "nothing": ("", "not JSON"),
    "cut off": (stored()[:-9], "not JSON"),
    "nested deeply": ("[" * 100_000, "not JSON"),
    "not text": (b"\x80\x04\x95", "not JSON"),
    "a list": ("[1]", "must be an object"),
    "no version": ('{"layers": []}', "format version None"),
    "a later version": (stored(version=99), "upgrade halfstep"),
    "a huge version": (stored(version=10**400), "upgrade halfstep"),
    "an odd version": (stored(version=[ESCAPE] * 999), "damaged"),
    "no layers": ('{"version": 1, "structure": []}', "must have `layers`"),
    "one name": (stored(layers=ESCAPE), "`layers` must be a list"),
    "a number": (stored(layers=[1]), "must hold names"),
    "a long name": (stored(layers=[ESCAPE * 999]), "at most 1,000 characters"),
    "many layers": (stored(layers=["a"] * 200_001), "at most 200,000 entries"),
    "many bytes": (" " * (2**25 + 1), "at most 33,554,432"),
    "no pairs": (stored(structure=["ab"]), "must hold pairs"),
    "a stray": (stored(rescaled_layers=[ESCAPE]), "must be in `layers`"),
    "a report": ((FIXTURES / "report_v2.json").read_text(), "This is a report"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_plan_is_refused_briefly_and_clearly(name):
    text, message = MALFORMED[name]
    with pytest.raises(ValueError, match=message) as caught:
        Plan.from_json(text)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    "plan",
    [Plan([ESCAPE]), Plan(["x"], [("x", ESCAPE)]), Plan([ESCAPE], [(ESCAPE, "Linear")])],
)
def test_the_names_in_a_plan_for_another_model_stay_text(plan):
    with pytest.raises(ValueError, match=r"has no ") as caught:
        repair(Net(), plan)
    assert str(caught.value).isprintable()


def test_a_plan_with_a_great_many_possible_places_is_refused_at_once():
    names = [f"part{index}" for index in range(50_000)]
    plan = Plan(["<model>", *names], [("<model>", "Other"), *[(name, "Net") for name in names]])
    with pytest.raises(ValueError, match="for another model"):
        repair(Net(), plan)


def test_a_plans_text_is_not_taken_for_a_path():
    with pytest.raises(FileNotFoundError, match=r"Plan\.from_json"):
        repair(Net(), Plan(["layer"] + [f"other{index}" for index in range(99)]).to_json())


@pytest.mark.parametrize("content", [b"[]", b"{", b'{"a": "' + b" " * 2**25 + b'"}'], ids=len)
def test_a_record_in_a_checkpoint_that_is_damaged_or_unpacks_to_too_much(content):
    with pytest.raises(ValueError, match="damaged"):
        records.from_bytes(np.frombuffer(zlib.compress(content), np.uint8))


def test_a_report_gives_its_paths_in_a_model_with_other_names():
    report = Report.from_json((FIXTURES / "report_v2.json").read_text())
    renamed = [(f"new {path}", kind) for path, kind in report.structure]
    assert report.plan_for(renamed) == [f"new {path}" for path in report.float32_layers] != []
