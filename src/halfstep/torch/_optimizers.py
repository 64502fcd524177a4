"""Reading a PyTorch optimizer, and stepping it on scaled gradients."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep._arrays import torch as arrays
from halfstep.core import checks
from halfstep.core.state import Scalar
from halfstep.torch._compat import takes_scale


def parameters(optimizer: Optimizer) -> list[Tensor]:
    """The weights of all its groups."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def trained_by_path(model: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    """Those of the model's weights that any of the optimizers has."""
    trained = {id(weight) for optimizer in optimizers for weight in parameters(optimizer)}
    return {path: weight for path, weight in model.named_parameters() if id(weight) in trained}


def gradients(optimizer: Optimizer) -> list[Tensor]:
    """The gradients of those of its weights that have one."""
    found = [weight.grad for weight in parameters(optimizer)]
    return [gradient for gradient in found if gradient is not None]


def main_device(optimizer: Optimizer) -> torch.device:
    """That of its first weight that is not on the CPU, if it has one."""
    return main_device_of(weight for group in optimizer.param_groups for weight in group["params"])


def main_device_of(weights: Iterable[Tensor]) -> torch.device:
    """`main_device`, for some weights."""
    return next((weight.device for weight in weights if not weight.is_cpu), torch.device("cpu"))


def refuse_float16(named: Mapping[str, Tensor]) -> None:
    """Raise if any of these weights is trained in float16."""
    names = _trained_in(torch.float16, named)
    checks.no_float16_weights(names, "call `model.float()`, and run it under `torch.autocast`")


def warn_of_bfloat16(named: Mapping[str, Tensor]) -> None:
    """Warn if any of these weights is trained in bfloat16."""
    checks.warn_of_bfloat16_weights(
        _trained_in(torch.bfloat16, named),
        "before the optimizer is made, run `for p in model.parameters(): p.data = p.data.float() "
        "if p.requires_grad else p.data`",
    )


def _trained_in(dtype: torch.dtype, named: Mapping[str, Tensor]) -> list[str]:
    return [
        name for name, weight in named.items() if weight.requires_grad and weight.dtype == dtype
    ]


def _skips_on_device(optimizer: Optimizer) -> bool:
    """Whether the optimizer can be left to skip a step without the host knowing.

    Not in a step that creates its slots: a skipped fused SGD leaves its momentum uninitialized.
    """
    if not takes_scale(optimizer):
        return False
    if "momentum" not in optimizer.defaults:
        return bool(optimizer.state)
    groups = [group for group in optimizer.param_groups if group["momentum"]]
    weights = [weight for group in groups for weight in group["params"]]
    return all(weight in optimizer.state or weight.grad is None for weight in weights)


def verdict_for(optimizer: Optimizer, total: Scalar, must_know: bool = False) -> Scalar:
    """The sum over ranks: left on the device if the optimizer can do without the host's knowing."""
    if isinstance(total, Tensor):
        total = arrays.read_if_on_host(total)
    if isinstance(total, Tensor) and (must_know or not _skips_on_device(optimizer)):
        return total.item()
    return total


def divide_gradients_(optimizer: Optimizer, divisor: Tensor) -> None:
    """Divide its gradients in place."""
    arrays.multiply_(gradients(optimizer), divisor.reciprocal())


def step_if(
    optimizer: Optimizer, accepted: Scalar, divisor: Tensor | None, /, *args: Any, **kwargs: Any
) -> object:
    """Divide the gradients by `divisor`, if given, and step if `accepted`."""
    if takes_scale(optimizer):
        if accepted is False:
            return None
        return _step_fused(optimizer, accepted, divisor, *args, **kwargs)
    if divisor is not None:  # Also for a skipped step, as the stock class leaves them.
        divide_gradients_(optimizer, divisor)
    step: Callable[..., object] = optimizer.step
    return step(*args, **kwargs) if accepted else None


def _step_fused(
    optimizer: Any, accepted: Scalar, divisor: Tensor | None, /, *args: Any, **kwargs: Any
) -> object:
    """Let the optimizer's kernel divide and skip, by the attributes that the stock scaler sets."""
    own_divisor = getattr(optimizer, "grad_scale", None)
    if own_divisor is not None:
        divisor = own_divisor if divisor is None else divisor * own_divisor
    optimizer.grad_scale = divisor
    if accepted is not True:
        optimizer.found_inf = (~accepted).float()
    elif type(optimizer).__module__.startswith("torch.optim"):
        optimizer.found_inf = None  # It spares them a kernel. Others expect a tensor.
    else:
        optimizer.found_inf = torch.zeros((), device=parameters(optimizer)[0].device)
    try:
        return optimizer.step(*args, **kwargs)
    finally:
        del optimizer.grad_scale
        del optimizer.found_inf
