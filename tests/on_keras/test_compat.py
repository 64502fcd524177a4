"""The private parts of Keras that halfstep leans on. A failure here means that Keras moved one."""

import keras
import numpy as np
import pytest
from support.keras_runs import make_model

from halfstep.keras import _compat

pytestmark = pytest.mark.keras


def test_layers_and_their_variables():
    model = make_model(batchnorm=True, dropout=True)
    dense = model.layers[-1]
    dense.trainable = False
    assert {*_compat.all_layers(model)} >= {model, *model.layers}
    assert _compat.sublayers(model)[-3:] == model.layers
    assert [v.name for v in _compat.layer_state(model)] == ["moving_mean", "moving_variance"]
    assert [v.name for v in _compat.own_weights(dense)] == ["kernel", "bias"]
    assert [x.dtype for x in _compat.input_layers(model)] == ["float32"]


def test_the_global_seed_is_what_unseeded_calls_advance():
    before = _compat.global_seed().numpy().copy()
    keras.random.normal(())
    assert (_compat.global_seed().numpy() != before).any()


def test_building_and_the_methods_that_handle_logs():
    model, owners = make_model(), []

    class Spy(keras.optimizers.SGD):
        def build(self, variables):
            owners.append(_compat.model_being_built())
            super().build(variables)

    model.compile(Spy(), "mse")
    _compat.build_for(model, (np.ones((2, 4), "float32"), np.ones((2, 1), "float32")))
    assert owners == [model]
    assert len(_compat.trained_variables(model.optimizer)) == 2
    assert _compat.loss_tracker(model) is model.metrics[0]
    assert getattr(model, _compat.FLATTEN_LOGS_METHOD)({"loss": 3.0}) == 3.0
    assert getattr(model, _compat.EPOCH_LOGS_METHOD)({"loss": 3.0}) == {"loss": 0.0}


def test_optimizers_are_saved_under_their_public_names():
    assert _compat.portable_config(keras.optimizers.Adam())["module"] == "keras.optimizers"
