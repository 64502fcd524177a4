"""Finds the largest value that float16 has to hold in a pass, with one wait on each device."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from halfstep._arrays import torch as arrays
from halfstep.diagnosis.trace import Trace
from halfstep.torch import _compat, _layers, _repair
from halfstep.torch._taps import floats_in


class _Peaks:
    """The largest values so far, which stay on their devices."""

    def __init__(self) -> None:
        self._by_device: dict[torch.device, list[Tensor]] = collections.defaultdict(list)

    def note_inputs(self, module: nn.Module, args: tuple[object, ...]) -> None:
        """Autocast narrows those of a product. Others may be masks, which are very negative."""
        is_product = _layers.has_products(module)
        for tensor in floats_in(args):
            if is_product or tensor.dtype == torch.float16:
                self._note(tensor, with_negative=is_product)

    def note_outputs(self, module: nn.Module, args: object, output: object) -> None:
        """Those that are in float16."""
        for tensor in floats_in(output):
            if tensor.dtype == torch.float16:
                self._note(tensor, with_negative=True)

    def _note(self, tensor: Tensor, with_negative: bool) -> None:
        values = arrays.local(tensor.detach())
        if values.numel() and _compat.is_dense(values):
            low, high = values.aminmax()
            self._by_device[values.device] += [low, high] if with_negative else [high]

    def largest(self) -> float:
        """Of those that are finite."""
        groups = self._by_device.values()
        sizes = [abs(end) for group in groups for end in torch.stack(group).tolist()]
        return max(filter(math.isfinite, sizes), default=0.0)


@contextlib.contextmanager
def noted_in(trace: Trace, leaves: Iterable[nn.Module]) -> Iterator[None]:
    """Set the trace's `float16_peak`, from what goes into these layers and what comes out."""
    peaks = _Peaks()
    with contextlib.ExitStack() as hooks:
        for module in leaves:
            if not (_repair.is_treated(module) or isinstance(module, torch.jit.ScriptModule)):
                hooks.enter_context(module.register_forward_pre_hook(peaks.note_inputs))
                hooks.enter_context(module.register_forward_hook(peaks.note_outputs))
        yield
    with _compat.unobserved():
        trace.float16_peak = peaks.largest()
