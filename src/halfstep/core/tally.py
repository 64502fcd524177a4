"""Counts of the latest skips, kept in the spare bits of an integer of the state.

The state cannot gain a field, because Orbax restores a checkpoint into the shape that it has now.
So above the two bits of a field's own value come seven hexadecimal digits. Each counts the skips,
up to 15, in one block of applied steps, and the lowest is that of the present block.
"""

from halfstep.core.state import Namespace, Scalar

BLOCK = 141
"""Applied steps. Seven blocks, with the skips among them, make about 1,000 steps."""

_BLOCKS = 7
_ONE = 4  # One skip in the present block. Below it are the two bits of the field's value.
_BASE = 16


def value(field: Scalar) -> Scalar:
    """The field's own value, without the counts."""
    return field % _ONE


def with_value(field: Scalar, new: Scalar) -> Scalar:
    """The same counts, with another value."""
    return field - value(field) + new


def count(xp: Namespace, field: Scalar, condition: Scalar) -> Scalar:
    """Add a skip to the present block, if `condition` holds and its digit is not full."""
    has_room = field % (_ONE * _BASE) < _ONE * (_BASE - 1)
    return xp.where(condition & has_room, field + _ONE, field)


def uncount(xp: Namespace, field: Scalar) -> Scalar:
    """Take a skip from the present block, if it has one."""
    has_any = field % (_ONE * _BASE) >= _ONE
    return xp.where(has_any, field - _ONE, field)


def aged(xp: Namespace, field: Scalar, new_block: Scalar) -> Scalar:
    """The counts, with a value of 0. A new block pushes out the oldest."""
    counts = with_value(field, 0)
    without_oldest = counts % (_ONE * _BASE ** (_BLOCKS - 1))
    return xp.where(new_block, without_oldest * _BASE, counts)


def total(field: int) -> int:
    """The skips in all blocks."""
    digits = field // _ONE
    return sum(digits // _BASE**block % _BASE for block in range(_BLOCKS))
