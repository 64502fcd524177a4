"""LoRA with keras-hub on a base that is stored in float16, and so takes half of the usual memory.

python examples/keras_hub_lora.py [preset]

The `mixed_float16` policy would store the frozen base in float32.
"""

import sys
from typing import Any

import keras
import keras_hub

import halfstep

COLOURS = {"lemon": "yellow", "cherry": "red", "lime": "green", "plum": "purple"}
TEXTS = [f"Colour of a {fruit}? It is {colour}." for fruit, colour in COLOURS.items()]


def load_with_lora(preset: str, **options: Any) -> keras_hub.models.CausalLM:
    model = keras_hub.models.CausalLM.from_preset(preset, dtype="float16", **options)
    # A policy sets the dtype only of the weights that are made later, which here are the adapters.
    for layer in layers_in(model.backbone):
        if hasattr(layer, "enable_lora"):
            layer.dtype_policy = "mixed_float16"
    model.backbone.enable_lora(rank=4)
    for weight in model.trainable_weights:  # keras-hub would also train the biases beside them.
        weight.trainable = "lora" in weight.name
    model.compile(optimizer=keras.optimizers.AdamW(1e-3), sampler="greedy")
    return halfstep.keras.prepare(model, heal=True)  # The one line.


def layers_in(model: keras.Model) -> list[keras.Layer]:
    """At any depth. Keras has no public way to list the layers inside a layer."""
    return model._flatten_layers()


def main(preset: str = "gemma3_instruct_270m") -> None:
    model = load_with_lora(preset)
    model.preprocessor.sequence_length = 16
    model.fit(TEXTS, batch_size=2, epochs=4)
    print(model.generate("Colour of a lemon?", max_length=16))
    print(model.optimizer.status())


if __name__ == "__main__":
    main(*sys.argv[1:])
