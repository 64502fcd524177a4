"""Passes the verdict and the state between the device and the host, without draining the queue."""

import torch
from torch import Tensor

from halfstep._arrays import torch as arrays
from halfstep.core.state import FLOAT_FIELDS, INT_FIELDS, State


class Later:
    """A number on its way to the host. Reading it waits for it alone, and not for later work."""

    def __init__(self, scalar: Tensor) -> None:
        self._copy, self._event = scalar.reshape(1).to("cpu", non_blocking=True), None
        if type(scalar) is Tensor and not scalar.is_cpu:
            self._event = torch.Event(scalar.device)
            self._event.record(torch.accelerator.current_stream(scalar.device))

    def read(self) -> float:
        if self._event is not None and not arrays.is_capturing():  # A capture begins with a wait.
            self._event.synchronize()
        return self._copy.tolist()[0]


class Board:
    """The state in pinned memory, where a CUDA graph reads and writes it on every replay."""

    def __init__(self, scale: Tensor) -> None:
        self._device, pinned = scale.device, scale.is_cuda and type(scale) is Tensor
        self._floats, self._ints = (
            torch.zeros(len(fields), dtype=dtype, device="cpu", pin_memory=pinned)
            for fields, dtype in ((FLOAT_FIELDS, torch.float32), (INT_FIELDS, torch.int64))
        )

    def _wait(self) -> None:
        if self._device.type == "cuda" and not arrays.is_capturing():
            torch.cuda.synchronize(self._device)

    def read(self) -> State:
        self._wait()
        return State(*self._floats.tolist(), *self._ints.tolist())

    def write(self, state: State) -> None:
        """Python numbers are written now, and tensors when the device gets to it."""
        split = len(FLOAT_FIELDS)
        for board, values in ((self._floats, state[:split]), (self._ints, state[split:])):
            if isinstance(state.scale, Tensor):
                board.copy_(torch.stack(values), non_blocking=True)
            else:
                self._wait()
                board.numpy()[:] = values

    def on_device(self) -> State:
        floats, ints = (
            x.to(self._device, non_blocking=True, copy=True) for x in (self._floats, self._ints)
        )
        return State(*floats, *ints)
