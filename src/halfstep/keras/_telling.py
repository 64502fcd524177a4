"""Tells the user, as a repaired Keras model is saved, what it takes to load it repaired."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras

from halfstep import _patching
from halfstep.diagnosis import carrying
from halfstep.diagnosis.plan import ALL_RESCALED, Treatment
from halfstep.keras import _compat, _hub, _layers, _placing, _precision, _repaired, _treatments
from halfstep.keras._compat import Method

_IMPORT = (
    "The file has the plan too, which only halfstep reads, so run `import halfstep.keras` before "
    "you load it."
)

_is_told = contextvars.ContextVar("is_told", default=False)


def _tell(model: keras.Model, advice: str) -> None:
    if not _is_told.get():
        carrying.tell_of_saving(type(model).__name__, advice)


@contextlib.contextmanager
def _already_told() -> Iterator[None]:
    token = _is_told.set(True)
    try:
        yield
    finally:
        _is_told.reset(token)


def _is_repaired(model: keras.Model) -> bool:
    return bool(_precision.current_plan(model).layers)


def _by_hand(model: keras.Model) -> str:
    """The end of a sentence, with a line that gives this model's plan to another."""
    plan = _placing.in_lasting_names(_precision.current_plan(model), model)
    if plan is None:
        return carrying.how_to_apply_from_a_file()
    return carrying.how_to_apply_again(plan)


def tell_of_values(model: keras.Model) -> None:
    """The user has been handed the values of the model's weights."""
    if _is_repaired(model):
        _tell(model, f"If you save them, or give them to another model, {_by_hand(model)}.")


# Keras's files


def _on_saving_weights(
    model: keras.Model, file: object, has_config: bool, places: _compat.Places
) -> None:
    if not _is_repaired(model) or _compat.is_called_from("copy"):
        return
    if not has_config or not _is_safe_without_halfstep(model):
        _tell(model, _IMPORT)


def _is_safe_without_halfstep(model: keras.Model) -> bool:
    """Whether Keras alone would make a model from its config whose treated layers are float32."""
    for _, _, layer in _layers.walk(model):
        if _repaired.has_repaired_class(layer):
            return False
        if _layers.is_custom(layer) and _is_repaired(layer):  # It may name its own dtypes.
            return False
        if _layers.has_own_operations(layer) and _is_treated(layer):  # So may these.
            return False
        if isinstance(layer, keras.Sequential) and any(map(_is_treated, layer.layers[:1])):
            return False  # It would narrow its inputs to the global policy's dtype.
    return True


def _is_treated(layer: keras.Layer) -> bool:
    return _treatments.of(layer) != Treatment.AS_IT_IS


def _save_without_plan(method: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Write a file that has no place for a plan."""
    with _repaired.original_classes(model):
        result = method(model, *args, **kwargs)
    if _is_repaired(model):
        _tell(model, f"Nor does this file, so {_by_hand(model)}.")
    return result


def _to_json(method: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    if _is_repaired(model) and not _is_safe_without_halfstep(model):
        _tell(model, "Its config does, so run `import halfstep.keras` before you load that.")
    return method(model, *args, **kwargs)


def _get_weights(method: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Keras's own callers, such as `EarlyStopping`, put them back into the same model."""
    if not _compat.is_called_by_framework():
        tell_of_values(model)
    return method(model, *args, **kwargs)


def _get_state_tree(method: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Orbax's checkpoints are made of this."""
    if not _compat.is_running(model, "load_weights"):
        tell_of_values(model)
    return method(model, *args, **kwargs)


def _get_layers_weights(method: Method, layer: keras.Layer) -> object:
    """A layer does not know its model, so the line cannot hold the plan."""
    if not _compat.is_called_by_framework() and any(map(_is_treated, _compat.all_layers(layer))):
        carrying.tell_of_saving(
            "layer",
            "If you give them to another model, call "
            "`other = halfstep.repair(other, halfstep.plan_of(model))` too.",
        )
    return method(layer)


# The backends' own files


def _state_dict(method: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> object:
    """PyTorch asks the models inside this one in turn, and this one's plan includes theirs."""
    if not _compat.is_called_by_framework():
        tell_of_values(model)
    with _already_told():
        return method(model, *args, **kwargs)


def _on_tensorflow_checkpoint(models: list[keras.Model]) -> None:
    """The outer models come first. A `Sequential` also holds a second model of its layers."""
    seen: set[int] = set()
    for model in models:
        inside = set(map(id, _compat.sublayers(model)))
        is_covered = id(model) in seen or (bool(inside) and inside <= seen)
        seen.update(map(id, _compat.all_layers(model)))
        if not is_covered and _is_repaired(model):
            _tell(model, f"Nor does this checkpoint, so {_by_hand(model)}.")


# keras-hub's files


def _save_to_preset(method: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """keras-hub finds a preset's class by its config, and so has to see the model's own."""
    if _is_repaired(model):
        is_whole = _is_all_in_weights_files(model)
        _tell(model, _IMPORT if is_whole else f"Nor does all of a preset, so {_by_hand(model)}.")
    with _already_told(), _repaired.original_classes(model):
        return method(model, *args, **kwargs)


def _is_all_in_weights_files(model: keras.Model) -> bool:
    """A task that has no weights of its own is saved with only its backbone's plan."""
    backbone = _hub.backbone_of(model)
    if backbone is None or model.has_task_weights():
        return True
    inside = set(map(id, _compat.all_layers(backbone)))
    for _, _, layer in _layers.walk(model):
        comes_back_as = _treatments.of(backbone) if layer is model else Treatment.AS_IT_IS
        if id(layer) not in inside and _treatments.of(layer) > comes_back_as:
            return False
    return True


def _export_to_transformers(
    method: Method, model: keras.Model, /, *args: Any, **kwargs: Any
) -> Any:
    """The layers have other names there, so only the whole model can be named."""
    result = method(model, *args, **kwargs)
    if _is_repaired(model):
        line = carrying.how_to_apply_again(ALL_RESCALED)
        _tell(model, f"To run it in float16 in Transformers, {line}, or run halfstep.diagnose.")
    return result


_compat.after_saving_weights(_on_saving_weights)
_compat.around_saving_legacy_file(_save_without_plan)
_patching.wrap_everywhere(keras.Model, "to_json", _to_json)
_patching.wrap_everywhere(keras.Model, "get_weights", _get_weights)
_patching.wrap_everywhere(keras.Model, "get_state_tree", _get_state_tree)
_patching.wrap_everywhere(keras.Layer, "get_weights", _get_layers_weights)
if keras.backend.backend() == "torch":
    _patching.wrap_everywhere(keras.Model, "state_dict", _state_dict)
if keras.backend.backend() == "tensorflow":
    _compat.after_tensorflow_checkpoint(_on_tensorflow_checkpoint)
_hub.hook_methods(
    {
        "save_to_preset": _save_to_preset,
        "save_lora_weights": _save_without_plan,
        "export_to_transformers": _export_to_transformers,
    }
)
