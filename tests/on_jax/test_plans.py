"""A plan on its way from a loss function or a trainer to evaluation, checkpoints and serving."""

import functools
import pickle
import re
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from support import stored
from support.jax_runs import load_tree, save_tree
from support.ways.on_jax import NNX, WEIGHTS, Equinox, through

import halfstep
from halfstep import Plan, full_range, plan_of, repair
from halfstep.jax import Trainer, autocast
from halfstep.step import records

pytestmark = pytest.mark.filterwarnings("error:This function has no layer")

X = jax.random.normal(jax.random.key(0), (4, 8))
PARAMS = jax.tree.map(jnp.asarray, WEIGHTS)
SECOND = Plan(("second",), rescaled_layers=("second",))
EVERYTHING = Plan(("<model>",), rescaled_layers=("<model>",))


def predict(params, x):
    return through(*(params[name].__rmatmul__ for name in WEIGHTS), x)


def loss_fn(params, x):
    return jnp.mean(predict(params, x) ** 2)


@full_range
def decorated(params, x):
    return predict(params, x)


def new_trainer(loss_fn=loss_fn, params=PARAMS, **options):
    return Trainer(loss_fn, params, optax.adam(1e-3), dtype="float16", **options)


def in_float16(tree):
    return jax.tree.map(lambda x: x.astype("float16") if eqx.is_inexact_array(x) else x, tree)


def assert_close(actual, expected):
    error = np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)
    assert error < 0.02


class Net(nn.Module):
    dtype: str | None = None

    def setup(self):
        self.first = nn.Dense(8, use_bias=False, dtype=self.dtype)
        self.second = nn.Dense(8, use_bias=False, dtype=self.dtype)
        self.head = nn.Dense(8, use_bias=False, dtype=self.dtype)
        self.dropout = nn.Dropout(0.1)

    def embed(self, x):
        return self.first(x)

    def encode(self, x):
        return self.second(self.embed(x))

    def __call__(self, x, train=False):
        hidden = self.dropout(self.encode(x), deterministic=not train)
        return self.head(hidden / jnp.abs(hidden).max(axis=-1, keepdims=True))


VARIABLES = {"params": {name: {"kernel": weight} for name, weight in PARAMS.items()}}
IN_NET = "Net/Net.encode/second"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.grad,
        jax.vmap,
        eqx.filter_jit,
        nnx.jit,
        autocast,
        lambda f: jax.jit(functools.partial(f, PARAMS)),
    ],
)
def test_a_function_has_its_plan_under_any_wrapper(wrap):
    assert plan_of(wrap(loss_fn)) == Plan()
    assert plan_of(wrap(repair(loss_fn, SECOND))) == SECOND
    assert plan_of(wrap(full_range(loss_fn))) == EVERYTHING
    assert plan_of(wrap(autocast(loss_fn, float32=["head"]))) == Plan(("head",))


@pytest.mark.parametrize("model", [predict, Equinox(PARAMS), NNX(), NNX().__call__])
def test_nested_plans_are_merged(model):
    nested = full_range(jax.jit(repair(repair(model, SECOND), ["second", "head"])))
    assert plan_of(nested) == Plan(("<model>", "head", "second"), rescaled_layers=("<model>",))


@pytest.mark.parametrize("no_model", [PARAMS, X, None, "plan.json", SECOND])
def test_what_is_no_model_has_no_plan(no_model):
    with pytest.raises(TypeError, match="takes a model, a trainer or a JAX function"):
        plan_of(no_model)


def test_a_repaired_function_can_be_a_decorator_and_a_method():
    class Served:
        @full_range
        def predict(self, x):
            return predict(PARAMS, x)

    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert plan_of(Served().predict) == EVERYTHING
    assert_close(Served().predict(X), predict(PARAMS, X))


def test_a_repaired_module_shows_its_weights_and_compiles_once():
    one, other = (repair(Equinox(PARAMS), ["weights/second"]) for _ in range(2))
    assert len(jax.tree.leaves(one)) == 3
    assert jax.tree.structure(one) == jax.tree.structure(other)


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("method", ["__call__", "encode", "embed"])
@pytest.mark.parametrize("layer", [IN_NET, f"{IN_NET}/dot_general", f"forward/{IN_NET}"])
def test_a_plan_fits_each_method_of_a_linen_module(layer, method, dtype):
    plan = Plan((layer, "Net/dropout", "Net/exp", "integer_pow", "loss/exp"))
    expected = Net().apply(VARIABLES, X, method=method)
    assert_close(repair(Net(dtype).apply, plan)(VARIABLES, X, method=method), expected)
    closure = functools.partial(Net(dtype).apply, in_float16(VARIABLES), method=method)
    assert_close(repair(closure, plan)(X), expected)


def test_a_plan_from_a_method_fits_the_whole_module():
    assert_close(repair(Net().apply, ["Net.encode/second"])(VARIABLES, X), predict(PARAMS, X))


@pytest.mark.parametrize("name", ["integer_pow", "custom_jvp_call/log1p", "first/square"])
def test_the_operations_of_a_loss_are_not_missed(name):
    assert repair(lambda params, x: x @ params["first"], [name])(PARAMS, X).shape == X.shape


@pytest.mark.parametrize("name", ["third", "third/dot_general", "Other/second", "Net/third"])
def test_a_plan_for_another_model_is_refused(name):
    for function, params in [(predict, PARAMS), (Net().apply, VARIABLES)]:
        with pytest.raises(ValueError, match=f"has no layer '{name}'"):
            repair(function, [name, "log"])(params, X)
    with pytest.warns(RuntimeWarning, match=f"has no layer '{name}'"):
        repair(predict, [name, "second"])(PARAMS, X)


def test_a_layer_that_runs_under_another_name_is_missed():
    with pytest.raises(ValueError, match="has no layer 'second'"):
        repair(Net().apply, ["second"])(VARIABLES, X)


def test_weights_in_float16_leave_the_other_arithmetic_in_float32():
    def normalized(params, x):
        hidden = x @ params["first"]
        return hidden / jnp.sqrt(jnp.sum(hidden**2)) @ params["second"]

    actual = repair(normalized, SECOND)(*in_float16((PARAMS, X)))
    assert_close(actual, normalized(PARAMS, X))


def test_a_plan_finds_the_weights_of_a_module_under_vmap():
    served = repair(jax.vmap(Equinox(PARAMS)), ["weights/second"])
    assert_close(served(X), predict(PARAMS, X))


@pytest.mark.parametrize(
    "wrap",
    [
        eqx.filter_jit,
        eqx.filter_vmap,
        lambda model: eqx.nn.Sequential([eqx.nn.Lambda(model)]),
        lambda model: repair(model, ["weights/head"]),
    ],
)
def test_a_plan_finds_a_module_inside_a_wrapper(wrap):
    served = repair(wrap(Equinox(in_float16(PARAMS))), Plan(("weights/second",)))
    assert_close(served(X), predict(PARAMS, X))
    assert_close(eqx.filter_jit(served)(X), predict(PARAMS, X))


def test_a_plan_finds_an_nnx_module_inside_another():
    assert_close(repair(nnx.Sequential(NNX()), SECOND)(X), predict(PARAMS, X))


def test_each_copy_of_the_model_is_repaired():
    average = jax.tree.map(lambda weight: weight * 1.5, PARAMS)

    def from_arguments(params, teacher, x):
        return predict(params, x) + predict(teacher, x)

    def from_closure(params, x):
        return predict(params, x) + predict(average, x)

    def from_state(state, x):
        return predict(state["params"], x)

    for function, args in [
        (from_arguments, (PARAMS, average, X)),
        (from_closure, (PARAMS, X)),
        (from_state, ({"average": average, "params": PARAMS}, X)),
    ]:
        assert_close(jax.jit(repair(function, SECOND))(*args), function(*args))


def test_a_teacher_keeps_the_repair_of_its_unnamed_products():
    def distance(params, teacher, x):
        return predict(params, x) + predict(teacher, x)

    plan = Plan(("dot_general", "second/dot_general"), rescaled_layers=("second/dot_general",))
    teacher = PARAMS | {"first": PARAMS["first"] * 1e3}
    assert_close(repair(distance, plan)(PARAMS, teacher, X), distance(PARAMS, teacher, X))


def test_a_copy_that_is_not_run_does_not_excuse_a_missing_layer():
    def from_leaves(leaves, x):
        return predict(jax.tree.unflatten(jax.tree.structure(PARAMS), leaves), x)

    with pytest.raises(ValueError, match="has no layer 'second'"):
        jax.jit(repair(from_leaves, SECOND))(jax.tree.leaves(PARAMS), X)


class NetWithLoss(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.mean(Net(name="net")(x) ** 2)


def test_a_plan_fits_a_linen_module_that_is_served_without_its_parent():
    variables = {"params": {"net": VARIABLES["params"]}}
    trainer = new_trainer(NetWithLoss().apply, variables, heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired the model"):
        trainer.step(X)
    served = repair(Net().apply, plan_of(trainer))
    assert_close(served(VARIABLES, X), predict(PARAMS, X))


@pytest.mark.parametrize("name", ["loss/dot_general", "NetWithLoss/net/second/dot_general"])
def test_a_model_that_ran_inside_the_scope_of_a_loss_is_missed(name):
    with pytest.warns(RuntimeWarning, match=f"has no layer '{name}'"):
        repair(predict, [name])(PARAMS, X)


@pytest.mark.parametrize("name", ["loss/dot_general", "loss/critic/Dense_0/dot_general"])
def test_the_products_of_a_loss_are_not_missed_in_a_model_with_scopes(name):
    assert repair(Net().apply, [name])(VARIABLES, X).shape == X.shape


def test_a_norm_that_casts_its_statistics_reads_them_whole():
    def make(dtype):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(8, 8, dtype=dtype, rngs=rngs)
        linear.kernel[...] = PARAMS["first"] * 50
        return nnx.Sequential(linear, nnx.BatchNorm(8, momentum=0.0, dtype=dtype, rngs=rngs))

    reference, model = make(None), make("float16")
    reference(X * 100)
    nnx.update(model, nnx.state(reference))
    reference.eval()
    model.eval()
    assert_close(repair(model, Plan(("layers/0",)))(X * 100), reference(X * 100))


def by_hand(params, x):
    return x.astype("float16") @ params["second"].astype("float16")


@pytest.mark.parametrize(
    ("function", "params"),
    [(by_hand, PARAMS), (lambda params, x: x @ params["second"], in_float16(PARAMS))],
)
def test_results_keep_their_dtypes_unless_a_plan_is_given(function, params):
    small = in_float16(X / 1e3)
    listed = repair(function, ["second"])
    twice, _ = jax.lax.scan(lambda x, _: (listed(params, x), None), small, length=2)
    assert twice.dtype == jnp.float16
    assert_close(twice, np.float64(small) @ WEIGHTS["second"] @ WEIGHTS["second"])
    large = in_float16(X * 1e3)
    assert_close(repair(function, SECOND)(params, large), np.float64(large) @ WEIGHTS["second"])


def test_a_repaired_decoder_takes_the_cache_that_it_returned():
    def decode(apply, variables):
        outputs = []
        for token in tokens.swapaxes(0, 1):
            output, changed = apply(variables, token[:, None], mutable="cache")
            variables = variables | changed
            outputs.append(output)
        return jnp.stack(outputs)

    tokens = X[None, :2]
    reference, model = (nn.MultiHeadAttention(1, dtype=each, decode=True) for each in (None, "f2"))
    expected = decode(reference.apply, reference.init(jax.random.key(0), tokens))
    served = repair(model.apply, Plan(("MultiHeadAttention/key",)))
    assert_close(decode(served, model.init(jax.random.key(0), tokens)), expected)


def linen_case():
    def loss(params, x):
        out = Net().apply({"params": params}, x, train=True, rngs=jax.random.key(0))
        return jnp.mean(out**2)

    return VARIABLES["params"], loss, lambda params, x: Net().apply({"params": params}, x)


def nnx_case():
    graph, state = nnx.split(NNX())

    def loss(state, x):
        return jnp.mean(nnx.merge(graph, state)(x) ** 2)

    state = jax.tree.map(lambda x: x.astype("float32"), state)
    return state, loss, lambda state, x: nnx.merge(graph, state)(x)


def equinox_case():
    return Equinox(PARAMS), lambda model, x: jnp.mean(model(x) ** 2), lambda model, x: model(x)


@pytest.mark.parametrize(
    "case",
    [
        linen_case,
        pytest.param(lambda: (PARAMS, loss_fn, predict), marks=pytest.mark.costly),
        pytest.param(nnx_case, marks=pytest.mark.costly),
        pytest.param(equinox_case, marks=pytest.mark.costly),
    ],
)
def test_the_lines_in_a_healing_warning_work(case):
    params, loss, own = case()
    trainer = new_trainer(loss, params, heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired the model") as caught:
        trainer.step(X)
    lines = [
        line for each in caught for line in re.findall("`(predict = [^`]+)`", str(each.message))
    ]
    with warnings.catch_warnings(action="error"):
        params = trainer.params
    x = jnp.tile(X, (3, 1))
    assert not jnp.isfinite(autocast(own)(params, x)).all()
    assert len(lines) == 2
    for line in lines:
        scope = {"halfstep": halfstep, "trainer": trainer, "predict": own}
        exec(line, scope)
        assert_close(scope["predict"](params, x), own(params, x))
        assert_close(jax.jit(scope["predict"])(*in_float16((params, x))), own(params, x))


def test_a_long_plan_is_saved_from_the_trainer():
    trainer = repair(new_trainer(), [f"layer_{index}" for index in range(100)])
    with pytest.warns(RuntimeWarning, match=re.escape("plan_of(trainer).to_json()")):
        _ = trainer.params
    with warnings.catch_warnings(action="error"):
        _ = trainer.params


@pytest.mark.parametrize("give", [full_range, lambda trainer: repair(trainer, SECOND)])
def test_a_plan_renews_the_step_of_one_trainer(give):
    trainer, other = new_trainer(), new_trainer()
    assert np.isnan([each.step(X)["loss"] for each in (trainer, other)]).all()
    assert give(trainer) is trainer
    assert_close(trainer.step(X)["loss"], loss_fn(PARAMS, X))
    assert np.isnan(other.step(X)["loss"])
    assert (trainer.compilations, other.compilations) == (2, 1)
    assert plan_of(other) == Plan()


def test_a_checkpoint_holds_the_plan_that_the_loss_came_with(tmp_path):
    trainer = repair(new_trainer(repair(loss_fn, SECOND)), ["head"])
    assert plan_of(trainer) == SECOND | Plan(("head",))
    save_tree(tmp_path, trainer.state_dict())
    resumed = new_trainer()
    resumed.load_state_dict(load_tree(tmp_path, None))
    assert plan_of(resumed) == plan_of(trainer)
    assert_close(resumed.step(X)["loss"], loss_fn(PARAMS, X))
    assert "healing" in resumed.state_dict()


def test_a_template_that_drops_the_plan_is_noticed():
    saved = serialization.to_bytes(full_range(new_trainer()).state_dict())
    resumed = new_trainer()
    with pytest.raises(ValueError, match="saved with repairs"):
        resumed.load_state_dict(serialization.from_bytes(resumed.state_dict(), saved))
    resumed.load_state_dict(serialization.msgpack_restore(saved))
    assert plan_of(resumed) == EVERYTHING


@pytest.mark.parametrize(
    ("name", "heal", "has_plan"), [("jax_trainer_v1", True, False), ("jax_trainer_v2", False, True)]
)
def test_earlier_checkpoints_open_in_either_kind_of_trainer(name, heal, has_plan, request):
    import orbax.checkpoint as ocp

    trainer = stored.jax_trainer(heal=heal)
    with ocp.StandardCheckpointer() as checkpointer:
        trainer.load_state_dict(checkpointer.restore(request.path.parents[1] / "fixtures" / name))
    assert bool(plan_of(trainer).layers) == has_plan
    assert trainer.status().applied_steps > 0


@pytest.mark.parametrize(
    "damage", [None, {"pieces": "two"}, {"plan": None}, {"version": 0}, {"more": 1}]
)
def test_a_damaged_record_changes_nothing(damage):
    saved = full_range(new_trainer(params=jax.tree.map(jnp.zeros_like, PARAMS))).state_dict()
    if damage is None:
        saved["healing"] = saved["healing"].at[9].add(1)
    else:
        saved["healing"] = records.to_bytes(records.from_bytes(saved["healing"]) | damage)
    trainer = new_trainer(heal=True)
    with pytest.raises(ValueError, match=r"damaged|malformed"):
        trainer.load_state_dict(saved)
    np.testing.assert_array_equal(trainer.params["head"], PARAMS["head"])
