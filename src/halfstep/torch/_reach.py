"""Finds the modules and the random generators that a step uses, besides its model's."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from halfstep import _randomness

_MOST_SEARCHED = 16  # Items of a list or a dict, among which to look for modules.


def owners_of(function: Callable[..., object]) -> list[object]:
    """The modules that a loss function names, and the object whose method it is, if any."""
    named = _named_by(function)
    owners: list[object] = [value for value in named if isinstance(value, nn.Module)]
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    if not (inspect.isroutine(owner) or inspect.isclass(owner) or inspect.ismodule(owner)):
        owners.append(owner)
    return owners


def generators_of(function: Callable[..., object]) -> list[object]:
    """Those that a loss function names, and those of its Python module and its helpers' modules."""
    named = _named_by(function)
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
    values: list[object] = []
    for value in getattr(owner, "__dict__", {}).values():
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_SEARCHED:
            values += value.values() if isinstance(value, dict) else value
        else:
            values.append(value)
    return [value for value in values if isinstance(value, nn.Module)]


def _named_by(function: Callable[..., object]) -> list[Any]:
    """The values of its closure, its defaults, and the globals that its code names."""
    if isinstance(function, functools.partial):
        given = [function.func, *function.args, *function.keywords.values()]
        return given + _named_by(function.func)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return []
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values
