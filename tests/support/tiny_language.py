"""A tokenizer of 20 words and a small Llama, made here, with nothing to download."""

import tokenizers
import torch
import transformers

from support.zoo import on_torch as zoo

WORDS = list("abcdefghijklmnopqrst")


def make_tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, WORDS[2]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=WORDS[0], eos_token=WORDS[1]
    )


def make_llama(broken=False):
    """If it is `broken`, the activations of one block's MLP do not fit float16."""
    torch.manual_seed(0)
    return zoo.tiny("LlamaForCausalLM", zoo.GATES if broken else {}, **zoo.CAUSAL)()


def sentences(count, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(3, len(WORDS), (count, length), generator=generator)
    return [" ".join(WORDS[index] for index in row) for row in rows]
