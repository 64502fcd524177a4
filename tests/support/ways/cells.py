"""Takes a model through each cell of the table, as a user who does what the warnings say.

`python -m support.ways.cells GROUP FOLDER` is the new process, which loads all that was saved.
"""

import contextlib
import importlib
import json
import os
import pathlib
import re
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

from support.ways import COLUMNS

TESTS = Path(__file__).parents[2]


def ways_of(group):
    return importlib.import_module(f"support.ways.{group}").WAYS


def cells_of(group, root):
    for index, way in enumerate(ways_of(group)):
        for column in COLUMNS:
            yield way, column, root / f"{index}-{column}"


@contextlib.contextmanager
def failure_kept_in(folder):
    """So that one cell's error fails that cell's test alone."""
    try:
        yield
    except Exception:
        (folder / "error.txt").write_text(traceback.format_exc())


def code_in(caught):
    """The lines in backticks that halfstep's warnings give, each once."""
    texts = [str(warning.message) for warning in caught if "halfstep" in str(warning.message)]
    return list(dict.fromkeys(code for text in texts for code in re.findall("`([^`]+)`", text)))


def lines_in(caught):
    return [code for code in code_in(caught) if re.match(r"\w+ = |import halfstep", code)]


def follow(line, way, model, folder):
    """Run a line in the folder, and return the model that it leaves."""
    scope = {"halfstep": importlib.import_module("halfstep"), "pathlib": pathlib}
    scope |= vars(way.subject) | {way.subject.name: model}
    with contextlib.chdir(folder):
        exec(line, scope)
    return scope[way.subject.name]


def finish(way, model, folder):
    """Do what the user was told, if anything, and keep the model's output."""
    line = json.loads((folder / "line.json").read_text())
    if line is not None and line.startswith("import "):
        exec(line, {})
        model = way.load(folder)
    elif line is not None:
        model = follow(line, way, model, folder)
    np.save(folder / "output.npy", way.subject.output(model))


def save(way, column, folder):
    model = way.subject.repaired(column)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = way.save(model, folder)
    for code in code_in(caught):
        if code.startswith("pathlib."):  # The plan is to be saved beside the weights.
            follow(code, way, model, folder)
    line = None if way.line is None else lines_in(caught)[way.line]
    (folder / "line.json").write_text(json.dumps(line))
    if way.load is None:
        finish(way, result, folder)


def run_all(group, root):
    """Leave `output.npy` or `error.txt` in the folder of each cell."""
    for way, column, folder in cells_of(group, root):
        folder.mkdir()
        with failure_kept_in(folder):
            save(way, column, folder)
    paths = [TESTS, TESTS.parent / "src", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-m", __name__, group, root]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]


def load_all(group, root):
    """First load all that needs no halfstep, and only then follow the lines."""
    cells = [cell for cell in cells_of(group, root) if cell[0].load is not None]
    models = {}
    for way, _, folder in sorted(cells, key=lambda cell: cell[0].needs_halfstep):
        if (folder / "error.txt").exists():
            continue
        with failure_kept_in(folder):
            models[folder] = way.load(folder)
            assert way.needs_halfstep or "halfstep" not in sys.modules
    for way, _, folder in cells:
        if folder in models:
            with failure_kept_in(folder):
                finish(way, models[folder], folder)


if __name__ == "__main__":
    load_all(sys.argv[1], Path(sys.argv[2]))
