"""Snapshots of the variables that the user's functions and hooks name: counters, lists, meters.

A check runs them on a batch on which nothing has failed, so it must leave no mark there either.
"""

import contextlib
import functools
import inspect
import io
import site
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from halfstep.step.engine import Batch
from halfstep.step.repeatable import Undo
from halfstep.torch import _batches, _compat, _reach
from halfstep.torch._attributes import AttributeSnapshot

_LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
)

_METHODS = ("forward", "compute_loss", "training_step")


def functions_of(modules: Iterable[nn.Module], others: Iterable[object]) -> list[object]:
    """The user's own hooks and methods that a pass may run. `others` are functions or trainers."""
    modules = list(modules)
    others = list(others)
    classes = dict.fromkeys(map(type, [*modules, *others]))
    methods = [getattr(cls, name, None) for cls in classes for name in _METHODS]
    hooks = [hook for module in modules for hook in _compat.hooks_of(module)]
    return [each for each in (*methods, *hooks, *others) if callable(each) and _is_users(each)]


def about_iterators(batch: Batch, functions: list[object], owners: Iterable[object]) -> str | None:
    """A sentence, if the batch holds an iterator, or those functions call `next` on one."""
    candidates = _batches.arrays_in(batch, is_leaf=_is_iterator)
    tables = [getattr(owner, "__dict__", {}) for owner in owners]
    for code in (code for function in functions for code in _reach.code_of(function)):
        names = code.__code__.co_names
        if "next" in names:
            candidates += _reach.named_by(code)
            candidates += [table[name] for table in tables for name in names if name in table]
    found = next(filter(_is_iterator, candidates), None)
    if found is None:
        return None
    return (
        f"The model or its loss takes items from an iterator, a {type(found).__name__}, which a "
        "check would use up. So no check is made, until you take those items beforehand."
    )


def _is_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def bookmark(functions: list[object]) -> Undo:
    """Return a function that gives their variables back what they hold now."""
    values: list[object] = []
    restores: list[Undo] = []
    for function in functions:
        values += [*_reach.named_by(function), _reach.owner_of(function)]
        for code in _reach.code_of(function):
            restores += _bookmark_variables(code)
    # Each is noted as the attribute of an object is, with limits of its own.
    holders = [types.SimpleNamespace(value=value) for value in values]
    restores.append(AttributeSnapshot(holders).restore)

    def restore() -> None:
        for each in restores:
            each()

    return restore


def _bookmark_variables(function: types.FunctionType) -> list[Undo]:
    """Of those that it may assign, with `global` or `nonlocal`."""
    restores: list[Undo] = []
    table = function.__globals__
    for name in _reach.globals_assigned_by(function) & table.keys():
        restores.append(functools.partial(table.__setitem__, name, table[name]))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            restores.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
    return restores


def _is_users(function: Callable[..., object]) -> bool:
    """What an installed library's hook holds, as FSDP's does, is that library's to keep right."""
    codes = _reach.code_of(function)
    if not codes:
        return inspect.isbuiltin(function)  # As `gradients.append` is.
    is_ours = (codes[0].__module__ or "").partition(".")[0] == "halfstep"
    return not (is_ours or codes[0].__code__.co_filename.startswith(_LIBRARY_FOLDERS))
