"""diffusers: the models in a pipeline, and their configs. It needs no import of the library."""

from typing import Any

from torch import nn

FUSED_FROM = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
"""The layers that `fuse_qkv_projections` adds, and those whose work each takes over."""


def left_out_of(pipeline: Any) -> list[str]:
    """The names of the components that it was loaded without."""
    return [name for name, part in pipeline.components.items() if part is None]


def models_in(pipeline: Any) -> dict[str, nn.Module]:
    """By name, its components that are PyTorch modules, and not schedulers or tokenizers.

    Raises:
        TypeError: If it is no pipeline.
    """
    components = getattr(pipeline, "components", None)
    if not isinstance(components, dict):
        raise TypeError(
            "`model` must be a torch.nn.Module or a diffusers pipeline. Received: a "
            f"{type(pipeline).__name__}"
        )
    return {name: part for name, part in components.items() if isinstance(part, nn.Module)}


def has_config(module: nn.Module) -> bool:
    """Whether it is one of diffusers' models, with the config that `save_pretrained` writes."""
    return "_internal_dict" in vars(module) and hasattr(type(module), "register_to_config")


def keep_in_config(model: Any, name: str, value: object) -> None:
    """Loading keeps an entry that begins with an underscore, and warns of any other."""
    if value != kept_in_config(model, name):
        model.register_to_config(**{f"_{name}": value})


def kept_in_config(model: Any, name: str) -> object:
    """What `keep_in_config` stored, or `None`."""
    return model.config.get(f"_{name}")
