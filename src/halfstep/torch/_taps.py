"""Measures PyTorch tensors, and the gradients that later reach them, for the diagnosis."""

import contextlib
import dataclasses

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch_meter import METER
from halfstep.diagnosis.ranges import Range
from halfstep.diagnosis.trace import Batch, Event
from halfstep.torch import _compat
from halfstep.torch._batches import arrays_in


def floats_in(tree: Batch) -> list[Tensor]:
    return [x for x in arrays_in(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def range_of(tensor: Tensor, masks: bool = True) -> Range:
    """Measure a tensor, out of sight of autocast and of whatever watches the pass."""
    with _compat.unobserved():
        return METER.measure(tensor, masks)


@dataclasses.dataclass
class _Tap:
    """One tensor's range, and each event and place in it where the tensor was seen."""

    version: int
    value: Range
    places: list[tuple[Event, int]] = dataclasses.field(default_factory=list)

    def record_gradient(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        measured = range_of(gradient, masks=False)
        for event, index in self.places:
            event.gradients[index] = measured


class Taps:
    """Measures a tensor and its gradient once, however many layers it passes between.

    The hooks on gradients stay until `undo` is closed.
    """

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._taps = WeakIdKeyDictionary()

    def record(self, event: Event, tree: Batch) -> None:
        """Add the tree's floating-point tensors to the event."""
        for tensor in floats_in(tree):
            tap = self._tap_on(tensor)
            tap.places.append((event, len(event.values)))
            event.values.append(tap.value)

    def _tap_on(self, tensor: Tensor) -> _Tap:
        """The tensor's tap. One that was changed in place since gets a new one."""
        version = 0 if tensor.is_inference() else arrays.version(tensor)
        tap = self._taps.get(tensor)
        if tap is None or tap.version != version:
            tap = _Tap(version, range_of(tensor))
            self._taps[tensor] = tap
            if tensor.requires_grad:
                self._undo.enter_context(tensor.register_hook(tap.record_gradient))
        return tap
