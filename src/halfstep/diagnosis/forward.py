"""Where a float16 forward pass goes wrong, as opposed to where that spreads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from halfstep.diagnosis.drift import Drift
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.trace import LOSS, Event, Layer, Site, Trace

NEAR_LIMIT = FLOAT16_MAX / 4


@dataclasses.dataclass(frozen=True)
class Origin:
    """A place where trouble starts: in a layer, or in the arithmetic between the layers in it."""

    kind: str
    path: str
    position: int  # In the float16 trace.
    peak: float  # What float32 had there.
    input_peak: float = 0.0
    between: bool = False
    site: Site | None = None
    route: tuple[str, ...] = ()  # Of whole numbers: the layers that they pass on their way.


def _starts(trace: Trace, affected: Callable[[Event], bool]) -> Iterator[Event]:
    """The affected events whose scope had seen nothing affected before."""
    tainted: set[Event | None] = set()
    for event in trace.events:
        if not affected(event):
            continue
        if event.scope not in tainted:
            yield event
        tainted.add(event.scope)
        # An entry taints the layer that is entered; an exit, the layer that is returned to.
        tainted.add(event if event.entering else event.scope and event.scope.scope)


class Forward:
    """Compares a float32 and a float16 trace of one batch."""

    def __init__(self, layers: dict[str, Layer], full: Trace, half: Trace) -> None:
        self._layers, self.full, self.half = layers, full, half
        self._twin = dict(half.matched(full))
        self._position = {event: index for index, event in enumerate(half.events)}
        self.drift = Drift(full, half, self._twin)

    def peak(self, event: Event | None) -> float:
        """How large the values at a float16 event are in float32."""
        return self._twin[event].peak if event in self._twin else 0.0

    def _origin(self, kind: str, event: Event) -> Origin:
        return self._within(kind, event.scope, self._position[event], self.peak(event))

    def _within(self, kind: str, scope: Event | None, position: int, peak: float = 0.0) -> Origin:
        path = scope.path if scope else LOSS
        between = path == LOSS or not self._layers[path].is_leaf
        return Origin(
            kind, path, position, peak, self.peak(scope), between, scope.site if scope else None
        )

    def _newly_broken(self, event: Event) -> bool:
        return event.broken and not (event in self._twin and self._twin[event].broken)

    @functools.cached_property
    def failures(self) -> list[Origin]:
        """Where the forward pass was seen to fail. An earlier kind can be the cause of a later."""
        if origins := self._overflows():
            return origins
        if self.half.raised:
            return [self._within("raises", self.half.scope, len(self.half.events))]
        if origins := [*self._rounded()]:
            return origins
        return [self._origin("wrong_values", event) for event in self.drift.far_off()]

    def _overflows(self) -> list[Origin]:
        events = list(_starts(self.half, self._newly_broken))
        if self.half.result_broken:
            # Then a -inf that float32 does not have at all was no mask, but a real overflow.
            first = self._position[events[0]] if events else math.inf
            early = [
                e for e in _starts(self.half, self._lone_minus_inf) if self._position[e] < first
            ]
            if not (events := early[-1:] or events):
                return [self._within("overflow", None, len(self.half.events), self.full.loss or 0)]
        return [self._origin("overflow", event) for event in events]

    def _lone_minus_inf(self, event: Event) -> bool:
        """Whether the event has a -inf that came of arithmetic on weights, unlike a mask."""
        if event.site and event in self._twin:  # One operation shows just where a mask became -inf.
            mine, theirs = (any(r.masked_inf for r in e.values) for e in (event, self._twin[event]))
            return (mine and not theirs) or self._newly_broken(event)
        leaf_exit = not event.entering and self._layers[event.path].is_leaf
        made_here = leaf_exit and bool(self._layers[event.path].shapes)
        return (made_here and any(r.masked_inf for r in event.values)) or self._newly_broken(event)

    def _rounded(self) -> Iterator[Origin]:
        """Whole numbers that were rounded, and then looked up or otherwise told apart."""
        route = [event for event, twin in self._twin.items() if twin.whole]
        lost = [
            e
            for e in route
            if any(a.half and b.whole for a, b in zip(e.values, self._twin[e].values, strict=False))
        ]
        if not lost:
            return
        harmed = [e for e in lost if e.entering and "Embedding" in self._layers[e.path].kind]
        if harmed or any(e.scope in route for e in self.drift.jumps(0.01)):
            paths = [e.path for e in route if e.entering and self._layers[e.path].casts_inputs]
            origin = self._origin("rounded", lost[0])
            if origin.between and origin.path != LOSS and self._layers[origin.path].casts_inputs:
                paths.append(origin.path)
            yield dataclasses.replace(origin, route=tuple(paths))

    def broken_gradient(self) -> Origin:
        """Where the backward pass first held inf or NaN."""
        for event in reversed(self.half.events):
            if any(r.broken for r in event.gradients.values()):
                return self._after(event, "gradient_overflow")
        path = next(path for (path, _), r in self.half.weight_gradients.items() if r.broken)
        return self._at(path, "gradient_overflow")

    def _after(self, event: Event, kind: str) -> Origin:
        """The code that ran next: inside the layer that was entered, or the one returned to."""
        scope = event if event.entering else event.scope and event.scope.scope
        return self._within(kind, scope, self._position[event] + 1)

    def _at(self, path: str, kind: str) -> Origin:
        exits = (e for e in reversed(self.half.events) if e.path == path and not e.entering)
        event = next(exits, None)
        return self._origin(kind, event) if event else Origin(kind, path, 0, 0.0)

    def suspects(self) -> Iterator[Origin]:
        """Where precision is lost fastest, forward and backward, although nothing fails."""
        yield from (self._origin("wrong_values", event) for event in self.drift.steepest())
        yield from (self._after(event, "wrong_gradients") for event in self.drift.steepest_back())
        yield from (self._at(path, "wrong_gradients") for path in self.drift.worst_weights())

    def predicted(self) -> list[Origin]:
        """Where float32's values outgrow float16, or nearly. This sees past the first overflow."""

        def over(limit: float) -> Iterator[Event]:
            starts = _starts(self.half, lambda event: self.peak(event) > limit)
            return (event for event in starts if event.half)

        overflows = [self._origin("overflow", event) for event in over(FLOAT16_MAX)]
        return overflows + [
            self._origin("near_limit", event)
            for event in over(NEAR_LIMIT)
            if self.peak(event) <= FLOAT16_MAX
        ]

    def carriers(self) -> Iterator[str]:
        """Layers that would squeeze large values into float16, were those kept in float32."""
        for event in self.half.events:
            if (
                event.entering
                and self.peak(event) > NEAR_LIMIT
                and self._layers[event.path].casts_inputs
            ):
                yield event.path

    def _leaves(self, events: list[Event]) -> list[str]:
        paths = (e.path for e in reversed(events) if not e.entering and e.values)
        return list(dict.fromkeys(path for path in paths if self._layers[path].is_leaf))

    def _entry(self, origin: Origin) -> int:
        events = enumerate(self.half.events[: origin.position])
        return max((i for i, e in events if e.entering and e.path == origin.path), default=0)

    def producers(self, origin: Origin) -> list[str]:
        """The leaves that ran in the origin's scope before it, the latest first."""
        return self._leaves(self.half.events[self._entry(origin) : origin.position])

    def feeders(self, origin: Origin) -> list[str]:
        """The leaves that ran before its scope was entered, the latest first."""
        return self._leaves(self.half.events[: self._entry(origin)])
