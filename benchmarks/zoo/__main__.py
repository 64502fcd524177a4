"""Diagnoses and repairs each model of the zoo, and checks that on unseen batches."""

import argparse
import collections
import importlib
import os
import time
from collections.abc import Iterator

from support.zoo.truth import BROKEN, REPAIRED, SEEN, Entry

GROUPS = {
    "on_torch": "support.zoo.on_torch",
    "on_keras": "support.zoo.on_keras",
    "on_jax": "support.zoo.on_jax",
    "pretrained": "benchmarks.zoo.pretrained",
}


def judge(entry: Entry, totals: collections.Counter[str]) -> Iterator[str]:
    """The cells of the entry's row."""
    wanted, model = entry.wanted(), entry.build()
    error = entry.error(model, wanted)
    start = time.perf_counter()
    report = entry.diagnose(model, map(entry.batch, SEEN))
    seconds = time.perf_counter() - start
    says_healthy = report.verdict.startswith("Healthy")
    failing = (finding.kind for finding in report.findings if finding.kind != "near_limit")
    kind = (
        "at risk" if report.at_risk else "imprecise" if report.ok else next(failing, "near_limit")
    )
    if report.float32_layers:
        model = entry.repair(model, report)
    after = entry.error(model, wanted) if report.float32_layers else error
    share = entry.float16_share(model) or report.float16_share
    with_full_range = entry.unscaled_error(entry.full_range(entry.build()), wanted)
    broken = error > BROKEN
    totals.update(
        {
            "models": 1,
            "broken": broken,
            "repaired to within 2%": broken and after < REPAIRED,
            "within 2% with full_range": with_full_range < REPAIRED,
            'false "Healthy"': broken and says_healthy,
            'false "not a float16 problem"': kind == "float32_fails",
            "false alarms": error < REPAIRED and not (report.ok or report.at_risk),
        }
    )
    yield from (entry.name, percent(error), "healthy" if says_healthy else kind)
    yield from (
        (str(len(report.float32_layers)), percent(after)) if report.float32_layers else ("", "")
    )
    yield "" if share is None else f"{share:.0%}"
    yield percent(with_full_range)
    yield f"{seconds:.1f}"


def percent(error: float) -> str:
    return f"{error:.1%}" if error < 10 else "fails"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--only", default="", help="a part of the models' names")
    args, totals = parser.parse_args(), collections.Counter[str]()
    os.environ.setdefault("KERAS_BACKEND", "torch")
    columns = ["Model", "Error", "Verdict", "Layers in the plan", "Error, repaired", "In float16"]
    columns += ["Error, `full_range`", "Seconds"]
    print(f"| {' | '.join(columns)} |")
    print("|---" * len(columns) + "|")
    for group in args.groups:
        for entry in importlib.import_module(GROUPS[group]).ENTRIES:
            if args.only in entry.name:
                print(f"| {' | '.join(judge(entry, totals))} |", flush=True)
    print("\n" + "; ".join(f"{name}: {int(count)}" for name, count in totals.items()))


if __name__ == "__main__":
    main()
