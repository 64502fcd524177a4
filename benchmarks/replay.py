"""Replays gradient traces through loss-scale rules, and counts skipped and starved steps."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from support.replay import LARGEST, RULES, Replay, Trace, load, replay


def synthetic(steps: int = 30_000) -> dict[str, Trace]:
    """Made-up traces that push on one weakness each, some of them too hard."""
    rng, step = np.random.default_rng(7), np.arange(steps)

    def noise(bits: float) -> np.ndarray:
        return 1e-2 * 2 ** rng.normal(0, bits, steps)

    def traces() -> Iterator[tuple[str, np.ndarray, np.ndarray | float]]:
        yield "log-normal noise, 2 bits", noise(2), 1
        yield "log-normal noise, 3 bits", noise(3), 1
        yield "Pareto tail", noise(0) * (1 + rng.pareto(1, steps)), 1
        yield "unseen Pareto tail", noise(0.7), 1 + rng.pareto(1, steps)
        yield "gap of 16 bits", noise(1) * 2.0**-16, 2.0**16
        yield "gap opens by 14 bits", noise(1), np.where(step > 5000, 2.0**14, 1)
        yield "unseen slow fall, 20 bits", noise(1), 2.0 ** (-step / 1500)
        yield "1% bad batches", noise(1), np.where(rng.random(steps) < 0.01, np.inf, 1)
        yield "10% bad batches", noise(1), np.where(rng.random(steps) < 0.1, np.inf, 1)
        yield "99% zero batches", noise(1) * (rng.random(steps) < 0.01), 1
        yield "10-bit spike every 100", noise(0.5) * np.where(step % 100 == 99, 2.0**10, 1), 1
        yield "15-bit spike every 100", noise(0.5) * np.where(step % 100 == 99, 2.0**15, 1), 1
        yield "a jump every 1000", noise(1) * 2.0 ** rng.integers(-14, 14, steps)[step // 1000], 1

    return {name: Trace(seen, seen * gap) for name, seen, gap in traces()}


def table(results: dict[str, dict[str, Replay]], total: bool) -> str:
    counts = {
        n: np.array([[r.skipped.sum(), r.starved.sum()] for r in row.values()])
        for n, row in results.items()
    }
    if total:
        counts["**total**"] = sum(counts.values())
    rows = [["Trace", *RULES], ["---"] * (1 + len(RULES))]
    rows += [[name, *(f"{a:,} / {b:,}" for a, b in row)] for name, row in counts.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(traces: dict[str, Trace], results: dict[str, dict[str, Replay]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((13, 9), layout="constrained")
    for axes, (name, trace) in zip(figure.subplots(4, 3).flat, traces.items(), strict=True):
        held = np.where(np.isfinite(trace.held), trace.held, 0)
        peaks = held[: len(held) // 100 * 100].reshape(-1, 100).max(1)
        ceiling, steps = np.log2(LARGEST / peaks), 100 * np.arange(len(peaks))
        axes.fill_between(
            steps, ceiling - 20, ceiling, color="0.88", label="20 bits under the ceiling"
        )
        for rule, result in reversed(results[name].items()):
            style = (
                {"color": "black", "linewidth": 1.6} if rule == "halfstep" else {"linewidth": 0.9}
            )
            axes.plot(np.log2(result.scales), label=rule, **style)
        axes.set_title(name, fontsize=10)
        axes.locator_params("x", nbins=5)
    figure.supxlabel("step")
    figure.supylabel("log2 of the loss scale")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--plot", type=Path, help="draw the scales on the reference traces here")
    args = parser.parse_args()
    sets = {"reference": load("reference"), "recorded": load("recorded"), "synthetic": synthetic()}
    for title, traces in sets.items():
        results = {
            n: {name: replay(rule, t) for name, rule in RULES.items()} for n, t in traces.items()
        }
        print(f"\n{title}: skipped / starved\n\n{table(results, title != 'synthetic')}", flush=True)
        if args.plot and title == "reference":
            plot(traces, results, args.plot)


if __name__ == "__main__":
    main()
