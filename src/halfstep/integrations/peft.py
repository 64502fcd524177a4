"""PEFT: how its adapters wrap a layer, and where a plan is kept beside a saved adapter.

It goes by attributes, so it needs no import of PEFT.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

_WRAPPED_LAYER = ("base_layer", "original_module")  # In a tuner's layer, and in `modules_to_save`.


def wrapped_layer(children: Mapping[str, nn.Module]) -> nn.Module | None:
    """The layer that an adapter wraps, if these are the children of one."""
    return next((children[name] for name in _WRAPPED_LAYER if name in children), None)


def _configs(model: nn.Module) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def keep_with_adapters(model: nn.Module, name: str, value: object) -> None:
    """PEFT drops unknown settings, but keeps `auto_mapping`, which it fills as it saves."""
    for config in _configs(model):
        vars(config)["save_pretrained"] = functools.partial(save_config, config, {name: value})


def keep_nothing_with_adapters(model: nn.Module) -> None:
    """Undo `keep_with_adapters`."""
    for config in _configs(model):
        vars(config).pop("save_pretrained", None)


def save_config(config: Any, entries: dict[str, object], folder: str, **options: Any) -> None:
    """The config's own `save_pretrained`, with more entries."""
    options["auto_mapping_dict"] = (options.get("auto_mapping_dict") or {}) | entries
    type(config).save_pretrained(config, folder, **options)


def kept_with_adapters(model: nn.Module, name: str) -> list[Any]:
    """What `keep_with_adapters` stored in the files that the model's adapters were loaded from."""
    return [(config.auto_mapping or {}).get(name) for config in _configs(model)]
