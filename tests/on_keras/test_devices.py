"""What would make a GPU wait, counted without one."""

import keras
import numpy as np
import pytest
from support.keras_runs import make_model
from support.problem import batch
from support.versions import at_least

from halfstep import Adaptive
from halfstep.keras import LossScaleOptimizer, prepare

pytestmark = pytest.mark.keras


@pytest.mark.backends("torch")
def test_a_clean_step_reads_the_device_twice(monkeypatch):
    import torch

    (model := make_model(batchnorm=True)).compile("adam", "mse")
    data, reads = tuple(map(torch.as_tensor, batch())), []
    prepare(model, rule=Adaptive(8)).train_on_batch(*data)
    for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *a, m=method: reads.append(m) or m(*a))
    model.train_function([data])
    assert 0 < len(reads) <= 2 + (not at_least("keras", "3.16"))  # It read the metrics itself.


@pytest.mark.backends("tensorflow")
def test_an_embedding_adds_no_loop_under_xla_and_the_rule_no_int32():
    import tensorflow as tf

    ids, y = tf.constant(np.random.default_rng(0).integers(0, 9, (4, 8))), tf.ones((4, 1))

    def counts(cls):
        model = keras.Sequential(
            [keras.layers.Embedding(9, 1), keras.layers.GlobalAveragePooling1D()]
        )
        model.compile(cls(keras.optimizers.Adam()), "mse")
        model.train_on_batch(ids, y)
        step = tf.function(model.train_step, jit_compile=True)
        operations = step.get_concrete_function((ids, y)).graph.get_operations()
        computed = (o for o in operations if o.type != "Const")
        narrow = sum(any(x.dtype == tf.int32 for x in o.outputs) for o in computed)
        return step.experimental_get_compiler_ir((ids, y))(stage="hlo").count(" while("), narrow

    ours, stock = counts(LossScaleOptimizer), counts(keras.optimizers.LossScaleOptimizer)
    assert ours[0] == stock[0]
    assert ours[1] <= stock[1]
