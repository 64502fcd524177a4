"""Healing of models that have only a `train_step`, and of the other models that a step runs."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.keras_healing import (
    X,
    Y,
    assert_trains_like,
    flat,
    network,
    relative_error,
    told,
    treated,
)
from support.keras_runs import values
from support.keras_steps import BACKEND, OwnStep
from support.problem import assert_same_bits

import halfstep
from halfstep.keras import prepare
from halfstep.step import checking

pytestmark = [pytest.mark.keras, pytest.mark.costly("tensorflow", "jax")]

LARGE = X * 1e3


class AutoEncoder(OwnStep):
    """It has no `call`, and no compiled loss."""

    def __init__(self, policy):
        super().__init__(dtype=policy)
        self.encoder = network(policy, outputs=2)
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(4, dtype=policy)])
        self.built = BACKEND != "tensorflow"  # Keras asks that of such a model on the others.

    def compile(self):
        super().compile(keras.optimizers.SGD(0.05))

    def loss_of(self, x):
        outputs = ops.cast(self.decoder(self.encoder(x)), "float32")
        return ops.mean((outputs - ops.tanh(x)) ** 2)

    def step(self, data):
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        variables = self.trainable_variables
        return {"error_loss": self.update(self.optimizer, variables, lambda: self.loss_of(x))}

    def test_step(self, *arguments):
        if BACKEND != "jax":
            return {"error_loss": self.loss_of(arguments[0][0])}
        state, (x, _, _) = arguments
        with keras.StatelessScope(list(zip(self.trainable_variables, state[0], strict=True))):
            return {"error_loss": self.loss_of(x)}, state


class Diffusion(OwnStep):
    """It has a compiled loss and no labels, draws noise, and keeps an average it never runs."""

    def __init__(self, policy):
        super().__init__(dtype=policy)
        self.network = network(policy, outputs=4)
        self.average = network(policy, outputs=4)
        self.average.trainable = False
        self.seeds = keras.random.SeedGenerator(1)
        self.built = BACKEND != "tensorflow"

    def compile(self):
        super().compile(keras.optimizers.SGD(0.05))
        self.loss = keras.losses.mean_squared_error

    def step(self, data):
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        noise = keras.random.normal(ops.shape(x), seed=self.seeds)

        def loss():
            return ops.mean(self.loss(noise, ops.cast(self.network(x + noise), "float32")))

        logs = {"noise_loss": self.update(self.optimizer, self.network.trainable_variables, loss)}
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.9 * average + 0.1 * ops.stop_gradient(weight))
        return logs


def own_pair(cls):
    half, full = cls("mixed_float16"), cls("float32")
    half.compile()
    full.compile()
    return prepare(half, heal=True), prepare(full, rule=halfstep.Fixed(1))


def fit(model, x=LARGE):
    return model.fit(x, batch_size=8, shuffle=False, verbose=0).history


def test_a_model_with_only_a_train_step_is_repaired():
    half, full = own_pair(AutoEncoder)
    with told() as texts:
        assert_trains_like(half, full, fit)
    assert [text[:25] for text in texts] == ["Step 1: halfstep repaired"]
    assert treated(half.encoder) == ["first"]
    assert treated(half.decoder) == []
    assert relative_error(*values([half.encoder(LARGE), full.encoder(LARGE)])) < 0.01


def test_its_own_test_step_is_healed():
    half, full = own_pair(AutoEncoder)
    with told() as texts:
        logs = half.test_on_batch(LARGE, return_dict=True)
    expected = full.test_on_batch(LARGE, return_dict=True)
    np.testing.assert_allclose(logs["error_loss"], expected["error_loss"], rtol=0.01)
    assert len(texts) == 1


def test_diagnose_runs_the_step_and_changes_nothing():
    model = AutoEncoder("mixed_float16")
    model.compile()
    before = values(model.variables)
    report = halfstep.diagnose(model, LARGE)
    assert [path.rpartition("/")[2] for path in report.culprits] == ["first"]
    assert report.gradient_error < 0.01
    assert_same_bits(values(model.variables), before)
    halfstep.repair(model, report)
    assert np.isfinite(values([model.encoder(LARGE)])).all()


def test_an_average_that_the_step_never_runs_is_repaired_with_its_original():
    half, full = own_pair(Diffusion)
    with told():
        assert_trains_like(half, full, fit)
    assert treated(half.average) == treated(half.network) != []
    assert relative_error(*values([half.average(LARGE), full.average(LARGE)])) < 0.01


def test_a_check_of_its_own_step_changes_nothing(monkeypatch):
    def trained(heal):
        model = Diffusion("mixed_float16")
        model.compile()
        history = fit(prepare(model, rule=halfstep.Fixed(64), retries=1, heal=heal), X)
        return history["noise_loss"], values([*model.variables, *model.optimizer.variables])

    monkeypatch.setattr(checking, "INTERVAL", 1)
    with told() as texts:
        losses, variables = trained(heal=True)
    expected_losses, expected = trained(heal=False)
    assert (texts, losses) == ([], expected_losses)
    assert_same_bits(variables, expected)


@pytest.mark.backends("tensorflow")
def test_a_step_with_a_call_a_loss_no_labels_lazy_layers_and_tensorflows_noise(caplog):
    import tensorflow as tf

    class Lazy(OwnStep):
        def __init__(self):
            super().__init__()
            self.network = layers.Dense(4, dtype="mixed_float16")
            self.norm = layers.BatchNormalization(dtype="mixed_float16")

        def call(self, x):
            return self.network(x)

        def step(self, x):
            noise = tf.random.normal(tf.shape(x))

            def loss():
                outputs = self.norm(self(x + noise), training=True)
                return ops.mean(self.loss(noise, ops.cast(outputs, "float32")))

            return {"noise_loss": self.update(self.optimizer, self.trainable_variables, loss)}

    model = Lazy()
    model.compile("sgd", loss=keras.losses.mean_squared_error)
    with told() as texts:
        history = fit(prepare(model, heal=True), X)
    assert (texts, history["skipped_steps"]) == ([], [0])
    assert "diagnosed" not in caplog.text


def test_a_frozen_network_in_the_loss_is_repaired_though_the_model_does_not_hold_it():
    def with_perceptual_loss(policy):
        features = network(policy, gain=1e5, outputs=4)
        features.trainable = False

        def loss(y_true, y_pred):
            difference = ops.cast(features(y_true), "float32") - ops.cast(
                features(y_pred), "float32"
            )
            return ops.mean(difference**2, axis=-1)

        model = keras.Sequential([keras.Input((4,)), layers.Dense(4, dtype=policy)])
        model.compile(keras.optimizers.SGD(0.05), loss)
        return model, features

    half, features = with_perceptual_loss("mixed_float16")
    full, _ = with_perceptual_loss("float32")
    prepare(half, heal=True)
    before = flat(features.weights)
    with told() as texts:
        assert_trains_like(half, full, lambda model: model.fit(X, X, 8, shuffle=False, verbose=0))
        assert half.evaluate(X, X, verbose=0) == pytest.approx(full.evaluate(X, X, verbose=0), 0.01)
    assert len(texts) == 1
    assert (treated(half), treated(features)) == ([], ["first"])
    assert (flat(features.weights) == before).all()


def test_diagnose_compares_the_outputs_of_a_compiled_model_that_is_given_no_targets():
    model = network("mixed_float16")
    model.compile("sgd", "huber")
    report = halfstep.diagnose(model, LARGE)
    assert list(report.culprits) == ["first"]
    assert report.modes == ("evaluation",)
    assert "no targets" in report.notes[0]
    assert halfstep.diagnose(model, (LARGE, Y)).modes == ("training", "evaluation")
