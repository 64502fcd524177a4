"""Custom loops on JAX, where the stock wrapper's scale freezes."""

import jax
import keras
import pytest
from support import problem
from support.keras_runs import make_model
from support.problem import assert_moved_like, batch

from halfstep import Backoff, Fixed
from halfstep.keras import LossScaleOptimizer

pytestmark = [pytest.mark.keras, pytest.mark.backends("jax")]

FIX = r"optimizer\.scale_loss\(loss, optimizer_variables\)"


def train(rule, state_for_scaling, jit_grad=jax.jit, jit_apply=jax.jit, steps=16):
    """Accumulate two halves of the same batch, over and over."""
    model, optimizer = make_model(), LossScaleOptimizer(keras.optimizers.SGD(2.0**-4), rule=rule)
    optimizer.build(model.trainable_variables)
    params, state = (
        [v.value for v in vs] for vs in (model.trainable_variables, optimizer.variables)
    )
    first = state

    def scaled_loss(params, state, x, y):
        loss = keras.losses.MeanSquaredError()(y, model.stateless_call(params, [], x)[0])
        return optimizer.scale_loss(loss, state_for_scaling(state, first))

    grad, apply, (x, y, _) = (
        jit_grad(jax.grad(scaled_loss)),
        jit_apply(optimizer.stateless_apply),
        batch(),
    )
    for _ in range(steps):
        halves = grad(params, state, x[:4], y[:4]), grad(params, state, x[4:], y[4:])
        params, state = apply(state, jax.tree.map(lambda a, b: (a + b) / 2, *halves), params)
    return params, optimizer.status(state)


def eager(function):
    return function


@pytest.mark.parametrize("jit_grad", [jax.jit, eager])
@pytest.mark.parametrize("jit_apply", [jax.jit, eager])
def test_a_scale_that_would_go_stale_raises_with_the_fix(jit_grad, jit_apply):
    with pytest.raises(ValueError, match=FIX):
        train(Backoff(2.0**24), lambda state, first: None, jit_grad, jit_apply)


def test_state_captured_by_jit_raises_too():
    with pytest.raises(ValueError, match=FIX):
        train(Backoff(), lambda state, first: first)


def test_with_the_fix_steps_after_backoffs_are_float32_steps():
    params, status = train(Backoff(2.0**24), lambda state, first: state)
    assert min(status.skipped_steps, status.applied_steps) >= 3
    assert_moved_like(params, problem.train([batch()] * status.applied_steps))


def test_a_fixed_scale_cannot_go_stale():
    params, _ = train(Fixed(64), lambda state, first: None, steps=2)
    assert_moved_like(params, problem.train([batch()] * 2))
