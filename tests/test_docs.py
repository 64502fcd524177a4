"""Runs the Python blocks of every page, top to bottom, and the examples."""

import importlib
import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.messages import FAILED_DIAGNOSIS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- backend: (\w+) -->\n)?```python\n(.*?)```", re.DOTALL)
MARKS = {
    "keras": [pytest.mark.keras, pytest.mark.costly],
    **dict.fromkeys(("jax", "lightning", "transformers"), pytest.mark.costly),
}


def python(*args, folder):
    result = subprocess.run(
        [sys.executable, *args], cwd=folder, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert not FAILED_DIAGNOSIS.search(result.stderr), result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.stem, []))
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
def test_python_blocks(page, tmp_path):
    if "import nnx" in page.read_text():
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind the newest JAX.
    backends = ("", os.environ["KERAS_BACKEND"])
    blocks = [code for backend, code in BLOCK.findall(page.read_text()) if backend in backends]
    (tmp_path / "page.py").write_text("\n".join(blocks))
    printed = python("page.py", folder=tmp_path)
    assert printed
    assert "applied_steps=0" not in printed  # A status is shown after training.
    if page.stem != "diagnose":  # That page is about a broken model.
        assert not re.search(r"\b(nan|inf)\b", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "name",
    [
        "halfstep",
        *(f"halfstep.{x}" for x in ("jax", "keras", "lightning", "torch", "transformers")),
    ],
)
def test_the_reference_lists_just_the_public_names(name):
    section = (ROOT / "docs/api.md").read_text().split(f"\n## `{name}`\n")[1].split("\n#")[0]
    assert set(re.findall(r"^\| `(\w+)", section, re.MULTILINE)) == set(
        importlib.import_module(name).__all__
    )


@pytest.mark.parametrize(
    "front_end", ["", ".jax", ".keras", ".lightning", ".torch", ".transformers"]
)
def test_the_reference_gives_each_argument(front_end):
    module = importlib.import_module(f"halfstep{front_end}")
    page = (ROOT / "docs/api.md").read_text()
    section = page.split(f"\n## `{module.__name__}`\n")[1].split("\n## ")[0]
    words = set(re.findall(r"\w+", section))
    for name in module.__all__:
        value = getattr(module, name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            arguments = {word for word in inspect.signature(value).parameters if word[0] != "_"}
            assert arguments - {"kwargs"} <= words, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "jax_trainer",
        "torch_trainer",
        "lightning_module",
        pytest.param("keras_fit", marks=pytest.mark.keras),
    ],
)
def test_the_guides_examples_learn(name, tmp_path):
    out = python(ROOT / f"examples/{name}.py", folder=tmp_path)
    assert float(out.split("final loss:")[1]) < 0.1
    assert name == "keras_fit" or "skipped_steps=0" in out


@pytest.mark.slow
@pytest.mark.every_version
def test_the_demo(tmp_path):
    out = python(ROOT / "examples/demo.py", "plot.png", "6", folder=tmp_path)
    rows = re.findall(
        r"^(float32|stock float16|halfstep) +([\d,]+|nan|inf) +\d+$", out, re.MULTILINE
    )
    losses = {name: float(loss.replace(",", "")) for name, loss in rows}
    assert losses["halfstep"] < 1.25 * losses["float32"]
    assert not losses["stock float16"] < 1.5 * losses["float32"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_sam_example_learns():
    import keras

    example = runpy.run_path(ROOT / "examples/sam_noisy_labels.py")
    try:
        assert example["accuracy"](0, 6, *example["WAYS"]["SAM float16"]) > 0.7
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.slow
def test_the_gan_example_learns(tmp_path):
    assert 2 < float(python(ROOT / "examples/keras_gan.py", folder=tmp_path).split()[-1]) < 4
