"""Which loss scales suit the gradients of the layers that run in float16."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from halfstep.core.rules import Adaptive
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.trace import Layer, Trace

# float16 rounds to steps of 2**-24, which is an error of 0.5% for values of this size.
_SMALLEST_RMS = 2.0**-18
_LOWEST, _HIGHEST = (int(math.log2(s)) for s in (Adaptive.min_scale, Adaptive.max_scale))


class Window(NamedTuple):
    """Loss scales from 2**low to 2**high."""

    low: int = _LOWEST
    high: int = _HIGHEST

    @classmethod
    def around(cls, rms: float, peak: float) -> "Window":
        """The scales at which a gradient's typical value is precise and its largest fits."""
        low = math.ceil(math.log2(_SMALLEST_RMS / rms)) if rms else _LOWEST
        high = math.floor(math.log2(FLOAT16_MAX / peak)) if peak else _HIGHEST
        return cls(max(low, _LOWEST), min(high, _HIGHEST))

    @classmethod
    def common(cls, windows: Iterable["Window"]) -> "Window":
        lows, highs = zip(cls(), *windows, strict=True)
        return cls(max(lows), min(highs))

    @property
    def scales(self) -> tuple[float, float] | None:
        """The two ends, unless the window is empty."""
        return (2.0**self.low, 2.0**self.high) if self.low <= self.high else None

    @property
    def scale(self) -> float:
        """A scale to try: near the top, as a scaler would choose."""
        return 2.0 ** max(_LOWEST, min(self.high, max(self.low, self.high - 3)))


def layer_windows(layers: dict[str, Layer], traces: list[Trace]) -> dict[str, Window]:
    """Each leaf's window, from float32 traces."""
    found: dict[str, list[Window]] = {}
    for trace in traces:
        # A weight's gradient may be zero but for rounding, as a bias before BatchNorm has, and an
        # input's is some other layer's to use. So only outputs say what is too small, and of a
        # layer that is called many times, as a recurrent cell is, only the one that counts most.
        typical: dict[str, float] = {}
        for event in trace.events:
            for r in event.gradients.values():
                found.setdefault(event.path, []).append(Window.around(0.0, r.peak))
                if not event.entering:
                    typical[event.path] = max(typical.get(event.path, 0.0), r.rms)
        for path, rms in typical.items():
            found[path].append(Window.around(rms, 0.0))
        for (path, _), r in trace.weight_gradients.items():
            found.setdefault(path, []).append(Window.around(0.0, r.peak))
    return {path: Window.common(ws) for path, ws in found.items() if layers[path].is_leaf}


def misfits(windows: dict[str, Window]) -> dict[str, str]:
    """The fewest layers to take out so that the rest share a scale, each with what befalls it."""

    def at(exponent: int) -> dict[str, str]:
        return {
            path: "gradient_overflow" if exponent > high else "gradient_underflow"
            for path, (low, high) in windows.items()
            if not low <= exponent <= high
        }

    # Among equals, prefer the scales that runs start from.
    return min(map(at, sorted(range(_LOWEST, _HIGHEST + 1), key=lambda e: abs(e - 12))), key=len)
