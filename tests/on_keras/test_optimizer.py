"""`LossScaleOptimizer` beside the bare optimizer and the stock wrapper."""

import warnings

import keras
import numpy as np
import pytest
from keras import ops, optimizers
from support import problem
from support.keras_runs import make_model, scaled_gradients, values
from support.problem import assert_moved_like, assert_same_bits, batch

from halfstep import Backoff, Fixed, StallError
from halfstep.keras import LossScaleOptimizer

pytestmark = pytest.mark.keras


def variables():
    return [
        keras.Variable(np.float32([1, -2, 3]), name="kernel"),
        keras.Variable([0.5], name="bias"),
    ]


def apply(optimizer, grads, weights):
    """Apply true gradients to any optimizer, by scaling them as its loss would be."""
    scale = optimizer.scale_loss(ops.ones(()))
    scaled = [g if g is None else ops.array(np.float32(g)) * scale for g in grads]
    if type(optimizer) is not optimizers.LossScaleOptimizer or keras.backend.backend() != "jax":
        optimizer.apply(scaled, weights)
        return
    if not optimizer.built:  # On JAX the stock class has no working `apply`.
        optimizer.build(weights)
    params, state = optimizer.stateless_apply(
        [v.value for v in optimizer.variables], scaled, [w.value for w in weights]
    )
    for variable, value in zip([*weights, *optimizer.variables], [*params, *state], strict=True):
        variable.assign(value)


def gradients(count):
    rng = np.random.default_rng(0)
    return [[rng.normal(size=3), rng.normal(size=1)] for _ in range(count)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5), momentum=0.9),
        lambda: optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3),
        lambda: optimizers.AdamW(0.1, weight_decay=0.5, gradient_accumulation_steps=3),
        lambda: optimizers.RMSprop(0.1, clipnorm=0.1),
        lambda: optimizers.Lion(0.1, clipvalue=0.1),
    ],
    ids=["schedule", "ema", "accumulation", "clipnorm", "clipvalue"],
)
def test_skips_aside_it_is_the_bare_optimizer(make):
    bare, wrapped, ours, theirs = make(), LossScaleOptimizer(make()), variables(), variables()
    for optimizer in (bare, wrapped):
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    for step, grads in enumerate(gradients(7)):
        if step in (1, 4):
            apply(wrapped, [grads[0], [np.nan]], ours)
        apply(bare, grads, theirs)
        apply(wrapped, grads, ours)
    bare.finalize_variable_values(theirs)
    wrapped.finalize_variable_values(ours)
    assert_same_bits(values(ours), values(theirs))
    assert_same_bits(values(wrapped.inner_optimizer.variables), values(bare.variables))
    assert int(wrapped.iterations) == int(bare.iterations)


def test_backoff_gives_the_stock_scales():
    stock = optimizers.LossScaleOptimizer(optimizers.SGD(), 64.0, 3)
    ours, weights = LossScaleOptimizer(optimizers.SGD(), 64.0, 3), variables()
    assert ours.rule == Backoff(64.0, growth_interval=3)
    for bad in np.random.default_rng(0).random(12) < 0.2:
        for optimizer in (stock, ours):
            apply(optimizer, [np.zeros(3), [np.inf if bad else 1.0]], weights)
        assert_same_bits(values(ours.variables[2:4]), values(stock.variables[2:4]))


def test_settings_reach_the_inner_optimizer():
    inner = optimizers.Adam(0.1, beta_1=0.7, use_ema=True, weight_decay=0.2)
    optimizer = LossScaleOptimizer(inner)
    assert (optimizer.beta_1, optimizer.use_ema, optimizer.weight_decay) == (0.7, True, 0.2)
    optimizer.learning_rate, optimizer.beta_1, optimizer.clipnorm = 0.5, 0.6, 2.0
    assert (float(inner.learning_rate), inner.beta_1, inner.clipnorm) == (0.5, 0.6, 2.0)
    with pytest.raises(AttributeError, match="rule="):
        optimizer.loss_scale_factor = 8.0


@pytest.mark.parametrize("source", [LossScaleOptimizer, optimizers.LossScaleOptimizer, None])
def test_set_weights(source):
    weights, inner = variables(), optimizers.Adam()
    trained = source(inner, initial_scale=32.0) if source else inner
    apply(trained, gradients(1)[0], weights)
    fresh = LossScaleOptimizer(optimizers.Adam(), initial_scale=8.0)
    fresh.build(weights)
    fresh.set_weights(values(trained.variables))
    assert_same_bits(values(fresh.inner_optimizer.variables), values(inner.variables))
    assert fresh.status().scale == (float(trained.dynamic_scale) if source else 8.0)
    with pytest.raises(ValueError, match="Received: 2 weights"):
        fresh.set_weights(fresh.get_weights()[:2])


def test_missing_gradients_are_no_overflow():
    optimizer, weights = LossScaleOptimizer(optimizers.SGD(1.0)), variables()
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        apply(optimizer, [None, [0.25]], weights)
    with pytest.warns(UserWarning, match="No variable has a gradient"):
        apply(optimizer, [None, None], weights)
    assert_same_bits(values(weights), [np.float32([1, -2, 3]), np.float32([0.25])])
    assert optimizer.status().skipped_steps == 0


def test_one_nan_in_a_large_gradient_is_seen():
    optimizer, grad = LossScaleOptimizer("sgd"), np.ones(200_000)
    grad[123_456] = np.nan
    apply(optimizer, [grad], [keras.Variable(np.zeros(200_000, np.float32))])
    assert optimizer.status().last_step_skipped


def test_unscale_is_pure():
    model, optimizer = make_model(), LossScaleOptimizer(optimizers.SGD(2.0**-4), rule=Fixed(64))
    x, y, _ = data = batch()
    grads = scaled_gradients(model, optimizer, lambda: keras.losses.MeanSquaredError()(y, model(x)))
    expected = problem.gradients(problem.train([]), data)
    np.testing.assert_allclose(values(optimizer.unscale(grads))[0], expected[0], atol=1e-2)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    assert_moved_like(model.get_weights(), problem.train([data]))


def test_a_float16_loss_is_scaled_in_float32():
    scaled = LossScaleOptimizer("sgd").scale_loss(ops.array(100.0, "float16"))
    assert float(scaled) == 100 * 2.0**15


def test_float8_bookkeeping_is_not_unscaled():
    def train(optimizer):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        model.layers[0].quantize("float8")
        model.compile(optimizer, "mse")
        model.train_on_batch(*batch()[:2])
        return {v.name: v.numpy() for v in model.weights}

    ours, bare = train(LossScaleOptimizer("sgd", rule=Fixed(16))), train("sgd")
    for name in ("inputs_amax_history", "kernel_amax_history", "kernel", "bias"):
        np.testing.assert_allclose(ours[name], bare[name], rtol=1e-5)


def test_a_loop_that_never_scales_is_warned_once():
    optimizer, weights = LossScaleOptimizer("sgd"), variables()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            optimizer.apply([ops.ones(3), ops.ones(1)], weights)
    assert sum("never scaled" in str(w.message) for w in caught) == 1


def test_wrong_use_says_what_to_write():
    optimizer = LossScaleOptimizer("sgd")
    with pytest.raises(AttributeError, match=r"optimizer\.scale_loss\(loss\)"):
        optimizer.get_scaled_loss(1.0)
    with pytest.raises(AttributeError, match="Delete the call"):
        optimizer.get_unscaled_gradients([])
    with pytest.raises(ValueError, match=r"halfstep\.Fixed"):
        LossScaleOptimizer("sgd", dynamic=False)
    with pytest.raises(ValueError, match="unscaled twice"):
        LossScaleOptimizer(optimizer)
    with pytest.raises(ValueError, match="one or the other"):
        LossScaleOptimizer("sgd", dynamic_growth_steps=5, rule=Fixed(1))
    with pytest.raises(ValueError, match="Received: 1 gradients"):
        optimizer.apply([None], variables())


def test_fit_without_prepare_reports_a_stall_and_spares_the_weights_from_ema():
    model, rule = make_model(), Backoff(2, min_scale=1, stall_after=2)
    model.compile(LossScaleOptimizer(optimizers.SGD(use_ema=True), rule=rule), "mse")
    x, y, weight = batch(size=2.0**30)
    with pytest.warns(RuntimeWarning, match="Training has stalled"):
        model.fit(x, y, sample_weight=weight, batch_size=2, verbose=0)
    assert_same_bits(model.get_weights(), [problem.KERNEL, problem.BIAS])
    with pytest.raises(StallError):
        model.optimizer.status().check()


@pytest.mark.backends("jax", "torch")
def test_stateless_apply_equals_apply_and_leaves_the_variables_alone():
    stateful, stateless = (LossScaleOptimizer("adam", 4.0, 2) for _ in range(2))
    weights, untouched = variables(), variables()
    stateless.build(untouched)
    state, params = ([ops.array(x) for x in values(vs)] for vs in (stateless.variables, untouched))
    for grads in [*gradients(3), [np.ones(3), [np.inf]]]:
        apply(stateful, grads, weights)
        scaled = [ops.array(np.float32(g)) * stateless.scale_loss(1.0, state) for g in grads]
        params, state = stateless.stateless_apply(state, scaled, params)
    assert_same_bits(values([*params, *state]), values([*weights, *stateful.variables]))
    assert_same_bits(values(untouched), values(variables()))
    assert stateless.status(state) == stateful.status() != stateless.status()


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("ids", [[1, 3, 1], [4, 1, 3, 1, 4, 4]], ids=["few", "more than rows"])
def test_sparse_gradients_stay_sparse_and_equal_dense_ones(mode, ids):
    import tensorflow as tf

    class Spy(optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            kinds.append(type(gradient))
            super().update_step(gradient, variable, learning_rate)

    kinds, (table, dense_table) = [], (keras.Variable(np.ones((5, 2), "float32")) for _ in range(2))
    optimizer, bare = LossScaleOptimizer(Spy(0.1), rule=Fixed(8)), optimizers.Adam(0.1)
    optimizer.build([table])

    def step(size):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(size * tf.reduce_sum(tf.gather(table.value, ids)))
        optimizer.apply(tape.gradient(loss, [table]))

    step = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    for size in (1.0, np.inf, 2.0):
        step(tf.constant(size))
    for size in (1.0, 2.0):
        counts = np.bincount(ids, minlength=5).astype("float32")
        bare.apply([tf.constant(size * np.stack([counts] * 2, 1))], [dense_table])
    assert set(kinds) == {tf.IndexedSlices}
    np.testing.assert_allclose(table.numpy(), dense_table.numpy(), rtol=1e-6)


@pytest.mark.filterwarnings("error:These trainable weights")
def test_trainable_bfloat16_weights_are_warned_of_once():
    frozen = keras.layers.Dense(4, dtype="bfloat16", trainable=False)
    trained = keras.layers.Dense(1, use_bias=False, dtype="bfloat16", name="trained")
    mixed = keras.layers.Dense(1, dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((4,)), frozen, trained, mixed], name="net")
    optimizer = LossScaleOptimizer("sgd")
    with pytest.warns(RuntimeWarning, match=r"bfloat16: 'net/trained/kernel'\. .*dtype policy"):
        optimizer.build(model.trainable_variables)
    optimizer.build(model.trainable_variables)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("dense_shape", [None, (3, 1), (9, 1)], ids=str)
def test_sparse_gradients_may_be_made_of_tuples(dense_shape):
    import tensorflow as tf

    table = keras.Variable(np.zeros(dense_shape or (3, 1), "float32"))
    optimizer = LossScaleOptimizer(optimizers.SGD(1.0), rule=Fixed(1))
    gradient = tf.IndexedSlices(tf.constant([[1.0], [2.0], [4.0]]), (0, 2, 0), dense_shape)
    optimizer.apply([gradient], [table])
    assert table.numpy()[:3, 0].tolist() == [-5, 0, -2]
