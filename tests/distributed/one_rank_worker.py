"""One rank of a run with `heal=True`, in which one rank alone is in trouble."""

import datetime
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support.messages import FAILED_DIAGNOSIS
from support.processes import finish
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import halfstep

rank = int(sys.argv[1])
folder = Path(sys.argv[2])
engine, trouble = sys.argv[3:]
timeout = datetime.timedelta(seconds=30)
dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def flat(model):
    tensors = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def plain_loss(model, x):
    return (model(x).float() - 1).square().mean()


def loss_fn(model, x):
    """With "no memory", rank 0 cannot hold the logits of a float32 pass."""
    loss = plain_loss(model, x)
    with torch.no_grad():
        is_float32 = (x[:1, :1] @ x[:1, :1]).dtype == torch.float32
    if trouble == "no memory" and rank == 0 and is_float32:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return loss


batches = torch.randn(3, 2, 16, 8, generator=torch.Generator().manual_seed(0))
batches[1, 0, 0, 0] = torch.nan if trouble == "NaN input" else 1e6

model = make_model()
if engine == "fsdp2":
    model = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
trainer = halfstep.torch.Trainer(loss_fn, model, optimizer, rule=halfstep.Fixed(64), heal=True)
reference = make_model()
reference_optimizer = torch.optim.SGD(reference.parameters(), 0.1)
applied = []
for batch in batches:
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.step(batch[rank])
    for warning in caught:
        text = str(warning.message)
        assert "OutOfMemoryError" in text or not FAILED_DIAGNOSIS.search(text), text
    applied.append(not trainer.status().last_step_skipped)
    if applied[-1]:
        reference_optimizer.zero_grad()
        plain_loss(reference, batch.flatten(0, 1)).backward()
        reference_optimizer.step()

error = (flat(model) - flat(reference)).norm() / (flat(reference) - flat(make_model())).norm()
finish(folder, rank, {"applied": applied, "error": error.item()})
