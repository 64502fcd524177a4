"""The ways in Keras's own documentation. Each model is made and loaded under mixed_float16."""

import contextlib
import copy
import importlib
import pickle

import keras
import numpy as np
from keras import layers

from support.ways import Subject, Way

X = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")


@contextlib.contextmanager
def under(policy):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def dense(gain, name):
    kernel = keras.initializers.RandomNormal(stddev=gain / 3, seed=len(name))
    return layers.Dense(8, kernel_initializer=kernel, name=name)


def stack():
    norm = layers.LayerNormalization(name="norm")
    return [dense(500, "first"), dense(500, "second"), norm, dense(1, "last")]


def through(parts, x):
    for part in parts:
        x = part(x)
    return x


@keras.saving.register_keras_serializable("ways")
class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = stack()

    def build(self, shape):
        for part in self.parts:
            part.build(shape)

    def call(self, x):
        return through(self.parts, x)


class Functional(Subject):
    layers = ("second", "norm")

    def make(self):
        inputs = keras.Input((8,))
        return keras.Model(inputs, through(stack(), inputs))

    def build(self, policy="mixed_float16"):
        with under(policy):
            return self.make()

    def output(self, model):
        return np.float32(keras.ops.convert_to_numpy(model(X)))

    def expected(self):
        return self.output(self.build("float32"))


class Subclassed(Functional):
    def make(self):
        model = Net()
        model.build((None, 8))
        return model


FUNCTIONAL = Functional()
SUBCLASSED = Subclassed()


def saving(name, **options):
    return lambda model, folder: keras.saving.save_model(model, folder / name, **options)


def loading(name):
    def load(folder):
        with under("mixed_float16"):
            return keras.saving.load_model(folder / name, compile=False)

    return load


def with_halfstep(load):
    def load_after_import(folder):
        importlib.import_module("halfstep.keras")
        return load(folder)

    return load_after_import


def loading_weights(name):
    def load(folder):
        model = SUBCLASSED.build()
        model.load_weights(folder / name)
        return model

    return load


def fitted(model, callback):
    """With no learning, so that the weights stay those of `build`."""
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
    model.fit(X, X, verbose=0, callbacks=[callback])
    return model


def checkpointing(name, **options):
    def save(model, folder):
        fitted(model, keras.callbacks.ModelCheckpoint(folder / name, **options))

    return save


def back_up(model, folder):
    fitted(model, keras.callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False))


def restore(folder):
    callback = keras.callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False)
    return fitted(SUBCLASSED.build(), callback)


def save_arrays(model, folder):
    np.savez(folder / "weights.npz", *model.get_weights())


def load_arrays(folder):
    model = SUBCLASSED.build()
    with np.load(folder / "weights.npz") as arrays:
        model.set_weights(list(arrays.values()))
    return model


def by_state_tree(model, _):
    model.compile("sgd", "mse")
    other = FUNCTIONAL.build()
    other.set_state_tree({"trainable_variables": model.get_state_tree()["trainable_variables"]})
    return other


def by_backends_checkpoint(model, folder):
    """JAX has none but the state tree."""
    other = FUNCTIONAL.build()
    if keras.backend.backend() == "torch":
        other.load_state_dict(model.state_dict())
    elif keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        file = tf.train.Checkpoint(model=model).save(folder / "checkpoint")
        tf.train.Checkpoint(model=other).restore(file).expect_partial()
    else:
        return by_state_tree(model, folder)
    return other


def remade(make):
    """The initializers have seeds, so a new model has the same weights."""

    def remake(model, _):
        with under("mixed_float16"):
            return make(model)

    return remake


def save_json(model, folder):
    (folder / "model.json").write_text(model.to_json())


def load_json(folder):
    with under("mixed_float16"):
        return keras.models.model_from_json((folder / "model.json").read_text())


def save_pickle(model, folder):
    (folder / "model.pickle").write_bytes(pickle.dumps(model))


def load_pickle(folder):
    with under("mixed_float16"):
        return pickle.loads((folder / "model.pickle").read_bytes())


def export(model, folder):
    """In the format that the backend has with no other package."""
    signature = [keras.InputSpec(shape=X.shape, dtype="float32")]
    if keras.backend.backend() != "torch":
        model.export(folder / "served", input_signature=signature, verbose=False)
    elif '"torch"' in keras.Model.export.__doc__:
        model.export(str(folder / "m.pt2"), "torch", input_signature=signature, verbose=False)
    else:  # Earlier releases of Keras leave it to PyTorch.
        import torch

        inputs = torch.tensor(X)
        torch.export.save(torch.export.export(model, (inputs,), strict=False), folder / "m.pt2")


def serve(folder):
    if keras.backend.backend() == "torch":
        import torch

        module = torch.export.load(folder / "m.pt2").module()
        return lambda x: module(torch.tensor(x))
    import tensorflow as tf

    served = tf.saved_model.load(str(folder / "served"))
    return lambda x: served.serve(x).numpy()


def quantized(model, _):
    model.quantize("int4")
    return model


def with_lora(model, _):
    model.get_layer("second").enable_lora(2)
    return model


def after_set_dtype_policy(model, _):
    with under("float16"):
        output = FUNCTIONAL.output(model)
    return lambda _: output


def compiled_again(model, _):
    model.compile("sgd", "mse", jit_compile=False)
    return lambda x: model.predict(x, verbose=0)


def held(model, _):
    with under("mixed_float16"):
        return keras.Sequential([keras.Input((8,)), model])


WAYS = [
    Way("`compile`", SUBCLASSED, compiled_again),
    Way("Putting it in another model", SUBCLASSED, held),
    Way("`keras.config.set_dtype_policy`", FUNCTIONAL, after_set_dtype_policy),
    Way("`enable_lora`", FUNCTIONAL, with_lora),
    Way(
        "`quantize`",
        FUNCTIONAL,
        quantized,
        expected=lambda _: FUNCTIONAL.output(quantized(FUNCTIONAL.build("float32"), None)),
    ),
    Way("`copy.deepcopy`", SUBCLASSED, remade(copy.deepcopy)),
    Way("`clone_model`", SUBCLASSED, remade(keras.models.clone_model)),
    Way(
        "`get_config` and `from_config`",
        SUBCLASSED,
        remade(lambda model: type(model).from_config(model.get_config())),
    ),
    Way("`to_json`, of Keras's own layers", FUNCTIONAL, save_json, load_json),
    Way(
        "`to_json`, of other layers",
        SUBCLASSED,
        save_json,
        with_halfstep(load_json),
        line=0,
        needs_halfstep=True,
    ),
    Way("A `.keras` file of Keras's own layers", FUNCTIONAL, saving("m.keras"), loading("m.keras")),
    Way("The same, with `zipped=False`", FUNCTIONAL, saving("m", zipped=False), loading("m")),
    Way(
        "The same, from `ModelCheckpoint`", FUNCTIONAL, checkpointing("m.keras"), loading("m.keras")
    ),
    Way("The same, pickled", FUNCTIONAL, save_pickle, load_pickle),
    Way(
        "A `.keras` file of other layers",
        SUBCLASSED,
        saving("m.keras"),
        with_halfstep(loading("m.keras")),
        line=0,
        needs_halfstep=True,
    ),
    Way(
        "A pickle of other layers",
        SUBCLASSED,
        save_pickle,
        with_halfstep(load_pickle),
        line=0,
        needs_halfstep=True,
    ),
    Way(
        "`load_weights` from a `.keras` file",
        SUBCLASSED,
        saving("m.keras"),
        loading_weights("m.keras"),
        line=0,
    ),
    Way(
        "`save_weights`",
        SUBCLASSED,
        lambda model, folder: model.save_weights(folder / "m.weights.h5"),
        loading_weights("m.weights.h5"),
        line=0,
    ),
    Way(
        "`save_weights` with `max_shard_size`",
        SUBCLASSED,
        lambda model, folder: model.save_weights(folder / "m.weights.json", max_shard_size=4e-7),
        loading_weights("m.weights.json"),
        line=0,
    ),
    Way(
        "`ModelCheckpoint` with `save_weights_only`",
        SUBCLASSED,
        checkpointing("m.weights.h5", save_weights_only=True),
        loading_weights("m.weights.h5"),
        line=0,
    ),
    Way("`BackupAndRestore`", SUBCLASSED, back_up, restore, line=0),
    Way("A legacy `.h5` file", FUNCTIONAL, saving("m.h5"), loading("m.h5"), line=0),
    Way("`get_weights` and `set_weights`", SUBCLASSED, save_arrays, load_arrays, line=0),
    Way("`get_state_tree`, and Orbax checkpoints of it", FUNCTIONAL, by_state_tree, line=0),
    Way(
        "The backend's own checkpoint: `state_dict` or `tf.train.Checkpoint`",
        FUNCTIONAL,
        by_backends_checkpoint,
        line=0,
    ),
    Way("`export`", FUNCTIONAL, export, serve),
]
