"""Keras, on the backend in KERAS_BACKEND. The peer is Keras's own `LossScaleOptimizer`."""

import itertools
from typing import Any

import keras
from keras import layers, ops

import halfstep
from benchmarks.speed.harness import SCALE, Case, Size, Transformer

BACKEND = keras.backend.backend()


def device_name() -> str:
    return str(ops.zeros(()).device)


def _update(optimizer: Any, size: Size) -> Case:
    variables = [keras.Variable(a) for a in size.arrays()]
    grads = [ops.convert_to_tensor(a) for a in size.arrays(0.01)]
    optimizer.build(variables)
    optimizer.scale_loss(ops.ones(()))
    if BACKEND == "jax":
        from benchmarks.speed.on_jax import compiled

        def pure(state: Any, grads: Any) -> Any:
            return optimizer.stateless_apply(state[1], grads, state[0])

        state = tuple([v.value for v in vs] for vs in (variables, optimizer.variables))
        return compiled(pure, state, grads, sum(g.nbytes for g in grads))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        graph = tf.function(lambda grads: optimizer.apply(grads, variables))
        return Case(lambda: graph(grads), wait=tf.test.experimental.sync_devices)
    import torch
    from support.torch_device import wait

    own = [g.clone() for g in grads]
    for variable, grad in zip(variables, own, strict=True):
        variable.value.grad = grad
    run = torch.no_grad()(lambda: optimizer.apply(own, variables))
    return Case(run, lambda: (torch._foreach_copy_(own, grads), wait()), wait=wait)


def update(size: Size, peers: bool = True) -> dict[str, Case]:
    adam, rule = keras.optimizers.Adam, halfstep.Adaptive(SCALE, max_scale=SCALE)
    optimizers = {"bare": adam(), "halfstep": halfstep.keras.LossScaleOptimizer(adam(), rule=rule)}
    if peers:
        optimizers["stock"] = keras.optimizers.LossScaleOptimizer(adam(), SCALE)
    return {name: _update(optimizer, size) for name, optimizer in optimizers.items()}


def _transformer(shape: Transformer, dtype: str, scaled: bool = False) -> Any:
    keras.config.set_dtype_policy(dtype if dtype == "float32" else f"mixed_{dtype}")
    ids = keras.Input((shape.tokens,), dtype="int32")
    x = layers.Embedding(shape.vocabulary, shape.width)(ids)
    for _ in range(shape.layers):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(shape.heads, shape.width // shape.heads, dropout=0.1)(
            normal, normal
        )
        hidden = layers.Dense(4 * shape.width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(shape.width)(hidden)
    model = keras.Model(ids, layers.Dense(shape.vocabulary)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
    model.compile(keras.optimizers.Adam(1e-5), loss, auto_scale_loss=scaled)
    keras.config.set_dtype_policy("float32")
    return model


def _step(model: Any, shape: Transformer) -> Case:
    """One call of the function that `fit` calls for each batch."""
    batch = tuple(ops.convert_to_tensor(a, "int32") for a in shape.data())
    model.train_on_batch(*batch)
    batches, logs = itertools.repeat(batch), {}

    def wait() -> None:
        ops.convert_to_numpy(logs["loss"])

    if BACKEND != "jax":
        return Case(lambda: logs.update(model.train_function([batch])), wait=wait)
    groups = model.trainable_variables, model.non_trainable_variables
    groups += model.optimizer.variables, model.metrics_variables
    held = [tuple([v.value for v in group] for group in groups)]

    def run() -> None:
        latest, held[0] = model.train_function(held[0], batches)
        logs.update(latest)

    return Case(run, wait=wait)


def step(shape: Transformer, dtypes: list[str]) -> dict[str, Case]:
    models = {
        "unguarded float16": _transformer(shape, "float16"),
        "stock": _transformer(shape, "float16", scaled=True),
        "halfstep": halfstep.keras.prepare(_transformer(shape, "float16")),
        "halfstep, SAM": halfstep.keras.prepare(_transformer(shape, "float16"), sam=halfstep.SAM()),
        **{f"unguarded {dtype}": _transformer(shape, dtype) for dtype in dtypes},
    }
    return {name: _step(model, shape) for name, model in models.items()}
