"""With `heal=True`, a batch that float32 can train on is never lost."""

import re
import warnings

import numpy as np
import pytest
from support import front_ends, messages, problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch, large, large_in

from halfstep import SAM, Adaptive, Backoff, Fixed, StallError

whole_step = pytest.mark.parametrize("start", front_ends.WHOLE_STEP)


def told(run, batches):
    with messages.recorded() as caught:
        losses = [run.step(data) for data in batches]
    return losses, messages.of_steps(caught)


def repair_in(message, treatment):
    """The step, the branches and the share still in float16 that a repair's message names."""
    pattern = (
        rf"Step (\d+): halfstep repaired.*{treatment} from now on(.*) (\d+)% of the multiply-adds"
    )
    step, layers, share = re.match(pattern, message).groups()
    return int(step), [name for name in problem.BRANCHES if name in layers], int(share)


def assert_one_repair_mends_the_dense_layer(start, **sam):
    batches = [batch(0), large(1), batch(2), large(3)]
    run = start(Adaptive(64), heal=True, **sam)
    losses, [message] = told(run, batches)
    assert_moved_like(run.weights(), problem.train(batches, **sam))
    assert losses[1] == pytest.approx(
        problem.loss(problem.train(batches[:1], **sam), batches[1]), rel=1e-2
    )
    status = run.status()
    assert (status.applied_steps, status.skipped_steps, status.healed_steps) == (4, 0, 1)
    assert repair_in(message, "Rescaled") == (2, [], 100)


@whole_step
def test_a_batch_that_overflows_is_applied_and_the_repair_is_told_once(start):
    assert_one_repair_mends_the_dense_layer(start)


@pytest.mark.parametrize("start", front_ends.OWN_STEP)
def test_a_batch_that_overflows_is_applied_with_sam(start):
    assert_one_repair_mends_the_dense_layer(start, sam=SAM(0.1))


@whole_step
def test_layers_that_fail_at_different_steps_are_repaired_one_by_one(start):
    """The first branch sums one term. Such a product is not worth rescaling, so it is float32."""
    batches = [batch(0), large_in("third", 1), batch(2), large_in("first", 3)]
    batches += [large_in("third", 4), large_in("first", 5)]
    run = start(Adaptive(64), branches=True, heal=True)
    _, [earlier, later] = told(run, batches)
    assert repair_in(earlier, "Rescaled") == (2, ["third"], 100)
    assert repair_in(later, "Kept in float32") == (4, ["first"], 75)
    assert_moved_like(run.weights(), problem.train(batches))
    status = run.status()
    assert (status.applied_steps, status.skipped_steps, status.healed_steps) == (6, 0, 2)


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
def test_with_no_plan_the_whole_model_is_rescaled_and_that_is_told(start, caplog):
    """The scale may not go low enough, and no layer is to blame for that."""
    batches = [batch(i) for i in range(6)]
    run = start(Fixed(2.0**20), heal=True)
    _, [message] = told(run, batches)
    assert_moved_like(run.weights(), problem.train(batches))
    assert (run.status().healed_steps, run.status().scale) == (1, 2.0**20)
    assert re.search("Step 1: halfstep repaired.*no plan.*halfstep.full_range", message)
    assert "Step 1 has failed. The model is being diagnosed, which can take minutes" in caplog.text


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


@whole_step
@pytest.mark.costly("tensorflow", "jax")
def test_a_checkpoint_holds_the_earlier_repairs_too(start, tmp_path):
    whole = start(Adaptive(64), "adamw", branches=True, heal=True)
    resumed = start(Adaptive(64), "adamw", branches=True, heal=True)
    _, repairs = told(whole, [large_in("first", 0), large_in("second", 1)])
    assert len(repairs) == 2
    whole.save(tmp_path)
    later = [large_in("first", 2), large_in("second", 3), batch(4)]
    whole.steps(later)
    resumed.load(tmp_path)
    assert told(resumed, later)[1] == []
    assert resumed.status() == whole.status()
    assert resumed.status().healed_steps == 2
    assert_same_bits(resumed.everything(), whole.everything())


@pytest.mark.parametrize("start", front_ends.WITH_ACCUMULATION)
def test_one_micro_batch_that_overflows(start):
    data = [np.concatenate(parts) for parts in zip(batch(0), large(1), strict=True)]
    run = start(Fixed(64), heal=True, accumulation_steps=2)
    told(run, [tuple(data)])
    assert_moved_like(run.weights(), problem.train([data]))


@whole_step
def test_without_healing_a_stall_carries_its_batch_and_report_and_points_to_it(start):
    run = start(Fixed(64, stall_after=2))
    with pytest.raises(
        StallError, match=r"(?s)heal=True.*was diagnosed: Forward overflow"
    ) as error:
        run.steps([large()] * 2)
    assert error.value.report.float32_layers
    assert len(run.batch_of(error.value)) == 3


@whole_step
@pytest.mark.costly("tensorflow", "jax")
def test_a_skipped_step_uses_up_its_random_draws(start):
    def train(spoiled, **options):
        run = start(Fixed(64), dropout=True, **options)
        told(run, [batch(0), spoiled, batch(1)])
        return run.weights()

    nothing_to_learn = batch(size=0.0)
    all_nan = batch(size=np.nan)
    assert_same_bits(train(all_nan, heal=True), train(nothing_to_learn))


@whole_step
@pytest.mark.costly("tensorflow", "jax")
def test_a_batch_that_is_skipped_in_the_end_leaves_no_repair(start):
    """Its gradients are finite in float32, and their squares are not."""
    run = start(Fixed(64), heal=True)
    told(run, [bad_batch(1e15)])
    assert (run.status().skipped_steps, run.status().healed_steps) == (1, 0)
    _, [message] = told(run, [large()])
    assert repair_in(message, "Rescaled") == (2, [], 100)
    assert_moved_like(run.weights(), problem.train([large()]))


@whole_step
@pytest.mark.costly("tensorflow", "jax")
def test_a_warning_that_is_an_error_comes_after_the_healed_step_is_whole(start):
    run = start(Fixed(64), heal=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Step 1: halfstep repaired")
        with pytest.raises(RuntimeWarning):
            run.step(large(0))
    assert (run.status().applied_steps, run.status().healed_steps) == (1, 1)
    assert told(run, [large(1)])[1] == []
    assert_moved_like(run.weights(), problem.train([large(0), large(1)]))
