"""The rules that move the loss scale.

Each is written without branches, over a `Namespace`, so the same lines run on Python numbers and
in any framework's compiled graph.
"""

import dataclasses
import math
from typing import TypeAlias

from halfstep.core import adaptive, checks
from halfstep.core.state import Namespace, Scalar, State, select


def _scale(name: str, value: object) -> float:
    # A scale and its reciprocal must both be normal float32 numbers: XLA flushes subnormals.
    return checks.number(name, value, 2.0**-126, 2.0**126)


def _set(rule: "Rule | _Bounded", **values: object) -> None:
    """Store checked values in a frozen rule."""
    for name, value in values.items():
        object.__setattr__(rule, name, value)


def _check_stall_after(rule: "Rule | _Bounded") -> None:
    if rule.stall_after is not None:
        _set(rule, stall_after=checks.count("stall_after", rule.stall_after, 1))


@dataclasses.dataclass(frozen=True)
class _Bounded:
    """The settings that both moving rules have."""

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
        """The rule's fields after an applied step, whose scaled gradients had that norm."""
        return adaptive.after_clean(xp, s, norm)

    def after_overflow(self, xp: Namespace, s: State) -> State:
        """The rule's fields after a step whose gradients overflowed."""
        return adaptive.after_overflow(xp, s)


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
        """The scale, which is the lowest and the highest too."""
        return self.scale

    min_scale = max_scale = initial_scale

    def after_clean(self, xp: Namespace, s: State, norm: Scalar) -> State:
        return s

    def after_overflow(self, xp: Namespace, s: State) -> State:
        return s


Rule: TypeAlias = Adaptive | Backoff | Fixed
