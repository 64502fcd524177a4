"""What `heal=True` costs in plain JAX: the share of its checks, and the wait for a heal."""

import argparse
import time
import warnings
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from support import flax_models

import halfstep
from halfstep.step.checking import INTERVAL

STEPS = 2000

Clock = Callable[[], float]


class Transformer(nn.Module):
    """The zoo's, with any number of blocks. In float32 it is left to autocast."""

    blocks: int
    width: int
    dtype: jax.typing.DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(self.width, dtype=self.dtype)(x)
        for _ in range(self.blocks):
            x = flax_models.Block(self.width, self.dtype)(x)
        return nn.Dense(10, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x).mean(1))


def _start(model: Transformer, heal: bool) -> halfstep.jax.Trainer:
    x, _ = flax_models.batch(0)
    params = jax.jit(model.init)(jax.random.key(0), x)
    dtype = jnp.float16 if model.dtype == jnp.float32 else None
    loss_fn = flax_models.loss_of(model)
    return halfstep.jax.Trainer(loss_fn, params, optax.adam(1e-4), dtype=dtype, heal=heal)


def _seconds(
    trainer: halfstep.jax.Trainer, batch: tuple[jax.Array, jax.Array], clock: Clock
) -> float:
    start = clock()
    jax.block_until_ready(trainer.step(batch))
    return clock() - start


def checks(dtype: jax.typing.DTypeLike, clock: Clock) -> None:
    """A check's time is what its step takes beyond the mean of the steps that have none."""
    model = Transformer(blocks=2, width=64, dtype=dtype)
    batches = [flax_models.batch(seed, rows=16, length=32) for seed in range(STEPS)]
    first_without = _seconds(_start(model, heal=False), batches[0], clock)
    trainer = _start(model, heal=True)
    with warnings.catch_warnings(action="error"):
        times = [_seconds(trainer, batch, clock) for batch in batches]

    checked = times[INTERVAL::INTERVAL]
    unchecked = [seconds for number, seconds in enumerate(times) if number % INTERVAL]
    usual = sum(unchecked) / len(unchecked)
    one_check = sum(checked) / len(checked) - usual
    all_checks = one_check * STEPS / INTERVAL
    share = all_checks / (all_checks + usual * STEPS)
    compiling = times[0] - first_without - one_check
    print(f"A step takes {usual * 1e3:.1f} ms, and a check {one_check / usual:.1f} steps.")
    print(f"The first step takes {times[0]:.1f} s, and {first_without:.1f} s without heal.")
    print(f"Share of {STEPS:,} steps, compilation aside: {share:.1%}")
    print(f"With the compilation that heal adds: {(all_checks + compiling) / sum(times):.1%}")


def wait(dtype: jax.typing.DTypeLike, clock: Clock) -> None:
    """The second batch does not fit float16. The step after a heal is checked, so it counts too."""
    model = Transformer(blocks=12, width=64, dtype=dtype)
    x, y = flax_models.batch(0, rows=8, length=32)
    first_without = _seconds(_start(model, heal=False), (x, y), clock)
    trainer = _start(model, heal=True)
    first = _seconds(trainer, (x, y), clock)
    with warnings.catch_warnings(action="ignore"):
        heal = sum(_seconds(trainer, (x * 1e5, y), clock) for _ in range(2))
    assert trainer.status().healed_steps == 1
    print(f"The first step takes {first:.1f} s, and {first_without:.1f} s without heal.")
    print(f"A heal takes {heal:.1f} s, and gives {halfstep.plan_of(trainer)}.")
    print(f"That is {heal / first:.1f} first steps, or {heal / first_without:.1f} without heal.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.healing_on_jax", description=__doc__
    )
    parser.add_argument("part", choices=("checks", "wait"))
    parser.add_argument("--by-hand", action="store_true", help="cast in the model, not by autocast")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    part = {"checks": checks, "wait": wait}[arguments.part]
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    part(jnp.float16 if arguments.by_hand else jnp.float32, clock)
