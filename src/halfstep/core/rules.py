"""The rules that move the loss scale.

Each is written without branches, over a `Namespace`, so the same lines run on Python numbers and
in any framework's compiled graph.
"""

import dataclasses
import math
from typing import TypeAlias

from halfstep.core import checks
from halfstep.core.state import Namespace, Scalar, State, maximum, minimum, select


def _scale(name: str, value: object) -> float:
    # A scale and its reciprocal must both be normal float32 numbers: XLA flushes subnormals.
    return checks.number(name, value, 2.0**-126, 2.0**126)


def _set(rule: "Rule | _Bounded", **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(rule, name, value)


def _check_stall_after(rule: "Rule | _Bounded") -> None:
    if rule.stall_after is not None:
        _set(rule, stall_after=checks.count("stall_after", rule.stall_after, 1))


@dataclasses.dataclass(frozen=True)
class _Bounded:
    initial_scale: float = 2.0**15
    min_scale: float = 2.0**-24
    max_scale: float = 2.0**48
    stall_after: int | None = 25

    def __post_init__(self) -> None:
        names = ("min_scale", "initial_scale", "max_scale")
        scales = {name: _scale(name, getattr(self, name)) for name in names}
        _set(self, **scales)
        _check_stall_after(self)
        if not self.min_scale <= self.initial_scale <= self.max_scale:
            raise ValueError(
                "Expected min_scale <= initial_scale <= max_scale. Received: "
                + ", ".join(f"{name}={value:g}" for name, value in scales.items())
            )


# Adaptive's constants. Sizes are scaled gradient norms; docs/rules.md gives the reasons.
_TOP = 2.0**15  # The presumed ceiling, until steps show another.
_MARGIN = 2.0**-7  # An overflow puts the level at least this far under the top.
_FLOOR = 2.0**-14  # Norms this far under the top are close to underflow.
_PATIENCE = 16  # So many steps under the floor are a fall, not noise.
_SEARCH, _CREEP = 1 + 2.0**-4, 1 + 2.0**-13  # The level doubles in 11 steps; later in 5,700.
_RECENT, _EXCUSES = 512, 32  # Overflows fewer steps apart are frequent; so many get excused.
_DECAY = 1 - 2.0**-8  # The peak halves in 180 steps.


def blank_state(scale: float) -> State:
    """A state that has seen nothing. It suits every rule, so a run can change its rule."""
    return State(scale, scale, level=_TOP * _MARGIN, top=_TOP, patience=_PATIENCE)


@dataclasses.dataclass(frozen=True)
class Adaptive(_Bounded):
    """Sets the scale from the size of the gradients, moving it by exact powers of two.

    Args:
        initial_scale: The scale of the first step.
        min_scale: The scale never goes below this.
        max_scale: The scale never goes above this.
        stall_after: How many hopeless skips in a row make a stall; `None` for never.
    """

    def after_clean(self, xp: Namespace, s: State, norm: Scalar) -> State:
        seen, size, floor = norm > 0, norm / s.scale, s.top * _FLOOR
        level = xp.where(s.settled > 0, s.level * _CREEP, maximum(xp, s.level, norm) * _SEARCH)
        quiet = xp.where(norm < floor, s.quiet + 1, 0)
        # After a fall, forget as much of the peak as it takes to lift the norm off the floor.
        peak = xp.where(quiet > _PATIENCE, size * (level / floor / 32), s.peak * _DECAY)
        peak = xp.where(seen, maximum(xp, peak, size), s.peak)
        # Raise the scale into the room between the peak and the level. Zeros leave no peak, so
        # after enough of them, try a jump in case they are underflow.
        known = peak > 0
        room = xp.where(known, level / xp.where(known, peak * s.scale, 1.0), 1.0)
        room = xp.where((norm == 0) & self._probing(s), 256.0, room)
        growth = xp.where(room >= 16, xp.where(room >= 256, 256.0, 16.0), 2.0)
        return s._replace(
            scale=xp.where(room >= 2, s.scale * growth, s.scale),
            peak=peak,
            level=xp.where(seen, minimum(xp, level, 2.0**60), s.level),
            top=maximum(xp, s.top, norm),
            quiet=quiet,
            calm=minimum(xp, s.calm + 1, _RECENT),
            strikes=xp.where(seen & (room < 16), 0, s.strikes),
        )

    def after_overflow(self, xp: Namespace, s: State) -> State:
        jumped = s.scale >= s.anchor * 16
        probed = jumped & (s.zeros > 0) & self._probing(s)
        telling = (s.peak > 0) & xp.logical_not(probed)
        # A jump that fails again has found the ceiling. One overflow only lowers the level.
        found, failed = telling & jumped & (s.strikes > 1), s.peak * s.scale
        # The first overflow may be a bad batch, so it tempers the presumed top only so far.
        hint = xp.where(telling & (s.settled == 0), maximum(xp, failed * 16, _TOP / 32), s.top)
        top = minimum(xp, s.top, xp.where(found, failed, hint))
        excused = (s.settled > 1) & (s.calm < _RECENT) & xp.logical_not(found)
        lesson = (found | (telling & (s.strikes == 0))) & xp.logical_not(excused)
        level = xp.where(lesson, minimum(xp, s.level / 8, top * _MARGIN), s.level)
        # A second in a row is a rise in the loss or a storm, which says nothing of the level.
        storm = telling & (s.strikes == 1) & xp.logical_not(jumped)
        level = xp.where(storm, minimum(xp, level * 8, top / 32), level)
        # If lowering the level has not helped by the floor, the data is at fault: go back up, and
        # if overflows are frequent, excuse the next ones.
        bad_data = level < top * _FLOOR
        top = xp.where(bad_data, maximum(xp, top, _TOP), top)
        settled = xp.where(excused, s.settled - 1, xp.where(lesson, 1, s.settled))
        # Strides grow, but stay under the 20 bits between overflow and underflow.
        stride = xp.where(s.strikes == 0, 2.0**-3, xp.where(s.strikes == 1, 2.0**-7, 2.0**-14))
        return s._replace(
            scale=xp.where(jumped, s.anchor, s.scale * stride),
            level=xp.where(bad_data, top * (2 * _MARGIN), level),
            top=top,
            patience=xp.where(probed, minimum(xp, s.patience * 8, 2**24), s.patience),
            strikes=s.strikes + 1,
            settled=xp.where(bad_data & (s.calm < _RECENT), _EXCUSES, settled),
            calm=0,
        )

    def _probing(self, s: State) -> Scalar:
        eager = (s.patience == _PATIENCE) | (s.zeros * 4 >= s.patience)  # While all were zero.
        return (s.zeros >= s.patience) | ((s.peak == 0) & eager)


@dataclasses.dataclass(frozen=True)
class Backoff(_Bounded):
    """The classic rule: shrink after an overflow, grow after a run of clean steps.

    Takes the arguments of `Adaptive`, and these.

    Args:
        growth_interval: How many clean steps in a row grow the scale.
        growth_factor: What they multiply it by.
        backoff_factor: What an overflow multiplies it by.
        hysteresis: Which overflow since the last growth is the first to shrink the scale.
    """

    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    hysteresis: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _set(
            self,
            growth_interval=checks.count("growth_interval", self.growth_interval, 1),
            growth_factor=checks.number("growth_factor", self.growth_factor, 1, math.inf),
            backoff_factor=checks.number("backoff_factor", self.backoff_factor, 0, 1),
            hysteresis=checks.count("hysteresis", self.hysteresis, 1),
        )

    def after_clean(self, xp: Namespace, s: State, norm: Scalar) -> State:
        calm = s.calm + 1
        grown = s._replace(scale=s.scale * self.growth_factor, calm=0, strikes=0)
        return select(xp, calm >= self.growth_interval, grown, s._replace(calm=calm))

    def after_overflow(self, xp: Namespace, s: State) -> State:
        strikes = s.strikes + 1
        scale = xp.where(strikes >= self.hysteresis, s.scale * self.backoff_factor, s.scale)
        return s._replace(scale=scale, calm=s.calm * 0, strikes=strikes)


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A constant scale that still skips bad steps. `Fixed(1)` guards bfloat16 and float32 runs.

    Args:
        scale: The scale of every step.
        stall_after: How many skips in a row make a stall; `None` for never.
    """

    scale: float
    stall_after: int | None = 25

    def __post_init__(self) -> None:
        _set(self, scale=_scale("scale", self.scale))
        _check_stall_after(self)

    @property
    def initial_scale(self) -> float:
        return self.scale

    min_scale = max_scale = initial_scale

    def after_clean(self, xp: Namespace, s: State, norm: Scalar) -> State:
        return s

    def after_overflow(self, xp: Namespace, s: State) -> State:
        return s


Rule: TypeAlias = Adaptive | Backoff | Fixed
