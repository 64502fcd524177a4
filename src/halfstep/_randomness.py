"""The random state that no framework keeps: NumPy's, Python's, and that of a model's generators."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def bookmark(objects: Iterable[object] = ()) -> Callable[[], None]:
    """Return a function that rewinds the global generators, and any among `objects`, to now."""
    generators = [each for each in objects if is_generator(type(each))]
    rewinds = [_bookmark_one(generator) for generator in (random, np.random, *generators)]

    def rewind() -> None:
        for each in rewinds:
            each()

    return rewind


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


def generators_named_by(function: Callable[..., object]) -> list[object]:
    """The generators that a function has in its closure or its defaults, or names as globals."""
    if isinstance(function, functools.partial):
        given = [*function.args, *function.keywords.values()]
        own = [value for value in given if is_generator(type(value))]
        return own + generators_named_by(function.func)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return []
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return [value for value in values if is_generator(type(value))]
