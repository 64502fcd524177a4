"""Counts of the latest skips, kept in the spare bits of an integer of the state.

The state cannot gain a field, because Orbax restores a checkpoint into the shape that it has now.
So above the two bits of a field's own value come seven hexadecimal digits. Each counts the skips,
up to 15, in one block of applied steps, and the lowest is that of the present block.
"""

from halfstep.core.state import Namespace, Scalar

BLOCK, _BLOCKS = 141, 7  # These, with the skips among them, make about 1,000 steps.
_ONE, _BASE = 4, 16


def value(field: Scalar) -> Scalar:
    return field % _ONE


def with_value(field: Scalar, new: Scalar) -> Scalar:
    return field - field % _ONE + new


def count(xp: Namespace, field: Scalar, condition: Scalar) -> Scalar:
    return xp.where(condition & (field % (_ONE * _BASE) < _ONE * (_BASE - 1)), field + _ONE, field)


def uncount(xp: Namespace, field: Scalar) -> Scalar:
    return xp.where(field % (_ONE * _BASE) >= _ONE, field - _ONE, field)


def aged(xp: Namespace, field: Scalar, new_block: Scalar) -> Scalar:
    """The counts, with a value of 0. A new block pushes out the oldest."""
    counts = with_value(field, 0)
    return xp.where(new_block, counts % (_ONE * _BASE ** (_BLOCKS - 1)) * _BASE, counts)


def total(field: int) -> int:
    return sum(field // _ONE // _BASE**block % _BASE for block in range(_BLOCKS))
