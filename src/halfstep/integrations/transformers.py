"""Transformers: the config of a pretrained model, and the private names of its trainer.

It goes by attributes, so a plain PyTorch model is repaired without an import of Transformers.
"""

from typing import Any

from torch import nn

PREPARE_INPUTS = "_prepare_inputs"
"""The trainer's method that moves a batch to its device. GRPO generates its text in an override."""


def config_of(module: nn.Module) -> Any:
    """The module's own Transformers config, or `None`."""
    config = vars(module).get("config")
    return config if hasattr(config, "to_json_string") else None


def prepare_inputs(trainer: Any, batch: object, cls: Any = None) -> Any:
    """Make a batch ready for `compute_loss`, as the trainer's own class does, or as `cls` does."""
    return (cls or type(trainer))._prepare_inputs(trainer, batch)


def overrides_prepare_inputs(trainer: Any, cls: Any) -> bool:
    """Whether the trainer does more to a batch than its base class `cls`."""
    return type(trainer)._prepare_inputs is not cls._prepare_inputs
