"""A LoRA step on two blocks of Gemma 3 4B, on a paper T4. This is arithmetic, and no measurement.

The step runs on fake tensors, which have shapes and no values. Each kernel is charged the longest
of three times: its arithmetic, the bytes that it reads and writes, and its launch.
"""

import argparse
import collections
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
import transformers
from support.torch_products import multiply_adds
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import halfstep

# A T4 has no units for bfloat16, so at best it multiplies that as fast as float32.
FLOPS = {torch.float16: 65e12, torch.float32: 8.1e12, torch.bfloat16: 8.1e12}
BYTES_PER_SECOND = 320e9
LAUNCH_SECONDS = 5e-6

TOKENS = 2048
GEMMA_3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "num_hidden_layers": 2,
    "vocab_size": 8,  # The embeddings and the head are left out.
    "sliding_window": TOKENS,
}
PLANNED = ("up_proj", "down_proj")

_WITHOUT_KERNEL = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "detach")


class PaperT4(TorchDispatchMode):
    """Adds up the time of each kernel, and follows the memory that the kernels' results take."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = collections.Counter[str]()
        self.kernels = 0
        self.peak_bytes = 0
        self._live_bytes = 0
        self._storages = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        outputs = _tensors_in(result)
        if func.is_view or not outputs:
            return result
        inputs = _tensors_in([args, {key: kwargs[key] for key in kwargs if key != "out"}])
        self._follow(outputs, inputs)
        if name.startswith("new_") or name.endswith("_like"):  # These read only the shape.
            inputs = []
        if name not in _WITHOUT_KERNEL:
            count, operand = multiply_adds(name, args, result)
            arithmetic = 2 * count / FLOPS[operand.dtype] if count else 0.0
            traffic = sum(map(_bytes_touched, inputs + outputs)) / BYTES_PER_SECOND
            self.seconds[name] += max(arithmetic, traffic, LAUNCH_SECONDS)
            self.kernels += 1
        return result

    def _follow(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._storages and id(storage) not in given:
                self._storages.add(storage)
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _free(self, size: int) -> None:
        self._live_bytes -= size


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes_touched(tensor: Tensor) -> int:
    """An expanded tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class Case(NamedTuple):
    """One way to run the step."""

    base_dtype: torch.dtype
    autocast: bool
    prepare: Callable[[nn.Module], nn.Module]


def _planned_paths(model: nn.Module) -> list[str]:
    return [path for path, _ in model.named_modules() if path.endswith(PLANNED)]


def _in_float32(model: nn.Module) -> nn.Module:
    return halfstep.repair(model, _planned_paths(model))


def _rescaled(model: nn.Module) -> nn.Module:
    paths = _planned_paths(model)
    return halfstep.repair(model, halfstep.Report((), paths, rescaled_layers=paths))


BASELINE = "float16, which overflows"
CASES = {
    BASELINE: Case(torch.float16, True, lambda model: model),
    "`up_proj` and `down_proj` rescaled": Case(torch.float16, True, _rescaled),
    "`full_range`": Case(torch.float16, False, halfstep.full_range),
    "`up_proj` and `down_proj` in float32": Case(torch.float16, True, _in_float32),
    "bfloat16, emulated": Case(torch.bfloat16, True, lambda model: model),
    "float32": Case(torch.float32, False, lambda model: model),
}


def build(case: Case, **sizes: int) -> nn.Module:
    """The blocks, with adapters of rank 16 on every linear layer."""
    config = transformers.Gemma3TextConfig(**GEMMA_3_4B | sizes)
    base = transformers.AutoModel.from_config(config, dtype=case.base_dtype)
    adapters = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters, autocast_adapter_dtype=False)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.requires_grad:
                setattr(module, name, nn.Parameter(weight.float()))
    return model


def step(case: Case, model: nn.Module, ids: Tensor) -> None:
    """A forward and a backward pass."""
    masks = dict.fromkeys(["full_attention", "sliding_attention"])  # None means causal.
    narrow = torch.bfloat16 if case.base_dtype == torch.bfloat16 else torch.float16
    with torch.autocast(ids.device.type, narrow, case.autocast):
        hidden = model(ids, attention_mask=masks, use_cache=False).last_hidden_state
    hidden.float().square().mean().backward()
    model.zero_grad()


def _give_fake_tensors(model: nn.Module) -> None:
    """PEFT cannot make its layers of fake tensors, so they are made of meta ones first."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            values = torch.empty(weight.shape, dtype=weight.dtype)
            setattr(module, name, nn.Parameter(values, weight.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def on_paper(case: Case) -> PaperT4:
    """The cost of a step that is not the first."""
    with torch.device("meta"):
        model = build(case)
    with FakeTensorMode(allow_non_fake_inputs=True):
        _give_fake_tensors(model)
        model = case.prepare(model)
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
        step(case, model, ids)
        with PaperT4() as card:
            step(case, model, ids)
    return card


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list the costliest operations")
    args = parser.parse_args()
    cards = {name: on_paper(case) for name, case in CASES.items()}
    print("| Step, by arithmetic | ms | Of float16's | Kernels | Peak activations, MiB |")
    print("|---" * 5 + "|")
    for name, card in cards.items():
        seconds = card.seconds.total()
        ratio = seconds / cards[BASELINE].seconds.total()
        memory = card.peak_bytes / 2**20
        print(f"| {name} | {seconds * 1e3:.0f} | {ratio:.2f} | {card.kernels} | {memory:.0f} |")
    for name, card in cards.items() if args.profile else ():
        costs = [f"{kernel} {cost * 1e3:.1f}" for kernel, cost in card.seconds.most_common(12)]
        print(f"\n{name}: {', '.join(costs)}")


if __name__ == "__main__":
    main()
