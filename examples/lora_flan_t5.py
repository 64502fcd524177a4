"""LoRA on flan-t5-small through `transformers.Trainer`: float32, stock float16, and halfstep.

python examples/lora_flan_t5.py [steps] [seed]
"""

import sys
import tempfile

import peft
import torch
import transformers

import halfstep

NAME = "google/flan-t5-small"
WORDS = ["river", "piano", "harbour", "flour", "window", "garden", "letter", "candle"]
WAYS = "float32", "stock float16", "halfstep"


def trainer_for(way: str, folder: str, steps: int, seed: int) -> transformers.Trainer:
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=8))
    pairs = [(f"Swap the words: {a} {b}", f"{b} and {a}") for a in WORDS for b in WORDS if a != b]
    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=3e-3,
        logging_steps=1,
        logging_nan_inf_filter=False,  # Or else the stock run would log a loss of 0.
        save_strategy="no",
        fp16=way == "stock float16",
        seed=seed,
    )
    trainer = transformers.Seq2SeqTrainer(
        model,
        arguments,
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        [tokenizer(source, text_target=target) for source, target in pairs],
    )
    trainer.remove_callback(transformers.ProgressCallback)
    if way == "stock float16":  # On a CPU, Accelerate would quietly use float32.
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler(arguments.device.type)
    if way == "halfstep":
        halfstep.transformers.prepare(trainer, heal=True)  # The one line.
    return trainer


def losses(way: str, steps: int = 12, seed: int = 0) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        (trainer := trainer_for(way, folder, steps, seed)).train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    for way in WAYS:
        print(f"{way:14}", *(f"{loss:.3f}" for loss in losses(way, *map(int, sys.argv[1:]))))
