"""Runs that float16 loses, with and without healing, beside float32; and what healing costs."""

import argparse
import copy
import math
import re
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from support.lost_runs import SCENARIOS, train
from torch import nn

import halfstep


def outcomes() -> None:
    print(
        "| Run | Way | Final loss, seeds 0 to 2 | Skipped | Repairs | In float16 |\n"
        + "|---" * 6
        + "|"
    )
    for name, scenario in SCENARIOS.items():
        for way in ("float32", "stock", "healed"):
            runs = [train(scenario, way, seed) for seed in range(3)]
            shares = [
                re.findall(r"(\d+%) of the mul", run.repairs[-1])[0] for run in runs if run.repairs
            ]
            columns = (
                [f"{r.loss:.3f}" for r in runs],
                [str(r.skipped) for r in runs],
                [str(len(r.repairs)) for r in runs if shares],
                shares,
            )
            print(f"| {name} | {way} | {' | '.join(map(', '.join, columns))} |", flush=True)


Step = Callable[[float], object]
"""Trains on a batch whose inputs are that many times the usual, and waits for the result."""


def _torch_step(heal: bool) -> Step:
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, norm_first=True)
    model = nn.Sequential(nn.Linear(32, 128), block, copy.deepcopy(block), nn.LayerNorm(128))
    optimizer, x = torch.optim.Adam(model.parameters(), 1e-4, fused=True), torch.randn(16, 64, 32)
    trainer = halfstep.torch.Trainer(
        lambda m, b: m(b)[..., 0].square().mean(), model, optimizer, heal=heal
    )
    return lambda gain: trainer.step(x * gain)


def _jax_step(heal: bool) -> Step:
    import jax
    import optax
    from support import flax_models

    model, (x, y) = flax_models.Transformer(128), flax_models.batch(0, 16, 64)
    params, loss_fn = model.init(jax.random.key(0), x), flax_models.loss_of(model)
    trainer = halfstep.jax.Trainer(loss_fn, params, optax.adam(1e-4), dtype="float16", heal=heal)
    return lambda gain: jax.block_until_ready(trainer.step((x * gain, y)))


def _keras_step(heal: bool) -> Step:
    import keras
    import numpy as np

    keras.config.set_dtype_policy("mixed_float16")
    parts = (keras.layers.Dense(256, "gelu"), keras.layers.LayerNormalization())
    model = keras.Sequential(
        [type(p).from_config(p.get_config() | {"name": None}) for p in parts * 4]
    )
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    halfstep.keras.prepare(model, heal=heal)
    x = np.random.default_rng(0).normal(size=(1024, 256)).astype("float32")
    return lambda gain: model.train_on_batch(x * gain, x)


def _seconds(step: Step, gain: float = 1.0) -> float:
    start = time.perf_counter()
    step(gain)
    return time.perf_counter() - start


def cost(rounds: int = 60) -> None:
    print(
        "\n| Front end | Clean step, of one without | First step | Step with a repair |\n"
        + "|---" * 4
        + "|"
    )
    for name, make in {"PyTorch": _torch_step, "JAX": _jax_step, "Keras": _keras_step}.items():
        steps = make(False), make(True)
        first = [*map(_seconds, steps)][1]
        times = [[*map(_seconds, steps[:: (-1) ** i])][:: (-1) ** i] for i in range(rounds)]
        ratio, usual = (
            statistics.median(b / a for a, b in times),
            statistics.median(a for a, _ in times),
        )
        with warnings.catch_warnings(action="ignore"):
            repair = _seconds(steps[1], 1e5)
        counts = (f"{math.ceil(seconds / usual)} steps" for seconds in (first, repair))
        print(f"| {name} | {ratio:.3f} | {' | '.join(counts)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.healing", description=__doc__)
    parser.add_argument("part", choices=("outcomes", "cost"))
    {"outcomes": outcomes, "cost": cost}[parser.parse_args().part]()
