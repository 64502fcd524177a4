"""Keeps a model's plan in its weights file, in a group of its own, which Keras ignores."""

import posixpath
import warnings
from typing import Any, NamedTuple

import keras

from halfstep._text import listed
from halfstep.core import formats
from halfstep.diagnosis import carrying
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.keras import _compat, _layers, _placing, _policies, _precision, _stored, _treatments
from halfstep.keras._compat import Places
from halfstep.step import records

_GROUP = "halfstep_plan"
_ENTRY = "plan"
_PLACES_ENTRY = "places"

# The second release kept a plan only here, in the optimizer's record of repairs.
_OPTIMIZERS_GROUP = "optimizer/halfstep_state"
_OPTIMIZERS_ENTRY = "healing"

# The attribute in which a model that is not float16 keeps its weights' plan, for its own files.
_UNUSED_PLAN = "_halfstep_unused_plan"


class _Saved(NamedTuple):
    """A file's plan, and where the file holds each layer of the plan's structure, if it says."""

    plan: Plan
    places: dict[str, str]


def _places_by_path(model: keras.Model, places: Places) -> dict[str, str]:
    layers = _layers.walk(model)
    return {path: places[id(layer)] for path, _, layer in layers if id(layer) in places}


def _write(model: keras.Model, file: Any, has_config: bool, places: Places) -> None:
    plan = _precision.current_plan(model)
    unused = vars(model).get(_UNUSED_PLAN)
    if unused is not None:
        plan |= carrying.placed(unused, plan.structure)[0]
    if plan.layers:
        table = formats.KERAS_PLACES.write({"places": _places_by_path(model, places)})
        group = file.make(_GROUP)
        group[_ENTRY] = records.to_bytes(plan.to_dict())
        group[_PLACES_ENTRY] = records.to_bytes(table)


def _read(file: Any, path: str) -> _Saved:
    """The plan of the model at that path in the file. It may be empty."""
    group = file.get(posixpath.join(path, _GROUP))
    if _ENTRY in group:
        plan = Plan.from_dict(records.from_bytes(group[_ENTRY]))
        if _PLACES_ENTRY not in group:
            return _Saved(plan, {})
        return _Saved(plan, _stored.places(records.from_bytes(group[_PLACES_ENTRY])))
    group = file.get(posixpath.join(path, _OPTIMIZERS_GROUP))
    if _OPTIMIZERS_ENTRY in group:
        return _Saved(Plan.from_dict(records.from_bytes(group[_OPTIMIZERS_ENTRY]).get("plan")), {})
    return _Saved(Plan(), {})


def _apply(model: keras.Model, file: Any, path: str, places: Places) -> None:
    """Add the file's plan to the model's. One that does not use float16 only passes it on."""
    vars(model).pop(_UNUSED_PLAN, None)
    is_float16 = _policies.weights_use_float16(model)
    try:
        saved = _read(file, path)
    except (ValueError, TypeError, OSError) as error:  # The last is HDF5's for damaged data.
        if not is_float16:
            return
        raise ValueError(
            f"The plan in this weights file cannot be used. {error}\nTo load the weights without "
            "it, load them into a float32 model. Then run halfstep.diagnose on that."
        ) from error
    if not saved.plan.layers:
        return
    loaded = _places_by_path(model, places)
    plan, others = _following_weights(saved, loaded, model)
    if is_float16:
        _add(model, plan | carrying.where_it_fits(others, plan.structure))
        _warn_of_new_layers(model, saved, loaded)
    else:
        plan |= carrying.placed(others, plan.structure)[0]
        vars(model)[_UNUSED_PLAN] = plan
        _add(model, _for_float16_layers(plan, model))


def _following_weights(
    saved: _Saved, loaded: dict[str, str], model: keras.Model
) -> tuple[Plan, Plan]:
    """Give each layer the treatment of the one whose weights it took.

    Keras goes by attributes and classes, so names, order and layers without weights may differ.

    Returns:
        The plan for the model, and that of the file's layers which none was loaded from.
    """
    structure = _layers.structure(model)
    takers = {place: path for path, place in loaded.items()}
    is_all_rescaled = _is_all_rescaled(saved.plan)
    treatments = {}
    if is_all_rescaled:  # All of a model means all of it, whatever head it now has.
        treatments = {path: Treatment.RESCALED for path, _ in structure}
    others = {}
    for path, treatment in saved.plan.treatments.items():
        place = saved.places.get(path)
        if place in takers:
            treatments[takers[place]] = treatment
        elif not is_all_rescaled:
            others[path] = treatment
    renamed = _placing.with_names_of(structure, Plan.of(others, saved.plan.structure))
    return Plan.of(treatments, structure), renamed


def _is_all_rescaled(plan: Plan) -> bool:
    return len(plan.rescaled_layers) == len(plan.layers) == len(plan.structure)


def _for_float16_layers(plan: Plan, model: keras.Model) -> Plan:
    """That part of the plan. Rescaling a float32 layer would take its products to float16."""
    wanted = plan.treatments
    treatments = {}
    for path, _, layer in _layers.walk(model):
        treatment = wanted.get(path, Treatment.AS_IT_IS)
        # Earlier releases stored a repaired layer of a float16 model as a plain float32 one.
        is_in_force = treatment == Treatment.FLOAT32 and layer.compute_dtype == "float32"
        if _policies.is_float16_or_treated(model if is_in_force else layer):
            treatments[path] = treatment
    return Plan.of(treatments, plan.structure)


def _add(model: keras.Model, plan: Plan) -> None:
    current = _precision.current_plan(model)
    if (current | plan).treatments != current.treatments:
        _precision.apply(model, plan)


def _warn_of_new_layers(model: keras.Model, saved: _Saved, loaded: dict[str, str]) -> None:
    """A float16 layer that the saved model lacked may get values that only a repair could hold."""
    if not saved.places:
        return
    known = set(saved.places.values())
    unknown = {path for path, place in loaded.items() if place not in known}
    new = []
    follows_a_repair = False
    for path, _, layer in _layers.walk(model):
        if _treatments.of(layer) != Treatment.AS_IT_IS:
            follows_a_repair = True
        elif follows_a_repair and layer.compute_dtype == "float16" and path in unknown:
            new.append(path)
    if new:
        warnings.warn(
            f"These weights are from a repaired model that lacked {listed(new)}, which may "
            "overflow in float16. Run halfstep.diagnose to see, or call "
            "`model = halfstep.full_range(model)`.",
            RuntimeWarning,
            stacklevel=1,
        )


_compat.after_saving_weights(_write)
_compat.after_loading_weights(_apply)
