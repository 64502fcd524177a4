"""The numbers and lists that a loop's own step keeps on its objects, as TRL does its metrics.

A pass that is run again must not be counted twice.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

_Table: TypeAlias = dict[Any, Any]
_DEPTH = 2  # As in `trainer.metrics["train"]["accuracy"]`.


def _counters(table: _Table) -> dict[object, float | list[object]]:
    return {key: value for key, value in table.items() if type(value) in (int, float, list)}


def _tables(table: _Table, depth: int = _DEPTH) -> Iterator[_Table]:
    yield table
    for value in table.values() if depth else ():
        if isinstance(value, dict):
            yield from _tables(value, depth - 1)


class Counters:
    """Those of `owners` as they are now. Of a list, which may be a data set, just its length."""

    def __init__(self, owners: Iterable[object]) -> None:
        tables = (table for owner in owners for table in _tables(vars(owner)))
        self._before = [(table, _counters(table)) for table in tables]
        values = (value for _, counters in self._before for value in counters.values())
        self._lengths = [(value, len(value)) for value in values if isinstance(value, list)]

    def undoing(self) -> list[Callable[[], object]]:
        """The calls that take back what has changed since, and leave later changes to others."""
        calls: list[Callable[[], object]] = []
        for table, before in self._before:
            for key, value in _counters(table).items():
                if key not in before:
                    calls.append(functools.partial(table.pop, key, None))
                elif value is not before[key]:
                    calls.append(functools.partial(operator.setitem, table, key, before[key]))
        grown = ((values, length) for values, length in self._lengths if len(values) > length)
        return calls + [functools.partial(operator.delitem, x, slice(n, None)) for x, n in grown]


@contextlib.contextmanager
def uncounted(owners: Iterable[object]) -> Iterator[None]:
    counters = Counters(owners)
    try:
        yield
    finally:
        for undo in counters.undoing():
            undo()
