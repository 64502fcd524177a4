"""An error that only float16 raises is healed. Any other reaches the user as it was raised."""

import numpy as np
import pytest
import torch
from support import front_ends, messages, problem
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch, large

import halfstep
from halfstep import Adaptive, Fixed

pytestmark = pytest.mark.parametrize("start", front_ends.ON_TORCH)


class NotFiniteError(Exception):
    pass


def refuse_nan(module, args, output):
    if not output.isfinite().all():
        raise NotFiniteError("The output is not finite.")


def refuse_nan_gradient(gradient):
    if not gradient.isfinite().all():
        raise NotFiniteError("The gradient is not finite.")


def told(run, batches):
    with messages.recorded() as caught:
        run.steps(batches)
    return messages.of_steps(caught)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_an_assertion_that_only_float16_fails_is_healed(start, place):
    batches = [batch(0), large(1), batch(2), large(3)]
    run = start(Fixed(64), heal=True)
    if place == "forward":
        run.model.register_forward_hook(refuse_nan)
    else:
        run.model[-1].weight.register_hook(refuse_nan_gradient)
    [message] = told(run, batches)
    assert message.startswith("Step 2: halfstep repaired the model")
    assert_moved_like(run.weights(), problem.train(batches))
    status = run.status()
    assert (status.applied_steps, status.skipped_steps, status.healed_steps) == (4, 0, 1)


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_one_micro_batch_is_healed_with_the_same_masks(start, failing):
    parts = [large(0), batch(1)] if failing == 0 else [batch(0), large(1)]
    data = tuple(np.concatenate(arrays) for arrays in zip(*parts, strict=True))

    def train(**options):
        run = start(Fixed(64), dropout=True, accumulation_steps=2, **options)
        run.model.register_forward_hook(refuse_nan)
        told(run, [data, batch(2, examples=16)])
        return run.weights()

    assert_moved_like(train(heal=True), train(dtype="float32"))


def test_an_error_that_a_high_loss_scale_causes_lowers_it_and_changes_no_layer(start):
    batches = [batch(0), batch(1)]
    run = start(Adaptive(2.0**24), heal=True)
    run.model[-1].weight.register_hook(refuse_nan_gradient)
    assert told(run, batches) == []
    assert_moved_like(run.weights(), problem.train(batches))
    assert not halfstep.plan_of(run.model).layers
    assert (run.status().applied_steps, run.status().healed_steps) == (2, 0)


def test_anomaly_detection_does_not_end_a_run_that_can_be_healed(start):
    batches = [batch(0), large(1)]
    run = start(Fixed(64), heal=True)
    with torch.autograd.set_detect_anomaly(True):
        told(run, batches)
    assert_moved_like(run.weights(), problem.train(batches))


def test_an_error_that_float32_raises_too_is_the_original_one(start):
    raised = []

    def refuse(module, args, output):
        if not output.isfinite().all():
            raised.append(NotFiniteError(output.dtype))
            raise raised[-1]

    run = start(Fixed(64), batchnorm=True, heal=True)
    run.model.register_forward_hook(refuse)
    run.step(batch())
    before = run.everything()
    with pytest.raises(NotFiniteError, match="float16") as caught:
        run.step(bad_batch())
    assert caught.value is raised[0]
    assert caught.value.__context__ is None
    assert not halfstep.plan_of(run.model).layers
    assert_same_bits(run.everything(), before)


def test_an_error_that_does_not_come_back_is_not_taken_for_float16s(start):
    errors = []

    def fail_once(module, args):
        if errors:
            raise errors.pop()

    run = start(Fixed(64), heal=True)
    run.model.register_forward_pre_hook(fail_once)
    run.step(batch(0))
    errors.append(OSError("The disk is full."))
    with pytest.raises(OSError, match="disk"):
        run.step(batch(1))
    assert not halfstep.plan_of(run.model).layers
    assert_moved_like(run.weights(), problem.train([batch(0)]))
