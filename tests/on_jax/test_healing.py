"""`Trainer(heal=True)`: its checks, errors that only float16 raises, and other models."""

import functools
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.jax_healing import (
    PARAMS,
    Linen,
    X,
    assert_close,
    loss_fn,
    mse,
    network,
    normal,
    normalized,
    told,
)
from support.jax_runs import copies
from support.problem import assert_same_bits

from halfstep import Fixed, StallError, plan_of
from halfstep.diagnosis.plan import ROOT
from halfstep.jax import Trainer
from halfstep.step.checking import INTERVAL

RATE = 1e-3


def start(loss=loss_fn, params=PARAMS, rate=RATE, **options):
    options = {"dtype": jnp.float16, "heal": True, **options}
    return Trainer(loss, params, optax.sgd(rate), **options)


def assert_steps_as_float32(trainer, loss, x):
    before = jax.tree.map(np.array, trainer.params)
    logs = trainer.step(x)
    expected_loss, gradients = jax.value_and_grad(loss)(before, x)
    assert logs["loss"] == pytest.approx(float(expected_loss), rel=1e-2)
    moved = jax.tree.map(lambda old, new: (old - new) / RATE, before, trainer.params)
    assert_close(moved, gradients)


def by_hand(params, x, dtype):
    return x.astype(dtype) @ params["up"].astype(dtype), params["head"].astype(dtype)


def clamps(params, x, dtype="float16"):
    """As Gemma 3 does. It is wrong on inputs of 1e4."""
    hidden, head = by_hand(params, x, dtype)
    limit = jnp.finfo(dtype).max
    hidden = jnp.clip(hidden, -limit, limit).astype("float32")
    return mse(normalized(hidden).astype(dtype) @ head)


def squares(params, x, dtype="float16"):
    """Its norm gives zeros on inputs of 100."""
    hidden, head = by_hand(params, x, dtype)
    scale = jax.lax.stop_gradient(jax.lax.rsqrt((hidden * hidden).mean(-1, keepdims=True)))
    return mse(hidden * scale @ head)


WRONG = pytest.mark.parametrize(("loss", "size"), [(clamps, 1e4), (squares, 100)])


@WRONG
def test_what_is_wrong_but_finite_from_the_start_is_healed_before_the_first_update(loss, size):
    in_float32 = functools.partial(loss, dtype="float32")
    x = X * size
    wrong = jax.grad(loss)(PARAMS, x)["head"]
    right = jax.grad(in_float32)(PARAMS, x)["head"]
    assert 0.1 < np.linalg.norm(wrong - right) / np.linalg.norm(right) < np.inf
    trainer = start(loss, dtype=None)
    _, [message] = told(lambda x: assert_steps_as_float32(trainer, in_float32, x), [x, x])
    assert "Step 1: halfstep repaired" in message
    assert ROOT not in plan_of(trainer).layers


@WRONG
@pytest.mark.costly
def test_what_is_wrong_but_finite_later_is_healed_at_the_next_check(loss, size):
    trainer = start(loss, dtype=None)
    _, [message] = told(trainer.step, [X] * 5 + [X * size] * (INTERVAL - 4))
    assert "halfstep repaired" in message
    assert_steps_as_float32(trainer, functools.partial(loss, dtype="float32"), X * size)


def in_scan(function):
    def scanned(params, x):
        return jax.lax.scan(lambda _, row: (None, function(params, row)), None, x[None])[1][0]

    return scanned


def in_cond(function):
    return lambda params, x: jax.lax.cond(x[0, 0] != 7, function, lambda _, x: x, params, x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: function,
        pytest.param(in_scan, marks=pytest.mark.costly),
        pytest.param(in_cond, marks=pytest.mark.costly),
        pytest.param(jax.checkpoint, marks=pytest.mark.costly),
    ],
)
def test_a_layer_near_the_limit_is_healed_before_it_fails(wrap):
    def loss(params, x):
        return mse(wrap(network)(params, x))

    x = X * 30000 / abs(X @ PARAMS["up"]).max()
    trainer = start(loss)
    _, [message] = told(trainer.step, [x, x * 10])
    assert "Step 1: halfstep repaired the model. At risk" in message
    assert plan_of(trainer).rescaled_layers == ("up/dot_general",)
    assert (trainer.status().applied_steps, trainer.compilations) == (2, 1)


def with_linen(dtype=None, **options):
    def loss(params, x, state, key):
        outputs = Linen(dtype).apply(params, x, train=True, rngs=key)
        return mse(outputs), 0.9 * state + outputs.astype("float32").mean()

    params = Linen().init(jax.random.key(0), X)
    return start(loss, params, state=jnp.zeros(()), key=jax.random.key(1), **options)


def nnx_model(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Linear(8, 8, kernel_init=nnx.initializers.normal(3), rngs=rngs),
        nnx.RMSNorm(8, rngs=rngs),
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(8, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
    )


def with_nnx(**options):
    graph, params, state = nnx.split(nnx_model(), nnx.Param, ...)

    def loss(params, x, state):
        model = nnx.merge(graph, params, state, copy=True)
        return mse(model(x)), nnx.state(model, nnx.Not(nnx.Param))

    return start(loss, params, state=state, **options)


@pytest.mark.parametrize("make", [with_linen, pytest.param(with_nnx, marks=pytest.mark.costly)])
def test_the_checks_of_a_healthy_run_change_nothing_and_compile_once(make, caplog):
    checked = make(rule=Fixed(64))
    plain = make(rule=Fixed(64), heal=False, retries=1)
    _, early = told(checked.step, [X] * 2)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        _, late = told(checked.step, [X] * INTERVAL)
    assert (early, late, caplog.text) == ([], [], "")
    told(plain.step, [X] * (INTERVAL + 2))
    for name in ("params", "state", "key"):
        assert_same_bits(
            copies(checked.state_dict().get(name)), copies(plain.state_dict().get(name))
        )


def masked(params, x):
    hidden, head = by_hand(params, x, "float16")
    hidden = jnp.clip(hidden, -65504, 65504)
    scores = jnp.where(np.tri(8, dtype=bool), hidden / 8, jnp.finfo("float16").min)
    return mse(jax.nn.softmax(scores + np.float16(np.tri(8, k=2) - 1) * 0.5) @ head)


@pytest.mark.parametrize(
    ("loss", "dtype"), [(masked, None), (loss_fn, jnp.bfloat16), (loss_fn, None)]
)
def test_masks_idle_clamps_and_other_dtypes_raise_no_alarm(loss, dtype, caplog):
    trainer = start(loss, dtype=dtype)
    assert told(trainer.step, [X, X])[1] == []
    assert (plan_of(trainer).layers, caplog.text) == ((), "")


@pytest.mark.parametrize("make", [with_linen, with_nnx])
@pytest.mark.costly
def test_a_healed_flax_model_has_the_draws_and_the_state_of_float32(make):
    healed = make()
    _, [message] = told(healed.step, [X, X * 1e4, X])
    assert "Step 2: halfstep repaired" in message
    expected = make(heal=False)
    expected._function.mixing = expected._function.mixing.in_float32()
    told(expected.step, [X, X * 1e4, X])
    assert_close(copies(healed.state), copies(expected.state), 1e-3)
    assert_close(healed._whole_params(), expected.params, 1e-4)


# Errors


def assert_finite(values):
    if not np.isfinite(values).all():
        raise ValueError("my own assertion")


def with_callback(outputs, **options):
    jax.debug.callback(assert_finite, outputs, **options)
    return outputs


def with_error_if(outputs):
    return eqx.error_if(outputs, ~jnp.isfinite(outputs).all(), "my own assertion")


@pytest.mark.parametrize(
    "check",
    [
        with_callback,
        pytest.param(functools.partial(with_callback, ordered=True), marks=pytest.mark.costly),
        pytest.param(with_error_if, marks=pytest.mark.costly),
    ],
)
def test_an_error_is_healed_if_only_float16_raises_it_and_else_comes_out(check):
    trainer = start(lambda params, x: mse(check(network(params, x))))
    trainer.step(X)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="my own assertion"):
        trainer.step(X * np.nan)
    assert plan_of(trainer).layers == ()
    _, [message] = told(lambda x: assert_steps_as_float32(trainer, loss_fn, x), [X * 1e4])
    assert "Step 2: halfstep repaired" in message


@pytest.mark.costly
def test_the_error_of_debug_nans_is_healed():
    with jax.debug_nans(True):
        trainer = start()
        logs, [message] = told(trainer.step, [X, X * 1e4])
    assert "Step 2: halfstep repaired" in message
    assert logs[1]["loss"] == pytest.approx(float(loss_fn(PARAMS, X * 1e4)), rel=2e-2)


def test_an_error_in_tracing_comes_out_unchanged_and_a_step_that_cannot_raise_still_donates():
    error = KeyError("mine")

    def loss(params, x):
        if len(x) != len(X):
            raise error
        return loss_fn(params, x)

    trainer = start(loss)
    with pytest.raises(KeyError) as caught:
        trainer.step(X[:2])
    assert caught.value is error
    own = trainer.params
    assert told(trainer.step, [X])[1] == []
    assert own["up"].is_deleted()


# Other models

TEACHER = {"up": normal(8, 8, seed=4) * 3e4, "head": PARAMS["head"]}


def teacher_in_a_closure():
    def loss(params, x):
        return mse(network(params, x) - network(TEACHER, x))

    return loss, PARAMS, {}


def average_in_the_state():
    def loss(params, x, state):
        average = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new, state, params)
        return mse(network(params, x) - network(state, x)), average

    return loss, PARAMS, {"state": TEACHER}


def linen_teacher():
    params = Linen().init(jax.random.key(0), X)
    teacher = Linen().init(jax.random.key(1), X)
    teacher["params"]["Dense_0"]["kernel"] *= 1e4

    def loss(params, x):
        return mse(Linen().apply(params, x) - Linen().apply(teacher, x))

    return loss, params, {}


def nnx_teacher():
    student, teacher = nnx_model(), nnx_model(seed=1)
    teacher.layers[0].kernel[...] *= 1e4
    student.eval()
    teacher.eval()
    graph, params, rest = nnx.split(student, nnx.Param, ...)

    def loss(params, x):
        return mse(nnx.merge(graph, params, rest, copy=True)(x) - teacher(x))

    return loss, params, {}


@pytest.mark.parametrize(
    "case",
    [
        teacher_in_a_closure,
        pytest.param(average_in_the_state, marks=pytest.mark.costly),
        pytest.param(linen_teacher, marks=pytest.mark.costly),
        pytest.param(nnx_teacher, marks=pytest.mark.costly),
    ],
)
def test_another_model_that_the_loss_runs_is_repaired(case):
    loss, params, extras = case()
    trainer = start(loss, params, **extras)
    logs, [message] = told(trainer.step, [X, X, X])
    assert "Rescaled from now on" in message
    assert trainer.status().healed_steps == 1
    [expected, *_] = jax.tree.leaves(loss(params, X, **extras))
    assert logs[0]["loss"] == pytest.approx(float(expected), rel=1e-2)


# What float16 is not to blame for


@pytest.mark.costly
def test_a_diverging_run_changes_no_layer_and_ends_in_a_stall():
    def loss(params, x):
        return mse(x @ params["up"] @ params["head"])

    trainer = start(loss, rate=0.5)
    with pytest.warns(RuntimeWarning, match="diverging"), pytest.raises(StallError):
        [trainer.step(X) for _ in range(100)]
    assert plan_of(trainer).layers == ()


@pytest.mark.costly
def test_a_micro_batch_that_counts_for_nothing_is_not_taken_for_bad_data():
    def loss(params, batch):
        x, weights = batch
        return (network(params, x)[:, 0] ** 2 * weights).sum() / weights.sum()

    trainer = start(loss, accumulation_steps=2, weight_fn=lambda batch: batch[1].sum())
    _, [message] = told(trainer.step, [(X * 1e4, np.float32(np.arange(8) < 4))])
    assert "halfstep repaired" in message


# Memory

WIDTH = 96


@pytest.mark.costly
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_check_or_heal_holds_a_float32_copy_of_a_frozen_base(dtype):
    base = [jnp.asarray(normal(WIDTH, WIDTH, seed=seed) / 10, dtype) for seed in range(6)]
    most_wide_copies = 0

    def count_wide_copies(_):
        nonlocal most_wide_copies
        alive = [x for x in jax.live_arrays() if x.size == WIDTH**2 and x.dtype == "float32"]
        most_wide_copies = max(most_wide_copies, len(alive))

    def loss(params, x):
        x = x @ params
        for weight in base:
            x = normalized(x) @ weight.T
        jax.debug.callback(count_wide_copies, x)
        return jnp.mean((x - 1) ** 2)

    trainer = start(loss, normal(8, WIDTH) * 3)
    _, [message] = told(trainer.step, [X, X * 1e4])
    assert "halfstep repaired" in message
    assert most_wide_copies <= 1

    in_float32 = trainer._function.mixing.in_float32().of(loss)
    _, pull_back = jax.vjp(lambda params: in_float32(params, X), normal(8, WIDTH))
    kept = [x.dtype for x in jax.tree.leaves(pull_back) if np.size(x) == WIDTH**2]
    assert set(kept) == {jnp.dtype(dtype)}


def test_batches_that_now_and_then_need_a_scale_that_leaves_nothing_are_healed():
    def direction_loss(params, x, dtype="float16"):
        """A row of zeros has a gradient of 1e12."""
        hidden, _ = by_hand(params, x, dtype)
        hidden = hidden.astype("float32")
        return mse(hidden * jax.lax.rsqrt(jnp.sum(hidden * hidden, -1, keepdims=True) + 1e-24))

    padded = np.concatenate([X[:7], 0 * X[7:]])
    trainer = start(direction_loss, dtype=None, rate=1.0)
    _, [repaired, lost] = told(trainer.step, [X, X, padded, X, X])
    assert repaired.startswith("Step 3: halfstep repaired the model.")
    assert "may have kept little of its gradient" in lost
    before = jax.tree.map(np.array, trainer.params)
    trainer.step(padded)
    moved = jax.tree.map(np.subtract, before, trainer.params)
    assert_close(moved, jax.grad(direction_loss)(before, padded, "float32"))


def test_an_outlier_that_a_lower_scale_serves_changes_no_layer():
    def weighted_loss(params, batch):
        x, weight = batch
        return weight * loss_fn(params, x)

    trainer = start(weighted_loss, rate=1e-9)
    logs, said = told(trainer.step, [(X, np.float32(weight)) for weight in (1, 1, 1e6, 1)])
    assert trainer.status().retried_steps >= 2
    assert (said, plan_of(trainer).layers, logs[-1]["skipped_steps"]) == ([], (), 0)
