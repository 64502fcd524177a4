"""A GAN with two optimizers, in float16, on the PyTorch backend. It learns a shifted normal."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import torch
from keras import layers, ops

import halfstep


def network(outputs: int) -> keras.Model:
    hidden = layers.Dense(32, "leaky_relu")
    return keras.Sequential([keras.Input((2,)), hidden, layers.Dense(outputs, dtype="float32")])


class GAN(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.critic, self.generator, self.built = network(1), network(2), True

    def compile(self) -> None:
        super().compile()
        self.d_opt, self.g_opt = (keras.optimizers.Adam(2e-3, 0.5) for _ in range(2))

    def call(self, noise: torch.Tensor) -> torch.Tensor:
        return self.generator(noise)

    def update(self, optimizer: keras.Optimizer, part: keras.Model, loss: torch.Tensor) -> None:
        self.zero_grad()
        optimizer.scale_loss(loss).backward()
        optimizer.apply([v.value.grad for v in part.trainable_weights], part.trainable_weights)

    def train_step(self, real: torch.Tensor) -> dict[str, torch.Tensor]:
        fake = self(torch.randn_like(real))
        d_loss = ops.mean(
            ops.softplus(self.critic(fake.detach())) + ops.softplus(-self.critic(real))
        )
        self.update(self.d_opt, self.critic, d_loss)
        g_loss = ops.mean(ops.softplus(-self.critic(fake)))
        self.update(self.g_opt, self.generator, g_loss)
        return {"d_loss": d_loss.detach(), "g_loss": g_loss.detach()}


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_float16")
    (gan := GAN()).compile()
    halfstep.keras.prepare(gan)  # The one line.
    gan.fit(np.random.default_rng(0).normal(3, 1, (4096, 2)).astype("float32"), epochs=8, verbose=2)
    print(f"The samples' mean, which should be near 3: {gan(torch.randn(999, 2)).mean():.1f}")
