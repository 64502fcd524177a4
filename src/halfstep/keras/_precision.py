"""Applies a plan to a Keras model, so that it also survives saving."""

import collections
import contextlib
from collections.abc import Collection

import keras

from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT
from halfstep.keras import _compat, _layers, _policies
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
    covered: set[str | None] = set()
    for path, parent, layer in _layers.walk(model):
        if parent in covered:
            covered.add(path)
        elif _policies.get_precision(layer) != before[path] and not _is_described(
            layer, path, float32
        ):
            remember_precision(layer)
            covered.add(path)
    _forget_compiled_functions(model)
    return undo


def _bookmark(model: keras.Model) -> Undo:
    """Return a function that gives the layers back the dtypes and the classes that they have."""
    precision = _policies.get_precision(model)
    classes = [(layer, type(layer)) for _, _, layer in _layers.walk(model)]

    def undo() -> None:
        _policies.set_precision(model, precision)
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
    """A layer can also go by its name alone, if no other has it."""
    structure, paths = _layers.structure(model), collections.defaultdict(list)
    for path, _, layer in _layers.walk(model):
        paths[layer.name].append(path)
    if plan.structure:
        return plan.located_in(structure)
    named = (paths[n][0] if len(paths[n]) == 1 else n for n in plan.layers)
    chosen = {*Plan(tuple(named)).located_in(structure).layers}
    for path, parent, _ in _layers.walk(model):  # Whoever names a block means all of it.
        chosen |= {path} if parent in chosen else set()
    return Plan(tuple(chosen), structure)


def _is_described(layer: keras.Layer, path: str, float32: Collection[str]) -> bool:
    """Whether its config holds its dtypes, or the configs of the layers in it."""
    if _layers.is_graph(layer) and not _layers.is_custom(layer):
        return not (path == ROOT and ROOT in float32)
    if not _layers.is_leaf(layer):
        return False
    with contextlib.suppress(NotImplementedError):  # Such a layer cannot be saved at all.
        return not _layers.is_custom(layer) or "dtype" in layer.get_config()
    return True
