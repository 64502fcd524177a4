"""`diagnose` and `repair` on Keras models with faults built in."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.keras_products import arguments_of, both_passes, float16_share
from support.keras_runs import values
from support.problem import assert_same_bits
from support.versions import at_least
from support.zoo import on_keras as zoo
from support.zoo.truth import BROKEN, REPAIRED

import halfstep.keras
from halfstep import diagnose, repair

pytestmark = pytest.mark.keras


@pytest.fixture(autouse=True)
def _mixed_float16():
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


def dense(gain=1.0, name=None):
    return layers.Dense(
        8, use_bias=False, kernel_initializer=keras.initializers.Orthogonal(gain), name=name
    )


def data(seed=0):
    return tuple(np.random.default_rng(seed).normal(size=(2, 16, 8)).astype("float32"))


def compiled(model):
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def sequential(*stack):
    return compiled(keras.Sequential([keras.Input((8,)), *stack]))


@keras.saving.register_keras_serializable("tests")
class Block(layers.Layer):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.norm = layers.LayerNormalization(name="norm")
        self.up, self.down = dense(gain**0.5, "up"), dense(gain**0.5, "down")

    def build(self, shape):
        for layer in (self.norm, self.up, self.down):
            layer.build(shape)

    def call(self, x):
        return ops.add(x, self.down(self.up(self.norm(x))))


@keras.saving.register_keras_serializable("tests")
class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.a, self.b, self.out = dense(300, "a"), dense(300, "b"), dense(1e-5, "out")

    def build(self, shape):
        for layer in (self.a, self.b, self.out):
            layer.build(shape)

    def call(self, x):
        return self.out(ops.multiply(self.a(x), self.b(x)))


def assert_repaired_and_saved(model, report, folder):
    names, weights, (x, y) = [w.path for w in model.weights], model.get_weights(), data(1)
    assert not np.isfinite(model.evaluate(x, y, verbose=0))
    model = repair(model, report)
    assert [w.path for w in model.weights] == names
    assert_same_bits(model.get_weights(), weights)
    assert model.evaluate(*data(), verbose=0) == pytest.approx(report.float32_loss, rel=1e-2)
    halfstep.keras.prepare(model, retries=8).save(folder / "model.keras")
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(folder / "model.keras")
    assert_same_bits(values([loaded(x)]), values([model(x)]))
    assert loaded.fit(x, y, verbose=0).history["skipped_steps"] == [0]
    return loaded


@pytest.mark.costly("jax")
def test_a_healthy_model_is_clean_and_left_as_it_was():
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(ids)
    x = layers.MultiHeadAttention(2, 4, dropout=0.2)(x, x, use_causal_mask=True)
    x = layers.MultiHeadAttention(2, 4)(x, x)  # Without dropout it takes the fused path.
    x = layers.LSTM(8)(layers.LayerNormalization(epsilon=1e-12)(x))
    model = compiled(keras.Model(ids, dense()(layers.Dropout(0.5)(layers.BatchNormalization()(x)))))
    batch = (
        np.tile([[3, 1, 4, 1, 0, 0], [2, 7, 1, 8, 2, 8], [5, 0, 0, 0, 0, 0], [1] * 6], (4, 1)),
        data()[1],
    )
    before, call = values([*model.variables, *model.metrics_variables]), keras.Layer.__call__
    report = diagnose(model, batch)
    assert report.findings == ()
    assert report.gradient_error < 0.05
    assert_same_bits(values([*model.variables, *model.metrics_variables]), before)
    assert {layer.dtype_policy.name for layer in model.layers[1:]} == {"mixed_float16"}
    assert keras.Layer.__call__ is call


@pytest.mark.parametrize("policy", ["mixed_float16", "float32"])
def test_sequential_and_nested(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    inner = keras.Sequential([dense(300, "big"), layers.ReLU(name="relu")], name="inner")
    model = sequential(dense(300), inner, dense(1e-3, "down"), dense(1e-2, "last"))
    report = diagnose(model, data())
    assert (report.culprits, report.float32_layers) == (
        ["inner/big"],
        ["inner/big", "inner/relu", "down"],
    )
    if policy == "float32":
        assert model.layers[0].compute_dtype == "float32"
        assert repair(model, report).layers[0].compute_dtype == "float16"
        assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    else:
        assert_repaired_and_saved(model, report, tmp_path)


@pytest.mark.costly("jax")
def test_custom_blocks(tmp_path):
    stack = [Block(gain, name=f"block{i}") for i, gain in enumerate([1, 1e5, 1])]
    model = sequential(*stack, layers.LayerNormalization(name="final"), dense(name="head"))
    report = diagnose(model, data())
    assert report.culprits == ["block1/down"]
    assert {"block0/down", "block2"} < set(report.float32_layers)
    assert not {"block1/up", "head"} & set(report.float32_layers)
    loaded = assert_repaired_and_saved(model, report, tmp_path)
    assert isinstance(loaded.layers[1], Block)
    assert (loaded.layers[1].up.compute_dtype, loaded.layers[1].down.compute_dtype) == (
        "float16",
        "float32",
    )


def test_arithmetic_in_an_unbuilt_subclassed_model(tmp_path):
    model = compiled(Net())
    report = diagnose(model, data())
    assert (report.culprits, report.float32_layers) == (["<model>"], ["b", "out"])
    assert diagnose(assert_repaired_and_saved(model, report, tmp_path), data()).ok


def test_arithmetic_in_a_functional_model(tmp_path):
    x = keras.Input((8,))
    model = compiled(keras.Model(x, dense(1e-5, "out")(ops.square(dense(300, "a")(x)))))
    report = diagnose(model, data())
    assert report.float32_layers == ["a", "out"]
    assert_repaired_and_saved(model, report, tmp_path)


def test_a_product_that_the_plan_feeds_in_float32_is_rescaled_too():
    class Scores(layers.Layer):
        def __init__(self):
            super().__init__(name="scores", autocast=False)

        def call(self, x):
            return ops.matmul(x, ops.ones((8, 8), x.dtype))

    model, (x, y) = sequential(dense(1e-5, "first"), Scores(), dense()), data()
    report = diagnose(model, (x * 1e5, y))
    assert (report.rescaled_layers, report.float16_share) == (["first", "scores"], 1.0)


# On PyTorch, an older Keras has no fused GRU for the CPU, and runs one more step.
GRU_STEPS = 4 if at_least("keras", "3.15") or keras.backend.backend() != "torch" else 5


@pytest.mark.parametrize(
    ("make", "shape", "multiply_adds"),
    [
        (lambda: layers.SeparableConv1D(5, 3), (4, 2), 2 * (3 * 2 + 2 * 5)),
        (lambda: layers.Conv1DTranspose(5, 3), (4, 2), 4 * 3 * 2 * 5),
        pytest.param(  # TensorFlow runs one more step, to learn the shape of the output.
            lambda: layers.GRU(3),
            (4, 2),
            GRU_STEPS * (2 + 3) * 3 * 3,
            marks=pytest.mark.backends("jax", "torch"),
        ),
    ],
)
@pytest.mark.costly("jax")
def test_each_product_is_counted_once(make, shape, multiply_adds):
    head = layers.Dense(1, dtype="float32")
    model = keras.Sequential([keras.Input(shape), make(), layers.Flatten(), head])
    expected = multiply_adds / (multiply_adds + head.kernel.shape[0])
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")
    assert diagnose(model, x).float16_share == pytest.approx(expected)


def test_inputs_too_large_for_float16():
    model, (x, y) = sequential(dense(1e-5, "first"), dense()), data()
    report = diagnose(model, (x * 1e5, y))
    assert report.culprits == ["first"]
    assert np.isfinite(repair(model, report).evaluate(x * 1e5, y, verbose=0))


def test_flat_blocks_and_a_plan_for_a_model_with_other_automatic_names(tmp_path):
    def make(*gains):
        x = inputs = keras.Input((8,))
        for gain in gains:
            hidden = dense(gain**0.5)(layers.LayerNormalization()(x))
            x = layers.Add()([x, dense(gain**0.5)(hidden)])
        return compiled(keras.Model(inputs, dense()(layers.LayerNormalization()(x))))

    (tmp_path / "plan.json").write_text(diagnose(make(1, 1e5, 1), data()).to_json())
    other = repair(make(1e5, 1, 1), tmp_path / "plan.json")
    assert diagnose(other, data(1)).ok
    assert [x.compute_dtype for x in other.layers if isinstance(x, layers.Dense)] == [
        "float16",
        "float32",
    ] * 3 + ["float16"]


def test_inner_overflow_and_a_vanishing_epsilon():
    def unit(x):
        return x / ops.sqrt(ops.sum(x * x, -1, keepdims=True) + 1e-12)

    for gain in (1, 300):
        report = diagnose(
            sequential(dense(gain), layers.Lambda(unit, name="unit"), dense()), data()
        )
        assert ([f.kind for f in report.findings], report.float32_layers) == (
            ["epsilon"],
            ["unit"],
        )
        assert report.gradient_error < 0.01


def test_losses_and_faults_that_are_not_about_float16():
    model, (x, y) = keras.Sequential([keras.Input((8,)), dense(name="only")]), data()
    with pytest.raises(ValueError, match="Compile it"):
        diagnose(model, (x, y))
    losses = [
        "mae",
        keras.losses.MeanAbsoluteError(),
        lambda model, batch: ops.mean(ops.abs(ops.subtract(model(batch[0]), batch[1]))),
    ]
    expected = np.abs(x @ model.get_weights()[0] - y).mean()
    assert [diagnose(model, (x, y), loss).float32_loss for loss in losses] == pytest.approx(
        [expected] * 3
    )
    assert diagnose(model, (x, y * np.nan), "mse").findings[0].kind == "bad_input"
    model.set_weights([np.full((8, 8), np.nan)])
    assert diagnose(model, (x, y), "mse").culprits == ["only"]


@keras.saving.register_keras_serializable("tests")
class Late(layers.Layer):
    """Makes its parts when it is built, with a constant and noise in its compute dtype."""

    def __init__(self, inner=False, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def build(self, shape):
        self.part = dense(1e5, "big") if self.inner else Late(True, name="inner")
        self.offset = 0.0 if self.inner else ops.ones(8, self.compute_dtype)

    def call(self, x):
        noise = keras.random.normal(x.shape[1:], dtype=x.dtype, seed=1)
        return self.part(keras.random.dropout(x + self.offset, 0.5, seed=2) + noise)


def test_layers_that_are_made_late_with_regularizers_constants_and_noise(tmp_path):
    head = layers.Dense(8, kernel_regularizer="l2")
    model = sequential(Late(name="late"), layers.LayerNormalization(), head)
    report = diagnose(model, data())
    assert report.culprits == ["late/inner/big"]
    assert report.gradient_error < 0.02
    repair(model, report).save(tmp_path / "model.keras")
    assert (
        keras.saving.load_model(tmp_path / "model.keras").layers[0].part.part.compute_dtype
        == "float32"
    )


@pytest.mark.parametrize("adapted", [True, False])
def test_a_normalization_whose_variance_does_not_fit(adapted):
    (x, y), known = data(), {} if adapted else {"mean": 0.0, "variance": 25e4}
    normalization = layers.Normalization(name="scale", **known)
    if adapted:
        normalization.adapt(x * 500)
    model = sequential(normalization, dense())
    report = diagnose(model, (x * 500, y))
    assert report.float32_layers == ["scale"]
    assert not values([model(x * 500)])[0].any()
    assert values([repair(model, report)(x * 500)])[0].std() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    "name",
    [
        "raw inputs",
        "ids in a float input",
        "overflow in evaluation",
        "tiny activations",
        pytest.param("transformer, large feed-forward", marks=pytest.mark.costly),
        pytest.param("generalized-mean pooling", marks=pytest.mark.costly),
        pytest.param("inputs with an offset", marks=pytest.mark.costly),
    ],
)
@pytest.mark.costly("tensorflow", "jax")
def test_broken_models_of_the_zoo(name):
    [entry] = (entry for entry in zoo.ENTRIES if entry.name == f"Keras: {name}")
    model, wanted = entry.build(), entry.wanted()
    report = diagnose(model, entry.batch(0), "mse")
    assert report.findings[0].kind != "float32_fails"
    assert entry.error(model, wanted) > BROKEN
    assert entry.error(repair(model, report), wanted) < REPAIRED
    assert report.float16_share > 0.99
    arguments = arguments_of(model, entry.batch(0)[0])
    assert float16_share(both_passes(model, training=True), arguments) > 0.99
    assert_same_bits(model.get_weights(), entry.build().get_weights())


def test_frozen_weights_in_float16_and_a_layer_that_casts_by_name():
    def make(dtype):
        keras.utils.set_random_seed(0)
        base = [
            layers.Dense(
                8,
                None,
                False,
                keras.initializers.Identity(300),
                dtype=dtype,
                trainable=False,
                name=name,
            )
            for name in "ab"
        ]
        narrow = layers.Lambda(lambda x: ops.cast(x, "float16"))
        return sequential(*base, layers.LayerNormalization(), narrow, dense())

    expected, report = (diagnose(make(dtype), *data()) for dtype in ("mixed_float16", "float16"))
    assert (report.culprits, report.float32_loss) == (["b"], expected.float32_loss)
    assert np.isfinite(repair(make("float16"), report).evaluate(*data(), verbose=0))


def test_a_layer_that_raises_in_float16_and_a_loss_that_is_cut_off():
    class Picky(layers.Layer):
        def call(self, x):
            if keras.backend.standardize_dtype(x.dtype) != "float32":
                raise TypeError("only float32")
            return x

    keras.config.set_dtype_policy("float32")
    report = diagnose(sequential(dense(), Picky(name="picky"), dense()), data())
    assert (report.findings[0].kind, report.float32_layers) == ("raises", ["picky"])
    assert "test_keras.py:" in report.findings[0].detail
    cut = sequential(dense(), layers.Lambda(ops.stop_gradient))
    assert diagnose(cut, data()).findings[0].kind == "no_gradient"


def test_a_model_with_no_loss_its_share_and_a_repair_by_name():
    def make():
        return keras.Sequential(
            [
                keras.Input((8,)),
                dense(300),
                dense(300, "big"),
                layers.LayerNormalization(name="norm"),
                layers.Dense(16),
            ]
        )

    x = data()[0]
    report = diagnose(make(), x)
    assert (report.culprits, report.float16_share) == (["big"], 1.0)
    assert (report.float32_layers, report.rescaled_layers) == (["big"], ["big"])
    by_name = repair(make(), ["big", "norm"])
    assert np.isfinite(by_name.predict(x, verbose=0)).all()
    assert diagnose(by_name, x).float16_share == 0.75


@keras.saving.register_keras_serializable("tests")
class Backbone(keras.Model):
    """A graph with a config of its own, as keras-hub's are."""

    def __init__(self, gain=300):
        x = keras.Input((8,))
        super().__init__(x, dense(1 / gain**2)(dense(gain)(dense(gain)(x))))
        self.gain = gain

    def get_config(self):
        return {"gain": self.gain}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def test_a_graph_with_its_own_config_stays_repaired_and_keeps_that_config(tmp_path):
    model = compiled(Backbone())
    loaded = assert_repaired_and_saved(model, diagnose(model, data()), tmp_path)
    assert loaded.get_config() == {"gain": 300}
    keras.config.set_dtype_policy("mixed_float16")
    assert np.isfinite(values([type(loaded).from_config({"gain": 300})(data()[0])])).all()


def test_a_float32_model_comes_back_repaired_scaled_and_whole(tmp_path):
    keras.config.set_dtype_policy("float32")
    x = keras.Input((8,))
    model = keras.Model(x, dense(1e-5)(dense(300)(dense(300)(x))))
    model.compile(keras.optimizers.Adam(1e-9), "mse")
    model.train_on_batch(*data())
    repair(model, diagnose(model, data())).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded.optimizer, keras.optimizers.LossScaleOptimizer)
    assert_same_bits(values(loaded.optimizer.variables), values(model.optimizer.variables))


def tf32_is_on():
    if keras.backend.backend() == "jax":
        import jax

        return jax.config.jax_default_matmul_precision != "highest"
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.config.experimental.tensor_float_32_execution_enabled()
    import torch

    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32


def test_tf32_is_off_in_the_reference_alone():
    seen = set()

    class Spy(layers.Layer):
        def call(self, x):
            seen.add((self.compute_dtype, tf32_is_on()))
            return x

    assert diagnose(sequential(dense(), Spy()), data()).ok
    assert seen == {("float32", False), ("float16", True)}
    assert tf32_is_on()


def test_an_error_that_keras_raises_in_float16_is_a_finding_and_one_inside_halfstep_is_raised():
    def in_float16(fail):
        def layer(x):
            if keras.backend.standardize_dtype(x.dtype) == "float16":
                fail()
            return x

        return sequential(dense(), layers.Lambda(layer, output_shape=(8,), name="odd"))

    model = sequential(dense(), dense(name="picky"))
    model.get_layer("picky").input_spec = keras.InputSpec(dtype="float32")
    [finding] = diagnose(model, data()).findings
    assert (finding.kind, finding.layer) == ("raises", "picky")
    assert keras.config.is_traceback_filtering_enabled()

    with pytest.raises(TypeError, match="large"):
        diagnose(in_float16(lambda: halfstep.Fixed(scale="large")), data())


@pytest.mark.parametrize(("name", "kinds"), [("moving_variance", ["bad_weights"]), ("variant", [])])
def test_only_a_weight_that_is_trained_or_a_statistic_must_be_finite(name, kinds):
    class Holder(layers.Layer):
        def __init__(self):
            super().__init__()
            infinite = keras.initializers.Constant(np.inf)
            self.held = self.add_weight((), infinite, trainable=False, name=name)

        def call(self, x):
            return x

    report = diagnose(sequential(dense(), Holder()), data())
    assert [finding.kind for finding in report.findings] == kinds
