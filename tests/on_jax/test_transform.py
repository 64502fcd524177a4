"""`loss_scaled` among Optax's and JAX's own transformations."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse
from support import problem
from support.jax_runs import copies, initial_params, loss_fn
from support.problem import assert_moved_like, assert_same_bits, bad_batch, batch
from support.versions import needs

import halfstep.jax as hj
from halfstep import Backoff, Fixed


def scaled(grads, state):
    return jax.tree.map(lambda g: g * hj.scale_loss(1.0, state), grads)


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(optax.linear_schedule(1, 0, 5))),
        optax.multi_transform({"a": optax.lion(0.1), "b": optax.set_to_zero()}, ["a", "b"]),
        optax.inject_hyperparams(optax.sgd)(learning_rate=0.1, momentum=0.9),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.adam(0.1, mu_dtype=jnp.bfloat16),
        optax.trace(0.9),  # Its updates are its state.
        optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), optax.sgd(0.1)),
        optax.GradientTransformation(optax.adam(0.1).init, jax.jit(optax.adam(0.1).update)),
    ],
    ids=["chain", "multi", "inject", "extra", "multi_steps", "mu_dtype", "trace", "key", "jitted"],
)
def test_skips_aside_it_is_the_inner_transformation(inner):
    tx, params = hj.loss_scaled(inner, Backoff(64)), initial_params()
    bare = optax.with_extra_args_support(inner)
    state, bare_state = tx.init(params), inner.init(params)
    update, bare_update = jax.jit(tx.update), jax.jit(bare.update)
    for step in range(4):
        grads = jax.tree.map(jnp.float32, problem.gradients(params, batch(step)))
        none, state = update(scaled([grads[0], grads[1] * np.nan], state), state, params, value=0.0)
        assert not any(map(np.any, none))
        updates, state = update(scaled(grads, state), state, params, value=float(step))
        expected, bare_state = bare_update(grads, bare_state, params, value=float(step))
        for a, b in zip(
            copies((updates, state.inner_state)), copies((expected, bare_state)), strict=True
        ):
            np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=1e-5)


@needs("jax", "0.10", "the oldest XLA stores the squares that the norm adds up")
def test_update_needs_no_copy_of_the_weights():
    tx, params = hj.loss_scaled(optax.adamw(0.1), Fixed(1)), [jnp.ones((256, 256))] * 8

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params[0].nbytes


def test_a_skipped_step_runs_no_callback_or_loop_of_the_optimizer():
    seen = []

    def shrink(grads, _):  # On inf, this would never end.
        return jax.lax.while_loop(lambda g: g > 1, lambda g: g / 2, grads)

    def log(grads, _):
        jax.debug.callback(seen.append, grads)
        return grads

    for inner in (shrink, log):
        tx = hj.loss_scaled(optax.stateless(inner), Fixed(1))
        updates = [jax.jit(tx.update)(g, tx.init(0.0))[0] for g in (jnp.inf, 0.5)]
        assert updates == [0, 0.5]
    jax.effects_barrier()
    assert seen == [0.5]


def test_a_skipped_step_adds_nothing_to_the_gradient_of_a_hyperparameter():
    def trained(rate, gradients, wrap):
        tx, weight = wrap(optax.adam(rate)), jnp.ones(())
        state = tx.init(weight)
        for gradient in gradients:
            update, state = tx.update(gradient * weight, state)
            weight += update
        return weight

    slope = jax.jit(jax.grad(trained), static_argnums=2)
    ours = slope(0.1, [jnp.inf, 2.0, 3.0], lambda tx: hj.loss_scaled(tx, Fixed(1)))
    np.testing.assert_allclose(ours, slope(0.1, [2.0, 3.0], lambda tx: tx), rtol=1e-5)


def step_function(tx):
    def step(carry, data):
        params, state = carry
        loss, grads = hj.value_and_grad(loss_fn)(state, params, data)
        updates, state = tx.update(grads, state, params, loss=loss)
        return (optax.apply_updates(params, updates), state), loss

    return step


def stack(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def test_scan():
    tx, params = hj.loss_scaled(optax.sgd(2.0**-4), Backoff(256)), initial_params()
    batches = stack(batch(0), batch(1, 2.0**30), bad_batch(), batch(2))
    (params, state), _ = jax.lax.scan(step_function(tx), (params, tx.init(params)), batches)
    assert (hj.status(state).scale, hj.status(state).skipped_steps) == (128, 2)
    assert_moved_like(params, problem.train([batch(0), batch(2)]))


def test_under_vmap_each_member_decides_for_itself():
    tx, params = hj.loss_scaled(optax.sgd(2.0**-4), Backoff(256)), stack(*[initial_params()] * 2)
    carry = params, jax.vmap(tx.init)(params)
    (params, state), _ = jax.vmap(step_function(tx))(carry, stack(batch(), batch(0, 2.0**30)))
    assert state.scaler.scale.tolist() == [256, 128]
    assert_moved_like([p[0] for p in params], problem.train([batch()]))
    assert_same_bits([p[1] for p in params], initial_params())
    with pytest.raises(ValueError, match="one member"):
        hj.status(state)


def test_a_skip_keeps_negative_zero_and_sees_one_nan_among_many():
    tx, params = hj.loss_scaled(optax.sgd(1.0), Fixed(1)), -jnp.zeros(200_000)
    updates, _ = jax.jit(tx.update)(jnp.ones(200_000).at[123_456].set(np.nan), tx.init(params))
    assert_same_bits([optax.apply_updates(params, updates)], [params])


def test_none_empty_and_sparse_gradients():
    tx = hj.loss_scaled(optax.identity(), Fixed(4))
    rows = sparse.BCOO((jnp.array([4.0, 8.0]), jnp.array([[1], [1]])), shape=(3,))
    grads = {"none": None, "empty": jnp.zeros(0), "rows": rows, "half": jnp.float16([4])}
    state = tx.init({})
    hj.scale_loss(1.0, state)
    updates, state = tx.update(grads, state)
    assert updates["rows"].todense().tolist() == [0, 3, 0]
    assert (updates["half"].dtype, updates["none"]) == (jnp.float32, None)
    assert tx.update({}, state)[1].scaler.skipped == 0


def test_of_two_optimizers_in_one_step_only_the_one_that_overflows_skips():
    """The kernel and the bias each have an optimizer, at scales of which only one fits."""
    txs = [hj.loss_scaled(optax.sgd(2.0**-4), Backoff(scale)) for scale in (256, 2.0**30)]

    @jax.jit
    def step(params, states):
        def update(i):
            grads = hj.value_and_grad(loss_fn)(states[i], params, batch())[1]
            return txs[i].step(grads[i], states[i], params[i])

        return [*zip(update(0), update(1), strict=True)]

    params = initial_params()
    (kernel, bias), states = step(params, [tx.init(p) for tx, p in zip(txs, params, strict=True)])
    assert [hj.status(state).scale for state in states] == [256, 2.0**29]
    np.testing.assert_allclose(kernel, problem.train([batch()])[0], atol=1e-3)
    assert_same_bits([bias], [problem.BIAS])


def test_value_and_grad_gives_the_true_loss_and_scaled_gradients():
    params = jnp.array([3.0])
    state = hj.loss_scaled(optax.sgd(1), Fixed(8)).init(params)
    function = hj.value_and_grad(lambda p, *, k: ((k * p**2).sum(), p), has_aux=True)
    (loss, aux), grads = function(state, params, k=2.0)
    assert (loss, aux, grads, hj.unscale(grads, state)) == (18, 3, 96, 12)
    assert hj.scale_loss(jnp.float16(6e4), state) == 48e4


def test_a_loop_that_never_scales_is_warned_once():
    tx, params = hj.loss_scaled(optax.sgd(1)), initial_params()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            tx.update(params, tx.init(params))
    assert sum("never scaled" in str(w.message) for w in caught) == 1


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_a_sweep_that_reuses_a_compiled_gradient_is_not_warned(donate):
    gradient = jax.jit(hj.value_and_grad(loss_fn))
    for rate in (0.01, 0.02):
        tx, params = hj.loss_scaled(optax.sgd(rate), Backoff(256)), initial_params()
        state = tx.init(params)
        grads = gradient(state, params, batch())[1]
        params, state = jax.jit(tx.step, donate_argnums=donate)(grads, state, params)
        assert_moved_like(params, problem.train([batch()], lr=rate))


def test_a_second_optimizer_that_is_left_unscaled_is_warned():
    first, second = (hj.loss_scaled(optax.sgd(1)) for _ in range(2))
    params = initial_params()

    def step(states):
        first.update(hj.value_and_grad(loss_fn)(states[0], params, batch())[1], states[0])
        second.update(jax.grad(loss_fn)(params, batch()), states[1])

    with pytest.warns(RuntimeWarning, match="never scaled") as caught:
        jax.jit(step)([first.init(params), second.init(params)])
    assert len(caught) == 1


def test_wrong_use_is_refused():
    tx, params = hj.loss_scaled(optax.sgd(1)), initial_params()
    state = tx.init(params)
    with pytest.raises(ValueError, match="Make it an argument"):
        jax.jit(lambda loss: hj.scale_loss(loss, state))(1.0)
    with pytest.raises(ValueError, match="holds 0 loss scalers"):
        hj.scale_loss(1.0, optax.adam(1).init(params))
    with pytest.raises(ValueError, match="unscaled twice"):
        hj.loss_scaled(tx).init(params)
    with pytest.raises(TypeError, match="Optax transformation"):
        hj.loss_scaled(optax.adam)
    with pytest.raises(ValueError, match="clipping chained into it"):
        hj.Trainer(loss_fn, params, optax.chain(optax.clip_by_global_norm(1), tx))


@pytest.mark.parametrize("outer", [optax.MultiSteps, optax.apply_if_finite])
def test_a_wrapper_that_would_hide_overflows_is_refused(outer):
    state = outer(hj.loss_scaled(optax.sgd(0.1)), 2).init(jnp.ones(2))
    with pytest.raises(ValueError, match="Put it outermost"):
        hj.scale_loss(1.0, state)


@pytest.mark.parametrize(
    "start",
    [hj.loss_scaled(optax.sgd(1)).init, lambda params: hj.Trainer(loss_fn, params, optax.sgd(1))],
    ids=["loss_scaled", "Trainer"],
)
@pytest.mark.filterwarnings("error:These trainable weights")
def test_bfloat16_weights_are_warned_of_once(start):
    start({"wide": jnp.ones(2)})
    with pytest.warns(RuntimeWarning, match=r"bfloat16: 'narrow'\..*jnp\.float32") as caught:
        start({"wide": jnp.ones(2), "narrow": jnp.ones(2, jnp.bfloat16)})
    assert len(caught) == 1
