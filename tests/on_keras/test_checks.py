"""Healing of what float16 gets wrong in a training step without giving a NaN loss."""

import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.keras_healing import Norm, X, Y, assert_trains_like, network, pair, told, treated
from support.keras_runs import values
from support.problem import assert_same_bits

import halfstep
from halfstep.diagnosis.runs import Runs
from halfstep.keras import prepare
from halfstep.keras._backends import autodiff
from halfstep.keras._probe import ModelProbe
from halfstep.step import checking

pytestmark = pytest.mark.keras

BACKEND = keras.backend.backend()


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(checking, "INTERVAL", 2)


def on_batches(*sizes):
    def train(model):
        for size in sizes:
            model.train_on_batch(X * size, Y)

    return train


def is_float16(x):
    return keras.backend.standardize_dtype(x.dtype) == "float16"


@pytest.mark.usefixtures("often")
@pytest.mark.costly("tensorflow")
def test_checks_change_nothing_and_are_compiled_once():
    calls = []

    class Noisy(layers.Layer):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.norm = layers.BatchNormalization(dtype=self.dtype_policy)
            self.dropout = layers.Dropout(0.3, seed=1, dtype=self.dtype_policy)

        def call(self, x, training=None):
            calls.append(self.compute_dtype)
            return self.dropout(self.norm(x, training=training), training=training)

    def trained(**options):
        model = network("mixed_float16", Noisy, gain=1.0)
        model.compile("adam", "mse", metrics=["mae"])
        prepare(model, rule=halfstep.Fixed(64), retries=1, **options)
        history = model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0).history
        variables = [*model.variables, *model.metrics_variables, *model.optimizer.variables]
        return history, values(variables)

    plain_history, plain = trained()
    with told() as texts:
        history, checked = trained(heal=True)
    assert texts == []
    assert history == {**plain_history, "healed_steps": [0, 0]}
    assert_same_bits(checked, plain)
    assert calls.count("float32") == (4 if BACKEND == "torch" else 1)


@pytest.mark.usefixtures("often")
@pytest.mark.parametrize("sizes", [(1e3, 1e3), (1, 1, 1e3, 1e3)], ids=["at once", "later"])
@pytest.mark.costly("tensorflow", "jax")
def test_a_norm_whose_squares_overflow_is_healed(sizes):
    half, full = pair(middle=Norm, gain=1.0)
    with told() as texts:
        assert_trains_like(half, full, on_batches(*sizes))
    [text] = texts
    assert text.startswith(f"Step {len(sizes) - 1}: halfstep repaired")
    assert treated(half) == ["middle"]


@pytest.mark.costly("tensorflow", "jax")
def test_a_layer_near_the_limit_is_healed_before_it_fails():
    half, full = pair()
    with told() as texts:
        assert_trains_like(half, full, on_batches(50))
    assert "first" in treated(half)
    assert len(texts) == 1


def test_the_peak_counts_narrowed_inputs_and_no_mask():
    def peak_for(x):
        model = keras.Sequential([keras.Input((4,)), layers.Softmax(dtype="mixed_float16")])
        probe = ModelProbe(model, None)
        probe.build(x)
        runs = Runs(probe)
        reference = runs.reference(x, training=False, watching=False)
        return runs.repeat(reference, halfstep.Plan(), 1.0).float16_peak

    assert peak_for(np.float32([[-2e4, 1, 2, 3e4]])) == 3e4
    assert peak_for(np.float32([[-3e4, -3e4, 2, 7]])) == 7


class Asserting(layers.BatchNormalization):
    """It raises at run time, after it has moved its statistics."""

    def call(self, inputs, training=None):
        outputs = super().call(inputs, training=training)
        if BACKEND == "tensorflow":
            import tensorflow as tf

            return tf.debugging.check_numerics(outputs, "not finite")
        if not outputs.is_meta and not ops.all(ops.isfinite(outputs)):
            raise ValueError("not finite")
        return outputs


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.costly("tensorflow")
def test_an_assertion_is_healed_if_float16_is_its_cause_and_raised_if_the_data_is():
    half, full = pair(middle=Asserting)
    half.jit_compile = full.jit_compile = False
    with told() as texts:
        assert_trains_like(half, full, on_batches(1, 1e3))
    assert [text[:25] for text in texts] == ["Step 2: halfstep repaired"]
    for actual, expected in zip(
        *(values(m.non_trainable_weights) for m in (half, full)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0.01)

    plan, status = treated(half), half.optimizer.status()
    with pytest.raises(Exception, match="not finite"):
        half.train_on_batch(X * np.nan, Y)
    assert (treated(half), half.optimizer.status()) == (plan, status)


@pytest.mark.costly("tensorflow", "jax")
def test_a_layer_that_refuses_float16_is_healed():
    class Picky(layers.Layer):
        def call(self, x, training=None):
            if training and is_float16(x):
                raise TypeError("only float32")
            return x

    half, full = pair(middle=Picky, gain=1.0)
    with told() as texts:
        assert_trains_like(half, full, on_batches(1, 1))
    assert len(texts) == 1
    assert treated(half) == ["middle"]


@pytest.mark.costly("tensorflow", "jax")
def test_with_no_plan_every_layer_is_rescaled():
    half, full = pair(gain=1.0)
    prepare(half, rule=halfstep.Fixed(2.0**24))
    with told() as texts:
        assert_trains_like(half, full, on_batches(1, 1))
    assert ["halfstep.full_range" in text for text in texts] == [True]
    assert halfstep.plan_of(half).rescaled_layers == ("<model>", "first", "middle", "last")


@pytest.mark.costly("tensorflow", "jax")
def test_a_diverging_run_changes_no_layer_and_stalls():
    half, _ = pair(middle=layers.Identity, gain=1.0, learning_rate=3.0)
    prepare(half, rule=halfstep.Adaptive(stall_after=3))
    with told() as texts, pytest.raises(halfstep.StallError):
        on_batches(*[1] * 30)(half)
    assert any("the run is diverging" in text for text in texts)
    assert treated(half) == []


@pytest.mark.costly("jax")
def test_a_diagnosis_fetches_no_more_for_a_larger_batch(monkeypatch):
    fetched = []

    def counting(fetch):
        def counted(*arguments):
            arrays = fetch(*arguments)
            fetched.extend(np.asarray(array).nbytes for array in keras.tree.flatten(arrays))
            return arrays

        return counted

    def bytes_for(rows):
        model = network("mixed_float16", gain=1.0)
        fetched.clear()
        assert halfstep.diagnose(model, (np.tile(X, (rows, 1)), np.tile(Y, (rows, 1))), "mse").ok
        return sum(fetched)

    monkeypatch.setattr(ops, "convert_to_numpy", counting(ops.convert_to_numpy))
    monkeypatch.setattr(autodiff.meter, "to_host", counting(autodiff.meter.to_host))
    assert 0 < bytes_for(64) == bytes_for(256)


def with_a_frozen_base(policy):
    keras.utils.set_random_seed(0)
    base = [
        layers.Dense(32, dtype="float16", trainable=False),
        layers.EinsumDense("ab,bc->ac", 32, dtype="float16", trainable=False),
        layers.Reshape((1, 32), dtype="float16"),
        layers.Conv1D(32, 1, dtype="float16", trainable=False),
        layers.Flatten(dtype="float16"),
    ]
    model = keras.Sequential([keras.Input((4,)), layers.Dense(32, dtype=policy), *base])
    model.compile("sgd", "mse")
    return model


@pytest.mark.costly("jax")
def test_the_reference_of_a_frozen_float16_base_has_float32s_gradients():
    model = with_a_frozen_base("mixed_float16")
    report = halfstep.diagnose(model, (X, Y))
    assert report.ok
    assert 1e-5 < report.gradient_error < 0.01


@pytest.mark.backends("torch")
@pytest.mark.parametrize("size", [1, 1e6], ids=["check", "heal"])
def test_no_pass_holds_a_float32_copy_of_a_frozen_float16_base(size):
    import torch

    class Held:
        def __init__(self, tensor):
            self.tensor = tensor
            if tensor.numel() == 32 * 32 and tensor.dtype == torch.float32:
                copies.add(self)
            counts.append(len(copies))

    copies = weakref.WeakSet()
    counts = []
    model = prepare(with_a_frozen_base("mixed_float16"), heal=True)
    with told(), torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
        model.train_on_batch(X[:3] * size, Y[:3])
    assert model.optimizer.status().applied_steps == 1
    assert max(counts) == 1  # Of its three kernels, that of the product that is running.


@pytest.mark.backends("tensorflow")
@pytest.mark.costly
def test_a_model_that_takes_strings_can_be_checked():
    import tensorflow as tf

    words = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
    embedding = layers.Embedding(4, 1, dtype="mixed_float16")
    model = keras.Sequential([keras.Input((1,), dtype="string"), words, embedding])
    for layer in words._flatten_layers():
        layer.dtype_policy = "mixed_float16"
    model.compile("sgd", "mse")
    with told() as texts:
        prepare(model, heal=True).fit(tf.constant([["a b"]] * 16), Y, batch_size=4, verbose=0)
    assert texts == []


@pytest.mark.backends("jax")
@pytest.mark.costly
def test_attention_that_the_cpu_cannot_compile_in_float16_is_healed():
    class Attention(layers.Layer):
        def call(self, x):
            x = ops.reshape(x, (-1, 2, 1, 4))
            return ops.reshape(ops.dot_product_attention(x, x, x), (-1, 8))

    half, full = pair(middle=Attention, gain=1.0)
    with told():
        assert_trains_like(half, full, on_batches(1))


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("heal", [False, True])
@pytest.mark.costly
def test_a_mirrored_strategy_with_one_device_trains(heal):
    import tensorflow as tf

    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        half, _ = pair(middle=layers.BatchNormalization)
        prepare(half, heal=heal, retries=2 if heal else 0, rule=halfstep.Adaptive(64))
    _, full = pair(middle=layers.BatchNormalization)
    x = X * 1e3 if heal else X / 100

    def train(model):
        model.fit(x, Y, batch_size=8, shuffle=False, validation_data=(x, Y), verbose=0)

    with told():
        assert_trains_like(half, full, train)


@pytest.mark.costly("tensorflow", "jax")
def test_a_step_on_far_larger_data_is_checked():
    half, full = pair(middle=Norm, gain=1.0)
    with told():
        assert_trains_like(half, full, on_batches(1, 1e3, 1e3))


@pytest.mark.costly("tensorflow", "jax")
def test_the_first_step_of_another_fit_is_checked():
    def train(model):
        model.fit(X, Y, verbose=0, shuffle=False)
        kernel = model.layers[0].kernel
        kernel.assign(kernel * 1e3)
        return model.fit(X, Y, verbose=0, shuffle=False).history["loss"]

    half, full = pair(middle=Norm, gain=1.0)
    with told():
        assert train(half) == pytest.approx(train(full), rel=0.01)


@pytest.mark.costly("tensorflow", "jax")
def test_a_step_that_was_applied_at_a_collapsed_scale_is_checked():
    def log_loss(y, probability):
        return -(y * ops.log(probability + 1e-12) + (1 - y) * ops.log(1 - probability + 1e-12))

    def saturating(policy):
        """float16 rounds the sigmoid of 9 to 1, and float32 does not."""
        initializer = keras.initializers.Constant(3.0)
        dense = layers.Dense(1, "sigmoid", kernel_initializer=initializer, dtype=policy)
        model = keras.Sequential([keras.Input((1,)), dense])
        model.compile(keras.optimizers.SGD(1e-3), log_loss)
        return model

    half, full = prepare(saturating("mixed_float16"), heal=True), saturating("float32")
    x = np.float32([[1], [3]])
    y = np.zeros((2, 1), "float32")
    with told() as texts:
        half.train_on_batch(x[[0, 0]], y)
        half.train_on_batch(x, y)
        full.set_weights(values(half.weights))
        assert_trains_like(half, full, lambda model: model.train_on_batch(x, y))
    assert texts[0].startswith("Step 2: halfstep repaired")
