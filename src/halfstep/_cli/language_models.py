"""Loads a Transformers language model so that it can run no code, and makes its batches."""

import enum
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from halfstep import _patching
from halfstep._cli import texts
from halfstep._cli.errors import TOO_LARGE, BadInput, blaming
from halfstep._text import listed
from halfstep.diagnosis.report import Report
from halfstep.integrations import transformers as internals

_OTHER_HEAD = re.compile("Classification|QuestionAnswering|MultipleChoice")

_MASK_EVERY = 7  # Tokens. That is near the 15% on which such models are trained.
_POSITIONS_SPARED = 2  # RoBERTa begins to count them at 2.
_HARMLESS_ROUNDING = 1e-4
_FEWEST_ORDINARY_TOKENS = 3  # A tokenizer that has found no files is left with fewer.


class Kind(enum.Enum):
    """What a language model predicts, by the Transformers class that loads it."""

    SEQUENCE_TO_SEQUENCE = "AutoModelForSeq2SeqLM"
    MASKED = "AutoModelForMaskedLM"
    CAUSAL = "AutoModelForCausalLM"


_CLASS_NAMES = {
    Kind.SEQUENCE_TO_SEQUENCE: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    Kind.MASKED: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    Kind.CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}


class LanguageModel(NamedTuple):
    """A model with its tokenizer."""

    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase
    kind: Kind
    unused_weights: list[str]  # Those in its files for which its class has no place.


def load(name: str) -> LanguageModel:
    """By its name on the Hub, or from a folder."""
    # Transformers would ask the Hub to convert a pickle, and wait for that.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "true"
    config = _load_config(name)
    kind = _kind_of(config, name)
    tokenizer = _load_tokenizer(name)
    model, unused_weights = _load_weights(name, config, kind)
    _narrow_bfloat16(model)
    return LanguageModel(model, tokenizer, kind, unused_weights)


def _load_config(name: str) -> transformers.PretrainedConfig:
    is_folder = Path(name).is_dir()
    what = name if is_folder else f"{name}, which is no folder here, from the Hub"
    with blaming(f"cannot load {what}"):
        adapter = transformers.utils.find_adapter_config_file(name)
        if adapter:
            base = json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path")
            raise BadInput(
                f"{name} holds an adapter. Diagnose its base, {base or 'which it does not name'}, "
                "or merge the two and save that"
            )
        if is_folder and not Path(name, "config.json").is_file():
            inner = sorted(str(path.parent) for path in Path(name).glob("*/config.json"))
            hint = f". Did you mean {listed(inner)}?" if inner else ""
            raise BadInput(f"{name} has no config.json, so it holds no Transformers model{hint}")
        stored, _ = transformers.PretrainedConfig.get_config_dict(name)
        if "auto_map" in stored and stored.get("model_type") not in transformers.CONFIG_MAPPING:
            raise BadInput(
                f"{name} brings code of its own, which this command does not run. If you trust "
                "it, load it in Python and call halfstep.diagnose there"
            )
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    internals.forget_choice_of_attention(config)
    config.dtype = None  # So that the stored weights decide.
    config.use_cache = False
    return config


def _kind_of(config: transformers.PretrainedConfig, name: str) -> Kind:
    """That of the class that it was saved as, or else the one that its type is made for."""
    classes = {kind: names.get(config.model_type) for kind, names in _CLASS_NAMES.items()}
    possible = [kind for kind in Kind if classes[kind]]
    if config.is_encoder_decoder:  # As a causal model, Whisper would lose its encoder.
        possible = [kind for kind in possible if kind is Kind.SEQUENCE_TO_SEQUENCE]
    other_heads = [each for each in config.architectures or () if _OTHER_HEAD.search(each)]
    if other_heads or not possible:
        what = other_heads[0] if other_heads else f"{config.model_type} model"
        raise BadInput(
            f"{name} is a {what}, and not a causal, masked or "
            "sequence-to-sequence language model. Call halfstep.diagnose in Python, with a batch"
        )
    saved_as = [kind for kind in possible if classes[kind] in (config.architectures or ())]
    return (saved_as or possible)[0]


def _load_tokenizer(name: str) -> transformers.PreTrainedTokenizerBase:
    with blaming(f"cannot load the tokenizer of {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < _FEWEST_ORDINARY_TOKENS:
        raise BadInput(f"{name} has no tokenizer. Save it there, with tokenizer.save_pretrained")
    return tokenizer


def _load_weights(
    name: str, config: transformers.PretrainedConfig, kind: Kind
) -> tuple[transformers.PreTrainedModel, list[str]]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise BadInput(f"{name} names a pickle among its weights. Only safetensors are loaded")

    from_pretrained: Callable[..., tuple[transformers.PreTrainedModel, dict[str, list[str]]]]
    from_pretrained = getattr(transformers, kind.value).from_pretrained
    with (
        blaming(f"cannot load the weights of {name}", TOO_LARGE),
        _patching.method_replaced(torch, "load", refuse),
    ):
        model, info = from_pretrained(
            name,
            config=config,
            dtype="auto",
            device_map="auto" if torch.accelerator.is_available() else None,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if info["missing_keys"]:
        raise BadInput(
            f"{name} has no weights for {listed(sorted(info['missing_keys']))}, so it is not a "
            f"whole {type(model).__name__}. Call halfstep.diagnose in Python, with its own class"
        )
    return model, sorted(info["unexpected_keys"])


def _narrow_bfloat16(model: torch.nn.Module) -> None:
    """Each float16 pass would hold a second copy of such weights. Those that would change stay."""
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16 and weight.numel() and not weight.is_meta:
            narrow = weight.data.half()
            change = (narrow.bfloat16() - weight.data).abs().max()
            if change <= _HARMLESS_ROUNDING * weight.data.abs().max():
                weight.data = narrow


def batches(loaded: LanguageModel, text: str, most: int) -> tuple[list[dict[str, Tensor]], str]:
    """At `most` so many, and a few sentences that say what they hold."""
    positions = getattr(loaded.model.config.get_text_config(), "max_position_embeddings", None)
    length = texts.TOKENS_IN_PASSAGE
    if positions and positions > _POSITIONS_SPARED:
        length = min(length, positions - _POSITIONS_SPARED)
    passages = texts.passages(text, loaded.tokenizer, length, most)
    ids = [token for passage in passages.ids for token in passage]
    known = len(loaded.model.get_input_embeddings().get_parameter("weight"))
    if max(ids) >= known:
        raise BadInput(
            f"the tokenizer gives the token {max(ids):,}, and the model knows only {known:,}, so "
            "they do not belong together"
        )

    sentences = [f"It was run forward, as model.half() would be, on {len(ids):,} tokens."]
    if not passages.is_whole:
        sentences.append("That is only the start of the text; --rows takes more passages.")
    unknown = ids.count(loaded.tokenizer.unk_token_id) / len(ids)
    if unknown > 0.5:
        sentences.append(f"The tokenizer does not know {unknown:.0%} of them, so try other text.")
    return [_batch(loaded, passage) for passage in passages.ids], " ".join(sentences)


def what_was_left_out(loaded: LanguageModel, report: Report) -> list[str]:
    """Notes for the report, on the parts that the verdict does not cover."""
    idle = _idle_parts(loaded.model, report)
    notes = []
    if idle:
        notes.append(
            f"This text does not reach these parts, so they were not tried: {listed(idle)}."
        )
    if loaded.unused_weights:
        kind = type(loaded.model).__name__
        notes.append(f"A {kind} does not use these weights: {listed(loaded.unused_weights)}.")
    return notes


def _idle_parts(model: torch.nn.Module, report: Report) -> list[str]:
    """The outermost that did not run, and have a weight that no layer which ran shares."""
    paths = [layer.path.split(".") for layer in report.layers]
    ran = {".".join(path[:length]) for path in paths for length in range(len(path) + 1)}
    used = {id(w) for layer in report.layers for w in model.get_submodule(layer.path).parameters()}
    idle = []
    for path, module in model.named_modules():
        is_outermost = path not in ran and path.rpartition(".")[0] in ran
        if is_outermost and any(id(weight) not in used for weight in module.parameters()):
            idle.append(path)
    return idle


def _batch(loaded: LanguageModel, passage: list[int]) -> dict[str, Tensor]:
    ids = torch.tensor([passage], device=loaded.model.device)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if loaded.kind is Kind.SEQUENCE_TO_SEQUENCE:
        start = getattr(loaded.model.config, "decoder_start_token_id", None)
        batch["decoder_input_ids"] = ids.roll(1)
        batch["decoder_input_ids"][0, 0] = passage[-1] if start is None else start
    if loaded.kind is Kind.MASKED and loaded.tokenizer.mask_token_id is not None:
        ids[0, _MASK_EVERY // 2 : -1 : _MASK_EVERY] = loaded.tokenizer.mask_token_id
    return batch
