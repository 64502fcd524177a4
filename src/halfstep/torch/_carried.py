"""Snapshots of what one forward pass carries into the next, such as BatchNorm statistics."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from halfstep._arrays.torch import DTensor
from halfstep.core.state import Scalar
from halfstep.torch import _compat
from halfstep.torch._copies import MutationCache, TensorSnapshot, choose
from halfstep.torch._repair import OVERRIDES

_MACHINERY = frozenset([*vars(nn.Module()), *OVERRIDES])  # What every module has, and repairs.
_ABSENT = object()

_Table: TypeAlias = dict[str, Any]


class _SavedTable(NamedTuple):
    """A module's buffers or attributes, with a copy."""

    now: _Table
    then: _Table


class _Assignment(NamedTuple):
    """A name that was given another object."""

    table: _Table
    name: str
    old: Any
    new: Any


class ModelSnapshot:
    """A model's buffers, frozen weights and attributes that hold tensors, as they are now.

    A weight that the optimizer does not hold counts as frozen, as those of a moving average do.

    Attributes:
        tensors: The buffers and attributes, by `id`.
        untrained: The weights that can take a gradient and have none yet, and that the optimizer
            does not hold.
        values: The copies.
    """

    def __init__(
        self,
        model: nn.Module,
        cache: MutationCache | None = None,
        modules: Sequence[nn.Module] | None = None,
        trained: Sequence[Tensor] | None = None,
    ) -> None:
        """Take the snapshot.

        Args:
            model: The model.
            cache: What earlier steps showed of its large tensors.
            modules: Its modules, from a caller that has listed them already.
            trained: The optimizer's weights; by default all that can take gradients.
        """
        modules = _compat.all_modules(model) if modules is None else modules
        self._tables: list[list[_SavedTable]] = []  # For each module.
        values: list[Any] = []
        all_weights: list[Any] = []
        for module in modules:
            buffers, weights = _compat.tables(module)
            values += buffers.values()
            all_weights += weights.values()
            if isinstance(module, torch.jit.ScriptModule):  # Its tables are not Python's.
                continue
            # PyTorch's own modules keep their state in buffers, and their machinery in attributes.
            if not _compat.is_pytorchs_own(module):
                attributes = vars(module)
                values += [attributes[name] for name in attributes.keys() - _MACHINERY]
                self._tables.append([_saved(buffers), _saved(attributes)])
            elif buffers:
                self._tables.append([_saved(buffers)])
        frozen = _frozen_among(all_weights, trained)
        if frozen and any(map(_compat.is_fully_sharded, modules)):
            frozen = []  # FSDP2 frees and refills their memory.
        self.untrained = [w for w in frozen if w.requires_grad and w.grad is None]
        self.tensors = {id(value): value for value in values if is_plain_leaf(value)}
        cache = MutationCache() if cache is None else cache
        self.values = TensorSnapshot(self.tensors.values(), frozen, cache)

    def restore(self) -> None:
        """Put it all back."""
        self.keep_finite_if(False)

    def keep_finite_if(self, condition: Scalar) -> None:
        """Put back the old values, except where `condition` holds and the new one is finite."""
        self.values.keep_finite_if(condition)
        for tables in self._tables:
            changes = [change for table in tables for change in _assignments(table)]
            if not any(_holds_tensors(each.old) or _holds_tensors(each.new) for each in changes):
                continue
            if all(_are_alike(change.old, change.new) for change in changes):
                with torch.enable_grad():
                    for table, name, old, new in changes:
                        table[name] = choose(condition, new, old)
            elif not condition:  # A cache has grown, say. Its length goes back along with it.
                for change in changes:
                    _take_back(change)

    def writes_until(self, later: "ModelSnapshot") -> list[Callable[[], object]]:
        """The writes to tensors that were made between the two snapshots."""
        return self.values.edits_until(later.values)


def is_plain_leaf(value: object) -> bool:
    """Whether it is a tensor that no graph has made, and that is not a weight."""
    return type(value) in (Tensor, DTensor) and value.is_leaf  # type: ignore[attr-defined]


def _frozen_among(weights: list[Any], trained: Sequence[Tensor] | None) -> list[Tensor]:
    plain = {id(weight): weight for weight in weights if type(weight) is nn.Parameter}
    if trained is None:
        return [weight for weight in plain.values() if not weight.requires_grad]
    for weight in trained:
        if weight.requires_grad:
            plain.pop(id(weight), None)
    return list(plain.values())


def _saved(table: _Table) -> _SavedTable:
    return _SavedTable(table, table.copy())


def _assignments(table: _SavedTable) -> Iterator[_Assignment]:
    now, then = table
    if len(now) == len(then) and all(map(operator.is_, now.values(), then.values())):
        return
    for name in (now.keys() | then.keys()) - _MACHINERY:
        old = then.get(name, _ABSENT)
        new = now.get(name, _ABSENT)
        if old is not new:
            yield _Assignment(now, name, old, new)


def _take_back(change: _Assignment) -> None:
    if change.old is _ABSENT:
        del change.table[change.name]
    else:
        change.table[change.name] = change.old


def _holds_tensors(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


def _are_alike(old: object, new: object) -> bool:
    if type(old) is not Tensor or type(new) is not Tensor:
        return False
    return old.shape == new.shape and old.dtype == new.dtype and old.device == new.device
