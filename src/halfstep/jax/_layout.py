"""Where the trainer's arrays live: on one device, or on a mesh."""

import collections
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core.state import Tensor
from halfstep.jax import _compat
from halfstep.step.engine import Batch

_BATCH_AXES = ("data", "batch")


def _named(leaf: Tensor) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def mesh_sharding_in(tree: PyTree) -> NamedSharding | None:
    """The sharding of the first leaf that is on a mesh."""
    return next(filter(None, map(_named, jax.tree.leaves(tree))), None)


def _axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


class Layout:
    """Decides each array's sharding, and puts it there."""

    def __init__(self, params: PyTree, batch_sharding: NamedSharding | None) -> None:
        if not isinstance(batch_sharding, NamedSharding | None):
            raise TypeError(
                f"`batch_sharding` must be a jax.NamedSharding. Received: {batch_sharding!r}"
            )
        on_mesh: Any = batch_sharding or mesh_sharding_in(params)
        self.mesh: Any = on_mesh and on_mesh.mesh
        self._batch_axes: tuple[str, ...] = ()
        self.replicated: Sharding
        if self.mesh is None:
            placed = (x for x in jax.tree.leaves(params) if isinstance(x, jax.Array))
            self.replicated = next(placed, jnp.zeros(())).sharding
        else:
            self.replicated = NamedSharding(self.mesh, PartitionSpec())
            names = self.mesh.axis_names
            default = next((name for name in _BATCH_AXES if name in names), names[0])
            spec = batch_sharding.spec if batch_sharding else (default,)
            self._batch_axes = _axes(spec[0]) if len(spec) else ()
        self.params = self.of(params)

    def _size(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def of(self, tree: PyTree) -> PyTree:
        """The sharding that each leaf has on the mesh; the rest are replicated."""
        return jax.tree.map(lambda x: (self.mesh and _named(x)) or self.replicated, tree)

    def like_params(self, slots: PyTree, params: PyTree) -> PyTree:
        """Shard each optimizer slot like the parameter whose path and shape it has."""
        pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(self.params), strict=True)
        known = {(path, jnp.shape(leaf)): sharding for (path, leaf), sharding in pairs}

        def sharding_of(path: jax.tree_util.KeyPath, slot: Tensor) -> Sharding:
            endings = ((path[start:], slot.shape) for start in range(len(path) + 1))
            return next((known[key] for key in endings if key in known), self.replicated)

        return jax.tree.map_with_path(sharding_of, slots)

    def spread(self, shardings: PyTree, tree: PyTree) -> PyTree:
        """Also split each leaf across the data-parallel devices, if one of its sizes allows."""

        def split(sharding: NamedSharding, leaf: Tensor) -> Sharding:
            if self.mesh is None:
                return sharding
            spec = [_axes(entry) for entry in sharding.spec]
            spec += [()] * (len(leaf.shape) - len(spec))
            free = tuple(axis for axis in self._batch_axes if all(axis not in s for s in spec))
            for dim, size in enumerate(leaf.shape):
                if free and size % self._size(spec[dim] + free) == 0:
                    spec[dim] += free
                    return NamedSharding(self.mesh, PartitionSpec(*(s or None for s in spec)))
            return sharding

        spread = jax.tree.map(split, shardings, tree)
        if jax.tree.leaves(tree) and all(s.is_fully_replicated for s in jax.tree.leaves(spread)):
            warnings.warn(
                "shard_optimizer_state=True sharded nothing. It needs a mesh with several devices "
                "along the batch axis, and slots with a size that their number divides.",
                stacklevel=4,
            )
        return spread

    def warn_if_unused(self) -> None:
        """Warn of mesh axes that only repeat the same work."""
        idle = self.mesh and self.mesh.size // self._size(self._batch_axes) > 1
        if idle and all(s.is_fully_replicated for s in jax.tree.leaves(self.params)):
            warnings.warn(
                f"The layout sharded nothing: the mesh is {dict(self.mesh.shape)}, but every "
                "device holds all the weights. A key of a Keras LayoutMap must match a variable's "
                "whole path, as '.*dense.*kernel' does. JAX arrays need `jax.device_put`.",
                stacklevel=4,
            )

    def own(self, tree: PyTree, shardings: PyTree) -> PyTree:
        """Copies with those shardings, which a step may then donate."""

        def put(leaf: Tensor, sharding: Sharding) -> jax.Array:
            if not isinstance(leaf, jax.Array) or jax.typeof(leaf).weak_type:
                leaf = np.asarray(leaf)
            return jnp.copy(jax.device_put(leaf, sharding))

        return jax.device_put(jax.tree.map(put, tree, shardings), shardings)

    def put_batch(self, batch: Batch) -> PyTree:
        """Split each array across the batch axes. With several processes, each passes its part."""
        if self.mesh is None:
            return jax.device_put(batch, self.replicated)
        across = NamedSharding(self.mesh, PartitionSpec(self._batch_axes or None))
        devices = math.prod(self.mesh.local_mesh.shape[axis] for axis in self._batch_axes)

        def put(leaf: Tensor) -> jax.Array:
            if not np.ndim(leaf):
                return jax.device_put(leaf, self.replicated)
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
                return jax.device_put(leaf, across)
            divides = len(leaf) % devices == 0
            if across.is_fully_addressable:
                # A last batch that does not divide is given whole to every device.
                return jax.device_put(leaf, across if divides else self.replicated)
            if not divides:
                raise ValueError(
                    f"This process's {len(leaf)} examples do not divide among its {devices} "
                    "data-parallel devices. Drop the last batch, or pad it at weight 0."
                )
            return jax.make_array_from_process_local_data(across, np.asarray(leaf))

        return jax.tree.map(put, batch)

    def split(
        self, batch: Batch, steps: int
    ) -> tuple[list[Tensor], Callable[[list[Tensor]], PyTree]]:
        """Stacks of micro-batches to scan over, and a function that makes a batch of one slice."""
        leaves, structure = jax.tree.flatten(batch)
        sizes = {len(leaf) for leaf in leaves if leaf.ndim}
        if len(sizes) != 1 or min(sizes) % steps:
            raise ValueError(
                f"accumulation_steps={steps} must divide the batch size, which all arrays in the "
                f"batch must share. Received: first dimensions {sorted(sizes)}. Drop the last "
                "batch, or pad it and weight the padding 0."
            )

        def stack(leaf: Tensor) -> Tensor:
            shape = (steps, len(leaf) // steps, *leaf.shape[1:])
            if self.mesh is None:
                return leaf.reshape(shape)
            even = shape[1] % self._size(self._batch_axes) == 0
            spec = PartitionSpec(None, self._batch_axes if even and self._batch_axes else None)
            return self.constrain(lambda x: x.reshape(shape), leaf, NamedSharding(self.mesh, spec))

        def rebuild(parts: list[Tensor]) -> PyTree:
            remaining = iter(parts)
            return jax.tree.unflatten(structure, [next(remaining) if x.ndim else x for x in leaves])

        return [stack(leaf) for leaf in leaves if leaf.ndim], rebuild

    def constrain(
        self, function: Callable[[Tensor], Tensor], x: Tensor, shardings: PyTree
    ) -> PyTree:
        """`function(x)` with those shardings, whether the mesh's axes are explicit or automatic."""
        if self.mesh.explicit_axes:
            return jax.sharding.auto_axes(function, out_sharding=shardings)(x)
        return jax.lax.with_sharding_constraint(function(x), shardings)

    def typed_like(self, tree: PyTree, old: PyTree) -> PyTree:
        """Give new values the types of the old: their dtypes, and any explicit shardings."""
        tree = arrays.cast_like(tree, old)
        if self.mesh is None or not self.mesh.explicit_axes:
            return tree
        return _compat.reshard(tree, jax.tree.map(lambda x: jax.typeof(x).sharding, old))

    def sum_over_params(self, reduce: arrays.Reduce, tree: PyTree) -> PyTree:
        """`arrays.sum_over_shards`, for a tree that is shaped like the parameters."""
        leaves = jax.tree.leaves(tree, is_leaf=lambda x: x is None)
        shardings = jax.tree.leaves(self.params, is_leaf=lambda x: x is None)
        pairs = [(x, s) for x, s in zip(leaves, shardings, strict=True) if x is not None]
        return arrays.sum_over_shards(reduce, [x for x, _ in pairs], [s for _, s in pairs])


def bytes_on_devices(tree: PyTree) -> collections.Counter[int]:
    """How many bytes of `tree` each of this process's devices holds, by device id."""
    total: collections.Counter[int] = collections.Counter()
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            total[shard.device.id] += shard.data.nbytes
    return total
