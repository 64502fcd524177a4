"""One process of the Keras tests: a PyTorch rank, or all of TensorFlow's replicas."""

import json
import os
import sys
from pathlib import Path

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
if os.environ["KERAS_BACKEND"] == "tensorflow":
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import keras
import numpy as np
from support import agreement, problem
from support.keras_runs import make_model, values
from support.processes import finish

import halfstep


def compiled(batchnorm=False, **options):
    model = make_model(batchnorm=batchnorm)
    model.compile(keras.optimizers.SGD(problem.LEARNING_RATE), "mse", **options)
    return model


def fit(model, *batches):
    x, y, weight = map(np.concatenate, zip(*batches, strict=True))
    return model.fit(x, y, sample_weight=weight, batch_size=8, shuffle=False, verbose=0).history


def play(model, scenario, fit=fit):
    halfstep.keras.prepare(model, rule=scenario.rule, **scenario.options)
    return agreement.play(
        scenario, lambda data: fit(model, data), model.optimizer.status, model.get_weights
    )


def with_full_range(model, fit=fit):
    """The weights after a batch whose inputs overflow float16."""
    fit(halfstep.full_range(model), problem.large())
    return [weight.tolist() for weight in model.get_weights()]


def on_tensorflow():
    strategy, results = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), {}

    def replicas_agree(model):
        copies = (
            strategy.experimental_local_results(v.value)
            for v in [*model.weights, *model.optimizer.variables]
        )
        return all(np.array_equal(a, b) for a, b in copies)

    def build(**options):
        with strategy.scope():
            return compiled(**options)

    for name in ("skip", "default rule", "stall"):
        results[name] = play(model := build(), agreement.SCENARIOS[name])
        results[f"{name} copies"] = replicas_agree(model)

    results["full_range"] = with_full_range(build(auto_scale_loss=False))

    rule = halfstep.Backoff(256, growth_interval=2)
    model = halfstep.keras.prepare(build(batchnorm=True, metrics=["mae"]), rule=rule)
    clean = halfstep.keras.prepare(build(batchnorm=True, metrics=["mae"]), rule=rule)
    results["histories"] = [
        fit(model, *agreement.CLEAN, agreement.faulty(x=np.inf)),
        fit(clean, *agreement.CLEAN),
    ]
    results["statistics"] = [[w.tolist() for w in values(m.weights)] for m in (model, clean)]
    results["statistics copies"] = replicas_agree(model)

    try:
        halfstep.keras.prepare(build(), retries=1)
    except ValueError as error:
        results["refusal"] = str(error)
    return results


def fit_part(model, data):
    return fit(model, agreement.part(data, rank))


def healed_evaluation(is_split):
    """The loss and the plan after an evaluation in which only the last rows overflow."""
    model = halfstep.keras.prepare(compiled(), heal=True)
    pairs = zip(problem.batch(), problem.large(), strict=True)
    data = tuple(np.concatenate([first[:4], last[4:]]) for first, last in pairs)
    x, y, weight = agreement.part(data, rank) if is_split else data
    loss = model.evaluate(x, y, sample_weight=weight, batch_size=8, verbose=0)
    return loss, len(halfstep.plan_of(model).layers)


def trained_after_one_rank_healed_alone():
    """The weights, if rank 0 has a repair of its own before both get a batch that needs it."""
    model = halfstep.keras.prepare(compiled(), rule=halfstep.Fixed(64), heal=True)
    model.predict_on_batch(problem.batch()[0])
    if rank == 0:
        model.predict_on_batch(problem.large()[0])
    fit_part(model, problem.large())
    return [weight.tolist() for weight in model.get_weights()]


def on_torch():
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    devices, results = keras.distribution.list_devices(), {}
    layout = keras.distribution.LayoutMap(
        keras.distribution.DeviceMesh((1, 2), ["batch", "model"], devices)
    )
    layout[".*kernel"] = ("model", None)
    for kind, distribution in {
        "data": keras.distribution.DataParallel(devices=devices, auto_shard_dataset=False),
        "model": keras.distribution.ModelParallel(layout_map=layout, auto_shard_dataset=False),
    }.items():
        with distribution.scope():
            results[f"{kind} full_range"] = with_full_range(
                compiled(auto_scale_loss=False), fit_part if kind == "data" else fit
            )
            results[f"{kind} evaluation"] = healed_evaluation(is_split=kind == "data")
            if kind == "data":
                results["healed alone"] = trained_after_one_rank_healed_alone()
            for name, scenario in agreement.SCENARIOS.items():
                if "accumulation" not in name:
                    results[f"{kind} {name}"] = play(
                        compiled(), scenario, fit_part if kind == "data" else fit
                    )
    return results


if keras.backend.backend() == "tensorflow":  # Its replicas are all in this process.
    (folder / f"{rank}.json").write_text(json.dumps(on_tensorflow()))
else:
    finish(folder, rank, on_torch())
