"""A PyTorch module as a tree of layers with paths."""

from torch import nn

from halfstep.diagnosis.plan import Structure
from halfstep.diagnosis.trace import ROOT, Layer, smallest_epsilon
from halfstep.integrations import peft
from halfstep.torch import _compat, _repair

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)

# Their weights may have several dimensions, and yet are in no product.
_WITHOUT_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)


class SideBySide(nn.Module):
    """Holds several models, by their paths. It is never called."""

    def __init__(self, models: dict[str, nn.Module]) -> None:
        super().__init__()
        for path, model in models.items():
            self.add_module(_compat.MAIN_MODULE if path == ROOT else path, bare(model))


def bare(model: nn.Module) -> nn.Module:
    """The model without its DDP or `DataParallel` wrapper, if it has one."""
    return model.module if isinstance(model, _WRAPPERS) else model


def root(model: nn.Module) -> nn.Module:
    """The module whose path is the root's: the model without any of its wrappers."""
    inner = bare(model)
    for name, child in inner.named_children():
        if name in _compat.WRAPPED_MODULES:
            return root(child)
    return inner


def all_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by its path, which is the same with or without the wrappers of PyTorch."""
    return {path_of(name): module for name, module in bare(model).named_modules()}


def path_of(name: str) -> str:
    """The path of the module that PyTorch gives that name."""
    parts = [part for part in name.split(".") if part not in _compat.WRAPPED_MODULES]
    return ".".join(parts) or ROOT


def modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that count as layers: not the parts of a leaf."""
    found: dict[str, nn.Module] = {}
    for path, module in all_modules(model).items():
        holder = found.get(parent(path))
        is_a_model = path == ROOT or (
            isinstance(model, SideBySide) and path in _compat.children(model)
        )
        if is_a_model or (holder is not None and not is_leaf(holder)):
            found[path] = module
    return found


def parent(path: str) -> str:
    """The path of the module that holds this one."""
    return path.rpartition(".")[0] or ROOT


def joined(outer: str, inner: str) -> str:
    """The path of a layer, given that of a module around it and its own within that."""
    return ".".join(path for path in (outer, inner) if path != ROOT) or ROOT


def _adapted(module: nn.Module) -> nn.Module:
    """The layer that an adapter wraps, or the module itself. With its adapter it counts as one."""
    inner = peft.wrapped_layer(_compat.children(module))
    if inner is None or not is_leaf(inner):
        return module
    return _adapted(inner)


def is_leaf(module: nn.Module) -> bool:
    """Whether it counts as one layer, with all that is inside it."""
    if isinstance(module, nn.MultiheadAttention):
        return True  # It uses its children's weights without calling them.
    if _adapted(module) is not module:
        return True
    return all(name == "parametrizations" for name in _compat.children(module))


def _kind(module: nn.Module) -> str:
    return _compat.users_class(_adapted(module)).__name__


def structure(model: nn.Module) -> Structure:
    """The path and class name of each layer, by which a plan finds its place."""
    return tuple((path, _kind(module)) for path, module in modules(model).items())


def structure_with_parts(model: nn.Module) -> Structure:
    """With the parts of a leaf too, such as those of an adapter."""
    return tuple((path, _kind(module)) for path, module in all_modules(model).items())


def has_products(module: nn.Module) -> bool:
    """Whether it has a weight of its own for a matrix product or a convolution."""
    if isinstance(_adapted(module), _WITHOUT_PRODUCTS):
        return False
    own_weights = module.parameters(recurse=is_leaf(module))
    return any(weight.ndim > 1 for weight in own_weights)


def describe(path: str, module: nn.Module) -> Layer:
    """The module as the diagnosis sees it."""
    inner = _adapted(module)
    has_no_layers = is_leaf(module)
    return Layer(
        path=path,
        name=path.rpartition(".")[2],
        kind=_kind(module),
        parent=None if path == ROOT else parent(path),
        is_leaf=has_no_layers,
        is_list=isinstance(module, _LISTS),
        shapes=tuple(tuple(weight.shape) for weight in inner.parameters(recurse=has_no_layers)),
        # Autocast casts down for matrix products and convolutions, and for little else.
        casts_inputs=has_no_layers and has_products(module) and not _repair.is_treated(module),
        epsilon=smallest_epsilon(module),
        code=None if _compat.is_pytorchs_own(inner) else _compat.users_class(inner),
    )
