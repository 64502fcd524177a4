"""Scenarios in which only the last rank's examples are at fault, and what must come of them."""

import dataclasses

import numpy as np

from halfstep import SAM, Adaptive, Backoff, StallError
from support import problem


def faulty(size=2.0**30, x=None):
    """A batch whose last example, which is never rank 0's, has a huge loss or a bad input."""
    data = problem.batch(9)
    data[1][-1], data[2][-1] = -8, size
    if x is not None:
        data[0][-1, 0] = x
    return data


CLEAN = [problem.batch(i) for i in range(3)]
_SKIP = [CLEAN[0], faulty(), *CLEAN[1:]]
_RETRY = [CLEAN[0], faulty(2.0**8)]
_FAR = SAM(300.0)
_CALM = [problem.batch(i, 2.0**-8) for i in range(2)]
_SECOND = [_CALM[0], (*faulty()[:2], np.float32([2.0**-8] * 7 + [16])), _CALM[1]]
_LARGE = [CLEAN[0], (*faulty(x=2.0**18)[:2], np.float32([1] * 7 + [2.0**-34])), CLEAN[1]]
RULE = Backoff(256, stall_after=3)


@dataclasses.dataclass
class Scenario:
    options: dict
    batches: list
    applied: list
    skipped: int
    scale: float | None = 128
    rule: object = RULE


SCENARIOS = {
    "skip": Scenario({}, _SKIP, CLEAN, 1),
    "default rule": Scenario({}, _SKIP, CLEAN, 1, 32, Adaptive(256)),
    "stall": Scenario({}, [CLEAN[0], *[faulty(x=np.nan)] * 9], CLEAN[:1], 3, 256),
    "retry": Scenario({"retries": 9}, _RETRY, _RETRY, 0, None),
    "sam first": Scenario({"sam": SAM(1.0)}, _SKIP, CLEAN, 1),
    "sam second": Scenario({"sam": _FAR}, _SECOND, _CALM, 1),
    "accumulation": Scenario({"accumulation_steps": 2}, _SKIP, CLEAN, 1),
    "heal": Scenario({"heal": True}, _LARGE, _LARGE, 0, None),
    "sam accumulation": Scenario({"accumulation_steps": 2, "sam": SAM(1.0)}, _SKIP, CLEAN, 1),
}


def play(scenario, step, status, weights):
    """Run a scenario on one rank, and return plain data."""
    scales, error = [], None
    try:
        for data in scenario.batches:
            step(data)
            scales.append(status().scale)
    except StallError as stall:
        error = str(stall)
    outcome = {"scales": scales, "error": error, "status": dataclasses.asdict(status())}
    return outcome | {"weights": [np.asarray(w).tolist() for w in weights()]}


def check(name, outcomes):
    """All ranks agree with each other, and with float64 training on the whole batches."""
    scenario, first = SCENARIOS[name], outcomes[0]
    assert all(outcome == first for outcome in outcomes)
    assert first["status"]["skipped_steps"] == scenario.skipped
    assert first["status"]["scale"] == scenario.scale or scenario.scale is None
    assert first["status"]["healed_steps"] == (name == "heal")
    assert (first["status"]["retried_steps"] > 0) == (name == "retry")
    assert ("loss itself is NaN" in (first["error"] or "")) == (name == "stall")
    expected = problem.train(scenario.applied, sam=scenario.options.get("sam"))
    problem.assert_moved_like(list(map(np.array, first["weights"])), expected, 1e-2)


def part(data, rank, ranks=2):
    return tuple(np.split(array, ranks)[rank] for array in data)
