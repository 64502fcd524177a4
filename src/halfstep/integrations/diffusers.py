"""diffusers: the models in a pipeline. It goes by attributes, so it needs no import of it."""

from typing import Any

from torch import nn


def models_in(pipeline: Any) -> list[nn.Module]:
    """Its components that are PyTorch modules, and not schedulers or tokenizers.

    Raises:
        TypeError: If it is no pipeline.
    """
    components = getattr(pipeline, "components", None)
    if not isinstance(components, dict):
        raise TypeError(
            "`model` must be a torch.nn.Module or a diffusers pipeline. Received: a "
            f"{type(pipeline).__name__}"
        )
    return [component for component in components.values() if isinstance(component, nn.Module)]
