"""The statistics that stand in for a tensor."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np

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


def measure(array: np.ndarray, masks: bool = True, half: bool = False) -> Range:
    """Summarize a floating-point array.

    Args:
        array: The values.
        masks: Whether an attention mask among them counts as zero.
        half: Whether they were float16 before the caller widened them.
    """
    values = array.reshape(-1)
    if values.itemsize < np.dtype(np.float32).itemsize:
        values = values.astype(np.float32)
    low, high = _ends(values)

    # The least value is NaN if any is, and then there may be a mask too.
    may_hold_mask = masks and (low < _MASKS_ARE_BELOW or math.isnan(low))
    masked_inf = False
    if may_hold_mask and _holds_mask(values):
        masked_inf = bool(np.isneginf(values).any())
        values = np.where(values < _MASKS_ARE_BELOW, 0, values)
        low, high = _ends(values)
    sample = values[_sample_positions(values.size)].astype(np.float32)

    broken = not (math.isfinite(low) and math.isfinite(high))
    if broken:
        values = np.where(np.isfinite(values), values, 0)
        low, high = _ends(values)
    peak = max(high, -low)

    # The sample rules out most arrays at little cost.
    may_be_whole = not broken and _EXACT_IN_FLOAT16 < peak < _WHOLE_BY_CHANCE and _is_whole(sample)
    return Range(
        peak=peak,
        rms=_rms_of_nonzero(values, peak),
        broken=broken,
        masked_inf=masked_inf,
        half=half or array.dtype == np.float16,
        size=values.size,
        sample=sample,
        whole=may_be_whole and _is_whole(values) and _changes_in_float16(values),
    )


def relative_error(pairs: Iterable[tuple[Range, Range]], scale: float = 1.0) -> float:
    """Estimate, from the samples, how far each first tensor over `scale` is from each second."""
    squared_error = 0.0
    squared_norm = 0.0
    for actual, expected in pairs:
        if actual.broken:
            return math.inf
        if actual.size != expected.size or actual.size == 0:
            continue
        got = actual.sample.astype(np.float64) / scale
        wanted = expected.sample.astype(np.float64)
        squared_error += actual.size * np.mean((got - wanted) ** 2)
        squared_norm += actual.size * np.mean(wanted**2)
    return math.sqrt(squared_error / squared_norm) if squared_norm else 0.0


def _ends(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of the values and zero. Both are NaN if any value is."""
    return float(values.min(initial=0)), float(values.max(initial=0))


@functools.lru_cache(maxsize=256)
def _sample_positions(size: int) -> np.ndarray:
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    return np.random.default_rng(0).choice(size, _SAMPLE_SIZE)


def _holds_mask(values: np.ndarray) -> bool:
    """Whether the very negative values stand apart, at one level, with nothing large above."""
    deep = values[values < _MASKS_ARE_BELOW].astype(np.float64)
    if deep.size in (0, values.size) or values.max() > -_MASKS_ARE_BELOW:
        return False
    doubtful = deep[deep > _SURELY_A_MASK]
    return doubtful.size == 0 or bool(doubtful.max() <= _ONE_LEVEL * doubtful.min())


def _rms_of_nonzero(values: np.ndarray, peak: float) -> float:
    if not _LEAST_TO_SQUARE < peak < _MOST_TO_SQUARE:
        values = values.astype(np.float64)
    count = int(np.count_nonzero(values != 0))  # NumPy counts booleans faster than floats.
    return math.sqrt(float(values @ values) / max(count, 1))


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _changes_in_float16(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float16) != values).any())
