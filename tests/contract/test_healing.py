"""With `heal=True`, a batch that float32 can train on is never lost."""

import re
import warnings

import numpy as np
import pytest
from support import front_ends, problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch, large

from halfstep import SAM, Adaptive, Backoff, Fixed, StallError

whole_step = pytest.mark.parametrize("start", front_ends.WHOLE_STEP)


def told(run, batches):
    with warnings.catch_warnings(record=True, action="always") as caught:
        losses = [run.step(data) for data in batches]
    return losses, [str(w.message) for w in caught if str(w.message).startswith("Step ")]


@whole_step
@pytest.mark.parametrize("sam", [None, SAM(0.1)], ids=["plain", "sam"])
def test_a_batch_that_overflows_is_applied_and_the_repair_is_told_once(start, sam):
    batches = [batch(0), large(1), batch(2), large(3)]
    run = start(Adaptive(64), heal=True, sam=sam)
    losses, [message] = told(run, batches)
    assert_moved_like(run.weights(), problem.train(batches, sam=sam))
    assert losses[1] == pytest.approx(
        problem.loss(problem.train(batches[:1], sam=sam), batches[1]), rel=1e-2
    )
    status = run.status()
    assert (status.applied_steps, status.skipped_steps, status.healed_steps) == (4, 0, 1)
    assert re.match(r"Step 2: halfstep repaired.*Kept in float32.*0% of the multiply-adds", message)


@whole_step
@pytest.mark.costly("tensorflow", "jax")
def test_a_healed_step_has_the_masks_and_the_statistics_of_an_ordinary_one(start):
    def train(**options):
        run = start(Fixed(64), dropout=True, **options)
        return told(run, [batch(0), large(1), batch(2)])[0], run.weights()

    (losses, weights), (expected_losses, expected) = train(heal=True), train(dtype="float32")
    assert losses == pytest.approx(expected_losses, rel=1e-2)
    assert_moved_like(weights, expected)


@whole_step
def test_bad_data_changes_no_layer_is_told_once_and_still_stalls(start):
    run, plain = (start(Backoff(64, stall_after=4), heal=heal) for heal in (True, False))
    batches = [batch(0), bad_batch(), bad_batch(np.inf), batch(1)]
    _, [message] = told(run, batches)
    plain.steps(batches)
    assert "fails in float32 too. Array 0 of the batch" in message
    assert_same_bits(run.everything(), plain.everything())
    assert run.status() == plain.status()
    with pytest.raises(StallError, match="in float32 either"):
        run.steps([bad_batch()] * 4)


@whole_step
def test_an_overflow_of_the_gradients_is_only_retried(start):
    run = start(Adaptive(2.0**30), heal=True)
    assert told(run, [batch()])[1] == []
    assert (run.status().applied_steps, run.status().healed_steps) == (1, 0)


@whole_step
def test_with_no_plan_the_step_is_taken_in_float32_and_that_is_told(start):
    """The scale may not go low enough, and no layer is to blame for that."""
    batches = [batch(i) for i in range(6)]
    run = start(Fixed(2.0**20), heal=True)
    _, [message] = told(run, batches)
    assert_moved_like(run.weights(), problem.train(batches), 1e-5)
    assert (run.status().healed_steps, run.status().scale) == (6, 2.0**20)
    assert "no plan" in message


@whole_step
def test_a_checkpoint_resumes_healed(start, tmp_path):
    whole, resumed = (start(Adaptive(64), "adamw", dropout=True, heal=True) for _ in range(2))
    told(whole, [batch(0), large(1)])
    whole.save(tmp_path)
    whole.steps(later := [large(2), batch(3)])
    resumed.load(tmp_path)
    assert told(resumed, later)[1] == []
    assert resumed.status() == whole.status()
    assert_same_bits(resumed.everything(), whole.everything())


@pytest.mark.parametrize("start", front_ends.TRAINERS)
def test_one_micro_batch_that_overflows(start):
    data = [np.concatenate(parts) for parts in zip(batch(0), large(1), strict=True)]
    run = start(Fixed(64), heal=True, accumulation_steps=2)
    told(run, [tuple(data)])
    assert_moved_like(run.weights(), problem.train([data]))


@whole_step
def test_without_healing_a_stall_carries_its_batch_and_report_and_points_to_it(start):
    with pytest.raises(
        StallError, match=r"(?s)heal=True.*was diagnosed: Forward overflow"
    ) as error:
        start(Fixed(64, stall_after=2)).steps([large()] * 2)
    assert error.value.report.float32_layers
    assert len(error.value.batch) == 3
