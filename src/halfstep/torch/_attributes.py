"""Snapshots of the Python state that a pass may change: counters, lists of metrics, a batch's keys.

They are shallow, and their cost does not grow with what an object holds. A large container, which
is data and not state, is never read. Only its length is noted, to take back what a pass appends.
"""

import collections
import dataclasses
import enum
import functools
import inspect
import operator
import pathlib
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from halfstep import _randomness
from halfstep.integrations import torchmetrics
from halfstep.torch import _compat
from halfstep.torch._repair import OVERRIDES

Edit: TypeAlias = Callable[[], object]
"""Makes one change again."""

_Container: TypeAlias = Any  # One of `_CONTAINERS`.

_CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONSTANTS = (torch.device, torch.dtype, np.dtype, np.generic, enum.Enum, pathlib.PurePath, range)
_CODE = (nn.Module, type, types.FunctionType, types.MethodType, types.ModuleType, functools.partial)

_MOST_COPIED = 1024  # Items. Of a longer container, only the length is noted.
_MOST_ENTERED = 64  # Items. What a longer container holds is not looked at.
_DEPTH = 3  # As in `trainer.metrics["train"]["accuracy"]`.
_DEPTH_IN_BATCH = 8
_MOST_NESTED = 128  # Values at one level of one owner.
_MOST_NESTED_IN_BATCH = 1024  # A language model's cache has several for each of its layers.

_MACHINERY = frozenset([*vars(nn.Module()), _compat.WHOLE_CALL]) - {"training"}
"""The hooks and tables that every module has. The tables are left to `ModelSnapshot`."""

_DATASETS = ("dataset", "train_dataset", "eval_dataset")
"""Attributes that hold data, however short they are. To copy them would only cost time."""

_ABSENT = object()


class AttributeSnapshot:
    """The attributes of some objects, and the containers in them, as they are now.

    Attributes:
        generators: The random generators that were found.
        arrays: The tensors and arrays that were found.
        copies: By its `id`, each container with a copy of it.
        lengths: By its `id`, each large container with its length.
        slots: By its object's `id` and its name, each slot's object and value.
    """

    def __init__(
        self, owners: Iterable[object] = (), batches: Iterable[object] = (), whole: bool = False
    ) -> None:
        """Take the snapshot.

        Args:
            owners: Objects whose attributes to note.
            batches: Data to note at any usual depth, whatever objects it is made of.
            whole: Copy large containers too, so that even what is taken from them comes back.
        """
        self.generators: list[object] = []
        self.arrays: list[Any] = []
        self.copies: dict[int, tuple[_Container, _Container]] = {}
        self.lengths: dict[int, tuple[_Container, int]] = {}
        self.slots: dict[tuple[int, str], tuple[object, object]] = {}
        self._whole = whole
        self._seen: set[int] = set()  # Many modules hold the same config.
        for owner in owners:
            values = self._note_attributes(owner)
            if values:
                self._note_levels(values, _DEPTH, _MOST_NESTED, _is_record)
        for batch in batches:
            self._note_levels([batch], _DEPTH_IN_BATCH, _MOST_NESTED_IN_BATCH, _is_small)

    def _note_levels(
        self, values: list[object], depth: int, most: int, may_enter: Callable[[object], bool]
    ) -> None:
        """Note the values, and so many levels of what they hold."""
        for _ in range(depth + 1):
            if not values:
                return
            inner: list[object] = []
            for value in values:
                inner += self._note(value, may_enter)
            values = [value for value in inner if type(value) not in _ATOMS][:most]

    def _note(self, value: Any, may_enter: Callable[[object], bool]) -> Iterable[object]:
        """Note the value if it holds state, and return what it holds in turn."""
        if id(value) in self._seen:
            return ()
        self._seen.add(id(value))
        cls: type = type(value)
        kind = _kind_of(cls)
        if kind is _Kind.CONTAINER:
            return self._note_container(value)
        if kind is _Kind.TUPLE and len(value) <= _MOST_ENTERED:
            return value
        if kind is _Kind.OBJECT and may_enter(value):
            return self._note_attributes(value)
        if kind is _Kind.GENERATOR:
            self.generators.append(value)
        if kind is _Kind.ARRAY:
            self.arrays.append(value)
        return ()

    def _note_attributes(self, owner: object) -> list[object]:
        """Copy the owner's attributes, and return the values that may hold more state."""
        if isinstance(owner, nn.Module):
            table = vars(owner)
            values = [value for name, value in table.items() if name not in _MACHINERY]
            if torchmetrics.is_metric(owner):
                self.copies |= {id(v): (v, list(v)) for v in values if isinstance(v, list)}
                values = [value for value in values if not isinstance(value, list)]
            buffers, _ = _compat.tables(owner)
            if buffers and not isinstance(owner, torch.jit.ScriptModule):
                self.copies[id(buffers)] = (buffers, dict(buffers))
        else:
            table = getattr(owner, "__dict__", {})
            slots = _slots_of(owner)
            values = [value for name, value in table.items() if name not in _DATASETS]
            values += slots.values()
            self.slots |= {(id(owner), name): (owner, value) for name, value in slots.items()}
        self.copies[id(table)] = (table, table.copy())
        return [value for value in values if type(value) not in _ATOMS]

    def _note_container(self, container: _Container) -> Iterable[object]:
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
        for (_, name), (owner, value) in self.slots.items():
            object.__setattr__(owner, name, value)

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
        for (owner_id, name), (owner, value) in later.slots.items():
            _, old = self.slots.get((owner_id, name), (owner, value))
            if old is not value:
                edits.append(functools.partial(object.__setattr__, owner, name, value))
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
    ARRAY = enum.auto()
    CONSTANT = enum.auto()  # A number, a text, a dtype or a piece of code.
    OTHER = enum.auto()  # A lock, a file or an iterator: none of it can be put back.


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Kind:
    if _randomness.is_generator(cls):
        return _Kind.GENERATOR
    has_attributes = cls.__dictoffset__ or _slot_names(cls)
    if issubclass(cls, _CONTAINERS):
        return _Kind.CONTAINER
    if issubclass(cls, tuple):
        return _Kind.TUPLE
    if issubclass(cls, Tensor | np.ndarray):
        return _Kind.ARRAY
    if issubclass(cls, (*_ATOMS, *_CONSTANTS, *_CODE)):
        return _Kind.CONSTANT
    return _Kind.OBJECT if has_attributes else _Kind.OTHER


@functools.lru_cache(maxsize=1024)
def _slot_names(cls: type) -> list[str]:
    tables = [vars(parent) for parent in cls.__mro__ if "__slots__" in vars(parent)]
    return [name for table in tables for name in table if inspect.ismemberdescriptor(table[name])]


def _slots_of(value: object) -> dict[str, object]:
    cls: type = type(value)
    names = _slot_names(cls)
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _is_small(value: object) -> bool:
    return len(getattr(value, "__dict__", ())) <= _MOST_ENTERED


def _is_record(value: object) -> bool:
    """Whether the object is a dataclass, or holds only data, as a running mean does.

    One that holds anything else, such as a loader or a logger, may be shared with a thread or
    mirror a file. To put back its attributes alone would break it.
    """
    if not _is_small(value):
        return False
    if dataclasses.is_dataclass(value):
        return True
    attributes = [*getattr(value, "__dict__", {}).values(), *_slots_of(value).values()]
    classes: set[type] = set(map(type, attributes))
    kinds = map(_kind_of, classes)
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
    if _compat.CHILDREN in container:  # It is a module's, whose repair is no effect of a pass.
        old = {key: value for key, value in old.items() if key not in OVERRIDES}
        new = {key: value for key, value in new.items() if key not in OVERRIDES}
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
    if len(container) < length:
        warnings.warn(
            f"The training step took items from a {type(container).__name__} of {length:,}, and "
            "then had to be run again. halfstep does not copy a container of over "
            f"{_MOST_COPIED:,} items, so they were not put back. Change it outside the step.",
            RuntimeWarning,
            stacklevel=1,
        )
    if isinstance(container, set):
        return
    take_last = container.popitem if isinstance(container, dict) else container.pop
    while len(container) > length:
        take_last()
