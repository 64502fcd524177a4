"""What halfstep knows of keras-hub, which it never imports."""

import sys
from collections.abc import Iterable
from typing import Any

import keras

from halfstep import _patching
from halfstep.keras import _compat
from halfstep.keras._compat import Method

GENERATE_FUNCTION = "generate_function"
"""The attribute in which a generative task keeps its compiled function."""

_BASE_CLASSES = ("Backbone", "Task", "CausalLM")


def _class(name: str) -> Any:
    """One of `keras_hub.models`, or `None` if that has not been imported."""
    return getattr(sys.modules.get("keras_hub.models"), name, None)


def backbone_of(model: keras.Model) -> keras.Model | None:
    """That of a task. Any other model has none."""
    task_class = _class("Task")
    return model.backbone if task_class and isinstance(model, task_class) else None


def generates_text(model: keras.Model) -> bool:
    """Whether it is a language model whose `generate` calls a sampler."""
    language_model = _class("CausalLM")
    return language_model is not None and isinstance(model, language_model)


def tasks_with_backbone(backbone: keras.Model, models: Iterable[keras.Model]) -> list[keras.Model]:
    """Those of the models that are tasks, and have been built around that one."""
    built = [model for model in models if getattr(model, "built", False)]
    return [model for model in built if backbone_of(model) is backbone]


def caches_among(arguments: dict[str, object]) -> list[object]:
    """Of a layer's keyword arguments, those that hold the keys and values of earlier tokens."""
    caches = [arguments[name] for name in arguments if name.endswith("cache")]
    return [cache for cache in keras.tree.flatten(caches) if cache is not None]


def hook_methods(hooks: dict[str, Method]) -> None:
    """Pass those methods of backbones and tasks to their hooks, once keras-hub is in use."""
    waiting = set(_BASE_CLASSES)

    def hook_imported_classes() -> None:
        for base in filter(_class, list(waiting)):
            waiting.discard(base)
            for name in hooks.keys() & vars(_class(base)).keys():
                _patching.wrap_everywhere(_class(base), name, hooks[name])

    hook_imported_classes()
    _compat.after_model_build(lambda model: hook_imported_classes())
