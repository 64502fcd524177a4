"""Keras's own ways to lose state or protection: callbacks, signals, own steps and files."""

import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from support import problem
from support.interrupts import interrupting
from support.keras_runs import make_model, scaled_gradients, values
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch
from support.versions import needs

from halfstep import Adaptive, Backoff, Fixed
from halfstep.keras import LossScaleOptimizer, prepare

pytestmark = pytest.mark.keras

X, Y, _ = batch()


def compiled(model=None, optimizer=None):
    model = model or make_model()
    model.compile(optimizer or optimizers.SGD(2.0**-7), "mse")
    return model


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.backends("jax")  # Only there does Keras take the weights out of the model meanwhile.
def test_ctrl_c_anywhere_in_fit_and_its_validation_leaves_a_whole_number_of_steps():
    model = prepare(compiled(), rule=Fixed(64))

    def fit():
        model.fit(X, Y, epochs=2, validation_data=(X, Y), verbose=0, shuffle=False)

    fit()
    for _ in interrupting(fit, 60):
        steps = [batch()] * model.optimizer.status().applied_steps
        assert_moved_like(model.get_weights(), problem.train(steps, lr=2.0**-7), 2e-3)


@pytest.mark.parametrize("row", [0, 5])
def test_terminate_on_nan_spares_a_skipped_batch_wherever_it_comes(row):
    callback = keras.callbacks.TerminateOnNaN()
    options = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}
    history = prepare(compiled(), rule=Fixed(64)).fit(
        *bad_batch(row=row)[:2], callbacks=[callback], **options
    )
    assert history.history["skipped_steps"] == [1, 2]
    assert compiled().fit(*bad_batch()[:2], callbacks=[callback], **options).epoch == [0]


class OwnStep(keras.Model):
    """Shrinks its weights and steps a second optimizer itself, around a proper update."""

    def __init__(self):
        super().__init__()
        self.net, self.extra = make_model(), self.add_weight((), "ones")
        self.others = [optimizers.Adagrad(0.1)]
        self.built = True

    def call(self, x):
        return self.net(x)

    def train_step(self, data):
        x, y, weight = data

        def loss():
            errors = ops.subtract(ops.cast(self.net(x), "float32"), y)[:, 0]
            return ops.mean(ops.multiply(weight, errors**2))

        logs = {"loss": ops.stop_gradient(loss())}
        gradients = scaled_gradients(self.net, self.optimizer, loss)
        self.others[0].apply([logs["loss"]], [self.extra])
        self.optimizer.apply(gradients, self.net.trainable_variables)
        for variable in self.net.trainable_variables:
            variable.assign(variable * (1 - 1e-3 * logs["loss"]))
        return logs

    def everything(self):
        return values([*self.weights, *self.others[0].inner_optimizer.variables])


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.filterwarnings("ignore:train_step does not call")
def test_an_own_step_that_moves_weights_or_other_optimizers_is_rolled_back():
    def train(batches, rule, retries=0):
        model = prepare(compiled(OwnStep()), rule=rule, retries=retries)
        for data in batches:
            model.train_on_batch(*data)
        return model

    clean = train([batch(0), batch(1)], Fixed(256))
    skipped = train([bad_batch(), batch(0), bad_batch(np.inf), batch(1)], Fixed(256))
    assert_same_bits(skipped.everything(), clean.everything())
    with pytest.raises(ValueError, match="`others_0` would step twice"):
        train([], Fixed(256), retries=2)


@pytest.mark.backends("jax")
def test_an_own_stateless_step_that_moves_weights_is_rolled_back():
    class Shrinks(keras.Sequential):
        def train_step(self, state, data):
            logs, (weights, *rest) = super().train_step(state, data)
            return logs, ([w * (1 - 1e-3 * logs["loss"]) for w in weights], *rest)

    model = prepare(compiled(Shrinks([make_model()])))
    model.train_on_batch(*bad_batch())
    assert_same_bits(model.get_weights(), [problem.KERNEL, problem.BIAS])


@pytest.mark.filterwarnings("error:Skipping the saved state", "ignore:Skipping variable")
@pytest.mark.parametrize("optimizer", ["adam", "sgd", "rmsprop", "nadam"])
@pytest.mark.parametrize("trained", [1, 2])
def test_a_model_saved_before_its_first_step_loads_prepared(optimizer, trained, tmp_path):
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(4, trainable=trained > 1), layers.Dense(1)]
    )
    model = reloaded(prepare(compiled(model, optimizer), rule=Backoff(8)), tmp_path)
    assert model.optimizer.status().scale == 8
    assert "fit" in vars(model)


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    """It compiles itself, as keras-hub's tasks do."""

    def __init__(self, compiles=True, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(1, dtype="mixed_float16")
        if compiles:
            self.compile()

    def compile(self, optimizer="sgd", loss="mse"):
        super().compile(optimizer, loss)

    def call(self, x):
        return self.dense(x)


@keras.saving.register_keras_serializable("tests")
class Subclassed(LossScaleOptimizer):
    def build(self, var_list):
        super().build(var_list)


@pytest.mark.parametrize("make", [Task, make_model], ids=["own compile", "own optimizer"])
@pytest.mark.costly("tensorflow")
def test_a_loaded_model_goes_on_as_the_saved_one(make, tmp_path):
    model = prepare(compiled(make(), Subclassed("adam", rule=Adaptive(64))), retries=1)
    model.train_on_batch(X, Y)
    loaded = reloaded(model, tmp_path)
    histories = [m.fit(X, Y, verbose=0, shuffle=False).history for m in (model, loaded)]
    assert histories[0] == histories[1]
    assert_same_bits(values(loaded.optimizer.variables), values(model.optimizer.variables))


def test_a_model_that_is_loaded_uncompiled_is_prepared_by_its_next_compile(tmp_path):
    model = prepare(compiled(Task(compiles=False)), rule=Fixed(4))
    model.train_on_batch(X, Y)
    with pytest.warns(UserWarning, match="`compile..` was not called"):
        loaded = reloaded(model, tmp_path)
    assert compiled(loaded).fit(X, Y, verbose=0).history["loss_scale"] == [4]


@pytest.mark.slow
def test_a_serving_model_needs_no_halfstep_after_the_manuals_line(tmp_path):
    model = prepare(compiled())
    model.compiled = False
    keras.Sequential([keras.Input((4,)), model]).save(path := tmp_path / "serving.keras")
    code = f"import keras; print(keras.saving.load_model({str(path)!r}).count_params())"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert result.stdout.split()[-1:] == [b"5"]


def test_the_config_has_the_stock_settings_and_they_can_be_edited():
    stock = optimizers.LossScaleOptimizer(optimizers.SGD(), 8.0, 50).get_config()
    config = LossScaleOptimizer(optimizers.SGD(), 8.0, 50).get_config()
    for name in ("initial_scale", "dynamic_growth_steps"):
        assert config[name] == stock[name]
    edited = config | {"initial_scale": 4.0, "dynamic_growth_steps": 9}
    assert LossScaleOptimizer.from_config(edited).rule == Backoff(4.0, growth_interval=9)


@needs("keras", "3.16", "it has no MultiOptimizer before")
def test_inside_a_multi_optimizer_it_gets_the_stock_error():
    with pytest.raises(ValueError, match="LossScaleOptimizer"):
        optimizers.MultiOptimizer(optimizers.OptimizerMap(LossScaleOptimizer("sgd"))).build(
            make_model().trainable_variables
        )


@pytest.mark.parametrize(
    "make_rnn",
    [
        lambda: layers.GRU(2, stateful=True, dtype="mixed_float16"),
        lambda: layers.Bidirectional(layers.LSTM(2, stateful=True, dtype="mixed_float16")),
    ],
    ids=["gru", "bidirectional"],
)
def test_a_skipped_or_retried_step_leaves_no_trace_in_a_stateful_rnn(make_rnn):
    def train(batches, rule, retries=0):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(batch_shape=(8, 1, 4)), make_rnn(), layers.Dense(1)])
        prepare(compiled(model), rule=rule, retries=retries)
        for x, y, _ in batches:
            model.train_on_batch(x[:, None], y)
        return model

    clean = train([batch(0), batch(1)], Fixed(256))
    eventful = train([batch(0), bad_batch(), batch(1)], Backoff(2.0**22), retries=14)
    status = eventful.optimizer.status()
    assert (status.applied_steps, status.skipped_steps) == (2, 1)
    assert status.retried_steps > 0
    for ours, expected in zip(eventful.get_weights(), clean.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)
