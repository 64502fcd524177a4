"""The shape of the source, as docs/architecture.md describes it."""

import ast
import collections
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


def is_private(name):
    """A name that begins with `_halfstep` is our own, on whatever object it is put."""
    is_public = name in ("_replace", "_asdict", "_fields")
    return name.startswith("_") and not name.startswith(("__", "_halfstep")) and not is_public


def is_string(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def owner_of_table(node):
    """The `x` of `vars(x)` or `x.__dict__`, or else `None`."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "vars" and node.args:
        return node.args[0]
    if isinstance(node, ast.Attribute) and node.attr == "__dict__":
        return node.value
    return None


def owner_and_name(node):
    """Whose attribute this node reads or writes, and which, in any of the ways to spell that."""
    if isinstance(node, ast.Attribute):
        return node.value, node.attr
    if isinstance(node, ast.Subscript) and is_string(node.slice):
        return owner_of_table(node.value), node.slice.value
    if isinstance(node, ast.Compare) and is_string(node.left):
        return owner_of_table(node.comparators[0]), node.left.value
    if isinstance(node, ast.Call) and len(node.args) > 1 and is_string(node.args[1]):
        return node.args[0], node.args[1].value  # As `getattr` and the helpers that patch.
    is_method_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    if is_method_call and node.args and is_string(node.args[0]):
        return owner_of_table(node.func.value), node.args[0].value
    return None, ""


def private_uses(tree):
    """The owner, as source code, and the name of each private attribute that the tree uses."""
    for node in ast.walk(tree):
        owner, name = owner_and_name(node)
        if owner is not None and is_private(name):
            yield ast.unparse(owner), name


def names_defined_by(cls, classes):
    """What a class, and those of its parents that are among `classes`, define or assign."""
    names = {node.name for node in nodes(cls, ast.FunctionDef, ast.ClassDef)}
    for node in nodes(cls, ast.Attribute, ast.Name):
        if isinstance(node.ctx, ast.Store):
            names.add(node.attr if isinstance(node, ast.Attribute) else node.id)
    for base in cls.bases:
        parent_name = ast.unparse(base).partition("[")[0].rpartition(".")[2]
        for parent in classes:
            if parent.name == parent_name and parent is not cls and is_ours(base):
                names |= names_defined_by(parent, [other for other in classes if other is not cls])
    return names


def is_ours(base):
    return not ast.unparse(base).startswith(("torch.", "keras.", "jax.", "nn.", "plugins."))


def instances_in(cls):
    """The names by which a class's methods know its instances."""
    names = {"self", "cls", "super()"}
    for parameter in nodes(cls, ast.arg):
        if parameter.annotation and ast.unparse(parameter.annotation).strip("'") == cls.name:
            names.add(parameter.arg)
    return names


def foreign_private_names(tree, classes):
    """Private attributes of other classes' objects, and those that a foreign parent gives."""
    uses = collections.Counter(private_uses(tree))
    for cls in nodes(tree, ast.ClassDef):
        instances = instances_in(cls)
        defined = names_defined_by(cls, classes)
        for owner, name in private_uses(cls):
            if owner in instances and name in defined:
                uses[owner, name] -= 1
    return {f"{owner}.{name}" for (owner, name), count in uses.items() if count > 0}


def private_imports(tree):
    """Such as `torch._dynamo` and `keras.src`."""
    found = set()
    for node in nodes(tree, ast.Import, ast.ImportFrom):
        for alias in node.names:
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            package, *parts = path.split(".")
            if package != "halfstep" and any(is_private(part) or part == "src" for part in parts):
                found.add(path)
    return found


def may_use_private_names(module):
    return (
        module.endswith("._compat")
        or module.startswith("halfstep.integrations.")
        or module == "halfstep._arrays.torch"
    )


def test_other_objects_private_parts_are_touched_only_where_that_is_the_job():
    classes = [cls for tree in TREES.values() for cls in nodes(tree, ast.ClassDef)]
    found = {}
    for module, tree in TREES.items():
        names = foreign_private_names(tree, classes) | private_imports(tree)
        if names and not may_use_private_names(module):
            found[module] = sorted(names)
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "model._modules",
        "vars(model)['_modules']",
        "model.__dict__['_modules']",
        "vars(model).get('_modules')",
        "'_modules' in vars(model)",
        "getattr(model, '_modules', None)",
        "class Ours(nn.Module):\n    def f(self): return self._modules",
        "class Ours(nn.Module):\n    def f(self): return super()._apply",
        "class Ours:\n    def _f(self, other: Theirs): return other._f",
        "import torch._dynamo",
        "from keras.src import backend",
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(source):
    tree = ast.parse(source)
    assert len(foreign_private_names(tree, []) | private_imports(tree)) == 1


def aliases_of_any():
    names = {"Any"}
    for tree in TREES.values():
        for node in tree.body:
            if isinstance(node, ast.AnnAssign | ast.Assign) and node.value is not None:
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                if ast.unparse(node.value) == "Any":
                    names.add(ast.unparse(target))
    return names


def names_for_any(tree):
    """`Tensor` is an alias in the shared code, and a real class where it comes from PyTorch."""
    names = aliases_of_any()
    for node in nodes(tree, ast.ImportFrom):
        if not node.module.startswith(("halfstep", "typing")):
            names -= {alias.asname or alias.name for alias in node.names}
    return names


def test_few_parameters_are_annotated_any_or_an_alias_of_it():
    total = literal = any_or_alias = 0
    for tree in TREES.values():
        names = names_for_any(tree)
        for parameter in nodes(tree, ast.arg):
            if parameter.annotation:
                annotation = ast.unparse(parameter.annotation)
                total += 1
                literal += annotation == "Any"
                any_or_alias += annotation in names
    assert literal < any_or_alias < 0.25 * total
    assert literal < 0.05 * total


def test_no_test_imports_a_benchmark():
    importers = []
    for path in TESTS.rglob("*.py"):
        for node in nodes(ast.parse(path.read_text()), ast.Import, ast.ImportFrom):
            if ast.unparse(node).split()[1].partition(".")[0] == "benchmarks":
                importers.append(path.name)
    assert importers == []
