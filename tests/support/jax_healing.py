"""Tiny JAX models on which float16 fails if their inputs are large, and ways to watch a heal."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from support import messages


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


X = normal(8, 8)
Y = normal(8, 8, seed=1)
PARAMS = {"up": normal(8, 8, seed=2) * 3, "head": normal(8, 8, seed=3) / 3}


def normalized(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3)


def network(params, x):
    """It is left to autocast. Its first product overflows on inputs of 1e4."""
    return normalized(x @ params["up"]) @ params["head"]


def mse(outputs):
    return jnp.mean((outputs.astype("float32") - Y) ** 2)


def loss_fn(params, x):
    return mse(network(params, x))


class Linen(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(8, dtype=self.dtype, kernel_init=nn.initializers.normal(3))(x)
        x = nn.Dropout(0.25, deterministic=not train)(nn.RMSNorm(dtype=self.dtype)(x))
        return nn.Dense(8, dtype=self.dtype)(x)


def told(function, inputs):
    """The result for each input, and what halfstep warned of."""
    with messages.recorded() as caught:
        results = [function(each) for each in inputs]
    texts = [str(warning.message) for warning in caught]
    return results, [text for text in texts if text.startswith(("Step ", "Evaluation"))]


def assert_close(actual, expected, tolerance=0.02):
    actual, _ = ravel_pytree(actual)
    expected, _ = ravel_pytree(expected)
    assert jnp.linalg.norm(actual - expected) < tolerance * jnp.linalg.norm(expected)
