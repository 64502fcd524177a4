"""The statistics that stand in for a tensor. They are taken on its own device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from halfstep.core.state import Namespace, Tensor

FLOAT16_MAX = 65504.0
ROUNDS_TO_ZERO = 2.0**-25  # The largest number that float16 rounds to zero.

_SAMPLE_SIZE = 512

_EXACT_IN_FLOAT16 = 2048  # float16 holds every whole number up to here.
_WHOLE_BY_CHANCE = 2**22  # From here on, float32 has next to no digits left for fractions.

# Masks in use are -1e4, -3e4, -1e9, the most negative float, and -inf.
_MASKS_ARE_BELOW = -8192.0
_SURELY_A_MASK = -1e8
_ONE_LEVEL = 0.98  # Scores that are added to a mask move it by less than 2%.

# Outside these sizes, squares would leave float32's range.
_LEAST_TO_SQUARE = 1e-12
_MOST_TO_SQUARE = 1e12


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """What is kept of a tensor."""

    peak: float  # The largest finite magnitude, leaving out a mask.
    rms: float  # Of the finite values that are not zero or a mask.
    broken: bool  # Holds NaN, or an infinity that is not a mask.
    masked_inf: bool  # Holds a -inf that looks like a mask.
    half: bool  # Is float16.
    size: int
    sample: np.ndarray  # The same few entries in every run, to compare runs by.
    whole: bool  # Holds whole numbers, such as ids, of which float16 would round some.
    has_mask: bool = False  # Holds what looks like a mask, finite or not.


Reduction: TypeAlias = Callable[..., tuple[Tensor, ...]]
"""Takes a namespace and arrays, and returns arrays. It has no branch, so it can be compiled."""


class Meter:
    """Measures the arrays of one framework. Only a few numbers and a sample reach the host.

    This class is for NumPy. A subclass says how its framework does these few things.
    """

    xp: Namespace = np

    def is_float16(self, array: Tensor) -> bool:
        """Whether that is the array's dtype."""
        return array.dtype == np.float16

    def flat(self, array: Tensor) -> Tensor:
        """The values in one dimension, and in at least float32."""
        values = array.reshape(-1)
        return values.astype(np.float32) if values.itemsize < 4 else values

    def run(self, reduction: Reduction, *arguments: Tensor) -> tuple[Tensor, ...]:
        """Call one of this file's functions. Its results stay on the device."""
        with np.errstate(all="ignore"):
            return reduction(self.xp, *arguments)

    def to_host(self, arrays: tuple[Tensor, ...]) -> list[np.ndarray]:
        """Fetch some small results."""
        return [np.asarray(array) for array in arrays]

    def measure(self, array: Tensor, masks: bool = True, half: bool = False) -> Range:
        """Summarize a floating-point array.

        Args:
            array: The values.
            masks: Whether an attention mask among them counts as zero.
            half: Whether they were float16 before the caller widened them.
        """
        half = half or self.is_float16(array)
        values = self.flat(array)
        size = int(values.shape[0])
        if size == 0:
            return Range(0.0, 0.0, False, False, half, 0, np.zeros(0, np.float32), False)
        found = self._outline(values)

        masked_inf = False
        may_hold_mask = masks and (found.low < _MASKS_ARE_BELOW or not found.is_finite)
        has_mask = may_hold_mask and self._holds_mask(values)
        if has_mask:
            values, has_minus_inf = self.run(_without_mask, values)
            masked_inf = bool(self.to_host((has_minus_inf,))[0])
            found = self._outline(values)
        sample = found.sample

        broken = not found.is_finite
        if broken:
            [values] = self.run(_finite_or_zero, values)
            found = self._outline(values)

        # The sample rules out most arrays at little cost.
        may_be_whole = not broken and _EXACT_IN_FLOAT16 < found.peak < _WHOLE_BY_CHANCE
        may_be_whole = may_be_whole and bool((sample == np.rint(sample)).all())
        return Range(
            peak=found.peak,
            rms=self._rms_of_nonzero(values, found),
            broken=broken,
            masked_inf=masked_inf,
            half=half,
            size=size,
            sample=sample,
            whole=may_be_whole and self._has_ids_that_float16_rounds(values),
            has_mask=has_mask,
        )

    def count_not_finite(self, array: Tensor) -> int:
        """How many of its values are NaN or inf."""
        [count] = self._read(_count_not_finite, self.flat(array))
        return int(count)

    def _read(self, reduction: Reduction, *arguments: Tensor) -> list[np.ndarray]:
        return self.to_host(self.run(reduction, *arguments))

    def _outline(self, values: Tensor) -> "Outline":
        return Outline.of(self._read(outline, values))

    def _holds_mask(self, values: Tensor) -> bool:
        """Whether the very negative values stand apart, at one level, with nothing large above."""
        any_deep, all_deep, any_large, lowest, highest = self._read(_deep_values, values)
        if not any_deep or all_deep or any_large:
            return False
        are_surely_masks = lowest > highest  # None of them is in doubt.
        return bool(are_surely_masks or highest <= _ONE_LEVEL * lowest)

    def _rms_of_nonzero(self, values: Tensor, found: "Outline") -> float:
        if found.peak == 0 or _LEAST_TO_SQUARE < found.peak < _MOST_TO_SQUARE:
            return found.rms
        factor = _MOST_TO_SQUARE**2 if found.peak < 1 else _LEAST_TO_SQUARE**2
        return self._outline(values * factor).rms / factor

    def _has_ids_that_float16_rounds(self, values: Tensor) -> bool:
        are_whole, are_rounded = self._read(_whole_numbers, values)
        return bool(are_whole and are_rounded)


NUMPY = Meter()
measure = NUMPY.measure


@dataclasses.dataclass(frozen=True)
class Outline:
    """What `outline` gives, on the host."""

    low: float
    high: float
    squares: float
    nonzero: int
    sample: np.ndarray

    @classmethod
    def of(cls, results: Iterable[np.ndarray]) -> "Outline":
        """From the results of `outline`."""
        low, high, squares, nonzero, sample = results
        return cls(float(low), float(high), float(squares), int(nonzero), sample.astype(np.float32))

    @property
    def is_finite(self) -> bool:
        """Sums keep NaN. The least and the greatest value do not, in every framework."""
        ends_are_finite = math.isfinite(self.low) and math.isfinite(self.high)
        return ends_are_finite and not math.isnan(self.squares)

    @property
    def peak(self) -> float:
        """The largest magnitude."""
        return max(self.high, -self.low)

    @property
    def rms(self) -> float:
        """Of the values that are not zero."""
        return math.sqrt(self.squares / max(self.nonzero, 1))

    def as_range(self, size: int) -> Range:
        """All that a check needs of a tensor that holds no mask, such as a gradient."""
        peak = self.peak if self.is_finite else 0.0
        rms = self.rms if self.is_finite else 0.0
        return Range(peak, rms, not self.is_finite, False, False, size, self.sample, False)


def outline(xp: Namespace, values: Tensor) -> tuple[Tensor, ...]:
    """The first look at a flat array that is not empty. A compiled pass may call it too."""
    squares = xp.dot(values, values)
    sample = xp.take(values, _sample_positions(int(values.shape[0])))
    return xp.min(values), xp.max(values), squares, xp.count_nonzero(values), sample


def peak(xp: Namespace, values: Tensor) -> tuple[Tensor, ...]:
    """`Range.peak` of a flat array that is not empty, for a pass that cannot wait for the host."""
    _, all_deep, any_large, lowest, highest = _deep_values(xp, values)
    is_one_level = (lowest > highest) | (highest <= _ONE_LEVEL * lowest)
    deep_ones_count = all_deep | any_large | xp.logical_not(is_one_level)
    counts = xp.isfinite(values) & (deep_ones_count | (values >= _MASKS_ARE_BELOW))
    return (xp.max(xp.where(counts, xp.abs(values), 0.0)),)


def _deep_values(xp: Namespace, values: Tensor) -> tuple[Tensor, ...]:
    """Where values lie that could be a mask, and the ends of those that might be something else."""
    is_deep = values < _MASKS_ARE_BELOW
    is_doubtful = is_deep & (values > _SURELY_A_MASK)
    lowest = xp.min(xp.where(is_doubtful, values, 0.0))
    highest = xp.max(xp.where(is_doubtful, values, _SURELY_A_MASK))
    return xp.any(is_deep), xp.all(is_deep), xp.any(values > -_MASKS_ARE_BELOW), lowest, highest


def _without_mask(xp: Namespace, values: Tensor) -> tuple[Tensor, ...]:
    return xp.where(values < _MASKS_ARE_BELOW, 0.0, values), xp.any(values == -math.inf)


def _finite_or_zero(xp: Namespace, values: Tensor) -> tuple[Tensor, ...]:
    return (xp.where(xp.isfinite(values), values, 0.0),)


def _count_not_finite(xp: Namespace, values: Tensor) -> tuple[Tensor, ...]:
    return (xp.count_nonzero(xp.logical_not(xp.isfinite(values))),)


def _whole_numbers(xp: Namespace, values: Tensor) -> tuple[Tensor, ...]:
    """Whether all are whole, and whether float16 would change any."""
    sizes = xp.abs(values)
    is_changed = sizes > FLOAT16_MAX
    for spacing in (2, 4, 8, 16, 32):  # That of float16 doubles with each power of two.
        is_between_steps = sizes / spacing != xp.floor(sizes / spacing)
        is_changed = is_changed | ((sizes > spacing * _EXACT_IN_FLOAT16 / 2) & is_between_steps)
    return xp.all(values == xp.floor(values)), xp.any(is_changed)


@functools.lru_cache(maxsize=256)
def _sample_positions(size: int) -> np.ndarray:
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    return np.random.default_rng(0).choice(size, _SAMPLE_SIZE)


def distance_and_size(
    pairs: Iterable[tuple[Range, Range]], scale: float = 1.0
) -> tuple[float, float]:
    """Estimate how far the first tensors over `scale` are from the second, and their size."""
    squared_error = 0.0
    squared_norm = 0.0
    for actual, expected in pairs:
        if actual.broken:
            return math.inf, 1.0
        if actual.size != expected.size or actual.size == 0:
            continue
        got = actual.sample.astype(np.float64) / scale
        wanted = expected.sample.astype(np.float64)
        squared_error += actual.size * np.mean((got - wanted) ** 2)
        squared_norm += actual.size * np.mean(wanted**2)
    return math.sqrt(squared_error), math.sqrt(squared_norm)


def relative_error(pairs: Iterable[tuple[Range, Range]], scale: float = 1.0) -> float:
    """The first of those over the second."""
    distance, size = distance_and_size(pairs, scale)
    return distance / size if size else 0.0
