"""float16 training in Keras 3, on the JAX, TensorFlow and PyTorch backends."""

from halfstep import _extras

with _extras.frameworks_for("keras"):
    # These hook saving, loading and generating.
    from halfstep.keras import _caches, _telling, _weight_files  # noqa: F401
    from halfstep.keras._optimizer import LossScaleOptimizer
    from halfstep.keras._prepare import prepare

__all__ = ["LossScaleOptimizer", "prepare"]
