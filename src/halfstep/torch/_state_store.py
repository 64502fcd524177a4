"""Where a PyTorch scaler's state lives, and how a step's verdict gets to it without a wait."""

import enum
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from halfstep._arrays import torch as arrays
from halfstep.core import machine
from halfstep.core.state import (
    FLOAT_FIELDS,
    HOST,
    INT_FIELDS,
    Namespace,
    Observation,
    Scalar,
    State,
)

Advance: TypeAlias = Callable[[Namespace, State, Observation], State]
"""The rule, as a function."""


class Mode(enum.Enum):
    """Where the state is."""

    HOST = enum.auto()
    """In Python numbers."""

    PENDING = enum.auto()
    """In Python numbers that are one step old. That step's verdict is on its way to the host."""

    PINNED = enum.auto()
    """In pinned memory, where a CUDA graph reads and writes it on every replay. This is final."""


class PendingState:
    """The state after a step whose sum of squares is still being copied to the host."""

    def __init__(self, before: State, total: Tensor, advance: Advance) -> None:
        self._before = before
        self._advance = advance
        self._after: State | None = None
        self._total = total.reshape(1).to("cpu", non_blocking=True)
        self._copied = None
        if type(total) is Tensor and not total.is_cpu:
            self._copied = torch.Event(total.device)
            self._copied.record(torch.accelerator.current_stream(total.device))

    def read(self) -> State:
        """Wait for that number alone, and not for the work that was queued after it."""
        if self._after is None:
            # A capture begins with a wait, and allows no other.
            if self._copied is not None and not arrays.is_capturing():
                self._copied.synchronize()
            observation = machine.observation_from_sum(self._total.tolist()[0])
            self._after = machine.in_float32(self._advance(HOST, self._before, observation))
        return self._after


class PinnedState:
    """The state in pinned memory."""

    def __init__(self, scale: Tensor) -> None:
        self._device = scale.device
        pin = scale.is_cuda and type(scale) is Tensor
        self._floats = torch.zeros(
            len(FLOAT_FIELDS), dtype=torch.float32, device="cpu", pin_memory=pin
        )
        self._ints = torch.zeros(len(INT_FIELDS), dtype=torch.int64, device="cpu", pin_memory=pin)

    def _wait(self) -> None:
        if self._device.type == "cuda" and not arrays.is_capturing():
            torch.cuda.synchronize(self._device)

    def read(self) -> State:
        """The state as Python numbers, once the device has finished."""
        self._wait()
        return State(*self._floats.tolist(), *self._ints.tolist())

    def write(self, state: State) -> None:
        """Write Python numbers, once the device has finished."""
        self._wait()
        self._floats.numpy()[:] = state[: len(FLOAT_FIELDS)]
        self._ints.numpy()[:] = state[len(FLOAT_FIELDS) :]

    def read_on_device(self) -> State:
        """The state as tensors, which the device fills when it gets to it."""
        floats = self._floats.to(self._device, non_blocking=True, copy=True)
        ints = self._ints.to(self._device, non_blocking=True, copy=True)
        return State(*floats, *ints)

    def write_on_device(self, state: State) -> None:
        """Write tensors, when the device gets to it."""
        floats = [self._as_tensor(x, torch.float32) for x in state[: len(FLOAT_FIELDS)]]
        ints = [self._as_tensor(x, torch.int64) for x in state[len(FLOAT_FIELDS) :]]
        self._floats.copy_(torch.stack(floats), non_blocking=True)
        self._ints.copy_(torch.stack(ints), non_blocking=True)

    def _as_tensor(self, value: Scalar, dtype: torch.dtype) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(dtype)
        return torch.full((), value, dtype=dtype, device=self._device)


class StateStore:
    """The one owner of a scaler's state.

    Attributes:
        mode: Where the state is.
        latest: The newest state that the host has seen. Reading it never waits.
        pending: The state to come, in the mode `PENDING`.
        scale: The scale on the device, which is updated in place. `None` until it is first used.
    """

    def __init__(self, state: State) -> None:
        self.mode = Mode.HOST
        self.latest = state
        self.pending: PendingState | None = None
        self.scale: Tensor | None = None
        self._pinned: PinnedState | None = None

    def scale_on(self, device: torch.device) -> Tensor:
        """The present scale, as a tensor on that device."""
        if self.scale is None:
            self.scale = torch.full((), self.latest.scale, dtype=torch.float32, device=device)
            self._pinned = PinnedState(self.scale)  # Memory cannot be pinned during a capture.
        self._catch_up()
        if self.mode is Mode.PINNED:
            assert self._pinned is not None
            self.scale.copy_(self._pinned.read_on_device().scale)
        return self.scale.to(device, non_blocking=True)

    def _catch_up(self) -> None:
        """Take in a pending step, and notice a capture."""
        if self.mode is Mode.PINNED or self.scale is None or self._pinned is None:
            return
        is_on_device = self.mode is Mode.PENDING or self.scale.is_cuda
        if self.pending is not None:
            self.write(self.pending.read())
        if is_on_device and arrays.is_capturing():
            self._pinned.write(self.latest)
            self.mode = Mode.PINNED

    def keep_scale_of_gradients(self) -> None:
        """Catch up, but not on the scale: a loss that was not scaled since has met the old one."""
        if self.mode is Mode.PENDING:
            scale = self.latest.scale
            self.write(self.read()._replace(scale=scale))

    def read(self) -> State:
        """The state as Python numbers. May wait on the device."""
        if self.mode is Mode.PENDING:
            self._catch_up()
        if self.mode is Mode.PINNED:
            assert self._pinned is not None
            return self._pinned.read()
        return self.latest

    def write(self, state: State) -> None:
        """Replace the state with Python numbers. A pending step is dropped."""
        state = machine.in_float32(state)
        is_pinned = self.mode is Mode.PINNED
        if self.scale is not None and (is_pinned or state.scale != self.latest.scale):
            self.scale.fill_(state.scale)
        self.latest = state
        self.pending = None
        if is_pinned:
            assert self._pinned is not None
            self._pinned.write(state)
        else:
            self.mode = Mode.HOST

    def advance(self, total: Scalar, advance: Advance) -> None:
        """Move the state on by a step whose sum over ranks is `total`. Waits on no device."""
        if not isinstance(total, Tensor):
            self.write(advance(HOST, self.read(), machine.observation_from_sum(total)))
        elif self.mode is Mode.PINNED:
            assert self._pinned is not None
            assert self.scale is not None
            before = self._pinned.read_on_device()
            after = advance(torch, before, machine.observation_from_sum(total))
            self.scale.copy_(after.scale)
            self._pinned.write_on_device(after)
        else:
            self.pending = PendingState(self.read(), total, advance)
            self.mode = Mode.PENDING
