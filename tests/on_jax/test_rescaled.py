"""Rescaled products, against float32 and float64, on values that float16 cannot hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.stablehlo import float16_share, multiply_adds

from halfstep import full_range
from halfstep.jax import autocast

ROUNDING = 3e-3


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


X, W = normal(8, 8) * 1e6, normal(8, 8, seed=1) * 1e-9


def assert_close(actual, expected, axis=None, tolerance=ROUNDING):
    """Each array is close as a whole or, given an axis to sum over, in each of its parts."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for ours, theirs in pairs:
        assert np.shape(ours) == np.shape(theirs)
        ours, theirs = np.asarray(ours, "float64"), np.asarray(theirs, "float64")
        error = np.sqrt(np.sum((ours - theirs) ** 2, axis))
        assert np.all(error <= tolerance * np.sqrt(np.sum(theirs**2, axis)))


def both_passes(function):
    def run(cotangent, *args):
        result, pull_back = jax.vjp(function, *args)
        return result, pull_back(cotangent)

    return run


def assert_rescaled(function, *args):
    """Both passes are in float16, and give float32's numbers."""
    cotangent = normal(*jax.eval_shape(function, *args).shape, seed=2) * 1e-12
    ours = both_passes(full_range(function))
    assert float16_share(ours, cotangent, *args) == 1
    assert_close(jax.jit(ours)(cotangent, *args), jax.jit(both_passes(function))(cotangent, *args))


def convolution(padding="SAME", strides=(1, 1), layout=("NHWC", "HWIO", "NHWC"), **options):
    return lambda x, w: jax.lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=layout, **options
    )


PRODUCTS = {
    "dense": (jnp.matmul, (2, 5, 8), (8, 3)),
    "vectors": (jnp.dot, (8,), (8,)),
    "einsum": (
        functools.partial(jnp.einsum, "ikbjc,cjlbk->cbli"),
        (2, 3, 4, 5, 6),
        (6, 5, 7, 4, 3),
    ),
    "strides": (convolution(strides=(2, 1), rhs_dilation=(1, 2)), (2, 6, 7, 3), (3, 2, 3, 4)),
    "groups": (convolution(feature_group_count=2), (3, 5, 5, 4), (3, 3, 2, 6)),
    "depthwise": (convolution(feature_group_count=4), (3, 5, 5, 4), (3, 3, 1, 8)),
    "batch groups": (convolution(batch_group_count=2), (6, 5, 5, 4), (3, 3, 4, 8)),
    "layout": (convolution(layout=("CHNW", "WOHI", "HCWN")), (3, 5, 2, 6), (2, 4, 3, 3)),
    "transposed": (lambda x, w: jax.lax.conv_transpose(x, w, (2,), "SAME"), (2, 5, 3), (3, 3, 4)),
}
QUICK = ("dense", "einsum", "groups", "scan", "custom_vjp", "shard_map", "hessian")


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.costly) for name in names]


@pytest.mark.parametrize("name", cases(PRODUCTS))
def test_each_kind_of_product(name):
    function, left_shape, right_shape = PRODUCTS[name]
    assert_rescaled(function, normal(*left_shape) * 1e9, normal(*right_shape, seed=1) * 1e-11)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.costly
def test_each_member_of_a_map_has_its_own_scale(name, axes):
    function, *shapes = PRODUCTS[name]
    args = []
    for seed, (shape, axis) in enumerate(zip(shapes, axes, strict=True)):
        operand = normal(*shape, seed=seed)
        args.append(operand if axis is None else np.stack([operand * 1e12, operand * 1e-12]))
    actual = jax.jit(jax.vmap(full_range(function), axes))(*args)
    assert_close(list(actual), list(jax.vmap(function, axes)(*args)))


def attend(query, key, value, dtype="float32"):
    operands = [each.astype(dtype) for each in (query, key, value)]
    return jax.nn.dot_product_attention(*operands, is_causal=True)


QUERY = normal(2, 6, 4, 8) * 1e7
KEY = normal(2, 6, 2, 8, seed=1) / 1e7
VALUE = normal(2, 6, 2, 8) * 1e8


def test_attention():
    assert_rescaled(attend, QUERY, KEY, VALUE)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.costly)])
def test_attention_that_was_cast_by_hand(dtype):
    """JAX then names an algorithm for the scores."""
    args = normal(*QUERY.shape, seed=2), QUERY, KEY, VALUE
    ours = both_passes(full_range(functools.partial(attend, dtype=dtype)))
    assert float16_share(ours, *args) == 1
    assert_close(jax.jit(ours)(*args), jax.jit(both_passes(attend))(*args))


def test_autocast_to_float16_leaves_no_bfloat16_in_attention():
    ours = autocast(functools.partial(attend, dtype="bfloat16"))
    assert float16_share(ours, QUERY, KEY, VALUE) == 1


MATMUL = jax.jit(both_passes(full_range(jnp.matmul)))


def in_float64(cotangent, x, w):
    cotangent, x, w = (each.astype("float64") for each in (cotangent, x, w))
    return x @ w, (cotangent @ w.T, x.T @ cotangent)


@pytest.mark.parametrize(
    "sizes",
    [(1e-30, 1, 1e-4), (1e30, 1, 1e6), (1e-2, 5e37, 1e-33), (1, 1e-18, 1e-18), (1, 1e18, 1e18)],
    ids=str,
)
def test_all_of_the_range_of_float32(sizes):
    args = [normal(8, 8, seed=seed) * np.float32(size) for seed, size in enumerate(sizes)]
    assert_close(MATMUL(*args), in_float64(*args))


def test_outliers_that_never_meet_do_not_overflow():
    x, w = np.zeros((2, 8, 8), "float32")
    x[:, 0], w[1] = np.finfo("float32").max, np.finfo("float32").max
    np.testing.assert_array_equal(MATMUL(x * 0, x, w)[0], 0)


@pytest.mark.parametrize(("size", "factor"), [(1e-36, 1e3), (1, 1e30), (1e30, 1e-30)])
def test_a_constant_factor_that_xla_can_fold_into_the_scales(size, factor):
    x = normal(8, 8) * np.float32(size)
    x[0] = 0
    w = normal(8, 8, seed=1)
    actual = jax.jit(full_range(lambda x, w: (x * factor) @ w))(x, w)
    assert_close(actual, x.astype("float64") * factor @ w)


def test_the_loss_scale_changes_no_bit():
    cotangent = normal(8, 8, seed=2)
    _, unscaled = MATMUL(cotangent, X, W)
    _, scaled = MATMUL(cotangent * np.float32(2**30), X, W)
    np.testing.assert_array_equal(np.array(scaled) / 2**30, unscaled)


def test_small_tokens_beside_a_huge_one_stay_exact():
    """As before a norm, the huge token's gradient is tiny, and still counts for the weights."""
    sizes = np.float32([[1e15], [1], [1], [1e-15], [1], [1], [1], [0]])
    cotangent = normal(8, 8, seed=2) / np.where(sizes, sizes, np.float32(1e-30))
    args = cotangent, normal(8, 8) * sizes, normal(8, 8, seed=1)
    assert_close(MATMUL(*args), in_float64(*args), axis=1)


def test_samples_and_channels_of_a_convolution_have_their_own_scales():
    depthwise = PRODUCTS["depthwise"][0]
    sizes = np.float32([1e-9, 1, 1e9, 1])
    x = normal(4, 5, 5, 4) * sizes[:, None, None, None] * sizes
    w = normal(3, 3, 1, 8, seed=1) * np.tile(np.float32([1e-8, 1e8]), 4)
    assert_close(jax.jit(full_range(depthwise))(x, w), depthwise(x, w), axis=(1, 2))


@pytest.mark.parametrize("shapes", [[(0, 4), (4, 3)], [(2, 0), (0, 3)], [(2, 4), (4, 3)]], ids=str)
def test_zeros_and_empty_arrays(shapes):
    x, w = (np.zeros(shape, "float32") for shape in shapes)
    for array in jax.tree.leaves(MATMUL(np.ones_like(x @ w), x, w)):
        np.testing.assert_array_equal(array, 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("position", range(3))
def test_what_is_not_finite_spreads_as_in_float32_and_no_further(bad, position):
    """The rows are long enough for `jnp.max` to drop a NaN."""
    args = [normal(2, 2), normal(2, 100_000) * 1e6, normal(100_000, 2, seed=1)]
    args[position][1, 1] = bad
    actual = jax.tree.leaves(MATMUL(*args))
    for ours, theirs in zip(actual, jax.tree.leaves(in_float64(*args)), strict=True):
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(np.isfinite(ours), finite)
        assert_close(np.asarray(ours)[finite], theirs[finite])


@jax.custom_vjp
def with_vjp(x, w):
    return x @ w


with_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, 3 * saved[0].T @ g))


@jax.custom_jvp
def with_jvp(x, w):
    return x @ w


with_jvp.defjvp(lambda p, t: (with_jvp(*p), 3 * p[0] @ t[1] + t[0] @ p[1]))


def mesh(kind="Auto"):
    return jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType[kind],))


def on_shards(function):
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    return jax.shard_map(function, mesh=mesh(), **specs)


AROUND = {
    "jit": jax.jit,
    "vmap": lambda f: jax.vmap(f, (1, None), 1),
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda h, _: (f(h, w) * 1e9, h), x, length=3)[0],
    "cond": lambda f: lambda x, w: jax.lax.cond(x[0, 0] > 0, f, lambda x, w: x, x, w),
    "remat": jax.checkpoint,
    "shard_map": on_shards,
}
LAYERS = {name: transform(jnp.matmul) for name, transform in AROUND.items()}
LAYERS |= {"custom_jvp": with_jvp, "custom_vjp": with_vjp}


@pytest.mark.parametrize("name", cases(LAYERS))
def test_transformations_inside_it(name):
    assert_rescaled(LAYERS[name], X, W)


@pytest.mark.parametrize("name", cases(AROUND))
def test_transformations_around_it(name):
    ours = both_passes(AROUND[name](full_range(jnp.matmul)))
    assert float16_share(ours, W, X, W) == 1
    assert_close(jax.jit(ours)(W, X, W), jax.jit(both_passes(LAYERS[name]))(W, X, W))


@pytest.mark.parametrize("name", ["vmap", "scan", "shard_map"])
@pytest.mark.costly
def test_without_jit(name):
    ours = both_passes(AROUND[name](full_range(jnp.matmul)))
    assert_close(ours(W, X, W), both_passes(LAYERS[name])(W, X, W))


@pytest.mark.costly
@pytest.mark.parametrize("is_inside", [True, False])
def test_pmap(is_inside):
    def on_devices(function):
        return jax.pmap(function, in_axes=(0, None))

    function = full_range(on_devices(jnp.dot)) if is_inside else on_devices(full_range(jnp.dot))
    args = W.reshape(4, 2, 8), X.reshape(4, 2, 8), W
    assert float16_share(both_passes(function), *args) == 1
    assert_close(both_passes(function)(*args), both_passes(on_devices(jnp.dot))(*args))


@pytest.mark.parametrize("name", ["dots_saveable", "dots_with_no_batch_dims_saveable"])
def test_a_checkpoint_policy_inside_it_still_saves_products(name):
    policy = getattr(jax.checkpoint_policies, name)
    layer = jax.checkpoint(lambda x, w: jnp.sin(x @ w), policy=policy)
    plain_count = multiply_adds(both_passes(layer), W, X, W).total()
    assert multiply_adds(both_passes(full_range(layer)), W, X, W) == {"f16": plain_count}
    assert_rescaled(layer, X, W)


def test_a_while_loop_in_forward_mode():
    def power(x, w):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]

    def forward(function):
        return jax.jit(lambda *args: jax.jvp(function, args, args))

    assert float16_share(forward(full_range(power)), X, W) == 1
    assert_close(forward(full_range(power))(X, W), forward(power)(X, W))


@pytest.mark.parametrize("transform", [autocast, full_range])
def test_a_scan_in_a_custom_jvp_is_transposed(transform):
    @jax.custom_jvp
    def layers(x, w):
        return jax.lax.scan(lambda h, bias: (jnp.tanh(h @ w + bias), None), x, w[:2])[0]

    layers.defjvp(lambda primals, tangents: jax.jvp(layers.fun, primals, tangents))
    args = normal(8, 8, seed=2), normal(8, 8), normal(8, 8, seed=1) / 4
    ours = both_passes(transform(layers))
    assert float16_share(ours, *args) == 1
    assert_close(jax.jit(ours)(*args), both_passes(layers)(*args))


def loss(w, x):
    return jnp.sum(jnp.sin(x @ w * 1e3) ** 2)


def penalty(function):
    return lambda w, x: jnp.sum((jax.grad(function, (0, 1))(w, x)[0] / 1e9) ** 2)


DERIVATIVES = {
    "jacfwd": jax.jacfwd,
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of grad": lambda f: jax.grad(penalty(f), (0, 1)),
    "per example": lambda f: jax.vmap(jax.grad(f), (None, 0)),
    "transposed twice": lambda f: (
        lambda w, x: jax.linear_transpose(jax.vjp(f, w, x)[1], 1.0)((w, x))
    ),
}


@pytest.mark.parametrize("name", cases(DERIVATIVES))
def test_other_derivatives(name):
    x = X.copy()
    x[0] = 0  # Nothing is left of this row in a narrowed copy, and yet it has second derivatives.
    ours = DERIVATIVES[name](full_range(loss))
    assert float16_share(ours, W, x) == 1
    assert_close(jax.jit(ours)(W, x), jax.jit(DERIVATIVES[name](loss))(W, x), tolerance=0.01)


@pytest.mark.parametrize(
    ("name", "kind"), [("dense", "Auto"), ("dense", "Explicit"), ("depthwise", "Auto")]
)
def test_sharded_arrays(name, kind):
    function, left_shape, right_shape = PRODUCTS[name]
    x, w = normal(4, *left_shape[1:]) * 1e9, normal(*right_shape, seed=1)

    def gradients(function):
        return jax.jit(jax.grad(lambda x, w: jnp.sum(function(x, w) ** 2), (0, 1)))

    expected = gradients(function)(x, w)
    with jax.set_mesh(mesh(kind)):
        x, w = jax.device_put(x, jax.P("data")), jax.device_put(w, jax.P())
        actual = gradients(full_range(function))(x, w)
    assert actual[0].sharding.is_equivalent_to(x.sharding, x.ndim)
    assert_close(actual, expected)


def test_a_result_that_is_sharded_unlike_its_operands():
    def function(x, w):
        return jnp.einsum("ij,jk->ik", x, w, out_sharding=jax.P("data"))

    with jax.set_mesh(mesh("Explicit")):
        x, w = jax.device_put(X, jax.P("data")), jax.device_put(W, jax.P(None, "data"))
        actual = jax.jit(both_passes(full_range(function)))(x, x, w)
    assert_close(actual, in_float64(X, X, W))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_that_are_stored_in_half_precision(dtype):
    def gradient(function):
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.sum(function(x, w) ** 2)))

    def dense(x, w):
        return x.astype(w.dtype) @ w.T

    w = jnp.asarray(normal(8, 8, seed=1), dtype)
    ours = gradient(full_range(dense))
    assert float16_share(ours, X, w) == 1
    assert_close(ours(X, w), gradient(dense)(X, w.astype("float32")))


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn"])
@pytest.mark.parametrize(("transform", "size"), [(full_range, 1e6), (autocast, 1)])
def test_a_quantized_weight_that_is_multiplied_as_it_is_stored(dtype, transform, size):
    def gradient(function):
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.sum(function(x, w) ** 2)))

    x = normal(8, 8) * size
    w = jnp.asarray(normal(8, 8, seed=1) * 2).astype(dtype)
    ours = gradient(transform(jax.lax.dot))
    assert float16_share(ours, x, w) == 1
    assert_close(ours(x, w), gradient(jnp.dot)(x, w.astype("float32")))


def test_a_float16_weight_goes_into_its_products_as_it_is():
    dense = full_range(lambda x, w: jnp.sum(x @ w.T.astype(x.dtype)))
    program = jax.jit(jax.value_and_grad(dense)).lower(X, jnp.ones((13, 8), "float16")).as_text()
    assert "13x8xf32" not in program


@pytest.mark.costly
def test_a_loop_saves_float16_operands_for_the_backward_pass():
    def layers(weights, x):
        return jax.lax.scan(lambda h, w: (h @ w, None), x, weights)[0].sum()

    def memory(function):
        shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(64, 32, 32), (4096, 32)]]
        compiled = jax.jit(jax.grad(function)).lower(*shapes).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(full_range(layers)) < 0.7 * memory(layers)
