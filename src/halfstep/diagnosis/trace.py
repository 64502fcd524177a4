"""What a front end tells the diagnosis: the model's layers, and a record of one pass."""

import abc
import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from halfstep.core.state import Tensor
from halfstep.diagnosis.plan import ROOT as ROOT
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.ranges import NUMPY, ROUNDS_TO_ZERO, Range

Batch: TypeAlias = Any
"""One batch, as the user's loss function takes it."""

LOSS = "<loss>"
"""What stands for a path in the loss function, outside every layer."""


@dataclasses.dataclass(frozen=True)
class Layer:
    """What the diagnosis knows of a layer, in any framework."""

    path: str
    name: str
    kind: str  # The name of its class.
    parent: str | None
    is_leaf: bool
    is_list: bool  # A container whose class says nothing about what it holds.
    shapes: tuple[tuple[int, ...], ...]  # Of its own weights.
    casts_inputs: bool  # To float16, even when they arrive in float32.
    epsilon: float | None  # Its smallest setting with "eps" in the name, or zero in float16.
    code: object  # Its class or function, unless it is one of the framework's own.


def smallest_epsilon(layer: object) -> float | None:
    """For `Layer.epsilon`, from a framework's own layer."""
    epsilons = []
    for name, value in vars(layer).items():
        is_positive = isinstance(value, float) and value > 0
        if is_positive and ("eps" in name.lower() or value <= ROUNDS_TO_ZERO):
            epsilons.append(value)
    return min(epsilons, default=None)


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
    line: str  # As "file.py:12".
    source: str  # The code on that line.
    steps: tuple[int, ...]  # Of the scans around it.

    def __str__(self) -> str:
        text = f"`{self.operation}`"
        if self.steps:
            indices = ", ".join(map(str, self.steps))
            text += f", at index {indices} of its scan,"
        if self.line:
            text += f" at {self.line}"
        return text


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
    def next_scope(self) -> "Event | None":
        """The entry of the layer that runs next: the one entered, or the one returned to."""
        if self.entering:
            return self
        return self.scope.scope if self.scope else None

    # Each of these is what `Range` says, of all the event's tensors together.

    @property
    def peak(self) -> float:
        return max((value.peak for value in self.values), default=0.0)

    @property
    def broken(self) -> bool:
        return any(value.broken for value in self.values)

    @property
    def masked_inf(self) -> bool:
        return any(value.masked_inf for value in self.values)

    @property
    def half(self) -> bool:
        return any(value.half for value in self.values)

    @property
    def whole(self) -> bool:
        return any(value.whole for value in self.values)


class Raised(NamedTuple):
    """An exception that ended a pass."""

    message: str
    line: str | None  # The user's own that led to it, as "file.py:12".
    source: str = ""  # The code on that line.


class Trace:
    """The record of one forward pass and, in training, one backward. A probe fills it in.

    Args:
        scale: The loss scale. The recorded gradients are times this.
        training: Whether the pass is in training mode.
        on_event: Called after each event, with their number so far.
    """

    def __init__(
        self, scale: float, training: bool = True, on_event: Callable[[int], None] | None = None
    ) -> None:
        self.scale = scale
        self.training = training
        # If not, only the result, the weights' gradients and `float16_peak` are wanted.
        self.watching = True
        self.float16_peak = 0.0  # The largest finite value in float16, masks aside, going forward.
        self.events: list[Event] = []
        self.loss: float | None = None
        self.outputs: list[Range] = []  # Of a model that has no loss.
        self.weight_gradients: dict[tuple[str, str], Range] = {}  # By layer and name.
        self.multiply_adds = collections.Counter[tuple[str, bool]]()  # By layer, and if in float16.
        self.raised: Raised | None = None
        self.narrow_at: str | None = None  # Where a float32 pass could not be kept to float32.
        self._on_event = on_event
        self._drew_by_dtype = False  # Since the last event.
        self._open: list[Event] = []  # The entries of the layers that have not returned yet.

    @property
    def scope(self) -> Event | None:
        """The entry of the layer that is running, or that raised."""
        return self._open[-1] if self._open else None

    @property
    def path(self) -> str:
        """That of the layer that is running, or that raised."""
        return self._open[-1].path if self._open else LOSS

    @property
    def result_broken(self) -> bool:
        """Whether the loss, or else an output, is not finite."""
        if self.loss is not None and not math.isfinite(self.loss):
            return True
        return any(output.broken for output in self.outputs)

    @property
    def gradients_broken(self) -> bool:
        """Whether any weight's gradient is not finite."""
        return any(gradient.broken for gradient in self.weight_gradients.values())

    def enter(self, path: str, site: Site | None = None) -> Event:
        """Record that a layer is called. The caller adds its inputs to the event."""
        event = self._add_event(path, entering=True, scope=self.scope, site=site)
        self._open.append(event)
        return event

    def leave(self, path: str) -> Event:
        """Record that a layer returns. The caller adds its outputs to the event."""
        entry = self._open.pop()
        while entry.path != path:  # A layer may catch the exception of one that it called.
            entry = self._open.pop()
        return self._add_event(path, entering=False, scope=entry, site=entry.site)

    def count_product(self, multiply_adds: int, half: bool) -> None:
        """Record a product or a convolution of the layer that is running."""
        self.multiply_adds[self.path, half] += multiply_adds

    def note_unmatched_draw(self) -> None:
        """Record that random numbers were drawn which a pass in another dtype would not draw."""
        self._drew_by_dtype = True

    def counterparts_in(self, other: "Trace") -> dict[Event, Event]:
        """For each event that has one, the same call of the same layer in `other`."""
        unmatched: dict[tuple[str, bool], collections.deque[Event]]
        unmatched = collections.defaultdict(collections.deque)
        for event in other.events:
            unmatched[event.path, event.entering].append(event)
        counterparts = {}
        for event in self.events:
            candidates = unmatched[event.path, event.entering]
            if candidates:
                counterparts[event] = candidates.popleft()
        return counterparts

    def _add_event(
        self, path: str, entering: bool, scope: Event | None, site: Site | None
    ) -> Event:
        event = Event(path, entering, scope, random=self._drew_by_dtype, site=site)
        self.events.append(event)
        self._drew_by_dtype = False
        if self._on_event is not None:
            self._on_event(len(self.events))
        return event


class Probe(abc.ABC):
    """Runs one model. Every method leaves it, and all random state, as it was."""

    layers: dict[str, Layer]
    """By path, each parent before its children, starting with `ROOT`."""

    pins_inherit: bool
    """Whether a layer's treatment reaches the layers inside it."""

    has_loss = True
    """If not, outputs are compared, in evaluation mode."""

    has_modes = True
    """Whether it can be run in evaluation mode as well as in training mode."""

    has_structure = True
    """Whether its layers are known whatever the batch, so that a plan can be placed by them."""

    may_be_served_in_half = False
    """Whether values that are float32 in these passes may be float16 when the model is served."""

    has_full_range = False
    """Whether all of it is rescaled already, so that only rounding can still do harm."""

    float32_is_slow = False
    """Whether a pass under `full_range` is much quicker than one in float32, as on a GPU."""

    meter = NUMPY
    """Measures its framework's arrays."""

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

    def computes_in_float16(self, batch: Batch) -> bool:
        """For a probe that cannot tell without a batch. If not, there is nothing to check."""
        return True

    @abc.abstractmethod
    def weights(self) -> Iterator[Weight]:
        """Each floating-point weight or buffer."""

    @abc.abstractmethod
    def inputs(self, batch: Batch) -> list[Tensor]:
        """The batch's floating-point arrays, as `meter` takes them."""

    @abc.abstractmethod
    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        """Record a pass: in float16 with the plan applied, or all in float32 if it is `None`."""

    @abc.abstractmethod
    def on_zeros(self, path: str, half: bool) -> Range | None:
        """A layer's output for zeros like its latest input, if it takes just one tensor."""
