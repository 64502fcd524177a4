"""`full_range` and rescaled plans on whole PyTorch models, against float32."""

import copy
import functools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import torch_range
from support.torch_device import DEVICE
from support.torch_products import Products
from support.torch_range import (
    assert_trains_in_float16,
    distance,
    gradient,
    in_float32,
    inputs,
    loss_fn,
    overflowing,
    stored_bytes,
)
from support.versions import needs_a_known_device
from support.zoo.on_torch import Apply, Recurrent
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import diagnose, full_range, repair

pytestmark = pytest.mark.usefixtures("on_torch_device")


def under_autocast(model, x):
    with torch.autocast(DEVICE, torch.float16):
        return loss_fn(model, x)


def with_frozen_base(dtype):
    """Only the first layer is trained, so its gradient passes through all the others."""
    model = overflowing()
    model[1:].to(dtype).requires_grad_(False)
    return model


def test_the_model_of_these_tests_fails_in_float16():
    assert under_autocast(overflowing(), inputs()).isnan()


@pytest.mark.parametrize("loss", [loss_fn, under_autocast])
def test_it_needs_no_loss_scale_and_ignores_autocast(loss):
    model = overflowing()
    assert full_range(model) is model
    assert_trains_in_float16(model, overflowing(), loss)


def test_a_backward_pass_under_autocast():
    one_output = nn.Linear(16, 1).requires_grad_(False)
    model = full_range(nn.Sequential(nn.Linear(16, 16), one_output))
    with torch.autocast(DEVICE, torch.float16):
        actual = gradient(model)
    assert torch.equal(actual, gradient(model))


@pytest.mark.parametrize("make_scaler", [torch.amp.GradScaler, halfstep.torch.GradScaler])
def test_beside_a_scaler_it_trains_as_float32_does(make_scaler):
    def train(model, scaler):
        optimizer = torch.optim.SGD(model.parameters(), 0.01 / torch_range.TINY)
        for seed in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_fn(model, inputs(seed))).backward()
            scaler.step(optimizer)
            scaler.update()
        return (model[0].weight - overflowing()[0].weight).detach()

    expected = train(overflowing(), torch.amp.GradScaler(DEVICE, enabled=False))
    assert distance(train(full_range(overflowing()), make_scaler(DEVICE)), expected) < 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frozen_weights_stay_as_they_are_stored(dtype):
    model = with_frozen_base(dtype)
    reference = in_float32(model)
    before = stored_bytes(model), list(model.state_dict())
    assert_trains_in_float16(full_range(model), reference)
    assert (stored_bytes(model), list(model.state_dict())) == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float32_plan_does_not_widen_frozen_weights_either(dtype):
    model = with_frozen_base(dtype)
    reference = in_float32(model)
    before = stored_bytes(model)
    repair(model, ["1", "2", "3", "4"])
    assert distance(gradient(model), gradient(reference)) < 1e-4
    assert stored_bytes(model) == before


@pytest.mark.parametrize("make", [nn.Linear, nn.Embedding, nn.LayerNorm])
def test_training_a_float16_weight_is_warned_of(make):
    layer = full_range(make(16, 16).half())
    result = layer(torch.arange(4) if make is nn.Embedding else inputs())
    with pytest.warns(RuntimeWarning, match="trains a float16 weight"):
        result.sum().backward()


@pytest.mark.parametrize("halved_first", [True, False])
def test_a_parent_that_casts_to_the_dtype_of_a_repaired_layer(halved_first):
    class Casting(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(16, 16)
            self.down = nn.Linear(16, 16)

        def forward(self, x):
            return self.down(self.up(x).square().to(self.down.weight.dtype))

    model = Casting().half().float().requires_grad_(False)
    expected = model(inputs() * 1e3)
    if halved_first:
        repair(model.half(), ["up", "down"])
    else:
        full_range(model.down)
        repair(model, ["up"]).half()
    assert distance(model((inputs() * 1e3).half()), expected) < 2e-3
    assert model.down.weight.dtype == torch.float16


def test_a_forward_that_is_replaced_afterwards_is_treated_too():
    layer = full_range(nn.Linear(16, 4).half().requires_grad_(False))
    layer.forward = lambda x: x @ layer.weight.T
    assert distance(layer(inputs() * 1e6), inputs() * 1e6 @ layer.weight.float().T) < 2e-3


def test_threads_that_start_on_a_fresh_model_together():
    x = inputs()
    with ThreadPoolExecutor(2) as pool:
        for _ in range(50):
            layer = full_range(nn.Linear(16, 16).half().requires_grad_(False))
            first, second = pool.map(layer, [x, x])
            assert torch.equal(first, second)


def test_a_replica_is_freed_without_the_collector():
    replica = full_range(nn.Linear(2, 2))._replicate_for_data_parallel()
    reference = weakref.ref(replica)
    del replica
    assert reference() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_with_float16_weights_runs_in_float16_and_that_is_told():
    scripted = torch.jit.script(nn.Linear(16, 4).half())
    model = full_range(nn.Sequential(scripted))
    with pytest.warns(RuntimeWarning, match="could not widen a scripted module"):
        result = model(inputs())
    assert torch.equal(result, scripted.forward(inputs().half()).float())


def test_another_librarys_operator_is_not_taken_for_pytorchs():
    @torch.library.custom_op("elsewhere::linear", mutates_args=())
    def linear_and_relu(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x @ weight.T).relu()

    x = inputs()[0]
    model = full_range(Apply(lambda x: torch.ops.elsewhere.linear(x, x)))
    assert torch.equal(model(x), linear_and_relu(x, x))


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(6), lambda: Counting()])
def test_state_that_was_widened_in_inference_mode_can_still_be_trained_with(make):
    layer = full_range(make().half().requires_grad_(False))
    with torch.inference_mode():
        layer(inputs())
    x = inputs().requires_grad_()
    layer(x).square().sum().backward()
    assert x.grad.isfinite().all()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return x * self.count.add_(1)


def test_applying_it_twice_changes_nothing_and_keeps_float32_layers():
    model = full_range(full_range(overflowing()))
    assert torch.equal(gradient(model), gradient(full_range(overflowing())))
    model = full_range(repair(overflowing(), ["0"]))
    assert torch.equal(model[0](inputs()), overflowing()[0](inputs()))
    assert not torch.equal(model[4](inputs()), overflowing()[4](inputs()))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = overflowing()
        self.reentrant = reentrant

    def forward(self, x):
        run = functools.partial(checkpoint, use_reentrant=self.reentrant)
        x = run(self.layers[1], self.layers[0](x))
        x = run(lambda x: (x @ x.mT / 1e12).softmax(-1) @ x, x)  # Products that no module holds.
        return self.layers[2:](x)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    assert_trains_in_float16(full_range(Checkpointed(reentrant)), Checkpointed(reentrant))


def with_graph_break():
    model = overflowing()
    model.insert(2, Apply(torch.compiler.disable(lambda x: x @ torch.eye(16, device=x.device))))
    return model


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (overflowing, {"backend": "aot_eager", "fullgraph": True}),
        pytest.param(with_graph_break, {"backend": "aot_eager"}, marks=pytest.mark.costly),
        pytest.param(
            lambda: with_frozen_base(torch.float16),
            {"backend": "aot_eager", "fullgraph": True, "dynamic": True},
            marks=pytest.mark.costly,
        ),
        pytest.param(overflowing, {"fullgraph": True}, marks=pytest.mark.slow),
    ],
    ids=["whole", "graph break", "frozen and dynamic", "inductor"],
)
def test_compilation(build, settings):
    torch.compiler.reset()
    compiled = torch.compile(full_range(build()), **settings)
    assert distance(gradient(compiled, under_autocast), gradient(in_float32(build()))) < 0.01


def compile_in_place(model, index, **settings):
    model[index].compile(**settings)


def compile_forward(model, index, **settings):
    model[index].forward = torch.compile(model[index].forward, **settings)


def compile_and_replace(model, index, **settings):
    model[index] = torch.compile(model[index], **settings)


@pytest.mark.costly
@pytest.mark.parametrize("treated_first", [True, False])
@pytest.mark.parametrize("compile_part", [compile_in_place, compile_forward, compile_and_replace])
def test_parts_that_are_compiled_on_their_own(compile_part, treated_first):
    torch.compiler.reset()
    model = full_range(overflowing()) if treated_first else overflowing()
    for index in (1, 4):
        compile_part(model, index, backend="aot_eager", fullgraph=True)
    if not treated_first:
        full_range(model)
    assert distance(gradient(model), gradient(overflowing())) < 0.01


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_function_that_a_layer_calls(backend):
    def attend(x):
        return (x @ x.mT / 1e12).softmax(-1) @ x

    def build(function):
        model = overflowing()
        return model.insert(2, Apply(function))

    torch.compiler.reset()
    model = full_range(build(torch.compile(attend, backend=backend)))
    assert distance(gradient(model), gradient(build(attend))) < 0.01


def test_a_product_that_is_written_into_a_half_precision_tensor():
    table = torch.zeros(6, 6, dtype=torch.float16)
    x = inputs()[0]
    with Products() as products:
        full_range(Apply(lambda x: torch.mm(x, x.T, out=table).addmm_(x, x.T)))(x)
    assert distance(table, 2 * x @ x.T) < 2e-3
    assert products.float16_share == 1


def test_a_compiled_graph_multiplies_in_float16():
    from torch._dynamo.backends.common import aot_autograd

    dtypes = []

    def record(graph, _):
        for node in graph.graph.nodes:
            if "mm" in str(node.target):
                dtypes.append(node.meta["val"].dtype)
        return graph

    torch.compiler.reset()
    model = full_range(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 2)))
    gradient(torch.compile(model, backend=aot_autograd(fw_compiler=record), fullgraph=True))
    assert dtypes == [torch.float16] * 5


def test_a_gradient_penalty():
    def penalty(model, x):
        x.requires_grad_()
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    reference = overflowing()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = gradient(reference, penalty)
    assert distance(gradient(full_range(overflowing()), penalty), expected) < 0.01


def test_replicas_in_threads():
    model = full_range(with_frozen_base(torch.float16))

    def replica_of(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
        replica._parameters = dict(module._parameters)
        return replica

    def loss(model, x):
        with ThreadPoolExecutor(2) as pool:
            losses = pool.map(loss_fn, [replica_of(model), replica_of(model)], x.chunk(2))
            return sum(losses) / 2

    expected = gradient(in_float32(with_frozen_base(torch.float16)))
    assert distance(gradient(model, loss), expected) < 0.01


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_in_half_precision_takes_no_fused_shortcut(mode):
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        layer.linear1.weight.data *= 1e3
        layer.linear2.weight.data *= 1e3
        return nn.TransformerEncoder(layer, 2).half().eval()

    with mode():
        assert build()(inputs().half()).isnan().any()
        actual = full_range(build())(inputs().half())
        assert distance(actual, build().float()(inputs().half().float())) < 2e-3


class Careful(nn.Linear):
    """It does what models do when they see float16."""

    def forward(self, x):
        x = super().forward(x.to(self.weight.dtype)) * 1e5
        if x.dtype == torch.float16 or self.weight.dtype == torch.float16:
            x = x.clamp(-65504, 65504)
        return x.type_as(self.weight).to(torch.float16).half()


def test_a_model_that_clamps_or_casts_for_float16_gives_its_float32_result():
    layer = Careful(16, 8).half().requires_grad_(False)
    expected = nn.functional.linear(inputs(), layer.weight.float(), layer.bias.float()) * 1e5
    assert distance(full_range(layer)(inputs()), expected) < 2e-3
    assert layer.weight.dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer, new: layer.weight.data.copy_(new),
        lambda layer, new: layer.load_state_dict({"weight": new}),
        lambda layer, new: setattr(layer.weight, "data", new),
    ],
    ids=["through data", "by loading", "by replacing"],
)
@needs_a_known_device("lazy clones, by which a write is noticed")
def test_a_frozen_weights_scale_is_kept_until_it_is_written_to(dtype, write):
    layer = full_range(nn.Linear(16, 8, bias=False).to(dtype).requires_grad_(False))
    with Products() as first:
        layer(inputs())
    with Products() as second:
        layer(inputs())
    assert (first.names["linalg_vector_norm"], second.names["linalg_vector_norm"]) == (2, 1)
    new = layer.weight * 1e4
    write(layer, new)
    assert distance(layer(inputs()), inputs() @ new.float().T) < 2e-3


def test_products_of_one_input_narrow_it_once_and_notice_a_write():
    class Three(nn.ModuleList):
        def forward(self, x):
            x = x.clone()
            shared = self[0](x) + self[1](x)
            return shared + self[2](x.mul_(1e6))

    model = Three(nn.Linear(16, 8) for _ in range(3))
    expected = model(inputs())
    with Products() as products:
        actual = full_range(model)(inputs())
    assert products.names["div"] == 3 + 2  # The weights, and the input before and after the write.
    assert distance(actual, expected) < 2e-3


def test_a_product_saves_its_input_in_float16():
    saved = []
    x = inputs().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        full_range(nn.Linear(16, 8))(x)
    large = [tensor for tensor in saved if tensor.untyped_storage().nbytes() >= 2 * x.numel()]
    assert [tensor.dtype for tensor in large] == [torch.float16]


def test_a_layer_that_is_added_later_is_rescaled_too():
    model = full_range(overflowing())
    model[4] = copy.deepcopy(overflowing()[4])
    assert_trains_in_float16(model, overflowing())


@needs_a_known_device("recurrent kernels")
def test_a_recurrence_runs_in_float32_and_that_is_told_and_counted():
    torch.manual_seed(0)
    model = nn.Sequential(Recurrent(16, 16, batch_first=True), nn.Linear(16, 16))
    expected = gradient(copy.deepcopy(model))
    full_range(model)
    with pytest.warns(RuntimeWarning, match="cannot rescale `lstm`"):
        assert distance(gradient(model), expected) < 2e-3
    assert diagnose(model, inputs(), loss_fn).float16_share == pytest.approx(1 / 9)


def test_under_a_transform_products_are_float32_and_that_is_told():
    model = full_range(nn.Linear(16, 2))
    with pytest.warns(RuntimeWarning, match="under torch.func"):
        slopes = torch.func.jacrev(model)(inputs()[0, 0] * 1e6)
    assert torch.equal(slopes, model.weight)


def test_a_rescaled_model_is_healthy_unless_it_needs_more_digits():
    assert diagnose(full_range(overflowing()), inputs(), loss_fn).verdict.startswith("Healthy")

    torch.manual_seed(0)
    angles = nn.Linear(16, 16)
    angles.weight.data *= 300
    model = nn.Sequential(angles, Apply(torch.sin), nn.Linear(16, 64), nn.Linear(64, 2))
    expected = gradient(copy.deepcopy(model))
    assert distance(gradient(full_range(model)), expected) > 0.02
    report = diagnose(model, inputs(), loss_fn)
    assert "needs_digits" in [finding.kind for finding in report.findings]
    assert "0" in report.float32_layers
    assert distance(gradient(repair(model, report)), expected) < 2e-3


@pytest.mark.parametrize("given", [None, "model", {"weight": 1}])
def test_what_is_no_model_is_refused(given):
    with pytest.raises(TypeError, match="full_range"):
        full_range(given)
