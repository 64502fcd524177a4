"""`halfstep.jax.Trainer.from_keras` beside Keras's own `fit`, `evaluate` and `predict`."""

import keras
import numpy as np
import pytest
from keras import layers
from support import problem
from support.keras_runs import make_model
from support.problem import assert_same_bits, bad_batch, batch

import halfstep
from halfstep import SAM, Backoff, Fixed

pytestmark = [pytest.mark.keras, pytest.mark.backends("jax")]


def make(compile=True, built=True):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(8, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    stack = [hidden, layers.BatchNormalization(), layers.Dropout(0.25), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,))] * built + stack)
    if compile:
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", metrics=["mae"])
    return model


def from_keras(model, **options):
    return halfstep.jax.Trainer.from_keras(model, **options)


@pytest.mark.parametrize("built", [True, False])
def test_it_does_what_fit_does(built):
    batches = [batch(i)[:2] for i in range(3)]
    x, y = map(np.concatenate, zip(*batches, strict=True))
    reference, model = make(built=built), make(built=built)
    history = reference.fit(x, y, batch_size=8, shuffle=False, verbose=0).history
    trainer = from_keras(model)
    for data in [*batches, bad_batch()[:2]]:
        trainer.step(data)
    assert trainer.metrics == pytest.approx({k: v[0] for k, v in history.items()}, rel=1e-4)
    expected = reference.evaluate(x, y, batch_size=16, verbose=0, return_dict=True)
    assert trainer.evaluate([(x[:16], y[:16]), (x[16:], y[16:])]) == pytest.approx(
        expected, rel=1e-4
    )
    np.testing.assert_allclose(trainer.predict(x), reference.predict(x, verbose=0), atol=1e-5)
    trainer.sync()
    trainer.step(batches[0])
    ours, theirs = ([*m.weights, *m.optimizer.variables] for m in (model, reference))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-5)
    trainer.reset_metrics()
    assert np.isnan(trainer.step(bad_batch()[:2])["mae"])


def test_evaluate_builds_metrics_and_changes_nothing():
    trainer, data = from_keras(make()), batch()[:2]
    expected = make().evaluate(*data, verbose=0, return_dict=True)
    assert trainer.evaluate(data) == pytest.approx(expected, rel=1e-5)
    assert_same_bits(trainer.params, [v.numpy() for v in make().trainable_variables])


@pytest.mark.parametrize("built", [True, False])
def test_a_model_that_was_never_compiled_predicts(built):
    trainer, x = from_keras(make(compile=False, built=built)), batch()[0]
    np.testing.assert_allclose(trainer.predict(x), make(built=built)(x), atol=1e-6)
    assert trainer.metrics == {}
    with pytest.raises(ValueError, match=r"model\.compile"):
        trainer.step(batch())


def test_a_prepared_models_settings_and_scale_pass_both_ways():
    model = halfstep.keras.prepare(make(), rule=Backoff(2.0**40), retries=1, sam=SAM())
    trainer = from_keras(model)
    trainer.step(batch(size=2.0**40))
    trainer.sync()
    assert model.optimizer.status() == trainer.status()
    assert (trainer.status().retried_steps, trainer.status().scale) == (1, 2.0**38)


def test_float8_layers_under_accumulation():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.layers[0].quantize("float8")
    model.compile("sgd", "mse")
    trainer = from_keras(model, rule=Fixed(16), accumulation_steps=2)
    trainer.step(batch())
    trainer.sync()
    assert model.layers[0].inputs_amax_history.numpy().max() == np.abs(batch()[0]).max()


def test_it_counts_as_a_trainer_but_not_as_a_users_subclass_of_one():
    class Own(halfstep.jax.Trainer):
        pass

    trainer = from_keras(make())
    assert isinstance(trainer, halfstep.jax.Trainer)
    assert not isinstance(trainer, Own)


def test_a_trainer_of_an_unbuilt_model_says_so_and_has_no_phantom_attributes():
    trainer = from_keras(make(built=False))
    assert trainer.compilations == 0
    assert not hasattr(trainer, "no_such_attribute")
    for ask in (trainer.status, trainer.state_dict, trainer.sync, lambda: trainer.metrics):
        with pytest.raises(ValueError, match="not built"):
            ask()


@pytest.mark.costly
def test_a_model_under_full_range_trains_on_inputs_that_overflow_float16():
    model = make_model()
    model.compile(keras.optimizers.SGD(problem.LEARNING_RATE), "mse")
    trainer = from_keras(halfstep.full_range(model), heal=True)
    trainer.step(problem.large())
    assert (trainer.status().applied_steps, trainer.status().healed_steps) == (1, 0)
    problem.assert_moved_like(trainer.params, problem.train([problem.large()]))
