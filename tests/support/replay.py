"""Recorded gradient traces, and what a loss-scale rule does on one."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halfstep import Adaptive, Backoff
from halfstep.core import machine
from halfstep.core.rules import Rule
from halfstep.core.state import HOST, Observation

TRACES = Path(__file__).with_name("traces")
LARGEST, STARVED = 65504.0, 2.0**-4

_UNBOUNDED = {"min_scale": 2.0**-125, "max_scale": 2.0**125, "stall_after": None}
RULES: dict[str, Rule] = {
    "halfstep": Adaptive(),
    "Keras": Backoff(2.0**15, **_UNBOUNDED),
    "PyTorch": Backoff(2.0**16, **_UNBOUNDED),
    "DeepSpeed": Backoff(2.0**16, **_UNBOUNDED, growth_interval=1000, hysteresis=2),
}


class Trace(NamedTuple):
    seen: np.ndarray  # What the rule is told, at scale 1.
    held: np.ndarray  # The largest gradient that float16 has to hold, at scale 1.


class Replay(NamedTuple):
    scales: np.ndarray
    skipped: np.ndarray
    starved: np.ndarray


def load(folder: str) -> dict[str, Trace]:
    """Each trace in the folder: the whole file, and then its second half eight more times."""
    traces = {}
    for path in sorted((TRACES / folder).glob("*.csv.gz")):
        rows = np.loadtxt(path, delimiter=",", skiprows=1)
        rows = np.concatenate([rows, *[rows[len(rows) // 2 :]] * 8])
        traces[path.name.removesuffix(".csv.gz")] = Trace(*rows.T)
    return traces


def replay(rule: Rule, trace: Trace, flush_below: float = 0.0) -> Replay:
    """Run the rule. Scaled gradients under `flush_below` are seen as zero."""
    state, scales = machine.start(rule), []
    for seen, held in zip(trace.seen.tolist(), trace.held.tolist(), strict=True):
        scales.append(scale := state.scale)
        norm = seen * scale if held * scale >= flush_below else 0.0
        observation = Observation(norm if held * scale <= LARGEST else math.inf)
        state = machine.in_float32(machine.advance(HOST, rule, state, observation))
    scaled = trace.held * scales
    return Replay(np.array(scales), ~(scaled <= LARGEST), (scaled > 0) & (scaled < STARVED))
