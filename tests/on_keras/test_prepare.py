"""`fit` and the model's other methods, after `prepare`."""

import csv

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops, optimizers
from support import problem
from support.keras_runs import make_model, scaled_gradients, values
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch
from support.versions import at_least

import halfstep
from halfstep import SAM, Backoff, Fixed, StallError
from halfstep.keras import prepare

pytestmark = pytest.mark.keras

BACKEND = keras.backend.backend()
MODES = {
    "jax": [{}, {"run_eagerly": True}, {"steps_per_execution": 2}],
    "tensorflow": [{}, {"run_eagerly": True}, {"jit_compile": True}, {"steps_per_execution": 2}],
    "torch": [{}, *[{"steps_per_execution": 2}] * at_least("keras", "3.16")],
}[BACKEND]


def compiled(optimizer=None, metrics=None, batchnorm=False, **options):
    model = make_model(batchnorm=batchnorm)
    model.compile(optimizer or optimizers.SGD(2.0**-4), "mse", metrics=metrics, **options)
    return model


def fit(model, batches, **options):
    x, y, weight = map(np.concatenate, zip(*batches, strict=True))
    settings = {"batch_size": 8, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, sample_weight=weight, **settings).history


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("options", [{}, {"retries": 1, "sam": SAM(0.5)}], ids=["plain", "sam"])
@pytest.mark.costly("tensorflow")
def test_a_bad_batch_is_as_if_it_had_not_been_there(mode, options):
    clean, outlier = [batch(i) for i in range(3)], bad_batch(1e6)
    model = prepare(compiled(None, ["mae"], True, **mode), rule=Backoff(256), **options)
    reference = prepare(compiled(None, ["mae"], True), rule=Backoff(256), **options)
    validation = batch(7)[:2]
    history = fit(model, [outlier, *clean, outlier], validation_data=validation)
    expected = fit(reference, clean, validation_data=validation)
    assert (history.pop("skipped_steps"), history["loss_scale"]) == ([2], [256])
    for name, value in history.items():
        assert value == pytest.approx(expected[name], rel=3e-3)
    for a, b in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.costly("tensorflow")
def test_a_stall_raises_and_leaves_a_working_model(mode):
    model = prepare(compiled(optimizers.SGD(2.0**-4, use_ema=True), **mode), rule=Backoff(256))
    with pytest.raises(StallError, match="loss itself is NaN"):
        fit(model, [batch(0), batch(1), *[bad_batch()] * 40])
    assert model.optimizer.status().skipped_steps in (25, 26)
    assert_moved_like(model.get_weights(), problem.train([batch(0), batch(1)]))
    assert np.isfinite(fit(model, [batch()] * 2)["loss"][0])


def test_an_epoch_with_no_finite_loss_reports_nan_and_ema_spares_the_weights():
    model = prepare(compiled(optimizers.SGD(use_ema=True), ["mae"]))
    history = fit(model, [bad_batch(np.inf)] * 2)
    assert np.isnan([history["loss"], history["mae"]]).all()
    assert_same_bits(model.get_weights(), [problem.KERNEL, problem.BIAS])


def test_a_skipped_step_with_a_finite_loss_still_counts_in_the_metrics():
    history = fit(prepare(compiled(), rule=Backoff(2.0**40)), [batch()])
    assert history["skipped_steps"] == [1]
    assert history["loss"][0] == pytest.approx(problem.loss(problem.train([]), batch()), rel=2e-3)


def test_logs_reach_the_progress_bar_and_callbacks(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = prepare(compiled(optimizers.SGD(0.5, use_ema=True)), rule=Backoff(256))
    hooks = [
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.TensorBoard(tmp_path),
        callbacks.LearningRateScheduler(lambda epoch: 2.0 ** -(4 + epoch)),
        callbacks.SwapEMAWeights(),
    ]
    fit(model, [batch(), bad_batch()], epochs=2, callbacks=hooks, verbose=1)
    assert "loss_scale: 256.0000 - skipped_steps: 2.0000" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["skipped_steps"]) for row in rows] == [1, 2]
    tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()
    logged = {*tags["tensors"], *tags["scalars"]}
    assert {"epoch_loss_scale", "epoch_skipped_steps", "epoch_learning_rate"} <= logged
    assert float(model.optimizer.inner_optimizer.learning_rate) == 2.0**-5


@pytest.mark.parametrize("metrics", [None, ["mae"]])
def test_the_other_methods_behave_as_before(metrics):
    model, plain = prepare(compiled(None, metrics), rule=Fixed(1)), compiled(None, metrics)
    x, y, _ = batch()
    assert type(model) is keras.Sequential
    assert model.metrics_names == plain.metrics_names
    assert model.evaluate(x, y, verbose=0) == plain.evaluate(x, y, verbose=0)
    assert (model.predict(x, verbose=0) == plain.predict(x, verbose=0)).all()
    for options in ({}, {"return_dict": True}):
        expected = plain.train_on_batch(x, y, **options)
        actual = model.train_on_batch(x, y, **options)
        keras.tree.assert_same_structure(actual, expected)
        np.testing.assert_allclose(*map(keras.tree.flatten, (actual, expected)), rtol=2e-3)
    assert model.metrics_names == plain.metrics_names


@pytest.mark.costly("tensorflow")
def test_multi_output_models_and_metrics_with_vectors():
    def make():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((4,))
        outputs = {n: layers.Dense(1, dtype="mixed_float16", name=n)(inputs) for n in "ab"}
        model = keras.Model(inputs, outputs)
        model.compile("sgd", {"a": "mse", "b": "mae"}, metrics={"a": ["mae", "r2_score"]})
        return prepare(model, rule=Fixed(64))

    def train(batches):
        x, y, _ = map(np.concatenate, zip(*batches, strict=True))
        return make().fit(x, {"a": y, "b": -y}, batch_size=8, shuffle=False, verbose=0).history

    history, expected = train([batch(), bad_batch()]), train([batch()])
    assert {"a_loss", "b_loss", "a_mae"} < set(history)
    assert history == expected | {"skipped_steps": [1]}


def test_a_model_that_is_built_by_its_first_batch():
    class Net(keras.Model):
        def __init__(self):
            super().__init__(dtype="mixed_float16")
            self.norm, self.out = layers.BatchNormalization(), layers.Dense(1)

        def call(self, x, training=False):
            return self.out(self.norm(x, training=training))

    model = Net()
    model.compile("sgd", "mse")
    assert isinstance(model.optimizer, optimizers.LossScaleOptimizer)
    fit(prepare(model), [bad_batch(np.inf)])
    assert_same_bits(values(model.norm.non_trainable_weights), [np.zeros(4, "f"), np.ones(4, "f")])


def test_nan_in_a_micro_batch_stays_out_of_the_accumulator():
    model = prepare(
        compiled(optimizers.SGD(2.0**-4, gradient_accumulation_steps=4)), rule=Fixed(64)
    )
    clean = [batch(i) for i in range(8)]
    fit(model, [clean[0], bad_batch(), *clean[1:]])
    windows = [tuple(map(np.concatenate, zip(*clean[i : i + 4], strict=True))) for i in (0, 4)]
    assert_moved_like(model.get_weights(), problem.train(windows))


def own_step(model, *, scales=True, applies=1, key="loss"):
    """The model, as a class with its own train_step."""

    class Own(keras.Model):
        def scaled(self, loss, *state):
            return self.optimizer.scale_loss(loss, *state) if scales else loss

        def train_step(self, *args):
            x, y, _ = args[-1]
            if BACKEND == "jax":
                return self.jax_step(*args[0], x, y)
            losses = []

            def scaled_loss():
                losses.append(self.compute_loss(y=y, y_pred=self(x, training=True)))
                return self.scaled(losses[0])

            grads = scaled_gradients(self, None, scaled_loss)
            for _ in range(applies):
                self.optimizer.apply(grads, self.trainable_variables)
            return {key: losses[0]}

        def jax_step(self, params, others, slots, metrics, x, y):
            import jax

            def scaled_loss(params):
                y_pred, new_others = self.stateless_call(params, others, x, training=True)
                loss = ops.mean((ops.cast(y_pred, "float32") - y) ** 2)
                return self.scaled(loss, slots), (loss, new_others)

            grads, (loss, new_others) = jax.grad(scaled_loss, has_aux=True)(params)
            for _ in range(applies):
                params, slots = self.optimizer.stateless_apply(slots, grads, params)
            return {key: loss}, (params, new_others, slots, metrics)

    own = Own(model.inputs[0], model.outputs[0])
    own.compile(optimizers.SGD(2.0**-4), "mse")
    return own


def test_a_users_own_train_step_is_guarded_and_retried():
    model = prepare(own_step(make_model(batchnorm=True)), rule=Backoff(2.0**18), retries=6)
    reference = prepare(compiled(batchnorm=True), rule=Fixed(256))
    assert fit(model, [bad_batch(1e6), batch()])["skipped_steps"] == [1]
    fit(reference, [batch()])
    assert model.optimizer.status().retried_steps > 0
    for a, b in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"scales": False}, "without calling"),
        ({"applies": 0}, "never applies"),
        ({"applies": 2}, "more than once"),
    ],
)
def test_a_train_step_that_cannot_be_guarded_is_refused(fault, message):
    model = prepare(own_step(make_model(), **fault))
    with pytest.raises(ValueError, match=message):
        fit(model, [batch()])
    assert_same_bits(model.get_weights(), [problem.KERNEL, problem.BIAS])


def test_wrong_use_is_refused():
    with pytest.raises(ValueError, match=r"model\.compile"):
        prepare(make_model())
    with pytest.raises(TypeError, match=r"keras\.Model"):
        prepare(layers.Dense(1))
    with pytest.raises(ValueError, match="own train_step"):
        prepare(own_step(make_model()), sam=SAM())
    with pytest.raises(ValueError, match="per_micro_batch=True"):
        prepare(compiled(optimizers.SGD(gradient_accumulation_steps=2)), sam=SAM())


def test_sam_with_keras_accumulation_is_m_sharpness():
    sam, data = SAM(1.0, per_micro_batch=True), batch()
    model = compiled(optimizers.SGD(2.0**-4, gradient_accumulation_steps=2))
    fit(prepare(model, rule=Fixed(64), sam=sam), [data], batch_size=4)
    assert_moved_like(model.get_weights(), problem.train([data], sam=sam, parts=2))


def test_sam_with_an_embedding_and_a_frozen_layer():
    """The table is the kernel, and each example looks up the rows that its x counts."""
    ids = np.array([[0, 0, 2], [1, 3, 1]])
    x, y = np.float32([[2, 0, 1, 0], [0, 2, 0, 1]]), np.float32([[4], [-2]])
    table, frozen = layers.Embedding(4, 1), layers.Dense(1, trainable=False)
    inputs = keras.Input((3,), dtype="int32")
    model = keras.Model(inputs, frozen(ops.sum(table(inputs), axis=1)))
    model.set_weights([problem.KERNEL, np.ones((1, 1)), np.zeros(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    prepare(model, rule=Fixed(8), sam=SAM(0.5)).train_on_batch(ids, y)

    def gradient(kernel):
        return problem.gradients([kernel, 0.0], (x, y, np.ones(2)))[0]

    first = gradient(problem.KERNEL)
    expected = problem.KERNEL - 0.1 * gradient(problem.KERNEL + 0.5 * first / np.linalg.norm(first))
    np.testing.assert_allclose(table.get_weights()[0], expected, rtol=1e-5)
    assert_same_bits(frozen.get_weights(), [np.ones((1, 1), "f"), np.zeros(1, "f")])


@pytest.mark.parametrize("mode", MODES[:2], ids=str)
def test_sam_gives_the_weights_back_when_the_second_pass_raises(mode):
    calls = [-100]

    def loss(y, y_pred):
        value = keras.losses.mean_squared_error(y, y_pred)
        if BACKEND == "tensorflow":  # At run time, inside the graph.
            import tensorflow as tf

            check = tf.debugging.assert_less(tf.reduce_max(value), 1e3, "too far uphill")
            with tf.control_dependencies([check]):
                value = keras.losses.mean_squared_error(y, tf.identity(y_pred))
        elif calls[0] == 1:
            raise RuntimeError("too far uphill")
        calls[0] += 1
        return value

    model = make_model()
    model.compile("sgd", loss, **mode)
    prepare(model, rule=Fixed(1), sam=SAM(50.0)).evaluate(*batch()[:2], verbose=0)
    calls[0] = 0
    with pytest.raises(Exception, match="too far uphill"):
        fit(model, [batch()])
    assert_same_bits(model.get_weights(), [problem.KERNEL, problem.BIAS])


def test_the_stock_wrappers_settings_and_scale_carry_over():
    model = compiled(optimizers.LossScaleOptimizer(optimizers.Adam(), 2.0**40, 7))
    fit(model, [batch()] * 2)
    inner = model.optimizer.inner_optimizer
    prepare(model)
    assert model.optimizer.inner_optimizer is inner
    assert model.optimizer.rule == Backoff(2.0**40, growth_interval=7)
    assert fit(model, [batch()])["loss_scale"] == [2.0**37]
    assert isinstance(prepare(compiled()).optimizer.rule, halfstep.Adaptive)


@pytest.mark.backends("torch")
@pytest.mark.costly
def test_torch_compile_and_wrapped_torch_modules():
    import torch

    norm = torch.nn.BatchNorm1d(4)
    model = keras.Sequential([keras.Input((4,)), layers.TorchModuleWrapper(norm), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        fit(prepare(model), [batch()])
        before = [buffer.clone() for buffer in norm.buffers()]
        assert fit(model, [bad_batch()])["skipped_steps"] == [1]
    assert_same_bits(norm.buffers(), before)


@pytest.mark.backends("tensorflow", "torch")
def test_train_function_takes_a_list_of_batches_as_keras_own_does():
    model = prepare(compiled(), rule=Fixed(64))
    model.train_on_batch(*batch(0))
    model.train_function([batch(1)])
    assert_moved_like(model.get_weights(), problem.train([batch(0), batch(1)]))
