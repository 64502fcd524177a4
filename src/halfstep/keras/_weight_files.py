"""Keeps a model's plan in its weights file, in a group of its own, which Keras ignores."""

import posixpath
from typing import Any

import keras

from halfstep.diagnosis import carrying
from halfstep.diagnosis.plan import Plan
from halfstep.keras import _compat, _layers, _placing, _policies, _precision
from halfstep.step import records

_GROUP = "halfstep_plan"
_ENTRY = "plan"

# The second release kept a plan only here, in the optimizer's record of repairs.
_OPTIMIZERS_GROUP = "optimizer/halfstep_state"
_OPTIMIZERS_ENTRY = "healing"


def _write(model: keras.Model, file: Any, has_config: bool) -> None:
    plan = _precision.current_plan(model)
    if plan.layers:
        file.make(_GROUP)[_ENTRY] = records.to_bytes(plan.to_dict())


def _read(file: Any, path: str) -> Plan:
    """The plan of the model at that path in the file. It may be empty."""
    group = file.get(posixpath.join(path, _GROUP))
    if _ENTRY in group:
        return Plan.from_dict(records.from_bytes(group[_ENTRY]))
    group = file.get(posixpath.join(path, _OPTIMIZERS_GROUP))
    if _OPTIMIZERS_ENTRY in group:
        return Plan.from_dict(records.from_bytes(group[_OPTIMIZERS_ENTRY]).get("plan"))
    return Plan()


def _apply(model: keras.Model, file: Any, path: str) -> None:
    """Add the file's plan to the model's. One that does not use float16 needs none."""
    if not _policies.uses_float16(model):
        return
    try:
        plan = _read(file, path)
    except (ValueError, TypeError, OSError) as error:  # The last is HDF5's for damaged data.
        raise ValueError(
            f"The plan in this weights file cannot be used. {error}\nTo load the weights without "
            "it, load them into a float32 model. Then run halfstep.diagnose on that."
        ) from error
    if not plan.layers:
        return
    structure = _layers.structure(model)
    plan = carrying.where_it_fits(_placing.with_names_of(structure, plan), structure)
    current = _precision.current_plan(model)
    if (current | plan).treatments != current.treatments:
        _precision.apply(model, plan)


_compat.after_saving_weights(_write)
_compat.after_loading_weights(_apply)
