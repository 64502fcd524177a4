"""Healing inside `fit`, and in Keras's files."""

import keras
import numpy as np
import pytest
from keras import layers
from support.keras_runs import values
from support.problem import assert_same_bits
from support.versions import at_least

from halfstep.keras import prepare

pytestmark = [
    pytest.mark.keras,
    pytest.mark.filterwarnings("ignore:Step [0-9]+. halfstep repaired"),
]

X = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
Y, X[16:24] = X[:, :1].copy(), X[16:24] * 1e3
MANY = at_least("keras", "3.16") or keras.backend.backend() != "torch"


def compiled(policy, accumulation=None, **options):
    keras.utils.set_random_seed(0)
    first = layers.Dense(8, kernel_initializer=keras.initializers.Orthogonal(300), dtype=policy)
    rest = layers.LayerNormalization(dtype=policy), layers.Dense(1, dtype=policy)
    model = keras.Sequential([keras.Input((4,)), first, *rest])
    optimizer = keras.optimizers.SGD(0.05, gradient_accumulation_steps=accumulation)
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def fit(model, **options):
    return model.fit(X, Y, 8, shuffle=False, verbose=0, validation_data=(X, Y), **options).history


@pytest.mark.parametrize(
    "options", [{}, {"accumulation": 2, "steps_per_execution": 1 + 3 * MANY}], ids=str
)
@pytest.mark.costly("tensorflow", "jax")
def test_fit_goes_on_with_float32s_metrics_and_evaluation_uses_the_repair(options):
    steps = []
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: steps.append(step))
    model = prepare(compiled("mixed_float16", **options), heal=True)
    history, expected = (
        fit(model, epochs=2, callbacks=[count]),
        fit(compiled("float32", **options), epochs=2),
    )
    for name, value in expected.items():
        assert history[name] == pytest.approx(value, rel=1e-2)
    assert (history["healed_steps"], history["skipped_steps"], steps) == (
        [1, 1],
        [0, 0],
        [*range(6)] * 2,
    )
    assert model.layers[-1].compute_dtype == "float16"


@pytest.mark.costly("tensorflow")
def test_a_keras_file_resumes_healed(tmp_path):
    fit(model := prepare(compiled("mixed_float16"), heal=True))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert fit(loaded) == fit(model)
    assert_same_bits(values(loaded.weights), values(model.weights))
