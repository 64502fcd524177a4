"""The promises that every front end keeps. "Replicas agree" is in tests/distributed."""

import numpy as np
import pytest
from support import front_ends, messages, problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch

from halfstep import Adaptive, Backoff, Fixed, StallError

pytestmark = pytest.mark.parametrize("start", front_ends.ALL)

TOO_BIG = 2.0**30  # A loss size that overflows at every scale above about 2**-14.
RULES = pytest.mark.parametrize("rule", [Adaptive, Backoff])


@pytest.mark.parametrize(("scale", "size"), [(2.0**-12, 2.0**20), (2.0**36, 2.0**-26)])
def test_an_applied_step_is_the_float32_step(start, scale, size):
    batches, lr = [batch(i, size) for i in range(3)], problem.LEARNING_RATE / size
    run = start(Backoff(scale), lr=lr)
    losses = [run.step(data) for data in batches]
    assert_moved_like(run.weights(), problem.train(batches, lr=lr))
    assert losses[0] == pytest.approx(problem.loss(problem.train([]), batches[0]), rel=2e-3)


@pytest.mark.parametrize("settings", [{"clip": 4.0}, {"optimizer": "adamw", "decay": 0.5}])
def test_gradients_are_unscaled_before_clipping_and_decay(start, settings):
    batches = [batch(0, 0.25), batch(1, 4.0), batch(2)]
    run = start(Backoff(2.0**8), **settings)
    run.steps(batches)
    assert_moved_like(run.weights(), problem.train(batches, **settings))


def test_gradients_that_underflow_unscaled_follow_float32_when_scaled(start):
    size = 2.0**-32
    batches, lr = [batch(i, size) for i in range(12)], problem.LEARNING_RATE / size
    unscaled, scaled = start(Fixed(1), lr=lr), start(lr=lr)
    unscaled.steps(batches)
    scaled.steps(batches)
    assert_same_bits(unscaled.weights(), [problem.KERNEL, problem.BIAS])
    assert_moved_like(scaled.weights(), problem.train(batches, lr=lr), 1e-2)


def test_a_skipped_step_changes_nothing(start):
    run = start(Backoff(2.0**8), "adamw", decay=0.1)
    for clean, bad in [(batch(0), batch(1, TOO_BIG)), (batch(2), bad_batch(np.inf))]:
        run.step(clean)
        assert not run.status().last_step_skipped
        before = run.everything()
        run.step(bad)
        assert_same_bits(run.everything(), before)
        assert run.status().last_step_skipped
    assert (run.status().applied_steps, run.status().skipped_steps) == (2, 2)


def test_skipped_steps_do_not_count_for_the_optimizer(start):
    clean = [batch(i) for i in range(3)]
    run = start(Backoff(2.0**8), "adamw")
    run.steps([batch(9, TOO_BIG), clean[0], batch(9, TOO_BIG), *clean[1:]])
    assert_moved_like(run.weights(), problem.train(clean, "adamw"))


@pytest.mark.parametrize(("size", "x_size"), [(1e21, 1), (1e16, 1e12)], ids=["square", "itself"])
def test_a_gradient_too_large_once_unscaled_is_skipped(start, size, x_size):
    run = start(Fixed(2.0**-80), "adamw", dtype="float32")
    run.step(batch())
    before, (x, y, weight) = run.everything(), batch(size=size)
    run.step((x * np.float32(x_size), y, weight))
    assert_same_bits(run.everything(), before)
    assert run.status().skipped_steps == 1


@RULES
def test_the_scale_settles_below_one(start, rule):
    size = 2.0**20
    run = start(rule(), lr=problem.LEARNING_RATE / size)
    losses = [run.step(batch(0, size)) for _ in range(45)]
    assert run.status().scale < 1
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("rule", [Adaptive(), Backoff(growth_interval=1)], ids=["a", "b"])
@pytest.mark.costly("tensorflow")
def test_zero_gradients_leave_the_scale_bounded(start, rule):
    run = start(rule)
    assert max(run.steps([batch(size=0.0)] * 40)) == rule.max_scale
    with messages.recorded() as caught:
        while not run.steps([batch()]) or run.status().last_step_skipped:
            assert run.status().skipped_steps < 40
    assert len(messages.of_skips(caught)) <= 1
    assert_moved_like(run.weights(), problem.train([batch()]))


@RULES
@pytest.mark.costly("tensorflow")
def test_full_precision_returns_after_a_storm(start, rule):
    run = start(rule(2.0**10, stall_after=None))
    scales = run.steps([bad_batch()] * 50)
    assert min(scales) == (2.0**10 if run.knows_loss else 2.0**-24)
    run.steps([batch(i) for i in range(9)])
    before = run.weights()
    run.step(batch(9))
    for old, new, g in zip(before, run.weights(), problem.gradients(before, batch(9)), strict=True):
        np.testing.assert_allclose((old - new) / problem.LEARNING_RATE, g, atol=1e-2)


def run_until_stalled(run, data):
    with messages.recorded(), pytest.raises(StallError) as error:  # noqa: PT012
        for _ in range(60):
            run.step(data)
            if not run.raises:
                run.status().check()
    return str(error.value)


def test_a_storm_that_goes_on_is_a_stall_and_training_can_resume(start):
    run = start(Adaptive(2.0**8))
    run.step(batch())
    before = run.everything()
    assert "halfstep.diagnose" in run_until_stalled(run, bad_batch())
    assert_same_bits(run.everything(), before)
    assert run.status().stalled
    if run.knows_loss:
        assert (run.status().skipped_steps, run.status().cause) == (25, "non-finite loss")
    with messages.recorded() as caught:
        run.steps([batch()] * 3)
    assert len(messages.of_skips(caught)) <= 1
    assert not run.status().stalled


def test_overflow_at_the_lowest_scale_is_a_stall(start):
    run = start(Backoff(4.0, min_scale=1.0, stall_after=3))
    assert "lower `min_scale`" in run_until_stalled(run, batch(size=TOO_BIG))
    assert (run.status().scale, run.status().skipped_steps) == (1.0, 5)


@pytest.mark.costly("tensorflow")
def test_a_long_run_of_zero_gradients_warns_once(start):
    run = start(Fixed(8))
    with messages.recorded() as caught:
        for _ in range(130):
            run.step(batch(size=0.0))
        if not run.raises:
            run.status().check()
    assert sum("have been zero" in str(w.message) for w in caught) == 1


SIZES = [1, 1, 2.0**12, 2.0**12, 2.0**12, *[1.5 * 2.0**-12] * 20, 0, 1, 1, 1]


@pytest.mark.parametrize("rule", [Adaptive(), Backoff(growth_interval=3, hysteresis=2)], ids="ab")
def test_all_front_ends_give_the_same_scales(start, rule):
    from halfstep.core import machine
    from halfstep.core.state import HOST, Observation

    state, expected = machine.start(rule), []
    for size in SIZES:
        grads = problem.gradients(problem.train([]), batch(0, size * state.scale))
        fits = max(np.abs(g).max() for g in grads) < 65504
        state = machine.advance(
            HOST, rule, state, Observation(problem.norm(grads) if fits else np.inf)
        )
        expected.append(state.scale)
    assert len(set(expected)) > 4
    assert start(rule, lr=0.0).steps([batch(0, size) for size in SIZES]) == expected


@pytest.mark.parametrize("rule", [Adaptive(), Backoff(2.0**12, growth_interval=2)], ids="ab")
def test_a_resumed_run_continues_bit_for_bit(start, rule, tmp_path):
    batches = [batch(i, size) for i, size in enumerate([1, 0.01, 0.01, 2.0**9, 1, 1e-3, 1e-3, 1])]
    whole = start(rule, "adamw")
    whole.steps(batches[:4])
    whole.save(tmp_path)
    scales = whole.steps(batches[4:])
    resumed = start(rule, "adamw")
    resumed.load(tmp_path)
    assert resumed.steps(batches[4:]) == scales
    assert resumed.status() == whole.status()
    assert_same_bits(resumed.everything(), whole.everything())


def test_float16_weights_are_refused(start):
    with pytest.raises(ValueError, match=r"weights are float16: .*Keep the weights in float32"):
        start(weight_dtype="float16").step(batch())


def test_a_rule_class_in_place_of_a_rule_is_refused(start):
    with pytest.raises(TypeError, match=r"halfstep\.Backoff\(\)\. Received: rule=<class"):
        start(Backoff)
