"""Pretrained models from huggingface.co, on a few sentences, photographs and tones."""

import functools
from collections.abc import Callable

import torch
import transformers
from sklearn.datasets import load_sample_images
from support.zoo.on_torch import TorchEntry, with_lora
from torch import Tensor, nn

SENTENCES = [
    "The river rose overnight, and the lower fields were lost.",
    "translate English to German: The house is wonderful.",
    "She tuned the old piano before the guests arrived.",
    "summarize: It rained all day, so the match was called off.",
    "Prices fell for the third month in a row.",
    "What is the capital of France?",
    "A small boat drifted past the harbour wall.",
    "Add the flour slowly, and stir until smooth.",
]
Batch = dict[str, Tensor]


def load(head: str, name: str) -> Callable[[], nn.Module]:
    cls = getattr(transformers, f"AutoModelFor{head}")
    return lambda: cls.from_pretrained(name, dtype=torch.float32)


def sentences(name: str) -> Callable[[], Batch]:
    tokenizer = functools.cache(lambda: transformers.AutoTokenizer.from_pretrained(name))

    def batch() -> Batch:
        unseen = torch.initial_seed() >= 100
        chosen = SENTENCES[torch.initial_seed() % 4 + 4 * unseen]
        encoded = dict(tokenizer()(chosen, return_tensors="pt"))
        return encoded | {"labels": encoded["input_ids"]}

    return batch


def photographs(size: int, count: int) -> Callable[[], Batch]:
    def batch() -> Batch:
        photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
        corners = torch.randint(200, (count, 2))
        crops = [photos[i % 2, y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]
        pixels = nn.functional.interpolate(torch.stack(crops).permute(0, 3, 1, 2) / 128 - 1, size)
        return {"pixel_values": pixels, "labels": torch.randint(1000, (count,))}

    return batch


def tones() -> Batch:
    wave = (torch.arange(8000.0)[:, None] * torch.rand(5) / 4).sin().sum(1) + torch.randn(8000) / 4
    return {"input_values": (wave / wave.std())[None], "labels": torch.randint(5, 30, (1, 4))}


def text_entry(head: str, name: str, base: torch.dtype | None = None) -> TorchEntry:
    title, plain = name.rpartition("/")[2], load(head, name)
    if base is None:
        return TorchEntry(title, plain, sentences(name))
    title += f", {str(base).removeprefix('torch.')} base, LoRA"
    return TorchEntry(title, lambda: with_lora(plain(), base), sentences(name))


ENTRIES = [
    text_entry("Seq2SeqLM", "google/flan-t5-small"),
    text_entry("Seq2SeqLM", "google/flan-t5-small", torch.float16),
    text_entry("Seq2SeqLM", "google-t5/t5-small"),
    text_entry("CausalLM", "distilbert/distilgpt2"),
    text_entry("CausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16),
    text_entry("MaskedLM", "distilbert/distilbert-base-uncased"),
    TorchEntry("wav2vec2-base-960h", load("CTC", "facebook/wav2vec2-base-960h"), tones),
    TorchEntry("resnet-50", load("ImageClassification", "microsoft/resnet-50"), photographs(64, 2)),
    TorchEntry(
        "dinov2-small",
        load("ImageClassification", "facebook/dinov2-small"),
        lambda: photographs(56, 2)() | {"labels": torch.tensor([0, 1])},
    ),
]
