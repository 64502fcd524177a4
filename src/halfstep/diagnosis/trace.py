"""What a front end tells the diagnosis: the model's layers, and a record of one pass."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import numpy as np

from halfstep.diagnosis.ranges import Range, measure

Batch: TypeAlias = Any
"""One batch, as the user's loss function takes it."""

ROOT = "<model>"
LOSS = "<loss>"


@dataclasses.dataclass(frozen=True)
class Layer:
    path: str
    name: str
    kind: str
    parent: str | None
    is_leaf: bool
    is_list: bool  # A container whose class says nothing about what it holds.
    shapes: tuple[tuple[int, ...], ...]  # Of its own weights.
    casts_inputs: bool  # To float16, even when they arrive in float32.
    epsilon: float | None  # Its smallest setting with "eps" in the name.
    is_custom: bool  # Not one of the framework's own.


def smallest_epsilon(layer: object) -> float | None:
    settings = (value for name, value in vars(layer).items() if "eps" in name.lower())
    return min(
        (value for value in settings if isinstance(value, float) and value > 0), default=None
    )


@dataclasses.dataclass(eq=False)
class Event:
    """Tensors going into a layer, or coming out of it."""

    path: str
    entering: bool
    scope: "Event | None"  # The entry of the layer that made this call, or that now returns.
    random: bool  # Whether random numbers were drawn since the event before.
    values: list[Range] = dataclasses.field(default_factory=list)
    gradients: list[Range] = dataclasses.field(default_factory=list)

    @property
    def peak(self) -> float:
        return max((r.peak for r in self.values), default=0.0)

    @property
    def broken(self) -> bool:
        return any(r.broken for r in self.values)

    @property
    def half(self) -> bool:
        return any(r.half for r in self.values)

    def saw_value(self, array: np.ndarray) -> None:
        self.values.append(measure(array))

    def saw_gradient(self, array: np.ndarray) -> None:
        self.gradients.append(measure(array, masks=False))


class Trace:
    """One forward and backward pass. Gradients are as they were computed, so times `scale`."""

    def __init__(self, scale: float, on_event: Callable[[], None] = lambda: None) -> None:
        self.scale, self._on_event = scale, on_event
        self.loss = float("nan")
        self.events: list[Event] = []
        self.weight_gradients: list[tuple[str, Range]] = []  # With the path of the owning layer.
        self._open: list[Event] = []

    def enter(self, path: str, random: bool = False) -> Event:
        event = self._add(Event(path, True, self._open[-1] if self._open else None, random))
        self._open.append(event)
        return event

    def leave(self, path: str, random: bool = False) -> Event:
        return self._add(Event(path, False, self._open.pop(), random))

    def _add(self, event: Event) -> Event:
        self.events.append(event)
        self._on_event()
        return event

    def saw_weight_gradient(self, path: str, array: np.ndarray) -> None:
        self.weight_gradients.append((path, measure(array, masks=False)))

    @property
    def gradients_broken(self) -> bool:
        return any(r.broken for _, r in self.weight_gradients)

    def matched(self, other: "Trace") -> list[tuple[Event, Event]]:
        """Each event with its counterpart: the same call of the same layer in `other`."""
        queues: dict[tuple[str, bool], list[Event]] = {}
        for event in reversed(other.events):
            queues.setdefault((event.path, event.entering), []).append(event)
        found = ((e, queues.get((e.path, e.entering))) for e in self.events)
        return [(event, queue.pop()) for event, queue in found if queue]


class Probe(abc.ABC):
    """Runs one model. Every method leaves it, and all random state, as it was."""

    layers: dict[str, Layer]
    """By path, each parent before its children, starting with `ROOT`."""

    pins_inherit: bool
    """Whether keeping a layer in float32 keeps the layers inside it so too."""

    @abc.abstractmethod
    def build(self, batch: Batch) -> None:
        """Fill in `layers`, creating any that do not exist yet. This is called first."""

    @abc.abstractmethod
    def weights(self) -> Iterator[tuple[str, str, bool, np.ndarray]]:
        """The layer, name, trainability and value of each floating-point weight or statistic."""

    @abc.abstractmethod
    def inputs(self, batch: Batch) -> list[np.ndarray]:
        """The batch's floating-point arrays."""

    @abc.abstractmethod
    def run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        """Record a pass: in float16 but for the layers in `float32`; all in float32 if `None`."""

    @abc.abstractmethod
    def on_zeros(self, path: str, half: bool) -> Range | None:
        """A layer's output for zeros like its latest input, if it takes just one tensor."""
