"""Counts the operations that one clean step with a fused optimizer sends to the device."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import halfstep
from support.torch_device import DEVICE
from support.torch_runs import as_on_a_gpu

_WARM_UP_STEPS = 3
_NO_KERNEL = ("empty", "lift", "promote")


class _Recorder(TorchDispatchMode):
    """Views and allocations launch nothing, and are left out."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        is_on_device = any(tensor.device.type == DEVICE for tensor in tensors)
        if is_on_device and not func.is_view and not name.startswith(_NO_KERNEL):
            self.names.append(name)
        return result


def _loss(model, x):
    return model(x).float().square().mean()


def _model_and_optimizer(layers):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).to(DEVICE)
    return model, torch.optim.Adam(model.parameters(), fused=True)


def _operations_of(step):
    x = torch.ones(4, 8, device=DEVICE)
    with as_on_a_gpu():
        for _ in range(_WARM_UP_STEPS):
            step(x)
        with _Recorder() as recorder:
            step(x)
    return recorder.names


def of_a_loop(scaler=None, layers=4):
    """The operations of the usual loop under autocast. Without a scaler it is unguarded."""
    model, optimizer = _model_and_optimizer(layers)
    scaler = scaler or torch.amp.GradScaler(DEVICE, enabled=False)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = _loss(model, x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return _operations_of(step)


def of_the_trainer(layers=4, **options):
    """The operations of `halfstep.torch.Trainer.step`, on the same model."""
    trainer = halfstep.torch.Trainer(_loss, *_model_and_optimizer(layers), **options)
    names = _operations_of(trainer.step)
    assert trainer.status().skipped_steps == 0
    return names
