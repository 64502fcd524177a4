"""The names without an underscore on halfstep's public modules and classes.

`python -m support.public_names FILE`, run in tests/ against a release, writes that release's.
"""

import importlib.util
import inspect
import json
import sys
from pathlib import Path

MODULES = ("", ".jax", ".keras", ".lightning", ".torch", ".transformers")


def names_on(cls):
    """Its own, and those of its parents in halfstep. What a framework gives it may change."""
    names = set()
    for parent in cls.__mro__:
        if parent.__module__.startswith("halfstep"):
            names |= {*vars(parent), *inspect.get_annotations(parent)}
    return sorted(name for name in names if not name.startswith("_"))


def of_this_release():
    found = {}
    for module_name in (f"halfstep{ending}" for ending in MODULES):
        if importlib.util.find_spec(module_name) is None:
            continue
        module = importlib.import_module(module_name)
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module_name}.{name}"] = names_on(value) if inspect.isclass(value) else []
    return found


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(of_this_release(), indent=1) + "\n")
