"""TorchMetrics. It goes by attributes, so it needs no import of that library."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


def is_metric(value: object) -> bool:
    """Whether it is a metric. Each call of one empties its lists in place, and makes new ones."""
    return hasattr(type(value), "add_state")


def bookmark_batch_value(metric: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Lightning logs a metric's value on its latest batch. Return a block that has it back."""
    then = metric._forward_cache

    @contextlib.contextmanager
    def as_it_was() -> Iterator[None]:
        now = metric._forward_cache
        metric._forward_cache = then
        try:
            yield
        finally:
            metric._forward_cache = now

    return as_it_was
