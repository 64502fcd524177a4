"""Small Keras models, on whichever backend is set."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from support.zoo.truth import Entry


class Recorder(keras.optimizers.Optimizer):
    """Leaves each weight's gradient in its place, which works on every backend."""

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        # Keras cannot divide TensorFlow's sparse gradients by `loss_scale_factor`.
        super().apply([ops.zeros(()) + g for g in grads], trainable_variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign_add(variable, -variable)
        self.assign_add(variable, gradient)


class KerasEntry(Entry):
    loss_fn = "mse"

    def __init__(
        self,
        name: str,
        make: Callable[[], keras.Model],
        inputs: Callable[[np.random.Generator], np.ndarray],
    ) -> None:
        def batch(seed: int) -> tuple[np.ndarray, np.ndarray]:
            x = inputs(rng := np.random.default_rng(seed))
            return x, rng.normal(1, 1, (len(x), 1)).astype("float32")

        super().__init__(f"Keras: {name}", lambda: self._under("mixed_float16"), batch)
        self._make = make

    def _under(self, policy: str) -> keras.Model:
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        try:
            (model := self._make())(self.batch(0)[0])
        finally:
            keras.config.set_dtype_policy("float32")
        return model

    def reference(self) -> keras.Model:
        return self._under("float32")

    def gradient(self, model: keras.Model, batch: Any, scale: float | None) -> np.ndarray:
        weights = model.get_weights()
        model.compile(Recorder(1.0, loss_scale_factor=scale), "mse", auto_scale_loss=False)
        model.train_on_batch(*batch)
        gradient = np.concatenate([v.numpy().ravel() for v in model.trainable_variables])
        model.set_weights(weights)
        return gradient

    def outputs_are_finite(self, model: keras.Model, batch: Any) -> bool:
        return bool(ops.all(ops.isfinite(model(batch[0]))))


def stack(*parts: Callable[[], keras.Layer]) -> Callable[[], keras.Model]:
    """With no `Input`, as people write it."""

    def make() -> keras.Model:
        head = layers.Flatten(), layers.Dense(16, "tanh"), layers.Dense(1)
        return keras.Sequential([*(part() for part in parts), *head])

    return make


def dense(gain: float = 1.0) -> Callable[[], keras.Layer]:
    return lambda: layers.Dense(16, kernel_initializer=keras.initializers.Orthogonal(gain))


def attention() -> keras.Layer:
    """Its kernels get Glorot's bound as a number, since Keras 3.13 counts their fans otherwise."""
    bound = math.sqrt(6 / (16 + 16))
    initializer = keras.initializers.RandomUniform(-bound, bound)
    return layers.MultiHeadAttention(2, 8, dropout=1e-9, kernel_initializer=initializer)


def transformer(gain: float) -> keras.Model:
    ids = keras.Input((8,), dtype="int32")
    x = layers.Embedding(5000, 16)(ids)
    for block in range(2):
        h = layers.LayerNormalization()(x)
        x = x + attention()(h, h, use_causal_mask=True)
        hidden = dense(gain if block else 1)()(layers.LayerNormalization()(x))
        x = x + dense(gain if block else 1)()(layers.Activation("gelu")(hidden))
    return keras.Model(ids, layers.Dense(1)(layers.LayerNormalization()(x)[:, -1]))


def ids_in_floats() -> keras.Model:
    ids = keras.Input((8,))
    x = layers.Embedding(5000, 16)(layers.Reshape((2, 4))(ids))
    return keras.Model(ids, layers.Dense(1)(layers.Flatten()(x)))


class Residual(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.dense, self.norm = dense(3)(), layers.BatchNormalization()

    def build(self, shape: tuple[int, ...]) -> None:
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x: Any, training: bool | None = None) -> Any:
        return x + self.norm(self.dense(x), training=training)


class Pooling(layers.Layer):
    """Generalized-mean pooling, as in image retrieval."""

    def call(self, x: Any) -> Any:
        return ops.power(ops.mean(ops.power(ops.abs(x) + 1, 4.0), axis=1), 0.25) / 30


def normal(
    *shape: int, size: float = 1.0, mean: float = 0.0
) -> Callable[[np.random.Generator], np.ndarray]:
    return lambda rng: rng.normal(mean, size, (16, *shape)).astype("float32")


def tokens(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 5000, (16, 8))


ENTRIES = [
    KerasEntry("perceptron", stack(dense(), layers.LayerNormalization), normal(16)),
    KerasEntry(
        "convolutions",
        stack(
            lambda: layers.Conv2D(8, 3, activation="silu"),
            layers.BatchNormalization,
            lambda: layers.SeparableConv2D(8, 3),
        ),
        normal(8, 8, 3),
    ),
    KerasEntry("GRU", stack(lambda: layers.Bidirectional(layers.GRU(8))), normal(6, 4)),
    KerasEntry("transformer", lambda: transformer(1), tokens),
    KerasEntry("transformer, large feed-forward", lambda: transformer(400), tokens),
    KerasEntry("raw inputs", stack(lambda: layers.Rescaling(1e-5)), normal(16, size=1e5)),
    KerasEntry(
        "inputs with an offset",
        stack(lambda: layers.Normalization(mean=3000.0, variance=1.0)),
        normal(16, mean=3000),
    ),
    KerasEntry("ids in a float input", ids_in_floats, tokens),
    KerasEntry(
        "overflow in evaluation",
        stack(dense(), *[Residual] * 8, layers.LayerNormalization),
        normal(16, size=30),
    ),
    KerasEntry("generalized-mean pooling", stack(dense(30), Pooling), normal(6, 16)),
    KerasEntry(
        "tiny activations", stack(dense(1e-4), dense(1e-4), dense(1e4), dense(1e4)), normal(16)
    ),
]
