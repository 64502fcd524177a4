"""A Stable Diffusion pipeline that is made here, and whose VAE overflows as SDXL's does."""

import diffusers
import torch
import transformers

from support.tiny_language import make_tokenizer
from support.zoo.on_torch import scaled


def make_pipeline():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    scaled(vae.encoder, {"down_blocks.0.resnets.0.conv2": 3e5})
    scaled(vae.decoder, {"up_blocks.0.resnets.0.conv2": 3e5})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    tokenizer = make_tokenizer()
    tokenizer.model_max_length = 6
    pipeline = diffusers.StableDiffusionPipeline(
        vae,
        transformers.CLIPTextModel(text),
        tokenizer,
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return pipeline.to(dtype=torch.float16)
