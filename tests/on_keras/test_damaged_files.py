"""A downloaded Keras file may be damaged, or made to mislead. The error is clear, and is text."""

import json
import zipfile
import zlib

import h5py
import keras
import numpy as np
import pytest
from support.ways.on_keras import FUNCTIONAL, SUBCLASSED, X

import halfstep.keras
from halfstep.cli import main

pytestmark = pytest.mark.keras

ESCAPE = "\x1b[2J"
PLAN = "halfstep_plan/vars/plan"
SCALER = "optimizer/halfstep_state/vars"


def edited(model, folder, edit):
    """The path of the model's file, with its config edited."""
    model.save(folder / "good.keras")
    path = folder / "bad.keras"
    with zipfile.ZipFile(folder / "good.keras") as good, zipfile.ZipFile(path, "w") as bad:
        for name in good.namelist():
            content = good.read(name)
            if name == "config.json":
                config = json.loads(content)
                edit(config["config"])
                content = json.dumps(config)
            bad.writestr(name, content)
    return path


def assert_refused(action, words):
    """Keras may wrap an error in a `TypeError` of its own."""
    with pytest.raises((ValueError, TypeError), match=words) as caught:
        action()
    assert ESCAPE not in str(caught.value)


def assert_the_command_refuses(path, words, capsys):
    np.savez(path.with_name("batch.npz"), x=X, y=X)
    assert main(["diagnose", str(path), str(path.with_name("batch.npz")), "--loss", "mse"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert line.isprintable()


@pytest.mark.parametrize(
    "mark",
    [
        ESCAPE,
        None,
        {"version": 1},
        {"version": 1, "treatment": ESCAPE, "variable_dtype": "float32"},
        {"version": 1, "treatment": ["rescaled"], "variable_dtype": "float32"},
        {"version": 1, "treatment": "rescaled", "variable_dtype": ESCAPE * 10_000},
    ],
    ids=range(6),
)
def test_a_malformed_treatment(mark, tmp_path, capsys):
    def edit(config):
        config["layers"][1]["config"]["dtype"]["halfstep"] = mark

    path = edited(halfstep.full_range(FUNCTIONAL.build()), tmp_path, edit)
    assert_refused(lambda: keras.saving.load_model(path), "treatment is malformed")
    assert_the_command_refuses(path, "treatment is malformed", capsys)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"precision": ESCAPE}, "is malformed"),
        ({"precision": [[]] * 200_001}, "at most 200,000"),
        ({"precision": [[ESCAPE, True, "rescaled"]] * 5}, "is malformed"),
        ({"precision": [["float32", True, ESCAPE]] * 5}, "is malformed"),
        ({"precision": [["float32", True, "rescaled"]]}, "saved with 1 layers, and now has 5"),
        ({"version": 1, "precision": [7]}, "is malformed"),
        ({"layer": ESCAPE}, "is malformed"),
        ({"layer": {}}, "is malformed"),
    ],
    ids=range(8),
)
def test_a_malformed_repaired_layer(entries, words, tmp_path, capsys):
    model = halfstep.full_range(SUBCLASSED.build())
    path = edited(model, tmp_path, lambda config: config.update(entries))
    assert_refused(lambda: keras.saving.load_model(path), words)
    assert_the_command_refuses(path, words, capsys)


def packed(text):
    return np.frombuffer(zlib.compress(text.encode()), np.uint8)


def weights_with(model, folder, name, value):
    path = folder / "model.weights.h5"
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        del file[name]
        if value is not None:
            file[name] = value
    return path


@pytest.mark.parametrize(
    "make_plan",
    [
        lambda: np.zeros(3, np.uint8),
        lambda: ESCAPE,
        lambda: packed("[]"),
        lambda: packed("[" * 100_000),
        lambda: packed(" " * 2**25 + "{}"),
        lambda: packed(json.dumps({"version": 1, "layers": ESCAPE, "structure": []})),
        lambda: packed(json.dumps({"version": ESCAPE})),
    ],
    ids=range(7),
)
def test_a_malformed_plan_in_a_weights_file(make_plan, tmp_path):
    path = weights_with(halfstep.full_range(FUNCTIONAL.build()), tmp_path, PLAN, make_plan())
    assert_refused(lambda: FUNCTIONAL.build().load_weights(path), "plan in this weights file")
    FUNCTIONAL.build("float32").load_weights(path)  # As the error says.


def test_a_plan_that_names_a_missing_layer_is_spelt_out_in_the_warning(tmp_path):
    plan = packed(halfstep.Plan((ESCAPE, "second")).to_json())
    path = weights_with(halfstep.full_range(FUNCTIONAL.build()), tmp_path, PLAN, plan)
    model = FUNCTIONAL.build()
    with pytest.warns(RuntimeWarning, match=r"names \\x1b\[2J, which this model lacks"):
        model.load_weights(path)
    assert halfstep.plan_of(model).layers == ("second",)


@pytest.mark.parametrize(
    ("name", "value"),
    [("scale", None), ("scale", [1.0, 2.0]), ("calm", ESCAPE), ("seeds", 3), ("version", [1, 2])],
)
def test_a_malformed_scaler(name, value, tmp_path):
    model = FUNCTIONAL.build()
    model.compile("sgd", "mse")
    halfstep.keras.prepare(model).optimizer.build(model.trainable_variables)
    path = weights_with(model, tmp_path, f"{SCALER}/{name}", value)
    assert_refused(lambda: model.load_weights(path), f"loss scaler is malformed: `{name}`")


@pytest.mark.parametrize(
    "entries", [{"rule": {"name": ESCAPE}}, {"rule": [1]}, {"prepared": {"sam": {ESCAPE: 1}}}]
)
def test_malformed_settings_of_the_optimizer(entries):
    config = halfstep.keras.LossScaleOptimizer("sgd").get_config() | entries
    assert_refused(
        lambda: halfstep.keras.LossScaleOptimizer.from_config(config), "config is malformed"
    )


def test_a_file_whose_directory_is_damaged(tmp_path, capsys):
    path = tmp_path / "model.keras"
    FUNCTIONAL.build().save(path)
    path.write_bytes(path.read_bytes().replace(b"PK\x01\x02", b"PK\x01\x00"))
    assert_the_command_refuses(path, "is damaged", capsys)
