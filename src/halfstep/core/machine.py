"""The state machine: one observation in, the next state out. All functions are pure."""

import array
import math

from halfstep.core import tally
from halfstep.core.adaptive import blank_state
from halfstep.core.rules import Backoff, Fixed, Rule
from halfstep.core.state import (
    COUNTER_FIELDS,
    FLOAT_FIELDS,
    HOST,
    Namespace,
    Observation,
    Outcome,
    Scalar,
    State,
    maximum,
    minimum,
    select,
)

# Squares of gradients above this overflow float32, which would freeze a weight under Adam.
_LARGEST_NORM = 1.8e19

# A batch that needs a scale this much lower than one skip leaves it is an outlier.
_OUTLIER_FACTOR = 2.0**4

# Before any step is applied, no scale is known to work. Few models need one lower than this.
_LOW_FIRST_SCALE = 2.0**8

# Plain ints: an enum member would fix the dtype in JAX.
_APPLIED = int(Outcome.APPLIED)
_OVERFLOW = int(Outcome.OVERFLOW)
_NON_FINITE_LOSS = int(Outcome.NON_FINITE_LOSS)
_OVERFLOW_AT_MIN_SCALE = int(Outcome.OVERFLOW_AT_MIN_SCALE)


def start(rule: Rule, scale: float | None = None) -> State:
    """The state before the first step, as Python numbers."""
    scale = rule.initial_scale if scale is None else scale
    return adopt(rule, blank_state(scale))


def adopt(rule: Rule, state: State) -> State:
    """Bring a stored state, as Python numbers, within the bounds of `rule`.

    Stock scalers can save a scale of 0 or inf. Neither says anything, so the rule starts over.
    """
    scale = _within_bounds(rule, state.scale)
    anchor = _within_bounds(rule, state.anchor)
    return in_float32(state._replace(scale=scale, anchor=anchor))


def _within_bounds(rule: Rule, scale: float) -> float:
    return _clamp(HOST, rule, scale) if 0 < scale < math.inf else rule.initial_scale


def in_float32(state: State) -> State:
    """Round a state of Python numbers as a framework would store it."""
    split = len(FLOAT_FIELDS)
    return State(*array.array("f", state[:split]), *state[split:])


def accepts(scale: Scalar, observation: Observation) -> Scalar:
    """Whether the step may be applied. NaN fails every comparison, so it needs no test."""
    return (observation.norm / scale < _LARGEST_NORM) & observation.loss_finite


def advance(xp: Namespace, rule: Rule, state: State, observation: Observation) -> State:
    """The state after one step, applied or skipped as `accepts` says."""
    accepted = accepts(state.scale, observation)
    after = _after_clean(xp, rule, state, observation.norm)
    if accepted is not True:  # The host knows, and is spared the rest.
        skipped = _after_overflow(xp, rule, state)
        if observation.loss_finite is not True:
            skipped = select(xp, observation.loss_finite, skipped, after_bad_loss(xp, rule, state))
        after = select(xp, accepted, after, skipped)
    return after._replace(scale=_clamp(xp, rule, after.scale))


def _after_clean(xp: Namespace, rule: Rule, s: State, norm: Scalar) -> State:
    moved = rule.after_clean(xp, s, norm)
    # Overflows that went on at `min_scale` were not the scale's fault, so their fall is undone.
    back = (s.hopeless > 0) & (s.scale <= _least(rule)) & (s.anchor > s.scale)
    new_block = (s.applied + 1) % tally.BLOCK == 0
    return moved._replace(
        scale=xp.where(back, s.anchor, moved.scale),
        anchor=xp.where(back | (norm == 0), s.anchor, s.scale),
        applied=s.applied + 1,
        outcome=tally.aged(xp, s.outcome, new_block),  # Its value, 0, says "applied".
        hopeless=0,
        stalled=tally.aged(xp, s.stalled, new_block),
        zeros=xp.where(norm == 0, s.zeros + 1, 0),
    )


def _after_overflow(xp: Namespace, rule: Rule, s: State) -> State:
    curable = s.scale > _least(rule)
    outcome = xp.where(curable, s.outcome * 0 + _OVERFLOW, _OVERFLOW_AT_MIN_SCALE)
    hopeless = xp.where(curable, 0, s.hopeless + 1)
    # Overflows before the first applied step are the search for a scale.
    counted = tally.count(xp, s.outcome, (s.applied > 0) | xp.logical_not(curable))
    lowered = rule.after_overflow(xp, s)._replace(outcome=counted)
    return _skip(xp, rule, lowered, outcome, hopeless)


def after_bad_loss(xp: Namespace, rule: Rule, s: State) -> State:
    """The state after a step whose loss was not finite. No scale cures that, so it stays."""
    s = s._replace(stalled=tally.count(xp, s.stalled, True))
    return _skip(xp, rule, s, _NON_FINITE_LOSS, s.hopeless + 1)


def after_missing_loss(state: State) -> State:
    """Count a step for which the loop gave no loss. That may be on purpose, so it is no trouble."""
    outcome = tally.with_value(state.outcome, _NON_FINITE_LOSS)
    return state._replace(skipped=state.skipped + 1, outcome=outcome)


def advance_as_stock(xp: Namespace, rule: Rule, state: State, observation: Observation) -> State:
    """`advance`, but a bad loss, though named as the cause, moves the scale as overflow does."""
    blind = advance(xp, rule, state, Observation(observation.norm))
    if observation.loss_finite is True:
        return blind
    named = after_bad_loss(xp, rule, state)
    stalled = tally.with_value(named.stalled, tally.value(blind.stalled))
    blamed = blind._replace(outcome=named.outcome, stalled=stalled)
    return select(xp, observation.loss_finite, blind, blamed)


def _skip(xp: Namespace, rule: Rule, s: State, outcome: Scalar, hopeless: Scalar) -> State:
    stalled = s.stalled * 0
    if rule.stall_after is not None:
        stalled = xp.where(hopeless >= rule.stall_after, 1, stalled)
    return s._replace(
        skipped=s.skipped + 1,
        outcome=tally.with_value(s.outcome, outcome),
        hopeless=hopeless,
        stalled=tally.with_value(s.stalled, stalled),
    )


def outcome_of(state: State) -> Scalar:
    """The `Outcome` of the last step, as a number."""
    return tally.value(state.outcome)


def is_stalled(state: State) -> Scalar:
    """Whether the latest `stall_after` steps were all hopeless skips."""
    return tally.value(state.stalled) > 0


def recent_overflows(state: State) -> int:
    """How many of the last 1,000 or so steps were skipped for an overflow."""
    return tally.total(int(state.outcome))


def recent_bad_losses(state: State) -> int:
    """How many of the last 1,000 or so steps were skipped for a loss that was not finite."""
    return tally.total(int(state.stalled))


def was_applied(state: State) -> Scalar:
    """Whether the last step reached the optimizer."""
    return outcome_of(state) == _APPLIED


def can_retry(state: State) -> Scalar:
    """Whether a lower scale might cure the step that was just skipped."""
    return outcome_of(state) == _OVERFLOW


def begin_retry(xp: Namespace, rule: Rule, state: State) -> State:
    """Count the last skip as a retry instead, and make sure that the scale has come down."""
    scale = state.scale
    if isinstance(rule, Backoff):
        lower = _clamp(xp, rule, scale * rule.backoff_factor)
        scale = xp.where(state.strikes < rule.hysteresis, lower, scale)
    outcome = tally.uncount(xp, state.outcome)
    return state._replace(
        scale=scale, outcome=outcome, skipped=state.skipped - 1, retried=state.retried + 1
    )


def after_retries(xp: Namespace, rule: Rule, before: State, last: State, used: Scalar) -> State:
    """The state to go on with, after a batch was run again at lower scales.

    A scale that only an outlier needs would make the ordinary batches after it underflow, so the
    rule does not learn from such a batch. If the gradients have grown for good, the next batch
    overflows too. From then on, each lowers the scale as one skip does.

    Args:
        xp: The namespace of the states' values.
        rule: The scaler's rule.
        before: The state before the first attempt.
        last: The state after the last attempt.
        used: The scale of the last attempt.
    """
    one_skip = advance(xp, rule, before, Observation(before.scale * math.inf))
    is_searching = before.applied == 0
    first_scale = minimum(xp, one_skip.scale, maximum(xp, last.scale, _LOW_FIRST_SCALE))
    lowered = one_skip._replace(scale=xp.where(is_searching, first_scale, one_skip.scale))

    # An outlier leaves the rule as it was, but sets `calm` to 0. So a second one in a row, which
    # finds it at 0, lowers the scale.
    untaught = select(xp, before.calm > 0, before._replace(calm=before.calm * 0), lowered)
    applied_outlier = untaught._replace(**{name: getattr(last, name) for name in COUNTER_FIELDS})
    skipped_outlier = one_skip._replace(retried=last.retried)
    outlier = select(xp, was_applied(last), applied_outlier, skipped_outlier)

    is_far = used * _OUTLIER_FACTOR < one_skip.scale
    # While the first scale is sought, a long way down is usual. One that ends below 1 is not.
    is_far = is_far & (xp.logical_not(is_searching & was_applied(last)) | (used < 1))
    is_beyond_cure = (outcome_of(last) == _OVERFLOW_AT_MIN_SCALE) & (used < before.scale)
    return select(xp, is_far | is_beyond_cure, outlier, last)


def without_last_skip(xp: Namespace, state: State) -> State:
    """Take back the count of the step that was just skipped, which is about to be healed."""
    bad_loss = outcome_of(state) == _NON_FINITE_LOSS
    stalled = xp.where(bad_loss, tally.uncount(xp, state.stalled), state.stalled)
    return state._replace(
        skipped=state.skipped - 1,
        outcome=xp.where(bad_loss, state.outcome, tally.uncount(xp, state.outcome)),
        hopeless=maximum(xp, state.hopeless - 1, 0),
        stalled=tally.with_value(stalled, 0),
    )


def after_float32_step(xp: Namespace, state: State) -> State:
    """Count a step that was applied in float32. It says nothing about the scale."""
    counted = _after_clean(xp, Fixed(1), state._replace(hopeless=0), norm=1.0)
    return counted._replace(anchor=state.anchor)


def summand(xp: Namespace, squares: Scalar, loss_finite: Scalar) -> Scalar:
    """What one rank adds to the single sum by which all ranks agree.

    It is the rank's sum of squares, inf for an overflow, or NaN for a bad loss. A sum keeps both,
    and NaN wins; a maximum would drop NaN on some backends.
    """
    squares = xp.where(squares < math.inf, squares, math.inf)
    return squares if loss_finite is True else xp.where(loss_finite, squares, math.nan)


def observation_from_sum(total: Scalar) -> Observation:
    """Read the sum of all ranks' summands."""
    is_number = total == total  # Only NaN differs from itself.
    return Observation(total**0.5, loss_finite=is_number)


def _least(rule: Rule) -> float:
    """`min_scale` as float32 holds it, which is what a stored scale can be equal to."""
    return array.array("f", [rule.min_scale])[0]


def _clamp(xp: Namespace, rule: Rule, scale: Scalar) -> Scalar:
    return minimum(xp, maximum(xp, scale, rule.min_scale), rule.max_scale)
