"""Measures TensorFlow tensors on their devices, for the diagnosis."""

import numpy as np
import tensorflow as tf

from halfstep.core.state import Namespace
from halfstep.diagnosis.ranges import Meter


class _Namespace:
    """TensorFlow's functions, as NumPy has them."""

    abs = staticmethod(tf.abs)
    all = staticmethod(tf.reduce_all)
    any = staticmethod(tf.reduce_any)
    count_nonzero = staticmethod(tf.math.count_nonzero)
    floor = staticmethod(tf.floor)
    isfinite = staticmethod(tf.math.is_finite)
    logical_not = staticmethod(tf.logical_not)
    max = staticmethod(tf.reduce_max)
    min = staticmethod(tf.reduce_min)
    take = staticmethod(tf.gather)

    @staticmethod
    def dot(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(first * second)

    @staticmethod
    def where(condition: tf.Tensor, x: tf.Tensor | float, y: tf.Tensor | float) -> tf.Tensor:
        dtype = next(each.dtype for each in (x, y) if isinstance(each, tf.Tensor))
        return tf.where(condition, tf.convert_to_tensor(x, dtype), tf.convert_to_tensor(y, dtype))


class TensorFlowMeter(Meter):
    """Of a sparse or a ragged tensor, it measures the values that are stored."""

    xp: Namespace = _Namespace()

    def is_float16(self, array: tf.Tensor) -> bool:
        return array.dtype == tf.float16

    def flat(self, array: tf.Tensor) -> tf.Tensor:
        if isinstance(array, tf.RaggedTensor):
            array = array.flat_values
        elif isinstance(array, tf.SparseTensor):
            array = array.values
        values = tf.reshape(tf.stop_gradient(array), [-1])
        return tf.cast(values, tf.float32) if values.dtype.size < 4 else values

    def to_host(self, arrays: tuple[tf.Tensor, ...]) -> list[np.ndarray]:
        return [np.asarray(array.numpy()) for array in arrays]


METER = TensorFlowMeter()
