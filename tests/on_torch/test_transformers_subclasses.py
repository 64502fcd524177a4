"""Trainers with steps and losses of their own, under `halfstep.transformers.prepare`."""

import math

import pytest
import torch
import transformers
from support import messages
from support.on_transformers import QUIET, BatchTrainer, make_trainer
from support.tiny_language import make_llama, make_tokenizer, sentences
from torch import nn

import halfstep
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
    class OverflowsOutsideTheModel(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            large = torch.full((1, 2), 1e3, device=self.args.device)
            with self.accelerator.autocast():
                product = large @ large.T
            return super().compute_loss(model, inputs, **options) + product.float().sum() / 1e6

    def saved_config(cls):
        model = make_llama(broken=True)
        trainer = language_trainer(cls, model, tmp_path, max_steps=1)
        with messages.recorded():
            prepare(trainer, rule=Fixed(64), heal=True).train()
        assert trainer.accelerator.scaler.status().healed_steps == 1
        return model.config.to_dict()

    assert "halfstep_plan" in saved_config(transformers.Trainer)
    assert "halfstep_plan" not in saved_config(OverflowsOutsideTheModel)


def test_training_bfloat16_weights_gives_a_warning_with_the_fix(tmp_path):
    def told(model):
        trainer = language_trainer(transformers.Trainer, model, tmp_path, max_steps=1)
        with messages.recorded() as caught:
            prepare(trainer).train()
        return [str(w.message) for w in caught if "bfloat16" in str(w.message)]

    make_llama().bfloat16().save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    [message] = told(load(tmp_path / "base", dtype="auto"))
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


class Regresses(BatchTrainer):
    """`seen` holds whatever numbers a test compares besides the weights."""

    seen = ()

    def compute_loss(self, model, inputs, *args, **kwargs):
        return (model(inputs["x"]) - inputs["extras"]["target"]).square().mean()


class PreparesInPlace(Regresses):
    def _prepare_inputs(self, inputs):
        inputs["extras"]["target"] = inputs["extras"]["target"].add_(2) + 3
        return inputs


class NeedsTheCountOfItems(Regresses):
    def _get_num_items_in_batch(self, batches, device):
        return 2 * len(batches)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs) / num_items_in_batch


class GivesTheCountByPosition(NeedsTheCountOfItems):
    def training_step(self, model, inputs, num_items_in_batch):
        loss = self.compute_loss(model, inputs, False, num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class HoldsAModule(Regresses):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.statistics = nn.BatchNorm1d(16)

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.statistics(model(inputs["x"]).detach())
        self.seen = [self.statistics.running_var.sum().item()]
        return super().compute_loss(model, inputs)


class LogsInItsLoss(Regresses):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        entries = []

        class Listens(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, **kwargs):
                if "own" in logs:
                    entries.extend([state.global_step, logs["loss"]])

        self.add_callback(Listens())
        self.entry = {}
        self.entries = lambda: entries

    @property
    def seen(self):
        return self.entries()

    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs)
        self.entry.update(own=1, loss=loss.item())
        self.log(self.entry)
        return loss


class ClipsMoreWeightsThanItTrains(Regresses):
    def __init__(self, model, args, **kwargs):
        args.max_grad_norm = 0.1
        kwargs["optimizers"] = (torch.optim.SGD(model.norm.parameters(), 0.01), None)
        super().__init__(model, args, **kwargs)


@pytest.mark.filterwarnings("ignore:Step [0-9]+. halfstep repaired")
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    "cls",
    [
        PreparesInPlace,
        NeedsTheCountOfItems,
        GivesTheCountByPosition,
        HoldsAModule,
        LogsInItsLoss,
        ClipsMoreWeightsThanItTrains,
    ],
)
def test_a_subclass_that_is_retried_and_repaired_ends_as_in_float32(cls, accumulation, tmp_path):
    def trainer():
        sizes = [1.0, 1.0, TOO_LARGE, 1.0, TOO_LARGE, 1.0]
        model = Encoder(normalizes=True)
        return trainer_of(cls, model, sizes, tmp_path, gradient_accumulation_steps=accumulation)

    half = prepare(trainer(), rule=Adaptive(2.0**26), heal=True)
    full = trainer()
    assert_alike(update(half), update(full))
    assert list(half.seen) == pytest.approx(list(full.seen), rel=0.01)
    status = half.accelerator.scaler.status()
    assert status.retried_steps > 0
    assert (status.healed_steps, status.skipped_steps) == (1, 0)


def test_a_diagnosis_gives_the_loss_its_count_of_items(tmp_path):
    trainer = trainer_of(NeedsTheCountOfItems, Encoder(normalizes=True), [TOO_LARGE], tmp_path)
    assert "linear" in halfstep.diagnose(trainer).float32_layers


@pytest.mark.filterwarnings("ignore:Step [0-9]+. halfstep repaired")
def test_each_new_model_of_a_trainer_is_repaired(tmp_path):
    trainer = trainer_of(Regresses, Encoder(normalizes=True), [TOO_LARGE] * 3, tmp_path)
    trainer.model_init = lambda: Encoder(normalizes=True)
    prepare(trainer, rule=Fixed(64), heal=True)
    trainer.train()
    trainer.train()
    assert trainer.accelerator.scaler.status().healed_steps == 2


def test_nan_that_the_trainer_put_in_the_inputs_is_not_blamed_on_the_data(tmp_path):
    class ComputesATarget(Regresses):
        def _prepare_inputs(self, inputs):
            narrow = inputs["x"].half()[:, :1]
            return {**inputs, "extras": {"target": narrow / narrow}}

    trainer = trainer_of(ComputesATarget, Encoder(normalizes=True), [TOO_LARGE], tmp_path)
    with pytest.warns(RuntimeWarning, match="The trainer made these inputs") as caught:
        prepare(trainer, heal=True).train()
    assert not any("float32 too" in str(warning.message) for warning in caught)


class HasAReference(Regresses):
    def _prepare_inputs(self, inputs):
        return {**inputs, "extras": {"target": self.model(inputs["x"]).detach() + 1}}


class Samples(Regresses):
    def _prepare_inputs(self, inputs):
        torch.multinomial(self.model(inputs["x"]).softmax(1), 1)
        return inputs


@pytest.mark.parametrize("cls", [HasAReference, Samples])
def test_a_model_that_overflows_while_the_trainer_makes_its_inputs_is_healed(cls, tmp_path):
    def make():
        return trainer_of(cls, Encoder(normalizes=True), [TOO_LARGE], tmp_path)

    expected = update(make())
    with pytest.warns(RuntimeWarning, match="Inference: halfstep repaired"):
        actual = update(prepare(make(), heal=True))
    assert_alike(actual, expected)


def test_a_stall_is_diagnosed_on_the_inputs_as_they_were_prepared(tmp_path):
    class Prepares(Pops):
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs(inputs)

    trainer = trainer_of(Prepares, Encoder(normalizes=True), [TOO_LARGE], tmp_path)
    with pytest.raises(halfstep.StallError, match="Forward overflow in linear"):
        prepare(trainer, rule=Adaptive(stall_after=1)).train()


def test_an_evaluation_that_is_not_finite_is_told_of(tmp_path):
    model = make_llama()
    model.model.layers[0].mlp.up_proj.weight.data *= 1e8
    ids = torch.arange(1, 5)
    arguments = transformers.TrainingArguments(tmp_path, **QUIET)
    trainer = transformers.Trainer(model, arguments)
    data = [{"input_ids": ids, "labels": ids}]
    assert math.isfinite(trainer.evaluate(data)["eval_loss"])
    with pytest.warns(RuntimeWarning, match="'eval_loss' is nan. Evaluation runs in float16"):
        prepare(trainer).evaluate(data)
