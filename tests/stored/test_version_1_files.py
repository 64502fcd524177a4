"""What earlier releases wrote opens whole, and training goes on from it as in float64."""

import pickle

import numpy as np
import pytest
from support import problem, stored
from support.problem import assert_moved_like, batch
from support.stored import APPLIED, FIXTURES, RULE, X
from support.versions import READS_FIXTURES

import halfstep

STATUS = halfstep.Status(128.0, 2, 1, 0, False, False, None)
GAIN = np.prod(stored.GAINS)


def unpickled(name):
    return pickle.loads((FIXTURES / name).read_bytes())


def assert_goes_on(step, status, weights):
    assert status() == STATUS
    step(batch(3))
    assert status().applied_steps == 3
    assert_moved_like(weights(), problem.train([*APPLIED, batch(3)]))


def test_pickled_settings_status_and_report():
    *values, report = unpickled("values_v1.pickle")
    assert values == [halfstep.Adaptive(8), RULE, halfstep.Fixed(2), halfstep.SAM(0.1), STATUS]
    assert (report.culprits, report.float32_layers) == (["1"], ["1", "2"])
    assert halfstep.Report.from_json(report.to_json()).layers == report.layers
    assert report.verdict in report.to_html()


def test_a_pickled_grad_scaler():
    from support.torch_runs import GradScaler

    run = GradScaler(RULE)
    run.steps(APPLIED)
    run.scaler = unpickled("grad_scaler_v1.pickle")
    assert run.scaler.rule == RULE
    assert_goes_on(run.step, run.status, run.weights)


def test_a_pytorch_trainer_pickled_and_as_a_state_dict():
    import torch
    from support.torch_runs import weights

    trainer, fresh = (
        torch.load(FIXTURES / "torch_trainer_v1.pickle", weights_only=False),
        stored.torch_trainer(),
    )
    fresh.model.load_state_dict(trainer.model.state_dict())
    fresh.load_state_dict(torch.load(FIXTURES / "torch_trainer_v1.pt", weights_only=True))
    assert_goes_on(trainer.step, trainer.status, lambda: weights(trainer.model))
    assert_goes_on(fresh.step, fresh.status, lambda: weights(fresh.model))


def test_a_pickled_repaired_module():
    import torch

    model = torch.load(FIXTURES / "repaired_module_v1.pickle", weights_only=False)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert model[0](torch.tensor(X)).dtype == torch.float16
        np.testing.assert_allclose(model(torch.tensor(X)), X * GAIN, rtol=2e-3)


def restored(trainer, name):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        trainer.load_state_dict(checkpointer.restore(FIXTURES / name, trainer.state_dict()))
    return trainer


def test_an_orbax_checkpoint():
    trainer = restored(stored.jax_trainer(), "jax_trainer_v1")
    means = [data[0].mean(0) for data in APPLIED]
    np.testing.assert_allclose(trainer.state, 0.09 * means[0] + 0.1 * means[1], rtol=1e-5)
    assert_goes_on(trainer.step, trainer.status, lambda: trainer.params)


def test_a_pickled_optax_state():
    trainer = stored.jax_trainer()
    for data in APPLIED:
        trainer.step(data)
    trainer.opt_state = unpickled("opt_state_v1.pickle")
    assert_goes_on(trainer.step, trainer.status, lambda: trainer.params)


@pytest.mark.keras
@pytest.mark.backends("jax")
def test_an_orbax_checkpoint_of_a_keras_model():
    trainer = restored(halfstep.jax.Trainer.from_keras(stored.keras_model()), "keras_trainer_v1")
    assert_goes_on(trainer.step, trainer.status, lambda: trainer.params)


@pytest.mark.keras
@pytest.mark.parametrize(
    "name", ["prepared_v1.weights.h5", pytest.param("prepared_v1.pickle", marks=READS_FIXTURES)]
)
def test_a_prepared_keras_model(name):
    model = stored.keras_model()
    if name.endswith(".h5"):
        model.load_weights(FIXTURES / name)
    else:
        model = unpickled(name)
        model.jit_compile = False  # A file from JAX asks for it, and in PyTorch it takes a minute.
    assert_goes_on(lambda b: model.train_on_batch(*b), model.optimizer.status, model.get_weights)


@pytest.mark.keras
def test_a_repaired_keras_file_also_once_saved_again(tmp_path):
    import keras

    import halfstep.keras  # noqa: F401

    block = stored.keras_block()
    keras.saving.load_model(FIXTURES / "repaired_v1.keras").save(tmp_path / "again.keras")
    model = keras.saving.load_model(tmp_path / "again.keras")
    assert isinstance(model.layers[0], type(block))
    dtypes = [part.compute_dtype for part in model.layers[0].parts]
    assert dtypes == ["float16", "float32", "float32"]
    np.testing.assert_allclose(keras.ops.convert_to_numpy(model(X)), X * GAIN, rtol=2e-3)
