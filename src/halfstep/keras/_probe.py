"""Runs a Keras model for the diagnosis, eagerly, on any backend."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from halfstep._errors import NotFloat16Error
from halfstep.core.state import Tensor
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.diagnosis.ranges import Range, measure
from halfstep.diagnosis.trace import (
    Batch,
    Event,
    Layer,
    Probe,
    Trace,
    Weight,
    names_a_statistic,
    smallest_epsilon,
)
from halfstep.keras import _compat, _layers, _policies, _products, _treatments
from halfstep.keras._backends import autodiff, gradients, state
from halfstep.keras._backends.base import Function


class ModelProbe(Probe):
    """The probe of a Keras model. It changes precision by the layers' dtype policies.

    Args:
        model: The model, which need not be built yet.
        loss_fn: A loss as `compile` takes it, or `loss_fn(model, batch)`, or `None` for the
            compiled loss.
    """

    pins_inherit = False

    def __init__(self, model: keras.Model, loss_fn: object) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
        self._model = model
        self.loss_code = loss_fn or getattr(model, "loss", None)
        self.has_loss = loss_fn is not None or getattr(model, "compiled", False)

        self._loss_of_model_and_batch: Any = None
        self._loss_of_targets: Any = None
        if _takes_model_and_batch(loss_fn):
            self._loss_of_model_and_batch = loss_fn
            self.has_modes = False  # The function calls the model, and so chooses the mode.
        elif loss_fn:
            self._loss_of_targets = _compat.loss_object(loss_fn)

        self._by_path: dict[str, keras.Layer] = {}
        self._latest_input_shapes: dict[str, tuple[int, ...]] = {}

    def build(self, batch: Batch) -> None:
        model = self._model
        has_targets = isinstance(batch, tuple) and len(batch) > 1
        takes_one_input = _layers.is_graph(model) and len(getattr(model, "inputs", [None])) == 1
        if not self.has_loss and has_targets and takes_one_input:
            raise ValueError(
                "The model has no loss. Compile it, or pass one as `loss_fn`. To compare its "
                "outputs, pass its inputs alone."
            )
        if not all(layer.built for layer in _compat.all_layers(model)):
            inputs = keras.utils.unpack_x_y_sample_weight(batch)[0] if self.has_loss else batch
            model(tree.map_structure(_symbolic, inputs))

        self._by_path = {path: layer for path, _, layer in _layers.walk(model)}
        treatments = {_treatments.of(layer) for layer in self._by_path.values()}
        self.has_full_range = Treatment.AS_IT_IS not in treatments
        with self._precision(Plan()):
            self.layers = {
                path: _describe(path, parent, layer) for path, parent, layer in _layers.walk(model)
            }

    def held_objects(self) -> Iterable[object]:
        layers = _compat.all_layers(self._model)
        return [value for layer in layers for value in vars(layer).values()]

    def bookmark_randomness(self) -> Callable[[], None]:
        return state.bookmark_randomness([])

    def weights(self) -> Iterator[Weight]:
        for path, layer in self._by_path.items():
            for weight in filter(_is_float, _own_weights(layer)):
                yield Weight(
                    path=path,
                    name=weight.name,
                    trainable=weight.trainable and self.has_loss,
                    is_statistic=names_a_statistic(weight.name),
                    values=_numpy(weight),
                )

    def inputs(self, batch: Batch) -> list[np.ndarray]:
        return [_numpy(x) for x in tree.flatten(batch) if _is_float(x)]

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        batch = tree.map_structure(_as_tensor, batch)
        variables = self._model.trainable_variables if trace.training else []
        # An error of the first pass goes to the user, and so keeps the form that Keras gives it.
        is_first_pass = plan is None and (trace.training or not self.has_loss)
        with (
            contextlib.nullcontext() if is_first_pass else _whole_tracebacks(),
            self._precision(plan),
            self._watching(trace),
            _compat.random_in_float32(),
            _products.counted(trace),
        ):
            grads = autodiff.gradients(lambda: self._forward(batch, trace), variables)
        self._record_gradients(trace, variables, grads)
        if plan is None:
            trace.narrow_at = _first_in_float16(trace)

    def on_zeros(self, path: str, half: bool) -> Range | None:
        if path not in self._latest_input_shapes:
            return None
        zeros = ops.zeros(self._latest_input_shapes[path], "float32")
        with (
            _whole_tracebacks(),
            self._precision(Plan() if half else None),
            keras.StatelessScope(collect_losses=True),
        ):
            outputs = self._by_path[path](zeros)
        floats = [x for x in tree.flatten(outputs) if _is_float(x)]
        return measure(_numpy(floats[0])) if floats else None

    def _forward(self, batch: Batch, trace: Trace) -> Tensor:
        """Record the loss, or else the outputs, and return the scalar to differentiate."""
        if not self.has_loss:
            outputs = tree.flatten(self._model(batch, training=False))
            trace.outputs = [measure(_numpy(x)) for x in outputs if _is_float(x)]
            return ops.zeros(())

        def record_loss(value: Tensor) -> None:
            trace.loss = float(_numpy(value))

        loss = ops.cast(ops.sum(self._loss(batch, trace.training)), "float32")
        return autodiff.tap(loss, record_loss, lambda gradient: None) * trace.scale

    def _loss(self, batch: Batch, training: bool) -> Tensor:
        """By the user's function, or the loss that was passed, or else the compiled one."""
        model = self._model
        if self._loss_of_model_and_batch is not None:
            return self._loss_of_model_and_batch(model, batch)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = model(x, training=training)
        if self._loss_of_targets is None:
            return _compat.compute_loss(model, x, y, y_pred, sample_weight, training)
        loss = self._loss_of_targets(y, y_pred, sample_weight)
        for penalty in model.losses:
            loss = loss + ops.sum(penalty)
        return loss

    def _record_gradients(
        self, trace: Trace, variables: list[keras.Variable], grads: list[Tensor]
    ) -> None:
        """Each goes by its layer and its index, since two weights may have one name."""
        owners = {
            id(weight): path
            for path, layer in self._by_path.items()
            for weight in _own_weights(layer)
        }
        for index, (variable, grad) in enumerate(zip(variables, grads, strict=True)):
            if grad is not None:
                measured = measure(_numpy(gradients.dense(grad)), masks=False)
                trace.weight_gradients[owners[id(variable)], str(index)] = measured

    @contextlib.contextmanager
    def _precision(self, plan: Plan | None) -> Iterator[None]:
        """Set the dtypes, and put back those and all that a stateless scope does not cover."""
        model = self._model
        buffers = state.buffers(model)
        with contextlib.ExitStack() as undo:
            undo.callback(state.restore, buffers, state.copy(buffers))
            if plan is None:
                undo.enter_context(_policies.in_float32(model))
                undo.enter_context(autodiff.true_float32())
            else:
                undo.enter_context(_policies.precision_kept(model))
                _policies.use_float16(model, plan.treatments)
            yield

    def _watching(self, trace: Trace) -> contextlib.AbstractContextManager[None]:
        """Record what goes into each layer, and what comes out."""
        paths = {id(layer): path for path, layer in self._by_path.items()}

        def watched(call: Function, layer: keras.Layer, *args: Tensor, **kwargs: Tensor) -> Batch:
            path = paths.get(id(layer))
            if path is None or not trace.watching:
                return call(layer, *args, **kwargs)
            takes_one_tensor = len(args) == 1 and _is_float(args[0])
            if takes_one_tensor and not any(map(_is_float, tree.flatten(kwargs))):
                self._latest_input_shapes[path] = tuple(args[0].shape)
            args, kwargs = _tapped(trace.enter(path), (args, kwargs))
            has_loop = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
            with autodiff.unrolled() if has_loop else contextlib.nullcontext():
                outputs = call(layer, *args, **kwargs)
            return _tapped(trace.leave(path), outputs)

        return _compat.LAYER_CALL.through(watched)


def of_float16_model(model: keras.Model) -> ModelProbe:
    """A probe for healing, which must not turn float16 on in a model that has none."""
    if not _policies.uses_float16(model):
        raise NotFloat16Error("The model does not compute in float16.")
    return ModelProbe(model, None)


@contextlib.contextmanager
def _whole_tracebacks() -> Iterator[None]:
    """Keras drops its own frames from a traceback, after which its errors look like halfstep's."""
    was_filtering = keras.config.is_traceback_filtering_enabled()
    keras.config.disable_traceback_filtering()
    try:
        yield
    finally:
        if was_filtering:
            keras.config.enable_traceback_filtering()


def _tapped(event: Event, values: Batch) -> Batch:
    """The same values, which now add their ranges and those of their gradients to the event."""

    def tap(x: Tensor) -> Tensor:
        if not (ops.is_tensor(x) and _is_float(x)):
            return x
        index = len(event.values)

        def record_value(value: Tensor) -> None:
            event.values.append(measure(_numpy(value)))

        def record_gradient(gradient: Tensor) -> None:
            event.gradients[index] = measure(_numpy(gradient), masks=False)

        return _compat.copy_mask(x, autodiff.tap(x, record_value, record_gradient))

    return tree.map_structure(tap, values)


def _first_in_float16(trace: Trace) -> str | None:
    """The path of the first layer that handed on a float16 tensor."""
    for event in trace.events:
        if event.half and event.scope:
            return event.scope.path
    return None


def _describe(path: str, parent: str | None, layer: keras.Layer) -> Layer:
    """The layer as the diagnosis sees it, under the dtype policy that it has now."""
    autocasts = layer.autocast and not isinstance(layer, keras.Function)
    has_float16_input = any(x.dtype == "float16" for x in _compat.input_layers(layer))
    return Layer(
        path=path,
        name=layer.name,
        kind=type(layer).__name__,
        parent=parent,
        is_leaf=_layers.is_leaf(layer),
        is_list=_layers.is_graph(layer),
        shapes=tuple(tuple(weight.shape) for weight in _own_weights(layer)),
        casts_inputs=(autocasts and layer.compute_dtype == "float16") or has_float16_input,
        epsilon=smallest_epsilon(layer),
        code=_users_code(layer),
    )


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Those that belong to no other layer of the diagnosis. A leaf owns all that are inside it."""
    return layer.weights if _layers.is_leaf(layer) else _compat.own_weights(layer)


def _users_code(layer: keras.Layer) -> object:
    """The class or function that the user wrote for this layer, if any."""
    if isinstance(layer, keras.layers.Lambda):
        return layer.function
    return type(layer) if _layers.is_custom(layer) else None


def _takes_model_and_batch(loss_fn: object) -> bool:
    """Only the names of its arguments tell it from `loss_fn(y_true, y_pred)`."""
    if not inspect.isfunction(loss_fn):
        return False
    names = inspect.signature(loss_fn).parameters
    return "model" in names or "batch" in names


def _is_float(x: Tensor) -> bool:
    is_array = ops.is_tensor(x) or isinstance(x, np.ndarray | keras.Variable)
    return is_array and keras.backend.is_float_dtype(x.dtype)


def _numpy(x: Tensor) -> np.ndarray:
    """The values on the host. bfloat16, which NumPy does not take for a float, is widened."""
    array = np.asarray(ops.convert_to_numpy(x))
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def _as_tensor(x: Tensor) -> Tensor:
    """A part of a batch as a tensor. NumPy's float64 becomes float32, as in `fit`."""
    if x is None:
        return None
    if not ops.is_tensor(x):
        x = np.asarray(x)
    is_float64 = isinstance(x, np.ndarray) and x.dtype == np.float64
    return ops.convert_to_tensor(x, "float32" if is_float64 else None)


def _symbolic(x: Tensor) -> keras.KerasTensor:
    """A placeholder of the same shape and dtype, with which a model is built but not run."""
    tensor = _as_tensor(x)
    return keras.KerasTensor(tensor.shape, tensor.dtype)
