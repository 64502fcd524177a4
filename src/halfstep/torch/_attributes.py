"""Snapshots of the Python state that a pass may change: counters, lists of metrics, a batch's keys.

They are shallow, and their cost does not grow with what an object holds. A large container, which
is data and not state, is never read. Only its length is noted, to take back what a pass appends.
"""

import collections
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

from halfstep import _randomness

Edit: TypeAlias = Callable[[], object]
"""Makes one change again."""

_Container: TypeAlias = Any  # One of `_CONTAINERS`.

_CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NEVER_RECORDS = (nn.Module, type, types.FunctionType, types.ModuleType, functools.partial)

_MOST_COPIED = 1024  # Items. Of a longer container, only the length is noted.
_MOST_ENTERED = 64  # Items. What a longer container holds is not looked at.
_DEPTH = 3  # As in `trainer.metrics["train"]["accuracy"]`.
_MOST_NESTED = 128  # Containers inside containers, in one snapshot.

_MACHINERY = frozenset(vars(nn.Module())) - {"training"}
"""The hooks and tables that every module has. The tables are left to `ModelSnapshot`."""

_ABSENT = object()


class AttributeSnapshot:
    """The attributes of some objects, and the containers in them, as they are now.

    Attributes:
        generators: The random generators that were found.
        arrays: The tensors and arrays that the objects hold as attributes.
        copies: By its `id`, each container with a copy of it.
        lengths: By its `id`, each large container with its length.
    """

    def __init__(
        self, owners: Iterable[object], values: Iterable[object] = (), whole: bool = False
    ) -> None:
        """Take the snapshot.

        Args:
            owners: Objects whose attributes to note.
            values: Further containers to note, such as a batch.
            whole: Copy large containers too, so that even what is taken from them comes back.
        """
        self.generators: list[object] = []
        self.arrays: list[Any] = []
        self._whole = whole
        self.copies: dict[int, tuple[_Container, _Container]] = {}
        self.lengths: dict[int, tuple[_Container, int]] = {}
        found = list(values)
        for owner in owners:
            found += self._note_attributes(owner)
        found = self._note_all(found)
        for _ in range(_DEPTH):
            nested = [value for value in found if type(value) not in _ATOMS]
            found = self._note_all(nested[:_MOST_NESTED])

    def _note_attributes(self, owner: object) -> list[object]:
        """Copy the owner's table of attributes, and return the values that may hold more state."""
        table = vars(owner)
        if id(table) in self.copies:
            return []
        self.copies[id(table)] = (table, table.copy())
        names = table.keys() - _MACHINERY if isinstance(owner, nn.Module) else table.keys()
        values = [table[name] for name in names if type(table[name]) not in _ATOMS]
        self.arrays += [value for value in values if isinstance(value, Tensor | np.ndarray)]
        return values

    def _note_all(self, values: list[Any]) -> list[object]:
        """Note each value that holds state, and return what those hold in turn."""
        inner: list[object] = []
        for value in values:
            cls: type = type(value)
            kind = _kind_of(cls)
            if kind is _Kind.CONTAINER:
                inner += self._note_container(value)
            elif kind is _Kind.TUPLE and len(value) <= _MOST_ENTERED:
                inner += value
            elif kind is _Kind.GENERATOR:
                self.generators.append(value)
            elif kind is _Kind.OBJECT and _is_record(value):
                inner += self._note_attributes(value)
        return inner

    def _note_container(self, container: _Container) -> Iterable[object]:
        if id(container) in self.copies:
            return ()
        length = len(container)
        if length > _MOST_COPIED and not self._whole:
            self.lengths[id(container)] = (container, length)
            return ()
        is_dict = isinstance(container, dict)
        copy = dict(container) if is_dict else list(container)
        self.copies[id(container)] = (container, copy)
        if length > _MOST_ENTERED:
            return ()
        return container.values() if is_dict else copy

    def restore(self) -> None:
        """Put it all back, in the same objects."""
        for container, copy in self.copies.values():
            for edit in _edits(container, _contents(container), copy):
                edit()
        for container, length in self.lengths.values():
            _truncate(container, length)

    def edits_until(self, later: "AttributeSnapshot") -> list[Edit]:
        """What was changed between the two snapshots. Ask before either is restored."""
        edits = []
        for key, (container, copy) in self.copies.items():
            if key in later.copies:
                edits += _edits(container, copy, later.copies[key][1])
        for key, (container, length) in later.lengths.items():
            earlier = self._length_of(key)
            if isinstance(container, list) and earlier is not None and earlier < length:
                edits.append(functools.partial(container.extend, container[earlier:length]))
            elif isinstance(container, dict) and earlier is not None and earlier < length:
                added = list(container.items())[earlier:length]
                edits.append(functools.partial(_update, container, added))
        return edits

    def _length_of(self, key: int) -> int | None:
        if key in self.copies:
            return len(self.copies[key][1])
        return self.lengths[key][1] if key in self.lengths else None


class _Kind(enum.Enum):
    """How a value of some type is noted."""

    CONTAINER = enum.auto()
    TUPLE = enum.auto()
    GENERATOR = enum.auto()
    OBJECT = enum.auto()  # With attributes, which are noted if it is a mere record.
    DATA = enum.auto()  # A number, a text or an array.
    OTHER = enum.auto()  # Code, a lock, a file: none of it can be put back.


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Kind:
    if issubclass(cls, _CONTAINERS):
        return _Kind.CONTAINER
    if issubclass(cls, tuple):
        return _Kind.TUPLE
    if _randomness.is_generator(cls):
        return _Kind.GENERATOR
    if cls in _ATOMS or issubclass(cls, Tensor | np.ndarray | np.generic):
        return _Kind.DATA
    if issubclass(cls, _NEVER_RECORDS) or not cls.__dictoffset__:
        return _Kind.OTHER
    return _Kind.OBJECT


def _is_record(value: object) -> bool:
    """Whether the object holds only data, as a running mean does.

    One that holds anything else, such as a loader or a logger, may be shared with a thread or
    mirror a file. To put back its attributes alone would break it.
    """
    attributes = vars(value)
    if len(attributes) > _MOST_ENTERED:
        return False
    kinds = map(_kind_of, map(type, attributes.values()))
    return not any(kind is _Kind.OBJECT or kind is _Kind.OTHER for kind in kinds)


def _contents(container: _Container) -> _Container:
    return dict(container) if isinstance(container, dict) else list(container)


def _edits(container: _Container, old: _Container, new: _Container) -> list[Edit]:
    """What turns a container that holds `old` into one that holds `new`."""
    if isinstance(container, dict):
        return _edits_of_dict(container, old, new)
    is_extended = len(old) <= len(new) and all(map(operator.is_, old, new))
    if is_extended and len(old) == len(new):
        return []
    add = container.update if isinstance(container, set) else container.extend
    if is_extended:
        return [functools.partial(add, new[len(old) :])]
    return [container.clear, functools.partial(add, new)]


def _edits_of_dict(
    container: dict[Any, Any], old: dict[Any, Any], new: dict[Any, Any]
) -> list[Edit]:
    removed = [key for key in old if key not in new]
    assigned = [(key, value) for key, value in new.items() if old.get(key, _ABSENT) is not value]
    edits: list[Edit] = [functools.partial(_remove, container, key) for key in removed]
    if assigned:
        edits.append(functools.partial(_update, container, assigned))
    if any(key not in old for key, _ in assigned):
        edits.append(functools.partial(_reorder, container, list(new)))
    return edits


def _remove(container: dict[Any, Any], key: object) -> None:
    container.pop(key, None)


def _update(container: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    """Assign one by one, because a `Counter` would add."""
    for key, value in items:
        container[key] = value


def _reorder(container: dict[Any, Any], keys: list[Any]) -> None:
    """A key that was popped comes back last, and a step may unpack a batch by its order."""
    if container.keys() == set(keys) and list(container) != keys:
        for key in keys:
            container[key] = container.pop(key)


def _truncate(container: _Container, length: int) -> None:
    """Take back what was added to the end. A set has no end."""
    if isinstance(container, set):
        return
    take_last = container.popitem if isinstance(container, dict) else container.pop
    while len(container) > length:
        take_last()
