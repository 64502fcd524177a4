"""Whole models under `full_range` and under rescaled plans: training, diagnosis and saving."""

import copy
import json
import pickle
import subprocess
import sys
import warnings
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import messages
from support.keras_products import arguments_of, both_passes, error, float16_share
from support.keras_runs import values
from support.problem import assert_same_bits
from support.zoo import on_keras as zoo
from support.zoo.truth import REPAIRED, UNSEEN

import halfstep.keras
from halfstep import diagnose, full_range, repair
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.keras import _policies, _precision, _products

pytestmark = pytest.mark.keras

RNG = np.random.default_rng(0)
X = np.float32(1e6 * RNG.normal(size=(16, 8)))
Y = np.float32(RNG.normal(size=(16, 8)))


@pytest.fixture(autouse=True)
def _policy_restored():
    yield
    keras.config.set_dtype_policy("float32")


def dense(gain, name):
    initializer = keras.initializers.RandomNormal(stddev=gain / 3, seed=len(name))
    return layers.Dense(8, use_bias=False, kernel_initializer=initializer, name=name)


def sequential():
    stack = [dense(300, "up"), layers.LayerNormalization(name="norm"), dense(1, "last")]
    return keras.Sequential([keras.Input((8,)), *stack])


def functional():
    """It has a product and a cast of its own."""
    inputs = keras.Input((8,))
    hidden = ops.matmul(ops.cast(dense(300, "up")(inputs), "float16"), np.tri(8, dtype="float16"))
    return keras.Model(inputs, dense(1, "last")(layers.LayerNormalization(name="norm")(hidden)))


@keras.saving.register_keras_serializable("tests")
class Clamping(keras.Model):
    """It clamps when it sees float16, as keras-hub's Gemma 3 does."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.up = dense(300, "up")
        self.norm = layers.LayerNormalization(name="norm")
        self.last = dense(1, "last")

    def build(self, shape):
        for layer in (self.up, self.norm, self.last):
            layer.build(shape)

    def call(self, x):
        x = self.up(x)
        if keras.backend.standardize_dtype(x.dtype) == "float16":
            x = ops.clip(x, -65504, 65504)
        return self.last(self.norm(x))


def subclassed():
    model = Clamping()
    model.build((None, 8))
    return model


def under(policy, make=sequential):
    keras.config.set_dtype_policy(policy)
    return make()


def outputs(model):
    return values([model(X)])[0]


def share(model):
    return float16_share(both_passes(model), arguments_of(model, X))


def trained(model, **options):
    """How far two epochs move the weights. The model is compiled, unless it has been."""
    before = np.concatenate([weight.ravel() for weight in model.get_weights()])
    if not model.compiled:
        model.compile(keras.optimizers.SGD(0.1), "mse", **options)
    model.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()]) - before


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "float16", "bfloat16"])
def test_every_policy_gets_float32s_result_and_keeps_its_weights(policy, tmp_path):
    model = under(policy)
    weights = values(model.weights)
    reference = under("float32")
    reference.set_weights([np.float32(weight) for weight in weights])
    dtypes = [weight.dtype for weight in model.weights]
    assert full_range(model) is model
    assert 1e-5 < error(outputs(model), outputs(reference)) < 3e-3
    assert_same_bits(values(model.weights), weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [[w.dtype for w in each.weights] for each in (model, loaded)] == [dtypes, dtypes]
    assert_same_bits([outputs(loaded)], [outputs(model)])


def test_a_model_that_clamps_or_casts_gives_its_float32_result():
    wanted = outputs(under("float32", subclassed))
    assert error(outputs(full_range(under("mixed_float16", subclassed))), wanted) < 3e-3
    model = full_range(under("mixed_float16", functional))
    up, _, _, last = model.get_weights()
    hidden = np.float64(X) @ up @ np.tri(8)
    wanted = (hidden - hidden.mean(1, keepdims=True)) / hidden.std(1, keepdims=True) @ last
    assert error(outputs(model), wanted) < 3e-3


def test_an_unbuilt_model_is_refused():
    with pytest.raises(ValueError, match="not built"):
        full_range(Clamping())


@pytest.mark.parametrize(
    "order",
    [
        "full_range compile",
        pytest.param("compile full_range", marks=pytest.mark.costly("jax", "tensorflow")),
        pytest.param("compile prepare full_range", marks=pytest.mark.costly("jax", "tensorflow")),
        "full_range compile heal",
    ],
)
def test_it_trains_like_float32_with_any_scaler_or_none(order):
    wanted = trained(under("float32"))
    model = under("mixed_float16")
    actions = {
        "full_range": lambda: full_range(model),
        "compile": lambda: model.compile(keras.optimizers.SGD(0.1), "mse"),
        "prepare": lambda: halfstep.keras.prepare(model),
        "heal": lambda: halfstep.keras.prepare(model, heal=True),
    }
    for action in order.split():
        actions[action]()
    is_scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert is_scaled == (order != "full_range compile")
    with messages.recorded() as caught:
        assert error(trained(model), wanted) < 5e-3
    assert not messages.of_steps(caught)


@pytest.mark.costly
def test_it_trains_when_it_is_compiled():
    wanted = trained(under("float32"))
    assert error(trained(full_range(under("mixed_float16")), jit_compile=True), wanted) < 5e-3


@pytest.mark.costly("jax", "tensorflow")
def test_it_trains_when_its_layers_are_recomputed():
    wanted = trained(under("float32"))
    with keras.RematScope("list_of_layers", layer_names=["up", "last"]):
        model = under("mixed_float16")
    # In a TensorFlow graph, Keras itself cannot recompute a layer that takes `training`.
    run_eagerly = keras.backend.backend() == "tensorflow"
    assert error(trained(full_range(model), run_eagerly=run_eagerly), wanted) < 5e-3


def told_of_float16_weights(function):
    _products._told.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [each for each in caught if "trains a float16 weight" in str(each.message)]


@pytest.mark.parametrize(
    "make", [sequential, pytest.param(subclassed, marks=pytest.mark.costly("jax", "tensorflow"))]
)
def test_training_float16_weights_is_told_once(make):
    model = full_range(under("float16", make))
    assert len(told_of_float16_weights(lambda: trained(model))) == 1


@pytest.mark.costly("jax")
def test_float16_weights_are_told_of_only_while_they_are_trained():
    model = full_range(under("float16"))
    assert not told_of_float16_weights(lambda: model(X))
    assert told_of_float16_weights(lambda: model(X, training=True))
    model.trainable = False
    assert not told_of_float16_weights(lambda: model(X, training=True))
    mixed = full_range(under("mixed_float16"))
    assert not told_of_float16_weights(lambda: mixed(X, training=True))


@pytest.mark.costly("jax", "tensorflow")
@pytest.mark.filterwarnings("ignore:.*trains a float16 weight")
def test_statistics_that_are_stored_in_float16_are_still_updated():
    norm = layers.BatchNormalization(momentum=0.5, dtype="float16")
    model = full_range(keras.Sequential([keras.Input((8,)), norm]))
    model(Y, training=True)
    assert ops.convert_to_numpy(norm.moving_mean.value).dtype == "float16"
    assert error(norm.moving_mean.numpy(), Y.mean(0) / 2) < 3e-3


@pytest.mark.costly("jax", "tensorflow")
def test_functions_that_were_compiled_before_are_dropped():
    model = under("mixed_float16")
    model.compile("sgd", "mse")
    assert np.isnan(model.predict(X, verbose=0)).all()
    assert np.isnan(model.evaluate(X, Y, verbose=0))
    full_range(model)
    wanted = outputs(under("float32"))
    assert error(model.predict(X, verbose=0), wanted) < 3e-3
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(np.mean((wanted - Y) ** 2), rel=3e-3)


@pytest.mark.costly("jax", "tensorflow")
def test_healing_skips_a_batch_that_float32_fails_on_and_blames_no_dtype():
    model = full_range(under("mixed_float16"))
    model.compile("sgd", "mse")
    halfstep.keras.prepare(model, heal=True)
    before = outputs(model)
    with messages.recorded() as caught:
        model.train_on_batch(X, Y * np.nan)
    assert "does not compute in float16" not in str(messages.of_steps(caught))
    assert model.optimizer.status().skipped_steps == 1
    assert_same_bits([outputs(model)], [before])


@pytest.mark.costly("jax")
def test_the_reference_of_a_rescaled_model_is_float32():
    model = full_range(under("mixed_float16"))
    wanted = outputs(under("float32"))
    before = outputs(model)
    with _policies.in_float32(model):
        assert_same_bits([outputs(model)], [wanted])
    report = diagnose(model, (X, Y), "mse")
    assert (report.ok, report.float16_share) == (True, 1.0)
    assert report.float32_loss == pytest.approx(np.mean((wanted - Y) ** 2), rel=1e-6)
    assert 1e-5 < report.gradient_error < 5e-3
    assert_same_bits([outputs(model)], [before])


@pytest.mark.costly("jax")
def test_a_product_that_needs_more_digits_is_found_and_stays_in_float32():
    def make():
        angles = dense(1, "angles")
        sine = layers.Lambda(ops.sin)
        return keras.Sequential([keras.Input((8,)), angles, sine, dense(1, "last")])

    batch = (X / 1e3, Y)
    model = full_range(under("mixed_float16", make))
    report = diagnose(model, batch, "mse")
    assert not report.ok
    assert "needs_digits" in [finding.kind for finding in report.findings]
    assert "angles" in set(report.float32_layers) - set(report.rescaled_layers)
    full_range(repair(model, report))
    after = diagnose(model, batch, "mse")
    assert (after.ok, after.float16_share) == (True, 0.5)


def rescaled_by_plan(model):
    treatments = {"<model>": Treatment.FLOAT32, "norm": Treatment.FLOAT32, "up": Treatment.RESCALED}
    structure = _precision._layers.structure(model)
    return Plan.of(treatments, structure)


def test_a_plan_is_undone_and_float32_overrides_it():
    model = under("mixed_float16")
    config, attributes = model.get_config(), set(vars(model.layers[0]))
    undo = _precision.apply(model, rescaled_by_plan(model))
    assert error(outputs(model), outputs(under("float32"))) < 3e-3
    rescaled = outputs(model)

    undo_override = _precision.apply(model, Plan(("up",)))
    assert share(model) < 0.51
    undo_override()
    assert_same_bits([outputs(model)], [rescaled])

    undo()
    assert np.isnan(outputs(model)).all()
    assert (model.get_config(), set(vars(model.layers[0]))) == (config, attributes)


def test_a_rescaled_block_leaves_the_layers_inside_it_their_own_treatment():
    model = under("mixed_float16", subclassed)
    treatments = {"<model>": Treatment.RESCALED, "up": Treatment.FLOAT32, "norm": Treatment.FLOAT32}
    _precision.apply(model, Plan.of(treatments, _precision._layers.structure(model)))
    assert outputs(model).dtype == "float16"
    assert diagnose(model, X).float16_share == 0.5
    model.compile("sgd", "mse")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


COPIES = {
    "clone": keras.models.clone_model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("make", [sequential, functional, subclassed])
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_copies_are_rescaled_under_any_global_policy(make, policy):
    model = full_range(under("mixed_float16", make))
    keras.config.set_dtype_policy(policy)
    for make_copy in COPIES.values():
        other = make_copy(model)
        other.set_weights(model.get_weights())
        assert_same_bits([outputs(other)], [outputs(model)])


@pytest.mark.costly("jax", "tensorflow")
@pytest.mark.parametrize("make", [sequential, functional, subclassed])
@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_file_resumes_with_its_optimizers_slots(make, compiled_first, tmp_path):
    model = under("mixed_float16", make)
    if compiled_first:
        model.compile("adam", "mse")
    full_range(model)
    if not compiled_first:
        model.compile("adam", "mse")
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.optimizer) is type(model.optimizer)
    assert_same_bits([trained(loaded)], [trained(model)])


def test_layers_with_parts_or_their_own_from_config_load_rescaled(tmp_path):
    def make():
        inputs = keras.Input((2, 4))
        hidden = layers.Bidirectional(layers.GRU(2, unroll=True))(inputs)[:, None]
        return keras.Model(inputs, layers.MultiHeadAttention(1, 2)(hidden, inputs))

    model = full_range(under("mixed_float16", make))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    x = Y.reshape(16, 2, 4)
    assert float16_share(lambda x: loaded(x), [ops.array(x)]) == 1
    assert {layer.compute_dtype for layer in loaded._flatten_layers() if layer.weights} == {
        "float32"
    }


def test_a_treatment_from_a_later_release_is_refused():
    config = full_range(under("float32")).layers[0].get_config()
    config["dtype"]["halfstep"]["version"] = 99
    with pytest.raises(ValueError, match="upgrade halfstep"):
        layers.Dense.from_config(config)


@pytest.mark.costly("jax", "tensorflow")
def test_a_file_of_keras_own_layers_loads_without_halfstep_in_float32(tmp_path):
    model = full_range(under("mixed_float16"))
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    code = (
        "import sys, keras, numpy as np; model = keras.saving.load_model('model.keras');"
        "np.save('y.npy', model.predict(np.load('x.npy'), verbose=0));"
        "assert 'halfstep' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120, cwd=tmp_path)
    assert error(np.load(tmp_path / "y.npy"), outputs(under("float32"))) < 1e-5


def one_layer_and_an_operation():
    inputs = keras.Input((8,), dtype="float32")
    return keras.Model(inputs, dense(1, "only")(inputs) * 2.0)


def by_full_range_beside_float32(model):
    return full_range(repair(model, ["last"]))


def by_a_plan_for_its_only_layer(model):
    _precision.apply(model, Plan.of({"only": Treatment.RESCALED}))
    return model


@pytest.mark.parametrize(
    ("make", "mend"),
    [
        (sequential, full_range),
        (functional, full_range),
        (sequential, by_full_range_beside_float32),
        (one_layer_and_an_operation, by_a_plan_for_its_only_layer),
    ],
)
def test_a_file_of_keras_own_layers_names_no_class_of_halfsteps(make, mend, tmp_path):
    model = mend(under("mixed_float16", make))
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert "halfstep>" not in json.dumps(json.loads(archive.read("config.json")))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert np.isfinite(outputs(model)).all()
    assert_same_bits([outputs(loaded)], [outputs(model)])


@pytest.mark.costly("jax", "tensorflow")
def test_a_model_that_is_quantized_afterwards_stays_rescaled():
    before = under("float32")
    before.quantize("int4")
    after = full_range(under("mixed_float16"))
    after.quantize("int4")
    assert_same_bits([outputs(after)], [outputs(full_range(before))])
    assert after.layers[0].get_config()["dtype"]["halfstep"]["treatment"] == "rescaled"


@pytest.mark.costly
@pytest.mark.parametrize("entry", zoo.ENTRIES, ids=lambda entry: entry.name)
def test_the_zoo_needs_no_loss_scale(entry):
    model = full_range(entry.build())
    for seed, wanted in zip(UNSEEN, entry.wanted(), strict=True):
        assert error(entry.gradient(model, entry.batch(seed), None), wanted) < REPAIRED
    arguments = arguments_of(model, entry.batch(0)[0])
    assert float16_share(both_passes(model, training=True), arguments) > 0.99
    assert_same_bits(model.get_weights(), entry.build().get_weights())
    report = diagnose(model, entry.batch(0), "mse")
    assert (report.ok, report.float16_share) == (True, 1.0)


@pytest.mark.costly
@pytest.mark.backends("jax")  # The weights are those that JAX draws.
def test_a_batch_that_rounding_decides_is_reported():
    """One input of a GELU is 0.03 where others are 400, so eleven bits cannot give its slope."""
    [entry] = [entry for entry in zoo.ENTRIES if entry.name.endswith("large feed-forward")]
    model, reference = entry.build(), entry.reference()
    for weight in [*model.weights, *reference.weights]:
        if weight.path.endswith("attention_output/kernel"):
            weight.assign(weight * (2 / 3) ** 0.5)
        elif weight.path.endswith(("query/kernel", "key/kernel", "value/kernel")):
            weight.assign(weight * (1 / 5) ** 0.5)
    full_range(model)

    def gap(batch):
        return error(entry.gradient(model, batch, None), entry.gradient(reference, batch, None))

    ordinary, unlucky = map(entry.batch, UNSEEN)
    assert gap(ordinary) < REPAIRED < gap(unlucky)
    assert diagnose(model, ordinary, "mse").ok
    assert [finding.kind for finding in diagnose(model, unlucky, "mse").findings] == [
        "needs_digits"
    ]
