"""Runs a PyTorch module for the diagnosis."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._arrays import torch as arrays
from halfstep.diagnosis.ranges import FLOAT16_MAX, Range, measure
from halfstep.diagnosis.trace import Batch, Event, Probe, Trace
from halfstep.torch import _compat, _layers, _operations, _precision
from halfstep.torch._batches import arrays_in, map_arrays
from halfstep.torch._carried import Carried
from halfstep.torch._engine import graph_of, loss_and_logs


def _floats(tree: Batch) -> list[Tensor]:
    return [x for x in arrays_in(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def _numpy(tensor: Tensor) -> np.ndarray:
    tensor = arrays.whole(tensor.detach())
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return (tensor if tensor.itemsize > 2 else tensor.float()).cpu().numpy()


def _measure(tensor: Tensor, masks: bool = True) -> Range:
    return measure(_numpy(tensor), masks, tensor.dtype == torch.float16)


class _Taps:
    """Measures a tensor and its gradient once, however many layers it passes between."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo, self._seen = undo, WeakIdKeyDictionary()

    def tap(self, event: Event, tree: Batch) -> None:
        for tensor in _floats(tree):
            version = 0 if tensor.is_inference() else arrays.version(tensor)
            if tensor not in self._seen or self._seen[tensor][0] != version:
                self._seen[tensor] = version, _measure(tensor), []
                if tensor.requires_grad:
                    hook = functools.partial(self._saw_gradient, self._seen[tensor][2])
                    self._undo.enter_context(tensor.register_hook(hook))
            _, value, places = self._seen[tensor]
            places.append((event, len(event.values)))
            event.values.append(value)

    @staticmethod
    def _saw_gradient(places: list[tuple[Event, int]], gradient: Tensor | None) -> None:
        if gradient is not None:
            value = _measure(gradient, masks=False)
            for event, index in places:
                event.gradients[index] = value


class ModelProbe(Probe):
    pins_inherit = True

    def __init__(self, model: nn.Module, loss_fn: Callable[..., object] | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"`model` must be a torch.nn.Module. Received: a {type(model).__name__}"
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("The model has lazy modules. Run it once, so that they get weights.")
        self._model = _layers.bare(model) if isinstance(model, nn.DataParallel) else model
        self._loss_fn = self.loss_code = loss_fn
        self.has_loss, self._modules = loss_fn is not None, _layers.modules(model)
        self.layers = {path: _layers.describe(path, m) for path, m in self._modules.items()}
        self._devices = {p.device for p in model.parameters()} or {torch.device("cpu")}
        self._latest_input: dict[str, tuple[torch.Size, torch.dtype, torch.device]] = {}

    def held_objects(self) -> Iterable[object]:
        return [value for module in self._model.modules() for value in vars(module).values()]

    def bookmark_randomness(self) -> Callable[[], None]:
        return arrays.bookmark_randomness(self._devices)

    def _owned(self) -> Iterator[tuple[str, str, Tensor]]:
        seen = set()
        for path, module in self._modules.items():
            deep = self.layers[path].is_leaf
            for name, tensor in (
                *module.named_parameters("", deep),
                *module.named_buffers("", deep),
            ):
                if tensor.is_floating_point() and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield path, name, tensor

    def weights(self) -> Iterator[tuple[str, str, bool, np.ndarray]]:
        for path, name, tensor in self._owned():
            values = arrays.whole(tensor.detach())
            if values.numel() and values.itemsize > 1 and values.layout == torch.strided:
                ends = torch.stack(values.aminmax())  # These say all that is asked.
                array = ends.cpu().numpy() if ends.dtype == torch.float16 else _numpy(ends)
                yield path, name, tensor.requires_grad and self.has_loss, array

    def inputs(self, batch: Batch) -> list[np.ndarray]:
        numbers = (x for x in arrays_in(batch) if isinstance(x, Tensor) or x.dtype.kind == "f")
        return [_numpy(x) for x in _floats([*map(torch.as_tensor, numbers)])]

    @contextlib.contextmanager
    def _running(
        self, model: nn.Module, trace: Trace, float32: Collection[str] | None
    ) -> Iterator[contextlib.ExitStack]:
        """The model in that mode and precision. What a pass disturbs is put back afterwards."""
        with contextlib.ExitStack() as undo:
            undo.callback(Carried(model).restore)
            undo.callback(_compat.reshard, model)
            _compat.reshard(model)
            # A model in train mode may keep some parts in eval mode on purpose.
            if not (trace.training and model.training):
                for module in model.modules():
                    undo.callback(setattr, module, "training", module.training)
                model.train(trace.training)
            if float32 is None:
                undo.enter_context(_precision.as_reference(model))
            else:
                chosen = [self._modules[path] for path in float32]
                undo.enter_context(_precision.tried(model, chosen, halved=not self.has_loss))
            undo.enter_context(_compat.EAGER)
            undo.enter_context(_compat.unsynced(model))
            undo.enter_context(torch.set_grad_enabled(trace.training))
            undo.enter_context(_operations.watched(trace, float32 is None))
            yield undo

    @contextlib.contextmanager
    def _autocast(self, half: bool) -> Iterator[None]:
        """A model that has no loss is tried in plain half precision, which is the harder test."""
        with contextlib.ExitStack() as stack:
            for device in {device.type for device in self._devices}:
                stack.enter_context(torch.autocast(device, torch.float16, half and self.has_loss))
            yield

    def run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        dtype = torch.float32 if float32 is None else None if self.has_loss else torch.float16
        batch = map_arrays(functools.partial(_private, dtype), batch)
        with self._running(self._model, trace, float32) as undo:
            _set_gradients_aside(self._model.parameters(), undo)
            # The hooks go before the backward pass, where checkpointing would call them again.
            with contextlib.ExitStack() as hooks, self._autocast(float32 is not None):
                self._watch(trace, hooks, _Taps(undo))
                if self._loss_fn is None:
                    trace.outputs = [*map(_measure, _outputs_of(self._model, batch))]
                    return
                loss = loss_and_logs(self._loss_fn(self._model, batch))[0]
            trace.loss = loss.item()
            if loss.requires_grad and trace.training:
                self._backward(loss, trace, undo)

    def _backward(self, loss: Tensor, trace: Trace, undo: contextlib.ExitStack) -> None:
        reached = (node.variable for node in graph_of(loss) if hasattr(node, "variable"))
        _set_gradients_aside(reached, undo)
        (arrays.widen(loss) * trace.scale).backward()
        for path, name, weight in self._owned():
            if isinstance(weight, nn.Parameter) and weight.grad is not None:
                trace.weight_gradients[path, name] = _measure(weight.grad, masks=False)

    def _watch(self, trace: Trace, hooks: contextlib.ExitStack, taps: _Taps) -> None:
        def enter(path: str, _: nn.Module, args: tuple[object, ...], kwargs: object) -> None:
            taps.tap(trace.enter(path), (args, kwargs))
            if len(args) == 1 and not kwargs and _floats(args[:1]) and isinstance(args[0], Tensor):
                self._latest_input[path] = args[0].shape, args[0].dtype, args[0].device

        def leave(path: str, _: nn.Module, args: object, output: object) -> None:
            taps.tap(trace.leave(path), output)

        for path, module in self._modules.items() if trace.watching else ():
            if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                continue
            before, after = functools.partial(enter, path), functools.partial(leave, path)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))

    def on_zeros(self, path: str, half: bool) -> Range | None:
        if path not in self._latest_input:
            return None
        shape, dtype, device = self._latest_input[path]
        zeros = torch.zeros(shape, dtype=dtype if half else torch.float32, device=device)
        running = self._running(self._modules[path], Trace(1.0, False), () if half else None)
        with running, self._autocast(half):
            outputs = _floats(self._modules[path](zeros))
        return _measure(outputs[0]) if outputs else None


def _set_gradients_aside(leaves: Iterable[Tensor], undo: contextlib.ExitStack) -> None:
    for leaf in leaves:
        undo.callback(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None


def _outputs_of(model: nn.Module, inputs: Batch) -> list[Tensor]:
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    args = args if isinstance(args, tuple | list) else [args]
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"The model does not take these inputs: {error}. For a batch with labels, `diagnose` "
            "needs `loss_fn(model, batch)`."
        ) from None
    result = model(*args, **kwargs)
    # Distributions, as a VAE's encoder returns them, hold their tensors as attributes.
    opened = map_arrays(lambda x: x if isinstance(x, Tensor) else vars(x), result, _is_opaque)
    if not (outputs := _floats(opened)):
        raise ValueError("The model's output holds no floating-point tensor. Pass a `loss_fn`.")
    return outputs


def _is_opaque(x: object) -> bool:
    return hasattr(x, "sample") and not isinstance(x, Mapping) and callable(x.sample)


def _private(dtype: torch.dtype | None, x: object) -> object:
    """A copy, which a model may change in place, or give a gradient. It is cast if it fits."""
    if not isinstance(x, Tensor):
        return x
    copy = x.detach().clone()
    if dtype and x.is_floating_point() and x.itemsize <= 4:
        fits = dtype == torch.float32 or not (copy.abs() > FLOAT16_MAX).any()
        copy = copy.to(dtype) if fits else copy
    return copy.requires_grad_(x.requires_grad)
