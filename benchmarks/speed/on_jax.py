"""Plain JAX with Optax. The peer is jmp, where it is installed."""

import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import halfstep
from benchmarks.speed.harness import SCALE, Case, Size, Transformer

HAS_JMP = importlib.util.find_spec("jmp") is not None


def device_name() -> str:
    return jax.devices()[0].device_kind


def compiled(function: Callable[[Any, Any], Any], state: Any, argument: Any, weights: int) -> Case:
    """`state = function(state, argument)`, with the state donated."""
    held = [jax.tree.map(jnp.copy, state)]
    start = time.perf_counter()
    executable = jax.jit(function, donate_argnums=0).lower(held[0], argument).compile()
    seconds, memory = time.perf_counter() - start, executable.memory_analysis()

    def run() -> None:
        held[0] = executable(held[0], argument)

    facts = {"compile s": seconds, "temp / weights": memory.temp_size_in_bytes / weights}
    return Case(run, facts=facts, wait=lambda: jax.block_until_ready(held[0]))


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _bare(adam: Any, params: Any, slots: Any, grads: Any) -> Any:
    updates, slots = adam.update(grads, slots, params)
    return optax.apply_updates(params, updates), slots


def _with_jmp(adam: Any, params: Any, slots: Any, fields: Any, grads: Any) -> Any:
    import jmp

    # As an argument, the class cannot be lowered.
    scale = jmp.DynamicLossScale(*fields, min_loss_scale=jnp.float32(1))
    grads = scale.unscale(grads)
    finite = jmp.all_finite(grads)
    new = jmp.select_tree(finite, _bare(adam, params, slots, grads), (params, slots))
    scale = scale.adjust(finite)
    return *new, (scale.loss_scale, scale.counter)


def _jmp_scale() -> Any:
    return jnp.float32(SCALE), jnp.int32(0)


def update(size: Size, peers: bool = True) -> dict[str, Case]:
    params, grads = (list(map(jnp.asarray, size.arrays(spread))) for spread in (1, 0.01))
    adam = optax.adam(1e-3)
    tx = halfstep.jax.loss_scaled(adam, halfstep.Adaptive(SCALE, max_scale=SCALE))
    ours = params, tx.init(params)
    halfstep.jax.scale_loss(1.0, ours[1])
    steps = {
        "bare": (lambda s, g: _bare(adam, *s, g), (params, adam.init(params))),
        "halfstep, tx.step": (lambda s, g: tx.step(g, s[1], s[0]), ours),
    }
    if peers:
        steps["halfstep, tx.update"] = (lambda s, g: _bare(tx, *s, g), ours)
        steps["floor: bare and a read"] = (
            lambda s, g: (*_bare(adam, *s[:2], g), sum(map(jnp.sum, g))),
            (params, adam.init(params), jnp.float32(0)),
        )
    if peers and HAS_JMP:
        steps["jmp"] = (
            lambda s, g: _with_jmp(adam, *s, g),
            (params, adam.init(params), _jmp_scale()),
        )
    return {name: compiled(*step, grads, _bytes(params)) for name, step in steps.items()}


def _initial_weights(shape: Transformer) -> Any:
    keys, width = iter(jax.random.split(jax.random.key(0), 4 * shape.layers + 2)), shape.width

    def matrix(rows: int, columns: int) -> Any:
        return jax.random.normal(next(keys), (rows, columns)) / rows**0.5

    sides = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    blocks = [[matrix(*side) for side in sides] for _ in range(shape.layers)]
    return matrix(shape.vocabulary, width), blocks, matrix(width, shape.vocabulary)


def _logits(params: Any, ids: Any, heads: int, dtype: str) -> Any:
    def normal(x: Any) -> Any:
        return jax.nn.standardize(x.astype("float32")).astype(dtype)

    embedding, blocks, head = jax.tree.map(lambda w: w.astype(dtype), params)
    x = embedding[ids]
    for project, merge, up, down in blocks:
        q, k, v = jnp.split((normal(x) @ project).reshape(*ids.shape, heads, -1), 3, -1)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype("float32") / q.shape[-1] ** 0.5
        attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(dtype), v)
        x += attended.reshape(x.shape) @ merge
        x += jax.nn.gelu(normal(x) @ up) @ down
    return (normal(x) @ head).astype("float32")


def step(shape: Transformer, dtypes: list[str]) -> dict[str, Case]:
    def loss(params: Any, batch: Any, dtype: str = "float16") -> Any:
        logits = _logits(params, batch[0], shape.heads, dtype)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    batch, adam = jax.device_put(shape.data()), optax.adam(1e-5)
    params = _initial_weights(shape)
    state, weights = (params, adam.init(params)), _bytes(params)

    def unguarded(dtype: str) -> Case:
        def function(s: Any, b: Any) -> Any:
            value, grads = jax.value_and_grad(loss)(s[0], b, dtype)
            return *_bare(adam, s[0], s[1], grads), value

        return compiled(function, (*state, jnp.float32(0)), batch, weights)

    def with_jmp(s: Any, b: Any) -> Any:
        return _with_jmp(adam, *s, jax.grad(lambda p: s[2][0] * loss(p, b))(s[0]))

    def trainer(**options: Any) -> Case:
        start, ours = time.perf_counter(), halfstep.jax.Trainer(loss, params, adam, **options)
        ours.step(batch)
        [executable] = ours._placed.compiled_step().executables.values()
        temp = executable.memory_analysis().temp_size_in_bytes / weights
        facts = {"compile s": time.perf_counter() - start, "temp / weights": temp}
        logs = {}
        return Case(
            lambda: logs.update(ours.step(batch)),
            facts=facts,
            wait=lambda: jax.block_until_ready(logs),
        )

    return {
        "unguarded float16": unguarded("float16"),
        **({"jmp": compiled(with_jmp, (*state, _jmp_scale()), batch, weights)} if HAS_JMP else {}),
        "halfstep": trainer(),
        "halfstep, SAM": trainer(sam=halfstep.SAM()),
        **{f"unguarded {dtype}": unguarded(dtype) for dtype in dtypes},
    }
