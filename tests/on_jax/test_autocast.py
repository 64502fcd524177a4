"""`autocast`, against the float32 function."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from support import flax_models

from halfstep import Fixed
from halfstep.jax import Trainer, _operations, autocast, loss_scaled, value_and_grad

W, X = (jax.random.normal(jax.random.key(i), (8, 8)) / 3 for i in range(2))


def product_dtypes(function, *args):
    eqns = _operations.everywhere_in(jax.make_jaxpr(function)(*args).jaxpr)
    products = (e for e in eqns if e.primitive.name in ("dot_general", "conv_general_dilated"))
    return {v.aval.dtype.name for eqn in products for v in eqn.invars}


def distance(actual, expected):
    actual, expected = (ravel_pytree(tree)[0] for tree in (actual, expected))
    return float(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected))


def assert_mixed(loss, *args, dtype="float16", tolerance=0.01):
    mixed = jax.value_and_grad(lambda *a: autocast(loss, dtype=dtype)(*a) * 256)
    (value, grads), expected = jax.jit(mixed)(*args), jax.jit(jax.grad(loss))(*args)
    assert product_dtypes(mixed, *args) == {dtype}
    assert value.dtype == jnp.float32
    assert 0 < distance(jax.tree.map(lambda g: g / 256, grads), expected) < tolerance


@pytest.mark.parametrize("cls", flax_models.MODELS)
@pytest.mark.costly
def test_flax_models(cls):
    batch = flax_models.batch(0)
    params = jax.jit(cls(16).init)(jax.random.key(0), batch[0])
    assert_mixed(flax_models.loss_of(cls(16)), params, batch)


def test_bfloat16():
    assert_mixed(lambda w, x: jnp.tanh(x @ w).sum(), W, X, dtype="bfloat16", tolerance=0.03)


@jax.custom_vjp
def with_vjp(w, x, sign):
    return x @ w


with_vjp.defvjp(
    lambda w, x, s: (x @ w, (w, x, s)), lambda r, g: (r[2] * r[1].T @ g, g @ r[0].T, None)
)


@jax.custom_jvp
def with_jvp(w, x):
    return x @ w


with_jvp.defjvp(lambda p, t: (with_jvp(*p), 3 * p[1] @ t[0] + t[1] @ p[0]))


def sharded(w, x):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.shard_map(lambda w, x: jax.lax.psum(jnp.tanh(x @ w), "data"), mesh=mesh, **specs)(
        w, x
    )


LAYERS = {
    "jit": jax.jit(lambda w, x: jax.nn.relu(x @ w) @ w),
    "vmap": jax.vmap(lambda w, x: w @ x, (None, 0)),
    "scan": lambda w, x: jax.lax.scan(
        lambda h, row: (jnp.tanh(h @ w + row), h @ w), x, x, reverse=True
    )[1],
    "cond": lambda w, x: jax.lax.cond(x.sum() < 99, lambda: x @ w, lambda: x),
    "remat": jax.checkpoint(lambda w, x: jax.nn.gelu(x @ w) @ w),
    "custom_jvp": with_jvp,
    "custom_vjp": lambda w, x: with_vjp(w, x, jnp.int32(-1)),
    "shard_map": sharded,
    "indexing": lambda w, x: (x @ w).at[jnp.array([1, 1])].add(1.0)[jnp.argsort(x[0])] @ w,
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_composes(name):
    assert_mixed(lambda w, x: (LAYERS[name](w, x) ** 2).mean(), W, X)


def test_while_loops_and_transformations_around_it():
    def power(w, x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]

    mapped = jax.vmap(jax.checkpoint(autocast(power)), (None, 0))
    assert product_dtypes(mapped, W, X) == {"float16"}
    assert 0 < distance(mapped(W, X), power(W, X)) < 0.01


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shardings_are_kept(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType[kind],))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
        out = jax.jit(autocast(lambda w, x: jnp.tanh(x @ w) @ w))(np.asarray(W), x)
    assert out.sharding.is_equivalent_to(x.sharding, 2)
    assert distance(np.asarray(out), jnp.tanh(X @ W) @ W) < 0.01


@pytest.mark.parametrize(
    "after",
    [
        lambda h: jnp.exp(h / 20).sum(),
        lambda h: (h * h).mean(),
        lambda h: (h / jnp.sqrt((h**2).mean(-1, keepdims=True))) @ W,
        lambda h: jax.nn.softmax(jnp.where(jnp.arange(8)[:, None] > 0, h / 300, -1e9)) @ W,
        lambda h: jax.nn.gelu(h) @ W / 300,
    ],
    ids=["exp", "loss", "norm", "mask", "gelu"],
)
def test_what_would_overflow_float16_stays_right(after):
    assert_mixed(
        lambda w, x: jnp.log(1 + jnp.sum(after(x * 1000 @ w) ** 2) / 1e3) / 16, W, X, tolerance=0.03
    )


def test_the_highest_precision_and_named_layers_stay_float32():
    def loss(params, x):
        with jax.named_scope("first"):
            x = x @ params["a"]
        return jnp.matmul(x @ params["b"]["kernel"], x, precision="highest").sum()

    params = {"a": W, "b": {"kernel": W}}
    assert product_dtypes(autocast(loss), params, X) == {"float16", "float32"}
    pinned = autocast(loss, float32=["first", "b"])
    assert product_dtypes(autocast(pinned), params, X) == {"float32"}
    with pytest.raises(ValueError, match=r"no layer 'frist'.*Did you mean 'first'"):
        autocast(loss, float32=["frist"])(params, X)


def test_any_pytree_goes_in_and_comes_out():
    def function(model, x, *, name, double):
        return {
            "model": model,
            name: jax.vmap(model)(x) * (2 if double else 1),
            "count": x.argmax(),
        }

    model = eqx.nn.MLP(8, 2, 8, 1, key=jax.random.key(0))
    actual, expected = (f(model, X, name="y", double=True) for f in (autocast(function), function))
    assert 0 < distance(actual.pop("y"), expected.pop("y")) < 0.01
    assert eqx.tree_equal(actual, expected)
    assert 0 < distance(autocast(model)(X[0]), model(X[0])) < 0.01


def test_the_trainer_turns_it_on():
    def loss(params, x, state, key):
        return ((x @ params * jax.random.bernoulli(key, 0.5, x.shape)) ** 2).mean(), state + 1

    start = functools.partial(
        Trainer, loss, W, optax.sgd(1.0), state=jnp.zeros(()), key=jax.random.key(0), rule=Fixed(64)
    )
    half, full = start(dtype=jnp.float16), start()
    half.step(X), full.step(X)
    assert 0 < distance(half.params - W, full.params - W) < 0.01
    half.step(X * 1e6)
    assert (half.status().cause, half.state) == ("non-finite loss", 1)


def test_value_and_grad_takes_an_equinox_module_as_it_is():
    def loss(model, x):
        return jax.vmap(model)(x).sum()

    model = eqx.nn.MLP(8, 2, 8, 1, key=jax.random.key(0))
    state = loss_scaled(optax.sgd(1.0), Fixed(4)).init(eqx.filter(model, eqx.is_array))
    expected = jax.tree.map(lambda g: g * 4, eqx.filter_grad(loss)(model, X))
    assert eqx.tree_equal(value_and_grad(loss)(state, model, X)[1], expected)


def with_own_batching(function):
    """The function inside a primitive that the walker does not know."""
    wrapped = jax.custom_batching.custom_vmap(function)
    wrapped.def_vmap(lambda size, batched, *args: (jax.vmap(function)(*args), True))
    return wrapped


def test_products_inside_an_unknown_primitive_are_warned_of():
    unknown = with_own_batching(lambda w, x: x @ w)
    with pytest.warns(RuntimeWarning, match="`custom_vmap_call`.*stay in float32"):
        result = autocast(unknown)(W, X)
    np.testing.assert_array_equal(result, X @ W)


@pytest.mark.filterwarnings("error:autocast cannot rewrite")
@pytest.mark.parametrize(
    "function",
    [
        with_own_batching(lambda w, x: jnp.tanh(w + x)),
        with_own_batching(autocast(lambda w, x: x @ w)),
        with_own_batching(lambda w, x: jnp.dot(x, w, precision="highest")),
        lambda w, x: jax.scipy.sparse.linalg.cg(lambda v: w.T @ (w @ v), x[0], maxiter=2)[0],
    ],
    ids=["no product", "half already", "highest", "solver"],
)
def test_a_body_that_loses_nothing_by_staying_as_written_is_not_warned_of(function):
    np.testing.assert_allclose(autocast(function)(W, X), function(W, X), rtol=1e-5)
