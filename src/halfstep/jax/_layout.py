"""Where the trainer's arrays live: on one device, or on a mesh."""

import collections
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core.state import Tensor
from halfstep.jax import _compat
from halfstep.jax._partition import partition
from halfstep.step.engine import Batch

_USUAL_BATCH_AXES = ("data", "batch")


def _mesh_sharding(leaf: Tensor) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def mesh_sharding_in(tree: PyTree) -> NamedSharding | None:
    """The sharding of the first leaf that is on a mesh."""
    for leaf in jax.tree.leaves(tree):
        sharding = _mesh_sharding(leaf)
        if sharding is not None:
            return sharding
    return None


def _single_device_sharding(params: PyTree) -> Sharding:
    """That of the first parameter that is on a device, or else that of the default device."""
    for leaf in jax.tree.leaves(params):
        if isinstance(leaf, jax.Array):
            return leaf.sharding
    return jnp.zeros(()).sharding


def _axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def _batch_axes(mesh: Mesh, batch_sharding: NamedSharding | None) -> tuple[str, ...]:
    """The mesh axes across which a batch's rows are split."""
    if batch_sharding is not None:
        spec = batch_sharding.spec
        return _axes(spec[0]) if len(spec) else ()
    for name in _USUAL_BATCH_AXES:
        if name in mesh.axis_names:
            return (name,)
    return (mesh.axis_names[0],)


def _all_replicated(shardings: PyTree) -> bool:
    return all(sharding.is_fully_replicated for sharding in jax.tree.leaves(shardings))


class Layout:
    """Decides each array's sharding, and puts it there.

    Attributes:
        mesh: The mesh, or `None` on one device.
        replicated: The sharding of an array that every device holds whole.
        params: The sharding of each parameter.
    """

    def __init__(self, params: PyTree, batch_sharding: NamedSharding | None) -> None:
        if not isinstance(batch_sharding, NamedSharding | None):
            raise TypeError(
                f"`batch_sharding` must be a jax.NamedSharding. Received: {batch_sharding!r}"
            )
        self.mesh: Any
        self.replicated: Sharding
        self._batch_axes: tuple[str, ...]
        on_mesh = batch_sharding or mesh_sharding_in(params)
        if on_mesh is None:
            self.mesh = None
            self.replicated = _single_device_sharding(params)
            self._batch_axes = ()
        else:
            self.mesh = on_mesh.mesh
            self.replicated = NamedSharding(self.mesh, PartitionSpec())
            self._batch_axes = _batch_axes(self.mesh, batch_sharding)
        self.params = self.of(params)

    def _devices_along(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def of(self, tree: PyTree) -> PyTree:
        """The sharding that each leaf has on the mesh; the rest are replicated."""

        def sharding_of(leaf: Tensor) -> Sharding:
            if self.mesh is None:
                return self.replicated
            return _mesh_sharding(leaf) or self.replicated

        return jax.tree.map(sharding_of, tree)

    def like_params(self, slots: PyTree, params: PyTree) -> PyTree:
        """Shard each optimizer slot like the parameter whose shape it has, and path it ends in."""
        pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(self.params), strict=True)
        by_path_and_shape = {(path, jnp.shape(leaf)): sharding for (path, leaf), sharding in pairs}

        def sharding_of(path: jax.tree_util.KeyPath, slot: Tensor) -> Sharding:
            for start in range(len(path) + 1):
                key = (path[start:], slot.shape)
                if key in by_path_and_shape:
                    return by_path_and_shape[key]
            return self.replicated

        return jax.tree.map_with_path(sharding_of, slots)

    def spread(self, shardings: PyTree, tree: PyTree) -> PyTree:
        """Also split each leaf across the data-parallel devices, if one of its sizes allows."""
        spread = jax.tree.map(self._spread_leaf, shardings, tree)
        if jax.tree.leaves(tree) and _all_replicated(spread):
            warnings.warn(
                "shard_optimizer_state=True sharded nothing. It needs a mesh with several devices "
                "along the batch axis, and slots with a size that their number divides.",
                stacklevel=4,
            )
        return spread

    def _spread_leaf(self, sharding: NamedSharding, leaf: Tensor) -> Sharding:
        if self.mesh is None:
            return sharding
        axes_by_dimension = [_axes(entry) for entry in sharding.spec]
        while len(axes_by_dimension) < len(leaf.shape):
            axes_by_dimension.append(())
        used_axes = {axis for axes in axes_by_dimension for axis in axes}
        free_axes = tuple(axis for axis in self._batch_axes if axis not in used_axes)
        if not free_axes:
            return sharding
        for dimension, size in enumerate(leaf.shape):
            wanted_axes = axes_by_dimension[dimension] + free_axes
            if size % self._devices_along(wanted_axes) == 0:
                axes_by_dimension[dimension] = wanted_axes
                entries = [axes or None for axes in axes_by_dimension]
                return NamedSharding(self.mesh, PartitionSpec(*entries))
        return sharding

    def warn_if_unused(self) -> None:
        """Warn of mesh axes that only repeat the same work."""
        if self.mesh is None:
            return
        devices_with_the_same_rows = self.mesh.size // self._devices_along(self._batch_axes)
        if devices_with_the_same_rows > 1 and _all_replicated(self.params):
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

        copies = jax.tree.map(put, tree, shardings)
        return jax.device_put(copies, shardings)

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
        with_rows, _, scalars = partition(batch, lambda leaf: leaf.ndim > 0)
        sizes = {len(leaf) for leaf in with_rows}
        if len(sizes) != 1 or min(sizes) % steps:
            raise ValueError(
                f"accumulation_steps={steps} must divide the batch size, which all arrays in the "
                f"batch must share. Received: first dimensions {sorted(sizes)}. Drop the last "
                "batch, or pad it and weight the padding 0."
            )

        return [self._stack(leaf, steps) for leaf in with_rows], scalars.filled

    def _stack(self, leaf: Tensor, steps: int) -> Tensor:
        """Give the array a leading axis of micro-batches, each split across devices if it can."""
        rows = len(leaf) // steps
        shape = (steps, rows, *leaf.shape[1:])
        if self.mesh is None:
            return leaf.reshape(shape)
        can_split = bool(self._batch_axes) and rows % self._devices_along(self._batch_axes) == 0
        spec = PartitionSpec(None, self._batch_axes if can_split else None)
        return self.constrain(lambda x: x.reshape(shape), leaf, NamedSharding(self.mesh, spec))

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
        present = [index for index, leaf in enumerate(leaves) if leaf is not None]
        return arrays.sum_over_shards(
            reduce, [leaves[index] for index in present], [shardings[index] for index in present]
        )


def bytes_on_devices(tree: PyTree) -> collections.Counter[int]:
    """How many bytes of `tree` each of this process's devices holds, by device id."""
    total: collections.Counter[int] = collections.Counter()
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            total[shard.device.id] += shard.data.nbytes
    return total
