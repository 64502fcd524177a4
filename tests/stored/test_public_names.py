"""A name without an underscore that a release had, on a public module or class, is still there."""

import importlib
import json

import pytest
from support.public_names import names_on
from support.stored import FIXTURES


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("public_names_*")), ids=lambda f: f.stem)
def test_no_name_has_gone(file):
    gone = []
    for path, names in json.loads(file.read_text()).items():
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        present = {*dir(value), *(names_on(value) if names else ())}
        gone += [f"{path}.{name}" for name in names if name not in present]
    assert gone == []
