"""Keras on PyTorch. Its optimizers need the verdict on the host, so the rule runs there too."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch
import torch.utils.checkpoint
from keras import Variable
from torch import Tensor

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch_meter import METER
from halfstep._patching import Patch
from halfstep.core.state import HOST, Scalar
from halfstep.keras import _compat
from halfstep.keras._backends import base
from halfstep.keras._backends.base import Differentiable, F, Function, Listener, Pairs, StepGuard
from halfstep.step.engine import Batch, Logs


def _tensors(variables: Sequence[Variable | Tensor]) -> list[Tensor]:
    return [v.value if isinstance(v, Variable) else v for v in variables]


def _changed(
    variables: Sequence[Variable], copies: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that may have been written to since they were copied, and their copies."""
    changed_tensors = []
    their_copies = []
    for tensor, copy in zip(_tensors(variables), copies, strict=True):
        if not arrays.is_untouched(tensor, copy):
            changed_tensors.append(tensor)
            their_copies.append(copy)
    return changed_tensors, their_copies


def _device() -> torch.device:
    """The device on which Keras makes its tensors."""
    return keras.ops.zeros(()).device


class Scalars(base.Scalars):
    xp = HOST

    def read(self, tensor: Tensor) -> Scalar:
        return arrays.local(arrays.summed(tensor)).tolist()

    def mark(self, tensors: list[Tensor]) -> object:
        return [(tensor, arrays.version(tensor)) for tensor in tensors]

    def are_unchanged(self, tensors: list[Tensor], mark: Any) -> bool:
        for tensor, (marked_tensor, marked_version) in zip(tensors, mark, strict=True):
            if tensor is not marked_tensor or arrays.version(tensor) != marked_version:
                return False
        return True

    def vector(self, scalars: Sequence[Scalar], dtype: str) -> Tensor:
        return torch.tensor(scalars, dtype=getattr(torch, dtype))

    def as_log(self, scalar: Scalar) -> Scalar:
        return float(scalar)


class Control(base.Control):
    def opaque(self, function: F) -> F:
        return torch.compiler.disable(function)


class Gradients(base.Gradients):
    def canonical(self, gradient: Tensor) -> Tensor:
        if type(gradient) is Tensor:  # A subclass may be spread over several ranks.
            return gradient
        return arrays.summed(super().canonical(gradient))

    def dense(self, gradient: Tensor) -> Tensor:
        return gradient.to_dense() if gradient.is_sparse else self.canonical(gradient)

    def unrecorded(self) -> contextlib.AbstractContextManager[object]:
        return torch.no_grad()

    def norm(self, pairs: Pairs) -> Scalar:
        device = pairs[0][0].device if pairs else torch.device("cpu")
        share = arrays.squares([g for g, _ in pairs], device, arrays.world_size())
        return arrays.sum_over_ranks(share).item() ** 0.5

    def sam_squares(self, directions: Iterator[Tensor], pairs: Pairs) -> tuple[Scalar, Scalar]:
        plain, lifted = arrays.sam_squares(directions, _device())
        return plain.item(), lifted.item()

    def unscale(self, gradient: Tensor, scale: Scalar) -> Tensor:
        return arrays.widen(gradient) * (1 / scale)

    def unscale_to_apply(self, pairs: Pairs, scale: Scalar) -> list[Tensor]:
        # A weight's own `.grad` is unscaled in place, as PyTorch's scaler does. Others are copied.
        if not all(g is v.value.grad for g, v in pairs):
            return super().unscale_to_apply(pairs, scale)
        gradients = [g for g, _ in pairs]
        arrays.multiply_(gradients, torch.tensor(1 / scale, dtype=torch.float32))
        return gradients

    def release(self, pairs: Pairs) -> None:
        for _, variable in pairs:
            variable.value.grad = None
        pairs.clear()


class ModelState(base.ModelState):
    def copy(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [arrays.cheapest_copy(tensor) for tensor in _tensors(variables)]

    def restore(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        tensors, copies = _changed(variables, values)
        arrays.restore_(tensors, copies)

    def keep_finite_if(self, keep: Scalar, variables: list[Variable], old: list[Tensor]) -> None:
        if not keep:
            self.restore(variables, old)
            return
        floats = []
        copies = []
        for tensor, copy in zip(*_changed(variables, old), strict=True):
            if tensor.is_floating_point():
                floats.append(arrays.local(tensor.detach()))
                copies.append(copy)
        if not floats or arrays.squares(floats, floats[0].device).isfinite():
            return
        for after, before in zip(floats, copies, strict=True):
            after.copy_(after.where(after < torch.inf, before))

    def buffers(self, model: keras.Model) -> list[Tensor]:
        layers = _compat.all_layers(model)
        wrappers = (x for x in layers if isinstance(x, keras.layers.TorchModuleWrapper))
        return [buffer for wrapper in wrappers for buffer in wrapper.module.buffers()]

    def bookmark_randomness(self, seeds: list[Variable]) -> Callable[[], None]:
        rewind_keras = super().bookmark_randomness([*seeds, _compat.global_seed()])
        rewind_torch = arrays.bookmark_randomness([_device()])

        def rewind() -> None:
            rewind_keras()
            rewind_torch()

        return rewind


class Replicas(base.Replicas):
    gather = staticmethod(arrays.gather)

    def is_alone(self) -> bool:
        return arrays.world_size() == 1

    def run_together(self, model: keras.Model, step: str) -> bool:
        is_sharded = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
        return is_sharded or (step == "test" and _compat.adds_up_metrics_over_ranks(model))

    def all_hold(self, flag: Scalar, needed: Scalar) -> Scalar:
        if not needed or arrays.world_size() == 1:
            return flag
        failed_here = keras.ops.convert_to_tensor(0.0 if flag else 1.0)
        return arrays.sum_over_ranks(failed_here).item() == 0


class Autodiff(base.Autodiff):
    meter = METER

    def true_float32(self) -> contextlib.AbstractContextManager[object]:
        return arrays.TRUE_FLOAT32

    def detached(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @contextlib.contextmanager
    def kept(self, variables: list[Variable], state: base.ModelState) -> Iterator[None]:
        """The step also leaves its gradients in the weights' `.grad`."""
        weights = [tensor for tensor in _tensors(variables) if tensor.requires_grad]
        grads = [weight.grad for weight in weights]
        try:
            for weight in weights:
                weight.grad = None
            with super().kept(variables, state):
                yield
        finally:
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad

    def gradients(
        self, loss: Callable[[], Tensor], variables: list[Variable], others: list[Variable]
    ) -> list[Tensor]:
        tensors = _tensors(variables)
        with base.scope_of([*others, *variables], _tensors(others) + tensors), torch.enable_grad():
            value = loss()
        if not (tensors and value.requires_grad):
            return [None] * len(tensors)  # type: ignore[list-item]
        return list(torch.autograd.grad(value, tensors, allow_unused=True))

    def tap(self, tensor: Tensor, on_value: Listener, on_gradient: Listener) -> Tensor:
        def hook(gradient: Tensor | None) -> None:
            if gradient is not None:
                on_gradient(gradient)

        on_value(tensor)
        if tensor.requires_grad:
            tensor = tensor.view_as(tensor)
            tensor.register_hook(hook)
        return tensor


class _WithGradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Differentiable, first: Tensor, second: Tensor) -> Tensor:
        return function.value(first, second)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function, first, second = inputs
        ctx.save_for_backward(first, second)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        first, second = ctx.saved_tensors
        gradients = [
            ctx.function.gradient(index, first, second, upstream) if is_needed else None
            for index, is_needed in enumerate(ctx.needs_input_grad[1:])
        ]
        return None, *gradients


class Products(base.Products):
    recomputation_patches = (Patch(torch.utils.checkpoint, "checkpoint"),)

    def tensor_classes(self) -> Sequence[type]:
        return (Tensor,)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def einsum(self, subscripts: str, *operands: Tensor) -> Tensor:
        return torch.einsum(subscripts, *operands)

    def floor_to_power_of_two(self, tensor: Tensor) -> Tensor:
        if _compat.is_vectorized_by_torch(tensor):  # Older releases cannot view its bits there.
            mantissas, _ = torch.frexp(tensor.detach())
            return tensor.detach() / (2 * mantissas)
        return (tensor.view(torch.int32) & base.EXPONENT_BITS).view(torch.float32)

    def differentiable(self, function: Differentiable, first: Tensor, second: Tensor) -> Tensor:
        return _WithGradients.apply(function, first, second)

    def kept_apart(self, tensor: Tensor) -> Tensor:
        return tensor  # A rescaled layer is not compiled.

    def transposed(
        self, linear: Callable[[Tensor], Tensor], shape: Sequence[Any], upstream: Tensor
    ) -> Tensor:
        zeros = upstream.new_zeros(shape).requires_grad_()
        with torch.enable_grad(), _compat.torch_convolutions_skipped():
            outputs = linear(zeros)
        [gradient] = torch.autograd.grad(outputs, zeros, upstream)
        return gradient

    def is_dense(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided

    def has_gpu(self) -> bool:
        return _device().type == "cuda"


class FitAdapter(base.FitAdapter):
    def wrap_train_step(self, train_step: Callable[..., Logs], guard: StepGuard) -> Function:
        # Dynamo is kept out of the guard, so the step inside it has to be compiled here.
        step = torch.compile(train_step) if _compat.uses_torch_compile(self.model) else train_step
        return Control().opaque(super().wrap_train_step(step, guard))

    def copy_if_mutable(self, array: Tensor) -> Tensor:
        return array.clone() if isinstance(array, Tensor) else super().copy_if_mutable(array)

    def begin_call(self, *arguments: object) -> base.FunctionCall:
        return _FunctionCall(self, *arguments)


class _FunctionCall(base.FunctionCall):
    """Here the data is a list of batches, which can be read again."""

    def take(self) -> Batch:
        return self.data[0]

    def argument(self) -> object:
        return self.data
