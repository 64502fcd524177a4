"""Flax NNX modules, which change their variables in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import halfstep

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind the newest JAX.

X = jax.random.normal(jax.random.key(0), (8, 4))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.culprit = (nnx.Linear(4, 4, rngs=rngs) for _ in range(2))
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.culprit(self.first(x))))


def loss(net, x):
    return (net(x) - 1).mean() ** 2


def test_autocast_passes_on_statistics_and_random_state():
    def run(loss):
        net, step = Net(), nnx.jit(nnx.value_and_grad(loss))
        return [step(net, X)[0] for _ in range(3)], net.norm.var[...]

    for actual, expected in zip(run(halfstep.jax.autocast(loss)), run(loss), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-2)


def test_a_finding_names_the_layer_and_the_users_line():
    net = Net()
    net.culprit.kernel[...] *= 3e4
    before = jnp.copy(net.norm.mean[...])
    report = halfstep.diagnose(net, X * 50, loss)
    assert report.culprits == ["culprit/dot_general"]
    assert "test_nnx.py:" in report.findings[0].detail
    assert (net.norm.mean[...] == before).all()
    assert jnp.isfinite(halfstep.repair(loss, report)(net, X * 50))


def test_full_range_of_a_module_with_float16_weights():
    def linear(dtype):
        return nnx.Linear(4, 4, dtype=dtype, param_dtype=jnp.float16, rngs=nnx.Rngs(0))

    module = linear(jnp.float16)
    actual = halfstep.full_range(module)(X * 1e9)
    np.testing.assert_allclose(actual, linear(jnp.float32)(X * 1e9), atol=2e6)
    assert module.kernel[...].dtype == jnp.float16


def test_full_range_of_a_module_trains_it_and_moves_its_statistics():
    def run(transform):
        net = Net()
        gradients = nnx.jit(nnx.grad(lambda model: (model(X * 1e9) ** 3).mean()))(transform(net))
        return ravel_pytree(gradients)[0], net.norm.var[...]

    for actual, expected in zip(run(halfstep.full_range), run(lambda net: net), strict=True):
        assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)


@pytest.mark.costly
def test_full_range_decodes_with_a_float32_cache():
    def decoded(dtype, transform):
        attention = nnx.MultiHeadAttention(2, 4, dtype=dtype, decode=True, rngs=nnx.Rngs(0))
        attention.init_cache((1, 3, 4), jnp.float32)
        step = nnx.jit(lambda model, token: model(token[None, None]))
        return np.stack([step(transform(attention), token) for token in X[:3] * 1e6])

    expected = decoded(jnp.float32, lambda module: module)
    np.testing.assert_allclose(decoded(jnp.float16, halfstep.full_range), expected, atol=5e3)


def test_a_plan_finds_its_layer_in_a_method_of_the_module():
    net = Net()
    net.eval()
    net.culprit.kernel[...] *= 3e4
    repaired = halfstep.repair(net.__call__, ["culprit/dot_general"])
    assert jnp.isfinite(repaired(X * 50)).all()
