"""Plays rules against random regimes of gradients, and counts the good batches that they lose."""

import argparse

from support.regimes import KINDS, MANY_MORE, draw, play
from support.replay import RULES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regimes", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    print(f"| Regimes | halfstep | Keras | More than {MANY_MORE} skips worse |\n|---|---|---|---|")
    for kind in KINDS:
        regimes = draw(kind, seed)
        ours, classic = (play(RULES[name], regimes) for name in ("halfstep", "Keras"))
        cells = (f"{x.skipped.sum():,} / {x.starved.sum():,}" for x in (ours, classic))
        worse = (ours.skipped > classic.skipped + MANY_MORE).sum()
        print(f"| {kind} | {' | '.join(cells)} | {worse} of {len(ours.skipped)} |", flush=True)


if __name__ == "__main__":
    main()
