"""The ways in the documentation of Transformers and of PEFT."""

import peft
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

from support.ways import Subject, Way

IDS = torch.arange(4, 20).reshape(2, 8)
HALF = {"dtype": torch.float16}


def base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].mlp.up_proj.weight.data *= 3e3
    model.model.layers[0].mlp.down_proj.weight.data *= 2e4
    return model.half().eval()


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


def hidden_states(model):
    """The last ones, which a model with any head gives."""
    model = getattr(model, "model", model) if isinstance(model, transformers.Pipeline) else model
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # Keep to the path that GPUs take.
            layer.support_avx512bf16_for_cpu = False
    with torch.no_grad():
        return model(IDS, output_hidden_states=True).hidden_states[-1].float().numpy()


class Language(Subject):
    layers = ("model.layers.0.mlp.down_proj",)

    def __init__(self, build):
        self._build = build

    def build(self):
        return self._build()

    def output(self, model):
        return hidden_states(model)

    def expected(self):
        return hidden_states(self.build().float())


BASE = Language(base)
ADAPTED = Language(lambda: with_lora(base()))


def save(model, folder):
    model.save_pretrained(folder)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **HALF | options)


def in_4_bits(folder, dtype=torch.float16):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype)
    return load(folder, dtype=dtype, quantization_config=config, device_map="cpu")


def offloaded(folder):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    return load(folder, device_map=places, offload_folder=folder / "offloaded")


def save_with_tokenizer(model, folder):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    save(model, folder)


def trainer_of(model, folder):
    return transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True))


def save_backbone_first(model, folder):
    model.model.save_pretrained(folder / "backbone")
    model.save_pretrained(folder)


def resumed_from_weights(model, folder):
    import halfstep

    model.save_pretrained(folder)
    trainer = halfstep.transformers.prepare(trainer_of(base(), folder))
    trainer._load_from_checkpoint(str(folder))  # As `train` does, before it would refuse float16.
    return trainer.model


def resized(model, _):
    model.resize_token_embeddings(40, mean_resizing=False)
    return model


def with_weights_of(model, _):
    other = AutoModelForCausalLM.from_config(model.config, **HALF).eval()
    other.load_state_dict(model.state_dict())
    return other


def save_adapter(model, folder):
    base().save_pretrained(folder / "base")
    model.peft_config["default"].base_model_name_or_path = str(folder / "base")
    model.save_pretrained(folder / "adapter")


def load_adapter(folder):
    return peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapter")


def add_adapter(folder):
    model = load(folder / "base")
    model.load_adapter(str(folder / "adapter"))
    return model


def merge_loaded_adapter(model, folder):
    save_adapter(model, folder)
    load_adapter(folder).merge_and_unload().save_pretrained(folder / "merged")


def with_adapter_weights(model, _):
    other = ADAPTED.build()
    peft.set_peft_model_state_dict(other, peft.get_peft_model_state_dict(model))
    return other


def as_adapted(_):
    return ADAPTED.expected()


WAYS = [
    Way("`save_pretrained` and `from_pretrained`", BASE, save, load, line=0),
    Way(
        "The same, loaded in 4 bits",
        BASE,
        save,
        in_4_bits,
        line=0,
        expected=lambda folder: hidden_states(in_4_bits(folder, torch.float32)),
    ),
    Way("The same, with a `device_map` that offloads", BASE, save, offloaded, line=0),
    Way(
        "The same, without its head",
        BASE,
        save,
        lambda folder: AutoModel.from_pretrained(folder, **HALF),
        line=0,
    ),
    Way(
        "The same, with another head",
        BASE,
        save,
        lambda folder: transformers.LlamaForTokenClassification.from_pretrained(folder, **HALF),
        line=0,
    ),
    Way(
        "The same, in a `pipeline`",
        BASE,
        save_with_tokenizer,
        lambda folder: transformers.pipeline("text-generation", str(folder), device="cpu", **HALF),
        line=0,
    ),
    Way(
        "`Trainer.save_model`, and its checkpoints",
        BASE,
        lambda model, folder: trainer_of(model, folder).save_model(),
        load,
        line=0,
    ),
    Way("`save_pretrained`, after that of the backbone", BASE, save_backbone_first, load, line=0),
    Way("Resuming a prepared trainer from the weights only", BASE, resumed_from_weights),
    Way("`from_config` and `load_state_dict`", BASE, with_weights_of, line=1),
    Way("`resize_token_embeddings`", BASE, resized),
    Way("`get_peft_model`", BASE, lambda model, _: with_lora(model), expected=as_adapted),
    Way("`merge_and_unload`", ADAPTED, lambda model, _: model.merge_and_unload()),
    Way(
        "`merge_and_unload` in float32, and then `.half()`",
        ADAPTED,
        lambda model, _: model.float().merge_and_unload().half(),
    ),
    Way("`unload`", ADAPTED, lambda model, _: model.unload(), expected=lambda _: BASE.expected()),
    Way(
        "`merge_and_unload`, and then `save_pretrained`",
        ADAPTED,
        lambda model, folder: save(model.merge_and_unload(), folder),
        load,
        line=0,
    ),
    Way("An adapter, with `PeftModel.from_pretrained`", ADAPTED, save_adapter, load_adapter, 0),
    Way(
        "An adapter, with `AutoPeftModel`",
        ADAPTED,
        save_adapter,
        lambda folder: peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", **HALF),
        line=0,
    ),
    Way("An adapter, with `load_adapter`", ADAPTED, save_adapter, add_adapter, line=0),
    Way(
        "An adapter that was added after the repair",
        BASE,
        lambda model, folder: save_adapter(with_lora(model), folder),
        load_adapter,
        line=0,
        expected=as_adapted,
    ),
    Way(
        "An adapter that is loaded, merged and saved",
        ADAPTED,
        merge_loaded_adapter,
        lambda folder: load(folder / "merged"),
        line=0,
    ),
    Way("`get_peft_model_state_dict`", ADAPTED, with_adapter_weights, line=1),
]
