"""`halfstep.jax.autocast` beside the same Flax models cast by hand: error, memory and time."""

import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from support import flax_models

import halfstep

WIDTH, SCALE, ROUNDS = 128, 1024.0, 31


def compiled(loss_fn: Callable[..., jax.Array], *args: Any) -> tuple[Any, float]:
    """The scaled gradient, and the shortest of three times to trace and compile it."""
    times = []
    for _ in range(3):
        jax.clear_caches()
        start = time.perf_counter()
        step = jax.jit(jax.grad(lambda *a: loss_fn(*a) * SCALE)).lower(*args).compile()
        times.append(time.perf_counter() - start)
    return step, min(times)


def main() -> None:
    print("| Model | Way | Gradient error | Temporary memory | Step time | Compile time |")
    print("|---" * 6 + "|")
    batch = flax_models.batch(0, rows=32, length=64)
    for cls in flax_models.MODELS:
        args, plain = (
            (cls(WIDTH).init(jax.random.key(0), batch[0]), batch),
            flax_models.loss_of(cls(WIDTH)),
        )
        ways = {
            "by hand": flax_models.loss_of(cls(WIDTH, jnp.float16)),
            "float32": plain,
            "autocast": halfstep.jax.autocast(plain),
        }
        if importlib.util.find_spec("mpx"):
            half, mpx = flax_models.loss_of(cls(WIDTH, None)), importlib.import_module("mpx")
            ways["MPX"] = lambda *a, half=half, mpx=mpx: half(*mpx.cast_to_float16(a))
        steps, times = {}, {name: [] for name in ways}
        for name, loss_fn in ways.items():
            steps[name] = compiled(loss_fn, *args)
        for _ in range(ROUNDS):
            for name in random.sample([*ways], len(ways)):
                start = time.perf_counter()
                jax.block_until_ready(steps[name][0](*args))
                times[name].append(time.perf_counter() - start)
        gradients = {name: ravel_pytree(step(*args))[0] for name, (step, _) in steps.items()}
        memory = {name: s.memory_analysis().temp_size_in_bytes for name, (s, _) in steps.items()}
        for name in ways:
            error = jnp.linalg.norm(gradients[name] - gradients["float32"])
            error /= jnp.linalg.norm(gradients["float32"])
            speed = statistics.median(
                a / b for a, b in zip(times[name], times["by hand"], strict=True)
            )
            ratios = memory[name] / memory["by hand"], speed, steps[name][1] / steps["by hand"][1]
            cells = cls.__name__, name, f"{error:.2%}", *(f"{ratio:.2f}" for ratio in ratios)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
