"""`diagnose` and `repair`: hand a model to the front end that knows its framework."""

import importlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from halfstep.core import checks
from halfstep.diagnosis import batches
from halfstep.diagnosis.analysis import Analysis
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.runs import Progress
from halfstep.diagnosis.trace import Batch

Model = TypeVar("Model")


class _Default(int):
    """A limit that the user did not give, and that therefore leaves a list of batches whole."""


def _front_end(model: object) -> str:
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    # On the PyTorch backend a Keras model is a module too.
    return next((name for name in ("keras", "torch") if name in packages), "jax")


def diagnose(
    model: object,
    batch: Batch = None,
    loss_fn: Callable[..., object] | None = None,
    *,
    max_batches: int | None = _Default(8),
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
        max_batches: How many batches to take from an iterator or a loader; `None` for all. A list
            is tried whole, unless this is given.
        state: For a JAX `loss_fn` that takes one, as the trainer's may.
        key: Likewise. By default it is given a key of halfstep's choosing.
        progress: Called now and then with the pass that is running, and the share of it that is
            done, or `None`.
    """
    if subject := getattr(type(model), "_halfstep_subject", None):
        model, own_loss_fn, state, key = subject(model)
        loss_fn = loss_fn or own_loss_fn
    if any(cls.__module__ == "transformers.trainer" for cls in type(model).__mro__):
        batch = model.get_train_dataloader() if batch is None else batch  # type: ignore[attr-defined]
        model, own_loss_fn = importlib.import_module(
            "halfstep.integrations.transformers_loss"
        ).subject_of(model)
        loss_fn = loss_fn or own_loss_fn
    if batch is None:
        raise TypeError("`diagnose` needs a batch. Only a Transformers trainer brings its own.")
    front_end = _front_end(model)
    if front_end == "keras" and hasattr(loss_fn, "shape"):  # Called like `fit`, with x and y.
        batch, loss_fn = (batch, loss_fn), None
    if (
        front_end != "keras"
        and not callable(loss_fn)
        and (loss_fn is not None or front_end == "jax")
    ):
        raise TypeError(
            "`diagnose` takes the whole batch as one argument, and then `loss_fn(model, batch)`, "
            "which returns the loss: diagnose(model, (x, y), loss_fn). Received: a "
            f"{type(model).__name__}, and a {type(loss_fn).__name__} as `loss_fn`"
        )
    limit = None if max_batches is None else checks.count("max_batches", max_batches, 1)
    readings = batches.readings(batch, limit, None if isinstance(max_batches, _Default) else limit)
    module = importlib.import_module(f"halfstep.{front_end}._probe")
    extras = {name: x for name, x in (("state", state), ("key", key)) if x is not None}
    return Analysis(module.ModelProbe(model, loss_fn, **extras), progress).report(readings)


def repair(
    model: Model, report: Report | Collection[str] | str | os.PathLike[str] | None = None
) -> Model:
    """Keep just the layers in `report.float32_layers` in float32. Use the model that is returned.

    The weights keep their values and names. A Keras model that was all float32 becomes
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
    precision = importlib.import_module(f"halfstep.{_front_end(model)}._precision")
    plan = precision.carried_plan(model) if report is None else _plan_in(report)
    if plan is None:
        raise ValueError(
            "This model carries no plan. Pass one: halfstep.repair(model, halfstep.diagnose(...))."
        )
    repaired = precision.apply(model, plan)
    return model if repaired is None else repaired


def _plan_in(report: object) -> Plan:
    if isinstance(report, str | os.PathLike):
        if not Path(report).exists():
            raise FileNotFoundError(
                f"There is no report at {str(report)!r}. To name a layer, put it in a list."
            )
        report = Report.from_json(Path(report).read_bytes())
    if isinstance(report, Report):
        return report.plan()
    if isinstance(report, list | tuple | set | frozenset) and {*map(type, report)} <= {str}:
        return Plan(tuple(report))
    raise TypeError(
        "`report` must come from halfstep.diagnose, or be a list of layers' paths. "
        f"Received: report={report!r}"
    )
