"""Text from a Transformers pipeline in float16, for a model whose text comes out empty.

python examples/text_pipeline.py [model] [prompt]
"""

import sys

import torch
import transformers

import halfstep


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", prompt: str = "A lemon is") -> None:
    pipeline = transformers.pipeline("text-generation", name, dtype=torch.float16)
    halfstep.full_range(pipeline)  # The one line.

    [answer] = pipeline(prompt, max_new_tokens=12, do_sample=False)
    print(answer["generated_text"])


if __name__ == "__main__":
    main(*sys.argv[1:])
