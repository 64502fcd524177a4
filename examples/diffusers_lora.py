"""LoRA for Stable Diffusion in a loop of your own under Accelerate, with a float16 base.

accelerate launch examples/diffusers_lora.py MODEL FOLDER_OF_IMAGES "a prompt" [output] [steps]

halfstep cannot run such a loop's step again, so it cannot heal it. `full_range` needs no step.
"""

import sys
from pathlib import Path

import diffusers
import numpy as np
import peft
import torch
from accelerate import Accelerator
from diffusers.training_utils import cast_training_params
from PIL import Image

import halfstep


def load_images(folder: str, size: int) -> torch.Tensor:
    paths = sorted(p for p in Path(folder).iterdir() if p.suffix.lower() in (".png", ".jpg"))
    images = [np.array(Image.open(path).convert("RGB").resize((size, size))) for path in paths]
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def train(
    pipeline: diffusers.StableDiffusionPipeline, folder: str, prompt: str, steps: int
) -> list[float]:
    """Add an adapter to the pipeline's UNet, train it, and return each step's loss."""
    accelerator = Accelerator()  # No mixed_precision, since full_range needs no loss scale.
    pipeline.to(accelerator.device)
    for model in (pipeline.vae, pipeline.text_encoder, pipeline.unet):
        model.requires_grad_(False)
    torch.manual_seed(0)
    pipeline.unet.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"]))
    cast_training_params(pipeline.unet, torch.float32)
    optimizer = torch.optim.AdamW([p for p in pipeline.unet.parameters() if p.requires_grad], 1e-3)
    images = load_images(folder, pipeline.unet.config.sample_size * pipeline.vae_scale_factor)
    loader = torch.utils.data.DataLoader(images, batch_size=1, shuffle=True)
    unet, optimizer, loader = accelerator.prepare(pipeline.unet, optimizer, loader)
    scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
    with torch.no_grad():
        text, _ = pipeline.encode_prompt(prompt, accelerator.device, 1, False)

    losses: list[float] = []
    while len(losses) < steps:
        for image in loader:
            with torch.no_grad():
                latents = pipeline.vae.encode(image.to(pipeline.vae.dtype)).latent_dist.sample()
            latents = latents * pipeline.vae.config.scaling_factor
            noise = torch.randn_like(latents)
            time = torch.randint(scheduler.config.num_train_timesteps, (1,), device=noise.device)
            guess = unet(scheduler.add_noise(latents, noise, time), time, text).sample
            loss = torch.nn.functional.mse_loss(guess.float(), noise.float())
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses[:steps]


def main(name: str, folder: str, prompt: str, output: str = "lora", steps: str = "200") -> None:
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(name, torch_dtype=torch.float16)
    halfstep.full_range(pipeline)  # The one line.
    losses = train(pipeline, folder, prompt, int(steps))
    print("losses:", *(f"{loss:.3f}" for loss in losses))
    if Accelerator().is_main_process:
        adapter = peft.get_peft_model_state_dict(pipeline.unet)
        pipeline.save_lora_weights(output, diffusers.utils.convert_state_dict_to_diffusers(adapter))


if __name__ == "__main__":
    main(*sys.argv[1:])
