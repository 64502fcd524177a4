"""Snapshots of what one forward pass carries into the next, such as BatchNorm statistics."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from halfstep._arrays.torch import DTensor
from halfstep.core.state import Scalar
from halfstep.torch import _compat
from halfstep.torch._copies import Copies, Habits, choose

_Table: TypeAlias = dict[str, Any]

_EVERY_MODULES = set(vars(nn.Module()))
_ABSENT = object()


def _holds_tensors(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


def _alike(a: object, b: object) -> bool:
    both = type(a) is type(b) is Tensor
    return both and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)  # type: ignore[attr-defined]


class Carried:
    """A model's buffers, frozen weights and attributes that hold tensors, as they are now."""

    def __init__(self, model: nn.Module, habits: Habits | None = None) -> None:
        self._modules: list[list[tuple[_Table, _Table]]] = []
        tensors: list[object] = []
        frozen: list[Tensor] = []
        for module in model.modules():
            buffers, weights = _compat.tables(module)
            tensors += buffers.values()
            frozen += (
                p for p in weights.values() if type(p) is nn.Parameter and not p.requires_grad
            )
            tables = [buffers] if buffers else []
            # PyTorch's own modules keep their state in buffers, and their machinery in attributes.
            if not _compat.is_pytorchs_own(module):
                tables = [buffers, attributes := vars(module)]
                tensors += (attributes[name] for name in attributes.keys() - _EVERY_MODULES)
            if tables:
                self._modules.append([(table, table.copy()) for table in tables])
        plain = {id(t): t for t in tensors if type(t) in (Tensor, DTensor) and t.is_leaf}  # type: ignore[attr-defined]
        if frozen and any(map(_compat.is_fully_sharded, model.modules())):
            frozen = []  # FSDP2 frees and refills their memory.
        self._copies = Copies(plain.values(), frozen, Habits() if habits is None else habits)  # type: ignore[arg-type]

    def restore(self) -> None:
        self.keep_finite_if(False)

    def keep_finite_if(self, condition: Scalar) -> None:
        """Put back the old values, except where `condition` holds and the new one is finite."""
        self._copies.keep_finite_if(condition)
        for tables in self._modules:
            changes = list(_assignments(tables))
            if not any(_holds_tensors(old) or _holds_tensors(new) for *_, old, new in changes):
                continue
            if all(_alike(old, new) for *_, old, new in changes):
                with torch.enable_grad():
                    for table, name, old, new in changes:
                        table[name] = choose(condition, new, old)
            elif not condition:  # A cache has grown, say. Its length goes back along with it.
                for table, name, old, _ in changes:
                    table[name] = old
                    if old is _ABSENT:
                        del table[name]


def _assignments(tables: list[tuple[_Table, _Table]]) -> Iterator[tuple[_Table, str, Any, Any]]:
    """Each name that was given another object, with the old one and the new."""
    for now, then in tables:
        if [*map(id, now.values())] != [*map(id, then.values())]:
            for name in (now.keys() | then.keys()) - _EVERY_MODULES:
                if (old := then.get(name, _ABSENT)) is not (new := now.get(name, _ABSENT)):
                    yield now, name, old, new
