"""float16 training in Keras 3, on the JAX, TensorFlow and PyTorch backends."""

from halfstep import _extras

with _extras.frameworks_for("keras"):
    from halfstep.keras import _repaired  # noqa: F401  (It registers how repaired layers load.)
    from halfstep.keras._optimizer import LossScaleOptimizer
    from halfstep.keras._prepare import prepare

__all__ = ["LossScaleOptimizer", "prepare"]
