"""Transformers: the config of a pretrained model, and the private names of its trainer.

It goes by attributes, so a plain PyTorch model is repaired without an import of Transformers.
"""

import json
from pathlib import Path
from typing import Any

from torch import nn

PREPARE_INPUTS = "_prepare_inputs"
"""The trainer's method that moves a batch to its device. GRPO generates its text in an override."""

LOAD_FROM_CHECKPOINT = "_load_from_checkpoint"
"""The trainer's method that loads a checkpoint's weights. It reads none of its configs."""


def kept_in_checkpoint(folder: str, name: str) -> list[object]:
    """That entry in each config of a checkpoint that has it: the model's, and its adapters'."""
    entries = []
    for path in (*Path(folder).glob("config.json"), *Path(folder).glob("**/adapter_config.json")):
        config = json.loads(path.read_bytes())
        entries += [config.get(name), (config.get("auto_mapping") or {}).get(name)]
    return [entry for entry in entries if entry is not None]


def is_part_of_a_model(module: nn.Module) -> bool:
    """Whether it is one of the library's blocks, which only borrow their model's config."""
    is_theirs = type(module).__module__.startswith("transformers.")
    return is_theirs and not hasattr(type(module), "save_pretrained")


def config_of(module: nn.Module) -> Any:
    """The module's own Transformers config, or `None`."""
    config = vars(module).get("config")
    return config if hasattr(config, "to_json_string") else None


def forget_choice_of_attention(config: Any) -> None:
    """A config's file can name a kernel on the Hub, which would be downloaded and run."""
    config._attn_implementation = None
    vars(config).pop("attn_implementation", None)
    vars(config).pop("_attn_implementation", None)
    config._attn_implementation_internal = None
    for part in vars(config).values():
        if hasattr(part, "to_json_string"):
            forget_choice_of_attention(part)


def prepare_inputs(trainer: Any, batch: object, cls: Any = None) -> Any:
    """Make a batch ready for `compute_loss`, as the trainer's own class does, or as `cls` does."""
    return (cls or type(trainer))._prepare_inputs(trainer, batch)


def overrides_prepare_inputs(trainer: Any, cls: Any) -> bool:
    """Whether the trainer does more to a batch than its base class `cls`."""
    return type(trainer)._prepare_inputs is not cls._prepare_inputs
