"""Plain PyTorch, with fused Adam. The peer is `torch.amp.GradScaler`."""

import copy
import functools
from typing import Any

import torch
from support.torch_device import DEVICE, device_name, wait
from torch import nn

import halfstep
from benchmarks.speed.harness import SCALE, Case, Size, Transformer

__all__ = ["device_name", "repaired_step", "step", "update"]


def update(size: Size, peers: bool = True) -> dict[str, Case]:
    grads = [torch.tensor(a, device=DEVICE) for a in size.arrays(0.01)]

    def case(scaler: Any) -> Case:
        params = [nn.Parameter(torch.tensor(a, device=DEVICE)) for a in size.arrays()]
        for p in params:
            p.grad = torch.empty_like(p)
        adam = torch.optim.Adam(params, fused=True)
        scaler.scale(torch.ones((), device=DEVICE))

        def reset() -> None:  # The kernel unscales the gradients in place.
            torch._foreach_copy_([p.grad for p in params], grads)
            wait()

        return Case(lambda: (scaler.step(adam), scaler.update()), reset, wait=wait)

    rule = halfstep.Adaptive(SCALE, max_scale=SCALE)
    cases = {
        "bare": case(torch.amp.GradScaler(DEVICE, enabled=False)),
        "halfstep": case(halfstep.torch.GradScaler(DEVICE, rule=rule)),
    }
    return cases | ({"stock": case(torch.amp.GradScaler(DEVICE, SCALE))} if peers else {})


def step(shape: Transformer, dtypes: list[str]) -> dict[str, Case]:
    def block() -> nn.Module:
        return nn.TransformerEncoderLayer(
            shape.width,
            shape.heads,
            4 * shape.width,
            0.0,
            "gelu",
            batch_first=True,
            norm_first=True,
        )

    blocks = (block() for _ in range(shape.layers))
    embedding, head = (
        nn.Embedding(shape.vocabulary, shape.width),
        nn.Linear(shape.width, shape.vocabulary),
    )
    original = nn.Sequential(embedding, *blocks, head).to(DEVICE)
    batch = [torch.tensor(a, device=DEVICE) for a in shape.data()]

    def loss(model: nn.Module, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    def fresh() -> tuple[nn.Module, Any]:
        model = copy.deepcopy(original)
        return model, torch.optim.Adam(model.parameters(), 1e-5, fused=True)

    def loop(dtype: str, scaler: Any = None) -> Case:
        (model, adam), scaler = fresh(), scaler or torch.amp.GradScaler(DEVICE, enabled=False)

        def run() -> None:
            adam.zero_grad()
            with torch.autocast(DEVICE, getattr(torch, dtype), dtype != "float32"):
                value = loss(model, batch)
            scaler.scale(value).backward()
            scaler.step(adam)
            scaler.update()

        return Case(run, wait=wait)

    def trainer(**options: Any) -> Case:
        ours = halfstep.torch.Trainer(loss, *fresh(), **options)
        return Case(lambda: ours.step(batch), wait=wait)

    return {
        "unguarded float16": loop("float16"),
        "stock": loop("float16", torch.amp.GradScaler(DEVICE)),
        "halfstep, GradScaler": loop("float16", halfstep.torch.GradScaler(DEVICE)),
        "halfstep": trainer(),
        "halfstep, SAM": trainer(sam=halfstep.SAM()),
        **{f"unguarded {dtype}": loop(dtype) for dtype in dtypes},
    }


def repaired_step() -> dict[str, Case]:
    """The cases of `benchmarks.paper`, in real time. A CPU gets a smaller model."""
    from benchmarks import paper

    is_small = DEVICE == "cpu"
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 32} if is_small else {}
    ids = torch.zeros(1, 128 if is_small else paper.TOKENS, dtype=torch.long, device=DEVICE)
    cases = {}
    for name, case in paper.CASES.items():
        model = case.prepare(paper.build(case, **sizes).to(DEVICE))
        cases[name] = Case(functools.partial(paper.step, case, model, ids), wait=wait)
    return cases
