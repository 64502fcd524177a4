"""Runs that float16 loses, with and without healing, beside float32; and what healing costs."""

import argparse
import copy
import math
import re
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import halfstep

STEPS = 400
_DIGITS = load_digits()
_X, _Y = torch.tensor(_DIGITS.data / 16).float(), torch.tensor(_DIGITS.target)


class Scenario(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[int], Any]
    loss_fn: Callable[[nn.Module, Any], Tensor]


def _perceptron(outputs: int, norm: type[nn.Module]) -> nn.Module:
    hidden = [part for _ in range(2) for part in (nn.Linear(64, 64), norm(64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def _rows(gain: float = 1.0) -> tuple[Tensor, Tensor]:
    chosen = torch.randint(len(_X), (32,))
    return _X[chosen] * gain, _Y[chosen]


SCENARIOS = {
    "activations that grow": Scenario(
        lambda: _perceptron(1, nn.Identity),
        lambda _: _rows(),
        lambda model, batch: (model(batch[0]).float()[:, 0] / 20_000 - batch[1]).abs().mean(),
    ),
    "one source in five too large": Scenario(
        lambda: _perceptron(10, nn.LayerNorm),
        lambda step: _rows(-3e5 if step % 5 == 4 else 1),
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
    ),
}


class Outcome(NamedTuple):
    loss: float  # On 50 more batches, in float32.
    skipped: int
    repairs: list[str]


def train(scenario: Scenario, way: str, seed: int) -> Outcome:
    torch.manual_seed(seed)
    model = scenario.model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options: dict[str, Any] = {
        "float32": {"dtype": torch.float32, "rule": halfstep.Fixed(1)},
        "stock": {"rule": halfstep.Backoff(2.0**16, stall_after=None)},  # Its rule, bit for bit.
        "healed": {"heal": True},
    }[way]
    trainer = halfstep.torch.Trainer(scenario.loss_fn, model, optimizer, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(STEPS):
            trainer.step(scenario.batch(step))
    with torch.no_grad():
        loss = statistics.fmean(
            scenario.loss_fn(model, scenario.batch(i)).item() for i in range(50)
        )
    repairs = [text for text in (str(w.message) for w in caught) if "repaired" in text]
    return Outcome(loss, trainer.status().skipped_steps, repairs)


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

    from benchmarks import flax_models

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
