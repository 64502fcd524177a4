"""float16 training in plain JAX: an Optax transformation, and a compiled training step."""

from halfstep import _extras

with _extras.frameworks_for("jax"):
    from halfstep.jax._opt_state import LossScaledState
    from halfstep.jax._precision import autocast
    from halfstep.jax._trainer import Trainer
    from halfstep.jax._transform import (
        if_applied,
        loss_scaled,
        scale_loss,
        status,
        unscale,
        value_and_grad,
    )

__all__ = [
    "LossScaledState",
    "Trainer",
    "autocast",
    "if_applied",
    "loss_scaled",
    "scale_loss",
    "status",
    "unscale",
    "value_and_grad",
]
