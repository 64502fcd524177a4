"""Where a float16 pass goes wrong, as opposed to where that spreads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from halfstep.diagnosis.drift import NOTICEABLE, Drift
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.trace import LOSS, Event, Layer, Site, Trace

NEAR_LIMIT = FLOAT16_MAX / 4

_OPERATIONS_BACK = 4  # A floor is applied shortly before the operation that needs it.


@dataclasses.dataclass(frozen=True)
class Origin:
    """A place where trouble starts: in a layer, or in the arithmetic between the layers in it.

    Attributes:
        kind: That of the finding that it leads to.
        path: The layer.
        position: The index of the first affected event, in the float16 trace.
        peak: The largest value that float32 had there.
        input_peak: The largest value that went into the layer, in float32.
        between: Whether the layer has others inside it, and the trouble is in none of those.
        site: The operation, for a front end that watches operations.
        route: For whole numbers that are rounded, the layers that they pass on their way.
    """

    kind: str
    path: str
    position: int
    peak: float
    input_peak: float = 0.0
    between: bool = False
    site: Site | None = None
    route: tuple[str, ...] = ()


class TraceComparison:
    """Compares a float32 and a float16 trace of one batch.

    Events that methods take or return are those of the float16 trace.
    """

    def __init__(self, layers: dict[str, Layer], full: Trace, half: Trace) -> None:
        self.full = full
        self.half = half
        self._layers = layers
        self._counterparts = half.counterparts_in(full)
        self._positions = {event: index for index, event in enumerate(half.events)}
        self.drift = Drift(full, half, self._counterparts)

    @functools.cached_property
    def failures(self) -> list[Origin]:
        """Where the forward pass was seen to fail. An earlier kind can be the cause of a later."""
        return self._overflows() or self._exception() or self._rounded() or self._wrong_values()

    def predicted(self) -> list[Origin]:
        """Where float32's values outgrow float16, or nearly. This sees past the first overflow."""
        origins = [self._origin("overflow", event) for event in self._first_above(FLOAT16_MAX)]
        for event in self._first_above(NEAR_LIMIT):
            if self._float32_peak(event) <= FLOAT16_MAX:
                origins.append(self._origin("near_limit", event))
        return origins

    def spared(self) -> list[Origin]:
        """Where a layer makes values too large for float16, which happen to be float32 here."""
        events = _first_affected(self.half, lambda event: self._float32_peak(event) > FLOAT16_MAX)
        made_in_a_layer = [event for event in events if event.scope is not None]
        return [self._origin("overflow", event) for event in made_in_a_layer if not event.half]

    def suspects(self) -> Iterator[Origin]:
        """Where precision is lost fastest, forward and backward, although nothing fails."""
        event = self.drift.steepest_forward()
        if event is not None:
            yield self._origin("wrong_values", event)
        event = self.drift.steepest_backward()
        if event is not None:
            yield self._origin_after("wrong_gradients", event)
        path = self.drift.layer_with_worst_gradients()
        if path is not None:
            yield self._origin_in_layer("wrong_gradients", path)

    def broken_gradient(self) -> Origin:
        """Where the backward pass first held inf or NaN. It must have held some."""
        for event in reversed(self.half.events):
            if any(gradient.broken for gradient in event.gradients.values()):
                return self._origin_after("gradient_overflow", event)
        gradients = self.half.weight_gradients
        paths = [path for (path, _), gradient in gradients.items() if gradient.broken]
        return self._origin_in_layer("gradient_overflow", paths[0])

    def carriers(self) -> list[str]:
        """Layers that would squeeze large values into float16, were those kept in float32."""
        return [
            event.path
            for event in self.half.events
            if self._is_cast_down(event) and self._float32_peak(event) > NEAR_LIMIT
        ]

    def producers(self, origin: Origin) -> list[str]:
        """The leaves that ran inside the origin's layer before it, the latest first."""
        return self._latest_leaves(self.half.events[self._entry_of(origin) : origin.position])

    def feeders(self, origin: Origin) -> list[str]:
        """The leaves that ran before the origin's layer was entered, the latest first."""
        return self._latest_leaves(self.half.events[: self._entry_of(origin)])

    def sites_up_to(self, origin: Origin) -> list[Site]:
        """The origin's operation and the few that ran before it, the latest first."""
        events = self.half.events[: origin.position]
        earlier = [event.site for event in reversed(events) if not event.entering]
        return [site for site in [origin.site, *earlier[:_OPERATIONS_BACK]] if site]

    def _overflows(self) -> list[Origin]:
        """Where inf or NaN appears that float32 does not have."""
        events = list(_first_affected(self.half, self._is_newly_broken))
        if self.half.result_broken:
            # Then a -inf that was taken for a mask may have been the real overflow.
            first = self._positions[events[0]] if events else math.inf
            candidates = _first_affected(self.half, self._may_have_overflowed)
            earlier = [event for event in candidates if self._positions[event] < first]
            if earlier:
                events = [earlier[-1]]
            if not events:  # No layer shows it, so it is in the loss function.
                end = len(self.half.events)
                return [self._origin_in_scope("overflow", None, end, self.full.loss or 0)]
        return [self._origin("overflow", event) for event in events]

    def _is_newly_broken(self, event: Event) -> bool:
        counterpart = self._counterparts.get(event)
        return event.broken and not (counterpart and counterpart.broken)

    def _may_have_overflowed(self, event: Event) -> bool:
        """Whether it is broken, or has a -inf that came of arithmetic and so is no mask."""
        if self._is_newly_broken(event):
            return True
        if not event.masked_inf:
            return False
        if event.site and event in self._counterparts:
            # One operation shows just where a mask became -inf.
            return not self._counterparts[event].masked_inf
        if self._has_minus_inf_where_float32_has_no_mask(event):  # Such as the log of zero.
            return True
        if event.entering:
            return False
        layer = self._layers[event.path]
        return layer.is_leaf and bool(layer.shapes)

    def _has_minus_inf_where_float32_has_no_mask(self, event: Event) -> bool:
        if event not in self._counterparts:
            return False
        pairs = zip(event.values, self._counterparts[event].values, strict=False)
        return any(actual.masked_inf and not expected.has_mask for actual, expected in pairs)

    def _exception(self) -> list[Origin]:
        if not self.half.raised:
            return []
        return [self._origin_in_scope("raises", self.half.scope, len(self.half.events))]

    def _rounded(self) -> list[Origin]:
        """Where whole numbers were rounded, if they were then looked up or otherwise told apart."""
        route = [event for event, counterpart in self._counterparts.items() if counterpart.whole]
        rounding = [event for event in route if self._holds_rounded_numbers(event)]
        if not rounding:
            return []
        looked_up = any(
            event.entering and "Embedding" in self._layers[event.path].kind for event in rounding
        )
        if not (looked_up or any(jump.scope in route for jump in self.drift.jumps(NOTICEABLE))):
            return []
        origin = self._origin("rounded", rounding[0])
        paths = [event.path for event in route if self._is_cast_down(event)]
        if origin.between and origin.path != LOSS and self._layers[origin.path].casts_inputs:
            paths.append(origin.path)
        return [dataclasses.replace(origin, route=tuple(paths))]

    def _holds_rounded_numbers(self, event: Event) -> bool:
        pairs = zip(event.values, self._counterparts[event].values, strict=False)
        return any(actual.half and expected.whole for actual, expected in pairs)

    def _wrong_values(self) -> list[Origin]:
        event = self.drift.first_wrong()
        return [] if event is None else [self._origin("wrong_values", event)]

    def _first_above(self, limit: float) -> list[Event]:
        """The float16 events at which float32's values first pass the limit."""
        events = _first_affected(self.half, lambda event: self._float32_peak(event) > limit)
        return [event for event in events if event.half]

    def _float32_peak(self, event: Event | None) -> float:
        return self._counterparts[event].peak if event in self._counterparts else 0.0

    def _is_cast_down(self, event: Event) -> bool:
        """Whether these values go into a layer that casts them to float16."""
        return event.entering and self._layers[event.path].casts_inputs

    def _origin(self, kind: str, event: Event) -> Origin:
        """The code that made the event's values."""
        position = self._positions[event]
        return self._origin_in_scope(kind, event.scope, position, self._float32_peak(event))

    def _origin_after(self, kind: str, event: Event) -> Origin:
        """The code that ran after the event, whose backward pass made the event's gradients."""
        return self._origin_in_scope(kind, event.next_scope, self._positions[event] + 1)

    def _origin_in_layer(self, kind: str, path: str) -> Origin:
        """The last call of that layer, if it was called at all."""
        for event in reversed(self.half.events):
            if event.path == path and not event.entering:
                return self._origin(kind, event)
        return Origin(kind, path, position=0, peak=0.0)

    def _origin_in_scope(
        self, kind: str, scope: Event | None, position: int, peak: float = 0.0
    ) -> Origin:
        """The call of a layer that began with `scope`, or the loss function for `None`."""
        if scope is None:
            return Origin(kind, LOSS, position, peak, between=True)
        return Origin(
            kind,
            scope.path,
            position,
            peak,
            input_peak=self._float32_peak(scope),
            between=not self._layers[scope.path].is_leaf,
            site=scope.site,
        )

    def _entry_of(self, origin: Origin) -> int:
        """The position at which the origin's layer was entered."""
        for position in reversed(range(origin.position)):
            event = self.half.events[position]
            if event.entering and event.path == origin.path:
                return position
        return 0

    def _latest_leaves(self, events: list[Event]) -> list[str]:
        """The leaves that returned a tensor among these events, the latest first."""
        paths = (event.path for event in reversed(events) if not event.entering and event.values)
        return list(dict.fromkeys(path for path in paths if self._layers[path].is_leaf))


def _first_affected(trace: Trace, is_affected: Callable[[Event], bool]) -> Iterator[Event]:
    """The affected events whose scope had seen nothing affected before."""
    tainted: set[Event | None] = set()
    for event in trace.events:
        if not is_affected(event):
            continue
        if event.scope not in tainted:
            yield event
        tainted.add(event.scope)
        tainted.add(event.next_scope)
