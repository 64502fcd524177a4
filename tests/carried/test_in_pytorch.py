"""A PyTorch model owns its plan: trainers read it, apply the one that it carries, and store it."""

import json
import warnings

import lightning
import numpy as np
import pytest
import torch
import transformers
from support import messages, stored
from support.processes import launch
from support.stored import FIXTURES
from support.ways import on_transformers as language
from support.ways.on_lightning import QUIET
from support.ways.on_torch import PLAIN, Net, overflowing
from torch import nn
from torch.utils.data import DataLoader

import halfstep
from halfstep import Plan, full_range, plan_of, repair

DOWN = language.BASE.layers


def mean_square(model, x):
    return model(x).float().square().mean()


def trainer_of(model, loss_fn=mean_square, **options):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return halfstep.torch.Trainer(loss_fn, model, torch.optim.SGD(trained, 0.01), **options)


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_a_new_trainer_stores_the_repairs_that_an_earlier_one_made():
    model = overflowing()
    with messages.recorded():
        trainer_of(model, heal=True).step(PLAIN.inputs.float())
    later = trainer_of(model)
    assert plan_of(later) == plan_of(model)
    assert plan_of(model).rescaled_layers == ("1",)
    resumed = trainer_of(overflowing())
    resumed.load_state_dict(later.state_dict())
    assert plan_of(resumed) == plan_of(model)


@pytest.mark.parametrize("entry", ["plan", "pieces", "healed_steps", "unplanned"])
def test_a_damaged_record_of_repairs_is_refused_and_changes_nothing(entry):
    state = trainer_of(full_range(overflowing())).state_dict()
    state["healing"][entry] = "x"
    trainer = trainer_of(overflowing())
    with pytest.raises(ValueError, match=r"damaged|malformed"):
        trainer.load_state_dict(state)
    assert plan_of(trainer).layers == ()


@pytest.fixture
def loaded(tmp_path):
    """A model with adapters, whose config holds a plan that is not applied."""
    language.BASE.repaired("rescaled").save_pretrained(tmp_path)
    model = language.with_lora(language.load(tmp_path))
    assert plan_of(model).layers == ()
    return model


class Holder(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def by_transformers(model, folder):
    return halfstep.transformers.prepare(language.trainer_of(model, folder))


def by_lightning(model, _):
    trainer = lightning.Trainer(plugins=[halfstep.lightning.Precision()], **QUIET)
    module = Holder(model)
    assert trainer.predict(module, DataLoader(language.IDS, 2))[0].isfinite().all()
    assert plan_of(trainer.precision_plugin) == plan_of(module)
    return trainer


@pytest.mark.parametrize("start", [lambda m, _: trainer_of(m), by_transformers, by_lightning])
def test_a_trainer_applies_the_plan_that_the_model_carries(start, loaded, tmp_path):
    [path] = plan_of(start(loaded, tmp_path)).rescaled_layers
    assert path.endswith(DOWN)
    assert_close(language.hidden_states(loaded), language.ADAPTED.expected())


def test_another_repair_does_not_erase_a_plan_that_is_not_applied_yet(loaded):
    repair(repair(loaded, ["lm_head"]))
    assert [path.rpartition(".")[2] for path in plan_of(loaded).layers] == ["down_proj", "lm_head"]


def test_a_model_that_shares_a_config_gets_no_plan_and_spoils_none(tmp_path):
    first = repair(language.base().float(), DOWN)
    second = type(first)(first.config)
    assert plan_of(trainer_of(second)).layers == ()
    repair(second, ["lm_head"])
    first.save_pretrained(tmp_path)
    assert plan_of(repair(language.load(tmp_path))).layers == DOWN


@pytest.mark.parametrize("kind", ["LoraConfig", "PromptTuningConfig"])
def test_an_adapters_config_is_saved_with_the_plan_of_its_own_model(kind, tmp_path):
    import peft

    settings = {"num_virtual_tokens": 2} if kind == "PromptTuningConfig" else {}
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    has_plan = []
    for base in (repair(language.base(), DOWN), language.base()):
        peft.get_peft_model(base, config).save_pretrained(tmp_path)
        has_plan.append("halfstep_plan" in (tmp_path / "adapter_config.json").read_text())
    assert has_plan == [True, False]


def test_merging_keeps_the_plans_of_both_the_base_and_the_adapter(tmp_path):
    import peft

    repair(language.base(), ["lm_head"]).save_pretrained(tmp_path / "base")
    language.ADAPTED.repaired("rescaled").save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(language.load(tmp_path / "base"), tmp_path / "adapter")
    assert plan_of(repair(model.merge_and_unload())).layers == (*DOWN, "lm_head")


def test_the_line_for_a_repaired_part_names_its_layers_in_the_whole():
    model = Net()
    repair(model.net, ["1"])
    with pytest.warns(RuntimeWarning, match=r"halfstep\.repair\(model, \['net\.1'\]\)"):
        model.state_dict()


def test_a_plan_from_qlora_with_float32_activations_serves_in_float16():
    import peft
    from support.zoo.on_torch import quantized

    def build():
        model = language.base()
        mlp = model.model.layers[0].mlp
        mlp.gate_proj.weight.data *= 3e3
        mlp.down_proj.weight.data /= 2e4
        return model

    trained = language.with_lora(peft.prepare_model_for_kbit_training(quantized(build(), 4)))
    report = halfstep.diagnose(trained, language.IDS, lambda m, ids: m(ids, labels=ids).loss)
    expected = language.hidden_states(build().float())
    assert_close(language.hidden_states(repair(build(), report)), expected)


@pytest.mark.costly
def test_a_compiled_lightning_module_whose_step_takes_no_index():
    module = torch.compile(stored.lightning_class()(), backend="eager")
    plugin = halfstep.lightning.Precision(heal=True)
    with messages.recorded():
        lightning.Trainer(plugins=[plugin], max_steps=1, **QUIET).fit(module, DataLoader(stored.X))
    assert plugin.status().applied_steps == 1


def test_a_trainer_in_float32_leaves_a_carried_plan_alone(loaded):
    assert plan_of(trainer_of(loaded, dtype=torch.float32)).layers == ()


def test_each_model_from_model_init_gets_the_plan_that_it_carries(loaded, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in language.IDS]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, save_strategy="no", use_cpu=True
    )
    trainer = transformers.Trainer(
        model_init=lambda: language.with_lora(language.load(tmp_path)),
        args=arguments,
        train_dataset=rows,
    )
    halfstep.transformers.prepare(trainer).train()
    assert trainer.accelerator.scaler.status().applied_steps == 1
    assert np.isfinite(trainer.evaluate(rows)["eval_loss"])


def test_layers_that_a_loaded_model_lacks_are_named_and_the_others_are_repaired(tmp_path):
    repair(language.base(), [*DOWN, "lm_head"]).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path, **language.HALF)
    with pytest.warns(RuntimeWarning, match="names lm_head, which this model lacks"):
        repair(model)
    assert_close(language.hidden_states(model), language.BASE.expected())


def test_a_backbone_that_another_head_keeps_under_a_name_of_its_own(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1, d_kv=4)
    layer = "encoder.block.0.layer.1"
    repair(transformers.T5ForConditionalGeneration(config), [layer]).save_pretrained(tmp_path)
    model = transformers.T5ForSequenceClassification.from_pretrained(tmp_path)
    assert plan_of(repair(model)).layers == (f"transformer.{layer}",)


@pytest.mark.parametrize("apply", [repair, trainer_of, lambda m: repair(m, missing_ok=True)])
def test_a_malformed_plan_in_a_config_is_refused_with_its_place(apply):
    model = language.base().float()
    model.config.halfstep_plan = {"version": 1, "layers": "\x1b[2J", "structure": []}
    with pytest.raises(ValueError, match="`halfstep_plan` in the config") as caught:
        apply(model)
    assert "\x1b" not in str(caught.value)
    assert plan_of(model).layers == ()


@pytest.mark.parametrize("column", ["float32", "rescaled", "full_range"])
def test_a_plan_moves_between_a_model_with_adapters_and_one_without(column):
    from_adapted = plan_of(language.ADAPTED.repaired(column))
    base = repair(language.base(), Plan.from_json(from_adapted.to_json()))
    assert_close(language.hidden_states(base), language.BASE.expected())
    adapted = repair(language.ADAPTED.build(), plan_of(base))
    assert_close(language.hidden_states(adapted), language.ADAPTED.expected())


def test_a_long_plan_is_told_as_a_file_to_save(tmp_path, monkeypatch):
    def build():
        return nn.Sequential(*[nn.Linear(2, 2) for _ in range(200)])

    model = repair(build(), [str(index) for index in range(200)])
    with pytest.warns(RuntimeWarning, match="halfstep has repaired this Sequential") as caught:
        model.state_dict()
    [warning] = caught
    saving, loading = str(warning.message).split("`")[1::2]
    monkeypatch.chdir(tmp_path)
    exec(f"import pathlib, halfstep; {saving}", {"model": model})
    scope = {"halfstep": halfstep, "model": build()}
    exec(loading, scope)
    assert plan_of(scope["model"]) == plan_of(model)


def test_a_model_with_no_repair_is_saved_without_a_word():
    model = repair(Net(), ["net.1"])
    with warnings.catch_warnings(action="error"):
        assert Net().state_dict().keys() == {f"net.{key}" for key in overflowing().state_dict()}
        assert list(model.net[0].state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("given", [Net().forward, type("Wrapper", (), {"__call__": print})()])
def test_what_only_holds_a_model_is_not_taken_for_a_jax_function(given):
    if not hasattr(given, "__self__"):
        given.model = Net()
    with pytest.raises(TypeError, match="Pass the PyTorch model itself"):
        full_range(given)


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward", "in a function"])
@pytest.mark.costly
def test_a_plan_renews_what_was_compiled_from_the_model_and_nothing_else(way):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def compiled(model):
        if way == "in place":
            model.compile(backend=backend)
        elif way == "forward":
            model.forward = torch.compile(model.forward, backend=backend)
        elif way == "in a function":
            return torch.compile(lambda x: model(x), backend=backend)
        return torch.compile(model, backend=backend) if way == "wrapped" else model

    torch.compiler.reset()
    model = Net()
    run, other = compiled(model), compiled(Net())
    assert np.isnan(PLAIN.output(run)).any()
    PLAIN.output(other)
    repair(model, Plan(["net.1"], rescaled_layers=["net.1"]))
    assert_close(PLAIN.output(run), PLAIN.expected())
    repair(model, ["net"])
    np.testing.assert_allclose(PLAIN.output(run), PLAIN.expected(), atol=1e-5)
    count = len(graphs)
    assert np.isnan(PLAIN.output(other)).any()
    assert len(graphs) == count


@pytest.mark.costly
def test_a_plan_renews_the_compiled_step_of_generate():
    def generate(model):
        config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False)
        config._compile_all_devices = True
        options = {"cache_implementation": "static", "compile_config": config, "do_sample": False}
        return model.generate(language.IDS, max_new_tokens=4, **options).tolist()

    torch.compiler.reset()
    model = language.base()
    before = generate(model)
    assert hasattr(model, "_compiled_call")
    expected = language.base().float().generate(language.IDS, max_new_tokens=4).tolist()
    assert before != generate(repair(model, DOWN)) == expected


def test_a_lightning_checkpoint_of_the_second_release_loads_repaired():
    import halfstep.lightning

    module = stored.lightning_class().load_from_checkpoint(FIXTURES / "lightning_healed_v2.ckpt")
    assert (halfstep.plan_of(module).layers, plan_of(module).rescaled_layers) == (("net.1",), ())
    with torch.autocast("cpu", torch.float16):
        assert module.net(torch.tensor(stored.X)).isfinite().all()


def test_a_lightning_checkpoint_of_weights_with_a_plan_loads_repaired():
    import halfstep.lightning

    module = stored.lightning_class().load_from_checkpoint(FIXTURES / "lightning_weights_v3.ckpt")
    assert halfstep.plan_of(module).rescaled_layers == ("net.1",)


def test_a_plan_in_a_diffusers_config():
    import diffusers

    config = json.loads((FIXTURES / "diffusers_config_v3.json").read_text())
    model = repair(diffusers.VQModel.from_config(config))
    assert plan_of(model).layers == ("decoder.conv_in",)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_plan_and_the_scale_come_back_from_lightnings_own_processes(start_method, tmp_path):
    [result] = launch("notebook_worker.py", tmp_path, start_method, ranks=1)
    assert result["layers"] == ["net.1"]
    assert result["steps"] == [2, 1]
    assert result["after"] == pytest.approx(result["during"], rel=1e-3)
