"""PEFT: how its adapters wrap a layer, and where a plan is kept beside a saved adapter.

It goes by attributes, so it needs no import of PEFT.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from halfstep import _patching

_WRAPPED_LAYER = ("base_layer", "original_module")  # In a tuner's layer, and in `modules_to_save`.


def wrapped_layer(children: Mapping[str, nn.Module]) -> nn.Module | None:
    """The layer that an adapter wraps, if these are the children of one."""
    return next((children[name] for name in _WRAPPED_LAYER if name in children), None)


def has_adapters(module: nn.Module) -> bool:
    """Whether it is PEFT's model, or one into which adapters were injected."""
    is_own = "peft_config" in vars(module) or hasattr(type(module), "peft_config")
    return is_own and isinstance(module.peft_config, dict)


def wraps_in_its_model(parent: nn.Module, name: str) -> bool:
    """Whether a child of that name is the base, or holds it, and the parent is PEFT's model."""
    classes = type(parent).__mro__
    return name == "base_model" and any(cls.__module__ == "peft.peft_model" for cls in classes)


def _configs(model: nn.Module) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


@contextlib.contextmanager
def saved_with_adapters(model: nn.Module, name: str, value: object) -> Iterator[None]:
    """PEFT drops unknown settings, but keeps `auto_mapping`, which it fills as it saves."""
    with contextlib.ExitStack() as undo:
        for config in _configs(model):
            save = functools.partial(save_config, config, {name: value})
            undo.enter_context(_patching.method_replaced(config, "save_pretrained", save))
        yield


def save_config(config: Any, entries: dict[str, object], folder: str, **options: Any) -> None:
    """The config's own `save_pretrained`, with more entries."""
    options["auto_mapping_dict"] = (options.get("auto_mapping_dict") or {}) | entries
    type(config).save_pretrained(config, folder, **options)


def kept_with_adapters(model: nn.Module, name: str) -> list[Any]:
    """What `saved_with_adapters` stored in the files that the model's adapters were loaded from."""
    mappings = [config.auto_mapping for config in _configs(model)]
    return [mapping.get(name) for mapping in mappings if isinstance(mapping, dict)]
