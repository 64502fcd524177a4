"""Applies a plan to a diffusers pipeline. A layer's path begins with the name of its model."""

from collections.abc import Callable

from torch import nn

from halfstep.diagnosis import placing
from halfstep.diagnosis.placing import ROOT, Structure
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.integrations import diffusers
from halfstep.torch import _layers, _precision


def apply(pipeline: object, plan: Plan) -> None:
    """Give each model its part of the plan."""
    structure = _structure(pipeline)
    absent = diffusers.left_out_of(pipeline)
    wanted = {
        path: treatment
        for path, treatment in plan.treatments.items()
        if path.partition(".")[0] not in absent
    }
    treatments = Plan.of(wanted, plan.structure).located_in(structure).treatments
    for name, model in diffusers.models_in(pipeline).items():
        own = {ROOT: treatments.get(ROOT, Treatment.AS_IT_IS)}
        for path, treatment in treatments.items():
            if placing.is_within(path, name):
                inner = path[len(name) + 1 :] or ROOT
                own[inner] = max(treatment, own.get(inner, Treatment.AS_IT_IS))
        _precision.apply(model, Plan.of(own))


def full_range(pipeline: object) -> object:
    """Rescale each of its models."""
    for model in diffusers.models_in(pipeline).values():
        _precision.full_range(model)
    return pipeline


def current_plan(pipeline: object) -> Plan:
    """Those of all its models."""
    return _joined(pipeline, _precision.current_plan)


def carried_plan(pipeline: object) -> Plan | None:
    """Those that all its models carry."""
    plan = _joined(pipeline, _precision.carried_plan)
    return plan if plan.layers else None


def _joined(pipeline: object, plan_of: Callable[[nn.Module], Plan | None]) -> Plan:
    treatments = {}
    for name, model in diffusers.models_in(pipeline).items():
        for path, treatment in (plan_of(model) or Plan()).treatments.items():
            treatments[_layers.joined(name, path)] = treatment
    return Plan.of(treatments, _structure(pipeline))


def _structure(pipeline: object) -> Structure:
    structure = [(ROOT, type(pipeline).__name__)]
    for name, model in diffusers.models_in(pipeline).items():
        structure += [(_layers.joined(name, path), kind) for path, kind in _layers.structure(model)]
    return tuple(structure)
