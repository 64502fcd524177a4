"""Each way to run a model that overflows float16: its gradient error, and its time on a paper T4.

The error is measured, with LoRA on flan-t5-small. The time is the arithmetic of `benchmarks.paper`.
"""

from collections.abc import Callable

import numpy as np
import torch
import transformers
from support.zoo.on_torch import own_loss, with_lora
from support.zoo.truth import SEEN, UNSEEN
from torch import nn

import halfstep
from benchmarks import paper
from benchmarks.zoo.pretrained import sentences

NAME = "google/flan-t5-small"
SCALE = 1024.0
ENCODE = sentences(NAME)


def batch(seed: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(seed)
    return ENCODE()


def load(dtype: torch.dtype, by_hand: bool = False) -> nn.Module:
    """Given float16, `from_pretrained` keeps the layers that Transformers lists in float32."""
    torch.manual_seed(0)
    loaded = dtype if by_hand else torch.float32
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=loaded)
    torch.manual_seed(0)
    return with_lora(base, None if by_hand else dtype).eval()


def with_plan() -> nn.Module:
    model = load(torch.float16)
    report = halfstep.diagnose(model, map(batch, SEEN), own_loss)
    return halfstep.repair(model, report)


def gradient(model: nn.Module, autocast: torch.dtype | None) -> np.ndarray:
    """On sentences that the diagnosis has not seen."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    parts = []
    for seed in UNSEEN:
        with torch.autocast("cpu", autocast or torch.float16, enabled=autocast is not None):
            loss = own_loss(model, batch(seed))
        parts += torch.autograd.grad(loss.float() * SCALE, trained)
    return torch.cat([part.flatten() for part in parts]).double().numpy()


# How to build each, its autocast, and its case in `paper`.
WAYS: dict[str, tuple[Callable[[], nn.Module], torch.dtype | None, str]] = {
    "float32": (lambda: load(torch.float32), None, "float32"),
    "Stock float16, with a loss scale": (
        lambda: load(torch.float16),
        torch.float16,
        paper.BASELINE,
    ),
    "bfloat16, emulated": (lambda: load(torch.bfloat16), torch.bfloat16, "bfloat16, emulated"),
    "Layers kept in float32 by hand": (
        lambda: load(torch.float16, by_hand=True),
        None,
        "`up_proj` and `down_proj` in float32",
    ),
    "halfstep, with a plan": (with_plan, torch.float16, "`up_proj` and `down_proj` rescaled"),
    "halfstep, with `full_range`": (
        lambda: halfstep.full_range(load(torch.float16)),
        None,
        "`full_range`",
    ),
}


def main() -> None:
    expected = gradient(load(torch.float32), None)
    baseline = paper.on_paper(paper.CASES[paper.BASELINE]).seconds.total()
    print("| Way | Gradient error | Time on a T4, by arithmetic |\n|---|---|---|")
    for name, (build, autocast, case) in WAYS.items():
        error = np.linalg.norm(gradient(build(), autocast) - expected) / np.linalg.norm(expected)
        seconds = paper.on_paper(paper.CASES[case]).seconds.total()
        print(f"| {name} | {error:.1%} | {seconds / baseline:.2f} |", flush=True)


if __name__ == "__main__":
    main()
