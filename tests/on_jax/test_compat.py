"""The details of JAX that halfstep leans on. A failure here means that JAX moved one."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback, pallas
from jax.extend import core

from halfstep._arrays import jax as arrays
from halfstep.jax import (
    _compat,
    _fixed_bodies,
    _nnx,
    _operations,
    _tracing,
    loss_scaled,
    scale_loss,
)

X = jnp.arange(16.0).reshape(4, 4)


def last_equation(function, *args):
    return jax.make_jaxpr(function)(*args).eqns[-1]


def names_in(function, *args):
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return {eqn.primitive.name for eqn in _operations.everywhere_in(jaxpr)}


def mesh(kind="Auto"):
    return jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType[kind],))


def on_shards(function, out_specs):
    return jax.shard_map(function, mesh=mesh(), in_specs=jax.P("data"), out_specs=out_specs)


def test_each_kind_of_callback_is_known():
    def call_back(x):
        jax.debug.callback(print, x)
        return jax.pure_callback(np.sin, X, x), io_callback(np.sin, X, x)

    assert names_in(call_back, X) == _operations.CALLBACKS - {"buffer_callback"}


def test_the_error_of_an_ordered_callback_can_be_forgotten():
    def refuse_zero(x):
        assert x

    run = jax.jit(lambda x: jax.debug.callback(refuse_zero, x, ordered=True) or x + 1)
    with pytest.raises(_compat.ERRORS_OF_CALLBACKS), _compat.forgetting_failed_effects():
        run(0).block_until_ready()
    assert run(1) == 2


def square(x):
    return x @ x


with_jvp = jax.custom_jvp(square)
with_jvp.defjvp(lambda primals, tangents: (square(*primals), *tangents))

with_vjp = jax.custom_vjp(square)
with_vjp.defvjp(lambda x: (square(x), None), lambda _, gradient: (gradient,))


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (jax.jit(square), _operations.JITS),
        (jax.checkpoint(square), _operations.CHECKPOINTS),
        (with_jvp, {"custom_jvp_call"}),
        (with_vjp, {"custom_vjp_call"}),
    ],
    ids=["jit", "checkpoint", "custom_jvp", "custom_vjp"],
)
def test_calls_have_their_names_and_one_body_and_can_be_bound_again(function, names):
    eqn = last_equation(function, X)
    assert eqn.primitive.name in names
    assert _compat.jaxprs_in(eqn) == [_operations.opened(_operations.body_of(eqn))]
    assert _operations.has_products(eqn)
    np.testing.assert_array_equal(_compat.bind(eqn, [X]), [square(X)])


def test_an_equation_can_be_bound_with_other_parameters():
    eqn = last_equation(lambda x: x.astype(jnp.float16), X)
    assert eqn.primitive.name == "convert_element_type"
    assert eqn.params["new_dtype"] == jnp.float16
    [result] = _compat.bind(eqn, [X], new_dtype=jnp.dtype("bfloat16"))
    assert result.dtype == jnp.bfloat16


def test_the_parameters_of_a_jit_and_a_checkpoint():
    sharding = jax.NamedSharding(mesh(), jax.P("data"))
    params = last_equation(jax.jit(square, in_shardings=sharding, out_shardings=sharding), X).params
    assert params["in_shardings"] == params["out_shardings"] == (sharding,)
    policy = jax.checkpoint_policies.dots_saveable
    params = last_equation(jax.checkpoint(square, prevent_cse=False, policy=policy), X).params
    assert (params["prevent_cse"], params["policy"]) == (False, policy)


def test_the_parts_of_a_scan():
    def scanned(weight, carry, rows):
        def body(carry, row):
            return [carry[0] @ weight, carry[1] + row], row

        return jax.lax.scan(body, [carry, carry], rows, reverse=True, unroll=2)

    eqn = last_equation(scanned, X, X[0], X)
    assert (eqn.primitive.name, _compat.scan_parts(eqn)) == ("scan", (1, 3))
    assert [eqn.params[name] for name in ("length", "reverse", "unroll")] == [4, True, 2]


def test_the_parts_of_a_while_loop():
    def looped(limit, a, b):
        return jax.lax.while_loop(lambda x: x < limit, lambda x: x * a + b, 0.0)

    eqn = last_equation(looped, 9.0, 2.0, 1.0)
    assert eqn.primitive.name == "while"
    assert (eqn.params["cond_nconsts"], eqn.params["body_nconsts"]) == (1, 2)
    assert [len(eqn.params[name].in_avals) for name in ("cond_jaxpr", "body_jaxpr")] == [2, 3]


def test_a_choice_of_platform_can_be_told_from_an_ordinary_branch():
    branch = last_equation(lambda x: jax.lax.cond(x.sum() > 0, square, jnp.sin, x), X)
    choice = last_equation(lambda x: jax.lax.platform_dependent(x, cpu=square, default=jnp.sin), X)
    assert branch.primitive.name == choice.primitive.name == "cond"
    assert len(branch.params["branches"]) == 2
    assert not branch.params.get("branches_platforms")
    assert choice.params["branches_platforms"]


def test_a_shard_map_can_be_made_again_around_another_body():
    eqn = last_equation(on_shards(lambda x: [x], [jax.P("data")]), X)
    assert eqn.primitive.name == "shard_map"
    [sums] = _compat.shard_map_like(eqn, lambda x: [x.sum(keepdims=True)])(X)
    np.testing.assert_array_equal(sums, X.sum(axis=1, keepdims=True))
    assert {"newly_manual_axes", "manual_axes"} & eqn.params.keys()


def test_a_type_says_along_which_axes_its_value_varies():
    norm = on_shards(lambda x: arrays.observe([x]).norm, jax.P())(X)
    np.testing.assert_allclose(norm, jnp.linalg.norm(X), rtol=1e-6)


def test_reshard():
    explicit = mesh("Explicit")
    with jax.set_mesh(explicit):
        moved = _compat.reshard(jnp.ones(4), jax.NamedSharding(explicit, jax.P("data")))
    assert jax.typeof(moved).sharding.spec == jax.P("data")


def test_name_scopes_are_told_from_transformations():
    def scoped(x):
        with jax.named_scope("outer"), jax.named_scope("inner"):
            return jnp.sin(x)

    assert _compat.scopes(last_equation(jax.vmap(scoped), X)) == ["outer", "inner"]


def test_an_equation_knows_who_wrote_it():
    product = last_equation(square, X)
    assert (__file__, inspect.getsourcelines(square)[1] + 1) in _compat.frames(product)
    [ours] = _compat.jaxprs_in(last_equation(jax.jit(square), X))
    [theirs] = _compat.jaxprs_in(last_equation(jnp.var, X))
    assert not _compat.is_written_by_jax(ours)
    assert _compat.is_written_by_jax(theirs)


@pytest.mark.parametrize(
    ("function", "multiply_adds"),
    [
        (lambda: jnp.ones((2, 3)) @ jnp.ones((3, 5)), 30),
        (lambda: jax.lax.conv(jnp.ones((1, 2, 4)), jnp.ones((5, 2, 3)), (1,), "VALID"), 60),
        (lambda: jax.lax.ragged_dot(jnp.ones((2, 3)), jnp.ones((2, 3, 5)), jnp.ones(2, int)), 30),
    ],
    ids=["dot", "convolution", "ragged"],
)
def test_products_and_their_parameters(function, multiply_adds):
    eqn = last_equation(function)
    assert _operations.is_product(eqn)
    assert _operations.multiply_adds(eqn) == multiply_adds
    assert {"precision", "preferred_element_type"} <= eqn.params.keys()
    assert not _operations.asks_for_float32(eqn)


def test_the_highest_precision_and_an_exponent_can_be_read():
    product = last_equation(lambda x: jnp.dot(x, x, precision="highest"), X)
    assert _operations.asks_for_float32(product)
    power = last_equation(lambda x: x**3, X)
    assert (power.primitive.name, power.params["y"]) == ("integer_pow", 3)


def test_moves_and_cheap_operations_have_their_names():
    def moves(x):
        x = jnp.split(jnp.copy(x).T.reshape(2, 8), 2)[0]
        x = jax.lax.stop_gradient(checkpoint_name(jnp.flip(x.squeeze()), "x"))
        return jax.lax.broadcast(jax.lax.slice(x, (0,), (2,)), (3,)), jnp.unstack(x)

    def cheap(x):
        x = jnp.tanh(-abs(x)) + jax.lax.logistic(x) * jax.lax.erf(x) / jax.lax.erfc(x) - x**3
        x = jnp.where(x.astype(bool), jnp.maximum(x, 0), jnp.minimum(jnp.square(x), 1))
        return jnp.split(jnp.exp(jnp.expm1(jax.lax.clamp(0.0, x, 1.0))).reshape(-1), 2), x > 0

    assert names_in(moves, X) <= _operations.MOVES | _operations.JITS
    assert names_in(cheap, X) <= _operations.CHEAP | _operations.JITS


def test_operations_that_are_never_rewritten_or_run_in_vain_have_their_names():
    def kernel(x, out):
        out[...] = square(x[...])

    assert "pallas_call" in names_in(pallas.pallas_call(kernel, X, interpret=True), X)
    assert "custom_linear_solve" in names_in(jnp.linalg.solve, X, X)
    assert "bitcast_convert_type" in names_in(lambda x: x.view(jnp.int32), X)
    assert "pure_callback" in names_in(lambda x: jax.pure_callback(np.sin, X, x), X)


def test_calls_of_code_outside_jax_have_their_names():
    from jax._src.cudnn import fused_attention_stablehlo as cudnn
    from jax.experimental import buffer_callback, io_callback

    def calls(x):
        jax.ffi.ffi_call("kernel", x)(x)
        jax.pure_callback(np.sin, x, x)
        io_callback(np.sin, x, x)
        buffer_callback.buffer_callback(print, x)(x)

    attention = {
        cudnn._dot_product_attention_fwd_p_wrapper.name,
        cudnn._dot_product_attention_bwd_p_wrapper.name,
    }
    assert names_in(calls, X) | attention == _operations.FOREIGN


def test_the_parameters_that_hold_bodies_which_only_their_primitives_run():
    def with_bodies(x):
        row = x.at[jnp.arange(2)]
        jnp.diagonal(x)
        jax.lax.reduce(x, 0.0, lambda a, b: a + b, [0])
        jax.lax.reduce_window(x, 0.0, lambda a, b: a + b, (2, 2), (1, 1), "VALID")
        return row.add(1), row.subtract(1), row.mul(2), row.min(1), row.max(1), row.apply(jnp.sin)

    jaxpr = jax.make_jaxpr(with_bodies)(X).jaxpr
    by_name = {eqn.primitive.name: eqn for eqn in _operations.everywhere_in(jaxpr)}
    for name, parameter in _fixed_bodies.BODY_PARAMETERS.items():
        assert by_name[name].params[parameter]


def test_literals_and_variables_can_be_told_apart():
    variable, literal = last_equation(lambda x: x * 2, X).invars
    assert isinstance(variable, core.Var)
    assert isinstance(literal, core.Literal)
    assert literal.val == 2
    assert _operations.is_float(variable)


def test_under_jit_alone_even_an_operation_on_constants_is_traced():
    seen = []

    def look(x):
        seen.append((arrays.is_traced(x), arrays.is_frozen(X)))
        return x

    look(1.0)
    jax.grad(look)(1.0)
    jax.jit(look)(1.0)
    assert seen == [(False, False), (True, False), (True, True)]


def test_jit_compares_the_static_data_of_a_state_when_it_reuses_a_function():
    tx = loss_scaled(optax.sgd(1.0))
    traces = []

    @jax.jit
    def scaled(state):
        traces.append(None)
        return scale_loss(1.0, state)

    first, second, unused = (tx.init(X) for _ in range(3))
    scaled(first)
    scaled(second)
    assert len(traces) == 1
    assert [state.usage.scaled for state in (first, second, unused)] == [True, True, False]


def test_a_flax_variable_is_recognized_and_named_without_its_box():
    variable = nnx.Param(X)
    split = _tracing.Split({"kernel": variable, "tied": variable})
    assert _nnx.is_variable(variable)
    assert len(split.arrays) == 1
    assert [_tracing.path_name(path) for path in split.paths] == ["kernel"]


def test_primitives_can_be_listed():
    assert {"dot_general", "square", "reduce_sum", "custom_jvp_call"} <= _compat.PRIMITIVE_NAMES


def test_the_inputs_and_constants_that_a_jit_reads_can_be_found():
    constant = jnp.ones(3)
    closed = jax.make_jaxpr(jax.jit(lambda read, unread: read * constant))(1.0, 2.0)
    assert _compat.inputs_read(closed.jaxpr) == [True, False]
    assert any(each is constant for each in _compat.constants_in(closed))
