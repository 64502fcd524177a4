"""Applies a plan to a Keras model, so that it also survives saving."""

import keras

from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT
from halfstep.keras import _compat, _layers, _policies
from halfstep.keras._repaired import remember_precision


def apply(model: keras.Model, plan: Plan) -> None:
    if not model.built:
        raise ValueError("The model is not built, so its layers may not exist yet. Build it first.")
    float32 = plan.located_in(_layers.structure(model)).layers
    before = {path: _policies.get_precision(layer) for path, _, layer in _layers.walk(model)}
    was_float32 = not _policies.uses_float16(model)
    _policies.use_float16(model, float32)
    if was_float32:
        _scale_loss(model)
    covered: set[str | None] = set()
    for path, parent, layer in _layers.walk(model):
        described = _layers.is_leaf(layer) or (
            _layers.is_graph(layer) and not (path == ROOT and ROOT in float32)
        )
        if parent in covered:
            covered.add(path)
        elif not described and _policies.get_precision(layer) != before[path]:
            remember_precision(layer)
            covered.add(path)
    for layer in _compat.all_layers(model):
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def _scale_loss(model: keras.Model) -> None:
    """Wrap the optimizer as `compile` would have, had the model been float16 then."""
    optimizer = model.optimizer if model.compiled else None
    if optimizer is not None and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        model.optimizer = keras.optimizers.LossScaleOptimizer(
            optimizer, name="loss_scale_optimizer"
        )
        if optimizer.built:
            model.optimizer.build(_compat.trained_variables(optimizer))
