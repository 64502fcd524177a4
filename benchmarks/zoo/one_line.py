"""Trains each model of the zoo with `heal=True` alone, and tells what healing did and said."""

import argparse
import collections
import importlib
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from support.zoo.truth import BROKEN, REPAIRED, SEEN, Entry

import halfstep
from benchmarks.zoo.__main__ import GROUPS, percent

LEARNING_RATE = 1e-4


def on_torch(entry: Any, batches: Iterable[Any], rate: float) -> halfstep.Plan:
    """A model that has no loss is only called, in half precision."""
    import torch

    model = entry.build()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    trainer = halfstep.torch.Trainer(entry.loss_fn or print, model, optimizer, heal=True)
    for batch in batches:
        if entry.loss_fn is not None:
            trainer.step(batch)
            continue
        with torch.no_grad():
            model.eval().half()(batch.half())
    return halfstep.plan_of(trainer)


def on_keras(entry: Any, batches: Iterable[Any], rate: float) -> halfstep.Plan:
    import keras

    model = entry.build()
    model.compile(keras.optimizers.Adam(rate), "mse")
    halfstep.keras.prepare(model, heal=True)
    model.evaluate(*entry.batch(SEEN[0]), verbose=0)  # One model overflows only there.
    for batch in batches:
        model.train_on_batch(*batch)
    return halfstep.plan_of(model)


def on_jax(entry: Any, batches: Iterable[Any], rate: float) -> halfstep.Plan:
    import optax

    params, loss_fn = entry.given()
    trainer = halfstep.jax.Trainer(loss_fn, params, optax.adam(rate), dtype="float16", heal=True)
    for batch in batches:
        trainer.step(batch)
    return halfstep.plan_of(trainer)


Train = Callable[[Any, Iterable[Any], float], halfstep.Plan]
TRAIN: dict[str, Train] = {
    "on_torch": on_torch,
    "on_keras": on_keras,
    "on_jax": on_jax,
    "pretrained": on_torch,
}


class Announcements(logging.Handler):
    """Counts the diagnoses that healing begins."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += "is being diagnosed" in record.getMessage()


def judge(
    entry: Entry, train: Train, steps: int, totals: collections.Counter[str]
) -> Iterator[str]:
    """The cells of the entry's row. A broken model's weights stay, so that its error compares."""
    wanted = entry.wanted()
    error = entry.error(entry.build(), wanted)
    is_broken = error > BROKEN
    batches = map(entry.batch, SEEN if is_broken else range(steps))
    announcements = Announcements()
    logging.getLogger("halfstep").handlers = [announcements]
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan = train(entry, batches, 0.0 if is_broken else LEARNING_RATE)
    said = [str(each.message) for each in caught if issubclass(each.category, RuntimeWarning)]
    needs_digits = any("more digits" in message for message in said)
    after = entry.error(entry.repair(entry.build(), plan), wanted) if plan.layers else error
    if is_broken:
        totals["broken"] += 1
        totals["healed to within 2%"] += after < REPAIRED
        totals["told to need more digits"] += after >= REPAIRED and needs_digits
    else:
        totals["healthy"] += 1
        totals["with no warning and no repair"] += not (said or plan.layers)
    yield from (entry.name, percent(error), str(announcements.count), str(len(plan.layers)))
    yield percent(after)
    yield " ".join(message[:110].replace("\n", " ") for message in said)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo.one_line", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--only", default="", help="a part of the models' names")
    parser.add_argument("--steps", type=int, default=300, help="for a healthy model")
    args = parser.parse_args()
    totals = collections.Counter[str]()
    os.environ.setdefault("KERAS_BACKEND", "torch")
    columns = ["Model", "Error", "Diagnoses", "Layers in the plan", "Error, healed", "Warnings"]
    print(f"| {' | '.join(columns)} |")
    print("|---" * len(columns) + "|")
    for group in args.groups:
        for entry in importlib.import_module(GROUPS[group]).ENTRIES:
            if args.only in entry.name:
                cells = judge(entry, TRAIN[group], args.steps, totals)
                print(f"| {' | '.join(cells)} |", flush=True)
    print("\n" + "; ".join(f"{name}: {int(count)}" for name, count in totals.items()))


if __name__ == "__main__":
    main()
