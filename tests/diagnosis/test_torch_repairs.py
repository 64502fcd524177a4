"""A repair stays, whatever is done to the model next."""

import copy
import io

import pytest
import torch
from support.torch_device import DEVICE
from support.versions import needs_a_known_device
from support.zoo import on_torch as zoo
from torch import nn

from halfstep import diagnose, full_range, repair

pytestmark = pytest.mark.usefixtures("on_torch_device")

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def broken():
    torch.manual_seed(0)
    first, second = (zoo.scaled(nn.Linear(8, 8), {"": 500}) for _ in range(2))
    return nn.Sequential(first, second, nn.LayerNorm(8), nn.Linear(8, 1))


def assert_works(model, autocast=True, x=X):
    with torch.autocast(DEVICE, torch.float16, autocast):
        out = model(x)
    assert out.dtype == torch.float16
    torch.testing.assert_close(out.float(), broken()(X), atol=5e-3, rtol=0)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        pickled,
        lambda m: m.half(),
        lambda m: pickled(m).to(DEVICE, torch.float16),
        lambda m: m.half().float(),
        lambda m: nn.DataParallel(m),
        lambda m: torch.compile(m, backend="aot_eager", fullgraph=True),
        pytest.param(
            lambda m: torch.compile(m.half(), backend="aot_eager", fullgraph=True),
            marks=needs_a_known_device("an autocast state that the compiler can read"),
        ),
        torch.autocast(DEVICE, torch.float16)(lambda m: torch.export.export(m, (X,)).module()),
    ],
    ids=["copy", "pickle", "half", "to", "back", "parallel", "compile", "half compile", "export"],
)
def test_under_autocast(change):
    torch.compiler.reset()
    assert_works(change(repair(broken(), ["1"])))


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_model_with_no_loss_works_in_plain_half_precision(order):
    model = broken().half() if order == "before" else broken()
    report = diagnose(model, X)
    assert (report.float32_layers, report.modes) == (["1"], ("evaluation",))
    assert_works(repair(model, report).half(), autocast=False, x=X.half())
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


def test_half_leaves_a_float32_layer_wide_and_any_weight_that_would_overflow():
    model = repair(broken(), ["1"]).half()
    assert [layer.weight.dtype for layer in model[:2]] == [torch.float16, torch.float32]
    model = full_range(zoo.scaled(broken(), {"1": 1e4})).half()
    assert [layer.weight.dtype for layer in model[:2]] == [torch.float16, torch.float32]
    torch.testing.assert_close(model(X), broken()(X), atol=5e-3, rtol=0)


def test_weights_that_arrive_in_half_precision_all_the_same():
    """As FSDP2's mixed precision gathers them, or when they are tied to another layer's."""
    model = repair(broken(), ["1"])
    for weight in model[1].parameters():
        weight.data = weight.data.half()
    assert_works(model)


def test_a_replica_uses_its_own_weights():
    replica = repair(broken(), ["1"])[1]._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(8, 8), torch.ones(8)
    with torch.autocast(DEVICE, torch.float16):
        torch.testing.assert_close(replica(X), torch.ones(4, 8))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_still_compiles_it_and_says_that_the_copy_is_not_repaired():
    model = repair(broken(), ["1"])
    with pytest.warns(RuntimeWarning, match="scripted copy is not repaired"):
        torch.testing.assert_close(torch.jit.script(model)(X), broken()(X))
    assert_works(model)


def test_a_wrong_name_gets_the_nearest_and_changes_nothing():
    model = nn.ModuleDict({"encoder": broken()})
    with pytest.raises(ValueError, match=r"no layer 'encoder\.7'\. Did you mean"):
        repair(model, ["encoder.1", "encoder.7"])
    with pytest.raises(ValueError, match="carries no plan"):
        repair(model)


class TestTransformers:
    entry = next(entry for entry in zoo.ENTRIES if entry.name == "Llama, large gates")
    batch = property(lambda self: self.entry.batch(0))

    def works(self, model):
        with torch.autocast(DEVICE, torch.float16):
            return model(**self.batch).loss.isfinite()

    def plan(self, model):
        return diagnose(model, self.batch, zoo.own_loss)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_lora_in_either_order_with_either_report(self, dtype):
        import peft

        def adapted(model):
            return zoo.with_lora(model, dtype)

        build = self.entry.build
        plain, lora = self.plan(build()), self.plan(adapted(build()))
        assert len(plain.float32_layers) == len(lora.float32_layers) == 6
        assert not self.works(adapted(build()))
        for report in (plain, lora):
            for model in (adapted(repair(build(), report)), repair(adapted(build()), report)):
                assert isinstance(model, peft.PeftModel)
                assert self.works(model)
                assert self.works(model.merge_and_unload())

    @needs_a_known_device("support in Transformers' pipelines")
    def test_the_plan_travels_through_save_pretrained(self, tmp_path):
        import transformers

        repair(model := self.entry.build(), self.plan(model)).save_pretrained(tmp_path)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
        assert not self.works(loaded)
        assert self.works(repair(loaded))
        assert loaded.generate(self.batch["input_ids"][2:], max_new_tokens=2).shape == (2, 14)
