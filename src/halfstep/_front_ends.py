"""Finds the front end that knows a model's framework, without importing any other."""

import importlib
from types import ModuleType
from typing import Any

# The attribute in which each of these classes, named by its module, holds a model.
_HOLDERS = {
    "halfstep.jax._from_keras": "_keras_model",
    "halfstep.torch._trainer": "model",
    "lightning.pytorch.trainer.trainer": "lightning_module",
    "pytorch_lightning.trainer.trainer": "lightning_module",
    "transformers.pipelines.base": "model",
    "transformers.trainer": "model",
}


def name_for(model: object) -> str:
    """The name of the front end for a model. Parameters and functions of any kind are JAX's."""
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if "keras" in packages:  # On the PyTorch backend a Keras model is a module too.
        return "keras"
    return "torch" if packages & {"torch", "diffusers"} else "jax"


def precision_for(model: object) -> ModuleType:
    """The module that applies plans to such a model, and reads them from it."""
    if name_for(model) == "torch" and not hasattr(type(model), "named_modules"):
        return importlib.import_module("halfstep.torch._pipelines")
    if name_for(model) == "jax":
        _refuse_a_wrapper(model)
    return importlib.import_module(f"halfstep.{name_for(model)}._precision")


def _refuse_a_wrapper(function: object) -> None:
    """Whatever can be called would pass for a JAX function, and its model be left as it is."""
    attributes = getattr(function, "__dict__", {}).values()
    held = [getattr(function, "__self__", None), *attributes]
    if any(name_for(part) == "torch" and callable(part) for part in held):
        raise TypeError(
            "Pass the PyTorch model itself, and not a method of it or an object that holds it. "
            f"Received: a {type(function).__name__}"
        )


def model_in(holder: object) -> Any:
    """The model of a trainer or of a Transformers pipeline. Anything else is its own."""
    for cls in type(holder).__mro__:
        if cls.__module__ in _HOLDERS:
            model = getattr(holder, _HOLDERS[cls.__module__])
            if model is None:
                raise ValueError("This trainer has no model yet. Pass the model itself.")
            return model
    return holder
