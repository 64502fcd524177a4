"""Each kind of product in a rescaled layer, against float32 and float64, in both passes."""

import concurrent.futures
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.keras_products import (
    BACKEND,
    arguments_of,
    both_passes,
    error,
    evaluate,
    float16_share,
    gradients,
)
from support.problem import assert_same_bits
from support.versions import at_least

import halfstep
from halfstep.keras import _products

pytestmark = pytest.mark.keras

ROUNDING = 3e-3  # A few times what rounding the operands and the result to float16 costs.


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
    _products._told.clear()


class Calls(layers.Layer):
    """A user's own layer, which calls `keras.ops`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.built = True

    def call(self, *inputs):
        return self.function(*inputs)


def normal(*shapes, size=1.0):
    rng = np.random.default_rng(0)
    return [np.asarray(size * rng.normal(size=shape), "float32") for shape in shapes]


def assert_rescaled(layer, inputs, upstream_size=1e-12, tolerance=ROUNDING, **options):
    """Its output and gradients are float32's, and all its products are float16."""
    output = layer(*map(ops.array, inputs), **options)
    [upstream] = normal(output.shape, size=upstream_size)
    arguments = arguments_of(layer, *inputs)
    wanted = evaluate(both_passes(layer, upstream, **options), arguments)
    halfstep.full_range(layer)
    found = evaluate(both_passes(layer, upstream, **options), arguments)
    errors = [error(*pair) for pair in zip(found, wanted, strict=True)]
    assert np.max(errors) < tolerance
    assert float16_share(both_passes(layer, upstream, **options), arguments) == 1


def einsum(subscripts):
    return lambda *operands: ops.einsum(subscripts, *operands)


COSTLY = pytest.mark.costly("jax", "tensorflow")
NEW_ON_PYTORCH = pytest.mark.skipif(
    BACKEND == "torch" and not at_least("keras", "3.16"),
    reason="Keras itself raises for these arguments on PyTorch",
)
NEW_ON_TENSORFLOW = pytest.mark.skipif(
    BACKEND == "tensorflow" and not at_least("keras", "3.16"),
    reason="Keras itself raises for this in float16 on TensorFlow",
)


def costly(*case):
    return pytest.param(*case, marks=COSTLY)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (ops.matmul, [(2, 1, 3, 4), (5, 4, 6)]),
        costly(ops.matmul, [(4,), (2, 4, 3)]),
        (lambda a, b: a @ b, [(2, 3, 4), (4, 5)]),
        costly(ops.dot, [(2, 3, 4), (4, 6)]),
        pytest.param(ops.dot, [(2, 3, 4), (5, 4, 6)], marks=[COSTLY, NEW_ON_PYTORCH]),
        costly(ops.inner, [(2, 4), (3, 4)]),
        (lambda a, b: ops.tensordot(a, b, ([0, -1], [1, 0])), [(2, 3, 4), (4, 2, 5)]),
        costly(lambda a, b: ops.tensordot(a, b), [(2, 3, 4), (3, 4, 5)]),
        (einsum("btkgh,bskh->bkgts"), [(2, 3, 2, 2, 4), (2, 5, 2, 4)]),
        costly(einsum("...ab, bc"), [(2, 3, 4), (4, 5)]),
        costly(einsum("iij,jkl->ki"), [(3, 3, 4), (4, 5, 2)]),
        (einsum("ab,cd,bc->ad"), [(2, 3), (4, 5), (3, 4)]),
    ],
)
def test_the_products_of_keras_ops(function, shapes):
    assert_rescaled(Calls(function), normal(*shapes, size=1e6))


LAYERS = {
    "Dense": (lambda: layers.Dense(5), (2, 3, 4)),
    "EinsumDense": (lambda: layers.EinsumDense("abc,cde->abde", (3, 2, 4)), (2, 3, 4)),
    "Conv2D": (lambda: layers.Conv2D(4, 3, 2, "same"), (2, 6, 6, 3)),
    "Conv2DTranspose": (lambda: layers.Conv2DTranspose(4, 3, 2), (2, 3, 3, 2)),
    "SeparableConv1D": (lambda: layers.SeparableConv1D(4, 3, depth_multiplier=2), (2, 6, 3)),
}
MORE_LAYERS = {
    "Dense with LoRA": (lambda: layers.Dense(5, lora_rank=2), (3, 4)),
    "causal Conv1D": (lambda: layers.Conv1D(4, 2, padding="causal", dilation_rate=2), (2, 6, 3)),
    "pointwise Conv2D": (lambda: layers.Conv2D(4, 1), (2, 3, 3, 5)),
    "grouped Conv2D": (lambda: layers.Conv2D(6, 2, groups=2), (2, 4, 4, 4)),
    "Conv3D": (lambda: layers.Conv3D(2, 2), (2, 3, 3, 3, 2)),
    "channels first": (lambda: layers.Conv2D(4, 2, data_format="channels_first"), (2, 3, 4, 5)),
    "DepthwiseConv2D": (lambda: layers.DepthwiseConv2D(2, depth_multiplier=2), (2, 4, 4, 3)),
    "TimeDistributed": (lambda: layers.TimeDistributed(layers.Dense(3)), (2, 3, 4)),
}


def costly_layer(name):
    marks = [COSTLY, NEW_ON_TENSORFLOW] if name == "channels first" else [COSTLY]
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [*LAYERS, *map(costly_layer, MORE_LAYERS)])
def test_the_layers_of_keras(name):
    make, shape = (LAYERS | MORE_LAYERS)[name]
    layer = make()
    layer.build(shape)
    layer.set_weights(normal(*(weight.shape for weight in layer.weights), size=300))
    assert_rescaled(layer, normal(shape, size=1e6))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(4),
        costly(lambda: layers.Bidirectional(layers.GRU(4, return_sequences=True))),
        costly(lambda: layers.SimpleRNN(4)),
    ],
)
def test_recurrent_cells(make):
    layer = make()
    layer.build((2, 3, 5))
    weights = zip(layer.weights, layer.get_weights(), strict=True)
    layer.set_weights([value * (1e-6 if w.name == "kernel" else 1) for w, value in weights])
    assert_rescaled(layer, normal((2, 3, 5), size=1e6), tolerance=2 * ROUNDING)


@pytest.mark.costly
def test_a_convolution_inside_a_loop():
    assert_rescaled(layers.ConvLSTM1D(2, 2), normal((2, 3, 4, 2)), tolerance=2 * ROUNDING)


class Projection(layers.Layer):
    """It multiplies with the operator, which goes to the backend's tensors."""

    def build(self, shape):
        self.before = self.add_weight((4, shape[0]))
        self.after = self.add_weight((shape[1], 4))

    def call(self, x):
        return self.before @ x @ self.after


def test_the_operator_with_a_weight_on_either_side():
    assert_rescaled(Projection(), normal((3, 5), size=1e9))


def test_the_operator_is_rescaled_and_counted_in_an_eager_call_and_nowhere_else():
    left, right = ops.array(LEFT * 1e9), ops.array(RIGHT)
    wanted = np.float64(LEFT * 1e9) @ RIGHT
    layer = halfstep.full_range(Calls(lambda x: x @ right))
    assert 1e-5 < error(ops.convert_to_numpy(layer(left)), wanted) < ROUNDING
    assert error(ops.convert_to_numpy(left @ right), wanted) < 1e-6

    model = keras.Sequential([layer, layers.Dense(64, dtype="float32")])
    assert halfstep.diagnose(model, LEFT).float16_share == 0.5


@pytest.mark.backends("jax")
def test_the_operator_inside_a_function_of_the_backends_keeps_its_digits():
    import jax.numpy as jnp

    layer = halfstep.full_range(Calls(lambda x: jnp.linalg.matrix_power(x, 3)))
    square = LEFT[:, :6]
    assert error(layer(square), np.linalg.matrix_power(np.float64(square), 3)) < 1e-6


@pytest.mark.backends("jax", "tensorflow")
def test_the_operator_with_a_numpy_array_on_its_left():
    assert_rescaled(Calls(lambda x: LEFT @ x), [RIGHT * 1e9])


@pytest.mark.parametrize("dtype", ["int32", costly("bool")])
def test_integers_times_floats(dtype):
    counts = np.abs(LEFT * 2).astype("int32").astype(dtype)
    assert_rescaled(Calls(lambda x, counts: ops.matmul(counts, x)), [RIGHT * 1e9, counts])


def test_a_tied_embedding():
    class Tied(layers.Layer):
        def __init__(self):
            super().__init__()
            self.embedding = layers.ReversibleEmbedding(7, 4)

        def call(self, ids):
            return self.embedding(self.embedding(ids) * 1e9, reverse=True)

    assert_rescaled(Tied(), [np.int32([[1, 5, 2]])])


MASK = np.random.default_rng(0).random((2, 1, 3, 5)) < 0.7


@pytest.mark.parametrize(
    ("key_heads", "options"),
    [
        pytest.param(2, {"mask": MASK}, marks=[NEW_ON_PYTORCH, NEW_ON_TENSORFLOW]),
        costly(4, {"mask": MASK}),
        costly(4, {"is_causal": True, "scale": 0.3}),
        pytest.param(
            1, {}, marks=[pytest.mark.backends("jax", "torch"), pytest.mark.costly("jax")]
        ),
        pytest.param(4, {"bias": normal((2, 4, 3, 5))[0]}, marks=[COSTLY, NEW_ON_PYTORCH]),
    ],
)
def test_fused_attention(key_heads, options):
    query, key, value = normal((2, 3, 4, 6), (2, 5, key_heads, 6), (2, 5, key_heads, 6))
    layer = Calls(lambda *inputs: ops.dot_product_attention(*inputs, **options))
    assert_rescaled(layer, [query * 1e7, key * 1e-7, value * 1e9])


@pytest.mark.costly("jax", "tensorflow")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_multi_head_attention(dropout):
    layer = layers.MultiHeadAttention(2, 4, dropout=dropout, use_bias=False)
    query, value = normal((2, 3, 8), (2, 3, 8))
    assert_rescaled(layer, [query * 1e-8, value * 1e8], use_causal_mask=True)


def multiplied(left, right, upstream):
    """The rescaled product and both its gradients, and the same in float64."""
    layer = halfstep.full_range(Calls(ops.matmul))

    def run(left, right, upstream):
        found = gradients(lambda *pair: ops.sum(layer(*pair) * upstream), [left, right])
        return [layer(left, right), *found]

    tensors = [ops.array(np.float32(x)) for x in (left, right, upstream)]
    found = [np.float64(ops.convert_to_numpy(x)) for x in run(*tensors)]
    left, right, upstream = (np.float64(np.float32(x)) for x in (left, right, upstream))
    with np.errstate(invalid="ignore"):
        return found, [left @ right, upstream @ right.T, left.T @ upstream]


LEFT, RIGHT, UPSTREAM = normal((6, 64), (64, 5), (6, 5))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1e-30),
        (1, 1, 1e30),
        (7e37, 1e-30, 1e-3),
        (1e-30, 7e37, 1e-3),
        (1e-9, 1e-9, 7e37),
        (1e-35, 1e30, 1e3),
        (1e30, 1e-35, 1e3),
    ],
)
def test_all_of_float32s_range(sizes):
    operands = [x * size for x, size in zip((LEFT, RIGHT, UPSTREAM), sizes, strict=True)]
    for found, wanted in zip(*multiplied(*operands), strict=True):
        assert error(found, wanted) < ROUNDING


def test_a_loss_scale_changes_no_bit():
    (_, *plain), _ = multiplied(LEFT, RIGHT, UPSTREAM)
    (_, *scaled), _ = multiplied(LEFT, RIGHT, UPSTREAM * 2.0**30)
    assert_same_bits([gradient * 2.0**30 for gradient in plain], scaled)


@pytest.mark.parametrize("length", [64, 70_000])
def test_terms_that_all_add_up_do_not_overflow(length):
    almost_two = np.nextafter(np.float32(2), 0)
    left, right = np.full((6, length), almost_two), np.full((length, 5), almost_two)
    for found, wanted in zip(*multiplied(left, right, np.full((6, 5), almost_two)), strict=True):
        assert error(found, wanted) < ROUNDING


def test_small_rows_and_columns_beside_a_huge_entry_stay_exact():
    left, right = LEFT.copy(), RIGHT.copy()
    left[0, 0] = 1e20
    right[:, 0] *= 1e15
    found, wanted = multiplied(left, right, UPSTREAM)
    assert error(found[0][1:, 1:], wanted[0][1:, 1:]) < ROUNDING
    assert error(found[0][0], wanted[0][0]) < ROUNDING
    assert error(found[2][1:], wanted[2][1:]) < ROUNDING


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: layers.Dense(8), (512, 8)), costly(lambda: layers.Conv1D(8, 2), (16, 5, 8))],
)
def test_a_huge_token_with_a_tiny_gradient_counts_in_the_kernels_gradient(make, shape):
    model = keras.Sequential([make(), layers.LayerNormalization()])
    [x] = normal(shape)
    x[::2] *= 1e10
    assert_rescaled(model, [x])


def test_an_outlier_in_the_upstream_gradient_leaves_the_other_columns_exact():
    upstream = UPSTREAM.copy()
    upstream[0, 0] = 1e20
    found, wanted = multiplied(LEFT, RIGHT, upstream)
    assert error(found[2][:, 1:], wanted[2][:, 1:]) < ROUNDING


def test_tokens_and_columns_that_have_no_gradient():
    left, upstream = LEFT.copy(), UPSTREAM.copy()
    left[0] *= 1e15
    upstream[0] = 0
    upstream[:, 0] = 0
    found, wanted = multiplied(left, RIGHT, upstream)
    assert error(found[2], wanted[2]) < ROUNDING


@pytest.mark.backends("jax", "tensorflow")
@pytest.mark.costly("tensorflow")
@pytest.mark.parametrize("size", [0.0, 1e-37])
def test_a_constant_factor_and_padding_under_xla(size):
    left, right, upstream = LEFT.copy(), RIGHT.copy(), UPSTREAM.copy()
    left[0] *= size
    right[:, 0] *= size
    upstream[1] *= size
    layer = Calls(lambda left, right: 1e4 * ops.matmul(1e4 * left, 1e4 * right))

    def compiled():
        def run(left, right, upstream):
            return both_passes(layer, upstream)(left, right)

        if BACKEND == "jax":
            return run  # `evaluate` compiles it.
        import tensorflow as tf

        return tf.function(run, autograph=False, jit_compile=True)

    arguments = [ops.array(x) for x in (left, right, upstream)]
    wanted = evaluate(compiled(), arguments)
    halfstep.full_range(layer)
    found = evaluate(compiled(), arguments)
    assert np.max([error(*pair) for pair in zip(found, wanted, strict=True)]) < ROUNDING


def test_zeros_and_empty_tensors():
    found, _ = multiplied(0 * LEFT, 0 * RIGHT, 0 * UPSTREAM)
    assert not any(each.any() for each in found)
    for rows, inner in [(0, 64), (6, 0)]:
        assert_same_bits(*multiplied(LEFT[:rows, :inner], RIGHT[:inner], UPSTREAM[:rows]))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("index", range(3))
def test_nan_and_inf_come_out_where_float32_has_them(bad, index):
    operands = [LEFT.copy(), RIGHT.copy(), UPSTREAM.copy()]
    operands[index][1, 2] = bad
    for found, wanted in zip(*multiplied(*operands), strict=True):
        is_finite = np.isfinite(wanted)
        assert (np.isfinite(found) == is_finite).all()
        assert error(found[is_finite], wanted[is_finite]) < ROUNDING


def test_an_implicit_result_has_the_order_that_the_backend_gives_it():
    wanted = ops.convert_to_numpy(ops.einsum("cb,ba", LEFT, RIGHT))
    found = halfstep.full_range(Calls(einsum("cb,ba")))(LEFT, RIGHT)
    assert error(ops.convert_to_numpy(found), wanted) < ROUNDING


def test_positions_times_frequencies_and_integers_keep_their_digits():
    positions, frequencies = np.float32([[4097, 70001]]), np.float32([0.999, 0.31])
    outer = halfstep.full_range(Calls(einsum("bi,j->bij")))(positions, frequencies)
    assert error(ops.convert_to_numpy(outer), positions[..., None] * frequencies) < 1e-7
    dense = layers.Dense(2, use_bias=False)
    dense.build((2, 1))
    dense.set_weights([frequencies[None]])
    learned = halfstep.full_range(dense)(positions.T)
    assert error(ops.convert_to_numpy(learned), positions.T * frequencies) < 1e-7
    whole = halfstep.full_range(Calls(ops.matmul))(np.int32([[4097, 1]]), np.int32([[3], [1]]))
    assert ops.convert_to_numpy(whole).tolist() == [[12292]]


@pytest.mark.parametrize(
    ("make", "shape"), [(lambda: layers.Dense(4), (3, 5)), costly(*LAYERS["Conv2D"])]
)
def test_a_gradient_penalty(make, shape):
    layer = make()
    layer.build(shape)
    [x] = normal(shape, size=1e5)

    def penalty(kernel, x):
        with keras.StatelessScope([(layer.kernel, kernel)]):
            [slope] = gradients(lambda x: ops.sum(ops.square(layer(x))), [x])
        return ops.sum(ops.square(slope))

    arguments = [ops.array(layer.kernel.numpy()), ops.array(x)]
    wanted = evaluate(lambda *values: gradients(penalty, values), arguments)
    halfstep.full_range(layer)
    found = evaluate(lambda *values: gradients(penalty, values), arguments)
    assert np.max([error(*pair) for pair in zip(found, wanted, strict=True)]) < ROUNDING
    assert float16_share(lambda *values: gradients(penalty, values), arguments) == 1


def test_a_function_that_is_recomputed_or_has_its_own_gradient():
    def with_own_gradient(left, right):
        def gradient(*args, upstream=None):
            upstream = args[0] if upstream is None else upstream
            for_left = ops.matmul(upstream, ops.transpose(right))
            return for_left, ops.matmul(ops.transpose(left), upstream)

        return ops.matmul(left, right), gradient

    def function(left, right):
        recomputed = keras.remat(lambda a, b: ops.square(ops.matmul(a, b)))(left, right)
        return recomputed + 1e12 * ops.custom_gradient(with_own_gradient)(left, right)

    assert_rescaled(Calls(function), normal((3, 4), (4, 5), size=1e6))


@pytest.mark.backends("jax", "torch")
def test_a_layer_that_keras_recomputes():
    with keras.RematScope("full"):
        layer = layers.Dense(4, "softsign")
    assert_rescaled(layer, normal((3, 5)), tolerance=2 * ROUNDING)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, costly(True)])
def test_sizes_that_are_unknown_in_a_graph(jit_compile):
    import tensorflow as tf

    def function(left, right, kernel):
        scores = ops.conv(ops.matmul(left, right), kernel)[:, :, None]
        return ops.dot_product_attention(scores * 1e-12, scores * 1e-12, scores, is_causal=True)

    layer = Calls(function)
    signature = [tf.TensorSpec(shape) for shape in ([None] * 3, [None, None, 4], [2, 4, 3])]
    left, right, kernel = normal((2, 5, 3), (1, 3, 4), (2, 4, 3))
    arguments = [ops.array(x) for x in (left * 1e6, right * 1e6, kernel)]
    wanted = evaluate(both_passes(layer), arguments)
    halfstep.full_range(layer)
    run = tf.function(both_passes(layer), signature, autograph=False, jit_compile=jit_compile)
    found = evaluate(run, arguments)
    assert np.max([error(*pair) for pair in zip(found, wanted, strict=True)]) < 3 * ROUNDING


def test_a_symbolic_call_keeps_unknown_sizes():
    layer = halfstep.full_range(Calls(lambda x: ops.matmul(x, ops.swapaxes(x, 1, 2))))
    output = layer(keras.Input((None, 4)))
    assert (output.shape, output.dtype) == ((None, None, None), "float32")


def test_other_threads_multiply_as_they_are_written():
    def exact_here():
        return error(ops.convert_to_numpy(ops.matmul(LEFT, RIGHT)), np.float64(LEFT) @ RIGHT) < 1e-6

    seen = []

    def function(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.extend([pool.submit(exact_here).result(timeout=60), exact_here()])
        return x

    layer = halfstep.full_range(Calls(function))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(layer, LEFT).result(timeout=60)
    assert seen == [True, False]
    assert exact_here()


@pytest.mark.backends("torch")
def test_no_float32_copy_of_a_narrow_weight_waits_for_the_backward_pass():
    import torch

    layer = layers.Dense(5, dtype="float16")
    layer.build((6, 64))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        halfstep.full_range(layer)(LEFT)
    assert [x.dtype for x in saved if x.shape == (64, 5)] == [torch.float16]


def told(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
        function()
    return [str(each.message) for each in caught if "halfstep" in str(each.message)]


def test_an_einsum_that_backends_read_differently_is_told_once():
    layer = halfstep.full_range(Calls(einsum("cb,ba")))
    [message] = told(lambda: layer(LEFT, RIGHT))
    assert "`->`" in message


def test_a_product_inside_a_vectorized_map_keeps_its_gradients():
    layer = Calls(lambda rows, right: ops.vectorized_map(lambda row: row @ right, rows))
    arguments = [ops.array(x) for x in normal((3, 2, 4), (4, 5))]
    wanted = evaluate(both_passes(layer, 1e-12), arguments)
    halfstep.full_range(layer)
    messages = told(lambda: layer(*arguments))
    found = evaluate(both_passes(layer, 1e-12), arguments)
    assert np.max([error(*pair) for pair in zip(found, wanted, strict=True)]) < ROUNDING
    assert len(messages) == (1 if BACKEND == "tensorflow" else 0)


@pytest.mark.backends("tensorflow")
@pytest.mark.costly
def test_the_gradient_of_a_jacobian():
    import tensorflow as tf

    layer = layers.Dense(4, "tanh")
    layer.build((3, 5))
    [x] = map(ops.array, normal((3, 5)))

    def gradient():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer(x)
            penalty = 1e-12 * ops.sum(ops.square(inner.batch_jacobian(y, x)))
        return outer.gradient(penalty, layer.kernel)

    wanted = gradient()
    halfstep.full_range(layer)
    assert error(gradient(), wanted) < ROUNDING


@pytest.mark.backends("torch")
def test_a_fused_recurrence_runs_in_float32_is_counted_and_is_told_once():
    recurrence = layers.LSTM(4, use_cudnn=True)
    model = keras.Sequential([keras.Input((3, 4)), recurrence, layers.Dense(96)])
    [x] = normal((2, 3, 4))
    try:
        model(x)
    except ValueError:
        pytest.skip("This Keras has no fused recurrence on the CPU.")
    assert halfstep.diagnose(halfstep.full_range(model), x).float16_share == 0.5
    [message] = told(lambda: model(x))
    assert "fused recurrence runs in float32" in message


@pytest.mark.backends("jax", "torch")
def test_a_wrapped_model_of_the_backend_runs_in_float32_and_is_told_once():
    if BACKEND == "jax":
        import jax.numpy as jnp

        def project(params, inputs):
            return jnp.dot(inputs, params)

        layer = layers.JaxLayer(project, params=jnp.array(RIGHT))
    else:
        import torch

        linear = torch.nn.Linear(64, 5, bias=False)
        linear.weight.data = torch.tensor(RIGHT.T)
        layer = layers.TorchModuleWrapper(linear)
    x = ops.array(LEFT * 1e9)
    layer(x)
    halfstep.full_range(layer)
    [message] = told(lambda: layer(x))
    assert "written for the backend" in message
    assert error(ops.convert_to_numpy(layer(x)), np.float64(LEFT * 1e9) @ RIGHT) < 1e-6


@pytest.mark.backends("jax", "tensorflow")
def test_a_sparse_input_runs_in_float32_and_is_told_once():
    if BACKEND == "jax":
        from jax.experimental.sparse import BCOO

        sparse = BCOO.fromdense(LEFT)
    else:
        import tensorflow as tf

        sparse = tf.sparse.from_dense(LEFT)
    layer = halfstep.full_range(Calls(ops.matmul))
    [message] = told(lambda: layer(sparse, RIGHT))
    assert "sparse" in message
    assert error(layer(sparse, RIGHT), np.float64(LEFT) @ RIGHT) < 1e-6


@pytest.mark.costly("jax")
@pytest.mark.parametrize("mode", ["int8", "int4", "float8"])
def test_quantized_layers(mode, tmp_path):
    def make(policy):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((64,))
        model = keras.Model(inputs, layers.Dense(8, dtype=policy)(inputs))
        model.quantize(mode)
        return model

    wanted = ops.convert_to_numpy(make("float32")(LEFT * 1e6))
    model = make("mixed_bfloat16")
    dtypes = [weight.dtype for weight in model.weights]
    halfstep.full_range(model).save(tmp_path / "model.keras")
    assert len(told(lambda: model(LEFT))) <= (mode != "float8")
    found = ops.convert_to_numpy(model(LEFT * 1e6))
    assert error(found, wanted) < 2 * ROUNDING
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same_bits([ops.convert_to_numpy(loaded(LEFT * 1e6))], [found])
    assert [weight.dtype for weight in loaded.weights] == dtypes
