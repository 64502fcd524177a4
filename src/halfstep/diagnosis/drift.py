"""How far a float16 pass is from float32's, and where it moves away although it stays finite.

Rounding builds up gradually. A layer is at fault if it makes the error jump. Every error here is
relative, and is estimated from the samples that a `Range` keeps.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from halfstep.diagnosis.ranges import relative_error
from halfstep.diagnosis.trace import Event, Trace

NOTICEABLE = 0.01  # An error that rounding alone seldom jumps to.

_ROUNDING = 5e-4  # The error that one cast to float16 can make.
_JUMP = 10  # An error jumps if it grows by this factor in one place.

# Values are wrong if their error is over the first, and over the second share of them is off.
_WRONG = 0.1
_WRONG_SHARE = 0.1
_WRONG_RESULT = 0.02  # With no gradients to go by, the result has to be this far off too.
_RESIDUE = 30  # What is left of x - x is over so many times larger in float16 than in float32.

# A place is suspected of losing precision if the error is over the first, and grew by the second.
_SUSPECT = 0.005
_SUSPECT_RISE = 4

_MOSTLY_LOST = 0.5


class _Error(NamedTuple):
    """An event's error, and the largest that its scope had seen before."""

    here: float
    before: float


class Drift:
    """The errors of one float16 trace. Events that methods return are of that trace."""

    def __init__(self, full: Trace, half: Trace, counterparts: dict[Event, Event]) -> None:
        self._full = full
        self._half = half
        self._counterparts = counterparts

    @functools.cached_property
    def result_error(self) -> float:
        """That of the loss, or else of the outputs."""
        if self._full.loss is None or self._half.loss is None:
            return relative_error(zip(self._half.outputs, self._full.outputs, strict=False))
        if self._full.loss == 0:
            return 0.0
        return abs(self._half.loss - self._full.loss) / abs(self._full.loss)

    @functools.cached_property
    def gradient_error(self) -> float | None:
        """That of all the weights' gradients together, if there are any."""
        full = self._full.weight_gradients
        half = self._half.weight_gradients
        pairs = [(half[key], full[key]) for key in full if key in half]
        return relative_error(pairs, self._half.scale) if pairs else None

    @functools.cached_property
    def comparable(self) -> bool:
        """False if the passes drew other random numbers, as some kernels do for each dtype.

        A caller who knows that they did may set it.
        """
        first = next(self._all_jumps(NOTICEABLE), None)
        return first is None or not first.random

    def jumps(self, least: float) -> list[Event]:
        """The events at which the error jumps to over `least`, if the passes can be compared."""
        return list(self._all_jumps(least)) if self.comparable else []

    def first_wrong(self) -> Event | None:
        """The first event that is wrong throughout. What follows it says nothing."""
        # Without gradients there is no telling what is padding, so the result has to show it too.
        if not self._full.weight_gradients and self.result_error < _WRONG_RESULT:
            return None
        return next(filter(self._is_wrong, self.jumps(_WRONG)), None)

    def starved(self) -> set[str]:
        """The layers whose outputs' gradients are mostly lost."""
        return {
            event.path
            for event, error in self._gradient_errors.items()
            if error > _MOSTLY_LOST and not event.entering
        }

    def steepest_forward(self) -> Event | None:
        """The event at which the values' error rises most, if that is suspect."""
        return _steepest(self._value_errors)

    def steepest_backward(self) -> Event | None:
        """The event at which the gradients' error rises most, if that is suspect."""
        errors = {}
        largest = _ROUNDING
        for event, error in self._gradient_errors.items():
            errors[event] = _Error(error, before=largest)
            largest = max(largest, error)
        return _steepest(errors)

    def layer_with_worst_gradients(self) -> str | None:
        """The layer of the weight whose gradient makes up most of the error, if one does."""
        squared_errors = {}
        for key, full in self._full.weight_gradients.items():
            half = self._half.weight_gradients.get(key)
            if half is not None and half.size == full.size and full.size > 0:
                difference = half.sample.astype(np.float64) / self._half.scale - full.sample
                squared_errors[key] = full.size * np.mean(difference**2)
        total = sum(squared_errors.values())
        for (path, _), squared_error in squared_errors.items():
            if squared_error > total / 2:
                return path
        return None

    def _all_jumps(self, least: float) -> Iterator[Event]:
        for event, error in self._value_errors.items():
            if error.here > max(least, _JUMP * error.before):
                yield event

    @functools.cached_property
    def _value_errors(self) -> dict[Event, _Error]:
        """In forward order."""
        errors = {}
        largest_in_scope: dict[Event | None, float] = {}
        for event in self._counterparts:
            error = self._value_error(event)
            before = largest_in_scope.get(event.scope, 0.0)
            errors[event] = _Error(error, before=max(before, _ROUNDING))
            for scope in (event.scope, event.next_scope):
                largest_in_scope[scope] = max(largest_in_scope.get(scope, 0.0), error)
        return errors

    def _value_error(self, event: Event) -> float:
        """That of the event's worst tensor."""
        errors = [
            np.linalg.norm(half - full) / np.linalg.norm(full)
            for half, full in self._samples(event)
        ]
        return float(max(errors, default=0.0))

    @functools.cached_property
    def _gradient_errors(self) -> dict[Event, float]:
        """In backward order."""
        errors = {}
        for event, counterpart in reversed(self._counterparts.items()):
            pairs = [
                (gradient, counterpart.gradients[index])
                for index, gradient in event.gradients.items()
                if index in counterpart.gradients
            ]
            if pairs:
                errors[event] = relative_error(pairs, self._half.scale)
        return errors

    def _samples(self, event: Event) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each tensor's in float16 and in float32, less what the loss ignores, as padding."""
        counterpart = self._counterparts[event]
        for index, (half, full) in enumerate(zip(event.values, counterpart.values, strict=False)):
            if half.size != full.size or full.size == 0:
                continue
            actual = half.sample.astype(np.float64)
            expected = full.sample.astype(np.float64)
            gradient = counterpart.gradients.get(index)
            if gradient is not None and gradient.size == full.size and gradient.peak > 0:
                reaches_loss = gradient.sample != 0
                actual = actual[reaches_loss]
                expected = expected[reaches_loss]
            is_finite = np.isfinite(expected)  # As an empty segment's maximum is not.
            actual = actual[is_finite]
            expected = expected[is_finite]
            if expected.any():
                yield actual, expected

    def _is_wrong(self, event: Event) -> bool:
        """As opposed to a few entries that a near tie sent elsewhere, or the residue of x - x."""
        for half, full in self._samples(event):
            is_far = np.linalg.norm(half - full) > _WRONG * np.linalg.norm(full)
            typical = math.sqrt(np.mean(full**2))
            entries_off = np.count_nonzero(abs(half - full) > _WRONG / 2 * typical)
            is_widespread = entries_off > _WRONG_SHARE * np.count_nonzero(full)
            if is_far and is_widespread and not self._is_residue(event, half, full):
                return True
        return False

    def _is_residue(self, event: Event, half: np.ndarray, full: np.ndarray) -> bool:
        """Whether float32 has next to nothing, and float16 about what rounding the input leaves."""
        entry = self._counterparts.get(event.scope) if event.scope else None
        if entry is None:
            return False
        threshold = abs(half).max() / _RESIDUE
        float32_cancels = abs(full).max() < threshold
        rounding_explains_it = threshold < entry.peak * _ROUNDING
        return float32_cancels and rounding_explains_it


def _steepest(errors: dict[Event, _Error]) -> Event | None:
    """Of the suspect events, the one whose error rose by the largest factor."""
    steepest = None
    largest_rise = 0.0
    for event, error in errors.items():
        rise = error.here / error.before
        if error.here > max(_SUSPECT, _SUSPECT_RISE * error.before) and rise >= largest_rise:
            steepest = event
            largest_rise = rise
    return steepest
