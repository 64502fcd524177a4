"""Small PyTorch models: Transformers' own classes with random weights, and hand-written ones."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from support.torch_products import Products
from support.zoo.truth import UNSEEN, Entry


def own_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss


def squared_error(model: nn.Module, batch: Tensor) -> Tensor:
    return (model(batch).float() - 1).square().mean()


class TorchEntry(Entry):
    def __init__(
        self,
        name: str,
        build: Callable[[], nn.Module],
        batch: Callable[[], Any],
        loss_fn: Callable[..., Tensor] | None = own_loss,
    ) -> None:
        def seeded(make: Callable[[], Any], seed: int) -> Any:
            torch.manual_seed(seed)
            return make()

        super().__init__(name, lambda: seeded(build, 0).train(), lambda seed: seeded(batch, seed))
        self.loss_fn = loss_fn

    def reference(self) -> nn.Module:
        return self.build().float()

    def float16_share(self, model: nn.Module) -> float:
        """A CPU has no fused attention with dropout or a bias, and would widen it on its own."""
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            with Products() as products:
                self.gradient(model, self.batch(UNSEEN[0]), 1.0)
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
        return products.float16_share

    def gradient(self, model: nn.Module, batch: Any, scale: float | None) -> np.ndarray:
        """For a model with no loss, its outputs stand in, and float16 means `.half()`."""
        torch.manual_seed(0)
        np.random.seed(0)
        if self.loss_fn is None:
            with torch.no_grad():
                outputs = model.eval().half()(batch.half()) if scale else model.eval()(batch)
            return outputs.float().numpy(force=True)
        model.train().zero_grad()
        with torch.autocast(torch.get_default_device().type, torch.float16, scale is not None):
            loss = self.loss_fn(model, batch)
        (loss.float() * (scale or 1)).backward()
        grads = [p.grad.flatten().float() for p in model.parameters() if p.grad is not None]
        return (torch.cat(grads) / (scale or 1)).numpy(force=True)


def scaled(model: nn.Module, gains: dict[str, float]) -> nn.Module:
    """Multiply the weights of the layers whose paths end so."""
    for ending, gain in gains.items():
        [layer] = (module for path, module in model.named_modules() if path.endswith(ending))
        layer.weight.data *= gain
    return model


def with_lora(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.get_peft_model(model if dtype is None else model.to(dtype), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # As after some training. At zero, half the gradients would be too.
            nn.init.normal_(weight, std=1e-3)
    return model


def quantized(
    model: nn.Module, bits: int, dtype: torch.dtype = torch.float16, **settings: Any
) -> nn.Module:
    """The language model as Transformers loads it with bitsandbytes."""
    import transformers

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        **settings,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model.half().save_pretrained(folder)
        place = {"": torch.get_default_device()}
        loaded = type(model).from_pretrained(
            folder, dtype=dtype, quantization_config=config, device_map=place
        )
    for module in loaded.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # Keep to the path that GPUs take.
            module.support_avx512bf16_for_cpu = False
    return loaded


class QuantizedEntry(TorchEntry):
    """LoRA on a 4-bit base. Its reference has the same 4-bit weights, and computes in float32."""

    def __init__(self, name: str, base: Callable[[], nn.Module]) -> None:
        def build(dtype: torch.dtype = torch.float16) -> nn.Module:
            torch.manual_seed(0)
            model = quantized(base(), 4, dtype)
            torch.manual_seed(0)
            return with_lora(model, None)

        super().__init__(name, build, text)
        self.reference = lambda: build(torch.float32)


def gemma_3() -> nn.Module:
    """As in the released ones, the norms after the feed-forward blocks have huge weights."""
    model = tiny("Gemma3ForCausalLM", head_dim=16, sliding_window=8, **CAUSAL)()
    for block in model.model.layers:
        block.post_feedforward_layernorm.weight.data[:2] = 6e4
        block.post_attention_layernorm.weight.data[:2] = 1e4
    return model


def diffusion_transformer() -> nn.Module:
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 4, 8),
    )
    gains = {"transformer_blocks.1.ff.net.0.proj": 2e3, "transformer_blocks.1.ff.net.2": 2e3}
    return scaled(model, gains)


def latents() -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(2, 12, 4),
        "encoder_hidden_states": torch.randn(2, 4, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(4, (12, 3)).float(),
        "txt_ids": torch.zeros(4, 3),
    }


def denoising_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return (model(**batch).sample.float() - batch["hidden_states"]).square().mean()


def vae_decoder() -> nn.Module:
    """As in SDXL's, the activations grow from block to block."""
    import diffusers

    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
    )
    return scaled(vae.decoder, {"up_blocks.0.resnets.1.conv2": 1e4, "0.upsamplers.0.conv": 100})


# A ReLU that flips moves these models' gradients by a few percent, so their errors depend on the
# very weights. The files hold what Transformers 5.27 draws from seed 0. Other versions draw others.
STORED_WEIGHTS = {
    "T5ForConditionalGeneration": "t5.safetensors",
    "ResNetForImageClassification": "resnet.safetensors",
}


def tiny(
    cls: str, gains: dict[str, float] | None = None, **settings: Any
) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        kind = getattr(transformers, cls)
        model = kind(kind.config_class(**settings))
        if cls in STORED_WEIGHTS:
            weights = load_file(Path(__file__).with_name(STORED_WEIGHTS[cls]))
            for name, weight in model.named_parameters():
                weight.data.copy_(weights[name])
        return scaled(model, gains or {})

    return build


def text() -> dict[str, Tensor]:
    """Padded on the left in one row, and on the right in another."""
    ids, mask = torch.randint(3, 100, (4, 12)), torch.ones(4, 12, dtype=torch.long)
    mask[0, :3] = mask[1, -4:] = 0
    labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def images() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.randint(2, (8,))}


def sound() -> dict[str, Tensor]:
    return {"input_values": torch.randn(2, 800), "labels": torch.randint(1, 30, (2, 5))}


def rows() -> Tensor:
    return torch.randn(8, 6, 16)


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def around(middle: Callable[[], nn.Module], gain: float = 1.0) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        head = nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)
        return nn.Sequential(scaled(nn.Linear(16, 16), {"": gain}), middle(), *head)

    return build


class Attention(nn.Module):
    def __init__(self, masked: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.qkv, self.out, self.masked = nn.Linear(16, 48), nn.Linear(16, 16), masked

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return self.out(self.masked(q @ k.mT / 4, future).softmax(-1) @ v)


class Positions(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        steps = torch.arange(5000, 5000 + x.shape[1]).to(x.dtype)
        return x + (steps[:, None] * torch.linspace(0.1, 1, 16).to(x.dtype)).sin()


class Recurrent(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def decoder(gain: float) -> nn.Module:
    """As in an image VAE, whose activations grow between the norms."""
    convolutions = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(5)]
    for layer in convolutions[1:3]:
        layer.weight.data *= gain
    a, b, c, d, e = convolutions
    return nn.Sequential(
        a, nn.GroupNorm(2, 8), b, nn.SiLU(), c, nn.GroupNorm(2, 8), d, nn.BatchNorm2d(8), e
    )


SIZE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
WIDE = SIZE | {"intermediate_size": 64}
TEXT = WIDE | {"vocab_size": 100}
CAUSAL = TEXT | {"num_key_value_heads": 2}
T5 = {"vocab_size": 100, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 2}
T5 |= {"decoder_start_token_id": 0}
GPT2 = SIZE | {"vocab_size": 100}
VIT = WIDE | {"image_size": 32, "patch_size": 8}
WAVE = WIDE | {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8), "layerdrop": 0.3}
WAVE |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_length": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
GATES = {"1.mlp.gate_proj": 2000, "1.mlp.up_proj": 2000}

ENTRIES = [
    TorchEntry("BERT", tiny("BertForMaskedLM", **TEXT), text),
    TorchEntry(
        "BERT, large feed-forward",
        tiny("BertForMaskedLM", {"1.intermediate.dense": 3e3, "layer.1.output.dense": 3e3}, **TEXT),
        text,
    ),
    TorchEntry("GPT-2", tiny("GPT2LMHeadModel", **GPT2), text),
    TorchEntry(
        "GPT-2, large residual",
        tiny("GPT2LMHeadModel", {"1.mlp.c_fc": 5e3, "1.mlp.c_proj": 5e3}, **GPT2),
        text,
    ),
    TorchEntry("Llama", tiny("LlamaForCausalLM", **CAUSAL), text),
    TorchEntry("Llama, large gates", tiny("LlamaForCausalLM", GATES, **CAUSAL), text),
    TorchEntry(
        "Llama, float16 base, LoRA",
        lambda: with_lora(tiny("LlamaForCausalLM", **CAUSAL)(), torch.float16),
        text,
    ),
    TorchEntry(
        "Llama, large gates, float16 base, LoRA",
        lambda: with_lora(tiny("LlamaForCausalLM", GATES, **CAUSAL)(), torch.float16),
        text,
    ),
    TorchEntry(
        "Gemma 2, large gates, bfloat16 base, LoRA",
        lambda: with_lora(
            tiny("Gemma2ForCausalLM", dict.fromkeys(GATES, 5000.0), head_dim=16, **CAUSAL)(),
            torch.bfloat16,
        ),
        text,
    ),
    QuantizedEntry("Llama, large gates, QLoRA", tiny("LlamaForCausalLM", GATES, **CAUSAL)),
    TorchEntry("Gemma 3, float16 base, LoRA", lambda: with_lora(gemma_3(), torch.float16), text),
    TorchEntry(
        "Flux, large feed-forward, float16 base, LoRA",
        lambda: with_lora(diffusion_transformer(), torch.float16),
        latents,
        denoising_loss,
    ),
    TorchEntry("VAE decoder, large", vae_decoder, lambda: torch.randn(2, 4, 4, 4), None),
    TorchEntry("Mixtral", tiny("MixtralForCausalLM", num_local_experts=4, **CAUSAL), text),
    TorchEntry(
        "Mamba", tiny("MambaForCausalLM", hidden_size=32, num_hidden_layers=2, vocab_size=100), text
    ),
    TorchEntry("DeBERTa", tiny("DebertaV2ForMaskedLM", relative_attention=True, **TEXT), text),
    TorchEntry("T5", tiny("T5ForConditionalGeneration", **T5), text),
    TorchEntry(
        "T5, large wo",
        tiny(
            "T5ForConditionalGeneration", {"encoder.block.0.layer.1.DenseReluDense.wo": 1e5}, **T5
        ),
        text,
    ),
    TorchEntry("ViT", tiny("ViTForImageClassification", **VIT), images),
    TorchEntry(
        "ViT, large patches",
        tiny("ViTForImageClassification", {"patch_embeddings.projection": 2e5}, **VIT),
        images,
    ),
    TorchEntry("ConvNeXt", tiny("ConvNextForImageClassification", num_stages=2, **STAGES), images),
    TorchEntry("ResNet", tiny("ResNetForImageClassification", embedding_size=8, **STAGES), images),
    TorchEntry("wav2vec2", tiny("Wav2Vec2ForCTC", **WAVE), sound),
    TorchEntry("LSTM", around(lambda: Recurrent(16, 16, batch_first=True)), rows, squared_error),
    TorchEntry(
        "Attention, filled with -1e9",
        around(lambda: Attention(lambda s, m: s.masked_fill(m, -1e9))),
        rows,
        squared_error,
    ),
    TorchEntry(
        "Attention, mask times -1e9",
        around(lambda: Attention(lambda s, m: s + m.to(s.dtype) * s.new_tensor(-1e9))),
        rows,
        squared_error,
    ),
    TorchEntry("Positions above 2048", around(Positions), rows, squared_error),
    TorchEntry(
        "Norm whose squares overflow",
        around(lambda: Apply(lambda x: x / (x * x).mean(-1, True).sqrt()), 1e3),
        rows,
        squared_error,
    ),
    TorchEntry(
        "Norm whose squares underflow",
        around(lambda: Apply(lambda x: x * 1e-4 / ((x * 1e-4) * (x * 1e-4)).mean(-1, True).sqrt())),
        rows,
        squared_error,
    ),
    TorchEntry(
        "Cancellation before a norm",
        around(lambda: nn.Sequential(Apply(lambda x: x + 2000), nn.LayerNorm(16))),
        rows,
        squared_error,
    ),
    TorchEntry(
        "Softplus by hand",
        around(lambda: Apply(lambda x: (1 + x.exp()).log() / 20), 20),
        rows,
        squared_error,
    ),
    TorchEntry("Decoder with no loss", lambda: decoder(1), lambda: torch.randn(2, 8, 8, 8), None),
    TorchEntry(
        "Decoder with no loss, large", lambda: decoder(800), lambda: torch.randn(2, 8, 8, 8), None
    ),
]
