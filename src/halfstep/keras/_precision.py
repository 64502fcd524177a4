"""Applies a plan to a Keras model, so that it also survives saving."""

import keras

from halfstep.diagnosis.plan import ALL_RESCALED, ROOT, Plan, Treatment
from halfstep.keras import (
    _building,
    _compat,
    _compiled,
    _hub,
    _layers,
    _placing,
    _policies,
    _treatments,
)
from halfstep.keras._policies import LayerPrecision
from halfstep.keras._repaired import Repaired, remember_precision
from halfstep.step.repeatable import Undo


def apply(model: keras.Model, plan: Plan) -> Undo:
    """Give the plan's layers their treatments, and return a function that takes that back."""
    if not _building.is_built(model):
        raise ValueError(
            "The model is not built, so its layers may not exist yet. Build it first, by calling "
            "it on a batch."
        )
    treatments = _placing.located(plan, model).treatments
    before = {path: _policies.get_precision(layer) for path, _, layer in _layers.walk(model)}
    tasks = _hub.tasks_with_backbone(model, _compiled.all_models())
    undos = [_bookmark(each) for each in (model, *tasks)]
    renew = _compiled.watch(model)
    was_float32 = not _policies.uses_float16(model)
    _policies.use_float16(model, treatments)
    if was_float32 and _policies.computes_in_float16(model):
        _policies.scale_loss_as_compile_would(model)
    _remember_changes(model, before)
    for task in tasks:  # Its dtype was its backbone's, and is that of its cache.
        _policies.treat_outermost(task, _treatments.of(model))
    renew()

    def undo() -> None:
        renew_again = _compiled.watch(model)
        for undo_one in undos:
            undo_one()
        renew_again()

    return undo


def full_range(model: keras.Model) -> keras.Model:
    """Rescale every layer that no repair keeps in float32, and return the model."""
    apply(model, ALL_RESCALED)
    return model


def _remember_changes(model: keras.Model, before: dict[str, list[LayerPrecision]]) -> None:
    """Have each outermost layer that changed, and whose config would not show it, save its dtypes.

    Args:
        model: The repaired model.
        before: The precision inside each layer before the repair, by its path.
    """
    covered: set[str | None] = set()
    for path, parent, layer in _layers.walk(model):
        if parent in covered:
            covered.add(path)
            continue
        has_changed = _policies.get_precision(layer) != before[path]
        if has_changed and not _is_described(layer, path):
            remember_precision(layer)
            covered.add(path)


def _bookmark(model: keras.Model) -> Undo:
    """Return a function that gives the layers back the dtypes and the classes that they have."""
    undo_dtypes = _policies.bookmark(model)
    classes = [(layer, type(layer)) for _, _, layer in _layers.walk(model)]

    def undo() -> None:
        undo_dtypes()
        for layer, original in classes:
            if type(layer) is not original:
                _compat.set_class(layer, original)
            if original.get_config is Repaired.get_config:
                remember_precision(layer)

    return undo


def current_plan(model: keras.Model) -> Plan:
    """The layers that have a treatment now."""
    treatments = {path: _treatments.of(layer) for path, _, layer in _layers.walk(model)}
    return Plan.of(treatments, _layers.structure(model))


def carried_plan(model: keras.Model) -> Plan | None:
    """A repaired model loads repaired, so there is nothing left to apply."""
    layers = [layer for _, _, layer in _layers.walk(model)]
    is_treated = any(_treatments.of(layer) != Treatment.AS_IT_IS for layer in layers)
    is_mixed = {"float16", "float32"} <= {layer.compute_dtype for layer in layers}
    return Plan() if is_treated or is_mixed else None


def _is_described(layer: keras.Layer, path: str) -> bool:
    """Whether its config holds its dtypes, or the configs of the layers in it."""
    if _layers.is_graph(layer) and not _layers.is_custom(layer):
        return _follows_from_its_layers(layer, path)
    if not _layers.is_leaf(layer):
        return False
    if not _layers.is_custom(layer):
        return True
    try:
        return "dtype" in layer.get_config()
    except NotImplementedError:  # Such a layer cannot be saved at all.
        return True


def _follows_from_its_layers(graph: keras.Layer, path: str) -> bool:
    """Whether a graph that is made anew from the same layers is as safe as this one."""
    treatment = _treatments.of(graph)
    if treatment == Treatment.AS_IT_IS:
        return True
    comes_back_rescaled = _treatments.is_all_rescaled(graph)
    if (
        _layers.has_own_operations(graph)
        and (treatment == Treatment.RESCALED) != comes_back_rescaled
    ):
        return False
    if path != ROOT or comes_back_rescaled:
        return True
    # The outermost graph may have to keep its name for `compile`, and yet cast no inputs.
    return treatment == Treatment.RESCALED and not _policies.computes_in_float16(graph)
