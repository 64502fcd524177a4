"""However a repaired model is kept, it gives float32's output, or its user is told how to."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
from support.versions import OFFLOADS_ON_A_CPU, needs
from support.ways import COLUMNS, cells

MANUAL = Path(__file__).parents[2] / "docs/saving.md"

# The heading of each group's rows in the manual, and the marks of its tests.
GROUPS = {
    "on_torch": ("PyTorch", []),
    "on_jax": ("JAX and Orbax", [pytest.mark.costly]),
    "on_transformers": ("Transformers and PEFT", [pytest.mark.costly]),
    "on_diffusers": ("diffusers", [pytest.mark.costly]),
    "on_lightning": ("Lightning", [pytest.mark.costly]),
    "on_keras": ("Keras", [pytest.mark.keras, pytest.mark.costly]),
    "on_keras_hub": ("keras-hub", [pytest.mark.keras, pytest.mark.costly]),
}
MARKS_OF_ROWS = {
    "`torch.export.save`": [needs("torch", "2.7", "it cannot save autocast before it")],
    "Offloading": [OFFLOADS_ON_A_CPU],
}
OPTIONAL = {"on_keras_hub": "keras_hub"}


def rows_in_manual(heading):
    """Each way's title, and whether its user is told."""
    section = MANUAL.read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| (.+?) \| (Stays|Told)\b", section, re.MULTILINE)
    return {title: outcome == "Told" for title, outcome in rows}


def marks_of(group):
    is_missing = group in OPTIONAL and importlib.util.find_spec(OPTIONAL[group]) is None
    return [*GROUPS[group][1], pytest.mark.skipif(is_missing, reason="Its library is missing")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Gives the folder of a group's cells, which are all run when it is first asked for."""
    roots = {}

    def of(group):
        if group not in roots:
            roots[group] = tmp_path_factory.mktemp(group)
            cells.run_all(group, roots[group])
        return roots[group]

    return of


def distance(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize(
    ("group", "title"),
    [
        pytest.param(group, title, marks=[*marks_of(group), *MARKS_OF_ROWS.get(title, [])])
        for group, (heading, _) in GROUPS.items()
        for title in rows_in_manual(heading)
    ],
)
def test_a_cell(results, group, title, column):
    in_group = cells.cells_of(group, results(group))
    [(way, _, folder)] = [cell for cell in in_group if (cell[0].title, cell[1]) == (title, column)]
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
    expected = way.subject.expected() if way.expected is None else way.expected(folder)
    assert distance(np.load(folder / "output.npy"), expected) < 0.02


@pytest.mark.parametrize("group", [pytest.param(name, marks=marks_of(name)) for name in GROUPS])
def test_the_manual_has_each_row_and_each_model_needs_its_repair(group):
    ways = cells.ways_of(group)
    assert rows_in_manual(GROUPS[group][0]) == {way.title: way.line is not None for way in ways}
    for subject in {way.subject for way in ways}:
        assert not distance(subject.output(subject.build()), subject.expected()) < 0.1
