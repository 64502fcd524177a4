"""PyTorch's private names and halfstep's patches, each with the reason for it.

The batched kernels, whose names are private too, are in `halfstep._arrays.torch`.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from halfstep._patching import Patch, Shared, method_replaced, wrap_everywhere
from halfstep.integrations import peft

if TYPE_CHECKING or torch.distributed.is_available():
    from torch.distributed.fsdp import FSDPModule
else:
    FSDPModule = type("FSDPModule", (), {})

T = TypeVar("T")

Operation: TypeAlias = torch._ops.OpOverload

COMPILED_MODULE = "_orig_mod"
"""What `torch.compile` adds to the path of every module inside the one that it wraps."""

MAIN_MODULE = "_halfstep_main"
"""The name of the model that is trained, in a module that holds it beside others."""

WRAPPED_MODULES = (
    COMPILED_MODULE,
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_forward_module",
    MAIN_MODULE,
)
"""Those, and what the wrappers for checkpointing, for FSDP and of Fabric add."""

EAGER = Shared(lambda: torch.compiler.set_stance("force_eager"))
"""Compiled code ignores hooks that are added later. The only switch for that is process-wide."""

# A model may enter autocast itself, as Accelerate makes it. Nothing else overrules that.
AUTOCAST_SWITCH = Patch(torch, "set_autocast_enabled")
AUTOCAST_DTYPE = Patch(torch, "set_autocast_dtype")

MODULE_CALL = Patch(nn.Module, "_call_impl")
"""A hook on all modules would be for all threads, and would run after `forward` is looked up."""

NORM_WITH_STATISTICS = nn.modules.batchnorm._NormBase
DROPOUT = nn.modules.dropout._DropoutNd

ACCELERATOR = torch._C._get_accelerator().type.replace("cpu", "cuda")
"""The type of device that this build has besides the CPU. Asking so starts no driver."""

CHILDREN = "_modules"
"""The attribute in which a module keeps its submodules."""

# The methods behind a call, `.half()`, `DataParallel` and `torch.jit.script`, which no hook
# goes round.
CALL = "_call_impl"
CONVERT = "_apply"
REPLICATE = "_replicate_for_data_parallel"
SCRIPT = "__prepare_scriptable__"

WHOLE_CALL = "_compiled_call_impl"
"""What a call of a module runs in place of `CALL`, if it is set. Pickles leave it out."""

_BACKWARD_METHODS = ("apply", "apply_boxed")  # Autograd calls one. Older nodes lack the second.
_END_OF_JOIN = "_sync_final_model"
_FRAMES_FOR_TRACING = 4000


def autocast_device(model: nn.Module) -> str:
    """The accelerator, if the model has any weight there: its first may be on the CPU."""
    return next((weight.device.type for weight in model.parameters() if not weight.is_cpu), "cpu")


def autocast_for(model: nn.Module, dtype: torch.dtype) -> torch.autocast:
    """Autocast on the model's device. `torch.float32` turns it off."""
    return torch.autocast(autocast_device(model), dtype, enabled=dtype != torch.float32)


def autocast_off(device: str) -> contextlib.AbstractContextManager[object]:
    """A block with autocast off, which costs next to nothing if it is off already."""
    # A graph that is being traced may be run under autocast later.
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


def is_autocast_on() -> bool:
    """On any type of device."""
    return torch._C._is_any_autocast_enabled()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A block for halfstep's own arithmetic, which autocast must not narrow."""
    with autocast_off("cpu"), autocast_off(ACCELERATOR):
        yield


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def share_memory(tensor: Tensor, other: Tensor) -> bool:
    """Unlike `base_of`, this also knows the views that are made in inference mode."""
    return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor has the same storage. Older builds for CPUs cannot tell."""
    if not hasattr(torch._C, "_storage_Use_Count"):
        return False
    storage = tensor.untyped_storage()  # This object counts as a second user.
    return torch._C._storage_Use_Count(storage._cdata) == 2


def innermost_function_mode() -> object:
    """The `TorchFunctionMode` that would see the next operation first, or `None`."""
    return torch.overrides._get_current_function_mode()


def leave_function_mode() -> None:
    """Take off the innermost mode. PyTorch does so itself only while that handles an operation."""
    torch._C._pop_torch_function_stack()


def resume_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Undo `leave_function_mode`."""
    torch._C._push_on_torch_function_stack(mode)


def _unaware_of_modes(function: Any) -> Callable[..., object]:
    """A copy that runs its own code, where the function would hand the whole call to a mode."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


multi_head_attention = _unaware_of_modes(nn.functional.multi_head_attention_forward)


@torch.compiler.assume_constant_result
def is_exporting_to_onnx() -> bool:
    """Asking PyTorch directly would import its exporter."""
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    has_dual_level = torch.autograd.forward_ad._current_level >= 0
    return torch._C._are_functorch_transforms_active() or has_dual_level


def is_dense(tensor: Tensor) -> bool:
    """Whether it holds its values as they are: neither sparse nor nested, nor packed by a class."""
    is_packed = hasattr(type(tensor), "__tensor_flatten__") and not _is_distributeds(type(tensor))
    return tensor.layout == torch.strided and not (tensor.is_nested or is_packed)


def _is_distributeds(cls: type) -> bool:
    return cls.__module__.startswith("torch.distributed")


@torch.compiler.assume_constant_result  # So it runs as plain Python, while a graph is traced.
def compile_backward_without_autocast() -> bool:
    """The compiler would autocast a float32 layer's backward pass, as eager code does not."""
    config = importlib.import_module("torch._functorch.config")
    if hasattr(config, "backward_pass_autocast"):
        if config.backward_pass_autocast == "same_as_forward":
            config.backward_pass_autocast = "off"  # type: ignore[attr-defined]
    elif torch.is_grad_enabled():
        warnings.warn(
            "This PyTorch compiles a repaired layer's backward pass in float16, where it may "
            "overflow. If steps are skipped, train without torch.compile, or upgrade PyTorch.",
            RuntimeWarning,
            stacklevel=1,
        )
    return True


@torch.compiler.assume_constant_result
def allow_deep_tracing() -> bool:
    """The compiler takes a dozen frames for each call that it follows, and a repair adds calls.

    Inductor raises the limit in the same way, but only once tracing is over.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES_FOR_TRACING))
    return True


def run_traced_graph_within(block: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Have the graph that is being traced run in that block, if a mode was in force at its start.

    The compiler writes what a mode does into the graph, and then runs the graph under that mode.
    """
    tracer = importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator
    output = tracer.current_tx().output
    if output.torch_function_mode_stack and not isinstance(output.compiler_fn, _BackendWithin):
        output.compiler_fn = _BackendWithin(output.compiler_fn, block)


class _BackendWithin(NamedTuple):
    """A backend of the compiler, whose graphs run in a block."""

    backend: Callable[..., Any]
    block: Callable[[], contextlib.AbstractContextManager[None]]

    def __call__(self, *args: object, **kwargs: object) -> Callable[..., object]:
        graph = self.backend(*args, **kwargs)

        def run(*inputs: object) -> object:
            with self.block():
                return graph(*inputs)

        return run


def takes_scale(optimizer: Optimizer) -> bool:
    """Whether the optimizer can unscale and skip inside its own kernel, as fused ones do."""
    if not getattr(optimizer, "_step_supports_amp_scaling", False):
        return False
    # An older protocol hands the optimizer the stock scaler, whose private state it then reads.
    return type(optimizer).__module__.startswith("torch.optim") or (
        "grad_scaler" not in inspect.signature(optimizer.step).parameters
    )


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own buffers and parameters. The public iterators hide those that are `None`."""
    return module._buffers, module._parameters


def children(module: nn.Module) -> dict[str, Any]:
    """A module's submodules. `named_children` leaves out those that it holds twice."""
    return dict(module._modules.items())


def all_modules(*models: nn.Module) -> list[nn.Module]:
    """What `modules()` gives, in another order. It is faster, because it builds no paths."""
    found = list({id(model): model for model in models}.values())
    seen = {id(None), *map(id, found)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def hooks_of(module: nn.Module) -> list[Callable[..., object]]:
    """Those that a pass calls for the module, and for the gradients of its own weights."""
    hook_tables: list[dict[int, Any] | None] = [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]
    for weight in module._parameters.values():
        if weight is not None:
            hook_tables += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    return [hook for table in hook_tables if table for hook in table.values()]


def users_class(module: nn.Module) -> type:
    """FSDP2 gives a user's module a subclass of its own, which lists the original second."""
    return type(module).__bases__[-1] if isinstance(module, FSDPModule) else type(module)


def is_pytorchs_own(module: nn.Module) -> bool:
    """Whether its class is PyTorch's, and so holds no code of the user's."""
    return users_class(module).__module__.startswith("torch.")


def is_wrapper(module: nn.Module) -> bool:
    """Whether its `forward` only distributes or compiles that of another module."""
    cls = users_class(module)
    return _is_distributeds(cls) or cls.__module__.startswith(
        ("torch.nn.parallel", "torch._dynamo")
    )


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages it."""
    return isinstance(module, FSDPModule)


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward one leaves FSDP2's outermost weights gathered."""
    for module in filter(is_fully_sharded, model.modules()):
        module.reshard()  # type: ignore[operator]


def instances_of(cls: type[T]) -> list[T]:
    """All that exist. A scaler is given only optimizers, which do not lead back to their models."""
    return [x for x in gc.get_objects() if issubclass(type(x), cls)]


def joins(model: DistributedDataParallel) -> bool:
    """Whether `join` has been used on the model."""
    return model._join_config.enable


class _AfterJoin:
    """Stands in for the last thing that `join` does on every rank. A copy of the model drops it."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.model = weakref.ref(model)
        self.listeners: list[weakref.WeakMethod[Any]] = []

    def __call__(self, is_last_joiner: bool) -> None:
        model: Any = self.model()
        DistributedDataParallel._sync_final_model(model, is_last_joiner)
        for reference in self.listeners:
            listener = reference()
            if listener is not None:
                listener(model, model._authoritative_rank)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (DistributedDataParallel._sync_final_model, self.model())


def after_join(model: DistributedDataParallel, listener: Callable[[Any, int], None]) -> None:
    """Tell a method the model and the rank that went furthest. `model.join()` takes no hooks."""
    hook = vars(model).get(_END_OF_JOIN)
    if not isinstance(hook, _AfterJoin):
        hook = _AfterJoin(model)
        vars(model)[_END_OF_JOIN] = hook
    hook.listeners.append(weakref.WeakMethod(listener))


@contextlib.contextmanager
def unsynced(model: nn.Module) -> Iterator[None]:
    """Keep DDP from every collective. `no_sync` would spare only those of the gradients."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                undo.enter_context(method_replaced(module, "forward", module.module))
        yield


def without_gradient_sync(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """A block in which DDP lets gradients add up on each rank. Other models have no such mode."""
    return getattr(model, "no_sync", contextlib.nullcontext)()


def forget_unfinished_pass(model: nn.Module) -> None:
    """After an exception, DDP and FSDP2 would wait for the rest of the pass."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            module.reducer._reset_state()
    outermost: Any = next(filter(is_fully_sharded, model.modules()), None)
    if hasattr(outermost, "reset_iter_state"):  # Older versions of PyTorch have no way to.
        outermost.reset_iter_state()


def is_collective(operation: Operation) -> bool:
    """Whether other ranks have to run the operation too."""
    if operation.namespace == "_c10d_functional":
        return operation.overloadpacket.__name__ not in ("wait_tensor", "_wrap_tensor_autograd")
    return operation.namespace == "c10d"


_save_adapter_config = peft.save_config  # Released pickles of PEFT models name it so.


def apply_to_tensors(
    module: nn.Module, function: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    """What the module's class does in `.to`, `.half` and `.cuda`."""
    return type(module)._apply(module, function, *args, **kwargs)


def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """What the module's class does when it is called: its hooks, and `forward`."""
    return type(module)._call_impl(module, *args, **kwargs)


def replicate(module: nn.Module) -> nn.Module:
    """The shallow copy that `DataParallel` makes, attributes and all."""
    return type(module)._replicate_for_data_parallel(module)


@functools.cache
def keep_from_replicas(kind: type) -> None:
    """A replica of `DataParallel` would run its original, by a `WHOLE_CALL` of that kind."""

    def without_it(make: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        replica = make(module)
        if isinstance(vars(replica).get(WHOLE_CALL), kind):
            del vars(replica)[WHOLE_CALL]
        return replica

    wrap_everywhere(nn.Module, REPLICATE, without_it)


def leave_fused_path(module: nn.Module) -> None:
    """In inference, PyTorch's encoder runs as one kernel, and calls none of its submodules."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def on_every_checkpoint(
    change_code: Callable[[Callable[..., object]], Callable[..., object]],
    change_inspection: Callable[[Callable[..., object]], Callable[..., object]],
) -> None:
    """From now on, change the code that a checkpoint runs again, and what compares its two runs."""

    def new_frame(
        initialize: Callable[..., None], frame: Any, code: Callable[..., object], *others: object
    ) -> None:
        initialize(frame, change_code(code), *others)
        if frame.metadata_fn is not None:
            frame.metadata_fn = change_inspection(frame.metadata_fn)

    def reentrant(
        forward: Callable[..., object], node: object, code: Callable[..., object], *others: object
    ) -> object:
        return forward(node, change_code(code), *others)

    wrap_everywhere(torch.utils.checkpoint._CheckpointFrame, "__init__", new_frame)
    wrap_everywhere(torch.utils.checkpoint.CheckpointFunction, "forward", reentrant)


def on_every_custom_node(listener: Callable[[object], None]) -> None:
    """From now on, show the listener each node that a custom autograd function makes.

    `Function.apply` cannot be patched instead, as it may have been bound to a name long before.
    """

    @torch.compiler.disable  # At a graph break, it would be compiled anew for each function.
    def new_node(initialize: Callable[[object], None], node: object) -> None:
        initialize(node)
        listener(node)

    wrap_everywhere(torch.autograd.function.BackwardCFunction, "__init__", new_node)


def is_backward_of(node: object, function: type) -> bool:
    """Whether a node of the graph comes from that subclass of `torch.autograd.Function`."""
    return getattr(node, "_forward_cls", None) is function


def run_backward_within(
    node: object, block: Callable[[], contextlib.AbstractContextManager[object]]
) -> None:
    """Have a custom function's node run in that block. A new node cannot take hooks yet."""
    reference = weakref.ref(node)  # A cycle would keep what the node has saved.

    def within(name: str, *gradients: object) -> object:
        living = reference()
        with block():
            return getattr(type(living), name)(living, *gradients)

    for name in _BACKWARD_METHODS:
        vars(node)[name] = functools.partial(within, name)


def is_in_backward() -> bool:
    """Whether gradients are being computed, as opposed to a checkpointed part being run again."""
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def is_running_code_as_written() -> bool:
    """Whether no tracer, transform or backward pass is following the code, or running it again."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transforming():
        return False
    is_recomputing = torch._C._current_graph_task_id() != -1
    has_dispatch_mode = torch._C._len_torch_dispatch_stack() > 0
    return not (is_recomputing or has_dispatch_mode or _is_fx_tracing())


def _is_fx_tracing() -> bool:
    """Newer versions have the first function below, and log a warning if the second is called."""
    tracing = torch.fx._symbolic_trace
    return getattr(tracing, "is_fx_symbolic_tracing", tracing.is_fx_tracing)()


def differentiates_half_precision() -> bool:
    """Whether the backward pass is at an operation whose result was in half precision."""
    node = torch._C._current_autograd_node()
    dtypes = [] if node is None else [metadata.dtype for metadata in node._input_metadata]
    return torch.float16 in dtypes or torch.bfloat16 in dtypes


def writes_in_place(operation: Operation) -> bool:
    """Whether the operation changes one of its arguments."""
    return operation._schema.is_mutable
