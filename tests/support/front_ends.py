"""Every way to train with halfstep, behind one interface, for the contract suite.

To add a front end, write a `Run` for it and list it here.
"""

import importlib

import pytest


class Run:
    """Trains the model of `problem.py`."""

    knows_loss = True  # A non-finite loss leaves the scale alone.
    raises = True  # A stall raises without being asked.

    def __init__(
        self,
        rule=None,
        optimizer="sgd",
        lr=2.0**-4,
        clip=None,
        decay=0.0,
        dtype="float16",
        weight_dtype="float32",
        batchnorm=False,
        dropout=False,
        branches=False,  # The dense layer is a sum of three.
        clamps=False,  # Its output is clamped to the range of its dtype, as Gemma 3's blocks do.
        over_tokens=False,  # The loss is a mean over the weights, not over the rows.
        **options,
    ):
        vars(self).update(locals())
        self.build()

    def build(self):
        """Make the model and the optimizer."""
        raise NotImplementedError

    def step(self, batch):
        """Train on a batch, and return its loss."""
        raise NotImplementedError

    def weights(self):
        """Copies of the kernel and the bias."""
        raise NotImplementedError

    def everything(self):
        """Copies of all weights, statistics, optimizer slots and step counts."""
        raise NotImplementedError

    def status(self):
        raise NotImplementedError

    def batch_of(self, stall):
        """The batch that a `StallError` carries."""
        return stall.batch

    def save(self, folder):
        raise NotImplementedError

    def load(self, folder):
        raise NotImplementedError

    def steps(self, batches):
        """Train on each batch, and return the scale after each."""
        return [(self.step(batch), self.status().scale)[1] for batch in batches]


def _entry(name, *marks):
    def make(*args, **kwargs):
        module, cls = name.split(".")
        return getattr(importlib.import_module(f"support.{module}_runs"), cls)(*args, **kwargs)

    return pytest.param(make, id=name, marks=marks)


_ON_JAX = (pytest.mark.keras, pytest.mark.backends("jax"), pytest.mark.costly)

TRAINERS = [
    _entry("jax.Trainer"),
    _entry("keras.FromKeras", *_ON_JAX),
    _entry("torch.Trainer"),
    _entry("torch.FusedTrainer"),
]
# In these, the other library makes the first attempt and steps the optimizer. They have no SAM.
INTEGRATIONS = [_entry("torch_transformers.Prepared"), _entry("torch_lightning.Precision")]
OWN_STEP = [_entry("keras.Prepared", pytest.mark.keras), *TRAINERS]
WHOLE_STEP = [*OWN_STEP, *INTEGRATIONS]
ON_TORCH = [_entry("torch.Trainer"), *INTEGRATIONS]
WITH_ACCUMULATION = [*TRAINERS, *INTEGRATIONS]
WITH_SAM = [*OWN_STEP, _entry("torch.GradScaler"), _entry("torch.FusedGradScaler")]
ALL = [
    *WITH_SAM,
    *INTEGRATIONS,
    _entry("keras.CustomLoop", pytest.mark.keras),
    _entry("jax.Optax"),
    _entry("jax.OptaxStep"),
]
