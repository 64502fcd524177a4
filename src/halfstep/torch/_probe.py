"""Runs a PyTorch module for the diagnosis."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halfstep._arrays import torch as arrays
from halfstep.diagnosis import blame
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.ranges import FLOAT16_MAX, Range
from halfstep.diagnosis.trace import ROOT, Batch, Probe, Trace, Weight, names_a_statistic
from halfstep.integrations import bitsandbytes, offloading
from halfstep.torch import (
    _compat,
    _layers,
    _locks,
    _operations,
    _peaks,
    _precision,
    _treated,
    _widening,
)
from halfstep.torch._attributes import AttributeSnapshot
from halfstep.torch._batches import arrays_in, map_arrays
from halfstep.torch._carried import ModelSnapshot
from halfstep.torch._engine import graph_of, loss_and_logs
from halfstep.torch._others import Models
from halfstep.torch._taps import METER, Taps, floats_in, range_of

_NEEDS_WEIGHTS = "The model has lazy modules. Run it once, so that they get weights."


class _InputSpec(NamedTuple):
    """What it takes to make zeros like a layer's input."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class ModelProbe(Probe):
    """The probe of a PyTorch module. It is tried under autocast or, with no loss, as `.half()`."""

    pins_inherit = True
    may_be_served_in_half = True
    meter = METER

    def __init__(
        self, model: nn.Module, loss_fn: Callable[..., object] | None, owners: Sequence[object] = ()
    ) -> None:
        """The models among `owners`, or held by them, are examined along with the model."""
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"`model` must be a torch.nn.Module. Received: a {type(model).__name__}"
            )
        self._model = _layers.bare(model) if isinstance(model, nn.DataParallel) else model
        self._models = Models(self._model, owners)
        self._whole = self._models.whole
        self._loss_fn = loss_fn
        self.loss_code = loss_fn
        self.has_loss = loss_fn is not None
        self._is_tried_as_half = loss_fn is None
        self._has_autocast = loss_fn is not None
        self._devices = devices_of(self._whole)
        self.float32_is_slow = any(device.type != "cpu" for device in self._devices)
        self._latest_inputs: dict[str, _InputSpec] = {}
        self._met = weakref.WeakSet[nn.Module]()  # Those that passes call, besides the probe's.

        modules = _layers.modules(self._whole)
        lazy = [path for path, module in modules.items() if _lazy_tensors(module)]
        if ROOT in lazy:
            raise ValueError(_NEEDS_WEIGHTS)
        if lazy:
            self.notes = (
                f"{len(lazy)} lazy module(s), from {lazy[0]} on, have no weights yet and were not "
                "called, so they were left out.",
            )
        self.has_full_range = self._models.have_full_range
        self._modules = {
            path: module for path, module in modules.items() if not _is_within(path, lazy)
        }
        self.layers = {
            path: _layers.describe(path, module) for path, module in self._modules.items()
        }

    def held_objects(self) -> Iterable[object]:
        return [value for module in self._whole.modules() for value in vars(module).values()]

    def bookmark_randomness(self) -> Callable[[], None]:
        return arrays.bookmark_randomness(self._devices)

    def weights(self) -> Iterator[Weight]:
        for path, name, tensor in self._float_tensors():
            values = arrays.whole(tensor.detach())
            has_min_and_max = values.itemsize > 1 and values.layout == torch.strided
            if not (has_min_and_max and values.numel()) or values.is_meta:
                continue
            ends = torch.stack(values.aminmax())  # Screening asks nothing that these do not say.
            yield Weight(
                path=path,
                name=name,
                trainable=tensor.requires_grad and self.has_loss,
                is_statistic=names_a_statistic(name),
                values=(ends if ends.dtype == torch.float16 else METER.flat(ends)).cpu().numpy(),
            )

    def inputs(self, batch: Batch) -> list[Tensor]:
        tensors = [
            torch.as_tensor(array)
            for array in arrays_in(batch)
            if isinstance(array, Tensor) or array.dtype.kind == "f"
        ]
        return floats_in(tensors)

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        is_reference = plan is None
        batch = map_arrays(functools.partial(_copy_input, self._input_dtype(is_reference)), batch)
        with self._running(self._whole, trace, plan) as undo:
            _set_gradients_aside(self._whole.parameters(), undo)
            # The hooks go before the backward pass, where checkpointing would call them again.
            with self._autocast(half=not is_reference), self._watching(trace, undo):
                if self._loss_fn is None:
                    trace.outputs = [range_of(x) for x in self._outputs(batch)]
                    return
                result = self._loss_fn(self._model, batch)
                with blame.checking_the_result():
                    loss, _ = loss_and_logs(result)
            trace.loss = loss.item()
            if loss.requires_grad and trace.training:
                self._backward(loss, trace, undo)

    def on_zeros(self, path: str, half: bool) -> Range | None:
        if path not in self._latest_inputs:
            return None
        module = self._modules[path]
        spec = self._latest_inputs[path]
        dtype = spec.dtype if half else torch.float32
        zeros = torch.zeros(spec.shape, dtype=dtype, device=spec.device)
        trace = Trace(scale=1.0, training=False)
        with self._running(module, trace, Plan() if half else None), self._autocast(half):
            outputs = floats_in(module(zeros))
        return range_of(outputs[0]) if outputs else None

    def _outputs(self, batch: Batch) -> list[Tensor]:
        """Call a model that has no loss."""
        return _outputs_of(self._model, batch)

    def _input_dtype(self, is_reference: bool) -> torch.dtype | None:
        """What to cast the batch to. Under autocast it stays as it is."""
        if is_reference:
            return torch.float32
        return torch.float16 if self._is_tried_as_half else None

    def _float_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """The layer, name and value of each floating-point weight or buffer, once if shared."""
        seen = set()
        for path, module in self._modules.items():
            recurse = self.layers[path].is_leaf
            weights = module.named_parameters(recurse=recurse)
            buffers = module.named_buffers(recurse=recurse)
            for name, tensor in (*weights, *buffers):
                is_float = tensor.is_floating_point() and not bitsandbytes.is_packed(tensor)
                if is_float and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield path, name, tensor

    @contextlib.contextmanager
    def _running(
        self, model: nn.Module, trace: Trace, plan: Plan | None
    ) -> Iterator[contextlib.ExitStack]:
        """The model in that mode and precision. What a pass disturbs is put back afterwards."""
        with contextlib.ExitStack() as undo:
            for member in self._models.members.values():
                undo.enter_context(_locks.of(member).taken())
            for module in (model, *self._met):
                undo.callback(ModelSnapshot(module).restore)
            undo.callback(_compat.reshard, model)
            _compat.reshard(model)
            _keep_lazy_modules_lazy(model, undo)
            self._set_mode(model, trace.training, undo)
            if plan is None:
                undo.enter_context(
                    _precision.as_reference(model, functools.partial(self._meet, undo))
                )
                undo.callback(self._note_half_precision, trace)
            else:
                undo.enter_context(self._tried(model, plan))
            undo.enter_context(_widening.quietly())
            undo.enter_context(bitsandbytes.weights_left_in_place(model))
            undo.enter_context(_compat.EAGER)
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            undo.enter_context(_compat.unsynced(self._model))
            undo.enter_context(torch.set_grad_enabled(trace.training))
            undo.enter_context(_operations.watched(trace, is_reference=plan is None))
            yield undo

    def _set_mode(self, model: nn.Module, training: bool, undo: contextlib.ExitStack) -> None:
        """A model in train mode may keep some parts in eval mode on purpose."""
        if not (training and model.training):
            for module in model.modules():
                undo.callback(setattr, module, "training", module.training)
            model.train(training)

    def _meet(self, undo: contextlib.ExitStack, other: nn.Module) -> None:
        """A reference pass is about to call a module that is none of the probe's."""
        self._met.add(other)
        undo.callback(ModelSnapshot(other).restore)

    @contextlib.contextmanager
    def _tried(self, model: nn.Module, plan: Plan) -> Iterator[None]:
        """The layer as it is, or the models under the plan."""
        members = self._models.members if model is self._whole else {ROOT: model}
        parts = self._models.divided(plan.treatments)
        with contextlib.ExitStack() as undo:
            for outer, member in members.items():
                own = parts.get(outer, {}).items()
                chosen = {self._modules[_layers.joined(outer, path)]: how for path, how in own}
                undo.enter_context(_precision.tried(member, chosen, self._is_tried_as_half))
            yield

    def _note_half_precision(self, trace: Trace) -> None:
        trace.narrow_at = trace.narrow_at or _precision.left_in_half_precision(self._modules)

    @contextlib.contextmanager
    def _autocast(self, half: bool) -> Iterator[None]:
        """A model that has no loss is tried in plain half precision, which is the harder test."""
        enabled = half and self._has_autocast
        with contextlib.ExitStack() as stack:
            for device_type in {device.type for device in self._devices}:
                stack.enter_context(torch.autocast(device_type, torch.float16, enabled))
            yield

    def _watching(
        self, trace: Trace, undo: contextlib.ExitStack
    ) -> contextlib.AbstractContextManager[None]:
        if trace.watching:
            return self._recording(trace, Taps(undo))
        leaves = [module for path, module in self._modules.items() if self.layers[path].is_leaf]
        return _peaks.noted_in(trace, leaves)

    @contextlib.contextmanager
    def _recording(self, trace: Trace, taps: Taps) -> Iterator[None]:
        """Record what goes into each layer, and what comes out."""

        @_treated.untreated
        def enter(path: str, _: nn.Module, args: tuple[object, ...], kwargs: object) -> None:
            taps.record(trace.enter(path), (args, kwargs))
            only = args[0] if len(args) == 1 and not kwargs else None
            if isinstance(only, Tensor) and only.is_floating_point() and not only.is_nested:
                self._latest_inputs[path] = _InputSpec(only.shape, only.dtype, only.device)

        @_treated.untreated
        def leave(path: str, _: nn.Module, args: object, output: object) -> None:
            taps.record(trace.leave(path), output)

        with contextlib.ExitStack() as hooks:
            for path, module in self._modules.items():
                if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    continue
                before = functools.partial(enter, path)
                after = functools.partial(leave, path)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            yield

    def _backward(self, loss: Tensor, trace: Trace, undo: contextlib.ExitStack) -> None:
        # The loss may reach the weights of other models too.
        leaves = (node.variable for node in graph_of(loss) if hasattr(node, "variable"))
        _set_gradients_aside(leaves, undo)
        scaled_loss = arrays.widen(loss) * trace.scale
        scaled_loss.backward()
        for path, name, weight in self._float_tensors():
            if isinstance(weight, nn.Parameter) and weight.grad is not None:
                trace.weight_gradients[path, name] = range_of(weight.grad, masks=False)


def devices_of(model: nn.Module) -> set[torch.device]:
    """Those on which it computes. An offloaded weight is on "meta" between passes."""
    devices = {weight.device for weight in model.parameters() if not weight.is_meta}
    for module in model.modules():
        devices.update(offloading.devices_of(module))
    return devices or {torch.device("cpu")}


def _lazy_tensors(module: nn.Module) -> list[Tensor]:
    """The module's own weights and buffers that its first call has yet to make."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return [tensor for tensor in own if nn.parameter.is_lazy(tensor)]


def _is_within(path: str, outer_paths: list[str]) -> bool:
    return any(path == outer or path.startswith(f"{outer}.") for outer in outer_paths)


def _keep_lazy_modules_lazy(model: nn.Module, undo: contextlib.ExitStack) -> None:
    """Refuse a call that would give a lazy module its weights, as that could not be undone."""

    def refuse(module: nn.Module, args: object) -> None:
        raise ValueError(_NEEDS_WEIGHTS)

    for module in model.modules():
        tensors = _lazy_tensors(module)
        if tensors:
            undo.enter_context(module.register_forward_pre_hook(refuse, prepend=True))
        for tensor in tensors:  # `.half()` changes the dtype that they are going to have.
            undo.callback(setattr, tensor, "data", tensor.data)


def _set_gradients_aside(leaves: Iterable[Tensor], undo: contextlib.ExitStack) -> None:
    for leaf in leaves:
        undo.callback(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None


def _outputs_of(model: nn.Module, inputs: Batch) -> list[Tensor]:
    """Call a model that has no loss, and return the floating-point tensors in its result."""
    args: Batch = ()
    kwargs: Batch = {}
    if isinstance(inputs, Mapping):
        kwargs = inputs
    elif isinstance(inputs, tuple | list):
        args = inputs
    else:
        args = (inputs,)
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"The model does not take these inputs: {error}. For a batch with labels, `diagnose` "
            "needs `loss_fn(model, batch)`."
        ) from None

    result = model(*args, **kwargs)
    outputs = floats_in_result(result)
    with blame.checking_the_result():
        if not outputs:
            raise ValueError("The model's output holds no floating-point tensor. Pass a `loss_fn`.")
    return outputs


def floats_in_result(result: object) -> list[Tensor]:
    """Its floating-point tensors or, if it has none, its objects' tensors and its floats."""

    def opened(x: object) -> object:
        """A distribution, as a VAE's encoder returns it, holds its tensors as attributes."""
        return vars(x) if _is_distribution(x) else x

    found = floats_in(map_arrays(opened, result, _is_distribution))
    if found:
        return found
    numbers = [x for x in arrays_in(result, lambda x: type(x) is float) if type(x) is float]
    held = floats_in(AttributeSnapshot(batches=[result]).arrays)
    return [*held, torch.tensor(numbers)] if numbers else held


def _is_distribution(x: object) -> bool:
    return hasattr(x, "sample") and not isinstance(x, Mapping) and callable(x.sample)


def _copy_input(dtype: torch.dtype | None, x: object) -> object:
    """A copy, which a model may change in place, or give a gradient. It is cast if it fits."""
    if not isinstance(x, Tensor):
        return x
    copy = x.detach().clone()
    if dtype is not None and x.is_floating_point() and x.dtype != torch.float64:
        fits = dtype == torch.float32 or not (copy.abs() > FLOAT16_MAX).any()
        if fits:
            copy = copy.to(dtype)
    return copy.requires_grad_(x.requires_grad)
