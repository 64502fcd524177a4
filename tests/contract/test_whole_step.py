"""What holds where halfstep runs the whole step: rollback, retries and accumulation."""

import numpy as np
import pytest
from support import front_ends, problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch

from halfstep import Adaptive, Backoff, Fixed

whole_step = pytest.mark.parametrize("start", front_ends.WHOLE_STEP)
trainers = pytest.mark.parametrize("start", front_ends.TRAINERS)
with_accumulation = pytest.mark.parametrize("start", front_ends.WITH_ACCUMULATION)


@whole_step
def test_statistics_survive_skipped_steps(start):
    run = start(Backoff(2.0**8), batchnorm=True)
    fresh = run.everything()
    run.step(batch())
    before = run.everything()
    assert any((a != b).any() for a, b in zip(fresh[2:], before[2:], strict=False))
    for bad in (bad_batch(np.inf), bad_batch(), batch(size=2.0**30)):
        loss = run.step(bad)
        assert_same_bits(run.everything(), before)
        assert np.isfinite(loss) == np.isfinite(bad[0]).all()


@whole_step
@pytest.mark.parametrize("rule", [Adaptive(2.0**32), Backoff(2.0**32, hysteresis=30)], ids="ab")
def test_with_retries_no_batch_is_lost(start, rule):
    batches = [batch(i) for i in range(6)]
    run = start(rule, "adamw", retries=22)
    for count, data in enumerate(batches, 1):
        run.step(data)
        assert_moved_like(run.weights(), problem.train(batches[:count], "adamw"))
    status = run.status()
    assert (status.applied_steps, status.skipped_steps) == (6, 0)
    assert status.retried_steps >= 3


@whole_step
def test_a_retry_sees_the_same_masks_and_moves_statistics_once(start):
    def train(scale, retries):
        run = start(
            Backoff(scale, backoff_factor=2.0**-8), batchnorm=True, dropout=True, retries=retries
        )
        return run, [run.step(batch(i)) for i in range(3)]

    (retried, retried_losses), (direct, direct_losses) = train(2.0**24, 2), train(2.0**8, 0)
    assert retried.status().retried_steps == 2
    assert retried_losses == pytest.approx(direct_losses, rel=1e-3)
    for a, b in zip(retried.everything(), direct.everything(), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)


@whole_step
def test_retries_run_out_and_are_not_spent_on_a_bad_loss(start):
    run = start(Backoff(2.0**32), retries=2)
    run.step(bad_batch())
    assert (run.status().retried_steps, run.status().scale) == (0, 2.0**32)
    run.step(batch())
    status = run.status()
    assert (status.retried_steps, status.skipped_steps, status.scale) == (2, 2, 2.0**29)
    assert_same_bits(run.weights(), [problem.KERNEL, problem.BIAS])


@whole_step
def test_a_resume_continues_the_dropout_masks(start, tmp_path):
    whole = start(Fixed(64), batchnorm=True, dropout=True)
    whole.steps([batch(0), batch(1)])
    whole.save(tmp_path)
    whole.step(batch(2))
    resumed = start(Fixed(64), batchnorm=True, dropout=True)
    resumed.load(tmp_path)
    resumed.step(batch(2))
    assert_same_bits(resumed.everything(), whole.everything())


@whole_step
def test_bad_options_are_refused(start):
    with pytest.raises(ValueError, match="Received: retries=-1"):
        start(retries=-1)


@pytest.mark.parametrize("start", front_ends.OWN_STEP)
def test_a_number_in_place_of_sam_is_refused(start):
    with pytest.raises(TypeError, match=r"Received: sam=0\.05"):
        start(sam=0.05)


@with_accumulation
def test_accumulation_is_one_large_clipped_batch(start):
    batches = [batch(0), batch(1, 0.1)]
    run = start(Fixed(256), clip=2.0, accumulation_steps=4)
    loss = run.step(batches[0])
    run.step(batches[1])
    assert loss == pytest.approx(problem.loss(problem.train([]), batches[0]), rel=2e-3)
    assert_moved_like(run.weights(), problem.train(batches, clip=2.0))


@with_accumulation
def test_nan_in_one_micro_batch_spoils_only_its_batch(start):
    run = start(Fixed(256), accumulation_steps=4)
    run.steps([bad_batch(row=2), batch(1)])
    assert_moved_like(run.weights(), problem.train([batch(1)]))


@trainers
def test_a_batch_that_does_not_divide_is_weighted_or_refused(start):
    run, data = start(Fixed(256), accumulation_steps=4), batch(examples=7)
    if type(run).__module__.endswith("torch_runs"):
        run.step(data)
        assert_moved_like(run.weights(), problem.train([data]))
    else:
        with pytest.raises(ValueError, match=r"accumulation_steps=4 must divide.*\[7\]"):
            run.step(data)


@whole_step
@pytest.mark.parametrize("options", [{"retries": 8}, {"heal": True}], ids=["retries", "heal"])
def test_an_outlier_that_is_retried_costs_later_batches_no_precision(start, options):
    batches = [batch(0), batch(1), batch(2, 2.0**36), batch(3), batch(4)]
    run = start(Adaptive(256), clip=2.0, **options)
    run.steps(batches)
    assert run.status().skipped_steps == 0 < run.status().retried_steps
    assert_moved_like(run.weights(), problem.train(batches, clip=2.0))
