"""What `heal=True` costs in PyTorch: the share of its checks, the wait for a heal, and memory."""

import argparse
import time
import warnings

import torch
import transformers
from support.torch_device import DEVICE, device_name, wait
from support.zoo.on_torch import own_loss, scaled, with_lora
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import halfstep
from halfstep.step.checking import INTERVAL

STEPS = 2000
VOCABULARY = 1000


def _llama(blocks: int, width: int, broken: bool = False) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=blocks,
        num_attention_heads=4,
    )
    gains = {"layers.1.mlp.gate_proj": 2000.0, "layers.1.mlp.up_proj": 2000.0} if broken else {}
    return scaled(transformers.LlamaForCausalLM(config), gains).to(DEVICE)


def _text(rows: int, length: int) -> dict[str, Tensor]:
    ids = torch.randint(VOCABULARY, (rows, length), device=DEVICE)
    return {"input_ids": ids, "labels": ids}


def _trainer(model: nn.Module, heal: bool) -> halfstep.torch.Trainer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return halfstep.torch.Trainer(own_loss, model, torch.optim.Adam(trained, 1e-5), heal=heal)


def _seconds(trainer: halfstep.torch.Trainer, batch: dict[str, Tensor]) -> float:
    start = time.perf_counter()
    trainer.step(batch)
    wait()
    return time.perf_counter() - start


def checks(width: int) -> None:
    """A check's time is what its step takes beyond the mean of the steps that have none."""
    _seconds(_trainer(_llama(2, width), heal=False), _text(4, 32))
    trainer = _trainer(_llama(2, width), heal=True)
    with warnings.catch_warnings(action="error"):
        times = [_seconds(trainer, _text(4, 32)) for _ in range(STEPS)]
    unchecked = [seconds for number, seconds in enumerate(times) if number % INTERVAL]
    usual = sum(unchecked) / len(unchecked)
    extra = [seconds - usual for seconds in times[::INTERVAL]]
    later = sum(extra[1:]) / len(extra[1:])
    print(f"A step takes {usual * 1e3:.1f} ms. The first check takes {extra[0] / usual:.1f} steps,")
    print(f"and each later one {later / usual:.1f}.")
    print(f"Share of {STEPS:,} steps: {sum(extra) / sum(times):.1%}")


def wait_for_heal(width: int) -> None:
    """The step after a heal is checked, so what that adds counts too."""
    batch = _text(4, 32)
    _seconds(_trainer(_llama(2, width), heal=True), batch)  # It pays for the imports.
    first = _seconds(_trainer(_llama(12, width), heal=False), batch)
    trainer = _trainer(_llama(12, width, broken=True), heal=True)
    with warnings.catch_warnings(action="ignore"):
        heal, checked, usual = (_seconds(trainer, batch) for _ in range(3))
    assert trainer.status().healed_steps == 1
    total = heal + checked - usual
    print(f"The first step takes {first:.2f} s without heal.")
    print(f"A heal takes {total:.1f} s, or {total / first:.0f} first steps.")


def _peak_bytes(trainer: halfstep.torch.Trainer, batch: dict[str, Tensor]) -> int:
    """Beyond what is held before the step."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer.step(batch)
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trainer.step(batch)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def memory(width: int) -> None:
    """LoRA on a float16 base, with a batch so small that the weights are nearly all."""
    print("| Step | Peak, of a float32 copy of the base |\n|---|---|")
    cases = {"Without heal": (False, False), "A check": (True, False), "A heal": (True, True)}
    for name, (heal, broken) in cases.items():
        model = with_lora(_llama(12, width, broken), torch.float16)
        base = sum(4 * weight.numel() for weight in model.parameters() if not weight.requires_grad)
        with warnings.catch_warnings(action="ignore"):
            peak = _peak_bytes(_trainer(model, heal), _text(1, 8))
        print(f"| {name} | {peak / base:.0%} |", flush=True)


if __name__ == "__main__":
    parts = {"checks": checks, "wait": wait_for_heal, "memory": memory}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.healing_on_torch")
    parser.description = __doc__
    parser.add_argument("part", choices=parts)
    parser.add_argument("--width", type=int, default=64)
    arguments = parser.parse_args()
    print(f"On {device_name()}:")
    parts[arguments.part](arguments.width)
