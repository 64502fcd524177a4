"""`repair(function, trainer)`: evaluation, prediction and generation that heal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.jax_healing import PARAMS, Linen, X, assert_close, loss_fn, mse, network, told

from halfstep import full_range, plan_of, repair
from halfstep.jax import Trainer, autocast

LARGE = X * 1e4


def start(heal=True):
    return Trainer(loss_fn, PARAMS, optax.sgd(1e-3), dtype=jnp.float16, heal=heal)


def test_data_that_only_evaluation_sees_is_healed_and_training_goes_on_as_it_was():
    trainer = start()
    predict = repair(network, trainer)
    trainer.step(X)
    inputs = [X, LARGE, LARGE[:3], X]
    results, [message] = told(lambda x: predict(trainer.params, x), inputs)
    for result, x in zip(results, inputs, strict=True):
        assert_close(result, network(trainer.params, x))
    assert message.startswith("Evaluation: halfstep repaired the model. Forward overflow in up/")
    assert plan_of(predict).rescaled_layers == ("up/dot_general",)
    trainer.step(X)
    assert (plan_of(trainer).layers, trainer.compilations) == ((), 1)


@pytest.mark.parametrize("heal", [False, True])
def test_it_has_the_plan_that_the_trainer_has_at_each_call(heal):
    trainer = start(heal)
    predict = repair(network, trainer)
    predict(PARAMS, X)
    if not heal:
        assert not np.isfinite(predict(PARAMS, LARGE)).all()
    full_range(trainer)
    [result], said = told(lambda x: predict(PARAMS, x), [LARGE])
    assert_close(result, network(PARAMS, LARGE))
    assert (said, plan_of(predict)) == ([], plan_of(trainer))


def test_bad_data_changes_no_layer_and_is_told_once():
    evaluate = repair(loss_fn, start())
    results, [message] = told(lambda x: evaluate(PARAMS, x), [X, X * np.nan, X * np.nan])
    assert np.isnan(results[1:]).all()
    assert "fails in float32 too. Array 0 of the batch" in message
    assert plan_of(evaluate).layers == ()


def generate(params, x, steps):
    def next_token(carry):
        step, x, tokens = carry
        token = network(params, x).argmax(-1)
        return step + 1, jnp.roll(x, 1, axis=1), tokens.at[step].set(token)

    tokens = jnp.zeros((steps, len(x)), int)
    return jax.lax.while_loop(lambda carry: carry[0] < steps, next_token, (0, x, tokens))[2]


@pytest.mark.parametrize("inputs", [[LARGE], [X, LARGE]], ids=["at once", "later"])
@pytest.mark.costly
def test_a_failure_that_an_argmax_hides_is_healed(inputs):
    expected = generate(PARAMS, LARGE, 3)
    assert (autocast(generate)(PARAMS, LARGE, 3) != expected).any()
    healing = repair(generate, start())
    results, [_] = told(lambda x: healing(PARAMS, x, steps=3), inputs)
    np.testing.assert_array_equal(results[-1], expected)


def test_rows_that_are_nan_in_any_dtype_and_are_left_out_are_no_failure(caplog):
    def first_rows(params, x):
        return network(params, x)[:4]

    padded = np.concatenate([X[:4], X[4:] * np.nan])
    predict = repair(first_rows, start())
    [result], said = told(lambda x: predict(PARAMS, x), [padded])
    assert_close(result, network(PARAMS, X[:4]))
    assert (said, caplog.text) == ([], "")


@pytest.mark.costly
def test_an_error_is_healed_if_only_float16_raises_it():
    def assert_finite(values):
        assert np.isfinite(values).all(), "my own assertion"

    def checked(params, x):
        outputs = network(params, x)
        jax.debug.callback(assert_finite, outputs)
        return outputs

    predict = repair(checked, start())
    predict(PARAMS, X)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="my own assertion"):
        predict(PARAMS, X * np.nan)
    [result], [_] = told(lambda x: predict(PARAMS, x), [LARGE])
    assert_close(result, network(PARAMS, LARGE))


@pytest.mark.costly
def test_a_linen_model_that_casts_by_hand():
    model = Linen(jnp.float16)
    variables = model.init(jax.random.key(0), X)
    trainer = Trainer(lambda v, x: mse(model.apply(v, x)), variables, optax.sgd(1e-3), heal=True)
    predict = repair(model.apply, trainer)
    results, [_] = told(lambda x: predict(trainer.params, x, train=False), [X, LARGE])
    assert_close(results[1], Linen().apply(variables, LARGE))
    with pytest.raises(TypeError, match=r"repair\(model.apply, trainer\)"):
        repair(model, trainer)


@pytest.mark.costly
def test_an_nnx_module_changes_once_for_each_call_and_its_weights_are_read_anew():
    class Counting(nnx.Module):
        def __init__(self):
            self.up = nnx.Param(jnp.asarray(PARAMS["up"]))
            self.head = nnx.Param(jnp.asarray(PARAMS["head"]))
            self.calls = nnx.Variable(jnp.zeros((), int))

        def __call__(self, x):
            self.calls[...] += 1
            return network({"up": self.up[...], "head": self.head[...]}, x)

    model = Counting()
    predict = repair(model, start())
    results, [_] = told(predict, [X, LARGE])
    assert_close(results[1], network(PARAMS, LARGE))
    model.head[...] *= 2
    assert_close(predict(X), 2 * network(PARAMS, X))
    assert model.calls[...] == 3


def test_under_jit_it_has_the_plan_and_says_that_it_cannot_heal():
    predict = jax.jit(repair(network, repair(start(), ["up"])))
    with pytest.warns(RuntimeWarning, match="cannot heal. It compiles itself"):
        assert_close(predict(PARAMS, LARGE), network(PARAMS, LARGE))


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="Only a JAX function or module"):
        repair(PARAMS, start())
