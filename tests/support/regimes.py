"""Random regimes of gradients, and the good batches that a rule loses in them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halfstep.core import machine
from halfstep.core.rules import Rule
from halfstep.core.state import Observation, State
from support.replay import LARGEST, STARVED

MANY_MORE = 15
_FLUSHED = 2.0**-24


class Regimes(NamedTuple):
    """Arrays with a row for each step and a column for each regime. Sizes are at scale 1."""

    norm: np.ndarray  # What the rule is told.
    held: np.ndarray  # The largest gradient that float16 has to hold.
    bad: np.ndarray  # Whether the loss is NaN.
    announced: bool  # Whether the rule is told so.


class _Draw:
    """The ingredients of a regime, as exponents of two."""

    def __init__(self, seed: int, count: int, steps: int) -> None:
        self.rng, self.shape = np.random.default_rng(seed), (steps, count)
        self.step = np.arange(steps)[:, None]

    def between(self, low: float, high: float) -> np.ndarray:
        return self.rng.uniform(low, high, self.shape[1])

    def chance(self, share: np.ndarray | float) -> np.ndarray:
        return self.rng.random(self.shape) < share

    def period(self, low: int = 3, high: int = 1000) -> np.ndarray:
        return np.round(2 ** self.between(np.log2(low), np.log2(high)))

    def noise(self, most: float = 1.5) -> np.ndarray:
        return self.rng.normal(size=self.shape) * self.between(0.1, most)

    def calm(self) -> np.ndarray:
        drift = self.between(-8, 8) * self.step / self.shape[0]
        return self.between(-16, 4) + drift + self.noise()

    def spikes(self, when: np.ndarray, low: float = 2, high: float = 12) -> np.ndarray:
        started = self.step >= self.between(-self.shape[0] / 4, self.shape[0] / 4)
        return (when & started) * self.between(low, high)

    def periodic(self, low: float = 2, high: float = 12) -> np.ndarray:
        return self.spikes(self.step % self.period() == 0, low, high)

    def blocks(self) -> np.ndarray:
        period = self.period(20, 2000)
        return self.spikes(self.step % period < period * self.between(0.05, 0.7))

    def jumps(self) -> np.ndarray:
        levels = self.rng.uniform(-12, 12, self.shape)
        return np.take_along_axis(levels, self.step // self.period(500, 4000).astype(int), 0)

    def regimes(
        self, size: np.ndarray, unseen: np.ndarray | float = 0.0, announced: bool = True
    ) -> Regimes:
        share = np.where(self.between(0, 1) < 0.5, 0, 2 ** self.between(-10, np.log2(0.2)))
        held = size + unseen + self.between(-6, 9)
        return Regimes(np.float32(2**size), np.float32(2**held), self.chance(share), announced)


KINDS: dict[str, Callable[[_Draw], Regimes]] = {
    "recurring spikes": lambda d: d.regimes(d.calm() + d.periodic()),
    "spikes at random": lambda d: d.regimes(d.calm() + d.spikes(d.chance(1 / d.period()))),
    "spikes of 12 to 16 bits": lambda d: d.regimes(d.calm() + d.periodic(12, 16)),
    "spikes that the norm hides": lambda d: d.regimes(d.calm(), d.periodic()),
    "a gap that moves": lambda d: d.regimes(d.calm(), d.jumps() * 0.75),
    "a heavier task in blocks": lambda d: d.regimes(d.calm() + d.blocks()),
    "abrupt jumps": lambda d: d.regimes(d.calm() + d.jumps()),
    "waves": lambda d: d.regimes(d.calm() + d.between(1, 7) * np.sin(d.step / d.period(5, 500))),
    "heavy tails": lambda d: d.regimes(d.calm() + d.rng.exponential(d.between(0.5, 1.5), d.shape)),
    "mostly zero": lambda d: d.regimes(np.where(d.chance(1 / d.period(2, 200)), d.calm(), -np.inf)),
    "untold bad batches": lambda d: d.regimes(d.calm(), announced=False),
    "untold bad batches and spikes": lambda d: d.regimes(d.calm() + d.periodic(), announced=False),
}


def draw(kind: str, seed: int, count: int = 400, steps: int = 10_000) -> Regimes:
    return KINDS[kind](_Draw(seed, count, steps))


class Losses(NamedTuple):
    """For each regime, how many good batches were skipped, and how many starved."""

    skipped: np.ndarray
    starved: np.ndarray


@np.errstate(all="ignore")
def play(rule: Rule, regimes: Regimes) -> Losses:
    """Run the rule on all regimes at once, with NumPy as its namespace."""
    count = regimes.norm.shape[1]
    state = State(*(np.full(count, value) for value in machine.start(rule)))
    losses = Losses(np.zeros(count, int), np.zeros(count, int))
    for norm, held, bad in zip(*regimes[:3], strict=True):
        held = held * state.scale
        norm = np.where(held < _FLUSHED, 0.0, norm * state.scale)
        norm = np.where(bad | (held > LARGEST), np.inf, norm)
        losses.skipped[:] += ~bad & (held > LARGEST)
        losses.starved[:] += ~bad & (held > 0) & (held < STARVED)
        state = machine.advance(
            np, rule, state, Observation(norm, ~bad if regimes.announced else True)
        )
    return losses
