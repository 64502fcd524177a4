"""`halfstep.transformers.prepare`, beside the same trainer in float32."""

import collections
import copy
import math
import os

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl
from support import messages
from support.on_transformers import QUIET
from support.tiny_language import make_llama, make_tokenizer, sentences
from support.versions import needs_a_known_device
from support.zoo import on_torch as zoo

import halfstep
from halfstep.transformers import prepare


def llama(broken=False, base=None):
    torch.manual_seed(0)
    model = zoo.tiny("LlamaForCausalLM", zoo.GATES if broken else {}, **zoo.CAUSAL)()
    return zoo.with_lora(model, base) if base else model


def rows(count=32):
    ids = torch.randint(3, 20, (count, 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": x, "labels": x.masked_fill(torch.arange(8) > 2 + i % 6, -100)}
        for i, x in enumerate(ids)
    ]


def trainer_of(model, folder, cls=transformers.Trainer, **settings):
    defaults = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        "dataloader_pin_memory": False,
    }
    return cls(
        model, transformers.TrainingArguments(folder, **defaults | settings), train_dataset=rows()
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry]


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])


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


def forget_accelerates_precision():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def short_trainer_of(model, folder, **settings):
    return trainer_of(model, folder, max_steps=2, use_cpu=True, **settings)


def dtypes_in(model):
    """Fills with the dtypes in which one of its layers gives its results."""
    dtypes = set()
    layer = next(m for name, m in model.named_modules() if name.endswith("0.self_attn.o_proj"))
    layer.register_forward_hook(lambda module, args, result: dtypes.add(result.dtype))
    return dtypes


def trained_in_bfloat16(model, folder):
    short_trainer_of(model, folder, bf16=True, learning_rate=0.0).train()
    forget_accelerates_precision()
    return model


def evaluated_in_bfloat16(model, folder):
    short_trainer_of(model, folder, bf16=True).evaluate(rows(4))
    forget_accelerates_precision()
    return model


def prepared_for_bfloat16(model, folder):
    forget_accelerates_precision()
    model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    forget_accelerates_precision()
    return model


def trained_in_float16(model, folder):
    prepare(short_trainer_of(model, folder, learning_rate=0.0)).train()
    return model


def trained_with_healing(model, folder):
    prepare(short_trainer_of(model, folder, learning_rate=0.0), heal=True).train()
    return model


def repaired(model, folder):
    return halfstep.repair(model, ["model.layers.1.mlp"])


def given_lora(model, folder):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


def hooked(model, folder):
    return accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook())


def copied(model, folder):
    return copy.deepcopy(model)


def given_full_range(model, folder):
    return halfstep.full_range(model)


IN_BFLOAT16 = (trained_in_bfloat16, evaluated_in_bfloat16, prepared_for_bfloat16)


@pytest.mark.parametrize(
    "history",
    [
        [trained_in_bfloat16],
        [evaluated_in_bfloat16],
        [prepared_for_bfloat16],
        [evaluated_in_bfloat16, trained_in_bfloat16],
        [evaluated_in_bfloat16, given_lora],
        [evaluated_in_bfloat16, copied],
        [evaluated_in_bfloat16, hooked],
        [hooked, evaluated_in_bfloat16],
        [repaired, evaluated_in_bfloat16],
        [evaluated_in_bfloat16, given_full_range],
        [given_full_range, evaluated_in_bfloat16],
        [trained_in_float16, evaluated_in_bfloat16],
        [evaluated_in_bfloat16, trained_with_healing],
        [trained_with_healing, evaluated_in_bfloat16],
    ],
    ids=lambda history: "-".join(event.__name__ for event in history),
)
def test_a_model_that_has_run_in_bfloat16_trains_like_one_that_has_not(history, tmp_path):
    def run(events):
        model = llama()
        for event in events:
            model = event(model, tmp_path)
        trainer = prepare(short_trainer_of(model, tmp_path))
        dtypes = dtypes_in(model)
        trainer.train()
        return dtypes, weights(trainer)

    expected_dtypes, expected = run([event for event in history if event not in IN_BFLOAT16])
    dtypes, actual = run(history)
    assert dtypes == expected_dtypes
    assert dtypes == {torch.float32 if given_full_range in history else torch.float16}
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_a_bfloat16_model_that_is_put_in_after_prepare_runs_in_float16(method, tmp_path):
    model = evaluated_in_bfloat16(llama(), tmp_path)
    trainer = prepare(short_trainer_of(llama(), tmp_path))
    trainer.model = model
    trainer.model_wrapped = model
    trainer.eval_dataset = rows(4)
    dtypes = dtypes_in(model)
    getattr(trainer, method)()
    assert dtypes == {torch.float16}


def test_prepare_leaves_no_bfloat16_wrapper_on_the_model(tmp_path):
    model = llama()
    forward = model.forward
    prepare(short_trainer_of(evaluated_in_bfloat16(model, tmp_path), tmp_path))
    assert model.forward == forward
    assert "_original_forward" not in vars(model)


def test_prepare_keeps_a_float16_wrapper_on_the_model(tmp_path):
    model = llama()
    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    accelerator.native_amp = True  # Accelerate turns it on only for an accelerator's device.
    accelerator.prepare(model)
    forget_accelerates_precision()
    forward = model.forward
    trainer = prepare(trainer_of(model, tmp_path, max_steps=2))
    dtypes = dtypes_in(model)
    trainer.train()
    assert dtypes == {torch.float16}
    assert model.forward is forward
    assert "_original_forward" in vars(model)


def test_trls_own_forward_outlives_the_bfloat16_autocast_under_it(tmp_path):
    def trainer_for(model, bf16):
        data = datasets.Dataset.from_dict({"text": sentences(8, 6)})
        config = trl.SFTConfig(tmp_path, bf16=bf16, max_steps=2, use_cpu=True, **QUIET)
        return trl.SFTTrainer(
            model, config, train_dataset=data, eval_dataset=data, processing_class=make_tokenizer()
        )

    fresh = prepare(trainer_for(make_llama(), bf16=False))
    fresh.train()
    model = make_llama()
    trainer_for(model, bf16=True).evaluate()
    forget_accelerates_precision()
    trainer = prepare(trainer_for(model, bf16=False))
    dtypes = dtypes_in(model)
    trainer.train()
    trainer.evaluate()
    assert dtypes == {torch.float16}
    assert torch.equal(weights(trainer), weights(fresh))
    dtypes.clear()
    model.generate(rows(1)[0]["input_ids"][None], max_new_tokens=1)
    assert dtypes == {torch.float32}


def test_dpos_reference_model_leaves_bfloat16_too(tmp_path):
    def trainer_for(reference, bf16):
        columns = {
            "prompt": [text + " " for text in sentences(8, 3)],
            "chosen": sentences(8, 3, seed=1),
            "rejected": sentences(8, 3, seed=2),
        }
        return trl.DPOTrainer(
            make_llama(),
            ref_model=reference,
            args=trl.DPOConfig(tmp_path, bf16=bf16, max_steps=1, use_cpu=True, **QUIET),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=make_tokenizer(),
        )

    fresh = make_llama()
    expected = dtypes_in(fresh)
    prepare(trainer_for(fresh, bf16=False)).train()
    reference = make_llama()
    trainer_for(reference, bf16=True)
    forget_accelerates_precision()
    dtypes = dtypes_in(reference)
    prepare(trainer_for(reference, bf16=False)).train()
    assert dtypes == expected
    dtypes.clear()
    reference(rows(1)[0]["input_ids"][None])
    assert dtypes == {torch.float32}
