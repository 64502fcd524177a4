"""Nothing is lost in silence: no batch, no part of an update, and no state."""

import re
import signal

import numpy as np
import pytest
from support import front_ends, messages, problem
from support.interrupts import interrupting, pythons_own_handler
from support.problem import assert_moved_like, bad_batch, batch

from halfstep import SAM, Adaptive, Backoff, Fixed, StallError

every = pytest.mark.parametrize("start", front_ends.ALL)
whole_step = pytest.mark.parametrize("start", front_ends.WHOLE_STEP)
trainers = pytest.mark.parametrize("start", front_ends.TRAINERS)


def skip_warnings(run, batches):
    with messages.recorded() as caught:
        if run.raises:
            run.steps(batches)
        else:
            for data in batches:
                run.step(data)
                run.status().check()
    return messages.of_skips(caught)


@every
@pytest.mark.costly("tensorflow", "jax")
def test_dropped_batches_are_told_with_their_share_and_again_at_tenfold(start):
    run = start(Adaptive(256), lr=0.0)
    assert not skip_warnings(run, [batch(), bad_batch()] * 9)
    first, second = skip_warnings(run, [batch(), bad_batch()] * 125)
    assert "halfstep.diagnose(" in first
    assert ("cause is a non-finite loss" if run.knows_loss else "NaN or inf can look") in first
    assert re.search(r"1\d\d of \d+ steps were skipped \(50", second)


@every
def test_the_first_search_for_a_scale_is_no_reason_to_warn(start):
    run = start(Backoff(2.0**32))
    assert not skip_warnings(run, [batch()] * 50)
    assert run.status().skipped_steps > 15


@every
def test_overflows_are_told_with_the_way_to_retry(start):
    [message] = skip_warnings(start(Fixed(256)), [batch(), batch(size=2.0**30)] * 25)
    assert "cause is gradient overflow" in message
    assert "retries=4" in message


@every
@pytest.mark.costly("tensorflow")
def test_a_recurring_heavier_task_is_trained(start):
    def skipped(rule):
        run = start(rule, lr=0.0)
        run.steps([batch(0, 2.0**10 if i % 4 == 3 else 1) for i in range(120)])
        return run.status().skipped_steps

    assert skipped(Adaptive()) <= 8  # Of 30 heavy batches. The classic rule skips 13.


@every
def test_a_nan_loss_that_is_known_leaves_the_default_scale_alone(start):
    run = start(Adaptive(256))
    [before] = run.steps([batch()])
    assert (run.steps([bad_batch()] * 3)[-1] == before) == run.knows_loss


def ragged(counts):
    """A batch in pieces of four rows, with that many rows that count in each."""
    x, y, _ = batch(examples=4 * len(counts))
    return x, y, np.concatenate([np.arange(4) < n for n in counts]).astype("float32")


@trainers
@pytest.mark.parametrize("counts", [(1, 4, 2), (3, 0, 1), (0, 2, 0)], ids=str)
@pytest.mark.parametrize("sam", [None, SAM(0.5)], ids=["plain", "sam"])
def test_a_mean_over_tokens_accumulates_to_the_whole_batch(start, counts, sam):
    x, y, mask = ragged(counts)
    options = {"accumulation_steps": 3, "weight_fn": lambda data: data[2].sum(), "sam": sam}
    run = start(Fixed(64), over_tokens=True, **options)
    loss, whole = run.step((x, y, mask)), (x, y, mask * len(mask) / mask.sum())
    assert loss == pytest.approx(problem.loss(problem.train([]), whole), rel=2e-3)
    assert_moved_like(run.weights(), problem.train([whole], sam=sam))


@trainers
def test_a_weight_fn_that_gives_no_count_is_refused(start):
    with pytest.raises(ValueError, match=r"one number\. Received: shape \(4,\)"):
        start(accumulation_steps=2, weight_fn=lambda data: data[2]).step(batch())
    with pytest.raises(TypeError, match="weight_fn=3"):
        start(weight_fn=3)


@pytest.mark.parametrize("start", front_ends.OWN_STEP)
@pytest.mark.parametrize("sam", [None, SAM(0.5)], ids=["plain", "sam"])
def test_ctrl_c_leaves_a_whole_number_of_steps(start, sam):
    run = start(Fixed(64), lr=2.0**-7, sam=sam)
    run.step(batch())
    for _ in interrupting(lambda: run.step(batch())):
        steps = [batch()] * run.status().applied_steps
        assert_moved_like(run.weights(), problem.train(steps, lr=2.0**-7, sam=sam), 2e-3)


@pytest.mark.parametrize("start", front_ends.INTEGRATIONS)
@pytest.mark.parametrize("moment", ["forward", "backward", "before update", "after update"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_ctrl_c_in_another_librarys_loop_leaves_a_whole_number_of_steps(
    start, moment, accumulation
):
    run = start(Fixed(64), accumulation_steps=accumulation)
    run.step(batch())
    register = {
        "forward": run.model.register_forward_hook,
        "backward": run.model[-1].weight.register_hook,
        "before update": run.inner.register_step_pre_hook,
        "after update": run.inner.register_step_post_hook,
    }[moment]
    hook = register(lambda *args: signal.raise_signal(signal.SIGINT))
    with pythons_own_handler(), pytest.raises((KeyboardInterrupt, SystemExit)):  # Lightning exits.
        run.steps([batch()] * 2)
    hook.remove()
    applied = 2 if "update" in moment else 1
    assert run.status().applied_steps == applied
    assert_moved_like(run.weights(), problem.train([batch()] * applied))
    run.step(batch())
    assert_moved_like(run.weights(), problem.train([batch()] * (applied + 1)))


@whole_step
def test_a_stall_calls_the_weights_intact_only_if_they_are(start):
    def message(lr, data):
        run = start(Fixed(64, stall_after=2), lr=lr)
        with pytest.raises(StallError) as error:
            run.steps([batch(), data, data, data])
        return str(error.value)

    assert "intact" in message(0.1, bad_batch())
    assert "weights themselves hold NaN or inf" in message(3e38, batch())
