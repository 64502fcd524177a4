"""Tiny Keras models that float16 breaks in one way each, for the tests of healing."""

import contextlib

import keras
import numpy as np
from keras import layers, ops

import halfstep
from support import messages
from support.keras_runs import values

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
Y = np.tanh(X[:, :1])


class Norm(layers.Layer):
    """Its squares overflow from 256 on, and its output is then zero."""

    def call(self, x):
        return x * ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + 1e-3)


def network(policy, middle=layers.LayerNormalization, gain=300.0, outputs=1):
    """With the usual gain, inputs of 1000 overflow its first layer, and those of 1 do not."""
    keras.utils.set_random_seed(0)
    initializer = keras.initializers.Orthogonal(gain)
    first = layers.Dense(8, kernel_initializer=initializer, dtype=policy, name="first")
    rest = middle(dtype=policy, name="middle"), layers.Dense(outputs, dtype=policy, name="last")
    return keras.Sequential([keras.Input((4,)), first, *rest])


def pair(make=network, learning_rate=0.05, **settings):
    """The model prepared with `heal=True`, and its float32 reference."""
    half = make("mixed_float16", **settings)
    full = make("float32", **settings)
    for model in (half, full):
        model.compile(keras.optimizers.SGD(learning_rate), "mse", metrics=["mae"])
    return halfstep.keras.prepare(half, heal=True), full


def flat(variables):
    return np.concatenate([value.ravel() for value in values(variables)])


def relative_error(actual, expected):
    return np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(expected)


def assert_trains_like(half, full, train):
    """`train(model)` moves both models' weights the same way, within 2%."""
    start = flat(full.trainable_weights)
    train(half)
    train(full)
    moved = flat(half.trainable_weights) - start
    assert relative_error(moved, flat(full.trainable_weights) - start) < 0.02


def treated(model):
    return list(halfstep.plan_of(model).layers)


@contextlib.contextmanager
def told():
    """A list that is filled, when the block ends, with what healing has said in it."""
    texts = []
    with messages.recorded() as caught:
        yield texts
    titles = ("Step ", "Evaluation: ", "Prediction: ", "Generation: ")
    texts += [str(each.message) for each in caught if str(each.message).startswith(titles)]
