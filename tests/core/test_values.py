"""Stored formats, plans and patches."""

import json
import threading
import types

import numpy as np
import pytest

from halfstep._patching import Patch
from halfstep.core.formats import Format
from halfstep.diagnosis.plan import Plan

FORMAT = Format("The file", (lambda d: {"b": d["a"] + 1}, lambda d: {"c": d["b"] * 10}))


@pytest.mark.parametrize(
    "stored", [{"version": np.array(1), "a": 1}, {"version": 2, "b": 2}, FORMAT.write({"c": 20})]
)
def test_every_version_is_upgraded_to_the_present_one(stored):
    assert FORMAT.read(stored) == {"c": 20}


@pytest.mark.parametrize(("version", "advice"), [(4, "upgrade"), (0, "damaged"), ("1", "damaged")])
def test_other_versions_are_refused(version, advice):
    with pytest.raises(ValueError, match=f"The file has format version .*{advice}"):
        FORMAT.read({"version": version})


def structure(*names):
    return tuple(zip(names, ("Dense", "Norm", "Dense"), strict=True))


def test_plans_merge_alike_in_either_order_and_survive_json():
    a, b = Plan(("z",), structure("z", "y", "x")), Plan(("x", "z"), structure("z", "y", "x"))
    assert a | b == b | a == Plan.from_dict(json.loads(json.dumps((a | b).to_dict())))
    assert (a | b).layers == ("z", "x")


def test_a_plan_finds_its_place_under_other_automatic_names_only():
    plan = Plan(("dense_1",), structure("dense", "norm", "dense_1"))
    assert plan.located_in(structure("dense_2", "norm_1", "dense_3")).layers == ("dense_3",)
    with pytest.raises(ValueError, match="no Dense at 'dense_1'"):
        plan.located_in((("dense_1", "Conv"),))


def test_a_patch_is_seen_only_by_its_thread_and_outlives_another_that_ends_first():
    owner = types.SimpleNamespace(call=lambda: "original")
    original, patch, seen = owner.call, Patch(owner, "call"), []
    entered, left = threading.Event(), threading.Event()

    def other():
        seen.append(owner.call())
        with patch.through(lambda call: f"other {call()}"):
            entered.set()
            left.wait(10)
            seen.append(owner.call())

    with patch.through(lambda call: f"main {call()}"):
        (thread := threading.Thread(target=other)).start()
        entered.wait(10)
        seen.append(owner.call())
    left.set()
    thread.join(10)
    assert seen == ["original", "main original", "other original"]
    assert owner.call is original


def test_merged_plans_take_the_stronger_treatment():
    rescaled = Plan(("x", "y"), rescaled_layers=("x", "y"))
    wide = Plan(("y", "z"))
    assert rescaled | wide == wide | rescaled == Plan(("x", "y", "z"), rescaled_layers=("x",))


@pytest.mark.parametrize(("rescaled", "version"), [((), 1), (("x",), 2)])
def test_a_plan_is_stored_in_the_oldest_format_that_holds_it(rescaled, version):
    plan = Plan(("x", "y"), structure("x", "y", "z"), rescaled)
    assert plan.to_dict()["version"] == version
    assert Plan.from_dict(plan.to_dict()) == plan
