"""Finds the modules and the random generators that a step uses, besides its model's."""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from halfstep import _randomness

_MOST_SEARCHED = 16  # Items of a list or a dict, among which to look for modules.


def owners_of(function: Callable[..., object], named: list[Any]) -> list[object]:
    """The modules among what a loss function names, and the object whose method it is, if any."""
    owners: list[object] = [*_modules_among(named)]
    owner = owner_of(function)
    return owners if owner is None else [*owners, owner]


def owner_of(function: object) -> object:
    """The object whose method it is, or itself if it is no mere function. Otherwise `None`."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    is_code = inspect.isroutine(owner) or inspect.isclass(owner) or inspect.ismodule(owner)
    return None if is_code else owner


def generators_of(function: Callable[..., object], named: list[Any]) -> list[object]:
    """Those that a loss function names, and those of its Python module and its helpers' modules."""
    helpers = [value for value in named if inspect.isfunction(value)]
    return _randomness.generators_among(named) + global_generators([function, *helpers])


def global_generators(users: Iterable[object]) -> list[object]:
    """The globals of the script, and of the Python modules that define those objects."""
    names = {"__main__", *(getattr(user, "__module__", "__main__") for user in users)}
    generators = []
    for name in sys.modules.keys() & names:
        generators += _randomness.generators_among(vars(sys.modules[name]).values())
    return generators


def modules_held_by(owner: object) -> list[nn.Module]:
    """The owner if it is a module, or else those that it holds, such as a teacher or a metric."""
    if isinstance(owner, nn.Module):
        return [owner]
    return _modules_among(getattr(owner, "__dict__", {}).values())


def _modules_among(values: Iterable[Any]) -> list[nn.Module]:
    """Those of the values that are modules or their methods, and those in short lists and dicts."""
    candidates: list[object] = []
    for value in values:
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_SEARCHED:
            candidates += value.values() if isinstance(value, dict) else value
        else:
            candidates.append(value.__self__ if type(value) is types.MethodType else value)
    return [value for value in candidates if isinstance(value, nn.Module)]


def named_by(function: object) -> list[Any]:
    """What its code names, and the code of the helpers that were written beside it."""
    values: list[Any] = []
    while isinstance(function, functools.partial):
        values += [function.func, *function.args, *function.keywords.values()]
        function = function.func
    return values + [value for each in code_of(function) for value in _named_in_code_of(each)]


def code_of(function: object) -> list[types.FunctionType]:
    """The Python function behind something callable, and then those helpers."""
    while isinstance(function, functools.partial):
        function = function.func
    code = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(code, "__func__", code)
    functions = [code] if inspect.isfunction(code) else []
    for each in functions:
        for value in _named_in_code_of(each):
            is_helper = inspect.isfunction(value) and value.__globals__ is each.__globals__
            if is_helper and value not in functions:
                functions.append(value)
    return functions


def globals_assigned_by(function: types.FunctionType) -> set[str]:
    """The names that it declares `global`, and gives values."""
    instructions = dis.get_instructions(function)
    return {each.argval for each in instructions if each.opname == "STORE_GLOBAL"}


def _named_in_code_of(function: types.FunctionType) -> list[Any]:
    """The values of its closure, its defaults, and the globals that it uses."""
    values = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    values += function.__defaults__ or ()
    values += (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def _names_in(code: types.CodeType) -> list[str]:
    """A comprehension or a lambda has code of its own."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
