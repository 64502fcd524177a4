"""What a scaler remembers, what it is told, and the array operations that it may use."""

import enum
from typing import Any, NamedTuple, TypeAlias

Scalar: TypeAlias = Any
"""A Python number, or a 0-d array of any framework."""

Tensor: TypeAlias = Any
"""An array of any framework."""

Namespace: TypeAlias = Any
"""All that the core needs beyond operators: `where` and `logical_not`.

`jax.numpy`, `torch` and `tf` each provide them, and so does `HOST`.
"""


class _Host:
    """The namespace of Python numbers."""

    def where(self, condition: Scalar, x: Scalar, y: Scalar, /) -> Scalar:
        return x if condition else y

    def logical_not(self, x: Scalar, /) -> bool:
        return not x


HOST: Namespace = _Host()


def minimum(xp: Namespace, x: Scalar, y: Scalar) -> Scalar:
    return xp.where(x < y, x, y)


def maximum(xp: Namespace, x: Scalar, y: Scalar) -> Scalar:
    return xp.where(x > y, x, y)


class Outcome(enum.IntEnum):
    """What became of the last step. The values are stored in checkpoints."""

    APPLIED = 0
    OVERFLOW = 1
    NON_FINITE_LOSS = 2
    OVERFLOW_AT_MIN_SCALE = 3


class State(NamedTuple):
    """The scaler's whole state. The fields in `FLOAT_FIELDS` are float32, the rest integers."""

    scale: Scalar
    anchor: Scalar  # The last scale that gave finite, non-zero gradients.
    peak: Scalar = 0.0  # Adaptive: a decaying maximum of the unscaled norm.
    level: Scalar = 0.0  # Adaptive: where the scaled peak should sit.
    top: Scalar = 0.0  # Adaptive: the largest scaled norm that has not overflowed.
    patience: Scalar = 0  # Adaptive: how many zero gradients in a row to sit out.
    quiet: Scalar = 0  # Adaptive: how many more of the latest norms were far under `peak` than not.
    calm: Scalar = 0  # Clean steps since the last overflow, or since Backoff last grew.
    strikes: Scalar = 0  # Overflows that the rule has not yet forgiven.
    settled: Scalar = 0  # Adaptive: 0 before the first overflow; then 1, plus how many to excuse.
    applied: Scalar = 0
    skipped: Scalar = 0
    retried: Scalar = 0
    outcome: Scalar = 0  # Packed: read it with `machine.outcome_of` and `recent_overflows`.
    hopeless: Scalar = 0  # Skips in a row that no lower scale could have cured.
    stalled: Scalar = 0  # Packed: read it with `machine.is_stalled` and `recent_bad_losses`.
    zeros: Scalar = 0  # Applied steps in a row whose gradients were all zero.


FLOAT_FIELDS = State._fields[:5]
INT_FIELDS = State._fields[5:]

COUNTER_FIELDS = ("applied", "skipped", "retried", "outcome", "hopeless", "stalled", "zeros")
"""The fields that record what became of the steps. The others belong to the rule."""


def select(xp: Namespace, condition: Scalar, x: State, y: State) -> State:
    """`where` over whole states. A field that both share costs no operation."""
    return State(*(a if a is b else xp.where(condition, a, b) for a, b in zip(x, y, strict=True)))


class Observation(NamedTuple):
    """What one backward pass showed."""

    norm: Scalar
    """The 2-norm of all scaled gradients; inf or NaN after an overflow."""

    loss_finite: Scalar = True
    """False only where every rank knows that the loss was not finite."""
