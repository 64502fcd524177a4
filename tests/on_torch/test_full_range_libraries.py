"""Rescaling with Transformers, PEFT, bitsandbytes, Accelerate and diffusers, against float32."""

import copy
import io

import numpy as np
import pytest
import torch
from support import messages
from support.torch_device import DEVICE
from support.torch_products import Products
from support.torch_range import (
    assert_trains_in_float16,
    distance,
    gradient,
    gradient_of,
    inputs,
    overflowing,
    stored_bytes,
)
from support.versions import COUNTS_STORAGE_USERS, OFFLOADS_ON_A_CPU, needs, needs_a_known_device
from support.zoo import on_torch as zoo
from support.zoo.truth import REPAIRED, UNSEEN

import halfstep
from halfstep import diagnose, full_range, repair

pytestmark = pytest.mark.usefixtures("on_torch_device")


def batch():
    torch.manual_seed(UNSEEN[0])
    return zoo.text()


def language_gradient(model):
    model.train().zero_grad()
    model(**batch()).loss.backward()
    return gradient_of(model)


def gemma():
    torch.manual_seed(0)
    return zoo.with_lora(zoo.gemma_3(), torch.float16)


def llama():
    torch.manual_seed(0)
    return zoo.tiny("LlamaForCausalLM", zoo.GATES, **zoo.CAUSAL)()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_float32s_tokens(cache):
    def generate(model):
        prompt = batch()["input_ids"][2:]
        settings = {"cache_implementation": cache, "disable_compile": True, "do_sample": False}
        return model.eval().generate(prompt, max_new_tokens=6, **settings).tolist()

    expected = generate(gemma().float())
    assert generate(gemma()) != expected
    assert generate(full_range(gemma())) == expected


@COUNTS_STORAGE_USERS
def test_a_cache_that_was_made_in_float16_takes_large_values():
    def logits(model):
        import transformers

        cache = transformers.StaticCache(model.config, 12)
        cache.early_initialization(2, 2, 16, model.dtype, DEVICE)
        with torch.no_grad():
            return model(batch()["input_ids"][2:], past_key_values=cache).logits

    def build():
        torch.manual_seed(0)
        return zoo.tiny("LlamaForCausalLM", {"0.self_attn.v_proj": 5e5}, **zoo.CAUSAL)().half()

    assert distance(logits(full_range(build())), logits(build().float())) < 0.01


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_with_gradient_checkpointing(attention, reentrant):
    model = full_range(gemma())
    model.set_attn_implementation(attention)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with Products() as products:
        actual = language_gradient(model)
    assert distance(actual, language_gradient(gemma().float())) < REPAIRED
    assert products.float16_share > 0.99


@pytest.mark.slow
def test_a_compiled_model_with_adapters():
    def build():
        torch.manual_seed(0)
        settings = zoo.CAUSAL | {"num_hidden_layers": 1, "head_dim": 16}
        return zoo.with_lora(zoo.tiny("Gemma3ForCausalLM", **settings)(), torch.float16)

    torch.compiler.reset()
    compiled = torch.compile(full_range(build()), backend="aot_eager", dynamic=True, fullgraph=True)
    assert distance(language_gradient(compiled), language_gradient(build().float())) < REPAIRED


def test_adapters_that_are_added_afterwards_and_then_merged():
    torch.manual_seed(0)
    model = zoo.with_lora(full_range(zoo.gemma_3().half()), None)
    assert distance(language_gradient(model), language_gradient(gemma().float())) < REPAIRED
    expected = model.eval()(**batch()).logits
    assert distance(model.merge_and_unload()(**batch()).logits, expected) < REPAIRED


@needs("transformers", "5", "its experts are separate linear layers before it")
@needs_a_known_device("a histogram of integers")
def test_a_mixture_of_experts():
    def build():
        torch.manual_seed(0)
        model = zoo.tiny("MixtralForCausalLM", num_local_experts=4, **zoo.CAUSAL)()
        for weight in model.model.layers[1].mlp.experts.parameters():
            weight.data *= 3e3
        return model

    with Products() as products:
        actual = language_gradient(full_range(build()))
    assert distance(actual, language_gradient(build())) < REPAIRED
    assert products.float16_share > 0.99


def dequantized(model):
    """A float32 model with the values of the quantized weights, and the same adapters."""
    from peft.utils.integrations import dequantize_module_weight

    reference = zoo.with_lora(llama(), None)
    for path, layer in reference.named_modules():
        if hasattr(layer, "weight") and not list(layer.children()):
            layer.weight.data = dequantize_module_weight(model.get_submodule(path)).data.float()
    return reference


@pytest.mark.parametrize("bits", [4, 8])
@needs_a_known_device("support in bitsandbytes")
def test_a_quantized_base_stays_quantized_and_multiplies_in_float16(bits):
    model = zoo.with_lora(zoo.quantized(llama(), bits), None)
    expected = language_gradient(dequantized(model))
    before = stored_bytes(model)
    full_range(model)
    with Products() as products:
        actual = language_gradient(model)
    assert distance(actual, expected) < REPAIRED
    assert products.float16_share > 0.99
    assert stored_bytes(model) == before
    assert model.eval()(**batch()).loss.isfinite()


def test_a_subclass_of_a_quantized_layer_keeps_its_own_forward():
    import bitsandbytes

    class Tripled(bitsandbytes.nn.Linear4bit):
        def forward(self, x):
            return super().forward(x) * 3

    layer = Tripled(64, 32, compute_dtype=torch.float16).to(DEVICE)
    x = torch.randn(4, 64)
    expected = layer(x)
    assert distance(full_range(layer)(x), expected) < 0.01


def healthy_4_bit_model(**settings):
    torch.manual_seed(0)
    sizes = zoo.CAUSAL | {"hidden_size": 64, "num_hidden_layers": 1}
    return zoo.quantized(zoo.tiny("LlamaForCausalLM", **sizes)(), 4, **settings)


@pytest.mark.parametrize("storage", [torch.uint8, torch.float16, torch.bfloat16])
@needs_a_known_device("support in bitsandbytes")
def test_a_quantized_model_is_diagnosed_with_no_loss_however_its_codes_are_stored(storage):
    model = healthy_4_bit_model(bnb_4bit_quant_storage=storage)
    ids = batch()["input_ids"]
    before = model(ids).logits
    assert diagnose(model, ids).verdict.startswith("Healthy")
    assert torch.equal(model(ids).logits, before)


@needs("peft", "0.18", "its own DoRA differs between the two storages before it")
@needs_a_known_device("support in bitsandbytes")
def test_dora_unpacks_codes_that_are_stored_as_floats():
    import peft

    def logits(storage):
        model = healthy_4_bit_model(bnb_4bit_quant_storage=storage)
        config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
        return full_range(peft.get_peft_model(model, config))(batch()["input_ids"]).logits

    assert torch.equal(logits(torch.float16), logits(torch.uint8))


@pytest.mark.skipif(DEVICE != "cpu", reason="Only the CPU's kernel has this format")
@pytest.mark.parametrize("nested", [True, False])
def test_weights_that_an_evaluation_has_repacked_for_the_cpu(nested):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    model = healthy_4_bit_model(bnb_4bit_use_double_quant=nested)
    ids = batch()["input_ids"]
    expected = model(ids).logits
    for weight in model.parameters():
        if hasattr(weight, "quant_state"):
            weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    assert distance(full_range(model)(ids).logits, expected) < 0.01


@needs_a_known_device("support in bitsandbytes")
def test_qlora_is_healed_once_and_then_evaluates(tmp_path):
    import transformers

    def run(dtype, heal):
        torch.manual_seed(0)
        model = zoo.with_lora(zoo.quantized(llama(), 4, dtype), None)
        rows = [{"input_ids": row, "labels": row} for row in batch()["input_ids"].cpu()]
        args = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_strategy="no", report_to=[], use_cpu=DEVICE == "cpu"
        )
        trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows)
        if heal:
            halfstep.transformers.prepare(trainer, heal=True)
        with torch.device("cpu"):
            trainer.train()
            return trainer.evaluate()["eval_loss"]

    expected = run(torch.float32, heal=False)
    with messages.recorded() as caught:
        assert run(torch.float16, heal=True) == pytest.approx(expected, abs=0.02)
    [message] = messages.of_steps(caught)
    assert "Rescaled from now on" in message
    assert "100% of the multiply-adds" in message


@needs_a_known_device("support in bitsandbytes")
def test_the_share_counts_quantized_products_that_compute_in_float32():
    torch.manual_seed(0)
    model = zoo.quantized(zoo.tiny("LlamaForCausalLM", **zoo.CAUSAL)(), 4)
    model = zoo.with_lora(model, None)
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = torch.float32
    with Products() as products, torch.autocast(DEVICE, torch.float16), torch.no_grad():
        model(**batch())
    share = diagnose(model, batch(), zoo.own_loss).float16_share
    assert share == pytest.approx(products.float16_share, abs=0.01)


def test_accelerate_prepares_it_and_unwraps_it():
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp16", cpu=DEVICE == "cpu")
    accelerator.native_amp = True
    for prepared in (
        accelerator.prepare(full_range(overflowing())),
        full_range(accelerator.prepare(overflowing())),
    ):
        assert_trains_in_float16(prepared, overflowing())
        unwrapped = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
        assert_trains_in_float16(unwrapped, overflowing())


def offloaded(model, folder):
    import accelerate

    place = 0 if DEVICE == "cuda" else DEVICE
    places = {"0": place, "1": "disk", "2": place, "3": "disk", "4": place}
    return accelerate.dispatch_model(model, places, offload_dir=str(folder))


def without_hooks(model):
    from accelerate import hooks

    hooks.remove_hook_from_submodules(model)
    return model


def half_model():
    model = overflowing().half().requires_grad_(False)
    for block in model[1:3]:  # Accelerate does not bring the weights that this layer borrows.
        block.attention = Unattended()
    return model


class Unattended(torch.nn.Module):
    def forward(self, x, *_, **__):
        return x, None


@pytest.mark.parametrize("treat", [full_range, lambda model: repair(model, ["1", "2", "3"])])
@pytest.mark.parametrize("order", ["treat offload", "offload treat", "offload treat new-hooks"])
def test_offloading_in_any_order(treat, order, tmp_path):
    import accelerate

    def new_hooks(model):
        without_hooks(model)
        return accelerate.dispatch_model(model, dict.fromkeys("01234", DEVICE), force_hooks=True)

    steps = {"treat": treat, "offload": lambda m: offloaded(m, tmp_path), "new-hooks": new_hooks}
    model = half_model()
    for name in order.split():
        model = steps[name](model)
    expected = half_model().float()(inputs().half().float())
    assert distance(model(inputs().half()), expected) < 0.01
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


def test_an_offloaded_model_gets_the_same_diagnosis(tmp_path):
    expected = diagnose(half_model(), inputs())
    report = diagnose(offloaded(half_model(), tmp_path), inputs())
    assert report.float32_layers == expected.float32_layers != []


def test_a_pickle_of_a_rescaled_model_is_rescaled():
    torch.save(full_range(overflowing()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(gradient(loaded), gradient(copy.deepcopy(full_range(overflowing()))))


def pipeline():
    """Its VAE overflows float16, as SDXL's does."""
    import diffusers

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    vae = diffusers.VQModel(
        block_out_channels=(8,), latent_channels=4, norm_num_groups=2, num_vq_embeddings=4
    )
    zoo.scaled(vae.decoder, {"up_blocks.0.resnets.0.conv2": 2e5})
    made = diffusers.LDMPipeline(vae, unet, diffusers.DDIMScheduler())
    made.set_progress_bar_config(disable=True)
    return made.to(dtype=torch.float16)


def image_of(made):
    torch.manual_seed(1)
    return made(num_inference_steps=2, output_type="np").images


@pytest.mark.costly
def test_a_diffusers_pipeline():
    expected = image_of(pipeline().to(dtype=torch.float32))
    made = pipeline()
    assert full_range(made) is made
    with Products() as products:
        actual = image_of(made)
    assert np.abs(actual - expected).max() < 0.01
    assert products.float16_share > 0.99
    assert made.unet.dtype == torch.float16


@pytest.mark.parametrize("treated_first", [True, False])
@OFFLOADS_ON_A_CPU
@needs_a_known_device("a way to move a weight to the CPU in place")
def test_diffusers_offloading_by_groups(treated_first):
    def build():
        torch.manual_seed(0)
        return zoo.diffusion_transformer().half().requires_grad_(False)

    model = full_range(build()) if treated_first else build()
    model.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level")
    latents = zoo.latents()
    assert distance(full_range(model)(**latents).sample, build().float()(**latents).sample) < 0.01


def test_a_plan_adds_nothing_to_the_weights_of_z_image():
    import diffusers

    with torch.device("meta"):
        model = diffusers.ZImageTransformer2DModel().half().requires_grad_(False)
    before = stored_bytes(model)
    repair(model, [path for path, _ in model.named_modules() if path.endswith("feed_forward.w2")])
    assert stored_bytes(full_range(model)) == before
