"""The ways in the documentation of JAX, Orbax, Flax and Equinox."""

import copy
import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

from support.ways import Subject, Way

RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.normal(size=(4, 8)).astype("float32")
WEIGHTS = {
    name: (RANDOM.normal(size=(8, 8)) * gain).astype("float32")
    for name, gain in [("first", 200), ("second", 200), ("head", 1)]
}


def through(first, second, head, x):
    """The second layer's result does not fit float16."""
    hidden = second(first(x))
    return head(hidden / jnp.abs(hidden).max(axis=-1, keepdims=True))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return through(*(nn.Dense(8, use_bias=False, name=name) for name in WEIGHTS), x)


class Equinox(eqx.Module):
    weights: dict

    def __call__(self, x):
        return through(*(self.weights[name].__rmatmul__ for name in WEIGHTS), x)


class NNX(nnx.Module):
    def __init__(self):
        for name, weight in WEIGHTS.items():
            layer = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0))
            layer.kernel = nnx.Param(jnp.asarray(weight, "float16"))
            setattr(self, name, layer)

    def __call__(self, x):
        return through(self.first, self.second, self.head, x)


def linen_params(dtype="float32"):
    return {name: {"kernel": jnp.asarray(weight, dtype)} for name, weight in WEIGHTS.items()}


def predict_with(params):
    """The function to serve, with its weights in float16."""
    halves = jax.tree.map(lambda weight: jnp.asarray(weight, "float16"), params)
    return functools.partial(Linen().apply, {"params": halves})


def loss_fn(params, x):
    return jnp.mean(Linen().apply({"params": params}, x) ** 2)


def new_trainer(loss_fn=loss_fn, **options):
    import halfstep

    return halfstep.jax.Trainer(
        loss_fn, linen_params(), optax.adam(0.1), dtype="float16", **options
    )


class Function(Subject):
    layers = ("Linen/second",)
    name = "predict"

    def build(self):
        return predict_with(linen_params())

    def output(self, model):
        return np.asarray(model(jnp.asarray(INPUTS, "float16")))

    def expected(self):
        return np.asarray(Linen().apply({"params": linen_params()}, INPUTS))


class EquinoxModule(Function):
    layers = ("weights/second",)

    def build(self):
        return Equinox({name: jnp.asarray(weight, "float16") for name, weight in WEIGHTS.items()})


class NNXModule(Function):
    layers = ("second",)

    def build(self):
        return NNX()


class InTrainer(Function):
    """Its ways give back either a trainer, or a function of the weights that they saved."""

    def build(self):
        return new_trainer()

    def output(self, model):
        import halfstep

        if not callable(model):
            model = halfstep.repair(predict_with(model.params), halfstep.plan_of(model))
        return super().output(model)


class InTrainersLoss(InTrainer):
    name = "trainer"

    def repaired(self, column):
        import halfstep

        plan = halfstep.plan_of(super().repaired(column))
        return new_trainer(halfstep.repair(loss_fn, plan))


FUNCTION = Function()
EQUINOX = EquinoxModule()
NNX_MODULE = NNXModule()
TRAINER = InTrainer()
TRAINERS_LOSS = InTrainersLoss()


def save(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)


def restore(folder, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "checkpoint", like)


def save_in_manager(tree, folder):
    with ocp.CheckpointManager(folder / "steps") as manager:
        manager.save(0, args=ocp.args.StandardSave(tree))


def restore_from_manager(folder, like):
    with ocp.CheckpointManager(folder / "steps") as manager:
        return manager.restore(0, args=ocp.args.StandardRestore(like))


def save_bytes(tree, folder):
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(tree))


def restore_bytes(folder, like):
    return serialization.from_bytes(like, (folder / "flax.msgpack").read_bytes())


def save_leaves(tree, folder):
    eqx.tree_serialise_leaves(folder / "leaves.eqx", tree)


def restore_leaves(folder, like):
    return eqx.tree_deserialise_leaves(folder / "leaves.eqx", like)


def of_state(title, save, restore, subject=TRAINER, heal=True, line=None):
    def load(folder):
        trainer = new_trainer(heal=heal)
        trainer.load_state_dict(restore(folder, trainer.state_dict()))
        return trainer

    def save_state(trainer, folder):
        save(trainer.state_dict(), folder)

    return Way(title, subject, save_state, load, line=line, needs_halfstep=True)


def of_params(title, save, restore):
    """The warning's first line is for the process that has the trainer."""
    return Way(
        title,
        TRAINER,
        lambda trainer, folder: save(trainer.params, folder),
        lambda folder: predict_with(restore(folder, linen_params())),
        line=1,
    )


def save_pickle(model, folder):
    (folder / "model.pickle").write_bytes(pickle.dumps(model))


def load_pickle(folder):
    return pickle.loads((folder / "model.pickle").read_bytes())


def export(function, folder):
    exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(INPUTS.shape, "float16"))
    (folder / "exported").write_bytes(exported.serialize())


def load_exported(folder):
    return jax.export.deserialize(bytearray((folder / "exported").read_bytes())).call


def compiled(function, _):
    return jax.jit(function).lower(jnp.asarray(INPUTS, "float16")).compile()


def through_leaves(module, folder):
    save_leaves(module, folder)
    return restore_leaves(folder, jax.tree.map(jnp.zeros_like, module))


WAYS = [
    of_state("`trainer.state_dict()`, with `StandardCheckpointer`", save, restore),
    of_state("The same, with `CheckpointManager`", save_in_manager, restore_from_manager),
    of_state("The same, with `flax.serialization`", save_bytes, restore_bytes),
    of_state("The same, with `eqx.tree_serialise_leaves`", save_leaves, restore_leaves),
    of_state(
        "The same, with no template, into a trainer without `heal`",
        save,
        lambda folder, like: restore(folder),
        heal=False,
    ),
    of_state(
        "The same, of a trainer without `heal` whose loss function came repaired",
        save,
        restore,
        subject=TRAINERS_LOSS,
        heal=False,
        line=0,
    ),
    of_params("`trainer.params`, with `StandardCheckpointer`", save, restore),
    of_params("`trainer.params`, with `CheckpointManager`", save_in_manager, restore_from_manager),
    of_params("`trainer.params`, with `flax.serialization`", save_bytes, restore_bytes),
    of_params("`trainer.params`, with `eqx.tree_serialise_leaves`", save_leaves, restore_leaves),
    Way("`jax.jit`", FUNCTION, lambda function, _: jax.jit(function)),
    Way("`lower` and `compile`", FUNCTION, compiled),
    Way("`jax.export`", FUNCTION, export, load_exported),
    Way("`copy.deepcopy` of a function", FUNCTION, lambda function, _: copy.deepcopy(function)),
    Way("`copy.deepcopy` of a module", NNX_MODULE, lambda module, _: copy.deepcopy(module)),
    Way("`pickle` of a function", FUNCTION, save_pickle, load_pickle, needs_halfstep=True),
    Way("`pickle` of a module", EQUINOX, save_pickle, load_pickle, needs_halfstep=True),
    Way("`eqx.filter_jit`", EQUINOX, lambda module, _: eqx.filter_jit(module)),
    Way(
        "`eqx.partition` and `eqx.combine`",
        EQUINOX,
        lambda module, _: eqx.combine(*eqx.partition(module, eqx.is_array)),
    ),
    Way("`eqx.tree_deserialise_leaves` into a repaired module", EQUINOX, through_leaves),
    Way("`nnx.split` and `nnx.merge`", NNX_MODULE, lambda module, _: nnx.merge(*nnx.split(module))),
    Way("`nnx.clone`", NNX_MODULE, lambda module, _: nnx.clone(module)),
]
