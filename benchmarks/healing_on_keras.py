"""The share of a Keras run of 2,000 steps that goes to the checks of `heal=True`.

KERAS_BACKEND=jax python -m benchmarks.healing_on_keras
"""

import time
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

import halfstep
from halfstep import _patching
from halfstep.step.checking import INTERVAL

EPOCHS = 10  # Each has as many steps as lie between two checks.

Task = tuple[keras.Model, np.ndarray, np.ndarray]


def perceptron() -> Task:
    hidden = [
        layers.Dense(128, "relu"),
        layers.BatchNormalization(),
        layers.Dropout(0.1),
        layers.Dense(128, "relu"),
    ]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])
    rows = 32 * INTERVAL
    random = np.random.default_rng(0)
    return model, random.normal(size=(rows, 64)).astype("float32"), random.integers(0, 10, rows)


def transformer() -> Task:
    tokens = keras.Input((16,), dtype="int32")
    x = layers.Embedding(100, 32)(tokens)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 16, dropout=0.1)(normed, normed)
        x = x + layers.Dense(32)(layers.Dense(128, "gelu")(layers.LayerNormalization()(x)))
    inputs, targets = np.random.default_rng(0).integers(0, 100, (2, 8 * INTERVAL, 16))
    return keras.Model(tokens, layers.Dense(100)(x)), inputs, targets


def shares(model: keras.Model, x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Of the processor time: without the first epoch, which compiles, and with it."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    halfstep.keras.prepare(model, heal=True)
    checks: list[float] = []
    ends: list[float] = []

    def timed(check: Callable[[object], None], step: object) -> None:
        start = time.process_time()
        check(step)
        checks.append(time.process_time() - start)

    _patching.wrap_method(model.optimizer.scaler.supervisor.healer, "_check", timed)
    timer = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.process_time()))
    start = time.process_time()
    model.fit(x, y, len(x) // INTERVAL, epochs=EPOCHS, verbose=0, callbacks=[timer])
    return sum(checks[1:]) / (ends[-1] - ends[0]), sum(checks) / (ends[-1] - start)


def main() -> None:
    keras.config.set_dtype_policy("mixed_float16")
    for make in (perceptron, transformer):
        keras.utils.set_random_seed(0)
        steady, whole = shares(*make())
        print(f"{make.__name__}: {steady:.1%}, and {whole:.1%} with compilation")


if __name__ == "__main__":
    main()
