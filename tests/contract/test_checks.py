"""With `heal=True`, what float16 gets wrong while it stays finite is found and healed too."""

import numpy as np
import pytest
from support import front_ends, messages, problem
from support.problem import (
    assert_moved_like,
    assert_same_bits,
    batch,
    beyond_the_clamp,
    large,
    near_the_limit,
)

from halfstep import Adaptive, Fixed, StallError

whole_step = pytest.mark.parametrize("start", front_ends.WHOLE_STEP)

INTERVAL = 200


def told(run, batches):
    with messages.recorded() as caught:
        run.steps(batches)
    return messages.of_steps(caught)


@whole_step
def test_a_model_that_clamps_is_healed_before_its_first_update(start, caplog):
    batches = [beyond_the_clamp(seed) for seed in range(3)]
    expected = problem.train(batches)
    unhealed = start(Fixed(2.0**16), clamps=True)
    unhealed.steps(batches)
    assert unhealed.status().skipped_steps == 0
    with pytest.raises(AssertionError):
        assert_moved_like(unhealed.weights(), expected, tolerance=0.5)

    run = start(Fixed(2.0**16), clamps=True, heal=True)
    [message] = told(run, batches)
    assert_moved_like(run.weights(), expected)
    assert message.startswith("Step 1: halfstep repaired the model")
    assert "from float32. The model is being diagnosed, which can take minutes" in caplog.text
    status = run.status()
    assert (status.applied_steps, status.skipped_steps, status.healed_steps) == (3, 0, 1)


@whole_step
@pytest.mark.costly("tensorflow", "jax", "torch")
def test_a_fault_that_begins_later_is_healed_within_200_steps(start):
    run = start(Fixed(2.0**10), lr=2.0**-12, clamps=True, heal=True)
    [message] = told(run, [batch(0), *(beyond_the_clamp(seed) for seed in range(INTERVAL))])
    assert "halfstep repaired the model" in message
    assert run.status().skipped_steps == 0


@whole_step
def test_a_layer_near_the_limit_is_healed_before_it_fails(start):
    batches = [near_the_limit(0), large(1)]
    run = start(Fixed(64), heal=True)
    [message] = told(run, batches)
    assert message.startswith("Step 1: halfstep repaired the model")
    assert_moved_like(run.weights(), problem.train(batches))


@whole_step
def test_a_check_changes_nothing(start):
    def train(heal):
        run = start(Adaptive(64), "adamw", batchnorm=True, dropout=True, heal=heal)
        assert told(run, [batch(seed) for seed in range(3)]) == []
        return run

    checked, plain = train(heal=True), train(heal=False)
    assert_same_bits(checked.everything(), plain.everything())
    assert checked.status() == plain.status()


@pytest.mark.parametrize("start", front_ends.WITH_ACCUMULATION)
def test_one_micro_batch_that_is_wrong_but_finite(start):
    data = [np.concatenate(parts) for parts in zip(batch(0), beyond_the_clamp(1), strict=True)]
    run = start(Fixed(2.0**12), clamps=True, heal=True, accumulation_steps=2)
    told(run, [tuple(data)])
    assert_moved_like(run.weights(), problem.train([data]))


@whole_step
@pytest.mark.costly("tensorflow", "jax")
def test_a_run_that_diverges_is_told_so_and_no_layer_is_changed(start):
    run = start(Adaptive(64, stall_after=3), lr=4.0, heal=True)
    with messages.recorded() as caught, pytest.raises(StallError):
        run.steps([batch(seed) for seed in range(60)])
    said = "\n".join(messages.of_steps(caught))
    assert "the run is diverging" in said
    assert "halfstep repaired" not in said
