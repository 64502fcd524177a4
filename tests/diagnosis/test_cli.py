import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from halfstep.cli import main

pytestmark = [pytest.mark.keras, pytest.mark.backends("jax", "torch")]

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def save(path, gain=1.0, loss="mse", last=None):
    def dense(name, gain):
        initializer = keras.initializers.Identity(gain)
        return layers.Dense(4, kernel_initializer=initializer, dtype="mixed_float16", name=name)

    model = keras.Sequential(
        [keras.Input((4,)), dense("up", gain), dense("down", 1 / gain), last or dense("last", 1.0)]
    )
    if loss:
        model.compile("sgd", loss)
    model.save(path)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save("good.keras")
    np.savez("batch.npz", x=X, y=X + 1)
    return lambda *args: (main(["diagnose", *args]), *capsys.readouterr())


@pytest.mark.costly("jax")
def test_findings_are_reported_and_repaired(run):
    save("bad.keras", 5e4)
    before = Path("bad.keras").read_bytes()
    status, out, _ = run(
        "bad.keras", "batch.npz", "--html", "r.html", "--json", "r.json", "--repair", "fixed.keras"
    )
    assert (status, out.splitlines()[0]) == (1, "Forward overflow in up.")
    assert json.loads(Path("r.json").read_text())["float32_layers"] == ["up", "down"]
    assert "Forward overflow in up" in Path("r.html").read_text()
    assert Path("bad.keras").read_bytes() == before
    assert json.loads(Path("r.json").read_text())["rescaled_layers"] == ["up", "down"]
    assert run("fixed.keras", "batch.npz", "--json", "fixed.json")[0] == 0
    assert json.loads(Path("fixed.json").read_text())["float16_share"] == 1


@pytest.mark.backends("jax")
@pytest.mark.costly("jax")
def test_the_installed_command(run):
    command = [Path(sys.executable).with_name("halfstep"), "diagnose", "good.keras", "batch.npz"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout[:7]) == (0, "Healthy")


def test_batches_as_people_save_them(run):
    def report(name):
        status, out, _ = run("good.keras", name)
        return status, out.rpartition("Inputs: ")[0]

    expected = report("batch.npz")
    np.savez("both.npz", y_train=X, x=X, y=X + 1)
    np.savez("positional.npz", X, X + 1)
    np.savez_compressed("wide.npz", Y=np.float64(X + 1), X=np.asfortranarray(X).astype(">f8"))
    np.savez("split.npz", x_train=X, y_train=X + 1, x_test=X[:2], y_test=X[:2], classes=["a", "b"])
    for name in ("positional.npz", "wide.npz", "split.npz", "both.npz"):
        assert report(name) == expected
    assert "Inputs: x. Targets: y. Not used: y_train." in run("good.keras", "both.npz")[1]


def test_several_inputs_go_by_name_and_a_loss_can_be_named(run):
    inputs = {name: keras.Input((4,), name=name) for name in ("left", "right")}
    keras.Model(inputs, layers.Dense(4)(inputs["left"] - inputs["right"])).save("two.keras")
    np.savez("two.npz", right=X, left=X, y=X * 0 + 3)
    status, out, _ = run("two.keras", "two.npz", "--loss", "mse")
    assert status == 0
    assert out.split("Loss in float32")[1].split()[0] == "9"


class Payload:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_bad_input_gets_one_line_and_status_2(run):
    Path("cut.keras").write_bytes(Path("good.keras").read_bytes()[:900])
    Path("link.keras").symlink_to("good.keras")
    save("lambda.keras", last=layers.Lambda(lambda x: x))
    save("bare.keras", loss=None)
    np.savez("pickle.npz", x=np.array([Payload()] * 8), y=X)
    np.savez("narrow.npz", x=X[:, :3], y=X)
    np.savez("short.npz", x=X, y=X[:5])
    np.savez("names.npz", pictures=X)
    np.savez("empty.npz", x=X[:0], y=X[:0])
    np.savez("four.npz", X, X, X, X)
    Path("old.h5").write_bytes(b"\x89HDF")
    np.save("plain.npy", X)
    for args, message in {
        "none.keras batch.npz": "no such file",
        "cut.keras batch.npz": "damaged",
        "batch.npz good.keras": "not a .keras model",
        "lambda.keras batch.npz": "cannot load",
        "bare.keras batch.npz": "--loss",
        "good.keras batch.npz --loss nonsense": "nonsense is not a Keras loss",
        "old.h5 batch.npz": "HDF5",
        "good.keras four.npz": "which is which",
        "good.keras plain.npy": "not an .npz",
        "good.keras pickle.npz": "allow_pickle",
        "good.keras narrow.npz": "does not fit",
        "good.keras short.npz": "x has 8, y has 5",
        "good.keras names.npz": "it holds: pictures",
        "good.keras empty.npz": "row for each example",
        "good.keras batch.npz --repair link.keras": "would overwrite good.keras",
        "good.keras batch.npz --json batch.npz": "would overwrite batch.npz",
        "good.keras batch.npz --json a --html a": "would overwrite a",
        "good.keras batch.npz --html missing/r.html": "folder that exists",
        "good.keras batch.npz --repair out.h5": "ends in .keras",
    }.items():
        status, out, err = run(*args.split())
        assert (status, out, err.count("\n")) == (2, "", 1), args
        assert message in err
    assert not Path("unpickled").exists()


def test_no_model_is_written_without_a_plan(run):
    np.savez("nan.npz", x=X * np.nan, y=X)
    status, out, _ = run("good.keras", "nan.npz", "--repair", "fixed.keras")
    assert (status, Path("fixed.keras").exists()) == (1, False)
    assert "Non-finite input" in out


@pytest.mark.parametrize("order", "CF")
def test_only_the_first_rows_are_read_and_that_is_said(run, order):
    x = np.concatenate([X, np.full((992, 4), np.nan, "float32")])
    np.savez_compressed(
        "long.npz", x=np.asarray(x, order=order), y=x + 1, sample_weights=x[:, 0] * 0 + 5
    )
    status, out, _ = run("good.keras", "long.npz", "--rows", "8")
    assert (status, out.split("Loss in float32")[1].split()[0]) == (0, "5")
    assert "first 8 of 1,000 rows" in out


def test_outputs_go_through_links_and_into_pipes(run):
    Path("link").symlink_to("target")
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert run("good.keras", "batch.npz", "--json", "pipe", "--html", "link")[0] == 0
        assert json.load(pipe)["ok"]
    assert Path("link").is_symlink()
    assert "Healthy" in Path("target").read_text()
