"""`halfstep diagnose NAME_OR_FOLDER`, on language models as Transformers saves them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.tiny_language import make_llama, make_tokenizer
from support.zoo import on_torch as zoo

import halfstep
from halfstep._cli import language_models
from halfstep.cli import main

TEXT = "d e f g\nh i é k\n\nl m n o"
LARGE_BERT = {"1.intermediate.dense": 3e3, "layer.1.output.dense": 3e3}
LARGE_T5 = {"encoder.block.0.layer.1.DenseReluDense.wo": 1e5}
MODELS = {
    "causal": make_llama,
    "masked": lambda broken: zoo.tiny(
        "BertForMaskedLM", LARGE_BERT if broken else {}, **zoo.TEXT
    )(),
    "sequence to sequence": lambda broken: zoo.tiny(
        "T5ForConditionalGeneration", LARGE_T5 if broken else {}, **zoo.T5
    )(),
}


def save(model, folder="model"):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def edit_json(path, **entries):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | entries))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    Path("text.txt").write_text(TEXT)

    def command(*args):
        capsys.readouterr()
        return main(["diagnose", *args]), *capsys.readouterr()

    return command


def logits(model):
    ids = torch.arange(3, 15)[None]
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(ids, **extra).logits.float()


@pytest.mark.parametrize("kind", MODELS)
def test_a_healthy_model(run, kind):
    save(MODELS[kind](False))
    status, out, err = run("model")
    assert (status, out.split(":")[0].split(".")[0]) == (0, "Healthy")
    assert "halfstep.transformers.prepare(trainer, heal=True)" in out
    assert "The text is built in" in out
    assert "not tried" not in out
    assert "Pass 2: float16" in err


@pytest.mark.parametrize("kind", MODELS)
def test_a_broken_model_gets_lines_that_work(run, kind):
    model = MODELS[kind](True)
    save(model)
    status, out, _ = run("model", "--text", "text.txt", "--json", "report.json", "--html", "r.html")
    assert status == 1
    assert out.startswith("Forward overflow in")
    assert "Forward overflow in" in Path("r.html").read_text()
    lines = [line.strip() for line in out.splitlines() if line.startswith("  model = halfstep.")]
    assert len(lines) == 2
    expected = logits(model)
    for line in lines:
        names = {"halfstep": halfstep, "model": type(model).from_pretrained("model").half()}
        exec(line, names)
        assert (logits(names["model"]) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_model_that_is_stored_in_half_precision_is_never_held_in_float32(run, dtype):
    save(make_llama(broken=True).to(dtype))
    edit_json("model/config.json", dtype="float32")
    loaded = language_models.load("model")
    assert {weight.dtype for weight in loaded.model.parameters()} == {torch.float16}
    assert run("model", "--text", "text.txt")[0] == 1


def test_a_bfloat16_weight_that_does_not_fit_float16_is_found(run):
    model = make_llama().bfloat16()
    model.model.norm.weight.data[0] = 1e5
    save(model)
    status, out, _ = run("model", "--text", "text.txt")
    assert status == 1
    assert "model.norm" in out
    assert "Not a float16 problem" not in out


def test_parts_that_no_text_reaches_are_named(run):
    config = transformers.BertConfig(is_decoder=True, add_cross_attention=True, **zoo.TEXT)
    save(transformers.BertLMHeadModel(config))
    run("model", "--json", "report.json")
    note = json.loads(Path("report.json").read_text())["notes"][-1]
    assert "not tried: bert.encoder.layer.0.crossattention" in note


def test_a_plan_that_the_model_carries_is_tried_and_named(run):
    save(halfstep.full_range(make_llama(broken=True)))
    status, out, _ = run("model", "--text", "text.txt")
    assert status == 0
    assert "  model = halfstep.repair(model)\n" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_text_as_people_save_it(run, encoding, line_end):
    save(make_llama())
    Path("saved.txt").write_bytes((TEXT + "\n\n").replace("\n", line_end).encode(encoding))
    status, out, _ = run("model", "--text", "saved.txt")
    out, guesses = re.subn(" The file is not UTF-8.*", "", out)
    assert (status, out) == run("model", "--text", "text.txt")[:2]
    assert guesses == (encoding == "cp1252")


def test_a_long_text_is_tried_in_passages_that_the_model_can_take(run):
    save(zoo.tiny("GPT2LMHeadModel", n_positions=34, **zoo.GPT2)())
    Path("long.txt").write_text("d e f g " * 100)
    assert "on 128 tokens. That is only the start" in run("model", "--text", "long.txt")[1]
    assert "on 400 tokens.\n" in run("model", "--text", "long.txt", "--rows", "20")[1]


class RunsWhenUnpickled:
    def __reduce__(self):
        return Path("ran").touch, ()


def only_a_pickle():
    Path("model/model.safetensors").unlink()
    torch.save(RunsWhenUnpickled(), "model/pytorch_model.bin")


def an_index_that_names_a_pickle():
    only_a_pickle()
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "pytorch_model.bin"}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))


def code_of_its_own():
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_json("model/config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})


def without_a_tokenizer():
    for path in Path("model").glob("tokenizer*"):
        path.unlink()


def cut_short():
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:5000])


SPOILED = {
    only_a_pickle: "safetensors",
    an_index_that_names_a_pickle: "cannot load the weights|names a pickle",
    code_of_its_own: "code of its own",
    without_a_tokenizer: "tokenizer",
    cut_short: "cannot load the weights",
    lambda: Path("model/config.json").write_text("{"): "cannot load model",
    lambda: Path("model/config.json").unlink(): "no config.json",
    lambda: Path("model/adapter_config.json").write_text("{}"): "holds an adapter",
    lambda: save(zoo.tiny("ViTModel", **zoo.VIT)()): "is a vit model",
    lambda: save(zoo.tiny("LlamaForSequenceClassification", **zoo.CAUSAL)()): "is a LlamaForSeq",
    lambda: transformers.WhisperConfig().save_pretrained("model"): "is a whisper model",
    lambda: save(zoo.tiny("BertModel", **zoo.TEXT)()): "not a whole BertForMaskedLM",
    lambda: save(zoo.tiny("GPT2LMHeadModel", **zoo.SIZE, vocab_size=5)()): "do not belong together",
    lambda: Path("text.txt").write_text(" \n"): "holds no text",
    lambda: Path("text.txt").unlink(): "no such file",
    lambda: shutil.copy("model/model.safetensors", "text.txt"): "not plain text",
}


@pytest.mark.parametrize(("spoil", "reason"), SPOILED.items(), ids=SPOILED.values())
def test_what_cannot_be_loaded_or_fed_gets_the_reason(run, spoil, reason):
    save(make_llama())
    spoil()
    status, out, err = run("model", "--text", "text.txt")
    assert (status, out) == (2, "")
    assert re.search(reason, err.splitlines()[-1])
    assert not Path("ran").exists()


def test_a_config_cannot_name_a_kernel_to_download(run):
    save(make_llama())
    for name in ("attn_implementation", "_attn_implementation", "_attn_implementation_internal"):
        edit_json("model/config.json", **{name: "someone/kernel"})
    assert language_models.load("model").model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["./nowhere"], "no such folder"),
        (["https://huggingface.co/gpt2"], "is an address"),
        (["."], "Did you mean model?"),
        (["model/model.safetensors"], "is a file"),
        (["model", "text.txt"], "--text text.txt"),
        (["model", "--loss", "mse"], "are for Keras"),
        (["model", "--json", "model/config.json"], "would overwrite"),
        (["model", "--text", "text.txt", "--html", "text.txt"], "would overwrite"),
        (["model", "--rows", "0"], "1 or more"),
        (["model.keras"], "needs a batch"),
    ],
)
def test_arguments_that_make_no_sense(run, args, reason):
    save(make_llama())
    status, _, err = run(*args)
    assert status == 2
    assert reason in err


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("google/flan-t5-small", 1),
        ("distilbert/distilgpt2", 0),
        ("distilbert/distilbert-base-uncased", 0),
    ],
)
def test_a_pretrained_model_by_its_name(run, name, status):
    assert run(name)[0] == status
