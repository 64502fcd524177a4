import dataclasses
import math
import subprocess
import sys
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfstep import SAM, Adaptive, Backoff, Fixed, StallError
from halfstep.core import machine
from halfstep.core.state import HOST, Observation
from halfstep.core.status import StallMonitor


@st.composite
def rules(draw):
    low, first, high = sorted(draw(st.lists(st.integers(-60, 60), min_size=3, max_size=3)))
    stall_after = draw(st.none() | st.integers(1, 5))
    bounds = (2.0**first, 2.0**low, 2.0**high, stall_after)
    classic = Backoff(*bounds, draw(st.integers(1, 4)), hysteresis=draw(st.integers(1, 3)))
    return draw(st.sampled_from([Adaptive(*bounds), classic, Fixed(2.0**first, stall_after)]))


norms = st.sampled_from([0.0, math.inf, math.nan]) | st.integers(-70, 63).map(lambda n: 2.0**n)
observations = st.builds(Observation, norms, st.sampled_from([True, True, True, False]))
runs = st.lists(st.tuples(observations, st.integers(1, 25)), max_size=10).map(
    lambda pairs: [observation for observation, times in pairs for _ in range(times)]
)


def states(rule, run):
    state = machine.start(rule)
    for observation in run:
        before, state = state, machine.in_float32(machine.advance(HOST, rule, state, observation))
        yield before, observation, state


@given(rules(), runs)
def test_the_scale_is_a_power_of_two_within_bounds(rule, run):
    for _, _, state in states(rule, run):
        assert rule.min_scale <= state.scale <= rule.max_scale
        assert math.frexp(state.scale)[0] == 0.5
        assert all(map(math.isfinite, state))


@given(rules(), runs)
def test_skips_and_stalls_follow_their_definitions(rule, run):
    hopeless = skipped = 0
    for count, (before, (norm, loss_finite), state) in enumerate(states(rule, run), 1):
        bad = not (loss_finite and norm / before.scale < 2.0**64)
        skipped += bad
        hopeless = (
            hopeless + 1 if bad and (not loss_finite or before.scale == rule.min_scale) else 0
        )
        status = StallMonitor().status(state)
        assert (status.skipped_steps, status.applied_steps) == (skipped, count - skipped)
        assert status.last_step_skipped == bad
        assert status.stalled == (hopeless >= (rule.stall_after or math.inf))
        assert loss_finite or state.scale == before.scale
        assert state.scale <= before.scale if bad else state.scale >= before.scale


@pytest.mark.filterwarnings("ignore::halfstep.SkipWarning")
@given(rules(), runs)
def test_polling_raises_on_the_very_step_of_a_stall(rule, run):
    watch = StallMonitor()
    for _, _, state in states(rule, run):
        if StallMonitor().status(state).stalled:
            with pytest.raises(StallError):
                watch.after(1, rule, lambda state=state: state)
        else:
            watch.after(1, rule, lambda state=state: state)


def test_clean_steps_are_seldom_polled():
    watch, reads = StallMonitor(), []
    for _, _, state in states(Adaptive(), [Observation(1.0)] * 100):
        watch.after(1, Adaptive(), lambda state=state: reads.append(state) or state)
    assert len(reads) == 4


@pytest.mark.parametrize("rule", [Adaptive(), Backoff(growth_interval=2, hysteresis=2), Fixed(4)])
@pytest.mark.parametrize("framework", ["jax.numpy", "torch"])
def test_the_rule_gives_the_same_states_on_arrays(rule, framework):
    xp = __import__(framework, fromlist=["where"])
    sizes = [0, 3, 900, math.inf, 2, *[1e-4] * 20, *[math.nan] * 9, 1, 0, 5e4, math.inf, 7]
    run = [Observation(float(size), i != 2) for i, size in enumerate(sizes)]
    for before, observation, expected in states(rule, run):
        arrays = type(before)(*map(xp.asarray, before)), Observation(*map(xp.asarray, observation))
        actual = machine.advance(xp, rule, *arrays)
        assert list(map(float, actual)) == pytest.approx(expected, rel=1e-6)


def test_hysteresis_forgives_overflows_until_the_scale_grows():
    rule, clean, bad = Backoff(8, growth_interval=2, hysteresis=2), 1.0, math.inf
    run = map(Observation, [bad, clean, bad, bad, clean, clean, bad, bad])
    assert [state.scale for *_, state in states(rule, run)] == [8, 8, 4, 2, 2, 4, 4, 2]


def test_a_min_scale_that_float32_rounds_up_still_stalls():
    rule = Backoff(1, min_scale=0.1, stall_after=2)
    *_, (_, _, state) = states(rule, [Observation(math.inf)] * 6)
    assert StallMonitor().status(state).stalled


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (Adaptive, {"min_scale": 4.0, "max_scale": 2.0}),
        (Adaptive, {"initial_scale": 0}),
        (Adaptive, {"initial_scale": math.nan}),
        (Adaptive, {"initial_scale": "8"}),
        (Adaptive, {"max_scale": math.inf}),
        (Adaptive, {"min_scale": 1e-45}),
        (Adaptive, {"stall_after": 0}),
        (Backoff, {"growth_interval": 2.5}),
        (Backoff, {"growth_factor": 1}),
        (Backoff, {"backoff_factor": 1}),
        (Backoff, {"hysteresis": 0}),
        (Fixed, {"scale": -1}),
        (Fixed, {"scale": True}),
        (SAM, {"rho": -0.1}),
        (SAM, {"rho": math.nan}),
        (SAM, {"adaptive": "yes"}),
    ],
)
def test_bad_settings_are_refused_by_name(cls, settings):
    with pytest.raises((ValueError, TypeError), match=f"Received: {next(iter(settings))}="):
        cls(**settings)


def test_rules_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Adaptive().min_scale = 1.0


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_importing_halfstep_imports_no_framework():
    frameworks = {"jax", "keras", "optax", "tensorflow", "torch"}
    result = python(f"import halfstep, sys; print(sorted({frameworks} & set(sys.modules)))")
    assert result.stdout == "[]\n"


@pytest.mark.parametrize(("missing", "extra"), [("keras",) * 2, ("optax", "jax"), ("torch",) * 2])
def test_a_missing_framework_names_its_extra(missing, extra):
    result = python(f"import sys; sys.modules[{missing!r}] = None; import halfstep.{extra}")
    assert f"Install the extra halfstep[{extra}]" in result.stderr


def warned_at(bad_steps, steps):
    """The steps on which a watch that is shown every state warns of skips."""
    watch, found = StallMonitor(), []
    run = (Observation(1.0, i not in bad_steps) for i in range(steps))
    for i, (*_, state) in enumerate(states(Fixed(1), run)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            watch.status(state).check()
        found += [i] * len(caught)
    return found


def test_ten_skips_in_a_thousand_steps_are_told_and_again_at_each_tenfold():
    assert warned_at(range(0, 3000, 2), 3000) == [18, 198, 1998]
    assert warned_at(range(3000, 3800, 80), 4000) == [3720]
    assert warned_at(range(0, 5000, 125), 5000) == []


def after_a_batch(rule, state, highest_scale):
    """The state after a batch is retried until its gradients fit, as they do up to that scale."""
    before = state
    while True:
        used = state.scale
        norm = 2.0**15 * used / highest_scale if used <= highest_scale else math.inf
        state = machine.advance(HOST, rule, state, Observation(norm))
        if not machine.can_retry(state):
            break
        state = machine.begin_retry(HOST, rule, state)
    return machine.after_retries(HOST, rule, before, state, used) if used < before.scale else state


def after_batches(rule, highest_scales):
    state = machine.start(rule)
    for highest_scale in highest_scales:
        state = after_a_batch(rule, state, highest_scale)
    return state


@pytest.mark.parametrize("rule", [Adaptive(256), Backoff(256)], ids=["adaptive", "backoff"])
def test_an_outlier_is_applied_and_leaves_the_scale_where_it_was(rule):
    usual = [2.0**16] * 5
    state = after_batches(rule, [*usual, 2.0**-15])
    assert (state.applied, state.skipped) == (6, 0)
    assert state.retried > 0
    assert state.scale == after_batches(rule, usual).scale


@pytest.mark.parametrize("rule", [Adaptive(256), Backoff(256)], ids=["adaptive", "backoff"])
def test_the_scale_follows_gradients_that_have_grown_for_good(rule):
    heights = [2.0**16] * 5 + [2.0**-15] * 30
    state = after_batches(rule, heights)
    assert state.applied == 35
    assert after_a_batch(rule, state, 2.0**-15).retried == state.retried


def test_a_scale_that_was_only_a_little_too_high_stays_where_retries_took_it():
    assert after_batches(Backoff(256), [256, 64]).scale == 64


def test_the_first_batch_may_take_the_scale_a_long_way_down_but_not_below_one():
    assert after_batches(Backoff(2.0**30), [4]).scale == 4
    assert after_batches(Backoff(2.0**30), [2.0**-10]).scale >= 1
