"""Files that hold rescaled layers open whole, and those layers still multiply in float16."""

import numpy as np
import pytest
import torch
from support import problem, stored
from support.stored import FIXTURES, TO_HEAL
from support.torch_products import Products
from support.torch_runs import weights

import halfstep


def assert_rescaled(model):
    with torch.no_grad(), Products() as products:
        outputs = model(torch.tensor(stored.X).half())
    np.testing.assert_allclose(outputs, stored.X * np.prod(stored.GAINS), rtol=5e-3)
    assert products.float16_share == 1


def test_a_report():
    report = halfstep.Report.from_json((FIXTURES / "report_v3.json").read_text())
    assert report.rescaled_layers == report.float32_layers == ["1", "2"]
    assert_rescaled(halfstep.repair(stored.diagnosed_module()[0], report).half())


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_report_still_means_float32_products(version):
    report = halfstep.Report.from_json((FIXTURES / f"report_v{version}.json").read_text())
    assert report.float32_layers
    assert report.rescaled_layers == []


def test_a_pickled_module():
    assert_rescaled(torch.load(FIXTURES / "repaired_module_v3.pickle", weights_only=False))


def test_a_plan_in_a_transformers_config():
    import transformers

    config = transformers.GPT2Config.from_json_file(FIXTURES / "config_with_plan_v2.json")
    mlp = halfstep.repair(transformers.GPT2LMHeadModel(config)).transformer.h[0].mlp
    with torch.no_grad(), Products() as products:
        assert mlp(torch.ones(2, 8) * 1e9).isfinite().all()
    assert products.float16_share == 1


@pytest.mark.filterwarnings("error:Step ")
def test_a_trainer_that_was_healed_by_rescaling():
    trainer = stored.torch_trainer(heal=True)
    saved = torch.load(FIXTURES / "torch_trainer_with_plan_v2.pt", weights_only=True)
    trainer.model.load_state_dict(saved["model"])
    trainer.load_state_dict(saved["trainer"])
    with Products() as products:
        trainer.step(problem.large(2))
    assert products.by_dtype[torch.float16] > 0
    expected = problem.train([*TO_HEAL[::2], problem.large(2)])
    problem.assert_moved_like(weights(trainer.model), expected)


@pytest.mark.filterwarnings("error:Step ")
def test_a_jax_trainer_that_was_healed_by_rescaling():
    import orbax.checkpoint as ocp

    trainer = stored.jax_trainer(heal=True)
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(FIXTURES / "jax_trainer_v3", trainer.state_dict())
    assert saved["version"] == 3
    trainer.load_state_dict(saved)
    assert halfstep.plan_of(trainer).rescaled_layers
    trainer.step(problem.large(2))
    problem.assert_moved_like(trainer.params, problem.train([*TO_HEAL[::2], problem.large(2)]))
