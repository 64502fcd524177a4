"""The parts of the default rule. docs/rules.md explains them with an example.

    envelope  `peak`, `quiet`            how large the true gradients have lately been
    target    `level`, `top`, `settled`  how large they should be once scaled
    search    `scale`, `patience`        climbs to the target, and retreats from an overflow

Invariants, which tests/core/test_adaptive.py holds the rule to:

1. A clean step never lowers the scale, and raises it by at most 8 bits.
2. An overflow goes back to the last scale that worked, or down by 3 to 14 bits.
3. An overflow that comes soon after another at least halves the level, unless the data was found
   to be at fault. Only a slow creep wins that back, so no pattern of batches is skipped for long.
4. Overflows that are far apart do not take the level below `top * SAFE`.
5. Zero gradients, the probes that they lead to, and all but the first overflow of a run leave the
   envelope and the target as they are.
"""

from halfstep.core.state import Namespace, Scalar, State, maximum, minimum

DECAY = 1 - 2.0**-8  # The peak halves in 180 steps.
SPAN = 2.0**7  # A norm this far under the peak is quiet.
LASTING = 8  # So many more quiet steps than others are a fall, not noise.

SEARCH = 1 + 2.0**-4  # Until the first overflow, the level doubles in 11 steps.
CREEP = 1 + 2.0**-13  # Afterwards it doubles in 5,700.
MARGIN = 2.0**-7  # An overflow puts the level at least this far under the top.
SAFE = 2.0**-12  # This far under the top, gradients are still clear of underflow.
RECENT = 768  # Overflows that are fewer steps apart recur.
HOPELESS = 2.0**-12  # What still overflows at a level this low is not a matter of size.
EXCUSES = 256  # How many overflows are then put down to the data, before looking again.
HIGHEST_LEVEL = 2.0**60

JUMP = 2.0**4  # With this much room, the scale rises by more than a doubling.
LONGEST_JUMP = 2.0**8

# What overflows in a row do to the scale. Each stays under the 20 bits from overflow to underflow.
FIRST_STRIDE = 2.0**-3
SECOND_STRIDE = 2.0**-7
LATER_STRIDE = 2.0**-14

PATIENCE = 16  # So many zero gradients in a row may be underflow.
PATIENCE_GROWTH = 8  # After a probe has shown that they were not.
MOST_PATIENCE = 2**24


def blank_state(scale: float) -> State:
    """A state that has seen nothing. It suits every rule, so a run can change its rule."""
    return State(scale, scale, level=2.0**8, top=2.0**10, patience=PATIENCE)


def after_clean(xp: Namespace, s: State, norm: Scalar) -> State:
    """The rule's fields after an applied step, whose scaled gradients had that norm."""
    s = _follow_envelope(xp, s, norm)
    s = _raise_target(xp, s, norm)
    return s._replace(scale=_climb(xp, s, norm), strikes=0, calm=minimum(xp, s.calm + 1, RECENT))


def after_overflow(xp: Namespace, s: State) -> State:
    """The rule's fields after a step whose gradients overflowed."""
    jumped = s.scale >= s.anchor * JUMP
    probed = jumped & _may_be_underflow(xp, s, s.zeros)
    teaches = (s.peak > 0) & (s.strikes == 0) & xp.logical_not(probed)
    level, settled = _lower_target(xp, s)
    repeated_stride = xp.where(s.strikes == 1, SECOND_STRIDE, LATER_STRIDE)
    stride = xp.where(s.strikes == 0, FIRST_STRIDE, repeated_stride)
    more_patience = minimum(xp, s.patience * PATIENCE_GROWTH, MOST_PATIENCE)
    return s._replace(
        scale=xp.where(jumped, s.anchor, s.scale * stride),
        level=xp.where(teaches, level, s.level),
        settled=xp.where(teaches, settled, s.settled),
        patience=xp.where(probed, more_patience, s.patience),
        strikes=s.strikes + 1,
        calm=0,
    )


def _follow_envelope(xp: Namespace, s: State, norm: Scalar) -> State:
    """A decaying maximum, which a lasting fall cuts to within `SPAN` of the norm."""
    size = norm / s.scale
    decayed = s.peak * DECAY
    quiet = xp.where(size * SPAN < s.peak, s.quiet + 1, s.quiet - 1)
    quiet = maximum(xp, minimum(xp, quiet, LASTING), 0)
    peak = xp.where(quiet == LASTING, minimum(xp, decayed, size * SPAN), decayed)
    return s._replace(
        peak=xp.where(norm > 0, maximum(xp, peak, size), s.peak),
        quiet=xp.where(norm > 0, quiet, s.quiet),
    )


def _raise_target(xp: Namespace, s: State, norm: Scalar) -> State:
    """Only an overflow shows where the ceiling is, so the level rises until there is one."""
    level = xp.where(s.settled > 0, s.level * CREEP, maximum(xp, s.level, norm) * SEARCH)
    level = xp.where(norm > 0, minimum(xp, level, HIGHEST_LEVEL), s.level)
    return s._replace(level=level, top=maximum(xp, s.top, norm))


def _lower_target(xp: Namespace, s: State) -> tuple[Scalar, Scalar]:
    """The `level` and `settled` that an overflow calls for."""
    # If the gradients had outgrown the level, the scale was at fault more than the level.
    failed_at = maximum(xp, s.peak * s.scale, s.level)
    level = minimum(xp, s.level / 2, failed_at * FIRST_STRIDE)
    level = minimum(xp, level, s.top * MARGIN)
    recurs = s.calm < RECENT
    safe_level = minimum(xp, s.level, s.top * SAFE)
    level = xp.where(recurs, level, maximum(xp, level, safe_level))
    excused = recurs & (s.settled > 1)
    level = xp.where(excused, s.level, level)
    settled = xp.where(excused, s.settled - 1, 1)
    # A heavier task would have fitted by now. These are bad batches, so go back up.
    in_vain = level < HOPELESS
    return xp.where(in_vain, s.top * MARGIN, level), xp.where(in_vain, EXCUSES, settled)


def _climb(xp: Namespace, s: State, norm: Scalar) -> Scalar:
    """Raise the scale into the room under the level, or blindly, to see if zeros are underflow."""
    room = s.level / xp.where(s.peak > 0, s.peak * s.scale, s.level)
    room = xp.where((norm == 0) & _may_be_underflow(xp, s, s.zeros + 1), LONGEST_JUMP, room)
    jump = xp.where(room >= LONGEST_JUMP, LONGEST_JUMP, JUMP)
    growth = xp.where(room >= JUMP, jump, 2.0)
    return xp.where(room >= 2, s.scale * growth, s.scale)


def _may_be_underflow(xp: Namespace, s: State, zeros: Scalar) -> Scalar:
    """A run that has seen nothing but zeros does not wait as long."""
    return xp.where(s.peak > 0, zeros, zeros * PATIENCE) >= s.patience
