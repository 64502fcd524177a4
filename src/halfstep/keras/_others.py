"""The optimizers that a model holds besides the compiled one, for its own `train_step` to use."""

import contextlib
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import keras

from halfstep.keras import _compat

_LIBRARIES = {"halfstep", "jax", "keras", "numpy", "tensorflow", "torch", *sys.stdlib_module_names}


class Held(NamedTuple):
    name: str
    optimizer: keras.Optimizer
    replace: Callable[[keras.Optimizer], None] | None  # `None` in a tuple.
    attribute: str


def held_by(model: keras.Model) -> Iterator[Held]:
    """Those of the model and of its layers, alone or in a list or a dict."""
    for layer in _compat.all_layers(model):
        prefix = "" if layer is model else f"{layer.name}_"
        for name, value in [*vars(layer).items()]:
            if isinstance(value, keras.Optimizer) and (layer is not model or name != "optimizer"):
                yield Held(prefix + name, value, partial(setattr, layer, name), name)
            elif isinstance(value, dict | list | tuple):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(item, keras.Optimizer):
                        replace = (
                            None
                            if isinstance(value, tuple)
                            else partial(operator.setitem, value, key)
                        )
                        yield Held(f"{prefix}{name}_{key}", item, replace, name)


def names_in_step(model: keras.Model) -> set[str]:
    """The names that `train_step` uses, and that any function uses which it could call by one."""
    holders = [*_compat.all_layers(model), *vars(model).values()]
    spaces = [
        vars(model),
        *(
            vars(cls)
            for cls in {c for x in holders for c in type(x).__mro__}
            if not _is_a_librarys(cls)
        ),
    ]
    names, seen, pending = set[str](), set[int](), [model.train_step]
    while pending:
        item = _function_behind(pending.pop())
        if id(item) in seen or _is_a_librarys(item):
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            own = {*_names_of(item.__code__)}
            names |= own
            pending += [
                space[n] for space in (*spaces, item.__globals__) for n in own if n in space
            ]
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # Its variable has no value yet.
                    pending.append(cell.cell_contents)
        elif isinstance(item, type | types.ModuleType):
            pending += filter(inspect.isroutine, vars(item).values())
    return names


def _function_behind(item: object) -> object:
    item = item.func if isinstance(item, partial) else item
    if isinstance(item, types.MethodType | staticmethod | classmethod):
        item = item.__func__
    wrapped = inspect.getattr_static(item, "__wrapped__", None)
    return item if wrapped is None else wrapped


def _is_a_librarys(item: object) -> bool:
    if isinstance(item, types.ModuleType):
        home = item.__name__
    else:
        home = item.__module__ if isinstance(item, type | types.FunctionType) else ""
    return str(home).partition(".")[0] in _LIBRARIES


def _names_of(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_of(constant)
        elif isinstance(constant, str):
            yield constant
