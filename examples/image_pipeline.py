"""An image from a diffusers pipeline in float16, for a model whose images come out black.

python examples/image_pipeline.py MODEL "a prompt" [image.png] [steps]
"""

import sys

import diffusers
import torch

import halfstep


def main(name: str, prompt: str, path: str = "image.png", steps: str = "25") -> None:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(name, torch_dtype=torch.float16)
    pipeline.to("cuda" if torch.cuda.is_available() else "cpu")
    halfstep.full_range(pipeline)  # The one line.

    seeded = torch.Generator().manual_seed(0)
    [image] = pipeline(prompt, num_inference_steps=int(steps), generator=seeded).images
    image.save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
