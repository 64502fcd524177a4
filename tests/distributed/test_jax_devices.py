"""JAX on eight virtual devices."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from support import agreement, problem
from support.jax_runs import copies, initial_params, load_tree, loss_fn, save_tree
from support.problem import assert_moved_like, batch

import halfstep
import halfstep.jax as hj
from halfstep import SAM, Backoff, Fixed


def make_mesh(data=2, model=4, kind=AxisType.Auto):
    return jax.make_mesh((data, model), ("data", "model"), axis_types=(kind, kind))


EVENTS = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: EVENTS.append(event))


@contextlib.contextmanager
def compilations():
    """Collects the compilations that JAX itself reports."""
    seen, start = [], len(EVENTS)
    yield seen
    seen += [event for event in EVENTS[start:] if event.endswith("backend_compile_duration")]


def small_collectives(text):
    """How many all-reduces of one or two values a compiled program has."""
    return len(
        re.findall(r"(?:f32|pred|s32)\[2?\]", " ".join(re.findall(r"= (.*?) all-reduce\(", text)))
    )


@pytest.mark.parametrize("name", agreement.SCENARIOS)
def test_trainer_agreement(name):
    scenario, mesh = agreement.SCENARIOS[name], make_mesh()
    params = jax.device_put(initial_params(), [NamedSharding(mesh, s) for s in (P("model"), P())])
    optimizer = optax.sgd(problem.LEARNING_RATE)
    trainer = hj.Trainer(loss_fn, params, optimizer, rule=scenario.rule, **scenario.options)
    outcome = agreement.play(scenario, trainer.step, trainer.status, lambda: trainer.params)
    agreement.check(name, [outcome])


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("pass_loss", [True, False])
def test_shard_map(check_vma, pass_loss):
    """Each device has its own weights and its own data, so only halfstep makes them agree."""
    tx = hj.loss_scaled(
        optax.sgd(2.0**-4, 0.0), Backoff(256), axis_name=() if check_vma else "data"
    )
    mesh, params = make_mesh(8, 1), [jnp.concatenate([p] * 8) for p in initial_params()]
    state = tx.init(params)
    specs = P("data"), hj.LossScaledState(P(), P("data"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(*specs, P("data")), out_specs=specs, check_vma=check_vma)
    def step(params, state, data):
        loss, grads = hj.value_and_grad(loss_fn)(state, params, data)
        updates, state = tx.update(grads, state, params, **({"loss": loss} if pass_loss else {}))
        return optax.apply_updates(params, updates), state

    assert step.lower(params, state, batch()).as_text().count("all_reduce") == 1
    for data in (agreement.faulty(), agreement.faulty(x=np.nan), batch()):
        params, state = step(params, state, data)
    assert {float(s.data) for s in state.scaler.scale.addressable_shards} == {
        128 if pass_loss else 64
    }
    first = [params[0][:4], params[1][:1]]
    assert_moved_like(first, problem.train([agreement.part(batch(), 0, 8)]))


def test_shard_map_with_replicated_weights_matches_one_device():
    tx, params = hj.loss_scaled(optax.sgd(2.0**-4), Backoff(256)), initial_params()

    @jax.jit
    @jax.shard_map(mesh=make_mesh(8, 1), in_specs=(P(), P(), P("data")), out_specs=P())
    def step(params, state, data):
        mean_loss = hj.value_and_grad(lambda p: jax.lax.pmean(loss_fn(p, data), "data"))
        loss, grads = mean_loss(state, params)
        return tx.step(grads, state, params, loss=loss)

    params, state = step(*step(params, tx.init(params), agreement.faulty()), batch())
    assert hj.status(state).skipped_steps == 1
    assert_moved_like(params, problem.train([batch()]))


def mlp(mesh=None, spec=None, depth=3):
    rng = np.random.default_rng(0)
    layers = [{"w": rng.normal(0, 0.12, (64, 64)), "b": np.zeros(64)} for _ in range(depth)]
    params = jax.tree.map(jnp.float32, layers)
    if mesh is None:
        return params
    shardings = {"w": NamedSharding(mesh, spec or P(None, "model")), "b": NamedSharding(mesh, P())}
    return jax.device_put(params, [shardings] * depth)


def mlp_loss(params, data, dtype="float16"):
    x, size = data
    for layer in params:
        x = jnp.tanh(x.astype(dtype) @ layer["w"].astype(dtype) + layer["b"].astype(dtype))
    return jnp.mean(size * (x.astype("float32") - 0.5) ** 2)


def wide(seed=0, size=1.0, examples=16):
    x = np.random.default_rng(seed).normal(size=(examples, 64)).astype("float32")
    return x, np.full((examples, 1), size, "float32")


def momentum():
    return optax.sgd(1.0, 0.5)


def assert_close(a, b, atol=3e-4):
    for x, y in zip(copies(a), copies(b), strict=True):
        np.testing.assert_allclose(x, y, atol=atol)


def share(trainer, *parts):
    total = sum(x.nbytes for part in parts for x in jax.tree.leaves(getattr(trainer, part)))
    return max(sum(d[part] for part in parts) for d in trainer.bytes_per_device().values()) / total


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.costly
def test_one_compilation_unchanged_shardings_and_the_single_device_result(kind, tmp_path):
    options = {
        "rule": Backoff(2.0**12, growth_interval=2),
        "retries": 2,
        "accumulation_steps": 2,
        "sam": SAM(0.5),
    }
    params = mlp(make_mesh(kind=kind))
    # Clipped, or the large batch would saturate the model, and rounding would decide the rest.
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), momentum())
    trainer, single = (hj.Trainer(mlp_loss, p, optimizer, **options) for p in (params, mlp()))
    before = jax.tree.map(lambda x: x.sharding, (params, trainer.opt_state))
    batches = [wide(0), wide(1, 2.0**30), wide(2, 2.0**10), wide(3), wide(4)]
    trainer.step(batches[0])
    save_tree(tmp_path, trainer.state_dict())
    trainer.load_state_dict(load_tree(tmp_path, trainer.state_dict()))
    with compilations() as seen:
        for data in batches[1:]:
            trainer.step(data)
    assert (seen, trainer.compilations) == ([], 1)
    assert jax.tree.map(lambda x: x.sharding, (trainer.params, trainer.opt_state)) == before
    assert share(trainer, "params", "opt_state") <= 0.27
    with compilations() as seen:
        for data in batches:
            single.step(data)
    assert seen
    assert trainer.status() == single.status()
    assert min(trainer.status().skipped_steps, trainer.status().retried_steps) > 0
    start, ours, theirs = (copies(tree) for tree in (mlp(), trainer.params, single.params))
    moved, apart = ([a - b for a, b in zip(x, theirs, strict=True)] for x in (start, ours))
    assert problem.norm(apart) < 0.01 * problem.norm(moved)


@pytest.mark.parametrize("sam", [None, SAM(0.5)])
def test_agreement_adds_one_scalar_collective_a_pass_however_many_tensors(sam):
    def loss(params, data):
        return mlp_loss(params, data, "float32")

    def scalars(params):
        trainer = hj.Trainer(loss, params, momentum(), sam=sam, rule=Fixed(1))
        trainer.step(wide())
        [executable] = trainer._run.compiled_step().executables.values()
        return trainer, small_collectives(executable.as_text())

    (trainer, count), passes = scalars(mlp(make_mesh(), depth=6)), 2 if sam else 1
    assert count <= passes * 3  # The loss's own mean takes one for each mesh axis.
    assert count == scalars(mlp(make_mesh(), depth=1))[1]
    assert_close(trainer.params, scalars(mlp(depth=6))[0].params, 1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_optimizer_state(kind):
    across = NamedSharding(make_mesh(8, 1, kind), P("data"))
    sharded, plain = (
        hj.Trainer(
            mlp_loss,
            mlp(),
            optax.adam(1e-3, eps=1e-3),
            batch_sharding=across,
            shard_optimizer_state=flag,
        )
        for flag in (True, False)
    )
    for data in (wide(0), wide(1, np.inf), wide(2)):
        sharded.step(data), plain.step(data)
    assert (share(plain, "opt_state"), share(sharded, "params")) == (1, 1)
    assert share(sharded, "opt_state") <= 0.15
    assert_close(sharded.params, plain.params, 1e-5)


def test_a_checkpoint_restores_onto_another_mesh(tmp_path):
    source = hj.Trainer(mlp_loss, mlp(make_mesh()), momentum())
    source.step(wide(0))
    save_tree(tmp_path, source.state_dict())
    params = mlp(make_mesh(4, 2), P("model"))
    target = hj.Trainer(mlp_loss, params, momentum(), shard_optimizer_state=True)
    target.load_state_dict(load_tree(tmp_path, target.state_dict()))
    assert_close((target.params, target.opt_state), (source.params, source.opt_state), 0)
    source.step(wide(1)), target.step(wide(1))
    assert target.params[0]["w"].sharding == params[0]["w"].sharding
    assert_close(target.params, source.params)


def test_a_sharded_batch_brings_its_mesh_and_a_last_batch_need_not_divide():
    trainer, single = (hj.Trainer(mlp_loss, mlp(), momentum()) for _ in range(2))
    trainer.step(jax.device_put(wide(), NamedSharding(make_mesh(8, 1), P("data"))))
    with pytest.warns(UserWarning, match="recompiled"):
        trainer.step(wide(1, examples=5))
    single.step(wide())
    with pytest.warns(UserWarning, match="recompiled"):
        single.step(wide(1, examples=5))
    assert len(trainer.bytes_per_device()) == 8
    assert_close(trainer.params, single.params)


def test_a_layout_that_shards_nothing_warns():
    with pytest.warns(UserWarning, match="layout sharded nothing"):
        hj.Trainer(mlp_loss, mlp(make_mesh(), P(None)), momentum())
    with pytest.warns(UserWarning, match="shard_optimizer_state=True sharded nothing"):
        hj.Trainer(mlp_loss, mlp(), momentum(), shard_optimizer_state=True)


@pytest.mark.keras
@pytest.mark.backends("jax")
@pytest.mark.costly
class TestKeras:
    @staticmethod
    def distribution(kind, key=".*kernel", spec=("model", None)):
        from keras import distribution

        if kind == "data":
            return distribution.DataParallel()
        layout = distribution.LayoutMap(distribution.DeviceMesh((2, 4), ["batch", "model"]))
        layout[key] = spec
        return distribution.ModelParallel(layout_map=layout)

    @staticmethod
    def wide_model(depth=3, optimizer="adam"):
        import keras

        keras.utils.set_random_seed(0)
        stack = [keras.layers.Dense(128, "tanh") for _ in range(depth)]
        model = keras.Sequential([keras.Input((64,)), *stack])
        if optimizer:
            model.compile(keras.optimizers.Adam(epsilon=1e-3), "mse", metrics=["mae"])
        return model

    @pytest.mark.parametrize("kind", ["data", "model"])
    @pytest.mark.parametrize("name", [n for n in agreement.SCENARIOS if "accumulation" not in n])
    def test_fit(self, kind, name):
        from support.keras_runs import Prepared

        scenario = agreement.SCENARIOS[name]
        with self.distribution(kind).scope():
            run = Prepared(scenario.rule, **scenario.options)

            def fit(data):
                run.model.fit(*data[:2], sample_weight=data[2], batch_size=8, verbose=0)

            agreement.check(name, [agreement.play(scenario, fit, run.status, run.weights)])

    @pytest.mark.parametrize("kind", ["data", "model"])
    def test_full_range(self, kind):
        from support.keras_runs import Prepared

        x, y, weight = data = problem.large()
        with self.distribution(kind).scope():
            run = Prepared(Fixed(1))
            halfstep.full_range(run.model).fit(x, y, sample_weight=weight, verbose=0)
        assert_moved_like(run.weights(), problem.train([data]))

    def test_full_range_inside_shard_map(self):
        import keras

        layer = keras.layers.Conv1D(3, 2, use_bias=False)
        layer.build((None, 4, 2))
        x = np.random.default_rng(0).normal(size=(8, 4, 2)).astype("float32") * 1e6

        def gradient(kernel, x):
            return jax.grad(lambda k: jnp.square(layer.stateless_call([k], [], x)[0]).sum())(kernel)

        wanted = gradient(layer.kernel.value, x)
        halfstep.full_range(layer)
        mesh = make_mesh(8, 1)
        mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        found = jax.jit(mapped)(np.asarray(layer.kernel.value), x)
        np.testing.assert_allclose(found, wanted, atol=3e-3 * np.abs(wanted).max())

    def test_prepare_adds_one_scalar_collective_however_many_tensors(self):
        def scalars(depth):
            model = halfstep.keras.prepare(self.wide_model(depth))
            model.evaluate(wide()[0], np.ones((16, 128)), verbose=0)
            model.make_train_function()
            groups = (
                model.trainable_variables,
                [],
                model.optimizer.variables,
                model.metrics_variables,
            )
            state = tuple([v.value for v in group] for group in groups)
            from halfstep.keras import _backends
            from halfstep.keras._engine import KerasEngine

            fit, scaler = _backends.FitAdapter(model, _backends.state), model.optimizer.scaler
            guard = KerasEngine(fit, scaler, scaler.options).guard
            step = fit.wrap_train_step(model.train_step, guard)
            data = wide()[0], np.ones((16, 128), "float32")
            return small_collectives(jax.jit(step).lower(state, data).compile().as_text())

        with self.distribution("model", spec=(None, "model")).scope():
            assert scalars(5) == scalars(1)

    @pytest.mark.parametrize(
        ("kind", "parts", "limit"),
        [("data", ["opt_state"], 0.15), ("model", ["params", "opt_state"], 0.27)],
    )
    def test_from_keras(self, kind, parts, limit):
        batches = [
            (wide(i)[0], np.ones((16, 128), "float32"), wide(i, s)[1])
            for i, s in enumerate([1, np.nan, 1])
        ]
        odd = tuple(part[:5] for part in batches[0])
        single = hj.Trainer.from_keras(self.wide_model())
        with self.distribution(kind, spec=(None, "model")).scope():
            model = self.wide_model()
            trainer = hj.Trainer.from_keras(model, shard_optimizer_state=kind == "data")
            bare = hj.Trainer.from_keras(self.wide_model(optimizer=None))
        assert_close(bare.predict(odd[0]), single.predict(odd[0]), 1e-5)
        assert trainer.evaluate([batches[0], odd]) == pytest.approx(
            single.evaluate([batches[0], odd]), rel=1e-5
        )
        for data in batches:
            trainer.step(data), single.step(data)
        assert (trainer.compilations, trainer.status().skipped_steps) == (1, 1)
        assert share(trainer, *parts) <= limit
        trainer.sync()
        assert_close(model.get_weights(), single.params, 1e-5)
        assert [v.value.sharding for v in model.trainable_variables] == [
            p.sharding for p in trainer.params
        ]

    def test_a_layout_map_that_matches_nothing_warns(self):
        with (
            self.distribution("model", key="dense/weight").scope(),
            pytest.warns(UserWarning, match="sharded nothing"),
        ):
            hj.Trainer.from_keras(self.wide_model())
