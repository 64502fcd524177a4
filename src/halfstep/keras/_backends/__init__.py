"""The few things that `keras.ops` cannot say, by job, for the backend in use."""

import importlib

import keras

from halfstep.keras._backends import base

if keras.backend.backend() not in ("jax", "tensorflow", "torch"):
    raise ImportError(
        f"halfstep.keras cannot train on the {keras.backend.backend()!r} backend. Set "
        "KERAS_BACKEND to jax, tensorflow or torch."
    )

_chosen = importlib.import_module(f"{__name__}.{keras.backend.backend()}")

scalars: base.Scalars = _chosen.Scalars()
control: base.Control = _chosen.Control()
gradients: base.Gradients = _chosen.Gradients()
state: base.ModelState = _chosen.ModelState()
replicas: base.Replicas = _chosen.Replicas()
autodiff: base.Autodiff = _chosen.Autodiff()
products: base.Products = _chosen.Products()
FitAdapter: type[base.FitAdapter] = _chosen.FitAdapter
