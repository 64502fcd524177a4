"""The statistics that stand in for a tensor."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np

FLOAT16_MAX = 65504.0
ROUNDS_TO_ZERO = 2.0**-25

_SAMPLE = 512
_EXACT = 2048  # float16 holds every whole number up to here.
_LEAST_MASK = -8192.0  # Masks in use are -1e4, -3e4, -1e9, the most negative float, and -inf.


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """What is kept of a tensor, or of several."""

    peak: float  # The largest finite magnitude, leaving out a mask.
    rms: float  # Of the finite values that are not zero or a mask.
    broken: bool  # Holds NaN, or an infinity that is not a mask.
    masked_inf: bool  # Holds a -inf that looks like a mask.
    half: bool  # Is float16.
    size: int
    sample: np.ndarray  # The same few entries in every run, to compare runs by.
    whole: bool  # Holds whole numbers, such as ids, of which float16 would round some.


@functools.lru_cache(maxsize=256)
def _positions(size: int) -> np.ndarray:
    return np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).choice(size, _SAMPLE)


def _is_mask(values: np.ndarray) -> bool:
    """Whether the very negative values stand apart, at one level, with nothing large above."""
    deep = values[values < _LEAST_MASK].astype(np.float64)
    near = deep[deep > -1e8]
    one_level = not near.size or near.max() <= 0.98 * near.min()
    return bool(0 < deep.size < values.size and one_level and not values.max() > -_LEAST_MASK)


def measure(array: np.ndarray, masks: bool = True, half: bool = False) -> Range:
    """Summarize a floating-point array, which was float16 if `half`.

    If `masks`, an attention mask in it counts as zero.
    """
    flat, half = array.reshape(-1), half or array.dtype == np.float16
    flat = flat.astype(np.float32) if flat.itemsize < 4 else flat
    low, high = float(flat.min(initial=0)), float(flat.max(initial=0))
    masked = masks and not low >= _LEAST_MASK and _is_mask(flat)
    values, broken = np.where(flat < _LEAST_MASK, 0, flat) if masked else flat, False
    sample = values[_positions(flat.size)].astype(np.float32)
    if masked or not math.isfinite(high - low):
        broken = not (finite := np.isfinite(values)).all()
        values = np.where(finite, values, 0)
        low, high = float(values.min()), float(values.max())
    peak: float = max(high, -low)
    # Squares of that size would leave float32's range.
    values = values if 1e-12 < peak < 1e12 else values.astype(np.float64)
    return Range(
        peak=peak,
        rms=math.sqrt(float(values @ values) / max(int(np.count_nonzero(values != 0)), 1)),
        broken=broken,
        masked_inf=masked and bool(np.isneginf(flat).any()),
        half=half,
        size=flat.size,
        sample=sample,
        whole=_EXACT < peak < 2**22
        and not broken
        and _is_whole(sample)
        and _would_be_rounded(values),
    )


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _would_be_rounded(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return _is_whole(values) and bool((values.astype(np.float16) != values).any())


def relative_error(pairs: Iterable[tuple[Range, Range]], scale: float = 1.0) -> float:
    """Estimate, from the samples, how far each first tensor over `scale` is from each second."""
    error = total = 0.0
    for actual, expected in pairs:
        if actual.broken:
            return math.inf
        if actual.size == expected.size > 0:
            wanted = expected.sample.astype(np.float64)
            error += actual.size * np.mean((actual.sample.astype(np.float64) / scale - wanted) ** 2)
            total += actual.size * np.mean(wanted**2)
    return math.sqrt(error / total) if total else 0.0
