"""A small PyTorch model that leaves float16's range in both passes, and its float32 reference."""

import copy

import torch
from torch import nn

from support.torch_products import Products

TINY = 1e-12  # Times the loss. Every gradient then vanishes in float16.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.up = nn.Linear(16, 48)
        self.down = nn.Linear(48, 16)
        self.up.weight.data *= 1e3
        self.down.weight.data *= 1e3

    def forward(self, x):
        normed = self.norm(x)
        attended, _ = self.attention(normed, normed, normed, need_weights=False)
        return x + self.down(self.up(normed + attended).square() / 1e3)


def overflowing():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), Block(), Block(), nn.LayerNorm(16), nn.Linear(16, 2))


def inputs(seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(4, 6, 16, generator=generator, device="cpu")
    return values.to(torch.get_default_device())


def loss_fn(model, x):
    return (model(x).float() - 1).square().mean() * TINY


def gradient_of(model):
    parts = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return torch.cat(parts).cpu().double()


def gradient(model, loss=loss_fn):
    model.zero_grad()
    loss(model, inputs()).backward()
    return gradient_of(model)


def distance(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def in_float32(model):
    """A float32 copy. Make it before the model is repaired."""
    return copy.deepcopy(model).float()


def assert_trains_in_float16(model, reference, loss=loss_fn):
    """Its gradients are the reference's, and all of its products are float16."""
    with Products() as products:
        actual = gradient(model, loss)
    assert distance(actual, gradient(reference)) < 0.01
    assert (products.float16_share, products.host_reads) == (1, 0)


def stored_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())
