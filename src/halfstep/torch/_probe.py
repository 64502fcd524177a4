"""Runs a PyTorch module for the diagnosis."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from halfstep._arrays import torch as arrays
from halfstep.diagnosis.ranges import Range, measure
from halfstep.diagnosis.trace import ROOT, Batch, Event, Layer, Probe, Trace, smallest_epsilon
from halfstep.torch import _compat, _precision
from halfstep.torch._batches import arrays_in, map_arrays
from halfstep.torch._carried import Carried
from halfstep.torch._engine import graph_of

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# These use their children's weights without calling them.
_UNITS = (nn.MultiheadAttention,)


def _floats(tree: Batch) -> list[Tensor]:
    return [x for x in arrays_in(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def _numpy(tensor: Tensor) -> np.ndarray:
    tensor = arrays.local(tensor.detach())
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return (tensor if tensor.dtype == torch.float16 else arrays.widen(tensor)).cpu().numpy()


def _describe(path: str, module: nn.Module) -> Layer:
    parent, _, name = path.rpartition(".")
    own = [tuple(p.shape) for p in module.parameters(recurse=isinstance(module, _UNITS))]
    is_leaf = isinstance(module, _UNITS) or not any(True for _ in module.children())
    return Layer(
        path=path,
        name=name,
        kind=type(module).__name__,
        parent=None if path == ROOT else parent or ROOT,
        is_leaf=is_leaf,
        is_list=isinstance(module, _LISTS),
        shapes=tuple(own),
        # Autocast casts down for matrix products and convolutions, and for little else.
        casts_inputs=is_leaf and any(len(s) > 1 for s in own) and not _stays_float32(module),
        epsilon=smallest_epsilon(module),
        is_custom=not type(module).__module__.startswith("torch."),
    )


def _stays_float32(module: nn.Module) -> bool:
    lookups = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)
    return isinstance(module, lookups) or _precision.is_pinned(module)


class ModelProbe(Probe):
    pins_inherit = True

    def __init__(self, model: nn.Module, loss_fn: Callable[..., object]) -> None:
        self._model, self._loss_fn = model, loss_fn
        self._modules = _precision.modules(model)
        self._devices = {p.device for p in model.parameters()} or {torch.device("cpu")}
        self._latest_input: dict[str, tuple[torch.Size, torch.dtype, torch.device]] = {}

    def build(self, batch: Batch) -> None:
        if any(map(nn.parameter.is_lazy, self._model.parameters())):
            raise ValueError("The model has lazy modules. Run it once, so that they get weights.")
        self.layers = {path: _describe(path, module) for path, module in self._modules.items()}

    def weights(self) -> Iterator[tuple[str, str, bool, np.ndarray]]:
        for path, module in self._modules.items():
            for name, tensor in (
                *module.named_parameters("", False),
                *module.named_buffers("", False),
            ):
                if tensor.is_floating_point():
                    yield path, name, tensor.requires_grad, _numpy(tensor)

    def inputs(self, batch: Batch) -> list[np.ndarray]:
        return [_numpy(x) for x in _floats(map_arrays(torch.as_tensor, batch))]

    @contextlib.contextmanager
    def _training(self) -> Iterator[contextlib.ExitStack]:
        """Train mode, with whatever that disturbs put back afterwards."""
        with contextlib.ExitStack() as undo:
            undo.callback(arrays.bookmark_randomness(self._devices))
            undo.callback(Carried(self._model).restore)
            # A model in train mode may keep some parts in eval mode on purpose.
            if not self._model.training:
                for module in self._model.modules():
                    undo.callback(setattr, module, "training", module.training)
                self._model.train()
            undo.enter_context(_compat.EAGER)
            undo.enter_context(getattr(self._model, "no_sync", contextlib.nullcontext)())
            yield undo

    def _autocast(self, half: bool) -> torch.autocast:
        return torch.autocast(next(iter(self._devices)).type, torch.float16, half)

    def run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        owners = {
            p: path for path, m in reversed(self._modules.items()) for p in m.parameters(False)
        }
        with self._training() as undo, torch.enable_grad():
            for path in float32 or ():
                if _precision.pin(self._modules[path]):
                    undo.callback(_precision.unpin, self._modules[path])
            # The hooks go before the backward pass, where checkpointing would call them again.
            with contextlib.ExitStack() as hooks, self._autocast(float32 is not None):
                self._watch(trace, hooks, undo)
                result = self._loss_fn(self._model, map_arrays(_private, batch))
            loss = result[0] if isinstance(result, tuple) else result
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise ValueError(f"`loss_fn` must return a scalar tensor. Received: {loss!r}")
            trace.loss = loss.item()
            for leaf in {*owners, *(n.variable for n in graph_of(loss) if hasattr(n, "variable"))}:
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            if loss.requires_grad:
                (arrays.widen(loss) * trace.scale).backward()
            for parameter, path in reversed(owners.items()):
                if parameter.grad is not None:
                    trace.saw_weight_gradient(path, _numpy(parameter.grad))

    def _watch(self, trace: Trace, hooks: contextlib.ExitStack, undo: contextlib.ExitStack) -> None:
        states = [arrays.random_states(self._devices)]

        def drew() -> bool:
            states.append(arrays.random_states(self._devices))
            return not all(map(torch.equal, states.pop(0).values(), states[0].values()))

        def tap(event: Event, tree: Batch) -> None:
            for tensor in _floats(tree):
                event.saw_value(_numpy(tensor))
                if tensor.requires_grad and self.layers[event.path].is_leaf:
                    undo.enter_context(
                        tensor.register_hook(functools.partial(_saw_gradient, event))
                    )

        def enter(path: str, _: nn.Module, args: tuple[object, ...], kwargs: object) -> None:
            tap(trace.enter(path, drew()), (args, kwargs))
            if len(args) == 1 and not kwargs and _floats(args[:1]) and isinstance(args[0], Tensor):
                self._latest_input[path] = args[0].shape, args[0].dtype, args[0].device

        def leave(path: str, _: nn.Module, args: object, output: object) -> None:
            tap(trace.leave(path, drew()), output)

        for path, module in self._modules.items():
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
        with self._training(), torch.no_grad(), self._autocast(half):
            outputs = _floats(self._modules[path](zeros))
        return measure(_numpy(outputs[0])) if outputs else None


def _saw_gradient(event: Event, gradient: Tensor | None) -> None:
    if gradient is not None:
        event.saw_gradient(_numpy(gradient))


def _private(x: object) -> object:
    """A copy, which a model may change in place, or give a gradient."""
    return x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
