"""Applies a plan to a PyTorch module: keeps some of its parts in float32 under autocast."""

from torch import nn

from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT
from halfstep.torch._compat import COMPILED_MODULE, Float32Forward


def modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by its path, which is the same with or without `torch.compile` or DDP."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return {
        ".".join(part for part in name.split(".") if part != COMPILED_MODULE) or ROOT: module
        for name, module in model.named_modules()
    }


def is_pinned(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Float32Forward)


def pin(module: nn.Module) -> bool:
    """Keep the module, with all that it calls, in float32. Return whether it was not already."""
    if is_pinned(module):
        return False
    module.forward = Float32Forward(module)
    return True


def unpin(module: nn.Module) -> None:
    forward = vars(module).pop("forward")
    forward.hook.remove()
    if forward.replaced is not None:
        module.forward = forward.replaced


def apply(model: nn.Module, plan: Plan) -> None:
    by_path = modules(model)
    structure = tuple((path, type(module).__name__) for path, module in by_path.items())
    for path in plan.located_in(structure).layers:
        pin(by_path[path])
