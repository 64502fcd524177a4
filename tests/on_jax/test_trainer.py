"""The trainer, alone and with Flax and Equinox models."""

import json
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import problem
from support.jax_runs import copies, initial_params, load_tree, loss_fn, save_tree
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch

import halfstep.jax as hj
from halfstep import SAM, Backoff, Fixed


def mse(out, batch):
    return jnp.mean((out.astype("float32") - batch[1]) ** 2)


def linen(dtype, **options):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(False, dtype=dtype)(nn.Dense(8, dtype=dtype, use_bias=False)(x))
            return nn.Dense(1, dtype=dtype)(nn.Dropout(0.25, deterministic=False)(nn.tanh(x)))

    def loss(params, batch, state, key):
        variables = {"params": params, **state}
        out, state = Net().apply(variables, batch[0], rngs={"dropout": key}, mutable="batch_stats")
        return mse(out, batch), state

    state = Net().init(jax.random.key(0), batch()[0])
    params = state.pop("params")
    return hj.Trainer(loss, params, optax.sgd(0.1), state=state, key=jax.random.key(1), **options)


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind JAX.


def nnx_model(dtype):
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(4, 8, dtype=dtype, use_bias=False, rngs=rngs),
        nnx.BatchNorm(8, dtype=dtype, rngs=rngs),
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(8, 1, dtype=dtype, rngs=rngs),
    )


def flax_nnx(dtype, **options):
    nnx = import_nnx()
    graph, params, state = nnx.split(nnx_model(dtype), nnx.Param, ...)

    def loss(params, batch, state):
        model = nnx.merge(graph, params, state, copy=True)
        return mse(model(batch[0]), batch), nnx.state(model, nnx.Not(nnx.Param))

    return hj.Trainer(loss, params, optax.sgd(0.1), state=state, **options)


def equinox(dtype, **options):
    def loss(model, batch):
        model = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, model)
        return mse(jax.vmap(model)(batch[0].astype(dtype)), batch)

    model = eqx.nn.MLP(4, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    return hj.Trainer(loss, model, optax.sgd(0.1), **options)


def numbers(trainer):
    leaves = jax.tree.leaves((trainer.params, trainer.state))
    return copies([leaf for leaf in leaves if eqx.is_inexact_array(leaf)])


@pytest.mark.parametrize("make", [linen, flax_nnx, equinox])
@pytest.mark.costly
def test_libraries_follow_float32_from_a_bad_start_and_resume(make, tmp_path):
    half, full = (
        make(jnp.float16, rule=Backoff(2.0**32), retries=24),
        make(jnp.float32, rule=Fixed(1)),
    )
    for i in range(5):
        np.testing.assert_allclose(half.step(batch(i))["loss"], full.step(batch(i))["loss"], 1e-2)
    for a, b in zip(numbers(half), numbers(full), strict=True):
        np.testing.assert_allclose(a, b, atol=5e-3)
    before = numbers(half)
    assert half.step(bad_batch(np.inf if make is not equinox else np.nan))["skipped_steps"] == 1
    assert_same_bits(numbers(half), before)

    save_tree(tmp_path, half.state_dict())
    half.step(batch(6))
    expected = numbers(half)
    half.load_state_dict(load_tree(tmp_path, half.state_dict()))
    half.step(batch(6))
    assert_same_bits(numbers(half), expected)
    assert half.compilations == 1


def test_the_transformation_in_an_nnx_optimizer():
    nnx, model = import_nnx(), nnx_model(jnp.float16)
    optimizer = nnx.Optimizer(model, hj.loss_scaled(optax.adam(0.05)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, data):
        def scaled_loss(model):
            loss = mse(model(data[0]), data)
            return hj.scale_loss(loss, state), loss

        state = optimizer.opt_state
        grads, loss = nnx.grad(scaled_loss, has_aux=True)(model)
        optimizer.update(model, grads, loss=loss)
        return loss

    losses = [step(model, optimizer, batch()) for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    assert hj.status(optimizer.opt_state).applied_steps >= 27


def test_it_donates_its_own_buffers_and_not_the_callers():
    params = initial_params()
    trainer = hj.Trainer(loss_fn, params, optax.adam(0.1))
    own = trainer.params
    trainer.step(batch())
    assert [p.is_deleted() for p in (*params, *own)] == [False, False, True, True]


def test_clean_steps_do_not_read_from_the_device(monkeypatch):
    trainer, reads = hj.Trainer(loss_fn, initial_params(), optax.sgd(0.01), rule=Fixed(8)), []
    array, value = type(jnp.zeros(())), type(jnp.zeros(()))._value
    trainer.step(batch())
    monkeypatch.setattr(array, "_value", property(lambda x: reads.append(1) or value.fget(x)))
    for _ in range(24):
        trainer.step(batch())
    assert not reads
    trainer.step(batch())
    assert reads


def test_logs_are_averaged_over_micro_batches_and_a_new_shape_warns():
    def with_logs(params, data):
        return loss_fn(params, data), {"mean_y": data[1].mean()}

    trainer = hj.Trainer(
        with_logs, initial_params(), optax.sgd(0.1), has_aux=True, accumulation_steps=2
    )
    assert trainer.step(batch())["mean_y"] == pytest.approx(batch()[1].mean())
    with pytest.warns(UserWarning, match=r"recompiled, for a batch of float32\[4, 4\]"):
        trainer.step(batch(examples=4))
    assert trainer.compilations == 2


def test_the_trainer_survives_a_loss_function_that_raises():
    def loss(params, data):
        return loss_fn(params, data) if len(data) == 3 else params[0]

    trainer = hj.Trainer(loss, initial_params(), optax.sgd(2.0**-4), rule=Fixed(8), sam=SAM(0.5))
    with pytest.raises(ValueError, match="must be a scalar"):
        trainer.step(batch()[:2])
    trainer.step(batch())
    assert_moved_like(trainer.params, problem.train([batch()], sam=SAM(0.5)))


def test_state_that_does_not_fit_is_refused_and_nothing_is_lost():
    trainer = hj.Trainer(loss_fn, initial_params(), optax.adam(0.1))
    other = hj.Trainer(loss_fn, [p + 1 for p in initial_params()], optax.sgd(0.1))
    with pytest.raises(ValueError, match="`opt_state` does not match"):
        trainer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="upgrade halfstep"):
        trainer.load_state_dict({**trainer.state_dict(), "version": 99})
    assert_same_bits(trainer.params, initial_params())
    with pytest.raises(ValueError, match="must return loss, state"):
        hj.Trainer(lambda p, b, state: 0.0, trainer.params, optax.sgd(1), state=1.0).step(batch())


def test_format_1_opens():
    """The fixture holds each leaf of a state dict under its path, as checkpointers store them."""
    saved = json.loads((Path(__file__).parents[1] / "fixtures/jax_trainer_v1.json").read_text())
    trainer = hj.Trainer(loss_fn, initial_params(), optax.sgd(2.0**-4, 0.0), rule=Backoff(256))
    paths = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path), trainer.state_dict())
    trainer.load_state_dict(jax.tree.map(lambda path: np.array(saved.pop(path))[()], paths))
    assert not saved
    assert trainer.step(batch(2))["loss_scale"] == 128
    assert_moved_like(trainer.params, problem.train([batch(0), batch(2)]))
