"""What the Keras front end asks of a backend. The defaults suit one that runs eagerly."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import keras
import numpy as np
from keras import Variable, ops

from halfstep._patching import Patch
from halfstep.core import machine
from halfstep.core.rules import Rule
from halfstep.core.state import Namespace, Observation, Scalar, State, Tensor
from halfstep.diagnosis.ranges import Meter
from halfstep.step.engine import Attempt, Batch, Logs, repeat_eagerly

Pairs: TypeAlias = list[tuple[Tensor, Variable]]
"""Gradients with their variables."""

BoundStep: TypeAlias = Callable[[], Logs]
"""The model's `train_step` on the current batch. It reads and assigns variables."""

StepGuard: TypeAlias = Callable[[BoundStep], Logs]
"""Runs the step as often as it takes, and returns the logs of the last run."""

Listener: TypeAlias = Callable[[Tensor], None]

EXPONENT_BITS = 0x7F800000
"""Of a float32."""

Function: TypeAlias = Callable[..., object]
T = TypeVar("T")
F = TypeVar("F", bound=Function)


class Scalars:
    """The form in which the rule runs."""

    xp: Namespace

    def read(self, tensor: Tensor) -> Scalar:
        """A 0-d tensor, or the entries of a vector."""
        return ops.unstack(tensor) if len(tensor.shape) else tensor

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """The value of a variable, on the host."""
        return ops.convert_to_numpy(tensor)

    def mark(self, tensors: list[Tensor]) -> object:
        """For `are_unchanged`, where the rule runs on the host."""
        raise NotImplementedError

    def are_unchanged(self, tensors: list[Tensor], mark: Any) -> bool:
        """Whether nothing was assigned to the tensors since `mark` was made of them."""
        raise NotImplementedError

    def vector(self, scalars: Sequence[Scalar], dtype: str) -> Tensor:
        """One tensor of the scalars, to assign to a variable."""
        return ops.stack([ops.cast(x, dtype) for x in scalars])

    def as_log(self, scalar: Scalar) -> Scalar:
        """The scalar in the form that Keras expects in logs."""
        return ops.cast(scalar, "float32")

    def advance(self, rule: Rule, state: State, observation: Observation) -> State:
        """The state after a step."""
        return machine.advance(self.xp, rule, state, observation)


class Control:
    """Branching, and what is known while a function is traced."""

    def may_hold(self, condition: Scalar) -> bool:
        """False only if `condition` is known, without a wait, not to hold."""
        return bool(condition)

    def run_if(
        self, condition: Scalar, update: Callable[[], None], touched: list[Variable]
    ) -> None:
        """Run `update`, which assigns to some of `touched`, if `condition` holds."""
        if condition:
            update()

    def is_frozen(self, scale: Tensor) -> bool:
        """Whether this value of the scale would be baked into a compiled function."""
        return False

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether JAX is transforming the tensor."""
        return False

    def is_symbolic(self, tensor: Tensor) -> bool:
        """Whether it belongs to a trace or a graph, and so has no value outside that."""
        return False

    def reaches(self, tensor: Tensor, beside: Tensor) -> bool:
        """Whether a tensor that was made earlier can be used here, together with `beside`."""
        return True

    def opaque(self, function: F) -> F:
        """Keep the backend from rewriting the function's Python code."""
        return function


class Gradients(abc.ABC):
    """Measuring and unscaling gradients, which may be sparse or sharded."""

    def canonical(self, gradient: Tensor) -> Tensor:
        """The gradient as a tensor, with any parts on several ranks added up."""
        return ops.convert_to_tensor(gradient)

    def dense(self, gradient: Tensor) -> Tensor:
        """The gradient as an ordinary tensor, even if it is sparse."""
        return ops.convert_to_tensor(self.canonical(gradient), sparse=False)

    def unrecorded(self) -> contextlib.AbstractContextManager[object]:
        """A block whose operations are not differentiated."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def norm(self, pairs: Pairs) -> Scalar:
        """The float32 2-norm of all gradients, the same on every replica."""

    @abc.abstractmethod
    def sam_squares(self, directions: Iterator[Tensor], pairs: Pairs) -> tuple[Scalar, Scalar]:
        """The two sums that `core.sam.stride` takes."""

    @abc.abstractmethod
    def unscale(self, gradient: Tensor, scale: Scalar) -> Tensor:
        """Divide in float32, leaving the argument as it is."""

    def unscale_to_apply(self, pairs: Pairs, scale: Scalar) -> list[Tensor]:
        """Unscale gradients that are about to be applied, and give them their variables' dtypes."""
        return [ops.cast(self.unscale(g, scale), v.dtype) for g, v in pairs]

    def release(self, pairs: Pairs) -> None:
        """Free gradients that will not be applied."""
        pairs.clear()


class ModelState:
    """Saving and restoring variables and random state."""

    needed_of_a_model: tuple[str, ...] = ()
    """The private attributes that `keep_through_errors` relies on."""

    def copy(self, variables: Sequence[Variable]) -> list[Tensor]:
        """Values that later assignments leave alone."""
        return [v.value for v in variables]

    def restore(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        """Assign values that `copy` gave."""
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def keep_finite_if(self, keep: Scalar, variables: list[Variable], old: list[Tensor]) -> None:
        """Put back the old values, except where `keep` holds and the new are not NaN or +inf."""
        for variable, before in zip(variables, old, strict=True):
            after = variable.value
            if after is before:
                continue
            keeps_entry = keep
            if keras.backend.is_float_dtype(variable.dtype):
                keeps_entry = ops.logical_and(keep, after < math.inf)
            variable.assign(ops.where(keeps_entry, after, before))

    def keep_through_errors(self, model: keras.Model) -> None:
        """See to it that no exception or signal leaves the model's variables without values."""

    def buffers(self, model: keras.Model) -> list[Tensor]:
        """Model state that is not held in Keras variables."""
        return []

    def bookmark_randomness(self, seeds: list[Variable]) -> Callable[[], None]:
        """Return a function that rewinds the random state to where it is now."""
        saved = self.copy(seeds)
        return lambda: self.restore(seeds, saved)


class Replicas:
    """Agreement between copies of a model."""

    def once(self, function: Callable[..., None], *args: object) -> None:
        """Call `function` once for all the replicas in this process, to assign shared variables."""
        function(*args)

    def all_hold(self, flag: Scalar, needed: Scalar) -> Scalar:
        """Whether `flag` holds everywhere. Unless `needed`, the local flag is answer enough."""
        return flag

    def gather(self, value: T) -> list[T]:
        """Each process's value, where each has a batch of its own."""
        return [value]

    def is_alone(self) -> bool:
        """Whether no other process has a batch of its own."""
        return True

    def is_only_process(self) -> bool:
        """Whether no other process takes part, not even with a share of one global batch."""
        return self.is_alone()

    def run_together(self, model: keras.Model, step: str) -> bool:
        """Whether such processes have to call Keras's function for that step all at once."""
        return False

    def variable_scope(self, model: keras.Model) -> contextlib.AbstractContextManager[object]:
        """The scope in which to create variables that go with the model's."""
        return contextlib.nullcontext()

    def threads(self, model: keras.Model) -> int:
        """How many replicas run the step at once in this process."""
        return 1


class Autodiff(abc.ABC):
    """Passes outside the model's own functions, for checks and for the diagnosis."""

    meter: Meter

    @abc.abstractmethod
    def gradients(
        self, loss: Callable[[], Tensor], variables: list[Variable], others: list[Variable]
    ) -> list[Tensor]:
        """The gradients of `loss()`, which reads `others` too, and assigns to no variable."""

    def detached(self, tensor: Tensor) -> Tensor:
        """Its value, which stays valid after the differentiation that it was made in."""
        return tensor

    def compiled(self, function: F, model: keras.Model, variables: list[Variable]) -> F:
        """A function that reads those variables, compiled if the model's own steps are."""
        return function

    @contextlib.contextmanager
    def kept(self, variables: list[Variable], state: ModelState) -> Iterator[None]:
        """A block for a model's own step, after which the variables are as they were."""
        saved = state.copy(variables)
        try:
            yield
        finally:
            state.restore(variables, saved)

    def same_draws(self) -> contextlib.AbstractContextManager[object]:
        """A block for one pass, in which draws that cannot be rewound are those of every pass."""
        return contextlib.nullcontext()

    def as_on_a_gpu(self) -> contextlib.AbstractContextManager[object]:
        """A block with stand-ins for the float16 operations that only this device lacks."""
        return contextlib.nullcontext()

    def ends(self, tensor: Tensor) -> np.ndarray:
        """The least and the greatest value, or NaN if it holds any. It is never widened whole."""
        ends = on_host(ops.stack([ops.min(tensor), ops.max(tensor)]))
        has_nan = ops.convert_to_numpy(ops.any(ops.isnan(tensor)))
        return np.full_like(ends, np.nan) if has_nan else ends

    @abc.abstractmethod
    def true_float32(self) -> contextlib.AbstractContextManager[object]:
        """A block without TF32, which newer GPUs use for float32 and which has float16's bits."""

    def unrolled(self) -> contextlib.AbstractContextManager[object]:
        """A block in which loops run step by step, so that their operations can be counted."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def tap(self, tensor: Tensor, on_value: Listener, on_gradient: Listener) -> Tensor:
        """The tensor, reporting its value now and its gradient later, unless they are symbolic."""


class Differentiable(Protocol):
    """A function of two tensors that knows its own gradients."""

    def value(self, first: Tensor, second: Tensor) -> Tensor:
        """The result."""

    def gradient(self, index: int, first: Tensor, second: Tensor, upstream: Tensor) -> Tensor:
        """The gradient of the argument at that index."""


class Products(abc.ABC):
    """The parts of a rescaled product. They go past the patches of `keras.ops`."""

    recomputation_patches: tuple[Patch, ...] = ()
    """Of functions that take a function, and run it again in the backward pass."""

    @abc.abstractmethod
    def tensor_classes(self) -> Sequence[type]:
        """The classes that define the `@` operator of dense tensors."""

    @abc.abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """The tensor in that dtype."""

    @abc.abstractmethod
    def einsum(self, subscripts: str, *operands: Tensor) -> Tensor:
        """In the dtype of the operands."""

    @abc.abstractmethod
    def floor_to_power_of_two(self, tensor: Tensor) -> Tensor:
        """Clear the mantissas of a float32 tensor. `exp2` and `log2` are not exact."""

    @abc.abstractmethod
    def differentiable(self, function: Differentiable, first: Tensor, second: Tensor) -> Tensor:
        """The function's value, with its gradients, which can be differentiated in turn.

        `ops.custom_gradient` would compute those of frozen weights too on PyTorch.
        """

    def kept_apart(self, tensor: Tensor) -> Tensor:
        """The same values, whose own factors a compiler cannot merge with the next one.

        XLA rewrites `(x * 1e4) / scale` as `x * (1e4 / scale)`. The scale of a row of zeros is so
        small that this is 0 * inf. A selection in between stops that, and is still fused.
        """
        return ops.where(ops.equal(tensor, 0), 0.0, tensor)

    def tied(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """The same values, of which a compiler uses neither before it has both."""
        return first, second

    def can_define_gradients(self) -> bool:
        """Whether the backend would use the gradients that `differentiable` gives it here."""
        return True

    @abc.abstractmethod
    def transposed(
        self, linear: Callable[[Tensor], Tensor], shape: Sequence[Any], upstream: Tensor
    ) -> Tensor:
        """The gradient of a linear function's argument, which has that shape."""

    @abc.abstractmethod
    def is_dense(self, tensor: Tensor) -> bool:
        """Whether it is neither sparse nor ragged, and its rank is known."""

    @abc.abstractmethod
    def has_gpu(self) -> bool:
        """Whether layers run on a GPU."""

    def compiled(self, function: F) -> F:
        """The function, compiled for each value of its first argument where that saves time."""
        return function


class FitAdapter:
    """How a guard runs inside one of a model's loops.

    Args:
        model: The model.
        state: The backend's.
        repeats_passes: Whether a batch may be needed again after a pass that could change it.
        step: That of the loop: "train", "test" or "predict".
    """

    is_stateless = False
    """Whether a step takes and returns the variables' values, as it does on JAX."""

    def __init__(
        self,
        model: keras.Model,
        state: ModelState,
        repeats_passes: bool = False,
        step: str = "train",
    ) -> None:
        self.model = model
        self.state = state
        self.step = step
        self._repeats_passes = repeats_passes
        self.extra: list[Variable] = []  # Of other optimizers, which Keras does not thread on JAX.

    @staticmethod
    def joining_any_dtypes() -> contextlib.AbstractContextManager[object]:
        """A block for `predict`, whose later batches are float32 if a repair is made on the way."""
        return contextlib.nullcontext()

    def run_step(self, batch: Batch) -> object:
        """Call the model's step on its variables as they are. Return its logs or its outputs."""
        return getattr(self.model, f"{self.step}_step")(self.copy_of(batch))

    def loop(self, attempt: Attempt) -> Logs:
        """Make attempts until one asks for no more, and return its logs."""
        return repeat_eagerly(attempt)

    @contextlib.contextmanager
    def borrowed(self, variables: list[Variable]) -> Iterator[None]:
        """Give the variables their values back, bit for bit, however the block ends."""
        saved = self.state.copy(variables)
        try:
            yield
        finally:
            self.state.restore(variables, saved)

    def wrap_train_step(self, train_step: Callable[..., Logs], guard: StepGuard) -> Function:
        """A `train_step` that lets `guard` run the original."""

        def guarded(data: Batch) -> Logs:
            return guard(lambda: train_step(self.copy_of(data)))

        return guarded

    def copy_of(self, batch: Batch) -> Batch:
        """The batch for one pass, which may pop from it, assign to it or change it in place.

        The containers are always new. The arrays are copied only if a later pass may need them.
        """
        if self._repeats_passes:
            return keras.tree.map_structure(self.copy_if_mutable, batch)
        return keras.tree.map_structure(lambda array: array, batch)

    def copy_if_mutable(self, array: Tensor) -> Tensor:
        """A copy of one array of a batch, if a line like `x /= 255` would change it."""
        return array.copy() if isinstance(array, np.ndarray) else array

    def begin_call(self, *arguments: Any) -> "FunctionCall":
        """One call of the loop's function, which was given those arguments."""
        return FunctionCall(self, arguments[-1])


class FunctionCall:
    """One call of a loop's function. It holds the batch if there is just one, to run it again."""

    def __init__(self, fit: FitAdapter, data: Any) -> None:
        self.fit = fit
        self.data = data
        self.batch = self.take() if fit.model.steps_per_execution == 1 else None

    def take(self) -> Batch:
        """The one batch in `data`, or `None` if it cannot be taken out."""
        return next(iter(self.data))

    def argument(self) -> object:
        """The data to pass to a function that Keras made."""
        return self.data if self.batch is None else iter([self.batch])

    def run(self, function: Callable[..., Any]) -> Logs:
        """Call a function that Keras made, and return its result. It may be called again."""
        return function(self.argument())

    def bookmark(self, variables: list[Variable]) -> Callable[[], None]:
        """Return a function that takes them and the random state back to now, between steps."""
        return self.fit.state.bookmark_randomness(variables)

    def has_its_variables(self) -> bool:
        """After an exception, whether the model's variables still have values."""
        return True

    def refresh(self) -> None:
        """Bring the variables up to date. Whatever is then assigned to them counts."""

    def result(self, logs: object) -> object:
        """What the function has to return to Keras."""
        return logs

    def abandon(self) -> None:
        """See to it that an exception loses no weights."""


def scope_of(variables: Sequence[Variable], values: Sequence[Tensor]) -> keras.StatelessScope:
    """A scope that assigns nothing. Regularizers see only the variables that are mapped in it."""
    return keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True)


def on_host(tensor: Tensor) -> np.ndarray:
    """All its values. bfloat16, which NumPy does not take for a float, is widened."""
    array = np.asarray(ops.convert_to_numpy(tensor))
    return array if array.dtype.kind == "f" else array.astype(np.float32)
