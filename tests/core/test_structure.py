"""The shape of the source, as docs/architecture.md describes it."""

import ast
import graphlib
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SOURCE = TESTS.parent / "src"
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in SOURCE.rglob("*.py")
}


def nodes(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def imports(module):
    """Every module that it imports, also inside functions and for type checking."""
    for node in nodes(TREES[module], ast.Import, ast.ImportFrom):
        for alias in node.names:
            parent = getattr(node, "module", alias.name)
            yield child if (child := f"{parent}.{alias.name}") in TREES else parent


def test_no_imports_go_in_a_circle():
    graph = {module: set(imports(module)) & TREES.keys() for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES) > 50


@pytest.mark.parametrize("package", ["core", "step", "diagnosis"])
def test_shared_code_imports_no_framework_and_no_front_end(package):
    used = {name for m in TREES if m.startswith(f"halfstep.{package}") for name in imports(m)}
    parts = {part for name in used for part in name.split(".")[:2]}
    assert "halfstep" in parts
    assert not parts & {"jax", "keras", "optax", "tensorflow", "torch", "_arrays"}


def test_other_objects_private_parts_are_touched_only_where_that_is_the_job():
    def is_foreign(node):
        private = node.attr.startswith("_") and not node.attr.startswith("__")
        owner = ast.unparse(node.value)
        return (
            private
            and owner not in ("self", "cls")
            and node.attr not in ("_replace", "_asdict", "_fields")
        )

    found = {m for m, tree in TREES.items() if any(map(is_foreign, nodes(tree, ast.Attribute)))}
    assert {m for m in found if not m.endswith("._compat")} == {"halfstep._arrays.torch"}


def test_few_parameters_are_annotated_any():
    types = [a.annotation for tree in TREES.values() for a in nodes(tree, ast.arg) if a.annotation]
    assert sum(ast.unparse(t) == "Any" for t in types) < 0.15 * len(types)


def test_no_test_imports_a_benchmark():
    importers = []
    for path in TESTS.rglob("*.py"):
        for node in nodes(ast.parse(path.read_text()), ast.Import, ast.ImportFrom):
            if ast.unparse(node).split()[1].partition(".")[0] == "benchmarks":
                importers.append(path.name)
    assert importers == []
