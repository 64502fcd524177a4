"""Sharpness-aware minimization: its settings, and the arithmetic of the step uphill."""

import dataclasses
import math
from typing import NamedTuple

from halfstep.core import checks
from halfstep.core.state import Namespace, Scalar, Tensor

# Squares vanish in float32 for values under 2**-63. So front ends sum them twice: as they are,
# and after multiplying the values by LIFT. The second sum is used where the first is under TINY,
# which leaves the lifted values between 2**-46 and 2**50. Under XLA a `minimum` has to stand
# between the two products, or they are reordered into (x * x) * (LIFT * LIFT).
LIFT = 2.0**80
TINY = 2.0**-60


@dataclasses.dataclass(frozen=True)
class SAM:
    """Settings for sharpness-aware minimization (Foret et al. 2021), to pass as `sam=`.

    Args:
        rho: How far to step uphill before taking the gradient that is applied.
        adaptive: Measure that distance relative to each weight's size (ASAM, Kwon et al. 2021).
        per_micro_batch: With accumulation, give each micro-batch its own step uphill (the paper's
            m-sharpness). By default there is one, for the whole batch.
        eta: What ASAM adds to each weight's size. Its paper uses 0.01.
    """

    rho: float = 0.05
    adaptive: bool = False
    per_micro_batch: bool = False
    eta: float = 0.0

    def __post_init__(self) -> None:
        for name in ("rho", "eta"):
            value = getattr(self, name)
            value = 0.0 if value == 0 else checks.number(name, value, 0, math.inf)
            object.__setattr__(self, name, value)
        for name in ("adaptive", "per_micro_batch"):
            value = getattr(self, name)
            if not isinstance(value, bool):
                raise TypeError(f"`{name}` must be True or False. Received: {name}={value!r}")


def direction(sam: SAM, weight: Tensor, gradient: Tensor) -> Tensor:
    """The tensor whose global norm the step is divided by. The loss scale cancels in that."""
    return gradient * (abs(weight) + sam.eta) if sam.adaptive else gradient


class Stride(NamedTuple):
    """Two factors whose product, which float32 may not hold, is `rho / norm`."""

    lift: Scalar
    length: Scalar


def stride(xp: Namespace, sam: SAM, squares: Scalar, lifted_squares: Scalar) -> Stride:
    """The stride, from the two sums over all directions. Zero gradients get a stride of zero."""
    tiny = squares < TINY
    squares = xp.where(tiny, lifted_squares, squares)
    length = sam.rho / xp.where(squares > 0, squares, math.inf) ** 0.5
    return Stride(xp.where(tiny, LIFT, 1.0), length)


def ascent(sam: SAM, weight: Tensor, gradient: Tensor, stride: Stride) -> Tensor:
    """What to add to `weight` for the second pass. The gradient must be finite."""
    step = direction(sam, weight, gradient) * stride.lift * stride.length
    return direction(sam, weight, step)
