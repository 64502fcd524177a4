import contextlib
from unittest import mock

import numpy as np
import torch
from torch import nn

import halfstep
from support import problem
from support.front_ends import Run
from support.torch_device import DEVICE

_GENERATORS = [torch] + [torch.get_device_module(DEVICE)] * (DEVICE != "cpu")


def _linear(kernel, bias=None):
    linear = nn.Linear(len(kernel), 1, bias=bias is not None)
    linear.weight.data.copy_(torch.tensor(kernel.T))
    if bias is not None:
        linear.bias.data.copy_(torch.tensor(bias))
    return linear


class Branches(nn.Module):
    """The dense layer as a sum of three, each on its own columns."""

    def __init__(self):
        super().__init__()
        first, second, third = problem.BRANCHES.values()
        self.first = _linear(problem.KERNEL[first])
        self.second = _linear(problem.KERNEL[second])
        self.third = _linear(problem.KERNEL[third], problem.BIAS)

    def forward(self, x):
        total = 0.0
        for name, columns in problem.BRANCHES.items():
            total = total + self.get_submodule(name)(x[:, columns]).float()
        return total


class Clamp(nn.Module):
    def forward(self, x):
        limit = torch.finfo(x.dtype).max
        return x.clamp(-limit, limit)


def make_model(batchnorm=False, dropout=False, branches=False, clamps=False):
    linear = Branches() if branches else _linear(problem.KERNEL, problem.BIAS)
    before = (
        [nn.Identity()]
        + [nn.BatchNorm1d(4, affine=False)] * batchnorm
        + [nn.Dropout(0.5)] * dropout
    )
    return nn.Sequential(*before, linear, *[Clamp()] * clamps)


def loss_fn(model, batch):
    x, y, weight = (torch.as_tensor(part).to(next(model.parameters()).device) for part in batch)
    return (weight * (model(x).float() - y)[:, 0] ** 2).mean()


def mean_over_tokens(model, batch):
    return loss_fn(model, batch) / float(batch[2].mean())


def weights(model):
    return [p.numpy(force=True).T.copy() for p in model.parameters()]


def everything(model, optimizer):
    slots = [slot for state in optimizer.state.values() for slot in state.values()]
    return [t.numpy(force=True).copy() for t in (*model.state_dict().values(), *slots)]


def save_randomness(folder):
    torch.save([generator.get_rng_state() for generator in _GENERATORS], folder / "random.pt")


def load_randomness(folder):
    for generator, state in zip(_GENERATORS, torch.load(folder / "random.pt"), strict=True):
        generator.set_rng_state(state)


class GradScaler(Run):
    fused = False
    knows_loss = property(lambda self: not isinstance(self.rule, halfstep.Backoff))  # As stock.

    def make_model_and_optimizer(self):
        torch.manual_seed(1)
        self.model = make_model(self.batchnorm, self.dropout, self.branches, self.clamps)
        self.model.to(DEVICE, getattr(torch, self.weight_dtype))
        settings = {"lr": self.lr, "weight_decay": self.decay, "fused": self.fused}
        if self.optimizer == "adamw":
            self.inner = torch.optim.AdamW(self.model.parameters(), eps=1e-12, **settings)
        else:
            self.inner = torch.optim.SGD(self.model.parameters(), **settings)

    def build(self):
        self.make_model_and_optimizer()
        self.scaler = halfstep.torch.GradScaler(DEVICE, rule=self.rule or halfstep.Adaptive())

    def step(self, batch):
        def loss():
            with torch.autocast(DEVICE, getattr(torch, self.dtype), self.dtype != "float32"):
                return loss_fn(self.model, batch)

        self.inner.zero_grad()
        if sam := self.options.get("sam"):
            value = self.scaler.sam_backward(loss, self.model, self.inner, sam)
        else:
            self.scaler.scale(value := loss()).backward()
        if self.clip:
            self.scaler.unscale_(self.inner)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.scaler.step(self.inner)
        self.scaler.update()
        return value.item()

    def weights(self):
        return problem.joined(weights(self.model))

    def everything(self):
        return everything(self.model, self.inner)

    def status(self):
        return self.scaler.status()

    def save(self, folder):
        parts = [part.state_dict() for part in (self.model, self.inner, self.scaler)]
        random = [generator.get_rng_state() for generator in _GENERATORS]
        torch.save([random, *parts], folder / "checkpoint.pt")

    def load(self, folder):
        random, *parts = torch.load(folder / "checkpoint.pt", weights_only=True)
        for generator, state in zip(_GENERATORS, random, strict=True):
            generator.set_rng_state(state)
        for part, saved in zip((self.model, self.inner, self.scaler), parts, strict=True):
            part.load_state_dict(saved)


def as_on_a_gpu():
    """Makes halfstep leave scalars in tensors, as it does on any device but the CPU."""
    return mock.patch("halfstep._arrays.torch.read_if_on_host", lambda scalar: scalar)


class FusedGradScaler(GradScaler):
    fused = True
    step = as_on_a_gpu()(GradScaler.step)


class Trainer(GradScaler):
    knows_loss = True

    def build(self):
        self.make_model_and_optimizer()
        self.scaler = halfstep.torch.Trainer(
            mean_over_tokens if self.over_tokens else loss_fn,
            self.model,
            self.inner,
            clip_norm=self.clip,
            rule=self.rule,
            dtype=getattr(torch, self.dtype),
            **self.options,
        )

    def step(self, batch):
        return self.scaler.step(batch)["loss"].item()


class FusedTrainer(Trainer):
    fused = True
    step = as_on_a_gpu()(Trainer.step)


class FrameworkLoop(GradScaler):
    """A loop that another library owns. Each call of `step` or `steps` is one whole run of it."""

    knows_loss = True
    UNUSED_BATCH = problem.bad_batch()

    def train(self, batches, checkpoint=None):
        """Run the loop over the batches, and return each step's loss and the scale after it."""
        raise NotImplementedError

    @property
    def parts(self):
        return self.options.get("accumulation_steps", 1)

    def halfstep_options(self):
        return {name: x for name, x in self.options.items() if name != "accumulation_steps"}

    def micro_batches(self, batches):
        result = []
        for batch in batches:
            for part in zip(*(np.split(array, self.parts) for array in batch), strict=True):
                result.append([torch.tensor(array) for array in part])
        return result

    def loss(self, model, batch):
        """These loops have only float16, so a float32 model turns autocast off itself."""
        in_float32 = torch.autocast(DEVICE, enabled=False)
        with in_float32 if self.dtype == "float32" else contextlib.nullcontext():
            return loss_fn(model, batch)

    def step(self, batch):
        losses, _ = self.train([batch])
        return losses[0]

    def steps(self, batches):
        _, scales = self.train(batches)
        return scales
