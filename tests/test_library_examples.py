"""Runs the examples for other libraries, on small models that really overflow float16."""

import importlib

import numpy as np
import pytest
import torch
from PIL import Image
from support import messages
from support.keras_products import error
from support.tiny_language import make_llama, make_tokenizer, sentences

pytestmark = pytest.mark.costly


def example(name):
    return importlib.import_module(f"examples.{name}")


@pytest.fixture
def language_model(tmp_path):
    folder = tmp_path / "model"
    make_llama(broken=True).half().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def diffusion_model(tmp_path):
    from support.tiny_diffusion import make_pipeline

    make_pipeline().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_qlora_follows_float32_and_its_adapter_carries_the_plan(
    language_model, tmp_path, monkeypatch, capsys
):
    qlora = example("qlora_trl")
    texts = sentences(4, 6)
    trainers = []

    def make_and_keep(*args):
        trainers.append(make(*args))
        return trainers[-1]

    def losses(trainer):
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    make = qlora.make_trainer
    reference = make(language_model, str(tmp_path), texts, torch.float32)
    reference.train()
    monkeypatch.setattr(qlora, "TEXTS", texts)
    monkeypatch.setattr(qlora, "make_trainer", make_and_keep)
    with messages.recorded() as caught:
        qlora.main(language_model, str(tmp_path / "adapter"))
    [message] = messages.of_steps(caught)
    assert message.startswith("Step 1: halfstep repaired")
    assert losses(trainers[0]) == pytest.approx(losses(reference), rel=0.01)
    assert "applied_steps=8, skipped_steps=0" in capsys.readouterr().out
    assert "halfstep_plan" in (tmp_path / "adapter/adapter_config.json").read_text()


def test_a_text_pipeline_gives_float32s_text(language_model, capsys):
    import transformers

    def text_in(dtype):
        pipeline = transformers.pipeline("text-generation", language_model, dtype=dtype)
        return pipeline("d e f", max_new_tokens=12, do_sample=False)[0]["generated_text"]

    expected = text_in(torch.float32)
    assert text_in(torch.float16) != expected
    capsys.readouterr()
    example("text_pipeline").main(language_model, "d e f")
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_an_image_pipeline_gives_float32s_image_in_place_of_a_black_one(diffusion_model, tmp_path):
    import diffusers

    def image_in(dtype):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(diffusion_model, torch_dtype=dtype)
        seeded = torch.Generator().manual_seed(0)
        noise = torch.randn(1, 4, 8, 8, generator=seeded, dtype=torch.float16).to(dtype)
        return np.array(pipeline("d e", num_inference_steps=2, latents=noise).images[0], int)

    assert not image_in(torch.float16).any()
    example("image_pipeline").main(diffusion_model, "d e", str(tmp_path / "image.png"), "2")
    actual = np.array(Image.open(tmp_path / "image.png"), int)
    assert np.abs(actual - image_in(torch.float32)).max() <= 3


def test_diffusers_lora_follows_float32(diffusion_model, tmp_path, capsys):
    import diffusers

    lora = example("diffusers_lora")
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(2, 8, 8, 3))):
        Image.fromarray(pixels.astype("uint8")).save(tmp_path / f"{number}.png")

    def load(dtype):
        return diffusers.StableDiffusionPipeline.from_pretrained(diffusion_model, torch_dtype=dtype)

    def adapter(pipeline):
        weights = [w for name, w in pipeline.unet.named_parameters() if "lora_B" in name]
        return torch.nn.utils.parameters_to_vector(weights).detach().float().cpu()

    assert np.isnan(lora.train(load(torch.float16), tmp_path, "d e", 2)).all()
    reference = load(torch.float32)
    expected = lora.train(reference, tmp_path, "d e", 4)
    lora.main(diffusion_model, str(tmp_path), "d e", str(tmp_path / "lora"), "4")
    printed = capsys.readouterr().out.split("losses:")[1].split()
    assert [float(loss) for loss in printed] == pytest.approx(expected, rel=0.01)
    served = load(torch.float32)
    served.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    assert error(adapter(served), adapter(reference)) < 0.1


@pytest.mark.keras
def test_keras_hub_lora_keeps_its_base_in_float16_and_follows_float32(tmp_path):
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    import keras
    from support.ways import on_keras_hub as hub

    def losses(model):
        rng = np.random.default_rng(0)
        for weight in model.trainable_weights:
            weight.assign(np.float32(0.05 * rng.normal(size=weight.shape)))
        return model.fit(hub.X, np.roll(hub.IDS, -1, 1), epochs=4, verbose=0).history["loss"]

    backbone = hub.gemma()
    for weight in backbone.weights:
        weight.assign(np.clip(weight.numpy(), -6e4, 6e4).astype("float16").astype("float32"))
    backbone.save_to_preset(tmp_path)
    reference = keras_hub.models.CausalLM.from_preset(str(tmp_path), preprocessor=None)
    reference.backbone.enable_lora(rank=4)
    reference.compile(optimizer=keras.optimizers.AdamW(1e-3))

    model = example("keras_hub_lora").load_with_lora(str(tmp_path), preprocessor=None)
    with messages.recorded() as caught:
        actual = losses(model)
    assert "halfstep repaired" in messages.of_steps(caught)[0]
    assert actual == pytest.approx(losses(reference), rel=0.01)
    assert actual[-1] < actual[0]
    assert {weight.dtype for weight in model.trainable_weights} == {"float32"}
    stored = [w for w in model.backbone.weights if not w.trainable]
    assert {keras.backend.standardize_dtype(w.value.dtype) for w in stored} == {"float16"}
