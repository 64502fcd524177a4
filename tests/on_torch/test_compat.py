"""The private parts of PyTorch that halfstep leans on. A failure here means that one has moved."""

import contextlib
import inspect
import weakref

import pytest
import torch
import torch.distributed as dist
from support.versions import COUNTS_STORAGE_USERS, needs
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from halfstep import SAM
from halfstep._arrays import torch as arrays
from halfstep.torch import GradScaler, _compat


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Operations(_compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


# Modules


def test_a_modules_tables_hold_even_its_empty_entries():
    norm = nn.BatchNorm1d(2, affine=False)
    buffers, weights = _compat.tables(norm)
    assert buffers["running_mean"] is norm.running_mean
    assert weights == {"weight": None, "bias": None}


def test_a_child_that_is_held_twice_is_listed_twice():
    layer = nn.Linear(1, 1)
    model = nn.Sequential(layer, layer)
    assert _compat.children(model) == {"0": layer, "1": layer} == vars(model)[_compat.CHILDREN]


def test_all_modules_are_listed_once():
    layer = nn.Linear(1, 1)
    model = nn.Sequential(nn.Sequential(layer), layer)
    model.register_module("empty", None)
    assert sorted(_compat.all_modules(model), key=id) == sorted(model.modules(), key=id)


def test_compiling_puts_a_known_name_in_each_path():
    compiled = torch.compile(nn.Linear(1, 1, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{_compat.COMPILED_MODULE}.weight"]


def test_half_goes_through_the_method_that_a_repair_overrides():
    layer = nn.Linear(1, 1)
    calls = []

    def convert(function):
        calls.append(function)
        return _compat.apply_to_tensors(layer, function)

    vars(layer)[_compat.CONVERT] = convert
    assert layer.half().weight.dtype == torch.float16
    assert len(calls) == 1


def test_a_call_goes_through_the_method_that_a_repair_overrides():
    layer = nn.Identity()
    vars(layer)[_compat.CALL] = lambda x: _compat.call(layer, x) + 1
    assert layer(1) == 2


class Functions(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_a_function_mode_can_be_left_and_resumed():
    x = torch.ones(1)
    with Functions() as mode:
        assert _compat.innermost_function_mode() is mode
        _compat.leave_function_mode()
        x.sin()
        _compat.resume_function_mode(mode)
        x.cos()
    assert mode.names == ["cos"]


def test_a_mode_sees_the_parts_of_our_copy_of_multi_head_attention():
    layer = nn.MultiheadAttention(4, 2, bias=False)
    x = torch.randn(3, 1, 4)
    weights = (layer.in_proj_weight, None, None, None, False, 0.0, layer.out_proj.weight, None)
    with Functions() as mode:
        result, _ = _compat.multi_head_attention(x, x, x, 4, 2, *weights)
    assert "linear" in mode.names
    assert torch.equal(result, layer(x, x, x)[0])


def test_views_are_told_from_copies():
    x = torch.ones(2, 2)
    assert _compat.base_of(x.diagonal()) is x
    with torch.inference_mode():
        y = torch.ones(2, 2)
        assert _compat.share_memory(y.reshape(4), y)
        assert not _compat.share_memory(y.T.reshape(4), y)


@COUNTS_STORAGE_USERS
def test_a_tensor_owns_its_memory_until_there_is_a_view_of_it():
    x = torch.ones(2)
    assert _compat.owns_its_memory(x)
    view = x.detach()
    assert not _compat.owns_its_memory(x)
    assert not _compat.owns_its_memory(view)


def test_a_node_knows_its_autograd_function():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    result = Copy.apply(torch.ones(1, requires_grad=True))
    assert _compat.is_backward_of(result.grad_fn, Copy)
    assert not _compat.is_backward_of(result.sin().grad_fn, Copy)


def test_a_node_that_runs_within_a_block_is_freed_with_its_result():
    class Gradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * (1 + _compat.is_autocast_on()))

    x = torch.ones(1, requires_grad=True)
    result = Gradient.apply(x)
    node = weakref.ref(result.grad_fn)
    _compat.run_backward_within(node(), lambda: torch.autocast("cpu"))
    result.backward()
    assert x.grad == 2
    del result
    assert node() is None


def test_autocast_is_noticed():
    with torch.autocast("cpu"):
        assert _compat.is_autocast_on()
    assert not _compat.is_autocast_on()


def test_a_transform_is_noticed():
    seen = []
    torch.func.vmap(lambda x: seen.append(_compat.is_transforming()) or x)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        seen.append(_compat.is_transforming())
    assert [*seen, _compat.is_transforming()] == [True, True, False]


def test_data_parallel_copies_through_the_method_that_a_repair_overrides():
    layer = nn.Linear(1, 1)
    layer.mark = object()
    assert _compat.REPLICATE in inspect.getsource(nn.parallel.replicate)
    assert _compat.replicate(layer).mark is layer.mark


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is (deprecated|not supported)")
def test_scripting_asks_the_method_that_a_repair_overrides():
    layer = nn.Linear(1, 1)
    vars(layer)[_compat.SCRIPT] = nn.ReLU
    assert torch.jit.script(layer).original_name == "ReLU"


def test_an_encoder_that_has_left_its_fused_path_calls_its_layers():
    def calls(leaves):
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 1).eval()
        inputs = []
        linear = encoder.layers[0].linear1
        linear.forward = lambda x: inputs.append(x) or x
        if leaves:
            for module in encoder.modules():
                _compat.leave_fused_path(module)
        with torch.no_grad():
            encoder(torch.ones(1, 2, 4))
        return len(inputs)

    assert (calls(leaves=False), calls(leaves=True)) == (0, 1)


# Autocast, autograd and the compiler


def test_autocast_turns_itself_on_through_the_patched_functions():
    seen = []

    def note(original, *args):
        seen.append(args)
        original(*args)

    with (
        _compat.AUTOCAST_SWITCH.through(note),
        _compat.AUTOCAST_DTYPE.through(note),
        torch.autocast("cpu", torch.float16),
    ):
        assert {("cpu", True), ("cpu", torch.float16)} <= set(seen)


def test_the_accelerator_is_a_type_of_device():
    assert torch.device(_compat.ACCELERATOR).type != "cpu"


def test_a_backward_pass_is_told_from_a_checkpointed_part_that_runs_again():
    seen = []

    def part(x):
        seen.append(_compat.is_in_backward())
        return x.square()

    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(_compat.is_in_backward()))
    checkpoint(part, x, use_reentrant=False).sum().backward()
    assert seen == [False, False, True]


def test_an_operation_says_whether_it_writes_in_place():
    assert _compat.writes_in_place(torch.ops.aten.add_.Tensor)
    assert not _compat.writes_in_place(torch.ops.aten.add.Tensor)


@needs("torch", "2.9", "a compiled backward pass is always autocast before it")
def test_the_compiler_has_a_setting_for_autocast_in_backward_passes():
    from torch._functorch import config

    with config.patch(backward_pass_autocast="same_as_forward"):
        _compat.compile_backward_without_autocast()
        assert config.backward_pass_autocast == "off"


# Optimizers and scalers


def test_only_a_fused_optimizer_takes_the_scale():
    weights = [nn.Parameter(torch.ones(1))]
    assert _compat.takes_scale(torch.optim.Adam(weights, fused=True))
    assert not _compat.takes_scale(torch.optim.Adam(weights))


def test_the_scalers_private_methods_are_those_of_the_stock_class():
    stock = torch.amp.GradScaler
    names = [
        "_lazy_init_scale_growth_tracker",
        "_get_growth_tracker",
        "_found_inf_per_device",
        "_check_inf_per_device",
    ]
    for name in names:
        own = inspect.signature(vars(GradScaler)[name])
        assert list(own.parameters) == list(inspect.signature(getattr(stock, name)).parameters)
    assert "_scale" in vars(stock("cpu"))


# Kernels


def test_the_batched_kernels_compute_what_the_plain_ones_do():
    tensors = [torch.tensor([3.0, -4.0]), torch.tensor([12.0])]
    halves = [tensor.half() for tensor in tensors]
    assert arrays.squares(halves, torch.device("cpu")) == 169
    copies = arrays.clone(tensors)
    arrays.multiply_(copies, torch.tensor(2.0))
    directions = arrays.sam_directions(SAM(adaptive=True, eta=1.0), tensors, copies)
    assert torch.cat(directions).tolist() == [24.0, -40.0, 312.0]


@pytest.mark.parametrize(("overflowed", "expected"), [(False, 3.0), (True, 1.0)])
def test_the_kernel_of_fused_sgd_adds_unless_it_is_told_of_an_overflow(overflowed, expected):
    weight = torch.ones(1)
    arrays.add_unless_([weight], [torch.full((1,), 2.0)], torch.tensor(overflowed))
    assert weight.item() == expected


def test_a_lazy_clone_keeps_its_values_and_shows_a_write():
    tensor = torch.ones(4)
    copy = arrays.lazy_clone(tensor)
    version = arrays.version(tensor)
    assert arrays.is_untouched(tensor, copy)
    tensor.add_(1)
    assert not arrays.is_untouched(tensor, copy)
    assert arrays.version(tensor) > version
    assert copy.tolist() == [1.0] * 4


def test_an_uncoalesced_sparse_gradient_is_multiplied_in_place():
    embedding = nn.Embedding(2, 1, sparse=True)
    embedding(torch.tensor([0, 0])).sum().backward()
    arrays.multiply_([embedding.weight.grad], torch.tensor(3.0))
    assert embedding.weight.grad.to_dense().tolist() == [[6.0], [0.0]]


# DDP and FSDP2


@pytest.mark.usefixtures("one_rank")
def test_join_is_seen_and_tells_its_listener_of_the_last_rank():
    class Listener:
        def hear(self, model, rank):
            self.heard = (model, rank)

    model = DistributedDataParallel(nn.Linear(1, 1))
    listener = Listener()
    _compat.after_join(model, listener.hear)
    assert not _compat.joins(model)
    with model.join():
        assert _compat.joins(model)
        model(torch.ones(1)).sum().backward()
    assert listener.heard == (model, 0)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("forgets", [True, False])
def test_ddp_goes_on_after_a_backward_pass_that_raised_once_it_has_forgotten_it(forgets):
    def fail(gradient):
        raise LookupError

    layers = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model = DistributedDataParallel(layers)
    with layers[0].weight.register_hook(fail), pytest.raises(LookupError):
        model(torch.ones(1)).sum().backward()
    if forgets:
        _compat.forget_unfinished_pass(model)
    with contextlib.nullcontext() if forgets else pytest.raises(RuntimeError, match="reduction"):
        model(torch.ones(1)).sum().backward()


@pytest.mark.usefixtures("one_rank")
def test_a_collective_is_told_from_other_operations():
    with Operations() as operations:
        dist.all_reduce(torch.ones(1))
    assert [_compat.is_collective(each) for each in operations.seen] == [False, True]
    assert _compat.is_collective(torch.ops._c10d_functional.all_reduce.default)
    assert not _compat.is_collective(torch.ops._c10d_functional.wait_tensor.default)


@needs("torch", "2.7", "FSDP2 does not run on a CPU before it")
@pytest.mark.usefixtures("one_rank")
def test_a_sharded_module_still_shows_its_users_class():
    class Own(nn.Linear):
        pass

    model = fully_shard(Own(2, 2), mesh=init_device_mesh("cpu", (1,)))
    assert _compat.is_fully_sharded(model)
    assert _compat.users_class(model) is Own


@needs("torch", "2.13", "FSDP2 cannot forget a pass before it")
def test_fsdp2_can_forget_an_unfinished_pass():
    assert callable(_compat.FSDPModule.reset_iter_state)
