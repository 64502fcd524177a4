"""`prepare` on a model that has run in bfloat16. These run on the CPU, as a T4 lacks that."""

import copy
import os

import accelerate
import datasets
import peft
import pytest
import torch
import trl
from support.llama_trainer import llama, rows, trainer_of, weights
from support.on_transformers import QUIET
from support.tiny_language import make_llama, make_tokenizer, sentences

import halfstep
from halfstep.transformers import prepare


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
