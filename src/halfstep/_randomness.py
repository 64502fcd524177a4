"""The random state that no framework keeps: NumPy's and Python's, which some models draw from."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np


def bookmark(objects: Iterable[object] = ()) -> Callable[[], None]:
    """Return a function that rewinds the global generators, and any among `objects`, to now."""
    rewinds = [*_rewinds((random, np.random, *objects))]

    def rewind() -> None:
        for each in rewinds:
            each()

    return rewind


def _rewinds(objects: Iterable[Any]) -> Iterator[Callable[[], object]]:
    for source in objects:
        kind = type(source)
        if source is random or kind is random.Random:
            yield functools.partial(source.setstate, source.getstate())
        elif kind is np.random.Generator:
            bits = source.bit_generator
            yield functools.partial(setattr, bits, "state", bits.state)
        elif source is np.random or kind is np.random.RandomState or _is_pytorchs(kind):
            yield functools.partial(source.set_state, source.get_state())


def _is_pytorchs(kind: type) -> bool:
    return kind.__name__ == "Generator" and kind.__module__.startswith("torch")
