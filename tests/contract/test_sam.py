"""Sharpness-aware minimization, against the papers' formulas in float64."""

import numpy as np
import pytest
from support import front_ends, problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch

from halfstep import SAM, Backoff, Fixed

with_sam = pytest.mark.parametrize("start", front_ends.WITH_SAM)
BATCHES = [batch(i) for i in range(3)]


@with_sam
@pytest.mark.parametrize(
    ("sam", "dtype", "tolerance", "settings"),
    [
        (SAM(0.5), "float16", 5e-3, {}),
        (SAM(0.5), "bfloat16", 3e-2, {}),
        (SAM(1.0, adaptive=True), "float16", 5e-3, {"clip": 6.0}),
        (SAM(1.0, adaptive=True, eta=0.5), "float32", 1e-4, {"optimizer": "adamw", "decay": 0.5}),
    ],
)
def test_steps_match_float64(start, sam, dtype, tolerance, settings):
    run = start(Fixed(256 if dtype == "float16" else 1), dtype=dtype, sam=sam, **settings)
    losses = [run.step(data) for data in BATCHES]
    expected = problem.train(BATCHES, sam=sam, **settings)
    assert_moved_like(run.weights(), expected, tolerance)
    assert losses[0] == pytest.approx(problem.loss(problem.train([]), BATCHES[0]), rel=tolerance)
    with pytest.raises(AssertionError):
        assert_moved_like(problem.train(BATCHES, **settings), expected, tolerance)


@with_sam
@pytest.mark.parametrize("size", [0.0, 2.0**-100, 2.0**58])
def test_the_perturbation_has_its_length_whatever_the_gradient(start, size):
    lr, sam = problem.LEARNING_RATE / (size or 1), SAM(0.5)
    run = start(Fixed(1), lr=lr, dtype="float32", sam=sam)
    run.step(batch(0, size))
    assert run.status().applied_steps == 1
    assert_moved_like(run.weights(), problem.train([batch(0, size)], lr=lr, sam=sam), 1e-4)


@with_sam
@pytest.mark.parametrize("fault", ["first pass", "second pass", "loss"])
def test_an_overflow_in_either_pass_is_one_skip(start, fault):
    run = start(Backoff(2.0**8), "adamw", batchnorm=True, sam=SAM(200.0))
    run.step(batch(0, 2.0**-6))
    before = run.everything()
    run.step(
        {"first pass": batch(0, 2.0**20), "second pass": batch(0, 4), "loss": bad_batch()}[fault]
    )
    assert_same_bits(run.everything(), before)
    status, spared = run.status(), fault == "loss" and run.knows_loss
    assert (status.applied_steps, status.skipped_steps) == (1, 1)
    assert status.scale == (2.0**8 if spared else 2.0**7)


@with_sam
def test_statistics_move_once_and_both_passes_share_masks(start):
    """With rho = 0 the second pass repeats the first, so SAM must equal plain training."""

    def train(**options):
        run = start(Fixed(64), batchnorm=True, dropout=True, **options)
        return [run.step(data) for data in BATCHES], *run.everything()

    for a, b in zip(train(sam=SAM(0.0)), train(), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("start", front_ends.OWN_STEP)
def test_retries_cover_both_passes(start):
    run = start(Backoff(2.0**20, backoff_factor=0.25), sam=SAM(2.0), retries=8)
    run.steps(BATCHES)
    assert run.status().skipped_steps == 0 < run.status().retried_steps
    assert_moved_like(run.weights(), problem.train(BATCHES, sam=SAM(2.0)))


@pytest.mark.parametrize("start", front_ends.TRAINERS)
@pytest.mark.parametrize("sam", [SAM(1.0), SAM(1.0, per_micro_batch=True)])
def test_accumulation(start, sam):
    run = start(Fixed(64), sam=sam, accumulation_steps=4)
    run.steps([BATCHES[0], bad_batch(row=2), BATCHES[1]])
    assert_moved_like(run.weights(), problem.train(BATCHES[:2], sam=sam, parts=4))


@with_sam
def test_resume(start, tmp_path):
    whole = start(Backoff(64), "adamw", sam=SAM(0.5))
    whole.step(BATCHES[0])
    whole.save(tmp_path)
    whole.step(BATCHES[1])
    resumed = start(Backoff(64), "adamw", sam=SAM(0.5))
    resumed.load(tmp_path)
    resumed.step(BATCHES[1])
    assert_same_bits(resumed.everything(), whole.everything())
