"""`diagnose`, `repair` and `full_range`: hand a model to the front end that knows its framework."""

import enum
import importlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from halfstep.core import checks
from halfstep.diagnosis import batches
from halfstep.diagnosis.analysis import Analysis
from halfstep.diagnosis.batches import Batches
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.runs import Progress
from halfstep.diagnosis.trace import Batch

Model = TypeVar("Model")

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
    front_end = _front_end(model)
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


def repair(
    model: Model, report: Report | Collection[str] | str | os.PathLike[str] | None = None
) -> Model:
    """Apply a report's plan. Use the model that is returned.

    The layers in `report.float32_layers` keep their values in float32. The products of those in
    `report.rescaled_layers` stay in float16, and those of the others are float32 too.

    The weights keep their values, names and dtypes. A Keras model that was all float32 becomes
    "mixed_float16" everywhere else, with its loss scaled as `compile` would have it. A PyTorch
    module is to be run under autocast, or after `.half()`. A JAX function is returned autocast,
    unless it casts by hand.

    Args:
        model: The Keras model, PyTorch module or JAX loss function that was diagnosed, or its like.
        report: A report, the path of one that was saved as JSON, or a list of layers' paths. By
            default, the plan that a Transformers model carries in its config.

    Raises:
        ValueError: If the report has findings and no plan, or is for another model.
    """
    front_end = _front_end(model)
    precision = importlib.import_module(f"halfstep.{front_end}._precision")
    plan = precision.carried_plan(model) if report is None else _plan_in(report)
    if plan is None:
        raise ValueError(
            "This model carries no plan. Pass one: halfstep.repair(model, halfstep.diagnose(...))."
        )
    if front_end == "jax":  # A function cannot be changed in place.
        return precision.apply(model, plan)
    precision.apply(model, plan)
    return model


def full_range(model: Model) -> Model:
    """Give a whole model float32's range, while its products stay in float16.

    Each product's operands are divided by powers of two that make them fit, in the backward pass
    too, and all other values are float32. It needs no batch, no autocast and no loss scale, and
    stored weights stay as they are. Use the model that is returned.

    Args:
        model: A PyTorch module, a diffusers pipeline, a Keras model or a JAX function.
    """
    precision = importlib.import_module(f"halfstep.{_front_end(model)}._precision")
    return precision.full_range(model)


def _front_end(model: object) -> str:
    """The name of the front end for a model. Parameters and functions of any kind are JAX's."""
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if "keras" in packages:  # On the PyTorch backend a Keras model is a module too.
        return "keras"
    return "torch" if packages & {"torch", "diffusers"} else "jax"


def _out_of_trainer(given: _Subject) -> _Subject:
    """If the model is a trainer, what it trains. A batch or loss that the user gave stays."""
    trainer: Any = given.model
    subject_of = getattr(type(trainer), "_halfstep_subject", None)
    if subject_of is not None:
        model, loss_fn, state, key = subject_of(trainer)
        return _Subject(model, given.batch, given.loss_fn or loss_fn, state, key)
    if any(cls.__module__ == "transformers.trainer" for cls in type(trainer).__mro__):
        batch = trainer.get_train_dataloader() if given.batch is None else given.batch
        integration = importlib.import_module("halfstep.integrations.transformers_loss")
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


def _plan_in(report: Any) -> Plan:
    """The plan in any of the things that `repair` takes as a report."""
    if isinstance(report, str | os.PathLike):
        if not Path(report).exists():
            raise FileNotFoundError(
                f"There is no report at {str(report)!r}. To name a layer, put it in a list."
            )
        report = Report.from_json(Path(report).read_bytes())
    if isinstance(report, Report):
        return report.plan()
    is_collection = isinstance(report, list | tuple | set | frozenset)
    if is_collection and all(type(path) is str for path in report):
        return Plan(tuple(report))
    raise TypeError(
        "`report` must come from halfstep.diagnose, or be a list of layers' paths. "
        f"Received: report={report!r}"
    )
