"""What becomes of a layer's constants when a repair changes its dtype."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import halfstep

pytestmark = pytest.mark.keras


class WithConstant(layers.Layer):
    def __init__(self):
        super().__init__(dtype="mixed_float16", name="layer")
        self.gain = ops.ones((), "float16")

    def call(self, x):
        return x * self.gain


def repaired(layer):
    model = keras.Sequential([keras.Input((1,)), layer, layers.Dense(1, dtype="mixed_float16")])
    return halfstep.repair(model, ["layer"])


def dtype_of(tensor):
    return keras.backend.standardize_dtype(tensor.dtype)


@pytest.mark.backends("jax", "tensorflow")
def test_a_constant_is_recast_and_a_tensor_from_a_finished_trace_is_left_alone():
    layer = WithConstant()

    def leak(x):
        vars(layer)["latest"] = x * 2

    if keras.backend.backend() == "jax":
        from jax import jit
    else:
        from tensorflow import function as jit
    jit(leak)(ops.array(np.float16(1)))
    leftover = layer.latest
    repaired(layer)
    assert (layer.compute_dtype, dtype_of(layer.gain)) == ("float32", "float32")
    assert layer.latest is leftover


@pytest.mark.backends("torch")
def test_a_constant_that_cannot_be_recast_fails_the_repair():
    import torch

    class HalfOnly(torch.Tensor):
        def to(self, *args, **kwargs):
            if torch.float32 in (*args, *kwargs.values()):
                raise RuntimeError("only float16")
            return super().to(*args, **kwargs)

    layer = WithConstant()
    layer.gain = layer.gain.as_subclass(HalfOnly)
    with pytest.raises(RuntimeError, match="only float16"):
        repaired(layer)
    assert (layer.compute_dtype, dtype_of(layer.gain)) == ("float16", "float16")
