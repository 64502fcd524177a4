"""Records gradient traces of real float32 training runs, for `benchmarks.replay`."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from support.replay import TRACES
from torch import nn
from torch.nn import functional as F

STEPS = 5000
Problem = tuple[nn.Module, Callable[[int], torch.Tensor]]


def sampler(dataset: Any, size: int = 32) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    x = torch.tensor((dataset.data - dataset.data.mean(0)) / (dataset.data.std(0) + 1e-6)).float()
    y = torch.tensor(dataset.target)
    return lambda: (x[rows := torch.randint(len(x), (size,))], y[rows])


def mlp(*sizes: int, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), activation())][:-1])


def recurrent_digits() -> Problem:
    model, draw = nn.ModuleList([nn.GRUCell(8, 32), nn.Linear(32, 10)]), sampler(load_digits())

    def loss(step: int) -> torch.Tensor:
        (x, y), hidden = draw(), None
        for row in x.split(8, dim=1):
            hidden = model[0](row, hidden)
        return F.cross_entropy(model[1](hidden), y)

    return model, loss


def cauchy_noise() -> Problem:
    model, draw = mlp(10, 64, 64, 1), sampler(load_diabetes())

    def loss(step: int) -> torch.Tensor:
        x, y = draw()
        return F.mse_loss(model(x)[:, 0], y.float() / 100 + 0.1 * torch.empty(len(y)).cauchy_())

    return model, loss


def variational_with_late_prior() -> Problem:
    model, draw = nn.ModuleList([mlp(64, 64, 16), mlp(8, 64, 64)]), sampler(load_digits())

    def loss(step: int) -> torch.Tensor:
        x = draw()[0].clamp(-3, 3)
        mean, log_var = model[0](x).chunk(2, dim=1)
        error = F.mse_loss(model[1](mean + torch.randn_like(mean) * (log_var / 2).exp()), x)
        return error + (step > 1500) * 100 * (mean**2 + log_var.exp() - log_var - 1).sum()

    return model, loss


def loss_changes_reduction() -> Problem:
    model, draw = mlp(64, 96, 96, 10), sampler(load_digits())

    def loss(step: int) -> torch.Tensor:
        x, y = draw()
        size = 1.0 if step < 800 else 1e5 if step < 1700 else 1e-6
        return size * F.cross_entropy(model(x), y, label_smoothing=0.1)

    return model, loss


def separable_classes() -> Problem:
    model, draw = mlp(30, 32, 2, activation=nn.ReLU), sampler(load_breast_cancer(), 64)

    def loss(step: int) -> torch.Tensor:
        x, y = draw()
        return F.cross_entropy(model(x), y)

    return model, loss


def deep_sigmoid() -> Problem:
    model, draw = mlp(64, *[32] * 7, 10, activation=nn.Sigmoid), sampler(load_digits())

    def loss(step: int) -> torch.Tensor:
        x, y = draw()
        return F.cross_entropy(model(x), y)

    return model, loss


def record(problem: Callable[[], Problem]) -> np.ndarray:
    torch.manual_seed(0)
    model, loss = problem()
    optimizer, held, rows = torch.optim.Adam(model.parameters(), 2e-3), [], []

    def watch(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        output.register_hook(lambda gradient: held.append(gradient.abs().max()))

    for module in model.modules():
        module.register_forward_hook(watch)
    for step in range(STEPS):
        optimizer.zero_grad()
        held.clear()
        loss(step).backward()
        grads = torch.cat([p.grad.flatten() for p in model.parameters()])
        rows.append((grads.norm().item(), max(*held, grads.abs().max()).item()))
        optimizer.step()
    return np.array(rows)


def main() -> None:
    torch.set_num_threads(1)
    for problem in (
        recurrent_digits,
        cauchy_noise,
        variational_with_late_prior,
        loss_changes_reduction,
        separable_classes,
        deep_sigmoid,
    ):
        path = TRACES / "recorded" / f"{problem.__name__}.csv.gz"
        np.savetxt(
            path, record(problem), "%.4g", ",", header="weight_grad_norm,half_grad_max", comments=""
        )
        print(path.name, flush=True)


if __name__ == "__main__":
    main()
