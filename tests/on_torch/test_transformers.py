"""`halfstep.transformers.prepare`, beside the same trainer in float32."""

import collections
import math

import peft
import pytest
import torch
import transformers
from support import messages
from support.llama_trainer import llama, rows, trainer_of, weights
from support.versions import needs_a_known_device

import halfstep
from halfstep.transformers import prepare


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    "settings",
    [{}, {"fp16": True}, {"gradient_accumulation_steps": 3}, {"gradient_checkpointing": True}],
    ids=str,
)
def test_it_runs_in_float16_and_takes_float32s_steps(settings, tmp_path):
    full = trainer_of(llama(), tmp_path, optim="sgd", **settings | {"fp16": False})
    start, _ = weights(full), full.train()
    half = prepare(
        trainer_of(llama(), tmp_path, optim="sgd", **settings),
        rule=halfstep.Adaptive(2.0**30),
        retries=4,
    )
    output = half.train()
    assert 1e-5 < (weights(half) - weights(full)).norm() / (weights(full) - start).norm() < 0.01
    for name in ("loss", "grad_norm", "learning_rate"):
        assert logged(half, name) == pytest.approx(logged(full, name), rel=5e-3)
    assert half.accelerator.scaler.status().retried_steps > 0
    assert logged(half, "skipped_steps")[-1] == 0
    assert output.training_loss == pytest.approx(full.state.log_history[-1]["train_loss"], rel=1e-3)


def test_a_run_that_is_all_nan_says_so_and_stalls_with_the_layers_name(tmp_path):
    trainer = prepare(
        trainer_of(llama(broken=True), tmp_path), rule=halfstep.Adaptive(stall_after=3)
    )
    before = weights(trainer)
    with pytest.raises(halfstep.StallError, match=r"(?s)heal=True.*model\.layers\.1\.mlp"):
        trainer.train()
    assert [math.isnan(loss) for loss in logged(trainer, "loss")] == [True, True]
    assert (weights(trainer) == before).all()
    assert trainer.lr_scheduler.last_epoch == 0
    assert halfstep.diagnose(trainer, max_batches=1).culprits == ["model.layers.1.mlp"]


@needs_a_known_device("support in safetensors")
def test_lora_on_a_half_base_heals_resumes_and_saves_its_plan(tmp_path):
    def run(folder, resume=None):
        settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
        trainer = prepare(trainer_of(llama(True, torch.float16), folder, **settings), heal=True)
        with messages.recorded() as caught:
            trainer.train(resume_from_checkpoint=resume)
        return trainer, sum("halfstep repaired" in str(w.message) for w in caught)

    (
        full := trainer_of(
            llama(True, torch.float16).float(), tmp_path, gradient_accumulation_steps=2
        )
    ).train()
    (whole, repairs), (resumed, later_repairs) = (
        run(tmp_path / "a"),
        run(tmp_path / "b", tmp_path / "a/checkpoint-2"),
    )
    assert logged(whole, "loss") == pytest.approx(logged(full, "loss"), rel=5e-3)
    assert (logged(whole, "healed_steps"), repairs, later_repairs) == ([1] * 4, 1, 0)
    assert (weights(resumed) == weights(whole)).all()
    assert math.isfinite(whole.evaluate(rows(4))["eval_loss"])
    loaded = peft.PeftModel.from_pretrained(llama(True).half(), tmp_path / "a/checkpoint-4")
    assert halfstep.repair(loaded)(rows(1)[0]["input_ids"][None]).logits.isfinite().all()


def test_a_subclass_counts_each_batch_once_through_healing_and_diagnosis(tmp_path):
    class Counting(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss = super().compute_loss(model, inputs, **kwargs)
            self.tokens += inputs["input_ids"].numel()
            self.seen["train"]["loss"].append(loss.item())
            return loss

    def run(setup):
        trainer = trainer_of(llama(True), tmp_path, Counting, gradient_accumulation_steps=2)
        trainer.tokens, trainer.seen = 0, {"train": collections.defaultdict(list)}
        setup(trainer)
        trainer.train()
        return trainer.tokens, trainer.state.total_flos, *trainer.seen["train"]["loss"]

    def diagnose_and_heal(trainer):
        assert not halfstep.diagnose(trainer, max_batches=1).ok
        prepare(trainer, heal=True)

    with pytest.warns(RuntimeWarning, match="halfstep repaired"):
        assert run(diagnose_and_heal) == pytest.approx(run(lambda _: None), rel=5e-3)


def test_what_cannot_be_guarded_is_refused(tmp_path):
    class Bypasses(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    with pytest.raises(ValueError, match="weights are float16"):
        prepare(trainer_of(llama().half(), tmp_path)).train()
    with pytest.raises(ValueError, match="was not scaled"):
        prepare(trainer_of(llama(), tmp_path, Bypasses)).train()
    with pytest.raises(ValueError, match="bf16=False"):
        prepare(trainer_of(llama(), tmp_path, bf16=True, use_cpu=True))


def test_bfloat16_from_accelerates_launcher_is_refused_and_the_advice_works(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(ValueError, match=r"Accelerate is set to bf16.*ACCELERATE_MIXED_PRECISION"):
        prepare(trainer_of(llama(), tmp_path, use_cpu=True))

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    model, dtypes = llama(), set()
    model.lm_head.register_forward_hook(lambda module, args, result: dtypes.add(result.dtype))
    prepare(trainer_of(model, tmp_path)).train()
    assert dtypes == {torch.float16}


@pytest.mark.parametrize("setting", ["fp16_full_eval", "bf16_full_eval"])
def test_an_evaluation_that_rounds_the_weights_is_refused(setting, tmp_path):
    with pytest.raises(ValueError, match=f"{setting}=True, which rounds the trained weights"):
        prepare(trainer_of(llama(), tmp_path, use_cpu=True, **{setting: True}))
