"""`repair`, `full_range` and `plan_of`: give a model a plan, or ask for the one that it has."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from halfstep import _front_ends
from halfstep.diagnosis import plan_checks
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.report import Report

if TYPE_CHECKING:
    from halfstep.jax import Trainer

Model = TypeVar("Model")

_IN_A_FILE = "a halfstep report or plan"


def repair(
    model: Model,
    report: "Report | Plan | Collection[str] | str | os.PathLike[str] | Trainer | None" = None,
    *,
    missing_ok: bool = False,
) -> Model:
    """Apply a plan, in addition to any that the model has. Use the model that is returned.

    The plan's layers keep their values in float32. The products of its `rescaled_layers` stay in
    float16, and those of the others are float32 too.

    The weights keep their values, names and dtypes. A Keras model that was all float32 becomes
    "mixed_float16" everywhere else, with its loss scaled as `compile` would have it. A PyTorch
    module is to be run under autocast, or after `.half()`. A JAX function is returned autocast,
    unless it casts by hand. Its results keep their dtypes, except that a `Plan` gives float32 for
    those that it has widened.

    Args:
        model: The Keras model, PyTorch module or JAX function that was diagnosed, or its like. A
            pipeline or a trainer stands for its models.
        report: A report or a plan, the path of either's JSON, or a list of layers' paths. By
            default, the plan that came with the model's weights, as in a Transformers config. A
            JAX function may be given a `halfstep.jax.Trainer`. It is then compiled, has that
            trainer's plan at each call, and heals if the trainer does.
        missing_ok: With no `report`, do nothing to a model that carries no plan.

    Raises:
        ValueError: If the report has findings and no plan, or the plan is malformed or for another
            model, or there is none.
    """
    follower_of = getattr(type(report), "_halfstep_follower", None)
    if follower_of is not None:
        return follower_of(report, model)
    subject = _front_ends.model_in(model)
    precision = _front_ends.precision_for(subject)
    if isinstance(report, str | os.PathLike):
        report = _read(Path(report))
    plan = precision.carried_plan(subject) if report is None else _plan_in(report)
    if plan is None and missing_ok:
        return model
    if plan is None:
        raise ValueError(
            "This model carries no plan. Pass one: halfstep.repair(model, halfstep.diagnose(...)). "
            "If it may need none, pass missing_ok=True."
        )
    if _front_ends.name_for(subject) == "jax":  # A function cannot be changed in place.
        return precision.apply(subject, plan, widens_results=isinstance(report, Plan))
    precision.apply(subject, plan)
    return model


def full_range(model: Model) -> Model:
    """Give a whole model float32's range, while its products stay in float16.

    Each product's operands are divided by powers of two that make them fit, in the backward pass
    too, and all other values are float32. It needs no batch, no autocast and no loss scale, and
    stored weights stay as they are. Use the model that is returned.

    Args:
        model: A PyTorch module, a Keras model or a JAX function. A pipeline or a trainer stands
            for its models.
    """
    subject = _front_ends.model_in(model)
    rescaled = _front_ends.precision_for(subject).full_range(subject)
    return rescaled if subject is model else model


def plan_of(model: object) -> Plan:
    """The plan that is in force now, from `repair`, `full_range` or healing. It may be empty.

    Args:
        model: Anything that `repair` takes or returns, or a trainer.
    """
    own_plan = getattr(type(model), "_halfstep_plan", None)
    if own_plan is not None:
        return own_plan(model)
    subject = _front_ends.model_in(model)
    return _front_ends.precision_for(subject).current_plan(subject)


def _plan_in(report: object) -> Plan:
    """The plan in a report, in a list of layers' paths, or the plan itself."""
    if isinstance(report, Plan):
        return report
    if isinstance(report, Report):
        return report.plan()
    is_collection = isinstance(report, list | tuple | set | frozenset)
    if is_collection and all(type(path) is str for path in report):  # type: ignore[attr-defined]
        return Plan(tuple(report))  # type: ignore[arg-type]
    raise TypeError(
        "`report` must come from halfstep.diagnose or halfstep.plan_of, or be a list of layers' "
        f"paths. Received: report={report!r}"
    )


def _read(path: Path) -> Report | Plan:
    if not os.path.isfile(path):  # Unlike the method, this takes a text that is too long for one.
        raise FileNotFoundError(
            f"There is no report at {str(path)[:200]!r}, and no plan. To name a layer, put it in a "
            "list. To read a plan's text, use halfstep.Plan.from_json."
        )
    plan_checks.check_size(path.stat().st_size, _IN_A_FILE)
    text = path.read_bytes()
    stored = plan_checks.parsed(text, _IN_A_FILE)
    is_plan = isinstance(stored, dict) and "layers" in stored and "findings" not in stored
    return Plan.from_json(text) if is_plan else Report.from_json(text)
