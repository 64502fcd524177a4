"""`autocast` is about as exact as the same program with only its products rounded by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.jet import jet
from jax.experimental.ode import odeint
from support import flax_models

from halfstep.jax import autocast

WIDTH = 16
ROWS = 32


def rounded_product(a, b):
    return (a.astype(jnp.float16) @ b.astype(jnp.float16)).astype(jnp.float32)


def linear_attention(h, dense, product):
    queries = jax.nn.elu(dense(h)) + 1
    keys = jax.nn.elu(dense(h)) + 1
    return product(queries, product(keys.T, h)) / product(queries, keys.sum(0)[:, None])


def gated_scan(h, dense, product):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    gates = jax.nn.sigmoid(dense(h) + 7)
    return jax.lax.associative_scan(combine, (gates, (1 - gates) * dense(h)))[1] * 100


def recurrence(h, dense, product):
    inputs = dense(h)

    def step(state, row):
        return jnp.tanh(state * inputs[0] + row), state

    return jax.lax.scan(step, h[0], inputs)[1]


def centred(h, dense, product):
    h = dense(h) + 300
    return h - h.mean(-1, keepdims=True)


LAYERS = [
    linear_attention,
    gated_scan,
    recurrence,
    centred,
    lambda h, dense, product: jax.nn.gelu(dense(h)),
    lambda h, dense, product: jax.nn.silu(dense(h)) * dense(h),
    lambda h, dense, product: jax.nn.relu(dense(h)) ** 2,
    lambda h, dense, product: h + jax.nn.softplus(dense(h)),
    lambda h, dense, product: jax.nn.standardize(dense(h)),
    lambda h, dense, product: (1 - jax.nn.sigmoid(dense(h) + 8)) * 1000,
    lambda h, dense, product: 500 * dense(h) / (500 + dense(h) ** 2),
    lambda h, dense, product: product(jax.nn.softmax(product(dense(h), h.T) / 16), h),
    lambda h, dense, product: jnp.repeat(dense(h)[:1], ROWS, 0) * h,
    lambda h, dense, product: jax.checkpoint(lambda h: jnp.tanh(h) * h)(dense(h)),
]


def random_program(seed):
    """A loss that takes its way of multiplying, with weights and inputs of random magnitudes."""
    rng = np.random.default_rng(seed)
    layers = [LAYERS[seed % len(LAYERS)], *rng.choice(LAYERS, 2)]
    sizes = 2.0 ** rng.uniform(-4, -1, (7, 1, 1))
    weights = list((rng.normal(size=(7, WIDTH, WIDTH)) * sizes).astype("float32"))
    x = (rng.normal(size=(ROWS, WIDTH)) * 2.0 ** rng.uniform(-2, 1)).astype("float32")

    def loss(weights, product):
        unused = iter(weights)

        def dense(h):
            return product(h, next(unused))

        h = x
        for layer in layers:
            h = layer(h, dense, product)
        return jnp.log1p(dense(h) ** 2).mean()

    return loss, weights


def error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def gradient(loss, weights, scale=1.0):
    return np.array(jax.jit(jax.grad(lambda weights: loss(weights) * scale))(weights)) / scale


@pytest.mark.parametrize(
    "seed",
    [*range(len(LAYERS)), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(14, 70))],
)
def test_the_gradient_of_a_random_program_has_at_most_three_times_the_error_of_rounding(seed):
    loss, weights = random_program(seed)
    exact = gradient(lambda weights: loss(weights, jnp.matmul), weights)
    scale = 2.0 ** np.round(-np.log2(np.abs(exact).max()))
    by_hand = gradient(lambda weights: loss(weights, rounded_product), weights, scale)
    mixed = gradient(autocast(lambda weights: loss(weights, jnp.matmul)), weights, scale)
    assert 0 < error(mixed, exact) <= 3 * error(by_hand, exact) < 0.5


def test_gradients_that_nearly_cancel_are_added_before_they_are_rounded():
    """A confident classifier's two terms have gradients of about 1 and -1."""

    def loss(weights):
        logits = jnp.eye(4) @ weights
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(4)).mean()

    weights = jnp.eye(4) * 10
    assert error(gradient(autocast(loss), weights, 1024), gradient(loss, weights)) < 0.01


@pytest.mark.parametrize(
    "outer",
    [jnp.outer, lambda a, b: a[:, None] @ b[None], lambda a, b: jnp.einsum("i,j->ij", a, b)],
)
def test_an_outer_product_stays_exact_however_it_is_spelled(outer):
    positions = jnp.arange(4096.0)
    frequencies = 1e4 ** -(jnp.arange(8) / 8)
    expected = np.outer(positions, frequencies)
    np.testing.assert_allclose(autocast(outer)(positions, frequencies), expected, rtol=1e-6)


def test_a_global_precision_that_turns_it_off_is_warned_of():
    with jax.default_matmul_precision("highest"), pytest.warns(RuntimeWarning, match="'highest'"):
        autocast(jnp.matmul)(jnp.eye(2), jnp.eye(2))


def rotated(weights, rotation):
    """Its function with a rule of its own closes over `rotation`."""

    @jax.custom_vjp
    def rotate(x):
        return x @ rotation

    rotate.defvjp(lambda x: (rotate(x), None), lambda _, g: (g @ rotation.T,))
    return jnp.sum(rotate(weights) ** 2)


def neural_ode(weights):
    def field(y, time, weights):
        return jnp.tanh(y @ weights)

    path = odeint(field, jnp.ones((2, 4)), jnp.array([0.0, 1.0]), weights, rtol=1e-3, atol=1e-3)
    return path[-1].mean()


@pytest.mark.parametrize(
    "loss",
    [lambda weights: rotated(weights, np.eye(4, dtype="float32")[::-1]), neural_ode],
    ids=["constant", "odeint"],
)
def test_a_custom_rule_may_close_over_an_array(loss):
    weights = jnp.eye(4) / 3
    assert 0 < error(gradient(autocast(loss), weights), gradient(loss, weights)) < 0.01


def test_it_can_be_expanded_as_a_taylor_series():
    def layer(x):
        return jnp.tanh(x @ jnp.eye(2) + 0.1)

    x = jnp.full((1, 2), 0.3)
    _, actual = jet(autocast(layer), (x,), ((x, x),))
    _, expected = jet(layer, (x,), ((x, x),))
    assert 0 < error(actual, expected) < 0.01


def test_the_forward_rule_of_an_activation_runs_once():
    calls = []

    @jax.custom_vjp
    def watched(x):
        return x

    def forward(x):
        jax.debug.callback(calls.append, x)
        return x, None

    watched.defvjp(forward, lambda _, gradient: (gradient,))
    jax.grad(autocast(lambda weights: jnp.tanh(watched(weights @ weights)).sum()))(jnp.eye(2))
    jax.effects_barrier()
    assert len(calls) == 1


def test_a_custom_rule_that_closes_over_a_weight_is_refused():
    with pytest.raises(TypeError, match="closes over a value that is being differentiated"):
        jax.grad(autocast(lambda weights: rotated(weights, weights + 1)))(jnp.eye(4))


@pytest.mark.parametrize("cls", flax_models.MODELS)
@pytest.mark.costly
def test_it_takes_little_more_memory_than_casting_by_hand(cls):
    batch = flax_models.batch(0, rows=32, length=64)
    params = jax.eval_shape(cls(128).init, jax.random.key(0), batch[0])

    def memory(loss):
        compiled = jax.jit(jax.grad(loss)).lower(params, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    by_hand = memory(flax_models.loss_of(cls(128, jnp.float16)))
    assert memory(autocast(flax_models.loss_of(cls(128)))) < 1.2 * by_hand
