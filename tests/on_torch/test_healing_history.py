"""What a healing run remembers from step to step, and across a checkpoint."""

import math
import warnings

import numpy as np
import pytest
import torch
from support import messages
from torch import nn

from halfstep import Backoff, Fixed
from halfstep.torch import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:Step [0-9]+. (?!halfstep could not)")

TOO_LARGE = 1e6
X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))

ORDINARY = {"x": X, "z": X}
NEEDS_A_REPAIR = {"x": X * TOO_LARGE, "z": X}
HAS_NO_PLAN = {"x": X, "z": X * TOO_LARGE}


def distance_and_penalty(model, batch):
    """The penalty is computed outside the model, so no plan of layers keeps it finite."""
    distance = (model(batch["x"]).float() - 1).square().mean()
    penalty = (batch["z"] @ batch["z"].T).float().mean() / TOO_LARGE**2
    return distance + penalty


def make_trainer(loss_fn=distance_and_penalty, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    defaults = {"rule": Backoff(64), "heal": True}
    return Trainer(loss_fn, model, optimizer, **defaults | options)


def update(trainer, batches):
    before = nn.utils.parameters_to_vector(trainer.model.parameters())
    for batch in batches:
        trainer.step(batch)
    return (nn.utils.parameters_to_vector(trainer.model.parameters()) - before).detach()


def told(trainer, batches):
    with messages.recorded() as caught:
        update(trainer, batches)
    return "\n".join(str(warning.message) for warning in caught)


def test_a_step_in_float32_logs_the_scale_that_the_run_goes_on_with():
    trainer = make_trainer()
    logs = trainer.step(HAS_NO_PLAN)
    assert logs["healed_steps"] == 1
    assert logs["loss_scale"] == trainer.status().scale == 64


def test_a_repair_starts_the_count_of_float32_steps_over():
    trainer = make_trainer()
    assert "halfstep repaired" in told(trainer, [HAS_NO_PLAN] * 4 + [NEEDS_A_REPAIR])
    assert told(trainer, [HAS_NO_PLAN] * 4) == ""
    assert "failed on 5 batches" in told(trainer, [HAS_NO_PLAN])


def test_the_count_of_float32_steps_goes_on_after_a_checkpoint():
    first = make_trainer()
    update(first, [HAS_NO_PLAN] * 4)
    resumed = make_trainer()
    resumed.load_state_dict(first.state_dict())
    assert "failed on 5 batches" in told(resumed, [HAS_NO_PLAN])


def test_a_run_that_goes_back_to_before_a_repair_still_saves_it():
    trainer = make_trainer()
    early = trainer.state_dict()
    trainer.step(NEEDS_A_REPAIR)
    trainer.load_state_dict(early)

    resumed = make_trainer()
    resumed.load_state_dict(trainer.state_dict())
    logs = resumed.step(NEEDS_A_REPAIR)
    assert (logs["healed_steps"], logs["skipped_steps"]) == (0, 0)


def test_the_float32_step_after_a_repair_that_did_not_help_has_the_same_draws():
    def randomly_weighted(model, batch):
        return distance_and_penalty(model, batch) * torch.rand(())

    beyond_repair = {"x": NEEDS_A_REPAIR["x"], "z": HAS_NO_PLAN["z"]}
    trainer = make_trainer(randomly_weighted)
    actual = update(trainer, [beyond_repair] * 2)
    reference = make_trainer(randomly_weighted, dtype=torch.float32, rule=Fixed(1), heal=False)
    expected = update(reference, [beyond_repair] * 2)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert trainer.status().healed_steps == 2


def test_each_pass_of_a_diagnosis_gets_the_batch_as_it_came():
    seen = set()

    def changes_its_batch(model, batch):
        seen.add((batch["x"][0, 0].item(), len(batch["notes"])))
        batch["x"].mul_(TOO_LARGE)
        batch["notes"].append("rescaled")
        return distance_and_penalty(model, batch)

    trainer = make_trainer(changes_its_batch)
    assert "halfstep repaired" in told(trainer, [{"x": X.clone(), "z": X, "notes": []}])
    assert seen == {(X[0, 0].item(), 0)}


def test_gradients_that_fail_in_float32_too_are_named_as_the_reason_for_a_skip():
    def with_nan_gradients(model, batch):
        return (model(batch["x"]).float() * 0).sqrt().mean()

    assert "the gradients are not finite" in told(make_trainer(with_nan_gradients), [ORDINARY])


def test_an_error_after_the_optimizer_has_stepped_leaves_the_step_counted():
    def writes_to_a_table(model, batch):
        if "factor" in batch:
            model.table.mul_(batch["factor"])
        return distance_and_penalty(model, batch)

    trainer = make_trainer(writes_to_a_table, retries=2, heal=False)
    # Memory that NumPy shares is not copied until it has been seen to change.
    trainer.model.register_buffer("table", torch.from_numpy(np.ones(2**17, "float32")))
    trainer.step(ORDINARY)
    before = trainer.model[0].weight.clone()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="wrote NaN"):
        trainer.step(ORDINARY | {"factor": math.nan})
    assert not torch.equal(trainer.model[0].weight, before)
    assert trainer.status().applied_steps == 2
