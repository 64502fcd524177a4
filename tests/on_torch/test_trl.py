"""TRL's trainers under `halfstep.transformers.prepare`, beside the same trainer in float32."""

import datasets
import pytest
import torch
import trl
from support import messages
from support.on_transformers import QUIET
from support.tiny_language import make_llama, make_tokenizer, sentences
from support.torch_device import DEVICE

import halfstep
from halfstep.transformers import prepare

STEPS = 3
SETTINGS = QUIET | {
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "optim": "sgd",
    "learning_rate": 1e-2,
    "bf16": False,
    "use_cpu": DEVICE == "cpu",
}
ALWAYS_RETRIED = halfstep.Adaptive(2.0**30)


def supervised(folder, broken=False):
    return trl.SFTTrainer(
        make_llama(broken),
        trl.SFTConfig(folder, **SETTINGS),
        train_dataset=datasets.Dataset.from_dict({"text": sentences(12, 6)}),
        processing_class=make_tokenizer(),
    )


def preferences(folder, broken=False):
    columns = {
        "prompt": [text + " " for text in sentences(12, 3)],
        "chosen": sentences(12, 3, seed=1),
        "rejected": sentences(12, 3, seed=2),
    }
    return trl.DPOTrainer(
        make_llama(broken),
        ref_model=make_llama(),
        args=trl.DPOConfig(folder, **SETTINGS),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=make_tokenizer(),
    )


def weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu()


def update(trainer):
    before = weights(trainer)
    trainer.train()
    return weights(trainer) - before


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry]


def assert_alike(half, full):
    assert 0 < (half - full).norm() < 0.02 * full.norm()


@pytest.mark.parametrize("broken", [False, True], ids=["retried", "healed"])
@pytest.mark.parametrize(
    ("make", "metric"), [(supervised, "entropy"), (preferences, "logps/chosen")], ids=["sft", "dpo"]
)
def test_a_run_has_float32s_update_and_metrics(make, metric, broken, tmp_path):
    full = make(tmp_path, broken)
    expected = update(full)
    half = prepare(make(tmp_path, broken), rule=ALWAYS_RETRIED, heal=True)
    with messages.recorded() as caught:
        actual = update(half)
    assert_alike(actual, expected)
    assert len(messages.of_steps(caught)) == int(broken)

    status = half.accelerator.scaler.status()
    assert (status.applied_steps, status.healed_steps) == (STEPS, int(broken))
    assert broken or status.retried_steps > 0
    assert logged(half, "num_tokens") == logged(full, "num_tokens")
    for name in ("loss", metric):
        assert logged(half, name) == pytest.approx(logged(full, name), rel=5e-3)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("options", [{"retries": 4}, {"heal": True}], ids=["retries", "heal"])
def test_grpo_generates_and_scores_once_for_a_step_that_is_retried(options, accumulation, tmp_path):
    def make(scored):
        def reward(completions, **kwargs):
            scored.append(completions)
            return [float(index) for index in range(len(completions))]

        settings = SETTINGS | {"gradient_accumulation_steps": accumulation}
        return trl.GRPOTrainer(
            make_llama(),
            reward,
            trl.GRPOConfig(tmp_path, num_generations=2, max_completion_length=4, **settings),
            train_dataset=datasets.Dataset.from_dict({"prompt": sentences(8, 3)}),
            processing_class=make_tokenizer(),
        )

    scored_in_full = []
    full = make(scored_in_full)
    expected = update(full)
    scored_in_half = []
    half = prepare(make(scored_in_half), rule=ALWAYS_RETRIED, **options)
    actual = update(half)

    status = half.accelerator.scaler.status()
    assert status.applied_steps == STEPS
    assert status.retried_steps > 0
    assert scored_in_half == scored_in_full
    assert logged(half, "num_tokens") == logged(full, "num_tokens")
    assert_alike(actual, expected)
