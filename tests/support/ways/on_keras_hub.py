"""The ways in keras-hub's own documentation."""

import copy

import keras
import keras_hub
import numpy as np

from support.ways import Way
from support.ways.on_keras import Functional, loading, saving, under, with_halfstep

IDS = np.random.default_rng(0).integers(1, 50, (2, 8))
X = {"token_ids": IDS, "padding_mask": np.ones((2, 8), bool)}
PROMPT = {"token_ids": IDS, "padding_mask": np.tile(np.arange(8) < 4, (2, 1))}


def with_fixed_weights(model):
    """Initializers with no seed draw from Python's, which other layers advance too."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        gain = 1e5 if "ffw_linear" in weight.path else 1
        weight.assign(np.float32(gain * 0.5 * rng.normal(size=weight.shape)))
    return model


def gemma():
    backbone = keras_hub.models.GemmaBackbone(
        vocabulary_size=50,
        num_layers=1,
        num_query_heads=2,
        num_key_value_heads=1,
        hidden_dim=16,
        intermediate_dim=32,
        head_dim=8,
    )
    return with_fixed_weights(backbone)


def causal_lm(backbone):
    task = keras_hub.models.GemmaCausalLM(backbone=backbone, preprocessor=None)
    task.compile(sampler="greedy")
    return task


class Backbone(Functional):
    layers = ("decoder_block_0", "final_normalization")

    def make(self):
        return gemma()

    def output(self, model):
        return np.float32(keras.ops.convert_to_numpy(model(X)))


class CausalLM(Backbone):
    def make(self):
        return causal_lm(gemma())


class Generating(CausalLM):
    def output(self, model):
        return np.asarray(model.generate(PROMPT, stop_token_ids=None)["token_ids"])[:, 4:]


class Classifier(Backbone):
    """A task with weights of its own, which overflow."""

    layers = ("logits",)

    def make(self):
        backbone = keras_hub.models.DistilBertBackbone(50, 1, 2, 8, 8, max_sequence_length=8)
        task = keras_hub.models.DistilBertTextClassifier(backbone, 2, preprocessor=None)
        with_fixed_weights(task)
        task.output_dense.kernel.assign(task.output_dense.kernel * 1e6)
        return task


BACKBONE = Backbone()
CAUSAL_LM = CausalLM()
CLASSIFIER = Classifier()


def save_preset(model, folder):
    model.save_to_preset(folder / "preset")


def from_preset(model_class, **options):
    """Unless it is given a dtype, keras-hub loads no task that was saved in mixed precision."""

    def load(folder):
        with under("mixed_float16"):
            return model_class.from_preset(str(folder / "preset"), **options)

    return load


def save_lora(model, folder):
    model.backbone.enable_lora(2)
    model.backbone.save_lora_weights(folder / "m.lora.h5")


def load_lora(folder):
    model = CAUSAL_LM.build()
    model.backbone.load_lora_weights(folder / "m.lora.h5")
    return model


def load_task_weights(folder):
    model = CLASSIFIER.build()
    model.load_task_weights(folder / "m.weights.h5")
    return model


def in_a_new_task(model, _):
    return causal_lm(model.backbone)


def quantized(model, _):
    model.quantize("int4")
    return model


def load_in_transformers(folder):
    import torch
    import transformers

    return transformers.AutoModel.from_pretrained(folder / "exported", dtype=torch.float16)


class Exported(Backbone):
    """Its weights fit float16, so Transformers can load them in it."""

    def make(self):
        backbone = gemma()
        block = backbone.get_layer("decoder_block_0")
        block.ffw_linear.kernel.assign(block.ffw_linear.kernel / 10)
        block.gating_ffw_2.kernel.assign(block.gating_ffw_2.kernel * 10)
        return backbone

    def output(self, model):
        if isinstance(model, keras.Model):
            return super().output(model)
        import torch

        with torch.no_grad():
            return model(torch.tensor(IDS)).last_hidden_state.float().numpy()


WAYS = [
    Way("`generate`", Generating(), lambda model, _: model),
    Way("Its backbone, in a new task", CAUSAL_LM, in_a_new_task),
    Way("`copy.deepcopy`", CAUSAL_LM, lambda model, _: copy.deepcopy(model)),
    Way(
        "`quantize`",
        BACKBONE,
        quantized,
        expected=lambda _: BACKBONE.output(quantized(BACKBONE.build("float32"), None)),
    ),
    Way(
        "A `.keras` file",
        CAUSAL_LM,
        saving("m.keras"),
        with_halfstep(loading("m.keras")),
        line=0,
        needs_halfstep=True,
    ),
    Way(
        "A backbone's `save_to_preset`",
        BACKBONE,
        save_preset,
        from_preset(keras_hub.models.Backbone),
        line=0,
    ),
    Way(
        "The same, in shards",
        BACKBONE,
        lambda model, folder: model.save_to_preset(folder / "preset", max_shard_size=4e-6),
        from_preset(keras_hub.models.Backbone),
        line=0,
    ),
    Way(
        "The same, loaded as a task",
        CAUSAL_LM,
        lambda model, folder: save_preset(model.backbone, folder),
        from_preset(keras_hub.models.CausalLM, preprocessor=None),
        line=0,
    ),
    Way(
        "A task's `save_to_preset`",
        CAUSAL_LM,
        save_preset,
        from_preset(keras_hub.models.CausalLM, dtype="mixed_float16"),
        line=0,
    ),
    Way(
        "The same, with weights of its own",
        CLASSIFIER,
        save_preset,
        from_preset(keras_hub.models.TextClassifier, dtype="mixed_float16"),
        line=0,
    ),
    Way(
        "`save_task_weights`",
        CLASSIFIER,
        lambda model, folder: model.save_task_weights(folder / "m.weights.h5"),
        load_task_weights,
        line=0,
    ),
    Way("`save_lora_weights`", CAUSAL_LM, save_lora, load_lora, line=0),
    Way(
        "`export_to_transformers`",
        Exported(),
        lambda model, folder: model.export_to_transformers(folder / "exported"),
        load_in_transformers,
        line=0,
    ),
]
