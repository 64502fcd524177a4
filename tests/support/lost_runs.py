"""Runs on digit images that stock float16 loses, and three ways to train them."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import halfstep
from support import messages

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
    with messages.recorded() as caught:
        for step in range(STEPS):
            trainer.step(scenario.batch(step))
    with torch.no_grad():
        loss = statistics.fmean(
            scenario.loss_fn(model, scenario.batch(i)).item() for i in range(50)
        )
    repairs = [text for text in (str(w.message) for w in caught) if "repaired" in text]
    return Outcome(loss, trainer.status().skipped_steps, repairs)
