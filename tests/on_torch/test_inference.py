"""With `heal=True`, evaluation, prediction and generation are healed too."""

import concurrent.futures
import copy
import gc
import io
import time
import types
import weakref

import lightning
import numpy as np
import pytest
import torch
import transformers
from support import messages, on_lightning, on_transformers
from support.tiny_language import make_llama
from support.torch_device import DEVICE
from support.torch_runs import Clamp
from support.versions import needs_a_known_device
from support.zoo import on_torch as zoo
from torch import nn

import halfstep
from halfstep import Fixed

ORDINARY = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
TOO_LARGE = ORDINARY * 3e4
REPAIRED = "Inference: halfstep repaired the model"


def make_network(clamps=False):
    """Its second layer overflows on `TOO_LARGE`. If it `clamps`, the result is still finite."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), nn.Linear(8, 8), *[Clamp()] * clamps, nn.LayerNorm(8)]
    layers[0].weight.data *= 0.5
    layers[1].weight.data *= 16
    return nn.Sequential(*layers, nn.Linear(8, 2)).to(DEVICE)


def make_inputs(too_large):
    return (TOO_LARGE.clamp(-6e4, 6e4) if too_large else ORDINARY).to(DEVICE)


def loss_of(output):
    return (output.float() - 1).square().mean()


def trainer_of(model, heal=True):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    return halfstep.torch.Trainer(
        lambda m, x: loss_of(m(x)), model, optimizer, rule=Fixed(64), heal=heal
    )


def in_float16(call, *args, mode=torch.no_grad, **kwargs):
    with mode(), torch.autocast(DEVICE, torch.float16):
        return call(*args, **kwargs)


def assert_close(actual, expected):
    assert (actual.float().cpu() - expected.cpu()).norm() < 0.01 * expected.norm()


def said(caught):
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


# halfstep.torch.Trainer


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("clamps", [False, True], ids=["nan", "wrong but finite"])
def test_a_call_of_a_trainers_model_gives_float32s_result(clamps, mode):
    x = make_inputs(too_large=True)
    expected = make_network(clamps)(x).detach()
    with pytest.raises(AssertionError):
        assert_close(in_float16(make_network(clamps), x), expected)

    model = make_network(clamps)
    trainer = trainer_of(model)
    trainer.step(make_inputs(too_large=False))
    with messages.recorded() as caught:
        results = [in_float16(model.eval(), x, mode=mode) for _ in range(2)]
    [message] = said(caught)
    assert message.startswith(REPAIRED)
    assert "100% of the multiply-adds are still in float16" in message
    for result in results:
        assert_close(result, expected)
    model.train()
    trainer.step(x)
    assert (trainer.status().applied_steps, trainer.status().healed_steps) == (2, 0)


def test_without_heal_a_call_is_left_alone():
    model = make_network()
    trainer_of(model, heal=False).step(make_inputs(too_large=False))
    assert not in_float16(model, make_inputs(too_large=True)).isfinite().all()


def test_a_part_that_is_called_on_its_own_is_healed():
    model = nn.ModuleDict({"encoder": make_network(), "decoder": nn.Linear(2, 2).to(DEVICE)})
    trainer_of(model)
    x = make_inputs(too_large=True)
    with pytest.warns(RuntimeWarning, match=f"{REPAIRED}.* encoder.1"):
        assert_close(in_float16(model["encoder"], x), make_network()(x).detach())


def test_bad_data_changes_no_layer_and_is_told_once():
    model = make_network()
    trainer_of(model)
    x = make_inputs(too_large=False).clone()
    x[0, 0] = torch.nan
    with messages.recorded() as caught:
        results = [in_float16(model, x) for _ in range(3)]
    [message] = said(caught)
    assert "fails in float32 too. Array 0 of the batch" in message
    assert all(result[0].isnan().all() and result[1:].isfinite().all() for result in results)
    assert not halfstep.plan_of(model).layers


def test_a_call_changes_state_and_draws_numbers_once():
    class Streams(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) + self.calls + torch.rand(())

    def stream(run, heal):
        model = Streams(*make_network(), nn.BatchNorm1d(2).to(DEVICE))
        trainer_of(model, heal)
        outputs = []
        model[0].register_forward_hook(lambda *_: outputs.append(None))
        results = [run(model, make_inputs(too_large)) for too_large in (False, False, True, True)]
        return torch.stack(results).float().detach(), model[-1].running_mean, len(outputs)

    with pytest.warns(RuntimeWarning, match=REPAIRED):
        actual = stream(in_float16, heal=True)
    expected = stream(lambda model, x: model(x), heal=False)
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0.01)


def test_an_error_of_float16_is_healed_and_any_other_is_left_as_it_was():
    class CaughtError(Exception):
        pass

    model = make_network()
    trainer_of(model)

    def insist(module, args, output):
        assert output.isfinite().all()

    model.register_forward_hook(insist)
    x = make_inputs(too_large=True)
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        assert_close(in_float16(model, x), make_network()(x).detach())

    captured = []

    def capture(module, args):
        captured.append(args[0])
        raise CaughtError

    model[1].register_forward_pre_hook(capture)
    with pytest.raises(CaughtError):
        in_float16(model, x)
    assert len(captured) == 1


def test_a_watched_model_is_copied_pickled_traced_and_freed_as_any_other():
    model = nn.ModuleDict({"network": make_network(), "recurrent": nn.GRU(2, 2)})
    trainer = trainer_of(model)
    network = model["network"].eval()
    x = make_inputs(too_large=False)
    expected = in_float16(network, x)

    stored = io.BytesIO()
    torch.save(model, stored)
    assert b"halfstep" not in stored.getvalue()
    twin = copy.deepcopy(network)
    twin[-1].bias.data += 1
    assert_close(in_float16(twin, x) - 1, expected.float())
    replica = network._replicate_for_data_parallel()
    assert replica._compiled_call_impl is None
    compiled = torch.compile(network, backend="eager", fullgraph=True)
    assert_close(in_float16(compiled, x), expected.float())
    assert_close(torch.export.export(network, (x,)).module()(x), expected.float())
    assert_close(torch.fx.symbolic_trace(network)(x), expected.float())

    unused = make_network()
    reference = weakref.ref(unused)
    gc.disable()
    try:
        trainer = trainer_of(unused)
        del trainer, unused
        assert reference() is None
    finally:
        gc.enable()


class Holder(nn.Module):
    """The compiler starts on a user's `forward`, where it may pass over one of PyTorch's own."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * 2


class CountingBackend:
    """Runs graphs as the backend "eager" does, and counts those runs."""

    runs = 0

    def __call__(self, graph, example_inputs):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run


@pytest.mark.parametrize("path", ["", "inner"], ids=["model", "child"])
def test_a_module_that_is_compiled_in_place_later_is_healed_and_stays_compiled(path):
    torch.compiler.reset()
    model = Holder(Holder(make_network()))
    module = model.get_submodule(path)
    x = make_inputs(too_large=True)
    expected = module(x).detach()
    assert not in_float16(module, x).isfinite().all()
    trainer_of(model).step(make_inputs(too_large=False))
    replaced, backend = CountingBackend(), CountingBackend()
    module.compile(backend=replaced)
    module.compile(backend=backend)

    with pytest.warns(RuntimeWarning, match=REPAIRED):
        assert_close(in_float16(module, x), expected)
    backend.runs = 0
    assert_close(in_float16(module, x), expected)
    assert backend.runs > 0
    assert replaced.runs == 0


def test_a_model_that_is_compiled_in_place_later_is_copied_and_pickled_as_any_other():
    torch.compiler.reset()
    model = Holder(make_network())
    trainer_of(model)
    model.compile(backend="eager")
    stored = io.BytesIO()
    torch.save(model, stored)
    assert b"halfstep" not in stored.getvalue()
    assert model._replicate_for_data_parallel()._compiled_call_impl is None
    twin = copy.deepcopy(model)
    twin.compile(backend="eager")
    assert not in_float16(twin, make_inputs(too_large=True)).isfinite().all()


@needs_a_known_device("recurrent layers")
def test_compiling_a_shallow_copy_leaves_the_original_alone():
    """A recurrent layer hands all its attributes to such a copy."""
    model = nn.GRU(8, 2).to(DEVICE)
    x = make_inputs(too_large=False)
    expected = model(x)[0].detach()
    trainer_of(model)
    copy.copy(model).compile(backend="eager")
    assert_close(model(x)[0], expected)


def make_nested_network():
    """A trace runs the layer that overflows, and then hands its result to the child "2"."""
    network = make_network()
    return nn.Sequential(network[0], nn.Sequential(network[1]), *network[2:])


def test_a_part_that_is_given_nan_is_named_and_the_data_is_not_blamed():
    model = make_nested_network()
    x = make_inputs(too_large=True)
    assert model(x).isfinite().all()
    trainer_of(model)
    traced = torch.fx.symbolic_trace(model)
    with messages.recorded() as caught:
        assert not in_float16(traced, x).isfinite().all()
    [message] = [each for each in said(caught) if "the result holds NaN or inf" in each]
    assert "'2', a part of the model, was given NaN or inf" in message
    assert "from the data, or from code before it that halfstep does not see" in message
    assert "Call the model itself" in message
    assert "fails in float32 too" not in message


@pytest.mark.parametrize("fix", [trainer_of, halfstep.full_range], ids=["trainer", "full_range"])
def test_a_trace_gives_float32s_result_with_the_fixes_that_the_message_names(fix):
    model = make_nested_network()
    x = make_inputs(too_large=True)
    expected = model(x).detach()
    trainer_of(model)
    traced = torch.fx.symbolic_trace(model)
    fix(traced)
    with messages.recorded():
        assert_close(in_float16(traced, x), expected)


def test_each_evaluation_after_training_is_checked():
    model = make_network(clamps=True)
    trainer = trainer_of(model)
    in_float16(model.eval(), make_inputs(too_large=False))
    model.train()
    trainer.step(make_inputs(too_large=False))
    x = make_inputs(too_large=True)
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        assert_close(in_float16(model.eval(), x), make_network(clamps=True)(x).detach())


RESULTS = {
    "beside an array": (lambda y: {"y": y, "ids": np.arange(3)}, lambda result: result["y"]),
    "in an object": (lambda y: types.SimpleNamespace(y=y), lambda result: result.y),
    "as numbers": (lambda y: y.tolist(), torch.tensor),
}


@pytest.mark.parametrize(("pack", "unpack"), RESULTS.values(), ids=RESULTS)
def test_a_result_of_any_form_is_looked_into(pack, unpack):
    model = make_network()
    model.register_forward_hook(lambda module, args, output: pack(output))
    trainer_of(model)
    in_float16(model, make_inputs(too_large=False))
    x = make_inputs(too_large=True)
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        assert_close(unpack(in_float16(model, x)), make_network()(x).detach())


class MasksZeros(nn.Linear):
    """Gives -inf where its input is 0, and overflows to -inf where that is 1e3."""

    def __init__(self, width):
        super().__init__(width, width, bias=False, device=DEVICE)
        self.weight.data = torch.eye(width, device=DEVICE) * -1e3

    def forward(self, x):
        return super().forward(x).masked_fill(x == 0, -torch.inf)


def test_minus_inf_is_healed_unless_float32_gives_it_too():
    model = MasksZeros(2)
    other = copy.deepcopy(model)
    trainer_of(model), trainer_of(other)
    with messages.recorded() as caught:
        in_float16(other, torch.tensor([[1.0, 0.0]], device=DEVICE))
        in_float16(model, torch.ones(1, 2, device=DEVICE))
    assert said(caught) == []
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        result = in_float16(model, torch.tensor([[1.0, 1e3]], device=DEVICE))
    assert_close(result, torch.tensor([[-1e3, -1e6]]))


def test_an_overflow_to_minus_inf_is_found_after_a_true_mask():
    model = MasksZeros(3)
    trainer_of(model)
    with messages.recorded() as caught:
        in_float16(model, torch.tensor([[0.0, 1.0, 1.0]], device=DEVICE))
        in_float16(model, torch.tensor([[0.0, 0.0, 1.0]], device=DEVICE))
    assert said(caught) == []
    x = torch.tensor([[0.0, 1.0, 1.0], [0.0, 1.0, 1e3]], device=DEVICE)
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        result = in_float16(model, x)
    torch.testing.assert_close(result, MasksZeros(3)(x), rtol=1e-3, atol=0)


@pytest.mark.parametrize("too_large", [False, True], ids=["healthy", "broken"])
def test_threads_that_call_a_model_take_turns(too_large):
    model = make_network().eval()
    model[0].register_forward_hook(lambda *_: time.sleep(0.002))
    trainer_of(model)
    x = make_inputs(too_large)
    with messages.recorded() as caught, concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: in_float16(model, x), range(12), timeout=60))
    for result in results:
        assert_close(result, make_network()(x).detach())
    assert len(said(caught)) == too_large
    assert halfstep.plan_of(model).layers == halfstep.plan_of(model).rescaled_layers
    assert bool(halfstep.plan_of(model).layers) == too_large


def test_a_step_may_hand_a_call_to_another_thread():
    def in_a_thread(model, x):
        target = pool.submit(in_float16, model, x).result(timeout=30)
        return loss_of(model(x) - target / 2)

    model = make_network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = halfstep.torch.Trainer(in_a_thread, model, optimizer, rule=Fixed(64), heal=True)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        trainer.step(make_inputs(too_large=False))
    assert trainer.status().applied_steps == 1


def test_the_evaluation_of_a_run_that_diverges_changes_no_layer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 2.0)
    trainer = halfstep.torch.Trainer(lambda m, x: loss_of(m(x)), model, optimizer, heal=True)
    x = make_inputs(too_large=False)
    with messages.recorded() as caught:
        for _ in range(6):
            trainer.step(x)
            in_float16(model, x)
    assert any("Inference" in message and "diverging" in message for message in said(caught))
    assert not halfstep.plan_of(model).layers


# Transformers


class WithLoss(nn.Module):
    def __init__(self, clamps):
        super().__init__()
        self.network = make_network(clamps)

    def forward(self, x, labels):
        output = self.network(x)
        return {"loss": loss_of(output - labels), "logits": output}


def rows(too_large):
    return [{"x": x, "labels": torch.zeros(2)} for x in make_inputs(too_large).cpu()]


def transformers_trainer(model, data, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    return on_transformers.make_trainer(transformers.Trainer, model, data, folder, optimizer)


@pytest.mark.parametrize("clamps", [False, True], ids=["nan", "wrong but finite"])
def test_evaluate_and_predict_are_healed(clamps, tmp_path):
    def make():
        return transformers_trainer(WithLoss(clamps), rows(too_large=False), tmp_path)

    expected = make().predict(rows(too_large=True))
    trainer = halfstep.transformers.prepare(make(), heal=True)
    trainer.train()
    trainer.evaluate(rows(too_large=False))
    with messages.recorded() as caught:
        loss = trainer.evaluate(rows(too_large=True))["eval_loss"]
        actual = trainer.predict(rows(too_large=True))
    [message] = said(caught)
    assert message.startswith(REPAIRED)
    assert loss == pytest.approx(expected.metrics["test_loss"], rel=0.01)
    assert_close(torch.tensor(actual.predictions), torch.tensor(expected.predictions))
    assert "forward" not in vars(trainer.model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("broken", [False, True], ids=["healthy", "broken"])
def test_a_prepared_trainers_model_generates_float32s_tokens(broken, cache, mode, tmp_path):
    def generate(model):
        prompt = torch.arange(3, 9, device=DEVICE).reshape(2, 3)
        options = {"cache_implementation": cache, "disable_compile": True}
        with mode():
            return model.generate(
                prompt,
                max_new_tokens=4,
                min_new_tokens=4,
                output_logits=True,
                return_dict_in_generate=True,
                **options,
            )

    expected = generate(make_llama(broken).half().float().eval().to(DEVICE))
    model = make_llama(broken).half().eval().to(DEVICE)
    halfstep.transformers.prepare(transformers_trainer(model, [], tmp_path), heal=True)
    with messages.recorded() as caught:
        actual = generate(model)
    assert [REPAIRED in message for message in said(caught)] == [True] * broken
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


def test_a_token_that_overflows_in_the_middle_of_a_text_is_healed(tmp_path):
    def logits(model):
        ids = torch.arange(3, 9, device=DEVICE)[None]
        cache = transformers.DynamicCache()
        with torch.no_grad():
            steps = [model(token, past_key_values=cache).logits for token in ids.split(1, dim=1)]
        assert cache.get_seq_length() == 6
        return torch.cat(steps, dim=1)

    def make():
        model = make_llama().eval()
        model.model.embed_tokens.weight.data[:, 0] = 0
        model.model.embed_tokens.weight.data[6, 0] = 10
        mlp = model.model.layers[0].mlp
        mlp.gate_proj.weight.data[0, 0] = mlp.up_proj.weight.data[0, 0] = 300
        model.model.layers[0].self_attn.o_proj.weight.data[0] = 0
        return model.half().to(DEVICE)

    assert logits(make())[0].isfinite().all(-1).tolist()[:4] == [True, True, True, False]
    model = make()
    halfstep.transformers.prepare(transformers_trainer(model, [], tmp_path), heal=True)
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        assert_close(logits(model), logits(make().float()))


@needs_a_known_device("support in bitsandbytes")
def test_an_8_bit_model_that_is_called_before_it_trains_is_left_whole(tmp_path):
    def logits(heal):
        with torch.device(DEVICE):
            model = zoo.quantized(make_llama(), 8)
        torch.manual_seed(0)
        model = zoo.with_lora(model, None).eval()
        halfstep.transformers.prepare(transformers_trainer(model, [], tmp_path), heal=heal)
        with torch.no_grad():
            return [model(torch.arange(3, 9, device=DEVICE)[None]).logits for _ in range(2)]

    torch.testing.assert_close(logits(heal=True), logits(heal=False), rtol=0, atol=0)


# Lightning


class Module(lightning.LightningModule):
    def __init__(self, clamps=False):
        super().__init__()
        self.network = make_network(clamps)

    def training_step(self, x):
        return loss_of(self.network(x))

    def validation_step(self, x):
        self.log("val_loss", loss_of(self.network(x)))

    def predict_step(self, x, batch_idx, dataloader_idx=0):
        return self.network(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def loader(too_large):
    return torch.utils.data.DataLoader([make_inputs(too_large).cpu()] * 2, batch_size=None)


@pytest.mark.parametrize("clamps", [False, True], ids=["nan", "wrong but finite"])
def test_validation_in_fit_is_healed(clamps):
    trainer = on_lightning.make_trainer(halfstep.lightning.Precision(heal=True))
    module = Module(clamps)
    with messages.recorded() as caught:
        trainer.fit(module, loader(too_large=False), loader(too_large=True))
    [message] = said(caught)
    assert message.startswith(REPAIRED)
    expected = loss_of(make_network(clamps)(make_inputs(too_large=True))).item()
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(expected, rel=0.01)
    assert module.network._compiled_call_impl is None


def test_lightnings_predict_is_healed():
    trainer = on_lightning.make_trainer(halfstep.lightning.Precision(heal=True))
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        [actual, _] = trainer.predict(Module(), loader(too_large=True))
    assert_close(actual, make_network()(make_inputs(too_large=True)).detach())


def test_a_validation_loss_that_is_not_healed_is_told():
    trainer = on_lightning.make_trainer(halfstep.lightning.Precision())
    with pytest.warns(RuntimeWarning, match="'val_loss' is nan.*heal=True"):
        trainer.validate(Module(), loader(too_large=True), verbose=False)


def test_each_of_several_loaders_is_checked():
    trainer = on_lightning.make_trainer(halfstep.lightning.Precision(heal=True))
    with pytest.warns(RuntimeWarning, match=REPAIRED):
        _, [actual, _] = trainer.predict(Module(clamps=True), [loader(False), loader(True)])
    assert_close(actual, make_network(clamps=True)(make_inputs(too_large=True)).detach())


def test_a_moving_average_that_a_hook_makes_is_healed():
    class Averages(Module):
        def on_train_start(self):
            self.average = copy.deepcopy(self.network)

        def validation_step(self, x):
            self.log("val_loss", loss_of(self.average(x)))

    plugin = halfstep.lightning.Precision(heal=True)
    trainer = on_lightning.make_trainer(plugin, num_sanity_val_steps=0)
    with pytest.warns(RuntimeWarning, match=f"{REPAIRED}.*average.1"):
        trainer.fit(Averages(), loader(too_large=False), loader(too_large=True))
    assert trainer.callback_metrics["val_loss"].isfinite()
