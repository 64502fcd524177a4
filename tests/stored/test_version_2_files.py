"""Files with a tally of skips, a record of repairs or a plan open whole, and training goes on."""

import json
import pickle
import warnings

import numpy as np
import pytest
from support import problem, stored
from support.problem import assert_moved_like, large
from support.stored import FIXTURES, RULE, TO_HEAL
from support.versions import READS_FIXTURES

import halfstep


def assert_goes_on_healed(step, status, weights):
    """A batch like the one that was healed is an ordinary step, as the repair was kept."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Step ")
        step(large(2))
    after = status()
    assert (after.applied_steps, after.skipped_steps, after.healed_steps) == (3, 1, 1)
    assert_moved_like(weights(), problem.train([*TO_HEAL[::2], large(2)]))


def unpickled(name):
    return pickle.loads((FIXTURES / name).read_bytes())


def test_a_grad_scaler():
    from support.torch_runs import GradScaler

    run, expected = GradScaler(RULE), stored.trained(GradScaler(RULE))
    run.scaler.load_state_dict(json.loads((FIXTURES / "grad_scaler_v2.json").read_text()))
    assert run.status() == halfstep.Status(128.0, 2, 1, 0, False, False, None)
    assert run.scaler.state_dict() == expected.scaler.state_dict()


def test_a_report():
    import torch

    report = halfstep.Report.from_json((FIXTURES / "report_v2.json").read_text())
    assert (report.ok, report.culprits, report.batches) == (False, ["1"], 1)
    assert report.float16_share == pytest.approx(1 / 3)
    model = halfstep.repair(stored.diagnosed_module()[0], FIXTURES / "report_v2.json")
    with torch.autocast("cpu", torch.float16):
        assert model(torch.tensor(stored.X)).isfinite().all()


def test_a_plan_in_a_transformers_config():
    import torch
    import transformers

    config = transformers.GPT2Config.from_json_file(FIXTURES / "config_with_plan_v1.json")
    mlp = halfstep.repair(transformers.GPT2LMHeadModel(config)).transformer.h[0].mlp
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        hidden = mlp.c_fc(torch.ones(8))
        assert hidden.dtype == torch.float16
        assert mlp.c_proj(hidden.float() * 1e9).isfinite().all()


def test_a_healed_pytorch_trainer():
    import torch
    from support.torch_runs import weights

    trainer = stored.torch_trainer(heal=True)
    saved = torch.load(FIXTURES / "torch_trainer_v2.pt", weights_only=True)
    trainer.model.load_state_dict(saved["model"])
    trainer.load_state_dict(saved["trainer"])
    assert_goes_on_healed(trainer.step, trainer.status, lambda: weights(trainer.model))


def test_a_healed_jax_trainer():
    import orbax.checkpoint as ocp

    trainer = stored.jax_trainer(heal=True)
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(FIXTURES / "jax_trainer_v2", trainer.state_dict())
    trainer.load_state_dict(saved)
    assert_goes_on_healed(trainer.step, trainer.status, lambda: trainer.params)


@pytest.mark.keras
@pytest.mark.parametrize(
    "name",
    [
        "healed_v2.weights.h5",
        pytest.param("healed_v2.keras", marks=READS_FIXTURES),
        pytest.param("healed_v2.pickle", marks=READS_FIXTURES),
    ],
)
def test_a_healed_keras_model(name):
    import keras

    model = stored.keras_model(heal=True)
    if name.endswith(".h5"):
        model.load_weights(FIXTURES / name)
    else:
        is_pickle = name.endswith(".pickle")
        model = unpickled(name) if is_pickle else keras.saving.load_model(FIXTURES / name)
        model.jit_compile = False  # A file from JAX asks for it, and in PyTorch it takes a minute.
    assert_goes_on_healed(
        lambda data: model.train_on_batch(*data), model.optimizer.status, model.get_weights
    )


@pytest.mark.keras
@READS_FIXTURES
def test_a_rescaled_keras_model():
    import keras
    from support.keras_products import float16_share

    import halfstep.keras  # noqa: F401  (It reads the treatments.)

    stored.keras_block()  # This registers its class.
    model = keras.saving.load_model(FIXTURES / "rescaled_v2.keras")
    outputs = keras.ops.convert_to_numpy(model(stored.X * 1e9))
    np.testing.assert_allclose(outputs, stored.X * 1e9 * np.prod(stored.GAINS), rtol=4e-3)
    assert float16_share(lambda x: model(x), [keras.ops.array(stored.X)]) == 1
    assert model.weights[-1].dtype == "float16"


AFTER_ONE_OVERFLOW = halfstep.Status(128.0, 2, 1, 0, False, False, None)


def test_a_pickled_grad_scaler():
    from support.torch_runs import GradScaler

    expected = stored.trained(GradScaler(RULE)).scaler
    assert unpickled("grad_scaler_v2.pickle").state_dict() == expected.state_dict()


def test_a_pickled_healed_pytorch_trainer():
    import torch
    from support.torch_runs import weights

    trainer = torch.load(FIXTURES / "torch_trainer_v2.pickle", weights_only=False)
    saved = torch.load(FIXTURES / "torch_trainer_v2.pt", weights_only=True)
    assert trainer.state_dict() == saved["trainer"]
    assert_goes_on_healed(trainer.step, trainer.status, lambda: weights(trainer.model))


def test_a_pickled_lightning_plugin():
    plugin = unpickled("lightning_plugin_v2.pickle")
    assert plugin.status() == AFTER_ONE_OVERFLOW
    assert plugin.state_dict()["growth_interval"] == RULE.growth_interval


def test_a_pickled_repaired_module_in_half_precision():
    import torch

    model = torch.load(FIXTURES / "repaired_module_v2.pickle", weights_only=False)
    assert model[0].weight.dtype == torch.float16
    with torch.no_grad():
        outputs = model(torch.tensor(stored.X).half())
    np.testing.assert_allclose(outputs, stored.X * np.prod(stored.GAINS), rtol=3e-3)


def test_pickled_values():
    *settings, status, report = unpickled("values_v2.pickle")
    assert settings == [halfstep.Adaptive(8), RULE, halfstep.Fixed(2), halfstep.SAM(0.1)]
    assert status == AFTER_ONE_OVERFLOW
    status.check()
    assert report.to_json() == halfstep.Report.from_json(report.to_json()).to_json()
    assert report.culprits == ["1"]


def test_a_pickled_optax_state():
    trainer = stored.jax_trainer()
    trainer.opt_state = unpickled("opt_state_v2.pickle")
    assert trainer.status() == AFTER_ONE_OVERFLOW
