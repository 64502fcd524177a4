"""One rank of the PyTorch tests."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from support import agreement, problem, torch_range
from support.processes import finish
from support.torch_products import Products
from support.torch_runs import loss_fn, make_model, mean_over_tokens
from support.versions import at_least
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep
from halfstep import full_range

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
ENGINES = {"ddp": DistributedDataParallel, "fsdp2": lambda model: fully_shard(model, mesh=mesh)}
if not at_least("torch", "2.7"):
    del ENGINES["fsdp2"]


def whole(model):
    tensors = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [t.detach().numpy().T for t in tensors]


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), problem.LEARNING_RATE, **options)


def with_trainer(engine, scenario):
    model = ENGINES[engine](make_model())
    optimizer = sgd(model, fused=engine == "ddp")
    trainer = halfstep.torch.Trainer(
        loss_fn, model, optimizer, rule=scenario.rule, **scenario.options
    )
    return agreement.play(
        scenario,
        lambda data: trainer.step(agreement.part(data, rank)),
        trainer.status,
        lambda: whole(model),
    )


def with_scaler(engine, scenario, rule=None):
    model = ENGINES[engine](make_model())
    scaler = halfstep.torch.GradScaler("cpu", rule=rule or scenario.rule)
    optimizer = sgd(model)

    def step(data):
        def loss():
            with torch.autocast("cpu", torch.float16):
                return loss_fn(model, agreement.part(data, rank))

        optimizer.zero_grad()
        if "sam" in scenario.options:
            scaler.sam_backward(loss, model, optimizer, scenario.options["sam"])
        else:
            scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()

    return agreement.play(scenario, step, scaler.status, lambda: whole(model))


def without_gradients_on_rank_0():
    weight = torch.nn.Parameter(torch.ones(2))
    scaler, optimizer = (
        halfstep.torch.GradScaler("cpu", rule=agreement.RULE),
        torch.optim.SGD([weight], 1.0),
    )
    for size in (float("inf"), 1.0):
        optimizer.zero_grad()
        if rank == 1:
            scaler.scale(weight.sum() * size).backward()
        scaler.step(optimizer)
        scaler.update()
    return [scaler.get_scale(), scaler.status().skipped_steps, weight[0].item()]


class AllReduces(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "allreduce" in str(func) or "all_reduce" in str(func):
            self.sizes.append(args[0][0].numel() if isinstance(args[0], list) else args[0].numel())
        return func(*args, **(kwargs or {}))


def deep(engine, **options):
    """A model whose every tensor is really split, against the same model on one rank."""

    def train(wrap, split, group):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(6))))
        trainer = halfstep.torch.Trainer(
            loss_fn,
            model,
            sgd(model),
            clip_norm=0.5,
            dtype=torch.float32,
            process_group=group,
            **options,
        )
        syncs = []
        if isinstance(model, DistributedDataParallel):
            model.register_comm_hook(
                None, lambda _, bucket: syncs.append(1) or allreduce_hook(None, bucket)
            )
        with AllReduces() as seen:
            trainer.step(split(problem.batch()))
        return whole(model), seen.sizes.count(1), len(syncs)

    expected, _, _ = train(lambda model: model, lambda data: data, alone)
    actual, scalars, syncs = train(ENGINES[engine], lambda data: agreement.part(data, rank), None)
    error = max(abs(a - e).max() for a, e in zip(actual, expected, strict=True))
    return {"error": float(error), "scalars": scalars, "syncs": syncs}


def over_tokens(engine):
    """Rank 0 has one micro-batch with nothing in it, and fewer tokens than rank 1."""
    x, y, _ = problem.batch()
    mask = np.float32([0, 0, 1, 0, 1, 1, 1, 1])
    model = ENGINES[engine](make_model())
    options = {"accumulation_steps": 2, "weight_fn": lambda data: data[2].sum()}
    trainer = halfstep.torch.Trainer(
        mean_over_tokens, model, sgd(model), rule=agreement.RULE, **options
    )
    trainer.step([part[4 * rank : 4 * rank + 4] for part in (x, y, mask)])
    expected = problem.train([(x, y, mask * 8 / 5)])
    return float(max(abs(a - e).max() for a, e in zip(whole(model), expected, strict=True)))


def uneven():
    """Under DDP's `join`, with an overflow after rank 0 has run out of batches."""
    model = DistributedDataParallel(make_model())
    trainer = halfstep.torch.Trainer(loss_fn, model, sgd(model), rule=agreement.RULE)
    with model.join():
        for size in [1, 1, 2.0**30, 1][: 1 + 3 * rank]:
            trainer.step(problem.batch(size=size))
    status = trainer.status()
    return [status.scale, status.applied_steps, status.skipped_steps, whole(model)[1].item()]


def rescaled(engine, treated_first):
    """The distance of the gradient from that of float32 on one rank, and the share in float16."""
    model = full_range(torch_range.overflowing()) if treated_first else torch_range.overflowing()
    for block in model[1:3] if engine == "fsdp2" else ():
        fully_shard(block, mesh=mesh)
    model = ENGINES[engine](model)
    if not treated_first:
        full_range(model)
    with Products() as products:
        torch_range.loss_fn(model, torch_range.inputs().chunk(2)[rank]).backward()
    gradients = [weight.grad for weight in model.parameters()]
    parts = [each.full_tensor() if isinstance(each, DTensor) else each for each in gradients]
    actual = torch.cat([part.flatten() for part in parts])
    expected = torch_range.gradient(torch_range.overflowing())
    return [torch_range.distance(actual, expected), products.float16_share]


def rescaled_on_a_frozen_base(engine):
    """The distance of the input's gradient from float32's, in a second step."""
    model = torch_range.overflowing()
    for block in model[1:3]:
        block.half().requires_grad_(False)
    reference = torch_range.in_float32(model)
    for block in model[1:3] if engine == "fsdp2" else ():
        fully_shard(block, mesh=mesh)
    gradients = []
    for each in (reference, *[ENGINES[engine](full_range(model))] * 2):
        x = torch_range.inputs().requires_grad_()
        torch_range.loss_fn(each, x).backward()
        gradients.append(x.grad)
    return torch_range.distance(gradients[-1], gradients[0])


def collective_into_a_buffer():
    class Exchange(torch.nn.Module):
        def forward(self, x):
            dist.all_to_all_single(self.received, x)
            return self.received

    module = Exchange()
    module.register_buffer("received", torch.zeros(2, dtype=torch.float16))
    return full_range(module)(torch.full((2,), rank + 1.0)).tolist()


alone = dist.new_subgroups(1)[0]
results = {"no gradients": without_gradients_on_rank_0()}
for engine in ENGINES:
    for name, scenario in agreement.SCENARIOS.items():
        results[f"trainer {engine} {name}"] = with_trainer(engine, scenario)
    for name in ("skip", "default rule", "sam first", "sam second"):
        results[f"scaler {engine} {name}"] = with_scaler(engine, agreement.SCENARIOS[name])
    at_floor = halfstep.Fixed(256, stall_after=3)
    results[f"scaler {engine} stall"] = with_scaler(engine, agreement.SCENARIOS["stall"], at_floor)
    results[f"rescaled {engine}"] = [rescaled(engine, first) for first in (True, False)]
    results[f"frozen {engine}"] = rescaled_on_a_frozen_base(engine)
    results[f"tokens {engine}"] = over_tokens(engine)
    results[f"deep {engine}"] = deep(engine, accumulation_steps=4)
    results[f"deep sam {engine}"] = deep(engine, sam=halfstep.SAM(1.0, adaptive=True))
results["collective"] = collective_into_a_buffer()
results["uneven"] = uneven()
finish(folder, rank, results)
