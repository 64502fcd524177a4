"""`full_range` and plans with rescaled layers, on whole functions, against the float32 function."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from support import messages
from support.stablehlo import float16_share, multiply_adds

from halfstep import Fixed, diagnose, full_range, repair
from halfstep.diagnosis.plan import Plan
from halfstep.jax import Trainer, _precision, autocast, loss_scaled, value_and_grad


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), "float32")


X = normal(8, 8) * 1e3
PARAMS = {"up": {"kernel": normal(8, 8, seed=1) * 1e3}, "down": {"kernel": normal(8, 4) / 1e7}}
UP, DOWN = 8 * 8 * 8, 8 * 8 * 4  # Their multiply-adds.


def distance(actual, expected):
    actual, expected = (np.float64(ravel_pytree(tree)[0]) for tree in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def network(params, x, dtype="float32"):
    hidden = jax.nn.relu(x.astype(dtype) @ params["up"]["kernel"].astype(dtype))
    return hidden @ params["down"]["kernel"].astype(dtype)


def loss(params, x, dtype="float32"):
    return jnp.mean(network(params, x, dtype) ** 2)


def loss_by_hand(params, x):
    return loss(params, x, "float16")


def gradient(function):
    return jax.jit(jax.grad(function))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_it_gives_the_float32_gradient_with_no_loss_scale(dtype, factor):
    def scaled(function):
        return jax.jit(jax.grad(lambda params, x, factor: function(params, x) * factor))

    ours = scaled(full_range(functools.partial(loss, dtype=dtype)))
    assert float16_share(ours, PARAMS, X, factor) == 1
    assert distance(ours(PARAMS, X, factor), scaled(loss)(PARAMS, X, factor)) < 3e-3


def test_results_are_float32_and_what_is_only_handed_on_keeps_its_dtype():
    def function(w, x):
        return x.astype("float16") @ w, w, x.argmax()

    w = PARAMS["up"]["kernel"].astype("float16")
    result, same, index = jax.jit(full_range(function))(w, X)
    assert [each.dtype for each in (result, same, index)] == ["float32", "float16", "int32"]
    assert distance(result, X @ w) < 1e-3


def careful(w, x, dtype=None):
    dtype = dtype or w.dtype
    hidden = x.astype(dtype) @ w.astype(dtype)
    if hidden.dtype == jnp.float16:
        limit = jnp.finfo(hidden.dtype).max - 1000
        hidden = jnp.clip(jnp.clip(hidden, -limit, limit), -65504, 65504)
    return hidden


def clamps_early(w, x):
    hidden = x.astype(w.dtype) @ w
    return hidden.clip(-1e4, 1e4) if hidden.dtype == jnp.float16 else hidden


def needs_float16(w, x):
    def layer(hidden, _):
        return (hidden @ w).astype("float16"), None

    return jax.lax.scan(layer, x.astype(w.dtype), length=1)[0]


@pytest.mark.parametrize(
    "function",
    [careful, functools.partial(careful, dtype="float16"), clamps_early, needs_float16],
    ids=["careful", "careful by hand", "clamps early", "needs float16"],
)
def test_a_function_that_sees_float16_gives_its_float32_result(function):
    w = PARAMS["up"]["kernel"].astype("float16")
    assert distance(jax.jit(full_range(function))(w, X), X @ w) < 1e-3


def test_a_mask_of_float16s_lowest_number_still_hides_scores_that_are_lower():
    def attend(dtype, query, key):
        mask = nn.make_causal_mask(query[..., 0, 0])
        return nn.dot_product_attention_weights(query, key, mask=mask, dtype=dtype)

    query, key = jnp.full((1, 4, 1, 8), 1e3), jnp.full((1, 4, 1, 8), -1e3)
    actual = jax.jit(full_range(functools.partial(attend, jnp.float16)))(query, key)
    np.testing.assert_allclose(actual, attend(jnp.float32, query, key), atol=1e-3)


def test_a_cast_inside_a_custom_derivative_is_undone():
    @jax.custom_jvp
    def doubled(x):
        return (x.astype("float16") * 2).astype("float32")

    doubled.defjvps(lambda tangent, result, x: 2 * tangent)
    np.testing.assert_array_equal(jax.jit(full_range(doubled))(X * 1e3), X * 1e3 * 2)


def test_a_module_with_stored_float16_weights():
    model = eqx.nn.MLP(8, 2, 8, 1, key=jax.random.key(0), dtype=jnp.float16)
    ours = jax.vmap(full_range(model))
    assert float16_share(ours, X) == 1
    assert distance(jax.jit(ours)(X * 1e9), jax.vmap(model)(X * 1e9)) < 3e-3


def test_a_module_that_it_returns_can_be_trained():
    def model_loss(model):
        return jnp.mean(jax.vmap(model)(X * 1e3) ** 2)

    model = eqx.nn.MLP(8, 2, 8, 1, key=jax.random.key(0))
    module_gradient = eqx.filter_jit(eqx.filter_grad(model_loss))
    assert float16_share(module_gradient, full_range(model)) == 1
    assert distance(module_gradient(full_range(model)), module_gradient(model)) < 3e-3


def test_a_linen_module_is_taken_by_its_apply_or_once_it_is_bound():
    model = nn.Dense(8, use_bias=False, dtype="float16")
    variables = {"params": {"kernel": PARAMS["up"]["kernel"].astype("float16")}}
    expected = X @ PARAMS["up"]["kernel"]
    assert distance(jax.jit(full_range(model.apply))(variables, X), expected) < 1e-3
    assert distance(jax.jit(full_range(model.bind(variables)))(X), expected) < 1e-3
    with pytest.raises(TypeError, match=r"full_range\(model.apply\).*a Dense"):
        full_range(model)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.costly)])
def test_a_linen_model_that_was_cast_by_hand_decodes_with_its_cache(dtype):
    def decoded(dtype, transform):
        model = nn.MultiHeadAttention(2, dtype=dtype, decode=True)
        variables = jax.jit(model.init)(jax.random.key(0), X[None])
        step = jax.jit(transform(functools.partial(model.apply, mutable=["cache"])))
        outputs = []
        for token in X[:3] * 1e3:
            output, changed = step(variables, token[None, None])
            variables = variables | changed
            outputs.append(output)
        return outputs

    assert distance(decoded(dtype, full_range), decoded("float32", lambda step: step)) < 3e-3


@pytest.mark.parametrize("transform", [autocast, full_range])
def test_no_tracer_leaks(transform):
    with jax.checking_leaks():
        jax.eval_shape(jax.grad(transform(loss)), PARAMS, X)


GROUPS = np.arange(8) % 3

WITH_BODIES = {
    "segment_sum": lambda x: jax.ops.segment_sum(x, GROUPS, 3),
    "segment_max": lambda x: jax.ops.segment_max(x, GROUPS, 3),
    "diagonal": jnp.diagonal,
    "reduce": lambda x: jax.lax.reduce(x, jnp.zeros((), x.dtype), lambda a, b: a + b, [0]),
}


@pytest.mark.filterwarnings("error:halfstep cannot rescale")
@pytest.mark.parametrize("name", WITH_BODIES)
def test_scatters_and_reductions_that_were_cast_by_hand_have_float32s_range(name):
    def function(dtype, x):
        return jnp.sum(WITH_BODIES[name](x.astype(dtype)) ** 2)

    ours = jax.jit(jax.value_and_grad(full_range(functools.partial(function, "float16"))))
    expected = jax.jit(jax.value_and_grad(functools.partial(function, "float32")))(X * 1e3)
    for actual, wanted in zip(ours(X * 1e3), expected, strict=True):
        assert distance(actual, wanted) < 1e-6


def among_positives(x):
    return {"where": x > 0, "axis": 1}


WITH_INFINITIES = {
    "running minimum": lambda x: jnp.minimum(jnp.full(8, jnp.inf, x.dtype), x),
    "running maximum": lambda x: jnp.maximum(jnp.full(8, -jnp.inf, x.dtype), x),
    "initial": lambda x: jnp.min(x, initial=jnp.inf, **among_positives(x)),
    "softmax": lambda x: jax.nn.softmax(-x, **among_positives(x)),
    "segment_min": lambda x: jax.ops.segment_min(x, GROUPS, 4),
    "segment_max": lambda x: jax.ops.segment_max(x, GROUPS, 4),
    "set": lambda x: x.at[0].set(-jnp.inf),
}


def assert_infinities_are_kept(name, transform):
    def function(dtype, x):
        return WITH_INFINITIES[name](x.astype(dtype))

    by_hand = transform(lambda x: function("float16", x).astype("float32"))
    np.testing.assert_allclose(jax.jit(by_hand)(X * 1e9), function("float32", X * 1e9), rtol=1e-6)


@pytest.mark.parametrize("name", WITH_INFINITIES)
def test_an_infinity_in_code_that_was_cast_by_hand_stays_one(name):
    assert_infinities_are_kept(name, full_range)


@pytest.mark.parametrize("name", ["running minimum", "segment_min", "segment_max", "set"])
def test_a_plan_keeps_an_infinity_that_cannot_be_a_rounded_mask(name):
    assert_infinities_are_kept(name, lambda function: repair(function, ["<model>"]))


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_plan_reads_a_rounded_mask_as_finite():
    def attend(dtype, x):
        scores = jnp.where(x > 1e4, x.astype(dtype), jnp.full(8, -1e9, dtype))
        return jax.nn.softmax(scores).astype("float32")

    repaired = repair(functools.partial(attend, "float16"), ["<model>"])
    np.testing.assert_allclose(jax.jit(repaired)(X), attend("float32", X))


@pytest.mark.parametrize("factor", [1e-15, 1e9])
def test_frexp_and_ldexp_have_float32s_range(factor):
    def function(dtype, x):
        x = x.astype(dtype)
        return jnp.frexp(x), jnp.ldexp(x, 3)

    actual = jax.jit(full_range(functools.partial(function, "float16")))(X * factor)
    jax.tree.map(np.testing.assert_allclose, actual, function("float32", X * factor))


@pytest.mark.filterwarnings("error:The constant")
def test_a_zero_in_a_function_of_jaxs_own_is_not_taken_for_a_lost_factor():
    actual = jax.jit(full_range(lambda x: jnp.sinc(x.astype("float16"))))(X / 1e3)
    assert distance(actual, jnp.sinc(X / 1e3)) < 3e-3


@pytest.mark.filterwarnings("error:A float16 array")
def test_a_gradient_in_float16_is_told_and_a_frozen_weight_is_not():
    function = full_range(lambda w, x: jnp.sum(x @ w))
    w = PARAMS["up"]["kernel"].astype("float16")
    jax.eval_shape(jax.grad(function, 1), w, X)
    with pytest.warns(RuntimeWarning, match=r"float16 array of shape \(8, 8\).*in float32"):
        jax.eval_shape(jax.grad(function), w, X)


def test_a_window_with_a_rule_of_its_own_has_float32s_range():
    def pooled(dtype, x):
        x = x.astype(dtype)
        zero = jnp.zeros((), dtype)
        return jax.lax.reduce_window(x, zero, lambda a, b: a + b, (2, 2), (2, 2), "VALID")

    actual = jax.jit(full_range(functools.partial(pooled, "float16")))(X * 1e3)
    assert distance(actual, pooled("float32", X * 1e3)) < 1e-6


def test_a_scatter_that_overflows_is_diagnosed_and_repaired():
    def function(w, x):
        sums = jax.ops.segment_sum((x * w).astype("float16"), GROUPS, 3)
        return sums.astype("float32").mean()

    w, x = jnp.full(8, 1e2), jnp.full((8, 8), 3e2)
    report = diagnose(w, x, function)
    assert "scatter-add" in report.culprits
    assert jax.jit(repair(function, report))(w, x) == pytest.approx(8e4)


def test_code_outside_jax_gets_the_dtype_that_it_was_written_for_and_that_is_told():
    def function(x):
        x = x.astype("float16")
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.warns(RuntimeWarning, match="`pure_callback`.*may overflow"):
        assert distance(jax.jit(full_range(function))(X), -X) < 1e-3
    assert distance(jax.jit(repair(function, ["<model>"]))(X), -X) < 1e-3


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    ("operation", "constant"), [(jnp.multiply, 1e5), (jnp.multiply, 1e-9), (jnp.divide, 1e5)]
)
def test_a_factor_that_tracing_has_rounded_away_is_told(operation, constant):
    def function(x):
        return operation(x.astype("float16"), constant)

    with pytest.warns(RuntimeWarning, match=r"test_full_range.py:\d+ is (inf|0.0) in float16"):
        jax.eval_shape(full_range(function), X)


def test_what_is_not_a_function_is_refused_and_errors_in_a_function_come_through():
    with pytest.raises(TypeError, match=r"pass the function and not its parameters.*a dict"):
        full_range(PARAMS)
    with pytest.raises(TypeError, match="contracting dimensions"):
        full_range(jnp.matmul)(X, X[:3].astype("float16"))
    assert full_range(lambda x: x)(1) == 1


def test_the_highest_precision_and_outer_products_stay_float32():
    def function(x):
        return jnp.matmul(x, x, precision="highest") + x[:, :1] @ x[:1]

    assert float16_share(full_range(function), X) == 0


def with_own_batching(function):
    wrapped = jax.custom_batching.custom_vmap(function)
    wrapped.def_vmap(lambda size, batched, *args: (jax.vmap(function)(*args), True))
    return wrapped


def test_what_cannot_be_rescaled_runs_in_float32_and_is_told():
    def experts(x):
        x = x.astype("float16")
        return jax.lax.ragged_dot(x, jnp.stack([x, x]), jnp.array([3, 5]))

    with pytest.warns(RuntimeWarning, match="`ragged_dot_general`, so it runs in float32"):
        assert distance(jax.jit(full_range(experts))(X), X @ X) < 1e-6
    with pytest.warns(RuntimeWarning, match="`custom_vmap_call`.*stay in float32"):
        assert distance(full_range(with_own_batching(jnp.matmul))(X, X), X @ X) < 1e-6
    with pytest.warns(RuntimeWarning, match="`custom_vmap_call`.*may overflow"):
        full_range(with_own_batching(lambda x: x.astype("float16") ** 2))(X)


@pytest.mark.filterwarnings("ignore:halfstep cannot rescale")
def test_a_report_counts_each_product_as_it_runs():
    @jax.custom_jvp
    def thrice(x, w):
        return jax.lax.scan(lambda h, _: (h @ w, None), x, length=3)[0]

    thrice.defjvp(lambda primals, tangents: jax.jvp(thrice.fun, primals, tangents))

    def function(w, x):
        return jnp.mean(thrice(with_own_batching(jnp.matmul)(x, x), w) ** 2)

    assert diagnose(X / 1e3, X, full_range(function)).float16_share == 0.75


def planned(function, float32=(), rescaled=()):
    return _precision.apply(function, Plan((*float32, *rescaled), rescaled_layers=rescaled))


def test_a_layer_gets_the_strongest_treatment_of_the_names_around_it():
    inner = planned(network, float32=["up/dot_general"], rescaled=["<model>"])
    outer = planned(network, float32=["up"], rescaled=["up/dot_general", "down"])
    for function in (inner, outer):
        assert multiply_adds(function, PARAMS, X) == {"f32": UP, "f16": DOWN}
        assert distance(jax.jit(function)(PARAMS, X), network(PARAMS, X)) < 3e-3


def test_a_list_of_names_still_means_float32_products():
    assert multiply_adds(repair(network, ["up", "down"]), PARAMS, X) == {"f32": UP + DOWN}


NESTED = {
    "in autocast": lambda f: autocast(full_range(f)),
    "around autocast": lambda f: full_range(autocast(f)),
    "twice": lambda f: full_range(full_range(f)),
    "in a plan": lambda f: planned(full_range(f), rescaled=["up"]),
}


@pytest.mark.parametrize("name", NESTED)
def test_nesting_neither_undoes_nor_doubles_it(name):
    nested, once = gradient(NESTED[name](loss)), gradient(full_range(loss))
    assert multiply_adds(nested, PARAMS, X) == multiply_adds(once, PARAMS, X)
    assert distance(nested(PARAMS, X), once(PARAMS, X)) < 1e-6


@pytest.mark.parametrize(
    ("outer", "share", "tolerance"),
    [(autocast, 1, 3e-3), (full_range, 1, 3e-3), (lambda f: repair(f, ["<model>"]), 0, 1e-6)],
    ids=["autocast", "full_range", "float32"],
)
def test_a_gradient_of_it_can_be_rewritten_again(outer, share, tolerance):
    function = outer(jax.grad(full_range(loss)))
    assert float16_share(function, PARAMS, X) == share
    assert distance(jax.jit(function)(PARAMS, X), gradient(loss)(PARAMS, X)) < tolerance


def test_a_diagnosis_of_it_has_a_true_float32_reference():
    x = X * 1.3
    report = diagnose(PARAMS, x, full_range(loss_by_hand))
    assert report.ok
    assert report.float16_share == 1
    assert report.float32_loss == pytest.approx(float(loss(PARAMS, x)), rel=1e-6)
    assert report.float16_loss != pytest.approx(report.float32_loss, rel=1e-5)


@pytest.mark.costly
def test_a_diagnosis_of_it_finds_the_product_that_needs_more_digits():
    def fourier_loss(params, x):
        return jnp.mean((jnp.sin(x @ params["frequencies"]) @ params["out"] - 1) ** 2)

    params = {"frequencies": normal(8, 8, seed=1), "out": normal(8, 8, seed=2)}
    function = full_range(fourier_loss)
    report = diagnose(params, X, function)
    assert (report.float32_layers, report.rescaled_layers) == (["frequencies/dot_general"], [])
    repaired = gradient(repair(function, report))
    assert distance(repaired(params, X), gradient(fourier_loss)(params, X)) < 3e-3


@pytest.mark.parametrize("dtype", [None, jnp.float16])
def test_it_trains_in_the_trainer_with_state_in_float16(dtype):
    def with_state(params, x, state):
        return loss_by_hand(params, x), state + x.astype("float16").mean()

    state = jnp.zeros((), "float16")
    options = {"state": state, "rule": Fixed(1), "dtype": dtype, "retries": 1}
    trainer = Trainer(full_range(with_state), PARAMS, optax.sgd(1e-15), **options)
    trainer.step(X)
    moved = trainer.params["down"]["kernel"] - PARAMS["down"]["kernel"]
    assert distance(moved, -1e-15 * gradient(loss)(PARAMS, X)["down"]["kernel"]) < 3e-3
    trainer.step(X)
    assert (trainer.status().applied_steps, trainer.state.dtype) == (2, "float16")


def test_it_works_beside_a_loss_scale():
    state = loss_scaled(optax.sgd(1.0), Fixed(2**20)).init(PARAMS)
    _, gradients = jax.jit(value_and_grad(full_range(loss_by_hand)))(state, PARAMS, X)
    unscaled = jax.tree.map(lambda each: each / 2**20, gradients)
    assert distance(unscaled, gradient(loss)(PARAMS, X)) < 3e-3


@pytest.mark.costly
def test_a_healed_trainer_and_one_that_resumes_it_multiply_in_float16():
    def start():
        return Trainer(loss, PARAMS, optax.sgd(1e-15), dtype=jnp.float16, heal=True)

    healed, resumed = start(), start()
    with messages.recorded():
        healed.step(X)
    resumed.load_state_dict(healed.state_dict())
    for trainer in (healed, resumed):
        function = gradient(trainer._function.mixed_loss_fn)
        assert float16_share(function, PARAMS, X) == 1
        assert distance(function(PARAMS, X), gradient(loss)(PARAMS, X)) < 3e-3


@pytest.mark.costly
def test_a_frozen_float16_base_is_healed_and_never_widened():
    base = (normal(8, 13) * 1e3).astype("float16")

    def adapted(params, x):
        x = x.astype("float16")
        update = x @ params["a"].astype("float16") @ params["b"].astype("float16")
        return jnp.mean(((x @ base + update).astype("float32") / 1e6) ** 2)

    params = {"a": normal(8, 2, seed=1) / 1e3, "b": normal(2, 13, seed=2)}
    trainer = Trainer(adapted, params, optax.sgd(1.0), heal=True)
    size = trainer.bytes_per_device()
    with messages.recorded():
        trainer.step(X)
    assert (trainer.status().applied_steps, trainer.status().healed_steps) == (1, 1)
    assert trainer.bytes_per_device() == size
    for function in (trainer._function.mixed_loss_fn, full_range(adapted)):
        both_passes = jax.jit(jax.value_and_grad(function))
        assert float16_share(both_passes, params, X) == 1
        assert "<8x13xf32>" not in both_passes.lower(params, X[:4]).as_text()


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_is_healed_in_micro_batches(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType[kind],))
    options = {"dtype": jnp.float16, "batch_sharding": jax.NamedSharding(mesh, jax.P("data"))}
    trainer = Trainer(loss, PARAMS, optax.sgd(1e-15), heal=True, accumulation_steps=2, **options)
    with pytest.warns(RuntimeWarning, match="Rescaled from now on.*100%"):
        trainer.step(X)
    moved = np.asarray(trainer.params["down"]["kernel"]) - PARAMS["down"]["kernel"]
    assert distance(moved, -1e-15 * gradient(loss)(PARAMS, X)["down"]["kernel"]) < 3e-3


class Holder:
    def __init__(self, tree):
        self.tree = tree

    def predict(self, x):
        return network(self.tree, x)


def predict(x, tree):
    return network(tree, x)


def closing_over(tree):
    return lambda x: network(tree, x)


CALLS = {
    "second": lambda fix, tree, x: fix(predict)(x, tree),
    "keyword": lambda fix, tree, x: fix(network)(x=x, params=tree),
    "after a dict": lambda fix, tree, x: fix(lambda b, t: network(t, b["x"]))({"x": x}, tree),
    "in a state": lambda fix, tree, x: fix(lambda s, x: network(s["now"], x))({"now": tree}, x),
    "in two parts": lambda fix, tree, x: fix(lambda a, x, b: network(a | b, x))(
        {"down": tree["down"]}, x, {"up": tree["up"]}
    ),
    "partial": lambda fix, tree, x: fix(functools.partial(predict, tree=tree))(x),
    "closure": lambda fix, tree, x: fix(closing_over(tree))(x),
    "jitted closure": lambda fix, tree, x: fix(jax.jit(closing_over(tree)))(x),
    "method": lambda fix, tree, x: fix(Holder(tree).predict)(x),
}


@pytest.mark.filterwarnings("error:This function has no layer")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("layers", [["up/dot_general"], ["up", "down"]], ids=str)
def test_layers_keep_their_names_wherever_the_parameters_are(name, layers):
    def call(tree, x):
        return CALLS[name](lambda function: repair(function, layers), tree, x)

    expected = multiply_adds(repair(network, layers), PARAMS, X)
    assert expected["f32"] >= UP
    assert multiply_adds(call, PARAMS, X) == expected
    assert multiply_adds(functools.partial(call, PARAMS), X) == expected


def with_einsums(params, x):
    hidden = jax.nn.relu(jnp.einsum("bi,io->bo", x, params["up"]["kernel"]))
    return jnp.mean(jnp.einsum("bi,io->bo", hidden, params["down"]["kernel"]) ** 2)


def test_an_einsum_is_named_for_its_weight():
    report = diagnose(PARAMS, X, with_einsums)
    assert report.culprits == ["up/dot_general"]
    assert multiply_adds(repair(with_einsums, ["up"]), PARAMS, X) == {"f32": UP, "f16": DOWN}


def test_a_plan_that_names_an_einsum_by_its_subscripts_still_holds():
    repaired = repair(with_einsums, ["bi,io->bo/dot_general"])
    assert multiply_adds(repaired, PARAMS, X) == {"f32": UP + DOWN}


def test_parameters_that_are_one_array_are_found_by_the_arguments_name():
    def function(x, params):
        return (x @ x) @ params

    repaired = repair(function, ["params/dot_general"])
    assert multiply_adds(repaired, X, X[:, :4]) == {"f16": UP, "f32": DOWN}


def test_a_key_of_the_batch_is_not_taken_for_a_name_scope():
    def function(tree, batch):
        with jax.named_scope("image"):
            hidden = batch["image"] @ batch["image"]
        return (hidden @ hidden) @ tree["head"]

    repaired = repair(function, ["image", "dot_general"])
    counts = multiply_adds(repaired, {"head": X[:, :4]}, {"image": X})
    assert counts == {"f32": 2 * UP, "f16": DOWN}
