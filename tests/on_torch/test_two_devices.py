"""The routes by which one process uses two accelerators. `make test-gpu` runs these."""

import pytest
import torch
import transformers
from support import messages, on_transformers
from support.tiny_language import make_llama
from support.torch_device import DEVICE
from support.zoo.on_torch import own_loss

import halfstep

pytestmark = pytest.mark.skipif(
    DEVICE == "cpu" or torch.get_device_module(DEVICE).device_count() < 2,
    reason="needs two accelerators",
)

IDS = torch.randint(3, 20, (8, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]


def weights(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def split_over_both(model):
    """As `device_map="auto"` leaves a model that fits neither device."""
    import accelerate

    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb"), f"{DEVICE}:0")
    places |= dict.fromkeys(("model.norm", "lm_head"), f"{DEVICE}:1")
    for number in range(len(model.model.layers)):
        places[f"model.layers.{number}"] = f"{DEVICE}:{min(number, 1)}"
    return accelerate.dispatch_model(model, places, main_device=f"{DEVICE}:0")


def transformers_trainer(route, folder):
    model = make_llama(broken=True)
    if route == "device_map":
        model = split_over_both(model)
    trainer = on_transformers.make_trainer(
        transformers.Trainer,
        model,
        ROWS,
        folder,
        None,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=0.01,
    )
    if route == "DataParallel":  # The trainer counts only CUDA's devices by itself.
        trainer.args._n_gpu = 2
    return trainer


@pytest.mark.parametrize("route", ["DataParallel", "device_map"])
def test_transformers_heals_training(route, tmp_path):
    before = weights(make_llama(broken=True))
    full = transformers_trainer(route, tmp_path)
    full.train()
    half = halfstep.transformers.prepare(transformers_trainer(route, tmp_path), heal=True)
    with pytest.warns(RuntimeWarning, match="Step 1: halfstep repaired"):
        half.train()
    assert isinstance(half.model_wrapped, torch.nn.DataParallel) == (route == "DataParallel")
    status = half.accelerator.scaler.status()
    assert (status.skipped_steps, status.healed_steps) == (0, 1)
    expected = weights(full.model) - before
    assert (weights(half.model) - before - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("route", ["DataParallel", "device_map"])
def test_transformers_heals_evaluation(route, tmp_path):
    expected = transformers_trainer(route, tmp_path).evaluate(ROWS)["eval_loss"]
    half = halfstep.transformers.prepare(transformers_trainer(route, tmp_path), heal=True)
    with pytest.warns(RuntimeWarning, match="Inference: halfstep repaired"):
        assert half.evaluate(ROWS)["eval_loss"] == pytest.approx(expected, rel=0.01)


def test_the_trainer_heals_a_model_that_is_split_over_both():
    def update(**options):
        model = split_over_both(make_llama(broken=True))
        before = weights(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        ids = IDS.to(DEVICE)
        with messages.recorded():
            trainer = halfstep.torch.Trainer(own_loss, model, optimizer, **options)
            trainer.step({"input_ids": ids, "labels": ids})
        return weights(model) - before

    expected = update(dtype=torch.float32)
    assert (update(heal=True) - expected).norm() < 0.02 * expected.norm()
