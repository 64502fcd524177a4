"""Snapshots of a module's buffers, such as BatchNorm statistics."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from halfstep._arrays import torch as arrays
from halfstep.core.state import Scalar
from halfstep.torch import _compat


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat([arrays.local(t.detach()).reshape(-1) for t in tensors])


def _can_change(buffer: Tensor) -> bool:
    if buffer.is_sparse or nn.parameter.is_lazy(buffer):
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()  # An expanded one is read-only.


class Buffers:
    """The buffers as they are now, in one flat copy for each device and dtype."""

    def __init__(self, model: nn.Module) -> None:
        self._groups: dict[object, list[tuple[nn.Module, str, Tensor]]] = defaultdict(list)
        for module, name, buffer in _compat.buffer_slots(model):
            if _can_change(buffer):
                self._groups[buffer.device, buffer.dtype].append((module, name, buffer))
        self._saved = [_join([slot[2] for slot in group]) for group in self._groups.values()]

    def restore(self) -> None:
        self.keep_finite_if(False)

    @torch.no_grad()
    def keep_finite_if(self, condition: Scalar) -> None:
        """Put back the old values, except where `condition` holds and the new one is finite.

        -inf passes too: masks and log-probabilities hold it on purpose.
        """
        for group, old in zip(self._groups.values(), self._saved, strict=True):
            current = [self._current(*slot) for slot in group]
            values = old
            if condition is not False:
                new = _join(current)
                keep = new < math.inf if new.is_floating_point() else new.isfinite()
                values = new.where(
                    keep if condition is True else keep & condition.to(keep.device), old
                )
            targets = [arrays.local(t.detach()) for t in current]
            parts = values.split([t.numel() for t in targets])
            arrays.restore_(targets, [p.view(t.shape) for p, t in zip(parts, targets, strict=True)])

    @staticmethod
    def _current(module: nn.Module, name: str, before: Tensor) -> Tensor:
        """A module may assign a new tensor. One of another shape is a cache, and is left alone."""
        now = getattr(module, name, None)
        if now is before or now is None:
            return before
        return now if (now.shape, now.dtype) == (before.shape, before.dtype) else before
