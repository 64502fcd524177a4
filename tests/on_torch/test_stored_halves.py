"""Whatever a rescaled model does with its float16 tensors, it gives what float32 ones would."""

import copy
import ctypes

import pytest
import torch
from support.torch_device import DEVICE
from support.versions import COUNTS_STORAGE_USERS
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from halfstep import full_range

pytestmark = pytest.mark.usefixtures("on_torch_device")


class Model(nn.Module):
    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.code = code
        self.first = nn.Linear(8, 8)
        self.second = nn.Linear(8, 8)
        self.table = nn.Parameter(torch.randn(10, 8))
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        return self.code(self, x)


def outcome(model):
    """The result of a second call, the input's gradient, and all that the model stores."""
    torch.manual_seed(1)
    x = torch.randn(4, 8).requires_grad_()
    model(x)
    result = model(x)
    if result.requires_grad:
        result.sin().sum().backward()
    stored = [tensor.float() for tensor in (*model.parameters(), *model.buffers())]
    return [result, x.grad, *stored]


def assert_like_float32(code, mode=torch.enable_grad):
    model = Model(code).half().requires_grad_(False)
    reference = copy.deepcopy(model).float()
    with mode():
        actual = outcome(full_range(model))
        torch.testing.assert_close(actual, outcome(reference), atol=0.02, rtol=0.01)
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


class Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        total.add_(x.mean(0))
        return x.clone()


def assign_data(model, x):
    model.second.weight.data = model.second.weight.data / 2 + x.mean()


WRITES = {
    "in place": lambda m, x: m.mean.add_(x[0]),
    "to many": lambda m, x: torch._foreach_mul_(list(m.second.parameters()), 0.5),
    "after a move": lambda m, x: m.mean.to(x.device).add_(x[0]),
    "after a cast": lambda m, x: m.mean.type_as(x).add_(x[0]),
    "by keyword": lambda m, x: nn.init.constant_(m.mean, 3),
    "with a flag": lambda m, x: F.relu(m.table, inplace=True),
    "by an operator": lambda m, x: torch.ops.aten.add_.Tensor(m.mean, x[0]),
    "one of two results": lambda m, x: torch.max(x, 0, out=(m.mean, x[0].long())),
    "a diagonal": lambda m, x: m.second.weight.data.diagonal().zero_(),
    "one of several views": lambda m, x: m.mean.tensor_split(2)[1].add_(1),
    "at an offset": lambda m, x: m.table[2:].as_strided((8,), (1,), 24).zero_(),
    "a layout": lambda m, x: m.second.weight.t_(),
    "data": assign_data,
    "an autograd function": lambda m, x: Accumulate.apply(x, m.mean),
    "batch norm": lambda m, x: F.batch_norm(x, m.mean, m.variance, training=True),
    "instance norm": lambda m, x: F.instance_norm(x.T[None], m.mean, m.variance),
    "a bag": lambda m, x: F.embedding_bag(torch.arange(4)[None], m.table, max_norm=0.5),
    "a module that is moved": lambda m, x: m.second.to(x.device),
    "a module that is cast": lambda m, x: m.second.to(x.dtype),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_what_is_stored(write, mode):
    def code(model, x):
        write(model, x)
        return model.second(x) + model.mean

    assert_like_float32(code, mode)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "pick",
    [
        lambda table: table[torch.arange(4)],
        lambda table: table.index_select(0, torch.arange(4)),
        lambda table: table[0].expand(4, 8).contiguous(),
        lambda table: table[:8, :4].T.reshape(32).view(4, 8),
    ],
    ids=["index", "select", "contiguous", "reshape"],
)
def test_a_copy_of_a_weight_has_float32s_range(pick, mode):
    def code(model, x):
        hidden = pick(model.table)
        hidden += model.first(x) * 1e6
        return F.layer_norm(hidden, (8,))

    assert_like_float32(code, mode)


@COUNTS_STORAGE_USERS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_takes_values_that_float16_cannot_hold(mode):
    def code(model, x):
        model.mean[:4] = x[0, :4] * 1e6
        return model.mean / 1e6

    assert_like_float32(code, mode)


class ByModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x @ layer.weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.layer.weight, None


by_module = ByModule.apply


def with_hook(model, x):
    hidden = model.first(x)
    hidden.register_hook(lambda gradient: gradient @ model.second.weight)
    return hidden


def with_own_autocast(model, x):
    with torch.autocast(DEVICE, torch.float16, model.table.itemsize == 2):
        return F.layer_norm(F.prelu(x * 1e6, model.variance[:1]), (8,))


def through_bytes(model, x):
    weight = model.first.weight
    return x @ weight.view(torch.uint8).clone().view(weight.dtype)


def with_other_numbers_of_heads(model, x):
    value = model.first(x)[None, None]
    query, key = value.expand(1, 4, 4, 8), value.expand(1, 2, 4, 8)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)


@pytest.mark.parametrize(
    "code",
    [
        lambda model, x: ByModule.apply(x, model.first),
        lambda model, x: by_module(x, model.first),
        lambda model, x: model.table[0],
        with_hook,
        with_own_autocast,
        through_bytes,
        with_other_numbers_of_heads,
    ],
)
def test_unusual_code(code):
    assert_like_float32(code)


class Casting(torch.autograd.Function):
    """A product in its weight's dtype, which can be differentiated any number of times."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return (x.to(weight.dtype) @ weight.T).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        [weight] = ctx.saved_tensors
        return Casting.apply(gradient, weight.T), None


def casting(model, x):
    return Casting.apply(x, model.first.weight).sin()


def plain_gradient(model, x, size):
    return torch.autograd.grad(model(x).sum() * size, x)[0]


def second_derivative(model, x, size):
    [gradient] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum() * size, x)[0]


def compiled_gradient(model, x, size):
    torch.compiler.reset()
    return plain_gradient(torch.compile(model, backend="eager"), x, size)


def checkpointed_gradient(model, x, size):
    checkpoint(model, x, use_reentrant=False).sum().mul(size).backward()
    return x.grad


def assert_gradient_like_float32(code, differentiate, size):
    model = Model(code).half().requires_grad_(False)
    x = torch.randn(4, 8)
    wanted = differentiate(copy.deepcopy(model).float(), x.clone().requires_grad_(), size)
    actual = differentiate(full_range(model), x.clone().requires_grad_(), size)
    torch.testing.assert_close(actual / size, wanted / size, atol=0.005, rtol=0.01)


@pytest.mark.parametrize("size", [1e-10, 1e6])
@pytest.mark.parametrize(
    "differentiate", [second_derivative, compiled_gradient, checkpointed_gradient]
)
def test_a_custom_functions_gradient_has_float32s_range(differentiate, size):
    assert_gradient_like_float32(casting, differentiate, size)


def test_a_hook_on_a_gradient_has_float32s_range_in_compiled_code():
    def code(model, x):
        weight = model.second.weight
        hidden = model.first(x)
        hidden.register_hook(lambda gradient: (gradient.to(weight.dtype) @ weight).float())
        return hidden

    assert_gradient_like_float32(code, compiled_gradient, 1e6)


def test_a_checkpoint_inside_another_may_be_given_a_stored_weight():
    def code(model, x):
        return checkpoint(F.linear, x, model.first.weight, use_reentrant=True).sin()

    assert_gradient_like_float32(code, checkpointed_gradient, 1e6)


def test_a_force_is_right_in_an_evaluation_without_gradients():
    def code(model, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(casting(model, x).sum() * 1e6, x)[0] / 1e6

    assert_like_float32(code, torch.no_grad)


def test_a_custom_function_outside_any_treated_layer_is_left_in_float16():
    model = full_range(Model(casting).half())
    model(torch.ones(8))
    x = torch.ones(8, requires_grad=True)
    (Casting.apply(x, model.first.weight.detach()).sum() * 1e6).backward()
    assert not x.grad.isfinite().any()


def test_a_cast_by_the_name_of_a_class_is_undone_too():
    model = full_range(Model(lambda model, x: x.type("torch.HalfTensor")))
    assert model(torch.full((2,), 1e6)).tolist() == [1e6, 1e6]


def test_an_error_in_a_backward_pass_leaves_no_treatment_behind():
    class Failing(ByModule):
        @staticmethod
        def backward(ctx, gradient):
            raise KeyError("its own")

    model = full_range(Model(lambda model, x: Failing.apply(x, model.first)))
    with pytest.raises(KeyError, match="its own"):
        model(torch.ones(8, requires_grad=True)).sum().backward()
    assert torch.ones(1).half().dtype == torch.float16


def test_containers_among_the_arguments_are_the_callers_own():
    def remember(model, cache):
        cache["keys"].append(model.first(cache["keys"][0]))
        cache["count"] += 1

    cache = {"keys": [torch.ones(8, dtype=torch.float16)], "count": 1}
    full_range(Model(remember))(cache)
    assert (len(cache["keys"]), cache["count"]) == (2, 2)


def test_an_input_that_is_given_twice_is_one_tensor_with_its_attributes():
    class Compare(nn.Module):
        def forward(self, query, key):
            return query is key, query.tag

    x = torch.ones(2, dtype=torch.float16)
    x.tag = "mine"
    assert full_range(Compare())(x, key=x) == (True, "mine")


def test_a_write_to_an_argument_reaches_the_caller():
    state = torch.zeros(8, dtype=torch.float16)
    full_range(Model(lambda model, state: state.add_(1)))(state)
    assert state.tolist() == [1] * 8


@pytest.mark.parametrize(
    "write", [lambda x: x.data.mul_(1e6), lambda x: setattr(x, "data", x.data * 1e6)]
)
def test_a_hidden_write_between_two_products(write):
    def code(model, x):
        hidden = x.clone()
        model.first(hidden)
        write(hidden)
        return model.second(hidden) / 1e6

    x = torch.randn(4, 8)
    torch.testing.assert_close(full_range(Model(code))(x), Model(code)(x), atol=5e-3, rtol=0)


def test_a_kernel_that_is_told_of_float32_finds_it_at_the_address():
    def read(model, x):
        assert model.first.weight.data_ptr() == model.first.weight.data.data_ptr()
        assert model.first.weight.data_ptr() != model.second.weight.data_ptr()
        kind = {4: ctypes.c_float}[model.table.element_size()]
        return kind.from_address(model.table.data_ptr()).value

    model = Model(read).half().cpu()
    assert full_range(model)(torch.ones(8)) == model.table[0, 0].item()


def test_code_that_reads_the_bits_of_float16_runs_as_written_and_that_is_told():
    model = full_range(Model(lambda model, x: x.half().view(torch.int16)))
    with pytest.warns(RuntimeWarning, match="could not widen a Model"):
        assert torch.equal(model(torch.ones(8)), torch.ones(8).half().view(torch.int16))
