"""Interleaved timing, and the shapes that every front end is timed on."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SCALE = 2.0**10


class Size(NamedTuple):
    tensors: int
    side: int

    def arrays(self, spread: float = 1.0) -> list[np.ndarray]:
        one = np.random.default_rng(0).normal(0, spread, (self.side, self.side))
        return [one.astype(np.float32) for _ in range(self.tensors)]


class Transformer(NamedTuple):
    layers: int = 2
    width: int = 128
    heads: int = 4
    tokens: int = 64
    batch: int = 16
    vocabulary: int = 256

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        ids = np.random.default_rng(0).integers(self.vocabulary, size=(2, self.batch, self.tokens))
        return ids[0], ids[1]


class Case(NamedTuple):
    """`run` and then `wait`, for the device, are timed. `reset` comes before them, untimed."""

    run: Callable[[], Any]
    reset: Callable[[], Any] = lambda: None
    facts: dict[str, float] | None = None
    wait: Callable[[], Any] = lambda: None


def compare(cases: dict[str, Case], seconds: float, burst: int = 1) -> dict[str, dict[str, float]]:
    """Time the cases in turn, round after round, so that a noisy moment hits them all.

    A ratio is the median, over rounds, of a case's time over that of the first case. With a
    `burst` of several runs before each wait, a case that drains the device's queue pays for it.
    """
    times: dict[str, list[float]] = {name: [] for name in cases}
    rng, rounds, warm_up, deadline = np.random.default_rng(0), 0, 3, float("inf")
    while rounds < warm_up + 7 or time.perf_counter() < deadline:
        if rounds == warm_up:
            deadline = time.perf_counter() + seconds
        for name in rng.permutation(list(cases)):
            cases[name].reset()
            start = time.perf_counter()
            for _ in range(burst):
                cases[name].run()
            cases[name].wait()
            if rounds >= warm_up:
                times[name].append((time.perf_counter() - start) / burst)
        rounds += 1
    bare = next(iter(times.values()))
    return {
        name: {
            "ms": 1e3 * statistics.median(own),
            "ratio": statistics.median(a / b for a, b in zip(own, bare, strict=True)),
            **(cases[name].facts or {}),
        }
        for name, own in times.items()
    }
