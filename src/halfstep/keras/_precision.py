"""Applies a plan to a Keras model, so that it also survives saving."""

import collections
from collections.abc import Collection

import keras

from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT
from halfstep.keras import _compat, _layers, _policies
from halfstep.keras._policies import LayerPrecision
from halfstep.keras._repaired import Repaired, remember_precision
from halfstep.step.repeatable import Undo


def apply(model: keras.Model, plan: Plan) -> Undo:
    """Keep the plan's layers in float32, and return a function that takes that back."""
    if not model.built:
        raise ValueError("The model is not built, so its layers may not exist yet. Build it first.")
    float32 = _located(plan, model).layers
    before = {path: _policies.get_precision(layer) for path, _, layer in _layers.walk(model)}
    undo = _bookmark(model)
    was_float32 = not _policies.uses_float16(model)
    _policies.use_float16(model, float32)
    if was_float32:
        _policies.scale_loss_as_compile_would(model)
    _remember_changes(model, before, float32)
    _forget_compiled_functions(model)
    return undo


def _remember_changes(
    model: keras.Model, before: dict[str, list[LayerPrecision]], float32: Collection[str]
) -> None:
    """Have each outermost layer that changed, and whose config would not show it, save its dtypes.

    Args:
        model: The repaired model.
        before: The precision inside each layer before the repair, by its path.
        float32: The paths in the plan.
    """
    covered: set[str | None] = set()
    for path, parent, layer in _layers.walk(model):
        if parent in covered:
            covered.add(path)
            continue
        has_changed = _policies.get_precision(layer) != before[path]
        if has_changed and not _is_described(layer, path, float32):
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
        _forget_compiled_functions(model)

    return undo


def _forget_compiled_functions(model: keras.Model) -> None:
    for layer in _compat.all_layers(model):
        if isinstance(layer, keras.Model):
            layer.train_function = None
            layer.test_function = None
            layer.predict_function = None


def carried_plan(model: keras.Model) -> Plan | None:
    """A repaired model loads repaired, so there is nothing left to apply."""
    precisions = {layer.compute_dtype for _, _, layer in _layers.walk(model)}
    return Plan() if {"float16", "float32"} <= precisions else None


def _located(plan: Plan, model: keras.Model) -> Plan:
    """The plan, with this model's paths. One that a user wrote has no structure to go by."""
    structure = _layers.structure(model)
    if plan.structure:
        return plan.located_in(structure)
    named = Plan(_as_paths(plan.layers, model))
    chosen = set(named.located_in(structure).layers)
    for path, parent, _ in _layers.walk(model):
        if parent in chosen:  # Whoever names a block means all of it.
            chosen.add(path)
    return Plan(tuple(chosen), structure)


def _as_paths(names: Collection[str], model: keras.Model) -> tuple[str, ...]:
    """A layer can also go by its name alone, if no other has it."""
    paths_by_name = collections.defaultdict(list)
    for path, _, layer in _layers.walk(model):
        paths_by_name[layer.name].append(path)
    paths = []
    for name in names:
        matches = paths_by_name[name]
        paths.append(matches[0] if len(matches) == 1 else name)
    return tuple(paths)


def _is_described(layer: keras.Layer, path: str, float32: Collection[str]) -> bool:
    """Whether its config holds its dtypes, or the configs of the layers in it."""
    if _layers.is_graph(layer) and not _layers.is_custom(layer):
        return not (path == ROOT and ROOT in float32)
    if not _layers.is_leaf(layer):
        return False
    if not _layers.is_custom(layer):
        return True
    try:
        return "dtype" in layer.get_config()
    except NotImplementedError:  # Such a layer cannot be saved at all.
        return True
