"""QLoRA with TRL in float16, on a 4-bit base. It needs trl, peft and bitsandbytes.

python examples/qlora_trl.py [model] [folder for the adapter]
"""

import sys

import accelerate
import datasets
import peft
import torch
import transformers
import trl

import halfstep

COLOURS = {"lemon": "yellow", "cherry": "red", "lime": "green", "plum": "purple"}
TEXTS = [f"Colour of a {fruit}? It is {colour}." for fruit, colour in COLOURS.items()]


def make_trainer(
    name: str, folder: str, texts: list[str], dtype: torch.dtype = torch.float16
) -> trl.SFTTrainer:
    transformers.set_seed(0)
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    device = accelerate.PartialState().device  # Under torchrun, each rank's own card.
    base = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, quantization_config=quantization, device_map={"": device}
    )
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    )
    arguments = trl.SFTConfig(
        folder,
        max_steps=8,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        bf16=False,  # TRL's default is bfloat16, which a T4 or a V100 can only emulate.
        report_to=[],
    )
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_dict({"text": texts})
    )
    # TRL casts the adapters of a quantized model to bfloat16, where small updates round away.
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return trainer


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", folder: str = "adapter") -> None:
    trainer = make_trainer(name, folder, TEXTS)
    halfstep.transformers.prepare(trainer, heal=True)  # The one line.
    trainer.train()
    trainer.save_model()
    print(trainer.accelerator.scaler.status())


if __name__ == "__main__":
    main(*sys.argv[1:])
