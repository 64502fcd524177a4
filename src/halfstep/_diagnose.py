"""`diagnose`: hands a model to the front end that knows its framework."""

import enum
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from halfstep import _front_ends
from halfstep.core import checks
from halfstep.diagnosis import batches
from halfstep.diagnosis.analysis import Analysis
from halfstep.diagnosis.batches import Batches
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.runs import Progress
from halfstep.diagnosis.trace import Batch

_BATCHES_BY_DEFAULT = 8  # Of an iterator or a loader. A list is tried whole.


class _Default(enum.Enum):
    """Stands for an argument that the user did not give, where `None` has a meaning of its own."""

    MAX_BATCHES = enum.auto()


class _Subject(NamedTuple):
    """What is to be diagnosed, as the user gave it or as a trainer holds it."""

    model: object
    batch: Batch
    loss_fn: Callable[..., object] | None
    state: object
    key: object


def diagnose(
    model: object,
    batch: Batch = None,
    loss_fn: Callable[..., object] | None = None,
    *,
    max_batches: int | _Default | None = _Default.MAX_BATCHES,
    state: object = None,
    key: object = None,
    progress: Progress | None = None,
) -> Report:
    """Find what does not fit float16, by running the model in float32 and in float16.

    It runs a training step, and a forward pass in evaluation mode. Weights, statistics, gradients
    and random state are left as they were.

    Args:
        model: A Keras model, a PyTorch module, the parameters of a JAX loss function, or a
            trainer, which brings its own `loss_fn` and, if it is one of Transformers, its data.
        batch: One batch; for Keras, `(x, y)` or `(x, y, sample_weight)`. For several, a list, an
            iterator or a data loader. With no loss, the model's input, or a tuple or dict of them.
        loss_fn: For PyTorch and JAX, `loss_fn(model, batch)`, as the trainers take. For Keras, a
            loss as `compile` takes, by default the compiled one, or `loss_fn(model, batch)` with
            one of those argument names. With no loss, outputs are compared, in evaluation mode.
        max_batches: How many batches to take from an iterator or a loader; 8 by default, and
            `None` for all. A list is tried whole, unless this is given.
        state: For a JAX `loss_fn` that takes one, as the trainer's may.
        key: Likewise. By default it is given a key of halfstep's choosing.
        progress: Called now and then with the pass that is running, and the share of it that is
            done, or `None`.
    """
    given = _Subject(model, batch, loss_fn, state, key)
    model, batch, loss_fn, state, key = _out_of_trainer(given)
    if batch is None:
        raise TypeError("`diagnose` needs a batch. Only a Transformers trainer brings its own.")
    front_end = _front_ends.name_for(model)
    if front_end == "keras" and hasattr(loss_fn, "shape"):  # Called like `fit`, with x and y.
        batch = (batch, loss_fn)
        loss_fn = None
    _check_loss_fn(front_end, model, loss_fn)
    readings = _readings(batch, max_batches)

    extras = {}
    if state is not None:
        extras["state"] = state
    if key is not None:
        extras["key"] = key
    probes = importlib.import_module(f"halfstep.{front_end}._probe")
    probe = probes.ModelProbe(model, loss_fn, **extras)
    return Analysis(probe, progress).report(readings)


def _out_of_trainer(given: _Subject) -> _Subject:
    """If the model is a trainer, what it trains. A batch or loss that the user gave stays."""
    trainer: Any = given.model
    subject_of = getattr(type(trainer), "_halfstep_subject", None)
    if subject_of is not None:
        model, loss_fn, state, key = subject_of(trainer)
        return _Subject(model, given.batch, given.loss_fn or loss_fn, state, key)
    if any(cls.__module__ == "transformers.trainer" for cls in type(trainer).__mro__):
        integration = importlib.import_module("halfstep.integrations.transformers_loss")
        batch = given.batch
        if batch is None:
            own_loss = given.loss_fn is not None
            batch = trainer.get_train_dataloader() if own_loss else integration.batches_of(trainer)
        model, loss_fn = integration.subject_of(trainer)
        return given._replace(model=model, batch=batch, loss_fn=given.loss_fn or loss_fn)
    return given


def _check_loss_fn(front_end: str, model: object, loss_fn: object) -> None:
    """Keras takes a loss in many forms, PyTorch a function or none, and JAX only a function."""
    if front_end == "keras" or callable(loss_fn):
        return
    if front_end == "torch" and loss_fn is None:
        return
    raise TypeError(
        "`diagnose` takes the whole batch as one argument, and then `loss_fn(model, batch)`, "
        "which returns the loss: diagnose(model, (x, y), loss_fn). Received: a "
        f"{type(model).__name__}, and a {type(loss_fn).__name__} as `loss_fn`"
    )


def _readings(batch: Batch, max_batches: int | _Default | None) -> list[Batches]:
    if max_batches is _Default.MAX_BATCHES:
        return batches.readings(batch, limit=_BATCHES_BY_DEFAULT, list_limit=None)
    limit = None if max_batches is None else checks.count("max_batches", max_batches, 1)
    return batches.readings(batch, limit, list_limit=limit)
