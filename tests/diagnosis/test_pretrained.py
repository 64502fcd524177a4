"""Real models from the Hugging Face hub."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images
from support.torch_products import Products

import halfstep
from examples import flan_t5, lora_flan_t5

pytestmark = [pytest.mark.slow, pytest.mark.downloads]

OTHER_SENTENCES = [
    ("Is the following review positive? The film dragged on and on.", "no"),
    ("translate English to French: Where is the nearest station?", "Où est la gare ?"),
    ("What is seven times eight?", "56"),
    ("Write a title: Scientists have found water on a distant moon.", "Water on a moon"),
]


def test_flan_t5_is_repaired_with_no_more_layers_than_transformers_lists():
    tokenizer = transformers.AutoTokenizer.from_pretrained(flan_t5.NAME)
    model = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(flan_t5.NAME).to(flan_t5.DEVICE).train()
    )
    batch = flan_t5.encode(tokenizer, flan_t5.PAIRS[:1])

    def run(half, scale=1.0):
        torch.manual_seed(0)
        with torch.autocast(flan_t5.DEVICE, torch.float16, half):
            loss = model(**batch).loss
        grads = torch.autograd.grad(loss * scale, list(model.parameters()))
        return loss.item(), torch.cat([g.flatten() for g in grads]) / scale

    torch.manual_seed(0)
    report, (loss, grads) = halfstep.diagnose(model, batch, flan_t5.loss_fn), run(half=False)
    by_hand = [
        n for n, _ in model.named_modules() if n.split(".")[-1] in model._keep_in_fp32_modules
    ]
    assert report.float32_layers == report.rescaled_layers == by_hand
    assert set() < set(report.culprits) < set(by_hand)
    halfstep.repair(model, report)
    with Products() as products:
        half_loss, half_grads = run(half=True, scale=1024.0)
    assert products.by_dtype[torch.float16] > 0.99 * products.by_dtype.total()
    assert half_loss == pytest.approx(loss, rel=0.01)
    assert (half_grads - grads).norm() < 0.01 * grads.norm()
    for pair in OTHER_SENTENCES:
        with torch.no_grad(), torch.autocast(flan_t5.DEVICE, torch.float16):
            assert model(**flan_t5.encode(tokenizer, [pair])).loss.isfinite()


def test_distilgpt2_raises_no_false_alarm():
    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "The river rose overnight.", return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    report = halfstep.diagnose(model, ids, lambda m, b: m(**b, labels=b["input_ids"]).loss)
    assert report.findings == ()


def test_resnet_50_raises_no_false_alarm():
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    x = torch.nn.functional.interpolate(photos.permute(0, 3, 1, 2) / 64 - 2, (64, 64), mode="area")
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    report = halfstep.diagnose(
        model, (x, torch.tensor([698, 985])), lambda m, b: m(b[0], labels=b[1]).loss
    )
    assert report.findings == ()


@pytest.mark.filterwarnings("ignore:Step 1. halfstep repaired")
def test_lora_on_flan_t5_heals_from_its_first_step_and_follows_float32():
    full, stock, ours = (lora_flan_t5.losses(way, steps=3) for way in lora_flan_t5.WAYS)
    assert torch.tensor(stock).isnan().all()
    assert ours == pytest.approx(full, rel=0.01)


def test_the_tutorial_goes_from_nan_to_a_served_model(tmp_path):
    notebook = nbformat.read(Path(flan_t5.__file__).with_name("tutorial.ipynb"), as_version=4)
    in_folder = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=1800, resources=in_folder).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "float16: nan" in printed
    assert "Forward overflow in encoder.block" in printed
    assert "Step 1: halfstep repaired the model" in printed
    assert "applied_steps=30, skipped_steps=0" in printed
    assert float(re.search(r"evaluation loss: (\S+)", printed)[1]) < 1
    assert "trained: bridge and lemon" in printed
    assert "served: bridge and lemon" in printed
    assert "weights: {torch.float16}" in printed
