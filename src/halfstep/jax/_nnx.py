"""Carries what a function does to copies of Flax NNX modules over to the modules themselves.

Flax is not imported unless there is such a module.
"""

import importlib
from typing import Any, NamedTuple

import jax

from halfstep._arrays.jax import PyTree
from halfstep.jax._operations import HALVES

_BOOKKEEPING_PREFIX = "_pytree__"  # Of the attributes that Flax keeps in a module for itself.


def is_variable(node: object) -> bool:
    """Whether it is a Flax NNX variable, which a module changes in place."""
    return _inherits(node, "Variable")


def _is_module(node: object) -> bool:
    return _inherits(node, "Pytree")


def _inherits(node: object, name: str) -> bool:
    return any(cls.__name__ == name and "nnx" in cls.__module__ for cls in type(node).__mro__)


class Changes(NamedTuple):
    """What a function changed, as a pytree. Variables and modules are known by their positions.

    Attributes:
        variables: Each changed variable, as it is now.
        attributes: For each module, its new and replaced attributes.
        deleted: For each module, the names of the attributes that it has lost.
    """

    variables: dict[int, PyTree]
    attributes: list[dict[str, PyTree]]
    deleted: list[list[str]]


class Mutables:
    """The variables and the modules in a pytree. A copy of the tree has them in the same order."""

    def __init__(self, tree: PyTree) -> None:
        variables: dict[int, PyTree] = {}
        self._modules: list[PyTree] = []

        def visit(node: object) -> bool:
            if _is_module(node):
                self._modules.append(node)
            if not is_variable(node):
                return False
            variables[id(node)] = node
            return True

        jax.tree.leaves(tree, is_leaf=visit)
        self._variables = list(variables.values())

    def snapshot(self) -> "Snapshot":
        """What they hold now."""
        contents = [_Contents.of_variable(variable) for variable in self._variables]
        return Snapshot(contents, [_attributes_of(module) for module in self._modules])

    def changes_since(self, before: "Snapshot") -> Changes:
        """All that has been assigned or deleted since then."""
        now = self.snapshot()
        changes = Changes({}, [], [])
        for index, variable in enumerate(self._variables):
            if not now.variables[index].is_same(before.variables[index]):
                changes.variables[index] = variable
        for module, old, new in zip(self._modules, before.modules, now.modules, strict=True):
            names = [name for name in new if name not in old or not new[name].is_same(old[name])]
            changes.attributes.append({name: vars(module)[name] for name in names})
            changes.deleted.append([name for name in old if name not in new])
        return changes

    def apply(self, changes: Changes) -> None:
        """Make the changes that were made to a copy."""
        for index, changed in changes.variables.items():
            _assign(self._variables[index], changed)
        for index, module in enumerate(self._modules):
            for name in changes.deleted[index]:
                vars(module).pop(name, None)
            for name, value in changes.attributes[index].items():
                setattr(module, name, _as_attribute(value))


class _Contents(NamedTuple):
    """The objects in a variable or an attribute. Flax's transforms rebuild their containers."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def of_variable(cls, variable: PyTree) -> "_Contents":
        return cls(*jax.tree.flatten(variable))

    @classmethod
    def of_attribute(cls, value: PyTree) -> "_Contents":
        return cls(*jax.tree.flatten(value, lambda node: is_variable(node) or _is_module(node)))

    def is_same(self, other: "_Contents") -> bool:
        if self.structure != other.structure:
            return False
        return all(ours is theirs for ours, theirs in zip(self.leaves, other.leaves, strict=True))


class Snapshot(NamedTuple):
    """The contents of each variable, and of each module's attributes."""

    variables: list[_Contents]
    modules: list[dict[str, _Contents]]


def _attributes_of(module: PyTree) -> dict[str, _Contents]:
    return {
        name: _Contents.of_attribute(value)
        for name, value in vars(module).items()
        if not str(name).startswith(_BOOKKEEPING_PREFIX)  # An older Flax numbers a list's items.
    }


def _assign(variable: PyTree, changed: PyTree) -> None:
    """An array in half precision stays so, since it may be the carry of a loop."""

    def in_stored_dtype(new: Any, old: Any) -> Any:
        is_half = isinstance(new, jax.Array) and getattr(old, "dtype", None) in HALVES
        return new.astype(old.dtype) if is_half else new

    if _Contents.of_variable(changed).structure == _Contents.of_variable(variable).structure:
        changed = jax.tree.map(in_stored_dtype, changed, variable)
    variable.copy_from(changed)


def _as_attribute(value: PyTree) -> PyTree:
    """Flax refuses a container of arrays that is not marked as data."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return importlib.import_module("flax.nnx").data(value)
    return value
