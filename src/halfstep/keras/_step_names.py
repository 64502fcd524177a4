"""Reads a model's own `train_step`, without running it, for the names that it uses.

That lets `prepare` refuse a step that never scales its loss, and tell an optimizer that the step
uses from one that is only stored. `_usage` checks the step again each time that it runs.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping

import keras

from halfstep.keras import _compat

_LIBRARIES = {"halfstep", "jax", "keras", "numpy", "tensorflow", "torch", *sys.stdlib_module_names}


def names_in_step(model: keras.Model) -> set[str]:
    """The names in `train_step`, and in every function of the user's that it might call."""
    namespaces = _namespaces_of(model)
    names: set[str] = set()
    seen: set[int] = set()
    pending = [model.train_step]
    while pending:
        item = _function_behind(pending.pop())
        if id(item) in seen or _is_from_a_library(item):
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            own_names = set(_names_in_code(item.__code__))
            names |= own_names
            for namespace in (*namespaces, item.__globals__):
                pending += [namespace[name] for name in own_names if name in namespace]
            pending += _closure_values(item)
        elif isinstance(item, type | types.ModuleType):
            pending += [member for member in vars(item).values() if inspect.isroutine(member)]
    return names


def _namespaces_of(model: keras.Model) -> list[Mapping[str, object]]:
    """Where a method may be: on the model, or in a user's class of it or of what it holds."""
    holders = [*_compat.all_layers(model), *vars(model).values()]
    classes = {cls for holder in holders for cls in type(holder).__mro__}
    return [vars(model), *(vars(cls) for cls in classes if not _is_from_a_library(cls))]


def _closure_values(function: types.FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            values.append(cell.cell_contents)
    return values


def _function_behind(item: object) -> object:
    """The plain function inside a partial, a method or a decorator; or else the item itself."""
    if isinstance(item, functools.partial):
        item = item.func
    if isinstance(item, types.MethodType | staticmethod | classmethod):
        item = item.__func__
    wrapped = inspect.getattr_static(item, "__wrapped__", None)
    return item if wrapped is None else wrapped


def _is_from_a_library(item: object) -> bool:
    if isinstance(item, types.ModuleType):
        module_name = item.__name__
    elif isinstance(item, type | types.FunctionType):
        module_name = str(item.__module__)
    else:
        return False
    package, _, _ = module_name.partition(".")
    return package in _LIBRARIES


def _names_in_code(code: types.CodeType) -> Iterator[str]:
    """Its globals and attributes, those of nested functions, and strings, as for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in_code(constant)
        elif isinstance(constant, str):
            yield constant
