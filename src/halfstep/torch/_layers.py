"""A PyTorch module as a tree of layers with paths."""

from torch import nn

from halfstep.diagnosis.plan import Structure
from halfstep.diagnosis.trace import ROOT, Layer, smallest_epsilon
from halfstep.integrations import peft
from halfstep.torch import _compat, _repair

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)


def bare(model: nn.Module) -> nn.Module:
    return (
        model.module
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
        else model
    )


def all_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by its path, which is the same with or without `torch.compile` or DDP."""
    return {
        ".".join(part for part in name.split(".") if part != _compat.COMPILED_MODULE)
        or ROOT: module
        for name, module in bare(model).named_modules()
    }


def modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that count as layers: not the parts of a leaf."""
    found: dict[str, nn.Module] = {}
    for path, module in all_modules(model).items():
        if path == ROOT or (parent(path) in found and not _is_leaf(found[parent(path)])):
            found[path] = module
    return found


def parent(path: str) -> str:
    """The path of the module that holds this one."""
    return path.rpartition(".")[0] or ROOT


def _adapted(module: nn.Module) -> nn.Module:
    """The layer that an adapter wraps, or the module itself. With its adapter it counts as one."""
    inner = peft.wrapped_layer(_compat.children(module))
    return module if inner is None or not _is_leaf(inner) else _adapted(inner)


def _is_leaf(module: nn.Module) -> bool:
    # Attention uses its children's weights without calling them.
    is_unit = isinstance(module, nn.MultiheadAttention) or _adapted(module) is not module
    return is_unit or not _compat.children(module).keys() - {"parametrizations"}


def _kind(module: nn.Module) -> str:
    return _compat.users_class(_adapted(module)).__name__


def structure(model: nn.Module) -> Structure:
    return tuple((path, _kind(module)) for path, module in modules(model).items())


def has_products(module: nn.Module) -> bool:
    own = module.parameters(recurse=_is_leaf(module))
    return any(p.ndim > 1 for p in own) and not isinstance(_adapted(module), _LOOKUPS)


def describe(path: str, module: nn.Module) -> Layer:
    inner, is_leaf = _adapted(module), _is_leaf(module)
    return Layer(
        path=path,
        name=path.rpartition(".")[2],
        kind=_kind(module),
        parent=None if path == ROOT else parent(path),
        is_leaf=is_leaf,
        is_list=isinstance(module, _LISTS),
        shapes=tuple(tuple(p.shape) for p in inner.parameters(recurse=is_leaf)),
        # Autocast casts down for matrix products and convolutions, and for little else.
        casts_inputs=is_leaf and has_products(module) and not _repair.is_pinned(module),
        epsilon=smallest_epsilon(module),
        code=None if _compat.is_pytorchs_own(inner) else _compat.users_class(inner),
    )
