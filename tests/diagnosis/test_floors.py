"""A floor or an epsilon that is zero in float16: the finding names its layer and the constant."""

import collections

import numpy as np
import pytest
from support import messages

import halfstep

FLOOR = 1e-10
CONFIG = {"least": 1e-10}

POWER = np.random.default_rng(0).random((12, 16), "float32") + 0.5
POWER[-2:] = 0  # Silence.
BANK = np.random.default_rng(1).random((16, 8), "float32")


def torch_model(front):
    import torch
    from torch import nn

    class Log(nn.Module):
        def front(self, x):
            return x.clamp(min=1e-10).log10()

    class Global(nn.Module):
        def front(self, x):
            return (x + FLOOR).log()

    class Setting(nn.Module):
        def front(self, x):
            return x.clamp(min=self.least).log()

    class Division(nn.Module):
        def front(self, x):
            return x / (x.sum(1, keepdim=True) + 1e-10)

    class Rsqrt(nn.Module):
        def front(self, x):
            return x * (x.sum(1, keepdim=True) + 1e-10).rsqrt()

    class Sqrt(nn.Module):
        def front(self, x):
            return (x + 1e-10).sqrt()

    kinds = {kind.__name__: kind for kind in (Log, Global, Setting, Division, Rsqrt, Sqrt)}

    class Mel(kinds[front]):
        def __init__(self):
            super().__init__()
            if front == "Setting":
                self.least = CONFIG["least"]
            if front == "Sqrt":  # Only its gradient fails.
                self.bank = nn.Parameter(torch.tensor(BANK))
            else:
                self.register_buffer("bank", torch.tensor(BANK))

        def forward(self, power):
            return self.front(power @ self.bank)

    torch.manual_seed(0)
    parts = collections.OrderedDict(mel=Mel(), norm=nn.BatchNorm1d(8), head=nn.Linear(8, 1))
    return nn.Sequential(parts)


def torch_loss(model, x):
    return (model(x).float() - 1).square().mean()


@pytest.mark.parametrize("front", ["Log", "Global", "Setting", "Division", "Rsqrt", "Sqrt"])
def test_in_pytorch(front):
    import torch

    report = halfstep.diagnose(torch_model(front), torch.tensor(POWER), torch_loss)
    assert report.culprits == ["mel"]
    assert "1e-10" in report.findings[0].detail

    model = torch_model(front)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    trainer = halfstep.torch.Trainer(torch_loss, model, optimizer, heal=True)
    with messages.recorded() as caught:
        trainer.step(torch.tensor(POWER))
    [message] = messages.of_steps(caught)
    assert " in mel. " in message
    assert "1e-10" in message


@pytest.mark.keras
@pytest.mark.costly
def test_in_keras():
    import keras
    from keras import layers, ops

    class Mel(layers.Layer):
        def call(self, power):
            return ops.log(ops.maximum(ops.matmul(power, ops.cast(BANK, power.dtype)), 1e-10))

    keras.utils.set_random_seed(0)
    half = {"dtype": "mixed_float16"}
    stack = [Mel(name="mel", **half), layers.BatchNormalization(**half), layers.Dense(1, **half)]
    model = keras.Sequential([keras.Input((16,)), *stack])
    model.compile("sgd", "mse")
    report = halfstep.diagnose(model, (POWER, POWER[:, :1]))
    assert report.culprits == ["mel"]
    assert "1e-10" in report.findings[0].detail


def jax_loss(front, dtype="float16"):
    import jax
    import jax.numpy as jnp

    def clipped(x):
        floored = jnp.clip(x, FLOOR)
        return jnp.log10(floored)

    fronts = {
        "maximum": lambda x: jnp.log(jnp.maximum(x, 1e-10)),
        "clip": clipped,
        "sum": lambda x: jnp.log(x + 1e-10),
        "division": lambda x: x / (x.sum(1, keepdims=True) + 1e-10),
        "sqrt": lambda x: jnp.sqrt(x + 1e-10),
        "rsqrt": lambda x: x * jax.lax.rsqrt(x.sum(1, keepdims=True) + 1e-10),
        "lost": lambda x: jnp.log(jnp.maximum(x, FLOOR)),
    }

    def loss(params, power):
        with jax.named_scope("mel"):
            mel = fronts[front](power.astype(dtype) @ params["bank"].astype(dtype))
        return jnp.mean((mel.astype("float32") @ params["head"] - 1) ** 2)

    return loss


JAX_PARAMS = {"bank": BANK, "head": BANK[:8, :1]}


@pytest.mark.parametrize(
    "front",
    [
        "maximum",
        *(
            pytest.param(each, marks=pytest.mark.costly)
            for each in ("clip", "sum", "division", "rsqrt", "sqrt")
        ),
    ],
)
def test_in_jax(front):
    report = halfstep.diagnose(JAX_PARAMS, POWER, jax_loss(front))
    assert all(culprit.startswith("mel/") for culprit in report.culprits)
    assert "1e-10" in report.findings[0].detail
    expected = float(jax_loss(front, "float32")(JAX_PARAMS, POWER))
    repaired = halfstep.repair(jax_loss(front), report)
    assert repaired(JAX_PARAMS, POWER) == pytest.approx(expected, rel=1e-2)


def test_a_floor_that_jax_has_rounded_out_of_sight_is_not_called_a_fault_of_float32():
    report = halfstep.diagnose(JAX_PARAMS, POWER, jax_loss("lost"))
    assert [(each.kind, each.layer) for each in report.findings] == [("no_reference", "mel/max")]
