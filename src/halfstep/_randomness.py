"""The random state that no framework keeps: NumPy's, Python's, and that of a model's generators."""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def bookmark(objects: Iterable[object] = ()) -> Callable[[], None]:
    """Return a function that rewinds the global generators, and any among `objects`, to now."""
    generators = _generators_among(objects)
    rewinds = [_bookmark_one(generator) for generator in (random, np.random, *generators)]

    def rewind() -> None:
        for each in rewinds:
            each()

    return rewind


@functools.lru_cache(maxsize=1024)
def is_generator(cls: type) -> bool:
    """Whether its objects are generators that can be rewound: Python's, NumPy's or PyTorch's."""
    return cls in _GENERATORS or (
        cls.__name__ == "Generator" and cls.__module__.startswith("torch")
    )


def _bookmark_one(generator: Any) -> Callable[[], object]:
    if generator is random or isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    return functools.partial(generator.set_state, generator.get_state())


def global_generators(users: Iterable[object]) -> list[object]:
    """Those that are globals of the script, or of a module that defines one of those objects."""
    names = {"__main__", *(getattr(user, "__module__", None) for user in users)}
    modules = [sys.modules[name] for name in names if name in sys.modules]
    return [each for module in modules for each in _generators_among(vars(module).values())]


def generators_named_by(function: Callable[..., object]) -> list[object]:
    """The generators in a function's closure, defaults or module, or in its helpers' modules."""
    if isinstance(function, functools.partial):
        given = [*function.args, *function.keywords.values()]
        return _generators_among(given) + generators_named_by(function.func)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return global_generators([function])
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    helpers = [value for value in values if inspect.isfunction(value)]
    return _generators_among(values) + global_generators([function, *helpers])


def _generators_among(values: Iterable[Any]) -> list[Any]:
    values = list(values)
    kinds = set(filter(is_generator, set(map(type, values))))
    return [value for value in values if type(value) in kinds] if kinds else []
