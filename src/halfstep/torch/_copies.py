"""Copies of tensors that a pass may change in place, at no cost for large ones that it does not."""

import dataclasses
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._arrays import torch as arrays
from halfstep.core.state import Scalar

SMALL = 2**18
"""Bytes. To copy a tensor of this size is as cheap as to watch it."""

# Bytes of large tensors whose habit one snapshot tries to learn, by a lazy copy. A kernel may ask
# to write what it only reads, and that makes the copy real.
_LEARNING_BUDGET = 2**28

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


# A write of the same values, as in a moving average's first steps, cannot be told from a kernel's
# request. Only so many of them, with no change, show that the tensor is constant.
_IDLE_WRITES_OF_A_CONSTANT = 16


@dataclasses.dataclass
class _Habit:
    """What passes were seen to do to a tensor."""

    changes: bool = False
    is_only_read: bool = False  # So a lazy copy of it costs no memory.
    idle_writes: int = 0


MutationCache: TypeAlias = WeakIdKeyDictionary
"""The habit of each large or frozen tensor."""


def bits(tensor: Tensor) -> Tensor:
    """This rank's values, in a dtype that has all operations. float8 and uint32 do not.

    Autograd does not count a write to them, so a graph outside the step can still be used.
    """
    tensor = arrays.local(tensor.data)
    if tensor.is_complex() or _can_be_nan(tensor):
        return tensor
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


def _can_be_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _joined(tensors: list[Tensor]) -> Tensor:
    flat = [tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors]
    return torch.cat(flat)


def _parts_like(tensors: list[Tensor], joined: Tensor) -> list[Tensor]:
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def choose(condition: Scalar, new: Tensor, old: Tensor) -> Tensor:
    """The new values where `condition` holds and they are finite. Masks hold -inf on purpose."""
    if condition is False:
        return old
    if not _can_be_nan(new):
        return new if condition is True else new.where(condition.to(new.device), old)
    keep = new < math.inf
    if condition is not True:
        keep = keep & condition.to(new.device)
    return new.where(keep, old)


def is_writable(tensor: Tensor) -> bool:
    """Whether a pass can change its values in place, and they can be copied back."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.is_meta or tensor.is_quantized:
        return False
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()  # An expanded one is read-only.


class TensorSnapshot:
    """The values of `tensors` and of `frozen` weights, as they are now.

    Small tensors are copied, all in one go. The rest get a copy that takes no memory until one of
    the two is written to. Where that cannot be had, a tensor is copied once it was seen to change.
    """

    def __init__(
        self, tensors: Iterable[Tensor], frozen: Iterable[Tensor], cache: MutationCache
    ) -> None:
        self._cache = cache
        self._groups: dict[object, list[Tensor]] = defaultdict(list)  # Each is copied in one go.
        self._single: list[tuple[Tensor, Tensor, _Habit]] = []  # With a copy, perhaps a lazy one.
        self._watched: list[tuple[Tensor, int, _Habit]] = []  # With its version.
        large = []
        for tensor in filter(is_writable, tensors):
            if tensor.nbytes <= SMALL:
                self._groups[tensor.device, tensor.dtype].append(tensor)
            else:
                large.append(tensor)
        # Buffers are likelier to change than frozen weights are, and small tensors than large.
        large.sort(key=Tensor.numel)
        large += sorted(filter(is_writable, frozen), key=Tensor.numel)
        self._add_by_habit(large)
        self._bits = [[bits(tensor) for tensor in group] for group in self._groups.values()]
        self._joined = [_joined(group) for group in self._bits]

    def _add_by_habit(self, tensors: list[Tensor]) -> None:
        budget = _LEARNING_BUDGET
        for tensor in tensors:
            habit = self._cache.get(tensor) or self._cache.setdefault(tensor, _Habit())
            copy = None
            if habit.changes:
                copy = tensor.detach().clone()
            elif habit.is_only_read:
                copy = arrays.lazy_clone(tensor)
            elif habit.idle_writes < _IDLE_WRITES_OF_A_CONSTANT and not _is_packed_weight(tensor):
                copy = arrays.lazy_clone(tensor) if tensor.nbytes < budget else None
                budget -= 0 if copy is None else tensor.nbytes
            if copy is not None:
                self._single.append((tensor, copy, habit))
            elif not tensor.is_inference():  # Such a tensor counts no writes.
                self._watched.append((tensor, arrays.version(tensor), habit))

    @torch.no_grad()
    def keep_finite_if(self, condition: Scalar) -> None:
        """Put back the old values, except where `condition` holds and the new one is finite."""
        for group, old in zip(self._bits, self._joined, strict=True):
            if condition is True and not _can_be_nan(old):
                continue
            values = old if condition is False else choose(condition, _joined(group), old)
            arrays.restore_(group, _parts_like(group, values))
        for tensor, copy, habit in self._single:
            habit.is_only_read = arrays.is_untouched(tensor, copy)
            if habit.is_only_read or tensor.shape != copy.shape:
                continue
            new = bits(tensor)
            old = bits(copy)
            if not habit.changes:
                habit.changes = not torch.equal(new, old)
                habit.idle_writes += 1
            new.copy_(choose(condition, new, old))
        for tensor, version, habit in self._watched:
            if arrays.version(tensor) != version and not habit.changes:
                self._note_late_change(tensor, habit)

    def _note_late_change(self, tensor: Tensor, habit: _Habit) -> None:
        habit.changes = True
        if bits(tensor).isnan().any():
            warnings.warn(
                f"A forward pass wrote NaN into a tensor of shape {tuple(tensor.shape)} "
                "that had never changed before, so it could not be rolled back. Reset it.",
                RuntimeWarning,
                stacklevel=2,
            )

    def copies(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor that was copied, with the bits that it had."""
        for tensors, group, joined in zip(
            self._groups.values(), self._bits, self._joined, strict=True
        ):
            yield from zip(tensors, _parts_like(group, joined), strict=True)
        for tensor, copy, _ in self._single:
            yield tensor, bits(copy)

    def edits_until(self, later: "TensorSnapshot") -> list[Callable[[], object]]:
        """The writes that were made between the two snapshots."""
        before = {id(tensor): old for tensor, old in self.copies()}
        return [
            functools.partial(_write, tensor, new)
            for tensor, new in later.copies()
            if id(tensor) in before and not are_same(before[id(tensor)], new)
        ]


def _is_packed_weight(tensor: Tensor) -> bool:
    """A large tensor of integers is most likely a quantized weight, which kernels only read."""
    return tensor.nbytes > SMALL and not (_can_be_nan(tensor) or tensor.is_complex())


def are_same(old: Tensor, new: Tensor) -> bool:
    """Whether two tensors hold the same values, NaN included."""
    if old.shape != new.shape or old.dtype != new.dtype:
        return False
    return torch.equal(old, new) or bool(((old == new) | (old.isnan() & new.isnan())).all())


def _write(tensor: Tensor, values: Tensor) -> None:
    bits(tensor).copy_(values)
