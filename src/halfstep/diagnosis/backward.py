"""Which loss scales suit the gradients of the layers that run in float16."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from halfstep.core.rules import Adaptive
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.trace import Layer, Trace

# float16 rounds to steps of 2**-24, which is an error of 0.5% for values of this size.
_SMALLEST_RMS = 2.0**-18

# These are exponents of two.
_LOWEST = int(math.log2(Adaptive.min_scale))
_HIGHEST = int(math.log2(Adaptive.max_scale))
_USUAL = 12  # Runs start from about here.
HEADROOM = 3  # A scale to try is this far below the top of its window.


class Window(NamedTuple):
    """Loss scales from 2**low to 2**high. By default, all that a scaler can reach."""

    low: int = _LOWEST
    high: int = _HIGHEST

    @classmethod
    def keeping_precise(cls, rms: float) -> "Window":
        """The scales at which a gradient of this typical size keeps its digits."""
        if not rms:
            return cls()
        low = math.ceil(math.log2(_SMALLEST_RMS / rms))
        return cls(low=max(low, _LOWEST))

    @classmethod
    def keeping_finite(cls, peak: float) -> "Window":
        """The scales at which a gradient with this largest value fits float16."""
        if not peak:
            return cls()
        high = math.floor(math.log2(FLOAT16_MAX / peak))
        return cls(high=min(high, _HIGHEST))

    @classmethod
    def common(cls, windows: Iterable["Window"]) -> "Window":
        """The scales that are in all the windows. There may be none."""
        every = [cls(), *windows]
        return cls(max(window.low for window in every), min(window.high for window in every))

    @property
    def scales(self) -> tuple[float, float] | None:
        """The two ends, unless the window is empty."""
        return (2.0**self.low, 2.0**self.high) if self.low <= self.high else None

    @property
    def scale(self) -> float:
        """A scale to try: near the top, as a scaler would choose, and never above it."""
        exponent = max(self.low, self.high - HEADROOM)
        exponent = min(exponent, self.high)
        return 2.0 ** max(exponent, _LOWEST)


def layer_windows(layers: dict[str, Layer], traces: list[Trace]) -> dict[str, Window]:
    """Each leaf's window, from float32 traces."""
    found: dict[str, list[Window]] = defaultdict(list)
    for trace in traces:
        # A weight's gradient may be zero but for rounding, as a bias before BatchNorm has, and an
        # input's is some other layer's to use. So only outputs say what is too small, and of a
        # layer that is called many times, as a recurrent cell is, only the one that counts most.
        largest_rms: dict[str, float] = defaultdict(float)
        for event in trace.events:
            for gradient in event.gradients.values():
                found[event.path].append(Window.keeping_finite(gradient.peak))
                if not event.entering:
                    largest_rms[event.path] = max(largest_rms[event.path], gradient.rms)
        for path, rms in largest_rms.items():
            found[path].append(Window.keeping_precise(rms))
        for (path, _), gradient in trace.weight_gradients.items():
            found[path].append(Window.keeping_finite(gradient.peak))
    return {path: Window.common(own) for path, own in found.items() if layers[path].is_leaf}


def misfits(windows: dict[str, Window]) -> dict[str, str]:
    """The fewest layers to take out so that the rest share a scale, each with its fault."""
    exponents = range(_LOWEST, _HIGHEST + 1)
    usual_first = sorted(exponents, key=lambda exponent: abs(exponent - _USUAL))
    return min((_misfits_at(exponent, windows) for exponent in usual_first), key=len)


def _misfits_at(exponent: int, windows: dict[str, Window]) -> dict[str, str]:
    kinds = {}
    for path, window in windows.items():
        if exponent > window.high:
            kinds[path] = "gradient_overflow"
        elif exponent < window.low:
            kinds[path] = "gradient_underflow"
    return kinds
