"""Evaluation, validation and prediction of a model that is prepared with `heal=True`."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.keras_healing import Norm, X, Y, network, pair, relative_error, told, treated
from support.keras_runs import values
from support.problem import assert_same_bits

import halfstep
from halfstep.keras import prepare

pytestmark = pytest.mark.keras

SECOND_HALF_LARGE = np.concatenate([X[:8], X[8:] * 1e3])


def evaluated(model, x):
    return model.evaluate(x, Y, batch_size=4, verbose=0, return_dict=True)


def predicted(model, x):
    return model.predict(x, batch_size=4, verbose=0)


@pytest.mark.costly("tensorflow", "jax")
def test_validation_that_alone_overflows_is_healed_and_training_goes_on():
    def history(model):
        validation = (SECOND_HALF_LARGE, Y)
        settings = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
        return model.fit(X, Y, validation_data=validation, **settings).history

    half, full = pair()
    with told() as texts:
        actual = history(half)
    for name, expected in history(full).items():
        assert actual[name] == pytest.approx(expected, rel=0.02)
    assert [text[:29] for text in texts] == ["Evaluation: halfstep repaired"]
    assert half.layers[-1].compute_dtype == "float16"


@pytest.mark.parametrize(
    ("settings", "x"),
    [({}, SECOND_HALF_LARGE), ({"middle": Norm, "gain": 1.0}, X * 1e3)],
    ids=["NaN", "wrong but finite"],
)
@pytest.mark.costly("tensorflow")
def test_a_prediction_is_healed(settings, x):
    half, full = pair(**settings)
    predicted(half, X)
    with told() as texts:
        assert relative_error(predicted(half, x), predicted(full, x)) < 0.01
    assert [text[:29] for text in texts] == ["Prediction: halfstep repaired"]


@pytest.mark.costly("tensorflow", "jax")
def test_single_batches_are_healed():
    half, full = pair()
    with told() as texts:
        logs = half.test_on_batch(X * 1e3, Y)
        np.testing.assert_allclose(logs, full.test_on_batch(X * 1e3, Y), rtol=0.01)
        half, full = pair()
        assert relative_error(half.predict_on_batch(X * 1e3), full.predict_on_batch(X * 1e3)) < 0.01
    assert len(texts) == 2


def always_dropping(**settings):
    class Dropping(layers.Dropout):
        def call(self, inputs):
            return super().call(ops.tanh(inputs / 1e6) * 1e3, training=True)

    return Dropping(0.5, seed=1, **settings)


@pytest.mark.costly("tensorflow", "jax")
def test_a_healed_call_uses_up_its_random_draws_once():
    half, full = pair(middle=always_dropping)
    x = np.concatenate([X[:4], X[4:8] * np.nan, X[8:] * 1e3])
    for model in (half, full):
        with told():
            predicted(model, x)
    assert_same_bits(values(half.non_trainable_variables), values(full.non_trainable_variables))


@pytest.mark.costly("tensorflow", "jax")
def test_bad_data_gives_nan_and_one_warning_and_changes_no_layer(caplog):
    half, _ = pair()
    x = X.copy()
    x[4] = np.nan
    with told() as texts:
        assert np.isnan(evaluated(half, x)["loss"])
        assert np.isnan(predicted(half, x)).any(axis=1).tolist() == np.isnan(x[:, 0]).tolist()
    assert ["fails in float32 too. Array 0" in text for text in texts] == [True, True]
    assert treated(half) == []
    assert "diagnosed" not in caplog.text


def test_an_error_that_is_not_float16s_comes_out_unchanged():
    half, full = pair()
    with pytest.raises(ValueError, match="expected") as expected:
        full.predict_on_batch(X[:, :3])
    with pytest.raises(expected.type, match="expected"):
        half.predict_on_batch(X[:, :3])
    assert relative_error(half.predict_on_batch(X), full.predict_on_batch(X)) < 0.01
    assert treated(half) == []


@pytest.mark.costly("tensorflow", "jax")
def test_minus_inf_is_an_overflow_unless_float32_has_it_too():
    class Masking(layers.Layer):
        def call(self, x):
            return ops.where(ops.arange(2) == 0, x[:, :2], -np.inf)

    def masked(policy):
        return keras.Sequential([keras.Input((4,)), Masking(dtype=policy)])

    def negative(policy):
        initializer = keras.initializers.Constant(-300)
        dense = layers.Dense(1, kernel_initializer=initializer, dtype=policy)
        return keras.Sequential([keras.Input((4,)), dense])

    x = np.abs(X) / 10
    x[9] = 1e3
    with told() as texts:
        assert np.isneginf(predicted(pair(masked)[0], x)[:, 1]).all()
    assert texts == []
    half, full = pair(negative)
    with told():
        assert relative_error(predicted(half, x), predicted(full, x)) < 0.01


def test_without_heal_the_functions_are_kerass_own():
    half, _ = pair()
    predicted(half, X)
    prepare(half, heal=False)
    assert np.isnan(predicted(half, X * 1e3)).any()


@pytest.mark.backends("torch")
def test_many_short_loops_are_seldom_checked():
    dtypes = []

    class Spy(layers.Layer):
        def call(self, x):
            dtypes.append(self.compute_dtype)
            return x

    model = network("mixed_float16", Spy, gain=1.0)
    model.compile("sgd", "mse")
    prepare(model, heal=True)
    for _ in range(30):
        model.predict(X, verbose=0)
    assert dtypes.count("float32") == 8


@pytest.mark.backends("jax")
@pytest.mark.costly
def test_the_jax_trainer_heals_its_calls_and_leaves_the_models_values_alone():
    half, full = pair()
    trainer = halfstep.jax.Trainer.from_keras(half)
    before = values(half.weights)
    with told() as texts:
        trainer.step((X, Y))
        full.train_on_batch(X, Y)
        assert trainer.evaluate([(X, Y), (X * 1e3, Y)]) == pytest.approx(
            full.evaluate(
                np.concatenate([X, X * 1e3]), np.tile(Y, (2, 1)), verbose=0, return_dict=True
            ),
            rel=0.01,
        )
    assert len(texts) == 1
    assert_same_bits(values(half.weights), before)

    half, full = pair()
    with told():
        outputs = halfstep.jax.Trainer.from_keras(half).predict(X * 1e3)
    assert relative_error(outputs, full.predict_on_batch(X * 1e3)) < 0.01


def linear(policy):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), *(layers.Dense(n, dtype=policy) for n in (8, 1))])


@pytest.mark.parametrize(
    "through_trainer", [False, pytest.param(True, marks=pytest.mark.backends("jax"))]
)
@pytest.mark.costly("tensorflow", "jax")
def test_evaluating_a_run_that_diverges_changes_no_layer(through_trainer):
    half, full = pair(linear, learning_rate=1.0)
    trainer = halfstep.jax.Trainer.from_keras(half) if through_trainer else None
    with told() as texts:
        for _ in range(3):
            trainer.step((X, Y)) if trainer else half.train_on_batch(X, Y)
            full.train_on_batch(X, Y)
        logs = trainer.evaluate((X * 1e3, Y)) if trainer else evaluated(half, X * 1e3)
    assert logs["loss"] == pytest.approx(evaluated(full, X * 1e3)["loss"], rel=0.05)
    assert "seems to be diverging" in texts[-1]
    assert treated(half) == []


def one_dense(policy, last=None):
    """Inputs of 300 overflow it to -inf."""
    dense = layers.Dense(3, kernel_initializer=keras.initializers.Constant(-300), dtype=policy)
    return keras.Sequential([keras.Input((4,)), dense, *([last(dtype=policy)] if last else [])])


def overflowing_in_one_row():
    """The first batch is as large, so that this one gets no check."""
    x = np.abs(X) / 100
    x[0] = [100, -100, 0, 0]
    x[9] = 100
    return x


def predicted_by(way, model, x):
    if way == "model":
        return predicted(model, x)
    trainer = halfstep.jax.Trainer.from_keras(model)
    return np.concatenate([trainer.predict(rows) for rows in np.split(x, 4)])


WAYS = ["model", pytest.param("trainer", marks=pytest.mark.backends("jax"))]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.costly("tensorflow", "jax")
def test_an_overflow_to_minus_inf_is_found_among_masks(way):
    class Masking(layers.Layer):
        def call(self, x):
            return ops.where(ops.arange(3) == 0, -np.inf, x)

    half, full = pair(one_dense, last=Masking)
    x = overflowing_in_one_row()
    with told():
        np.testing.assert_allclose(predicted_by(way, half, x), predicted(full, x), rtol=0.01)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.costly("tensorflow", "jax")
def test_a_metric_that_overflows_beside_a_finite_loss_is_healed(way):
    half, full = one_dense("mixed_float16"), one_dense("float32")
    for model in (half, full):
        model.compile("sgd", lambda y, y_pred: ops.tanh(y_pred), metrics=["mae"])
    prepare(half, heal=True)
    x = overflowing_in_one_row()
    with told():
        if way == "model":
            logs = evaluated(half, x)
        else:
            batches = zip(np.split(x, 4), np.split(Y, 4), strict=True)
            logs = halfstep.jax.Trainer.from_keras(half).evaluate(batches)
    assert logs == pytest.approx(evaluated(full, x), rel=0.01)


@pytest.mark.costly("tensorflow", "jax")
def test_a_metric_that_is_nan_in_float32_too_is_no_failure():
    half, full = pair()
    for model in (half, full):
        model.compile("sgd", "mse", metrics=[lambda y, y_pred: ops.sqrt(y), "mae"])
    with told() as texts:
        assert evaluated(half, X) == pytest.approx(evaluated(full, X), rel=0.01, nan_ok=True)
    assert texts == []


class Argmax(layers.Layer):
    def call(self, x):
        return ops.argmax(x, axis=-1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("settings", "x"),
    [({}, SECOND_HALF_LARGE), ({"middle": Norm, "gain": 1.0}, X * 1e3)],
    ids=["NaN", "wrong but finite"],
)
@pytest.mark.costly("tensorflow", "jax")
def test_class_ids_are_healed(way, settings, x):
    def classifier(policy):
        model = network(policy, outputs=3, **settings)
        model.add(Argmax(dtype=policy))
        return model

    half, full = pair(classifier)
    with told():
        np.testing.assert_array_equal(predicted_by(way, half, x), predicted(full, x))


@pytest.mark.costly("tensorflow", "jax")
def test_a_batch_that_is_far_larger_than_earlier_ones_is_checked():
    half, full = pair(middle=Norm, gain=1.0)
    half.predict_on_batch(X)
    with told():
        assert relative_error(half.predict_on_batch(X * 1e3), full.predict_on_batch(X * 1e3)) < 0.01


@pytest.mark.parametrize("way", ["set_weights", "load_weights", "fit"])
@pytest.mark.costly("tensorflow", "jax")
def test_the_first_call_with_other_weights_is_checked(way, tmp_path):
    half, _ = pair(middle=Norm, gain=1.0)
    _, full = pair(middle=Norm, gain=1e3)
    half.predict_on_batch(X)
    if way == "set_weights":
        half.set_weights(full.get_weights())
    elif way == "load_weights":
        network("float32", Norm, gain=1e3).save_weights(tmp_path / "large.weights.h5")
        half.load_weights(tmp_path / "large.weights.h5")
    else:

        def restore(logs):
            for weight, value in zip(half.weights, full.get_weights(), strict=True):
                weight.assign(value)

        half.fit(X, Y, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_end=restore)])
    with told():
        assert relative_error(half.predict_on_batch(X), full.predict_on_batch(X)) < 0.01


@pytest.mark.parametrize("predict", [predicted, lambda model, x: model.predict_on_batch(x)])
@pytest.mark.costly("tensorflow", "jax")
def test_threads_take_turns(predict):
    half, full = pair()
    batches = [X * size for size in (1, 1e3, 1e3, 1) * 3]
    with told() as texts, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: predict(half, x), batches, timeout=120))
    for result, x in zip(results, batches, strict=True):
        assert relative_error(result, predicted(full, x)) < 0.01
    assert [text[:29] for text in texts] == ["Prediction: halfstep repaired"]


@pytest.mark.costly("tensorflow", "jax")
def test_a_callback_may_predict_between_steps():
    half, full = pair()
    results = []

    def predict(batch, logs):
        results.append(predicted(half, X * 1e3))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=predict)
    with told():
        half.fit(X, Y, batch_size=8, shuffle=False, verbose=0, callbacks=[callback])
    full.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    assert relative_error(results[-1], predicted(full, X * 1e3)) < 0.01


@pytest.mark.backends("torch")
def test_a_batch_may_hold_strings():
    class Naming(keras.Model):
        def __init__(self, policy):
            super().__init__(dtype=policy)
            self.network = network(policy)

        def call(self, x):
            return self.network(x)

        def predict_step(self, data):
            return {"scores": self(data[0]), "names": np.array(["row"] * len(data[0]))}

    half, full = pair(Naming)
    with told():
        actual = half.predict_on_batch(X * 1e3)
    assert relative_error(actual["scores"], full.network.predict_on_batch(X * 1e3)) < 0.01
