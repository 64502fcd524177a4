"""Trainers with steps and losses of their own, under `halfstep.transformers.prepare`."""

import pytest
import torch
import transformers
from support import messages
from support.on_transformers import QUIET, BatchTrainer, make_trainer
from support.tiny_language import make_llama, make_tokenizer, sentences
from torch import nn

from halfstep import Adaptive, Fixed
from halfstep.transformers import prepare

TOO_LARGE = 1e6


class Encoder(nn.Module):
    def __init__(self, normalizes=False):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16) if normalizes else nn.Identity()

    def forward(self, x):
        return self.norm(self.linear(x))


def trainer_of(cls, model, sizes, folder, **settings):
    generator = torch.Generator().manual_seed(0)
    batches = []
    for size in sizes:
        x = torch.randn(8, 16, generator=generator) * size
        batches.append({"x": x, "extras": {"target": torch.randn(16, generator=generator)}})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return make_trainer(cls, model, batches, folder, optimizer, **settings)


def weights(trainer):
    return nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def update(trainer):
    before = weights(trainer)
    trainer.train()
    return weights(trainer) - before


def assert_alike(half, full):
    assert 0 < (half - full).norm() < 0.01 * full.norm()


class Squares(BatchTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        outputs = model(inputs["x"])
        return (outputs * outputs).mean() / 1e5


class Pairwise(BatchTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        outputs = model(inputs["x"])
        return (outputs @ outputs.T).mean() / 1e5


@pytest.mark.parametrize("cls", [Squares, Pairwise])
def test_a_loss_that_would_overflow_float16_is_computed_in_float32(cls, tmp_path):
    """Accelerate autocasts only the model's forward pass, and widens its outputs."""
    sizes = [500.0] * 3
    half = prepare(trainer_of(cls, Encoder(), sizes, tmp_path), rule=Fixed(1024))
    full = trainer_of(cls, Encoder(), sizes, tmp_path)
    assert_alike(update(half), update(full))
    assert half.accelerator.scaler.status().skipped_steps == 0


class Assigns(BatchTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        extras = inputs["extras"]
        extras["target"] = extras["target"] + 1
        return (model(inputs["x"]) - extras["target"]).square().mean()


class Pops(BatchTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        target = inputs.pop("extras").pop("target")
        return (model(inputs["x"]) - target).square().mean()


class PopsWhatItPrepared(Pops):
    def _prepare_inputs(self, inputs):
        prepared = super()._prepare_inputs(inputs)
        return {"x": prepared["x"], "extras": {"target": torch.randn_like(prepared["x"])}}


class DrawsBetweenMicroBatches(BatchTrainer):
    class Draws(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            torch.rand(3)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, callbacks=[self.Draws()], **kwargs)

    def compute_loss(self, model, inputs, *args, **kwargs):
        return (model(inputs["x"]) - torch.randn(16)).square().mean()


@pytest.mark.parametrize("cls", [Assigns, Pops, PopsWhatItPrepared, DrawsBetweenMicroBatches])
def test_a_step_that_is_run_again_gives_the_update_of_a_first_attempt(cls, tmp_path):
    def make():
        sizes = [1.0, 1.0, TOO_LARGE, 1.0, 1.0, 1.0]
        model = Encoder(normalizes=True)
        return trainer_of(cls, model, sizes, tmp_path, gradient_accumulation_steps=2)

    expected = update(make())
    half = prepare(make(), rule=Adaptive(2.0**30), heal=True)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        actual = update(half)
    assert_alike(actual, expected)
    status = half.accelerator.scaler.status()
    assert status.retried_steps > 0
    assert status.healed_steps == 1


def test_a_trainer_that_is_prepared_again_keeps_its_record_of_repairs(tmp_path):
    trainer = trainer_of(Pops, Encoder(normalizes=True), [TOO_LARGE], tmp_path)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        prepare(trainer, rule=Fixed(64), heal=True).train()
    before = trainer.accelerator.scaler.state_dict()
    prepare(trainer, rule=Fixed(64), retries=2)
    assert trainer.accelerator.scaler.status().healed_steps == 1
    assert trainer.accelerator.scaler.state_dict() == before


def test_a_second_run_reports_the_mean_loss_of_its_own_steps(tmp_path):
    def second_loss(trainer):
        trainer.train()
        trainer.train_dataset = [batch | {"x": batch["x"] * 10} for batch in trainer.train_dataset]
        return trainer.train().training_loss

    half = prepare(trainer_of(Pops, Encoder(), [1.0] * 2, tmp_path), rule=Fixed(64))
    full = trainer_of(Pops, Encoder(), [1.0] * 2, tmp_path)
    assert second_loss(half) == pytest.approx(second_loss(full), rel=0.01)


def language_trainer(cls, model, folder, **settings):
    tokenizer = make_tokenizer()
    rows = []
    for text in sentences(16, 6):
        ids = tokenizer(text)["input_ids"]
        rows.append({"input_ids": ids, "labels": ids})
    arguments = transformers.TrainingArguments(folder, num_train_epochs=1, **QUIET, **settings)
    return cls(model, arguments, train_dataset=rows)


def test_a_batch_that_ran_out_of_memory_is_not_run_again(tmp_path):
    def train(change):
        too_many = []

        class Cramped(transformers.Trainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                if len(inputs["labels"]) > 6:
                    too_many.append(len(inputs["labels"]))
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                return super().compute_loss(model, inputs, *args, **kwargs)

        trainer = language_trainer(
            Cramped, make_llama(broken=True), tmp_path, auto_find_batch_size=True, optim="sgd"
        )
        trainer.args.learning_rate = 0.01
        return too_many, update(change(trainer))

    expected_failures, expected = train(lambda trainer: trainer)
    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        failures, actual = train(lambda trainer: prepare(trainer, heal=True))
    assert failures == expected_failures != []
    assert_alike(actual, expected)


def test_a_repair_that_was_taken_back_is_not_saved_with_the_model(tmp_path):
    def saved_config(scale):
        model = make_llama(broken=True)
        trainer = language_trainer(transformers.Trainer, model, tmp_path, max_steps=1)
        with messages.recorded():
            prepare(trainer, rule=Fixed(scale), heal=True).train()
        assert trainer.accelerator.scaler.status().healed_steps == 1
        return model.config.to_dict()

    assert "halfstep_plan" in saved_config(64)
    assert "halfstep_plan" not in saved_config(2.0**40)  # The repaired model overflows too.


def test_training_bfloat16_weights_gives_a_warning_with_the_fix(tmp_path):
    def told(model):
        trainer = language_trainer(transformers.Trainer, model, tmp_path, max_steps=1)
        with messages.recorded() as caught:
            prepare(trainer).train()
        return [str(w.message) for w in caught if "bfloat16" in str(w.message)]

    make_llama().bfloat16().save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    [message] = told(load(tmp_path / "base"))
    assert "float32" in message
    assert told(load(tmp_path / "base", dtype=torch.float32)) == []


@pytest.mark.costly
def test_both_passes_of_a_cached_loss_run_in_float16(tmp_path):
    """GradCache makes its second pass, the one with gradients, inside the backward pass."""
    import datasets
    import sentence_transformers
    from sentence_transformers.sentence_transformer import losses, modules

    llama = make_llama()
    llama.save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    parts = [modules.Transformer(str(tmp_path / "base")), modules.Pooling(llama.config.hidden_size)]
    model = sentence_transformers.SentenceTransformer(modules=parts, device="cpu")
    pairs = {"anchor": sentences(4, 3), "positive": sentences(4, 3, seed=1)}
    trainer = sentence_transformers.SentenceTransformerTrainer(
        model,
        sentence_transformers.SentenceTransformerTrainingArguments(tmp_path, max_steps=1, **QUIET),
        train_dataset=datasets.Dataset.from_dict(pairs),
        loss=losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2),
    )
    passes = set()

    def note(module, inputs, output):
        passes.add((output.requires_grad, output.dtype))

    model[0].auto_model.layers[0].mlp.up_proj.register_forward_hook(note)
    prepare(trainer, rule=Fixed(64)).train()
    assert passes == {(False, torch.float16), (True, torch.float16)}
