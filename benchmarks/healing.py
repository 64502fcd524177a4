"""Runs that float16 loses, with and without healing, beside float32."""

import re

from support.lost_runs import SCENARIOS, train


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


if __name__ == "__main__":
    outcomes()
