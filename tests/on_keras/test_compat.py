"""The private parts of Keras that halfstep leans on. A failure here means that Keras moved one."""

import contextlib
import inspect
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.keras_runs import make_model, values
from support.problem import assert_same_bits

from halfstep.keras import _compat, _layers, _stock_layout, prepare

pytestmark = pytest.mark.keras

X = np.ones((2, 4), "float32")
Y = np.ones((2, 1), "float32")


def dtype_of(tensor):
    return keras.backend.standardize_dtype(tensor.dtype)


def compiled():
    model = make_model()
    model.compile("sgd", "mse")
    return model


def test_layers_and_their_variables():
    model = make_model(batchnorm=True, dropout=True)
    dense = model.layers[-1]
    dense.trainable = False
    assert {*_compat.all_layers(model)} >= {model, *model.layers}
    assert _compat.sublayers(model)[-3:] == model.layers
    assert [v.name for v in _compat.layer_state(model)] == ["moving_mean", "moving_variance"]
    assert [v.name for v in _compat.own_weights(dense)] == ["kernel", "bias"]
    assert [x.dtype for x in _compat.input_layers(model)] == ["float32"]


def test_the_global_seed_is_what_unseeded_calls_advance():
    before = _compat.global_seed().numpy().copy()
    keras.random.normal(())
    assert (_compat.global_seed().numpy() != before).any()


def test_building_and_the_methods_that_handle_logs():
    model, owners = make_model(), []

    class Spy(keras.optimizers.SGD):
        def build(self, variables):
            owners.append(_compat.model_being_built())
            super().build(variables)

    model.compile(Spy(), "mse")
    _compat.build_for(model, (np.ones((2, 4), "float32"), np.ones((2, 1), "float32")))
    assert owners == [model]
    assert len(_compat.trained_variables(model.optimizer)) == 2
    assert _compat.loss_tracker(model) is model.metrics[0]
    assert getattr(model, _compat.FLATTEN_LOGS_METHOD)({"loss": 3.0}) == 3.0
    assert getattr(model, _compat.EPOCH_LOGS_METHOD)({"loss": 3.0}) == {"loss": 0.0}


def test_a_step_passes_training_only_to_a_call_that_takes_it():
    class Plain(keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout = layers.Dropout(0.99, seed=1)

        def call(self, x):
            return self.dropout(x)

    assert values([_compat.call_as_a_step_does(Plain(), X, training=True)])[0].all()
    dropping = keras.Sequential([keras.Input((4,)), layers.Dropout(0.99, seed=1)])
    assert not values([_compat.call_as_a_step_does(dropping, X, training=True)])[0].all()


@pytest.mark.backends("jax")
def test_a_value_can_be_taken_out_of_a_differentiation():
    import jax

    def square_by_the_way(x):
        seen = []

        def loss(x):
            seen.append(_compat.jax_primal(x * x))
            return x * x * x

        return jax.grad(loss)(x), seen[0]

    assert square_by_the_way(2.0) == jax.jit(square_by_the_way)(2.0) == (12, 4)


@pytest.mark.backends("tensorflow")
def test_predict_joins_its_batches_in_one_function():
    with _compat.tensorflow_predictions_patch().through(lambda join, batches: batches[0]):
        assert len(make_model().predict(X, batch_size=1, verbose=0)) == 1


@pytest.mark.backends("torch")
def test_evaluation_holds_collectives_in_the_releases_that_wrap_a_model_in_ddp():
    has_collective = "all_reduce" in inspect.getsource(keras.Model.get_metrics_result)
    assert _compat.adds_up_metrics_over_ranks(make_model()) == has_collective


def test_optimizers_are_saved_under_their_public_names():
    assert _compat.portable_config(keras.optimizers.Adam())["module"] == "keras.optimizers"


def test_a_stateful_rnn_keeps_its_state_outside_its_variables():
    rnn = layers.LSTM(3, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(2, 1, 4)), rnn])
    state = _layers.recurrent_state(model)
    assert [variable.shape for variable in state] == [(2, 3), (2, 3)]
    assert not set(map(id, state)) & set(map(id, model.variables))


def test_a_mask_can_be_copied_to_another_tensor():
    masked = layers.Masking()(np.float32([[[1], [0]]]))
    copy = _compat.copy_mask(masked, ops.copy(masked))
    assert values([layers.GlobalAveragePooling1D()(copy)])[0].item() == 1


@pytest.mark.backends("jax")
def test_a_variable_knows_its_sharding():
    import jax

    assert _compat.sharding(keras.Variable(X)) is None
    mesh = keras.distribution.DeviceMesh((2,), ["model"], keras.distribution.list_devices()[:2])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*kernel"] = ("model", None)
    with keras.distribution.ModelParallel(layout_map=layouts).scope():
        kernel = make_model().layers[-1].kernel
    assert _compat.sharding(kernel).spec == jax.P("model", None)


def test_a_policy_can_keep_its_weights_in_another_dtype():
    policy = keras.DTypePolicy("bfloat16")
    _compat.change_policy(policy, "name", "float32", "float16")
    assert (policy.name, policy.compute_dtype) == ("name", "float32")
    assert policy.variable_dtype == "float16"


def test_a_layers_own_policy_is_found_in_a_map():
    policies = keras.dtype_policies.DTypePolicyMap()
    policies["mapped"] = keras.DTypePolicy("float16")
    layer = layers.Dense(1, dtype=policies, name="mapped")
    layer(X)
    assert _compat.own_policy(layer).name == "float16"


def test_a_variables_stored_value_is_not_autocast():
    class Reader(layers.Layer):
        def build(self, shape):
            self.weight = self.add_weight(())

        def call(self, x):
            return self.weight.value, _compat.stored_value(self.weight)

    assert list(map(dtype_of, Reader(dtype="mixed_float16")(X))) == ["float16", "float32"]


def test_the_patch_of_every_layers_init_keeps_its_signature():
    original = inspect.unwrap(keras.Layer.__init__)
    assert inspect.getfullargspec(keras.Layer.__init__) == inspect.getfullargspec(original)


def test_the_dtype_of_a_graphs_input_can_be_changed():
    inputs = keras.Input((1,), dtype="float16")
    model = keras.Model(inputs, layers.Identity(dtype="float32")(inputs))
    [layer] = _compat.input_layers(model)
    _compat.set_input_dtype(layer, "float32")
    assert layer.dtype == "float32"
    assert values([model(np.float32([[1e6]]))])[0].item() == 1e6


@pytest.mark.parametrize("adapted", [False, True])
def test_a_normalization_layer_can_make_its_constants_again(adapted):
    if adapted:
        layer = layers.Normalization(dtype="mixed_float16")
        layer.adapt(np.float32([[-1e3], [1e3]]))
    else:
        layer = layers.Normalization(mean=0.0, variance=1e6, dtype="mixed_float16")
        layer.build((None, 1))
    layer.dtype_policy = "float32"
    _compat.recompute_normalization(layer)
    assert values([layer(np.float32([[2e3]]))])[0].item() == pytest.approx(2)


def test_every_call_of_a_layer_passes_its_patch():
    model = make_model()
    called = []

    def note(call, layer, *args, **kwargs):
        called.append(layer)
        return call(layer, *args, **kwargs)

    with _compat.LAYER_CALL.through(note):
        model(X)
    assert called[0] is model
    assert called[-1] is model.layers[-1]


SEQUENCE = np.ones((1, 4, 2), "float32")
HEADS = np.ones((1, 2, 1, 2), "float32")
PRODUCTS = {
    "matmul": lambda: layers.Dense(1)(X),
    "dot": lambda: ops.dot(ops.array(X), ops.array(X.T)),
    "inner": lambda: ops.inner(ops.array(X), ops.array(X)),
    "tensordot": lambda: ops.tensordot(ops.array(X), ops.array(X)),
    "einsum": lambda: layers.EinsumDense("ab,bc->ac", 1)(X),
    "conv": lambda: layers.Conv1D(1, 2)(SEQUENCE),
    "conv_transpose": lambda: layers.Conv1DTranspose(1, 2)(SEQUENCE),
    "depthwise_conv": lambda: layers.DepthwiseConv1D(2)(SEQUENCE),
    "separable_conv": lambda: layers.SeparableConv1D(1, 2)(SEQUENCE),
    "dot_product_attention": lambda: ops.dot_product_attention(HEADS, HEADS, HEADS),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_product_passes_its_patch(name):
    patches = _compat.product_patches()
    assert patches.keys() == PRODUCTS.keys()
    calls = []

    def note(product, *args, **kwargs):
        calls.append(name)
        return product(*args, **kwargs)

    with patches[name].through(note):
        PRODUCTS[name]()
    assert calls


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_fused_recurrence_passes_its_patch_and_can_decline(kind):
    calls = []

    def decline(recurrence, *args, **kwargs):
        calls.append(recurrence)
        raise NotImplementedError

    with contextlib.ExitStack() as undo:
        for patch in _compat.recurrence_patches():
            undo.enter_context(patch.through(decline))
        assert kind(3)(SEQUENCE).shape == (1, 3)
    assert calls


def test_a_custom_gradient_passes_its_patch():
    with _compat.custom_gradient_patch().through(lambda original, function: "patched"):
        assert ops.custom_gradient(abs) == "patched"


@pytest.mark.backends("torch")
def test_pytorch_can_record_a_convolution_without_computing_it():
    import torch

    inputs = torch.ones(1, 1, 3, requires_grad=True)
    with torch.profiler.profile() as profile, _compat.torch_convolutions_skipped():
        outputs = torch.conv1d(inputs, torch.ones(1, 1, 2))
    assert not [event for event in profile.events() if "conv2d" in event.name]
    [gradient] = torch.autograd.grad(outputs, inputs, torch.ones(1, 1, 2))
    assert gradient.tolist() == [[[1, 2, 1]]]


@pytest.mark.parametrize("name", ["normal", "truncated_normal", "uniform"])
def test_noise_can_be_drawn_in_float32(name):
    draw = getattr(keras.random, name)
    with _compat.random_in_float32():
        noise = draw((64,), dtype="float16", seed=1)
    expected = ops.cast(draw((64,), dtype="float32", seed=1), "float16")
    assert_same_bits(values([noise]), values([expected]))


def test_dropout_masks_can_be_drawn_in_float32():
    def dropped(dtype):
        return values([layers.Dropout(0.5, seed=1, dtype=dtype)(np.ones(64), training=True)])[0]

    with _compat.random_in_float32():
        half = dropped("float16")
    assert_same_bits([half], [dropped("float32").astype("float16")])


def test_casts_to_half_precision_can_be_made_to_give_float32():
    x = ops.array(X)
    with _compat.casts_to_float32():
        assert dtype_of(ops.cast(x, "float16")) == "float32"
    assert dtype_of(ops.cast(x, "float16")) == "float16"


def test_losses_are_computed_as_compile_and_fit_would():
    class WithoutTraining(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return ops.sum(y_pred)

    model = WithoutTraining([layers.Identity()])
    assert float(_compat.compute_loss(model, X, Y, ops.array(X), None, training=True)) == 8
    assert float(_compat.loss_object("mse")(Y, 3 * Y)) == 4


@pytest.mark.backends("torch")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_model_says_whether_torch_compiles_it(jit_compile):
    model = make_model()
    model.compile("sgd", "mse", jit_compile=jit_compile)
    assert _compat.uses_torch_compile(model) == jit_compile


@pytest.mark.backends("jax")
def test_on_jax_the_values_can_be_taken_out_of_the_variables_and_synced_back():
    model = compiled()
    _compat.build_for(model, (X, Y))
    _compat.require(model, _compat.NEEDED_OF_A_MODEL_ON_JAX)
    weights = model.get_weights()
    flags = dict.fromkeys((*_compat.JAX_STATE_GROUPS, _compat.JAX_PURGE_FLAG), True)
    state = getattr(model, _compat.GET_JAX_STATE_METHOD)(**flags)
    _compat.set_jax_state(model, dict(zip(_compat.JAX_STATE_GROUPS, state, strict=True)))
    _compat.update_jax_state(model, [[value + 1 for value in group] for group in state])
    _compat.mark_jax_variables_stale(model)
    model.jax_state_sync()
    assert_same_bits(model.get_weights(), [weight + 1 for weight in weights])
    assert int(model.optimizer.iterations) == 1
    assert values(model.metrics_variables) == [1, 1]


@pytest.mark.backends("jax")
def test_a_value_from_an_inner_trace_can_be_told_from_one_of_this_trace():
    import jax

    @jax.jit
    def step(x):
        inner = []
        jax.jit(inner.append)(x)
        assert _compat.are_of_one_trace(x * 2, x)
        assert not _compat.are_of_one_trace(inner[0], x)

    step(1.0)


@pytest.mark.parametrize("name", _compat.NEEDED_OF_A_MODEL + _compat.NEEDED_OF_A_MODEL_ON_JAX)
@pytest.mark.backends("jax")
def test_prepare_refuses_a_model_that_lacks_a_private_attribute_and_leaves_it_alone(name):
    class Lacking(keras.Sequential):
        def __getattribute__(self, wanted):
            if wanted == name:
                raise AttributeError(wanted)
            return super().__getattribute__(wanted)

    model = Lacking([make_model()])
    model.compile("sgd", "mse")
    with pytest.raises(RuntimeError, match=rf"`Model\.{name}`.*Upgrade halfstep"):
        prepare(model)
    assert isinstance(model.optimizer, keras.optimizers.SGD)
    assert "fit" not in vars(model)


def test_the_stock_wrapper_has_its_variables_in_the_order_that_files_rely_on():
    stock = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    stock.build(make_model().trainable_variables)
    own = _stock_layout.scaler_part([*stock.variables, "floats", "ints"])
    assert own.calm is stock.step_counter
    assert own.scale is stock.dynamic_scale
    assert list(map(id, stock.variables[4:])) == list(map(id, stock.inner_optimizer.variables))


def test_the_optimizer_in_the_compile_config_can_be_replaced():
    model = compiled()
    _compat.save_with(model, keras.optimizers.Lion())
    assert model.get_compile_config()["optimizer"]["class_name"] == "Lion"


def test_a_layer_knows_when_it_is_serialized_however_deep_the_call():
    def ask(layer, depth):
        return ask(layer, depth - 1) if depth else _compat.is_being_serialized(layer)

    class Asking(layers.Layer):
        def get_config(self):
            return {"answers": [ask(self, depth) for depth in range(3)]}

    class Holder(layers.Layer):
        def get_config(self):
            return layer.get_config()

    layer = Asking()
    assert keras.saving.serialize_keras_object(layer)["config"] == {"answers": [True] * 3}
    assert layer.get_config() == {"answers": [False] * 3}
    assert keras.saving.serialize_keras_object(Holder())["config"] == {"answers": [False] * 3}


def test_a_layer_can_change_its_class_and_still_be_serialized_as_the_old_one():
    class Subclass(layers.Dense):
        pass

    layer = layers.Dense(1)
    expected = keras.saving.serialize_keras_object(layer)
    _compat.set_class(layer, Subclass)
    assert dtype_of(layer(X)) == "float32"
    view = _compat.view_as(layer, layers.Dense)
    assert keras.saving.serialize_keras_object(view).items() >= expected.items()


@pytest.mark.backends("jax")
def test_importing_halfstep_imports_nothing_private_from_keras():
    code = """
import builtins, keras
real_import = builtins.__import__
def checked_import(name, importer=None, *args, **kwargs):
    is_ours = (importer or {}).get("__name__", "").startswith("halfstep")
    assert not (is_ours and name.startswith("keras.src")), name
    return real_import(name, importer, *args, **kwargs)
builtins.__import__ = checked_import
import halfstep.keras
assert not halfstep.keras._compat._patches
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
