"""How far a float16 pass is from float32's, and where it moves away although it stays finite.

Rounding builds up gradually. A layer is at fault if it makes the distance jump.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from halfstep.diagnosis.ranges import relative_error
from halfstep.diagnosis.trace import Event, Trace

_ROUNDING = 5e-4  # The distance that one cast to float16 can make.
_JUMP = 10
_FAR = 0.1
_SUSPECT = 0.005


class Drift:
    def __init__(self, full: Trace, half: Trace, twins: dict[Event, Event]) -> None:
        self._full, self._half, self._twins = full, half, twins

    @functools.cached_property
    def result_error(self) -> float:
        """That of the loss, or else of the outputs."""
        full, half = self._full.loss, self._half.loss
        if full is None or half is None:
            return relative_error(zip(self._half.outputs, self._full.outputs, strict=False))
        return abs(half - full) / abs(full) if full else 0.0

    @functools.cached_property
    def gradient_error(self) -> float | None:
        full, half = self._full.weight_gradients, self._half.weight_gradients
        pairs = [(half[key], full[key]) for key in full if key in half]
        return relative_error(pairs, self._half.scale) if pairs else None

    @functools.cached_property
    def comparable(self) -> bool:
        """False if the passes drew other random numbers, as some kernels do for each dtype."""
        first = next(self._jumps(0.01), None)
        return first is None or not first.random

    def _samples(self, event: Event) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each tensor's in both passes, less the entries that the loss ignores, as padding."""
        twin = self._twins[event]
        for index, (half, full) in enumerate(zip(event.values, twin.values, strict=False)):
            if half.size == full.size > 0:
                gradient = twin.gradients.get(index)
                known = gradient is not None and gradient.size == full.size and gradient.peak
                live = gradient.sample != 0 if gradient and known else slice(None)
                if (expected := full.sample[live].astype(np.float64)).any():
                    yield half.sample[live].astype(np.float64), expected

    @functools.cached_property
    def _errors(self) -> dict[Event, tuple[float, float]]:
        """Each event's distance, and the largest that its scope had seen before."""
        errors, seen = {}, dict[Event | None, float]()
        for event in self._twins:
            distances = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in self._samples(event)]
            error, before = float(max(distances, default=0.0)), seen.get(event.scope, 0.0)
            errors[event], seen[event.scope] = (error, max(before, _ROUNDING)), max(before, error)
            onward = event if event.entering else event.scope and event.scope.scope
            seen[onward] = max(seen.get(onward, 0.0), error)
        return errors

    def _jumps(self, least: float) -> Iterator[Event]:
        pairs = self._errors.items()
        return (e for e, (error, before) in pairs if error > max(least, _JUMP * before))

    def jumps(self, least: float) -> Iterator[Event]:
        return self._jumps(least) if self.comparable else iter(())

    def far_off(self) -> list[Event]:
        """The first event that is wrong throughout. What follows it says nothing."""
        # Without gradients there is no telling what is padding, so the result has to show it too.
        if not self._full.weight_gradients and self.result_error < 0.02:
            return []
        return [event for event in self.jumps(_FAR) if self._is_wrong(event)][:1]

    def _is_wrong(self, event: Event) -> bool:
        """As opposed to a few entries that a near tie sent elsewhere, or the residue of x - x."""
        entry = self._twins.get(event.scope) if event.scope else None
        for half, full in self._samples(event):
            size = math.sqrt(np.mean(full**2))
            is_residue = entry and abs(full).max() < abs(half).max() / 30 < entry.peak * _ROUNDING
            off = abs(half - full) > _FAR / 2 * size
            is_far = np.linalg.norm(half - full) > _FAR * np.linalg.norm(full)
            if is_far and not is_residue and off.sum() > 0.1 * np.count_nonzero(full):
                return True
        return False

    def steepest(self) -> list[Event]:
        rises = {e: a / b for e, (a, b) in self._errors.items() if a > max(_SUSPECT, 4 * b)}
        return sorted(rises, key=rises.__getitem__)[-1:]

    @functools.cached_property
    def _gradient_errors(self) -> dict[Event, float]:
        errors = {}
        for event, twin in reversed(self._twins.items()):
            pairs = [
                (r, twin.gradients[i]) for i, r in event.gradients.items() if i in twin.gradients
            ]
            if pairs:
                errors[event] = relative_error(pairs, self._half.scale)
        return errors

    def starved(self) -> set[str]:
        """The layers whose outputs' gradients are mostly lost."""
        return {
            e.path for e, error in self._gradient_errors.items() if error > 0.5 and not e.entering
        }

    def steepest_back(self) -> list[Event]:
        """The event at which the gradients' distance rises most."""
        rises, before = {}, _ROUNDING
        for event, error in self._gradient_errors.items():
            if error > max(_SUSPECT, 4 * before):
                rises[event] = error / before
            before = max(before, error)
        return sorted(rises, key=rises.__getitem__)[-1:]

    def worst_weights(self) -> list[str]:
        """The layer whose weights' gradients make up most of the distance."""
        full, half, shares = self._full.weight_gradients, self._half.weight_gradients, {}
        for key in full.keys() & half.keys():
            if half[key].size == full[key].size > 0:
                difference = (
                    half[key].sample.astype(np.float64) / self._half.scale - full[key].sample
                )
                shares[key] = full[key].size * np.mean(difference**2)
        return [path for (path, _), share in shares.items() if share > sum(shares.values()) / 2]
