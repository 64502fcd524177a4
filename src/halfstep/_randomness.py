"""The random state that no framework keeps: NumPy's, Python's, and that of a model's generators."""

import functools
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def bookmark(objects: Iterable[object] = ()) -> Callable[[], None]:
    """Return a function that rewinds the global generators, and any among `objects`, to now."""
    return bookmark_only([random, np.random, *generators_among(objects)])


def bookmark_only(generators: Iterable[object]) -> Callable[[], None]:
    """The same, for just those generators."""
    rewinds = [_bookmark_one(generator) for generator in generators]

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


def generators_among(values: Iterable[Any]) -> list[Any]:
    """Those of the values that can be rewound. It is quick even on all of a script's globals."""
    values = list(values)
    kinds = set(filter(is_generator, set(map(type, values))))
    return [value for value in values if type(value) in kinds] if kinds else []
