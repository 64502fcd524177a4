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


TRANSFORMS = [halfstep.jax.autocast, halfstep.full_range]


class Recording(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.cache = nnx.Cache(jnp.zeros((0, 4)))
        self.totals = nnx.Variable({"calls": jnp.zeros(()), "sum": jnp.zeros(())})
        self.count = jnp.zeros(())
        self.is_new = True

    def __call__(self, x):
        y = self.linear(x)
        self.sow(nnx.Intermediate, "penalty", jnp.sum(y**2))
        self.cache.value = jnp.concatenate([self.cache[...], y])
        self.totals["sum"] += jnp.abs(y).sum()
        self.count += 1
        self.last = nnx.data([y])
        if hasattr(self, "is_new"):
            del self.is_new
        return y


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("compiled", [nnx.jit, lambda function: function], ids=["jit", "eager"])
def test_all_that_a_module_records_reaches_it(transform, compiled):
    def run(transform):
        module = Recording()
        step = compiled(transform(lambda module, x: module(x)))
        step(module, X)
        step(module, 2 * X)
        assert not hasattr(module, "is_new")
        return jax.tree.leaves(nnx.state(module))

    for actual, expected in zip(run(transform), run(lambda function: function), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("collected_by", ["pop", "capture"])
def test_a_loss_that_a_layer_sows_has_its_gradient(transform, collected_by):
    if not hasattr(nnx, collected_by):
        pytest.skip("This Flax has no such function.")

    def gradient(transform):
        forward = transform(lambda module, x: module(x))

        def penalty(module):
            if collected_by == "capture":
                _, sown = nnx.capture(forward, nnx.Intermediate)(module, X)
            else:
                forward(module, X)
                sown = nnx.pop(module, nnx.Intermediate)
            return sum(jax.tree.leaves(sown), jnp.zeros(()))

        return ravel_pytree(nnx.grad(penalty)(Recording()))[0]

    expected = gradient(lambda function: function)
    assert np.linalg.norm(gradient(transform) - expected) < 3e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_of_flaxs_inside_it_replaces_no_layer(transform):
    net = Net()
    norm, variance = net.norm, net.norm.var
    transform(nnx.remat(loss))(net, X)
    assert net.norm is norm
    assert norm.var is variance
    assert (variance[...] != 1).all()


def test_full_range_of_a_method_moves_the_modules_statistics():
    ours, theirs = Net(), Net()
    for _ in range(2):
        actual = halfstep.full_range(ours.__call__)(X * 1e9)
        np.testing.assert_allclose(actual, theirs(X * 1e9), atol=2e-2)
    np.testing.assert_allclose(ours.norm.var[...], theirs.norm.var[...], rtol=1e-2)
