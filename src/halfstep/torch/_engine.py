"""The step program's engine in PyTorch, where gradients add up in `.grad`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep.core import sam as sam_math
from halfstep.core.sam import SAM, Stride
from halfstep.core.state import Scalar
from halfstep.step.engine import Batch, Differentiate, Engine, Logs, Pass
from halfstep.torch import _compat
from halfstep.torch._carried import ModelSnapshot
from halfstep.torch._moments import Moment, Scope, bookmark_batch

_Pairs = list[tuple[Tensor, Tensor]]  # Weights with their gradients.


class Part(NamedTuple):
    """A batch, or a micro-batch of it."""

    data: Batch  # What `backward` is to run. A batch that is accumulated holds a list of parts.
    share: float = 1.0  # Of the update. A part with none, which has nothing to average, adds none.
    is_last: bool = True  # DDP averages the gradients across ranks only after the last part.


class TorchSnapshot(NamedTuple):
    """The state before a pass."""

    carried: ModelSnapshot  # The part that a skipped step rolls back.
    restore: Callable[[], None]  # Puts back all of it, for the pass to run again.


class TorchEngine(Engine):
    """One model with its loss.

    Args:
        scope: What the passes may change.
        optimizer: The optimizer whose gradients are taken.
        backward: Adds a part's scaled gradients to `.grad`, and returns its logs.
        group: The ranks that decide together.
        repeated: The data of all parts, if passes may run more than once.
    """

    xp = torch

    def __init__(
        self,
        scope: Scope,
        optimizer: Optimizer,
        backward: Callable[[Part], Logs],
        group: arrays.Group,
        repeated: list[Batch] | None = None,
    ) -> None:
        self._scope = scope
        self._optimizer = optimizer
        self._backward = backward
        self._group = group
        self._repeated = repeated
        self._parameters = scope.trained
        self._device = scope.main_device

    def begin_attempt(self) -> None:
        self._optimizer.zero_grad()

    def gradients(self, batch: Part) -> Pass:
        before = None if batch.share else self._scope.carried()
        model = self._scope.model
        with contextlib.nullcontext() if batch.is_last else _compat.without_gradient_sync(model):
            logs = self._backward(batch)
        if before is not None:
            before.restore()
        loss_finite = arrays.is_finite(arrays.local(logs["loss"]))
        return Pass(self._parameters, logs, loss_finite.to(self._device))

    def accumulate(self, differentiate: Differentiate, steps: int, batch: Part) -> Pass:
        """The batch's data is a list of its parts."""
        total, *rest = map(differentiate, batch.data)
        for more in rest:
            logs = {name: value + more.logs[name] for name, value in total.logs.items()}
            total = total.plus(more, self._parameters, logs)
        return total

    def snapshot(self) -> TorchSnapshot:
        if self._repeated is None:
            carried = self._scope.carried()
            return TorchSnapshot(carried, carried.restore)
        moment = Moment(self._scope)
        restore_batch = bookmark_batch(*self._repeated)

        def restore() -> None:
            moment.restore()
            restore_batch()

        return TorchSnapshot(moment.carried, restore)

    def restore(self, snapshot: TorchSnapshot) -> None:
        snapshot.restore()

    def recover(self, snapshot: TorchSnapshot) -> None:
        snapshot.restore()

    def commit(self, before: TorchSnapshot, result: Pass, applied: Scalar) -> Logs:
        before.carried.keep_finite_if(applied)
        return result.logs

    def look_ahead(self, differentiate: Differentiate, batch: Part) -> Pass:
        accumulated = [p.grad for p in self._parameters]
        try:
            for p in self._parameters:
                p.grad = None
            result = differentiate(batch._replace(is_last=True))
            pairs = [(p, p.grad) for p in self._parameters if p.grad is not None]
        finally:
            for p, gradient in zip(self._parameters, accumulated, strict=True):
                p.grad = gradient
        return result._replace(gradients=pairs)

    @torch.no_grad()
    def sam_squares(self, sam: SAM, gradients: _Pairs) -> tuple[Tensor, Tensor]:
        weights, grads = _unzipped(gradients)
        if arrays.are_batchable(weights, grads):
            directions = arrays.sam_directions(sam, weights, grads)
        else:
            directions = [sam_math.direction(sam, p, _canonical(g)) for p, g in gradients]
        return arrays.sam_squares(directions, self._device, self._group)

    @contextlib.contextmanager
    def uphill(self, sam: SAM, gradients: _Pairs, stride: Stride, finite: Scalar) -> Iterator[None]:
        moved, steps = _unzipped(gradients)
        is_batched = arrays.are_batchable(moved, steps)
        if is_batched:
            gradients.clear()
            steps = _all_steps(sam, moved, steps, stride)
        saved = arrays.clone(moved)
        try:
            if is_batched:
                arrays.add_unless_([p.detach() for p in moved], steps, ~finite)
            del steps
            while gradients:
                _ascend(sam, *gradients.pop(), stride)
            torch.clear_autocast_cache()  # It holds float16 casts of the weights.
            yield
        finally:
            arrays.restore_(moved, saved)
            torch.clear_autocast_cache()


def loss_and_logs(result: Any) -> tuple[Tensor, Logs]:
    """What `loss_fn` returned: the loss, that with logs, or a model's output that holds it."""
    parts: tuple[Any, ...] = result if isinstance(result, tuple) else (result,)
    loss = parts[0]
    logs = parts[1] if len(parts) > 1 else {}
    if isinstance(loss, Mapping):
        loss = loss.get("loss", loss)
    elif not isinstance(loss, Tensor):
        loss = getattr(loss, "loss", loss)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss)
        raise ValueError(
            "`loss_fn` must return the loss, or an output that holds it as `loss`: a scalar "
            f"tensor. Received: {found}"
        )
    return loss, cast(Logs, logs)


def graph_of(loss: Tensor) -> Iterator[Node]:
    """Every node that `loss.backward()` would run."""
    seen = set()
    pending = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            yield node


def backward_zeros(loss: Tensor) -> None:
    """A backward pass of zeros, for the other ranks' sake. A mean of nothing would give NaN."""

    def zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None else torch.zeros_like(g) for g in gradients)

    with contextlib.ExitStack() as hooks:
        for node in graph_of(loss):
            hooks.enter_context(node.register_prehook(zeros))
        loss.backward()


def _unzipped(pairs: _Pairs) -> tuple[list[Tensor], list[Tensor]]:
    return [weight for weight, _ in pairs], [gradient for _, gradient in pairs]


@torch.no_grad()
def _all_steps(
    sam: SAM, weights: list[Tensor], gradients: list[Tensor], stride: Stride
) -> list[Tensor]:
    """`core.sam.ascent` in batched kernels. It uses up the gradients."""
    steps = arrays.sam_directions(sam, weights, gradients)
    if steps is not gradients:
        gradients.clear()
    for factor in stride:
        arrays.multiply_(steps, factor)
    return arrays.sam_directions(sam, weights, steps)


def _canonical(gradient: Tensor) -> Tensor:
    return arrays.widen(gradient.coalesce() if gradient.is_sparse else gradient)


@torch.no_grad()
def _ascend(sam: SAM, parameter: Tensor, gradient: Tensor, stride: Stride) -> None:
    """Move one weight uphill."""
    weight = arrays.local(parameter)
    here = Stride(*(factor.to(parameter.device) for factor in stride))
    step = sam_math.ascent(sam, weight, arrays.local(_canonical(gradient)), here)
    # After an overflow the stride is zero, and this clears the NaN of inf * 0.
    weight.add_((step.coalesce() if step.is_sparse else step).nan_to_num_(0.0))
