"""Copies of tensors that a pass may change in place, at no cost for large ones that it does not."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._arrays import torch as arrays
from halfstep.core.state import Scalar

_SMALL = 2**18  # Bytes. Copying is as cheap as watching.
_FROZEN_BUDGET = 2**28  # A kernel may ask to write what it only reads, and so cause a copy.
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHANGES, _CONSTANT = "changes", "constant"

Habits = WeakIdKeyDictionary
"""What earlier steps showed of each large or frozen tensor: that it changes, or is constant."""


def _bits(tensor: Tensor) -> Tensor:
    """This rank's values, in a dtype that has all operations. float8 and uint32 do not."""
    tensor = arrays.local(tensor.detach())
    usual = tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)
    return tensor if usual else tensor.view(_SAME_SIZE[tensor.itemsize])


def _join(tensors: list[Tensor]) -> Tensor:
    flat = [tensor.reshape(-1) for tensor in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0].clone()


def choose(condition: Scalar, new: Tensor, old: Tensor) -> Tensor:
    """The new values where `condition` holds and they are finite. Masks hold -inf on purpose."""
    if condition is False:
        return old
    keep = new < math.inf if new.is_floating_point() and new.itemsize > 1 else None
    if condition is not True:
        keep = condition.to(new.device) if keep is None else keep & condition.to(new.device)
    return new if keep is None else new.where(keep, old)


def _is_writable(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_inference():
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()  # An expanded one is read-only.


class Copies:
    """The values of `tensors` and of `frozen` weights, as they are now.

    Small tensors are copied, all in one go. The rest get a copy that takes no memory until one of
    the two is written to. Where that cannot be had, a tensor is copied once it was seen to change.
    """

    def __init__(self, tensors: Iterable[Tensor], frozen: list[Tensor], habits: Habits) -> None:
        self._habits = habits
        self._lazy: list[tuple[Tensor, Tensor]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._groups: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in filter(_is_writable, tensors):
            self._add(tensor, _CHANGES if tensor.nbytes <= _SMALL else habits.get(tensor))
        budget = _FROZEN_BUDGET
        for weight in sorted(filter(_is_writable, frozen), key=Tensor.numel):
            budget -= weight.nbytes
            self._add(weight, habits.get(weight, None if budget > 0 else _CONSTANT))
        self._saved = [_join(group) for group in self._groups.values()]

    def _add(self, tensor: Tensor, habit: str | None) -> None:
        if habit is _CHANGES and not isinstance(tensor, nn.Parameter):
            bits = _bits(tensor)
            alone = id(tensor) if tensor.nbytes > _SMALL else None
            self._groups[bits.device, bits.dtype, alone].append(bits)
        elif habit is _CHANGES:  # `weight.data = ...` gives it other memory than a view would see.
            self._lazy.append((tensor, tensor.detach().clone()))
        elif habit is None and (copy := arrays.lazy_clone(tensor)) is not None:
            self._lazy.append((tensor, copy))
        else:
            self._versions.append((tensor, arrays.version(tensor)))

    @torch.no_grad()
    def keep_finite_if(self, condition: Scalar) -> None:
        """Put back the old values, except where `condition` holds and the new one is finite."""
        for group, old in zip(self._groups.values(), self._saved, strict=True):
            values = old if condition is False else choose(condition, _join(group), old)
            parts = values.split([t.numel() for t in group])
            arrays.restore_(group, [p.view(t.shape) for p, t in zip(parts, group, strict=True)])
        for tensor, old in self._lazy:
            if arrays.is_untouched(tensor, old) or tensor.shape != old.shape:
                continue
            new, old = _bits(tensor), _bits(old)
            if self._habits.get(tensor) is not _CHANGES:
                self._habits[tensor] = _CONSTANT if torch.equal(new, old) else _CHANGES
            new.copy_(choose(condition, new, old))
        for tensor, version in self._versions:
            if arrays.version(tensor) != version and self._habits.get(tensor) is not _CHANGES:
                self._habits[tensor] = _CHANGES
                if _bits(tensor).isnan().any():
                    warnings.warn(
                        f"A forward pass wrote NaN into a tensor of shape {tuple(tensor.shape)} "
                        "that had never changed before, so it could not be rolled back. Reset it.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
