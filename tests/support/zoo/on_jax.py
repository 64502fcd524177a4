"""Small JAX models, which are cast by hand, so that their float16 owes nothing to halfstep."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import halfstep
from support import flax_models
from support.zoo.truth import Entry


class Function(NamedTuple):
    params: Any
    loss_fn: Callable[..., jax.Array]


class JaxEntry(Entry):
    """`make(dtype)` gives the parameters and the loss. `diagnose` sees those for `given`."""

    def __init__(
        self, name: str, make: Callable[[Any], Function], given: Any = jnp.float16
    ) -> None:
        super().__init__(f"JAX: {name}", lambda: make(jnp.float16), flax_models.batch)
        self._make, self._given = make, given

    def reference(self) -> Function:
        return self._make(jnp.float32)

    def given(self) -> Function:
        """The model as halfstep is shown it."""
        return self._make(self._given)

    def gradient(self, model: Function, batch: Any, scale: float | None) -> np.ndarray:
        factor = jnp.float32(scale or 1)
        return np.asarray(
            ravel_pytree(_gradient(model.loss_fn)(model.params, batch, factor))[0] / factor
        )

    def diagnose(self, model: Function, batches: Any) -> halfstep.Report:
        params, loss_fn = self.given()
        return halfstep.diagnose(params, batches, loss_fn)

    def full_range(self, model: Function) -> Function:
        return Function(model.params, halfstep.full_range(self.given().loss_fn))

    def repair(self, model: Function, report: halfstep.Report) -> Function:
        return Function(model.params, halfstep.repair(self.given().loss_fn, report))


@functools.cache
def _gradient(loss_fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    return eqx.filter_jit(
        eqx.filter_grad(lambda params, batch, scale: loss_fn(params, batch) * scale)
    )


def linen(cls: type[nn.Module], gains: dict[str, float] | None = None) -> Callable[[Any], Function]:
    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * (gains or {}).get(
            jax.tree_util.keystr(path[1:], simple=True, separator="/"), 1
        )

    def make(dtype: Any) -> Function:
        params = cls(16).init(jax.random.key(0), flax_models.batch(0)[0])
        return Function(jax.tree.map_with_path(scaled, params), flax_models.loss_of(cls(16, dtype)))

    return make


def scanned(dtype: Any) -> Function:
    """Stacked layers, of which the third is too large."""
    stack = (
        jax.random.orthogonal(jax.random.key(0), 32, (4,))
        * jnp.array([1, 1, 1e5, 1e-5])[:, None, None]
    )

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        layer = jax.checkpoint(lambda x, w: (x @ w.astype(dtype), None))
        out = jax.lax.scan(layer, batch[0].astype(dtype), params["layers"])[0]
        return jnp.mean((out.astype(jnp.float32) - 1) ** 2)

    return Function({"layers": stack}, loss_fn)


def perceptron(dtype: Any) -> Function:
    model = eqx.nn.MLP(32, 1, 16, 2, jax.nn.silu, key=jax.random.key(0))
    large = [
        layer.weight * gain for layer, gain in zip(model.layers, (1e3, 1e3, 1e-3), strict=True)
    ]

    def loss_fn(model: Any, batch: Any) -> jax.Array:
        model = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, model)
        return jnp.mean(
            (jax.vmap(model)(batch[0][:, 0].astype(dtype)).astype(jnp.float32) / 100) ** 2
        )

    return Function(
        eqx.tree_at(lambda m: [layer.weight for layer in m.layers], model, large), loss_fn
    )


LARGE = {"Block_1/Dense_0/kernel": 300, "Block_1/Dense_1/kernel": 300}

ENTRIES = [
    JaxEntry("Flax transformer", linen(flax_models.Transformer)),
    JaxEntry("Flax convolutions, in float32", linen(flax_models.Convolutional), jnp.float32),
    JaxEntry("Flax LSTM, in float32", linen(flax_models.Recurrent), jnp.float32),
    JaxEntry("Flax transformer, large feed-forward", linen(flax_models.Transformer, LARGE)),
    JaxEntry("the same, in float32", linen(flax_models.Transformer, LARGE), jnp.float32),
    JaxEntry("scan over layers", scanned),
    JaxEntry("Equinox perceptron, in float32", perceptron, jnp.float32),
]
