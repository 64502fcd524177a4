"""GANs, VAEs and distillation: models with their own `train_step`, against float32."""

import inspect
import logging

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from support.keras_runs import values
from support.keras_steps import OwnStep
from support.problem import assert_same_bits

import halfstep
from halfstep import Adaptive, Fixed, StallError
from halfstep.keras import prepare

pytestmark = pytest.mark.keras

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")


@pytest.fixture(autouse=True)
def _policy():
    yield
    keras.config.set_dtype_policy("float32")


def net(outputs):
    hidden = layers.Dense(8, "tanh", use_bias=False), layers.BatchNormalization()
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(outputs, dtype="float32")])


class Model(OwnStep):
    def call(self, x):
        return x


class GAN(Model):
    def __init__(self, critic_gain=1.0):
        super().__init__()
        self.d, self.g, self.critic_gain, self.built = net(1), net(4), critic_gain, True

    def compile(self):
        super().compile()
        self.d_opt, self.g_opt = optimizers.SGD(0.1), optimizers.SGD(0.1)
        self.d_opt.build(self.d.trainable_variables)
        self.g_opt.build(self.g.trainable_variables)

    def step(self, x):
        def score(samples):
            return ops.mean(ops.softplus(self.d(samples, training=True)) ** 2)

        def fake():
            return score(self.g(ops.convert_to_tensor(X[:8]), training=True))

        return {
            "d_loss": self.update(
                self.d_opt,
                self.d.trainable_variables,
                lambda: (fake() - score(x)) * self.critic_gain,
            ),
            "g_loss": self.update(self.g_opt, self.g.trainable_variables, lambda: -fake()),
        }


class VAE(Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.built = net(4), net(4), True
        self.tracker = keras.metrics.Mean(name="total_loss")

    def compile(self):
        super().compile(optimizers.SGD(0.1))

    def loss_of(self, x):
        mean = self.encoder(x, training=True)
        return ops.mean(
            (self.decoder(ops.add(mean, X[:8] / 9), training=True) - x) ** 2 + mean**2 / 2
        )

    def step(self, x):
        self.tracker.update_state(
            self.update(self.optimizer, self.trainable_variables, lambda: self.loss_of(x))
        )
        return {"total_loss": self.tracker.result()}


class Distiller(VAE):
    def __init__(self):
        super().__init__()
        self.encoder.compile("adam", "mse")  # The teacher, which was trained before.
        self.encoder.trainable = False

    def loss_of(self, x):
        return ops.mean((self.decoder(x, training=True) - self.encoder(x)) ** 2)


def made(cls, policy="mixed_float16", **settings):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    (model := cls(**settings)).compile()
    return model


def fit(model, x=X):
    return model.fit(x, batch_size=8, shuffle=False, verbose=0).history


def flat(variables):
    return np.concatenate([value.ravel() for value in values(variables)])


@pytest.mark.parametrize("cls", [GAN, VAE, Distiller])
@pytest.mark.costly("tensorflow", "jax")
def test_it_follows_float32_and_survives_a_bad_batch(cls):
    half, full = (
        prepare(made(cls), rule=Adaptive(256)),
        prepare(made(cls, "float32"), rule=Fixed(1)),
    )
    start = flat(full.weights)
    fit(half), fit(full)
    moved = np.linalg.norm(flat(full.weights) - start)
    assert 0 < np.linalg.norm(flat(half.weights) - flat(full.weights)) < 0.02 * moved
    history = fit(half, np.concatenate([X[:8] * np.nan, X[8:]]))
    assert np.isfinite(flat(half.weights)).all()
    assert history["d_opt_skipped_steps" if cls is GAN else "skipped_steps"] == [1]
    assert np.isfinite(history["g_loss" if cls is GAN else "total_loss"]).all()


def test_each_optimizer_has_its_own_scale_and_skips_only_its_own_update(tmp_path):
    gan = prepare(made(GAN, critic_gain=1e9), rule=Adaptive(256))
    critic, generator = (values(part.trainable_variables) for part in (gan.d, gan.g))
    history = fit(gan, X[:8])
    assert_same_bits(values(gan.d.trainable_variables), critic)
    assert (values(gan.g.trainable_variables)[0] != generator[0]).any()
    assert (history["d_opt_loss_scale"], history["g_opt_skipped_steps"]) == ([32], [0])
    assert "loss_scale" not in history
    gan.save_weights(tmp_path / "gan.weights.h5")
    (fresh := prepare(made(GAN))).load_weights(tmp_path / "gan.weights.h5")
    assert (fresh.d_opt.status(), fresh.g_opt.status()) == (gan.d_opt.status(), gan.g_opt.status())


def test_a_stall_names_its_optimizer():
    with pytest.raises(StallError, match=r"non-finite loss.*the optimizer `d_opt`"):
        fit(prepare(made(GAN), rule=Adaptive(256, stall_after=3)), X * np.nan)


def test_what_cannot_be_guarded_is_refused_by_prepare():
    class Unscaled(keras.Sequential):
        def train_step(self, data):
            return {"loss": self.optimizer.apply([])}

    with pytest.raises(ValueError, match="`d_opt` would step twice"):
        prepare(made(GAN), heal=True)
    with pytest.raises(ValueError, match="without calling"):
        prepare(made(Unscaled))


def test_the_libraries_that_a_step_calls_say_nothing_of_its_scaling():
    class Chatty(keras.Sequential):
        def train_step(self, *arguments):
            logging.getLogger().debug(inspect.signature(self.call), halfstep.keras.prepare, later)

    model = Chatty([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="without calling"):
        prepare(model)
    later = None


class ChangesItsBatch(Model):
    """Takes its dict apart, and rescales an array in place, as many real steps do."""

    def __init__(self, gain=1.0):
        super().__init__()
        initializer = keras.initializers.Constant(gain)
        self.first = layers.Dense(2, kernel_initializer=initializer)
        self.last = layers.Dense(1, dtype="float32")
        self.first.build((None, 4))
        self.last.build((None, 2))
        self.gain = gain
        self.built = True

    def compile(self):
        super().compile(optimizers.SGD(0.1))

    def call(self, batch):
        return self.last(ops.cast(self.first(batch["inputs"][0]), "float32") / self.gain)

    def step(self, data):
        batch, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        targets = batch.pop("targets")
        batch["inputs"][0] *= 2

        def loss():
            return ops.mean(ops.square(ops.subtract(self(batch), targets)))

        return {"loss": self.update(self.optimizer, self.trainable_variables, loss)}


@pytest.mark.parametrize("run_eagerly", [False, True], ids=["compiled", "eager"])
@pytest.mark.parametrize(
    ("gain", "options", "counter"),
    [
        (1.0, {"rule": Adaptive(2.0**22), "retries": 4}, "retried_steps"),
        (2.0**15, {"rule": Fixed(1), "heal": True}, "healed_steps"),
    ],
    ids=["retried", "healed"],
)
@pytest.mark.filterwarnings("ignore:Step ")
@pytest.mark.costly("tensorflow", "jax")
def test_a_step_that_changes_its_batch_gets_the_same_batch_again(
    gain, options, counter, run_eagerly
):
    def update_of(model, run_eagerly):
        model.run_eagerly = run_eagerly
        model.jit_compile = model.jit_compile and not run_eagerly
        start = flat(model.last.weights)
        model.train_on_batch({"inputs": [X[:8].copy()], "targets": X[:8, :1].copy()})
        return flat(model.last.weights) - start

    # Without halfstep, TensorFlow refuses to compile a step that changes its batch.
    expected = update_of(made(ChangesItsBatch, "float32", gain=gain), run_eagerly=True)
    model = prepare(made(ChangesItsBatch, gain=gain), **options)
    np.testing.assert_allclose(update_of(model, run_eagerly), expected, rtol=5e-3)
    status = model.optimizer.status()
    assert (status.applied_steps, status.skipped_steps) == (1, 0)
    assert getattr(status, counter) > 0
