"""Marks the passes that a step or a diagnosis answers for. No call in them is healed on its own."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch import nn

from halfstep.torch import _locks

_is_inside = contextvars.ContextVar("is_inside", default=False)


def is_inside() -> bool:
    """Whether this thread is in such a pass."""
    return _is_inside.get()


@contextlib.contextmanager
def marked(is_so: bool = True) -> Iterator[None]:
    """A block that is such a pass or, within one, a block that is no part of it."""
    before = _is_inside.get()
    _is_inside.set(is_so)
    try:
        yield
    finally:
        _is_inside.set(before)


@contextlib.contextmanager
def of_step(model: nn.Module, heals: bool) -> Iterator[None]:
    """A block for a training step's passes. If it heals, it holds the model's lock."""
    with _locks.of(model).taken() if heals else contextlib.nullcontext(), marked():
        yield
