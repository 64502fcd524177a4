"""Three Flax models, each of which computes in the `dtype` that it is given, as if cast by hand."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Block(nn.Module):
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        mask, dtype = nn.make_causal_mask(x[..., 0]), self.dtype
        x += nn.MultiHeadAttention(4, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * self.width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
        return x + nn.Dense(self.width, dtype=dtype)(hidden)


class Transformer(nn.Module):
    width: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(self.width, dtype=self.dtype)(x)
        for _ in range(2):
            x = Block(self.width, self.dtype)(x)
        return nn.Dense(10, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x).mean(1))


class Convolutional(nn.Module):
    width: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1, 16, 4)
        for _ in range(3):
            x = nn.Conv(self.width // 4, (3, 3), dtype=self.dtype)(x)
            x = nn.silu(nn.GroupNorm(2, dtype=self.dtype)(x))
        return nn.Dense(10, dtype=self.dtype)(x.mean((1, 2)))


class Recurrent(nn.Module):
    width: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.RNN(nn.OptimizedLSTMCell(self.width, dtype=self.dtype))(x)
        return nn.Dense(10, dtype=self.dtype)(x[:, -1])


MODELS = Transformer, Convolutional, Recurrent


def loss_of(model: nn.Module) -> Callable[..., jax.Array]:
    def loss_fn(params: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = model.apply(params, batch[0]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss_fn


def batch(seed: int, rows: int = 4, length: int = 8) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.split(jax.random.key(seed))
    return jax.random.normal(first, (rows, length, 32)), jax.random.randint(second, (rows,), 0, 10)
