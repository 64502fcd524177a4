"""Trains one small network three ways: in float32, in stock float16, and with halfstep.

python examples/demo.py [plot.png] [epochs]
"""

import os
import sys

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from keras import layers
from matplotlib.figure import Figure
from rich.progress import track
from sklearn.datasets import load_digits

import halfstep

BATCH, TRAINING, WORTH = 32, 1408, 20_000
STORY = f"""\
A network learns what each of scikit-learn's digit images is worth: {WORTH:,} times its digit.
Its outputs start near zero and grow as it learns, until they pass 65504, where float16 ends.
"""


def network(policy: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    hidden = [layers.Dense(256, "relu", name=f"hidden{i}") for i in range(3)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(1, name="worth")])
    model.compile(keras.optimizers.Adam(3e-3), "mae")
    return model


def train(name: str, model: keras.Model, epochs: int) -> tuple[list[float], list[int], int]:
    """Return each epoch's validation error, the ends of the epochs with a repair, and the skips."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.data))
    x, y = np.float32(digits.data[order] / 16), np.float32(digits.target[order, None] * WORTH)
    errors: list[float] = []
    repairs: list[int] = []
    steps = 0
    for _ in track(range(epochs), f"{name:14}"):
        plan = halfstep.plan_of(model)
        model.fit(x[:TRAINING], y[:TRAINING], BATCH, shuffle=False, verbose=0)
        errors.append(model.evaluate(x[TRAINING:], y[TRAINING:], verbose=0))
        steps += TRAINING // BATCH
        if halfstep.plan_of(model) != plan:
            repairs.append(steps)
    return errors, repairs, steps - int(model.optimizer.iterations)


def main(path: str = "demo.png", epochs: str = "20") -> None:
    print(STORY)
    runs = {
        "float32": train("float32", network("float32"), int(epochs)),
        "stock float16": train("stock float16", network("mixed_float16"), int(epochs)),
        "halfstep": train(
            "halfstep", halfstep.keras.prepare(network("mixed_float16"), heal=True), int(epochs)
        ),
    }
    axes = Figure((8, 4), layout="constrained").subplots()
    print(f"\n{'':14}{'validation error':>17}{'skipped steps':>15}")
    for (name, (errors, repairs, skipped)), color in zip(
        runs.items(), ("0.5", "C3", "C0"), strict=True
    ):
        print(f"{name:14}{errors[-1]:17,.0f}{skipped:15}")
        label = name + (" (then inf)" if not np.isfinite(errors[-1]) else "")
        axes.semilogy(
            np.arange(1, len(errors) + 1) * (TRAINING // BATCH),
            errors,
            ".-",
            color=color,
            label=label,
        )
        for step in repairs:
            axes.axvline(step, color=color, linestyle=":", label=f"repaired by step {step}")
    axes.set(xlabel="step", ylabel="validation error")
    axes.legend()
    axes.figure.savefig(path)
    print(f"\nThe plot is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
