"""`diagnose` on plain JAX loss functions."""

import functools
import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.stablehlo import float16_share
from support.zoo import on_jax as zoo
from support.zoo.truth import BROKEN, REPAIRED, UNSEEN

from halfstep import diagnose, full_range, repair
from halfstep.jax import Trainer

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
PARAMS = {"w": jnp.eye(4) * 30}


def layer(x, w):
    with jax.named_scope("projection"):
        return x @ w


CONTROL = {
    "plain": lambda x, w: layer(layer(layer(layer(x, w), w), w), w),
    "jit": lambda x, w: jax.jit(layer)(x * 900, w * 9),
    "remat": lambda x, w: jax.checkpoint(layer)(x * 900, w * 9),
    "scan": lambda x, w: jax.lax.scan(lambda x, _: (layer(x, w), x), x, length=4)[0],
    "cond": lambda x, w: jax.lax.cond(x[0, 0] < 9, layer, lambda x, w: x, x * 900, w * 9),
}


@pytest.mark.parametrize("control", CONTROL)
def test_the_first_operation_that_overflows_is_named_with_its_line(control):
    def loss(params, x):
        with jax.named_scope("encoder"):
            out = CONTROL[control](x.astype("float16"), params["w"].astype("float16"))
        return jnp.tanh(out.astype("float32") * 1e-6).mean()

    report = diagnose(PARAMS, X, loss)
    assert report.culprits[0] == "encoder/projection/dot_general"
    assert (
        f"test_jax.py:{inspect.getsourcelines(layer)[1] + 2} reaches" in report.findings[0].detail
    )
    assert ("at index 3 of its scan" in report.findings[0].detail) == (control == "scan")
    assert jax.jit(repair(loss, report))(PARAMS, X) == pytest.approx(report.float32_loss, rel=1e-2)
    with pytest.raises(TypeError, match="takes the loss function"):
        repair(PARAMS, report)


@pytest.mark.costly
def test_a_healthy_flax_model_with_masks_dropout_and_a_loop():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            mask = nn.make_causal_mask(x[..., 0])
            x = nn.MultiHeadAttention(2, dtype="float16")(x, mask=mask)
            x = nn.Dropout(0.2, deterministic=False)(nn.relu(nn.LayerNorm(dtype="float16")(x)))
            return nn.Dense(1, dtype="float16")(x)

    def loss(params, x):
        count = jax.lax.while_loop(lambda i: i < 3, lambda i: i + 1, 0)
        return (
            count * (Net().apply(params, x, rngs=jax.random.key(1)).astype("float32") ** 2).mean()
        )

    params = Net().init(jax.random.key(0), X[None])
    report = diagnose(params, X[None], loss)
    assert report.findings == ()
    assert report.float16_loss == pytest.approx(float(loss(params, X[None])), rel=1e-2)
    assert report.scale_window[0] < 1 < report.scale_window[1]
    assert "Net/Dense_0/dot_general" in [layer.path for layer in report.layers]


def test_faults_that_are_not_about_float16():
    def loss(params, x):
        return jnp.log(x @ params["w"]).mean()

    assert diagnose(PARAMS, X, loss).culprits == ["log"]
    assert diagnose(PARAMS, X * np.inf, loss).findings[0].kind == "bad_input"
    assert diagnose({"w": PARAMS["w"] * np.nan}, X, loss).culprits == ["w"]


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(e, id=e.name, marks=[pytest.mark.slow] * (i < 5))
        for i, e in enumerate(zoo.ENTRIES)
    ],
)
@pytest.mark.costly
def test_the_zoo(entry):
    model, wanted = entry.build(), entry.wanted()
    report = entry.diagnose(model, entry.batch(0))
    assert report.ok == (entry.error(model, wanted) < BROKEN)
    repaired = entry.repair(model, report)
    assert entry.error(repaired, wanted) < REPAIRED
    if not report.ok:
        both_passes = eqx.filter_value_and_grad(repaired.loss_fn)
        assert float16_share(both_passes, repaired.params, entry.batch(0)) >= 0.99
        assert report.float16_share >= 0.99


@pytest.mark.parametrize("entry", zoo.ENTRIES, ids=lambda entry: entry.name)
@pytest.mark.costly
def test_full_range_on_the_zoo_with_no_loss_scale(entry):
    params, loss_fn = entry.given()
    model = zoo.Function(params, full_range(loss_fn))
    assert float16_share(eqx.filter_value_and_grad(model.loss_fn), params, entry.batch(0)) >= 0.99
    for seed, expected in zip(UNSEEN, entry.wanted(), strict=True):
        difference = entry.gradient(model, entry.batch(seed), scale=1) - expected
        assert np.linalg.norm(difference) < REPAIRED * np.linalg.norm(expected)


@pytest.mark.parametrize("entry", zoo.ENTRIES, ids=lambda entry: entry.name)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.slow
def test_full_range_on_the_zoo_with_weights_stored_in_half_precision(entry, dtype):
    """They are frozen, so the gradient is that of the inputs."""
    params, loss_fn = entry.given()
    stored = with_floats_as(dtype, params, largest=jnp.finfo(dtype).max)
    inputs, labels = entry.batch(UNSEEN[0])

    def gradient(function):
        return lambda params, inputs: jax.grad(lambda x: function(params, (x, labels)))(inputs)

    ours = gradient(full_range(loss_fn))
    assert float16_share(ours, stored, inputs) >= 0.99
    reference = eqx.filter_jit(gradient(entry.reference().loss_fn))
    expected = reference(with_floats_as("float32", stored), inputs)
    difference = eqx.filter_jit(ours)(stored, inputs) - expected
    assert np.linalg.norm(difference) < REPAIRED * np.linalg.norm(expected)


def with_floats_as(dtype, tree, largest=np.inf):
    floats, rest = eqx.partition(tree, eqx.is_inexact_array)
    floats = jax.tree.map(lambda array: array.clip(-largest, largest).astype(dtype), floats)
    return eqx.combine(floats, rest)


@pytest.mark.costly
def test_the_projection_that_overflows_is_blamed_and_no_activation():
    def normalized(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def loss(params, x):
        for block in params["blocks"]:
            x = x + jax.nn.gelu(normalized(x) @ block["up"]) @ block["down"]
        return ((normalized(x) - 1) ** 2).mean()

    def predict(x, weights):
        return loss(weights, x)

    draw = functools.partial(np.random.default_rng(0).standard_normal, (8, 8), "float32")
    blocks = [{"up": draw() * 0.4, "down": draw() * size} for size in (0.4, 4e4, 0.4)]
    params = {"blocks": blocks}
    x = draw()
    report = diagnose(params, x, loss)
    assert report.culprits == ["blocks/1/down/dot_general"]
    twins = [f"blocks/{index}/down/dot_general" for index in range(3)]
    assert report.float32_layers == report.rescaled_layers == twins
    repaired = jax.jit(repair(predict, report))
    assert repaired(x, params) == pytest.approx(report.float32_loss, rel=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_function_without_float16_is_tried_under_autocast(dtype):
    def loss(params, x):
        return (x.astype(dtype) @ params["w"].astype(dtype)).astype("float32").mean()

    report = diagnose(PARAMS, X * 2e3, loss)
    assert report.float32_layers == report.rescaled_layers == ["w/dot_general"]
    assert report.float16_share == float16_share(repair(loss, report), PARAMS, X) == 1
    assert diagnose(PARAMS, X * 2e3, repair(loss, report)).ok


def cast_bias(allowed):
    return jnp.where(allowed, 0.0, -1e10).astype("float16")


def product_bias(allowed):
    return (1 - allowed.astype("float16")) * -1e9


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("bias", [cast_bias, product_bias])
def test_a_mask_that_is_infinite_in_float16_is_blamed_at_its_line(bias):
    def loss(params, x):
        scores = x.astype("float16") @ (params["w"] / 30).astype("float16")
        weights = jax.nn.softmax(scores + bias(jnp.tril(jnp.ones((8, 4), bool), -1)))
        return (weights.astype("float32") * x).mean()

    report = diagnose(PARAMS, X, loss)
    assert f"test_jax.py:{inspect.getsourcelines(bias)[1] + 1}" in report.findings[0].detail
    assert "-1e4" in report.findings[0].detail
    assert np.isfinite(jax.jit(repair(loss, report))(PARAMS, X))


def test_an_overflow_that_needs_jit_is_found_and_its_repair_trains():
    def loss(params, x, dtype="float16"):
        return -jax.nn.log_softmax((params + x).astype(dtype)).astype("float32").sum()

    params, x = jax.random.normal(jax.random.key(0), (2**17,)), jnp.zeros(2**17)
    report = diagnose(params, x, loss)
    trainer = Trainer(repair(loss, report), params, optax.sgd(1.0), retries=4)
    trainer.step(x)
    assert not report.ok
    np.testing.assert_allclose(
        params - trainer.params, jax.grad(loss)(params, x, "float32"), atol=0.05, rtol=0.01
    )


def test_a_trainers_loss_with_state_and_a_key():
    def loss(params, x, state, key):
        return (x @ params["w"] * jax.random.bernoulli(key, 0.5, x.shape)).mean(), state + 1

    extras = {"state": jnp.zeros(()), "key": jax.random.key(0)}
    trainer = Trainer(loss, PARAMS, optax.sgd(1.0), dtype=jnp.float16, **extras)
    for report in (
        diagnose(trainer, X * 2e3),
        diagnose(PARAMS, X * 2e3, loss, state=extras["state"]),
    ):
        assert np.isfinite(repair(loss, report)(PARAMS, X * 2e3, **extras)).all()
    with pytest.raises(TypeError, match="state=state"):
        diagnose(PARAMS, X, loss)


def test_a_rescaled_function_that_needs_more_digits_is_told_so():
    def loss_fn(params, x):
        return jnp.mean((jnp.sin(x @ params["angles"]) @ params["head"] - 1) ** 2)

    rng = np.random.default_rng(0)
    x, angles, head = jnp.float32(rng.normal(size=(3, 16, 16)))
    report = diagnose({"angles": angles * 100, "head": head}, x, full_range(loss_fn))
    assert "needs_digits" in [finding.kind for finding in report.findings]
    assert diagnose({"angles": angles / 4, "head": head}, x, full_range(loss_fn)).ok


def test_the_bytes_that_reach_the_host_do_not_depend_on_the_batch_size(monkeypatch):
    def loss(params, x):
        return jnp.tanh(x @ params["w"] * 1e-6).mean()

    def bytes_copied(rows):
        x = jnp.tile(X * 2e3, (rows // len(X), 1))
        sizes.clear()
        assert diagnose(PARAMS, x, loss).rescaled_layers == ["w/dot_general"]
        return sum(sizes)

    def counting(read):
        def counted(array, *args, **kwargs):
            if isinstance(array, jax.Array):
                sizes.append(array.nbytes)
            return read(array, *args, **kwargs)

        return counted

    sizes = []
    array_class = type(jnp.zeros(()))
    monkeypatch.setattr(array_class, "_value", property(counting(array_class._value.fget)))
    for name in ("array", "asarray"):  # On a CPU these read the buffer itself.
        monkeypatch.setattr(np, name, counting(getattr(np, name)))
    assert 0 < bytes_copied(rows=2**13) <= bytes_copied(rows=2**8)
