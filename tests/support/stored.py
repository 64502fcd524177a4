"""The runs behind the files in tests/fixtures, and the script that writes them.

`python -m support.stored VERSION FOLDER`, run in tests/ against the release that brought a version,
writes its files. It uses public names only. A file is never written again once its release is out.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

import halfstep
from support import problem

FIXTURES = Path(__file__).parents[1] / "fixtures"
RULE = halfstep.Backoff(256, growth_interval=7, stall_after=3)
BATCHES = [problem.batch(0), problem.batch(1, 2.0**30), problem.batch(2)]  # The second overflows.
APPLIED = BATCHES[::2]
TO_HEAL = [problem.batch(0), problem.bad_batch(), problem.large(1)]  # Applied, skipped, healed.
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
GAINS = 300, 300, 1e-5  # Of three layers in a row, so that the second overflows.


def torch_trainer(**options):
    import torch

    from support.torch_runs import loss_fn, make_model

    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), problem.LEARNING_RATE)
    return halfstep.torch.Trainer(loss_fn, model, optimizer, rule=RULE, **options)


def jax_trainer(**options):
    import jax
    import jax.numpy as jnp
    import optax

    from support.jax_runs import initial_params, loss_fn

    def loss(params, batch, state, key):
        return loss_fn(params, batch, state)

    optimizer = optax.sgd(problem.LEARNING_RATE, 0.0)
    extras = {"state": jnp.zeros(4), "key": jax.random.key(1)}
    return halfstep.jax.Trainer(loss, initial_params(), optimizer, rule=RULE, **extras, **options)


def keras_model(**options):
    import keras

    from support.keras_runs import make_model

    model = make_model()
    model.compile(keras.optimizers.SGD(problem.LEARNING_RATE), "mse")
    return halfstep.keras.prepare(model, rule=RULE, **options)


def keras_block():
    """A layer that makes its own sublayers, so that its config says nothing of their dtypes."""
    import keras

    @keras.saving.register_keras_serializable("stored")
    class Block(keras.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            starts = (keras.initializers.Identity(gain) for gain in GAINS)
            self.parts = [
                keras.layers.Dense(4, None, False, start, name=f"part{i}", dtype="mixed_float16")
                for i, start in enumerate(starts)
            ]

        def build(self, shape):
            for part in self.parts:
                part.build(shape)

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    return Block(name="block", dtype="mixed_float16")


def diagnosed_module():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in GAINS))
    for layer, gain in zip(model, GAINS, strict=True):
        layer.weight.data = torch.eye(4) * gain
    report = halfstep.diagnose(model, torch.tensor(X), lambda m, x: m(x).float().square().mean())
    return model, report


def trained(trainer, batches=BATCHES):
    for data in batches:
        trainer.step(data)
    return trainer


def write_torch(folder):
    import torch

    from support.torch_runs import GradScaler

    run = trained(GradScaler(RULE))
    (folder / "grad_scaler_v1.pickle").write_bytes(pickle.dumps(run.scaler))
    torch.save(trained(torch_trainer()), folder / "torch_trainer_v1.pickle")
    torch.save(trained(torch_trainer()).state_dict(), folder / "torch_trainer_v1.pt")

    model, report = diagnosed_module()
    torch.save(halfstep.repair(model, report), folder / "repaired_module_v1.pickle")
    values = halfstep.Adaptive(8), RULE, halfstep.Fixed(2), halfstep.SAM(0.1), run.status(), report
    (folder / "values_v1.pickle").write_bytes(pickle.dumps(values))


def write_jax(folder):
    import jax
    import orbax.checkpoint as ocp

    trainer = trained(jax_trainer())
    from_keras = trained(halfstep.jax.Trainer.from_keras(keras_model()))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "jax_trainer_v1", trainer.state_dict())
        checkpointer.save(folder / "keras_trainer_v1", from_keras.state_dict())
    (folder / "opt_state_v1.pickle").write_bytes(pickle.dumps(jax.device_get(trainer.opt_state)))


def write_keras(folder):
    import keras

    model = keras_model()
    for data in BATCHES:
        model.train_on_batch(*data)
    model.save_weights(folder / "prepared_v1.weights.h5")
    (folder / "prepared_v1.pickle").write_bytes(pickle.dumps(model))

    model = keras.Sequential([keras.Input((4,)), keras_block()])
    model.compile("sgd", "mse")
    halfstep.repair(model, halfstep.diagnose(model, (X, X))).save(folder / "repaired_v1.keras")


def write_version_2(folder):
    import orbax.checkpoint as ocp
    import torch
    import transformers

    from support.torch_runs import GradScaler

    scaler = trained(GradScaler(RULE)).scaler
    (folder / "grad_scaler_v2.json").write_text(json.dumps(scaler.state_dict(), indent=2))
    (folder / "report_v2.json").write_text(diagnosed_module()[1].to_json())

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)
    model = halfstep.repair(transformers.GPT2LMHeadModel(config), ["transformer.h.0.mlp.c_proj"])
    model.config.to_json_file(folder / "config_with_plan_v1.json")

    trainer = trained(torch_trainer(heal=True), TO_HEAL)
    saved = {"model": trainer.model.state_dict(), "trainer": trainer.state_dict()}
    torch.save(saved, folder / "torch_trainer_v2.pt")

    with ocp.StandardCheckpointer() as checkpointer:
        trainer = trained(jax_trainer(heal=True), TO_HEAL)
        checkpointer.save(folder / "jax_trainer_v2", trainer.state_dict())

    model = keras_model(heal=True)
    for data in TO_HEAL:
        model.train_on_batch(*data)
    model.save(folder / "healed_v2.keras")
    model.save_weights(folder / "healed_v2.weights.h5")


def write_version_2_pickles(folder):
    import jax
    import torch

    from support.torch_runs import GradScaler

    run = trained(GradScaler(RULE))
    (folder / "grad_scaler_v2.pickle").write_bytes(pickle.dumps(run.scaler))
    healed = trained(torch_trainer(heal=True), TO_HEAL)
    torch.save(healed, folder / "torch_trainer_v2.pickle")

    plugin = halfstep.lightning.Precision(rule=RULE, retries=2, heal=True)
    plugin.connect(_fitting_module(), [], [])
    plugin.load_state_dict(run.scaler.state_dict())
    plugin.teardown()
    (folder / "lightning_plugin_v2.pickle").write_bytes(pickle.dumps(plugin))

    model, report = diagnosed_module()
    torch.save(halfstep.repair(model, report).half(), folder / "repaired_module_v2.pickle")
    values = halfstep.Adaptive(8), RULE, halfstep.Fixed(2), halfstep.SAM(0.1), run.status(), report
    (folder / "values_v2.pickle").write_bytes(pickle.dumps(values))

    opt_state = jax.device_get(trained(jax_trainer()).opt_state)
    (folder / "opt_state_v2.pickle").write_bytes(pickle.dumps(opt_state))

    model = keras_model(heal=True)
    for data in TO_HEAL:
        model.train_on_batch(*data)
    (folder / "healed_v2.pickle").write_bytes(pickle.dumps(model))


def write_rescaled_keras(folder):
    """A block with version 2 of the repaired layer, and a layer with version 1 of a treatment."""
    import keras

    last = keras.layers.Dense(4, None, False, "identity", dtype="float16")
    model = keras.Sequential([keras.Input((4,)), keras_block(), last])
    halfstep.full_range(model).save(folder / "rescaled_v2.keras")


def write_rescaled_torch(folder):
    """Version 3 of the report, version 2 of a plan, and a pickle of a rescaled module."""
    import torch
    import transformers

    model, report = diagnosed_module()
    (folder / "report_v3.json").write_text(report.to_json())
    torch.save(halfstep.repair(model, report).half(), folder / "repaired_module_v3.pickle")

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)
    model = halfstep.full_range(transformers.GPT2LMHeadModel(config))
    model.config.to_json_file(folder / "config_with_plan_v2.json")

    trainer = trained(torch_trainer(heal=True), TO_HEAL)
    saved = {"model": trainer.model.state_dict(), "trainer": trainer.state_dict()}
    torch.save(saved, folder / "torch_trainer_with_plan_v2.pt")


def write_jax_with_plan(folder):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        trainer = trained(jax_trainer(heal=True), TO_HEAL)
        checkpointer.save(folder / "jax_trainer_v3", trainer.state_dict())


def lightning_class():
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            layers = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)]
            self.net = torch.nn.Sequential(*layers)
            for layer in layers[:2]:
                layer.weight.data *= 1000

        def training_step(self, x):
            return self.net(x).float()[:, 0].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Module


def _healed_by_lightning():
    import lightning
    import torch

    plugin = halfstep.lightning.Precision(heal=True)
    trainer = lightning.Trainer(plugins=[plugin], max_steps=1, accelerator="cpu", barebones=True)
    trainer.fit(lightning_class()(), torch.utils.data.DataLoader(X, len(X)))
    return trainer


def write_lightning(folder):
    _healed_by_lightning().save_checkpoint(folder / "lightning_healed_v2.ckpt")


def write_plans_beside_weights(folder):
    import diffusers

    _healed_by_lightning().save_checkpoint(folder / "lightning_weights_v3.ckpt", weights_only=True)
    model = diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2, num_vq_embeddings=2)
    halfstep.repair(model, ["decoder.conv_in"]).to_json_file(folder / "diffusers_config_v3.json")


def _fitting_module():
    import lightning

    module = lightning.LightningModule()
    module.trainer = lightning.Trainer(barebones=True)
    return module


WRITERS = {
    "1": [write_torch, write_jax, write_keras],
    "2": [write_version_2, write_version_2_pickles, write_lightning, write_rescaled_keras],
    "3": [write_rescaled_torch, write_plans_beside_weights, write_jax_with_plan],
}

if __name__ == "__main__":
    version, folder = sys.argv[1:]
    for write in WRITERS[version]:
        write(Path(folder).absolute())
