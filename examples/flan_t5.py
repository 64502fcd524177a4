"""Diagnose and repair flan-t5-small, which gives NaN under float16 autocast, then fine-tune it.

python examples/flan_t5.py [report.html]
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import halfstep

NAME = "google/flan-t5-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("translate English to German: I like to read books.", "Ich lese gern Bücher."),
    ("Answer the question: what is the capital of France?", "Paris"),
    ("summarize: It rained all day, so the match was called off.", "Rain stopped the match."),
]


def encode(tokenizer: Any, pairs: list[tuple[str, str]]) -> Any:
    sources, targets = map(list, zip(*pairs, strict=True))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch.to(DEVICE)


def loss_fn(model: torch.nn.Module, batch: Any) -> torch.Tensor:
    return model(**batch).loss


def tokens(batch: Any) -> torch.Tensor:
    """The model's loss is a mean over these, so each micro-batch is weighted by them."""
    return (batch["labels"] != -100).sum()


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME).to(DEVICE).train()

    start = time.perf_counter()
    report = halfstep.diagnose(model, encode(tokenizer, PAIRS[:2]), loss_fn)
    print(f"{report}\n\n{report.passes} passes in {time.perf_counter() - start:.0f} s\n")
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_text(report.to_html(), encoding="utf-8")

    model = halfstep.repair(model, report)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    trainer = halfstep.torch.Trainer(
        loss_fn, model, optimizer, clip_norm=1.0, retries=4, accumulation_steps=2, weight_fn=tokens
    )
    for step in range(6):
        logs = trainer.step(encode(tokenizer, PAIRS[2:]))
        print(f"step {step}: loss {logs['loss']:.3f} at scale {logs['loss_scale']:g}")
    print(trainer.status())


if __name__ == "__main__":
    main()
