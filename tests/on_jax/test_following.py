"""`repair(function, trainer)`: evaluation, prediction and generation that heal."""

import collections
import dataclasses
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.jax_healing import (
    PARAMS,
    Linen,
    X,
    assert_close,
    loss_fn,
    mse,
    network,
    normalized,
    told,
)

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


def by_hand(params, x, dtype="float16"):
    """Its norm gives zeros on inputs of 1e3, and no product overflows."""
    hidden = normalized(x.astype(dtype) @ params["up"].astype(dtype))
    return (hidden @ params["head"].astype(dtype)).astype("float32")


@pytest.mark.parametrize("finish", [jnp.asarray, lambda y: y.argmax(-1)], ids=["float", "integer"])
def test_an_overflow_outside_products_is_healed_between_checks(finish):
    def function(params, x, dtype="float16"):
        return finish(by_hand(params, x, dtype))

    assert not function(PARAMS, X * 1e3).any()
    predict = repair(function, start())
    results, [_] = told(lambda x: predict(PARAMS, x), [X, X * 1e3])
    assert_close(results[1], function(PARAMS, X * 1e3, "float32"))


def test_a_harmless_overflow_changes_no_result_and_is_looked_into_once():
    passes = []

    def gate(params, x):
        jax.debug.callback(lambda: passes.append(None))
        hidden = x.astype("float16") @ params["up"].astype("float16")
        return 1 / (1 + jnp.exp(-hidden))

    predict = repair(gate, start())
    told(lambda x: predict(PARAMS, x), [X / 100, X * 3, X * 3])
    passes.clear()
    result = predict(PARAMS, X * 3)
    assert len(passes) == 1
    assert_close(result, jax.nn.sigmoid(X * 3 @ PARAMS["up"]))


def test_the_first_call_after_more_training_is_checked():
    def scores(params, x, dtype="float16"):
        hidden = x.astype(dtype) @ params["up"].astype(dtype)
        return (hidden * hidden).astype("float32") / jnp.mean(x * x)

    tiny = X * 1e-5
    assert np.mean(scores(PARAMS, tiny) == 0) > 0.5
    trainer = start()
    predict = repair(scores, trainer)
    predict(PARAMS, X)
    trainer.step(X)
    [result], [_] = told(lambda x: predict(PARAMS, x), [tiny])
    assert_close(result, scores(PARAMS, tiny, "float32"))


def test_calls_that_alternate_with_steps_are_not_all_checked():
    passes = []

    def counted(params, x):
        jax.debug.callback(lambda: passes.append(None))
        return network(params, x)

    trainer = start()
    predict = repair(counted, trainer)
    for _ in range(40):
        trainer.step(X)
        predict(trainer.params, X)
    assert len(passes) <= 40 + 2 * 6


def test_minus_inf_that_float32_lacks_is_healed():
    def penalties(params, x, dtype="float16"):
        hidden = x.astype(dtype) @ params["up"].astype(dtype)
        return (jnp.abs(hidden) * -100).astype("float32")

    assert 0 < np.isneginf(penalties(PARAMS, X * 100)).sum() < X.size
    predict = repair(penalties, start())
    results, [_] = told(lambda x: predict(PARAMS, x), [X, X * 100])
    assert_close(results[1], penalties(PARAMS, X * 100, "float32"))


@pytest.mark.parametrize("mask", [np.float32(-np.inf), np.float32(-1e9), np.float16(-65504)])
def test_a_mask_that_is_minus_inf_in_float16_changes_no_layer(mask):
    def scores(params, x):
        hidden = x.astype("float16") @ params["up"].astype("float16")
        return (10 * hidden + jnp.where(x > 0, 0, mask)).astype("float16")

    assert np.isneginf(scores(PARAMS, X)).any()
    masked = repair(scores, start())
    _, said = told(lambda x: masked(PARAMS, x), [X, X])
    assert (said, plan_of(masked).layers) == ([], ())


@pytest.mark.parametrize("first_row", [0, 1], ids=["returned", "left out"])
def test_a_bad_row_does_not_spoil_the_others(first_row):
    def function(params, x):
        return network(params, x)[first_row:]

    x = np.concatenate([X[:1] * np.nan, LARGE[1:]])
    predict = repair(function, start())
    [result], _ = told(lambda x: predict(PARAMS, x), [x])
    assert_close(result[-7:], network(PARAMS, LARGE[1:]))
    assert bool(plan_of(predict).layers) == bool(first_row)


def test_evaluation_changes_no_layer_of_a_run_that_diverges():
    def linear(params, x):
        return x @ params["up"] @ params["head"]

    trainer = Trainer(
        lambda p, x: mse(linear(p, x)), PARAMS, optax.sgd(0.3), dtype=jnp.float16, heal=True
    )
    predict = repair(linear, trainer)
    told(trainer.step, [X] * 3)
    assert not np.isfinite(autocast(linear)(trainer.params, X)).all()
    [result], [message] = told(lambda x: predict(trainer.params, x), [X])
    assert_close(result, linear(trainer.params, X))
    assert "seems to be diverging" in message
    assert plan_of(predict).layers == ()


def test_threads_that_fail_at_once_share_one_heal():
    predict = repair(network, start())

    def in_threads(x):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(predict, [PARAMS] * 4, [x] * 4))

    [results], [_] = told(in_threads, [LARGE])
    assert_close(results, [network(PARAMS, LARGE)] * 4)
    assert plan_of(predict).rescaled_layers == ("up/dot_general",)


@pytest.mark.parametrize("heal", [False, True])
def test_a_function_that_reads_the_trainers_weights_gets_the_current_ones(heal):
    trainer = Trainer(loss_fn, PARAMS, optax.sgd(1.0), dtype=jnp.float16, heal=heal)
    predict = repair(lambda x: network(trainer.params, x), trainer)
    with pytest.warns(RuntimeWarning, match="Pass them as arguments"):
        predict(X)
    trainer.step(X)
    assert_close(predict(X), network(trainer.params, X))


@dataclasses.dataclass(frozen=True)
class Record:
    x: object


@pytest.mark.parametrize("record", [Record, types.SimpleNamespace, collections.UserDict])
def test_arrays_outside_pytrees_are_refused(record):
    with pytest.raises(TypeError, match=r"be given its arrays in pytrees.*register_dataclass"):
        repair(lambda params, batch: params, start())(PARAMS, record(x=X))
    with pytest.raises(TypeError, match=r"return its arrays in pytrees.*register_dataclass"):
        repair(lambda params, x: record(x=network(params, x)), start())(PARAMS, X)


def test_a_record_of_settings_is_static():
    predict = repair(lambda params, x, settings: network(params, x) * settings.x, start())
    assert_close(predict(PARAMS, X, Record(2)), 2 * network(PARAMS, X))


@pytest.mark.filterwarnings("ignore:Python iterable type")
def test_an_iterator_is_refused_before_it_is_used_up():
    batches = iter([X, LARGE])
    total = repair(lambda params, batches: sum(loss_fn(params, x) for x in batches), start())
    with pytest.raises(TypeError, match="Pass a list"):
        total(PARAMS, batches)
    assert len(list(batches)) == 2


def test_weights_that_are_given_to_the_trainer_are_checked_at_the_next_step():
    trainer = Trainer(lambda p, x: mse(by_hand(p, x)), PARAMS, optax.sgd(1e-3), heal=True)
    trainer.step(X)
    large = PARAMS | {"up": PARAMS["up"] * 1e3}
    trainer.params = large
    [logs], [_] = told(trainer.step, [X])
    assert_close(logs["loss"], loss_fn(large, X))


def test_what_is_no_function_is_refused():
    with pytest.raises(TypeError, match="Only a JAX function or module"):
        repair(PARAMS, start())
