"""What a front end tells the diagnosis: the model's layers, and a record of one pass."""

import abc
import collections
import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from halfstep.diagnosis.ranges import Range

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
    code: object  # Its class or function, unless it is one of the framework's own.


def smallest_epsilon(layer: object) -> float | None:
    settings = (value for name, value in vars(layer).items() if "eps" in name.lower())
    return min(
        (value for value in settings if isinstance(value, float) and value > 0), default=None
    )


class Weight(NamedTuple):
    """A floating-point weight or buffer, as a probe hands it over for screening."""

    path: str  # Of its layer.
    name: str
    trainable: bool
    is_statistic: bool  # A mean or a variance, which must be finite although it is not trained.
    values: np.ndarray  # All of them, or just the least and the greatest.


def names_a_statistic(name: str) -> bool:
    """Whether a word of the name is a mean or a variance: "running_var" is, "variant" is not."""
    words = re.findall("[a-z]+", name.lower())
    return any(word.removesuffix("s") in ("mean", "var", "variance") for word in words)


class Site(NamedTuple):
    """One operation in the user's code, for a front end that watches operations and not layers."""

    operation: str
    line: str
    source: str
    steps: tuple[int, ...]  # Of the scans around it.

    def __str__(self) -> str:
        steps = f", at index {', '.join(map(str, self.steps))} of its scan," if self.steps else ""
        return f"`{self.operation}`{steps}" + f" at {self.line}" * bool(self.line)


@dataclasses.dataclass(eq=False)
class Event:
    """Tensors going into a layer, or coming out of it."""

    path: str
    entering: bool
    scope: "Event | None"  # The entry of the layer that made this call, or that now returns.
    random: bool  # Whether, since the event before, numbers were drawn that depend on the dtype.
    site: Site | None = None
    values: list[Range] = dataclasses.field(default_factory=list)
    gradients: dict[int, Range] = dataclasses.field(default_factory=dict)  # By place in `values`.

    @property
    def peak(self) -> float:
        return max((r.peak for r in self.values), default=0.0)

    @property
    def broken(self) -> bool:
        return any(r.broken for r in self.values)

    @property
    def half(self) -> bool:
        return any(r.half for r in self.values)

    @property
    def whole(self) -> bool:
        return any(r.whole for r in self.values)


class Raised(NamedTuple):
    """An exception that ended a pass."""

    message: str
    line: str | None  # The user's own that led to it.
    source: str = ""


class Trace:
    """One forward pass and, in training, one backward. Gradients are times `scale`."""

    def __init__(
        self, scale: float, training: bool = True, on_event: Callable[[], None] = lambda: None
    ) -> None:
        self.scale, self.training, self._on_event = scale, training, on_event
        self.events: list[Event] = []
        self.loss: float | None = None
        self.outputs: list[Range] = []  # Of a model that has no loss.
        self.weight_gradients: dict[tuple[str, str], Range] = {}  # By layer and name.
        self.multiply_adds = collections.Counter[tuple[str, bool]]()  # By layer, and if in float16.
        self.raised: Raised | None = None
        self.narrow_at: str | None = None  # Where a float32 pass could not be kept to float32.
        self.watching = True  # If not, only the loss and the weights' gradients are wanted.
        self.drew = False  # For `Event.random`.
        self._open: list[Event] = []

    @property
    def scope(self) -> Event | None:
        """The entry of the layer that is running, or that raised."""
        return self._open[-1] if self._open else None

    @property
    def path(self) -> str:
        return self._open[-1].path if self._open else LOSS

    def enter(self, path: str, site: Site | None = None) -> Event:
        self._open.append(self._add(Event(path, True, self.scope, self.drew, site)))
        return self._open[-1]

    def leave(self, path: str) -> Event:
        while (entry := self._open.pop()).path != path:  # A layer may catch another's exception.
            pass
        return self._add(Event(path, False, entry, self.drew, entry.site))

    def _add(self, event: Event) -> Event:
        self.events.append(event)
        self.drew = False
        self._on_event()
        return event

    def count_product(self, multiply_adds: int, half: bool) -> None:
        self.multiply_adds[self.path, half] += multiply_adds

    @property
    def result_broken(self) -> bool:
        return any(r.broken for r in self.outputs) or not math.isfinite(self.loss or 0.0)

    @property
    def gradients_broken(self) -> bool:
        return any(r.broken for r in self.weight_gradients.values())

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

    has_loss = True
    """If not, outputs are compared, in evaluation mode."""

    has_modes = True
    """Whether it can be run in evaluation mode as well as in training mode."""

    has_structure = True
    """Whether its layers are known whatever the batch, so that a plan can be placed by them."""

    loss_code: object = None
    """The user's loss function."""

    notes: tuple[str, ...] = ()
    """Sentences for the report, about parts of the model that the probe leaves out."""

    def held_objects(self) -> Iterable[object]:
        """The layers' attributes, among which there may be random generators."""
        return ()

    def bookmark_randomness(self) -> Callable[[], None]:
        """Return a function that rewinds the framework's global generators to where they are."""
        return lambda: None

    def build(self, batch: Batch) -> None:  # noqa: B027
        """Fill in `layers`, if that takes a batch. This is called first."""

    @abc.abstractmethod
    def weights(self) -> Iterator[Weight]:
        """Each floating-point weight or buffer."""

    @abc.abstractmethod
    def inputs(self, batch: Batch) -> list[np.ndarray]:
        """The batch's floating-point arrays."""

    @abc.abstractmethod
    def run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        """Record a pass: in float16 but for the layers in `float32`; all in float32 if `None`."""

    @abc.abstractmethod
    def on_zeros(self, path: str, half: bool) -> Range | None:
        """A layer's output for zeros like its latest input, if it takes just one tensor."""
