"""Keras on TensorFlow: eager, graph or XLA, with or without a `tf.distribute` strategy."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras import Variable

from halfstep._patching import Patch, Shared
from halfstep.core.sam import LIFT
from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _building, _compat
from halfstep.keras._backends import base, tensorflow_meter
from halfstep.keras._backends.base import Differentiable, F, Function, Listener, Pairs, StepGuard
from halfstep.step.engine import Attempt, Batch, Logs

T = TypeVar("T")


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _squares(tensors: Iterable[Tensor]) -> tf.Tensor:
    """The sum of squares of all the tensors, in float32. `l2_loss` gives half of it."""
    values = (t.values if isinstance(t, tf.IndexedSlices) else t for t in tensors)
    halves = [tf.cast(tf.nn.l2_loss(_widen(v)), tf.float32) for v in values]
    return 2 * tf.add_n(halves or [0.0])


def _with_repeats_added_up(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Adam would square each repeat of a row on its own. All but the first become zero here.

    No shape depends on the data, as that of `tf.unique` does. Under XLA that is a loop over tokens.
    """
    # An `IndexedSlices` holds whatever it was given, which may be tuples or lists.
    values = tf.convert_to_tensor(gradient.values)
    indices = tf.convert_to_tensor(gradient.indices)
    if gradient.dense_shape is None:
        rows, places = tf.unique(indices)
        summed = tf.math.unsorted_segment_sum(values, places, tf.size(rows))
        return tf.IndexedSlices(summed, rows)

    shape = tf.convert_to_tensor(gradient.dense_shape)
    known_shape = tf.get_static_value(shape)
    known_lookups = indices.shape[0] or 0
    if known_shape is not None and known_lookups >= known_shape[0]:  # The whole table is smaller.
        dense = tf.convert_to_tensor(tf.IndexedSlices(values, indices, shape))
        every_row = tf.range(known_shape[0], dtype=tf.int64)
        return tf.IndexedSlices(dense, every_row, shape)

    lookups = tf.size(indices, tf.int64)
    first_lookup_of_row = tf.math.unsorted_segment_min(tf.range(lookups), indices, shape[0])
    summed = tf.math.unsorted_segment_sum(values, tf.gather(first_lookup_of_row, indices), lookups)
    return tf.IndexedSlices(summed, indices, shape)


def _replicated() -> bool:
    return tf.distribute.get_strategy().num_replicas_in_sync > 1


def _is_in_a_replicas_thread() -> bool:
    """Whether a strategy runs this code in a thread that it has started for one call."""
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        return False
    return not isinstance(tf.distribute.get_strategy(), tf.distribute.OneDeviceStrategy)


def _merging_in_place() -> contextlib.AbstractContextManager[object]:
    """A block in which a strategy's only replica may call `merge_call` inside a `cond` or a loop.

    A mirrored replica hands that call to another thread, which is outside the branch's graph.
    """
    if _is_in_a_replicas_thread() and not _replicated():
        strategy = tf.distribute.get_strategy()
        return tf.distribute.ReplicaContext(strategy, replica_id_in_sync_group=0)
    return contextlib.nullcontext()


def _first(value: T) -> T:
    """The first replica's part of a value that `merge_call` has gathered."""
    return tf.distribute.get_strategy().experimental_local_results(value)[0]


class _Namespace:
    """The rule's operations. They make no int32: that lives on the host, and a GPU would wait."""

    logical_not = staticmethod(tf.logical_not)

    @staticmethod
    def where(condition: Scalar, x: Scalar, y: Scalar) -> Scalar:
        if tf.is_tensor(x):
            dtype = x.dtype
        elif tf.is_tensor(y):
            dtype = y.dtype
        elif type(x) is int and type(y) is int:
            dtype = tf.int64
        else:
            dtype = tf.float32
        return tf.where(condition, tf.convert_to_tensor(x, dtype), tf.convert_to_tensor(y, dtype))


class Scalars(base.Scalars):
    xp = _Namespace()

    def read(self, tensor: Tensor) -> Scalar:
        return super().read(tf.convert_to_tensor(tensor))

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        # Inside a strategy's scope, NumPy cannot read a mirrored scalar.
        return super().to_numpy(tf.convert_to_tensor(tensor))


class Control(base.Control):
    def may_hold(self, condition: Scalar) -> bool:
        return not tf.executing_eagerly() or bool(condition)

    def run_if(
        self, condition: Scalar, update: Callable[[], None], touched: list[Variable]
    ) -> None:
        if not _replicated():
            with _merging_in_place():
                tf.cond(condition, update, lambda: None)
            return

        # The inner optimizer merges the replicas' threads, which it may do inside a `cond` only
        # if that `cond` was entered outside them.
        def merged(strategy: tf.distribute.Strategy, condition: Scalar, updates: object) -> None:
            def run() -> None:
                strategy.extended.call_for_each_replica(lambda own: own(), args=(updates,))

            tf.cond(_first(condition), run, lambda: None)

        tf.distribute.get_replica_context().merge_call(merged, args=(condition, update))

    def is_symbolic(self, tensor: Tensor) -> bool:
        parts = tf.nest.flatten(tensor, expand_composites=True)  # It may be sparse or ragged.
        return any(tf.is_symbolic_tensor(part) for part in parts)

    def reaches(self, tensor: Tensor, beside: Tensor) -> bool:
        return not tf.is_symbolic_tensor(tensor) or tensor.graph is tf.compat.v1.get_default_graph()

    def opaque(self, function: F) -> F:
        return tf.autograph.experimental.do_not_convert(function)


class Gradients(base.Gradients):
    def canonical(self, gradient: Tensor) -> Tensor:
        if isinstance(gradient, tf.IndexedSlices):
            return _with_repeats_added_up(gradient)
        return super().canonical(gradient)

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient)

    def norm(self, pairs: Pairs) -> Scalar:
        norm = tf.sqrt(_squares(g for g, _ in pairs))
        if not _replicated():
            return norm
        # The optimizer adds up the replicas' gradients later. Their norms' sum bounds the result.
        return tf.distribute.get_replica_context().all_reduce("SUM", norm)

    def sam_squares(self, directions: Iterator[Tensor], pairs: Pairs) -> tuple[Scalar, Scalar]:
        tensors = [_widen(d) for d in directions]
        return _squares(tensors), _squares(tf.minimum(t * LIFT, LIFT) for t in tensors)

    def unscale(self, gradient: Tensor, scale: Scalar) -> Tensor:
        if isinstance(gradient, tf.IndexedSlices):
            values = self.unscale(gradient.values, scale)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        gradient = _widen(tf.convert_to_tensor(gradient))
        return gradient * tf.cast(1 / scale, gradient.dtype)


def _read_eagerly(value: tf.Variable | tf.Tensor) -> tf.Tensor:
    """As `tf.identity`, in a fraction of the time. Healing reads some variables for every batch."""
    if isinstance(value, tf.Variable) and not isinstance(value, tf.distribute.DistributedValues):
        return tf.raw_ops.ReadVariableOp(resource=value.handle, dtype=value.dtype)
    return tf.identity(value)


class ModelState(base.ModelState):
    def copy(self, variables: Sequence[Variable]) -> list[Tensor]:
        if tf.executing_eagerly():
            return [_read_eagerly(v.value) for v in variables]
        return [tf.identity(v.value) for v in variables]

    def keep_finite_if(self, keep: Scalar, variables: list[Variable], old: list[Tensor]) -> None:
        Replicas().once(super().keep_finite_if, keep, variables, old)

    def bookmark_randomness(self, seeds: list[Variable]) -> Callable[[], None]:
        if _is_in_a_replicas_thread():  # Keras would make a new global seed for each such thread.
            return super().bookmark_randomness(seeds)
        with tf.init_scope():
            seeds = [*seeds, _compat.global_seed()]
        return super().bookmark_randomness(seeds)


class Replicas(base.Replicas):
    def once(self, function: Callable[..., None], *args: object) -> None:
        def merged(strategy: tf.distribute.Strategy, *gathered_args: object) -> None:
            function(*_first(gathered_args))

        if _replicated() and not tf.distribute.in_cross_replica_context():
            tf.distribute.get_replica_context().merge_call(merged, args=args)
        else:
            function(*args)

    def all_hold(self, flag: Scalar, needed: Scalar) -> Scalar:
        if not _replicated():
            return flag

        def vote(strategy: tf.distribute.Strategy, failures: Scalar, needed: Scalar) -> Scalar:
            def count() -> Scalar:
                return strategy.reduce("SUM", failures, axis=None)

            return tf.cond(_first(needed), count, lambda: 0.0) == 0

        failed = tf.cast(tf.logical_not(flag), tf.float32)
        return flag & tf.distribute.get_replica_context().merge_call(vote, args=(failed, needed))

    def variable_scope(self, model: keras.Model) -> contextlib.AbstractContextManager[object]:
        return model.distribute_strategy.scope()

    def threads(self, model: keras.Model) -> int:
        return model.distribute_strategy.num_replicas_in_sync


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


# Each of TensorFlow's draws that has a state of its own, and its like that takes a seed.
_DRAWS = {
    Patch(tf.random, "normal"): tf.random.stateless_normal,
    Patch(tf.random, "truncated_normal"): tf.random.stateless_truncated_normal,
    Patch(tf.random, "uniform"): tf.random.stateless_uniform,
}


def _draw_without_state(
    stateless: Function, counts: Iterator[int], original: Function, *args: object, **kwargs: object
) -> Tensor:
    """A detour by which every pass draws the same numbers, and uses up none of the run's."""
    settings = inspect.signature(original).bind(*args, **kwargs).arguments
    settings["seed"] = (0, next(counts))
    if settings.get("dtype") != tf.float16:
        return stateless(**settings)
    settings["dtype"] = tf.float32
    for name in settings.keys() & {"mean", "stddev", "minval", "maxval"}:
        if settings[name] is not None:
            settings[name] = tf.cast(settings[name], tf.float32)
    return tf.cast(stateless(**settings), tf.float16)


class Autodiff(base.Autodiff):
    meter = tensorflow_meter.METER
    _TRUE_FLOAT32 = Shared(_without_tf32)

    def true_float32(self) -> contextlib.AbstractContextManager[object]:
        return self._TRUE_FLOAT32

    def gradients(
        self, loss: Callable[[], Tensor], variables: list[Variable], others: list[Variable]
    ) -> list[Tensor]:
        mapped = [*variables, *(variable for variable in others if variable.regularizer)]
        with tf.GradientTape() as tape, base.scope_of(mapped, mapped):
            value = loss()
        return tape.gradient(value, variables)

    def compiled(self, function: F, model: keras.Model, variables: list[Variable]) -> F:
        if model.run_eagerly:
            return function
        return tf.function(
            function, autograph=False, reduce_retracing=True, jit_compile=model.jit_compile
        )

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[None]:
        counts = itertools.count()
        with contextlib.ExitStack() as undo:
            for patch, stateless in _DRAWS.items():
                detour = functools.partial(_draw_without_state, stateless, counts)
                undo.enter_context(patch.through(detour))
            yield

    def tap(self, tensor: Tensor, on_value: Listener, on_gradient: Listener) -> Tensor:
        if not tf.executing_eagerly() or not isinstance(tensor, tf.Tensor):
            return tensor
        on_value(tensor)

        def backward(gradient: Tensor) -> Tensor:
            on_gradient(tf.convert_to_tensor(gradient))
            return gradient

        @tf.custom_gradient
        def identity(x: Tensor) -> tuple[Tensor, Function]:
            return tf.identity(x), backward

        return identity(tensor)


class Products(base.Products):
    recomputation_patches = (Patch(tf, "recompute_grad"),)

    def tensor_classes(self) -> Sequence[type]:
        return (tf.Tensor,)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tf.cast(tensor, dtype)

    def einsum(self, subscripts: str, *operands: Tensor) -> Tensor:
        return tf.einsum(subscripts, *operands)

    def floor_to_power_of_two(self, tensor: Tensor) -> Tensor:
        bits = tf.bitcast(tensor, tf.int32)
        return tf.bitcast(tf.bitwise.bitwise_and(bits, base.EXPONENT_BITS), tf.float32)

    def differentiable(self, function: Differentiable, first: Tensor, second: Tensor) -> Tensor:
        @tf.custom_gradient
        def apply(first: Tensor, second: Tensor) -> tuple[Tensor, Function]:
            def backward(upstream: Tensor) -> list[Tensor]:
                upstream = tf.convert_to_tensor(upstream)  # A gather's gradient is sparse.
                return [function.gradient(index, first, second, upstream) for index in range(2)]

            return function.value(first, second), backward

        return apply(tf.convert_to_tensor(first), tf.convert_to_tensor(second))

    def can_define_gradients(self) -> bool:
        # Vectorization rewrites a graph's operations, and drops their custom gradients.
        return tf.executing_eagerly() or not _compat.is_vectorized_by_tensorflow()

    def transposed(
        self, linear: Callable[[Tensor], Tensor], shape: Sequence[Any], upstream: Tensor
    ) -> Tensor:
        zeros = tf.zeros(shape, upstream.dtype)
        with tf.GradientTape() as tape:
            tape.watch(zeros)
            outputs = linear(zeros)
        return tape.gradient(outputs, zeros, upstream)

    def is_dense(self, tensor: Tensor) -> bool:
        is_irregular = isinstance(tensor, tf.SparseTensor | tf.RaggedTensor)
        return not is_irregular and tensor.shape.rank is not None

    def has_gpu(self) -> bool:
        return bool(tf.config.list_logical_devices("GPU"))


class _Backup:
    """Where a graph keeps borrowed weights, since `finally` does not run inside one."""

    def __init__(self, variables: list[Variable]) -> None:
        self.variables = variables
        with tf.init_scope():
            self.values = [tf.Variable(v.value, trainable=False) for v in variables]
            self.in_use = tf.Variable(False)

    def is_for(self, variables: list[Variable]) -> bool:
        """Whether it was made for exactly these variables."""
        return [id(v) for v in self.variables] == [id(v) for v in variables]


def _join_in_one_dtype(join: Function, batches: list[Tensor]) -> object:
    if {batch.dtype for batch in batches} == {tf.float16, tf.float32}:
        batches = [tf.cast(batch, tf.float32) for batch in batches]
    return join(batches)


class FitAdapter(base.FitAdapter):
    _backup: _Backup | None = None

    @staticmethod
    def joining_any_dtypes() -> contextlib.AbstractContextManager[object]:
        return _compat.tensorflow_predictions_patch().through(_join_in_one_dtype)

    def loop(self, attempt: Attempt) -> Logs:
        def goes_on(count: Scalar, again: Scalar, logs: Logs) -> Scalar:
            return again

        def body(count: Scalar, again: Scalar, logs: Logs) -> tuple[Scalar, Scalar, Logs]:
            again, logs = attempt(count)
            return count + 1, again, logs

        # The first attempt is made outside the loop, where Keras may still create variables.
        again, logs = attempt(0)
        _, _, logs = tf.while_loop(goes_on, body, (tf.constant(1, tf.int64), again, logs))
        return logs

    @contextlib.contextmanager
    def borrowed(self, variables: list[Variable]) -> Iterator[None]:
        if tf.executing_eagerly():
            with super().borrowed(variables):
                yield
            return
        if self._backup is None or not self._backup.is_for(variables):
            self._backup = _Backup(variables)
        backup = self._backup
        copies = [b.assign(v.value) for b, v in zip(backup.values, variables, strict=True)]
        with tf.control_dependencies(copies):
            taken = backup.in_use.assign(True)
        with tf.control_dependencies([taken]):
            yield
            self.state.restore(variables, backup.values)
        with tf.control_dependencies(self.state.copy(variables)):
            backup.in_use.assign(False)

    def wrap_train_step(self, train_step: Callable[..., Logs], guard: StepGuard) -> Function:
        model = self.model
        guarded = super().wrap_train_step(train_step, guard)

        def build_first(data: object) -> object:
            # Here Keras builds during the first step, too late to note the state before it.
            with tf.init_scope():
                _building.before_first_step(model, data)
            with _merging_in_place():
                return guarded(data)

        return Control().opaque(build_first)

    def begin_call(self, *arguments: object) -> base.FunctionCall:
        return _FunctionCall(self, *arguments)

    def give_back_weights(self) -> None:
        """Restore the borrowed weights, if a graph failed while it had them."""
        backup = self._backup
        if backup is not None and backup.in_use:
            self.state.restore(backup.variables, backup.values)
            backup.in_use.assign(False)


def _none_if_absent(part: object) -> object:
    """A dataset cannot hold `None`, so Keras puts an empty `Optional` in its place."""
    return None if isinstance(part, tf.experimental.Optional) else part


class _FunctionCall(base.FunctionCall):
    fit: FitAdapter

    def take(self) -> Batch:
        if Replicas().threads(self.fit.model) > 1:
            return None
        return keras.tree.map_structure(_none_if_absent, super().take())

    def argument(self) -> object:
        return self.data if self.batch is None else [self.batch]

    def abandon(self) -> None:
        self.fit.give_back_weights()
