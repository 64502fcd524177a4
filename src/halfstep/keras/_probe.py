"""Runs a Keras model for the diagnosis, eagerly, on any backend."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator

import keras
import numpy as np
from keras import ops, tree

from halfstep.core.state import Tensor
from halfstep.diagnosis.ranges import Range, measure
from halfstep.diagnosis.trace import Batch, Event, Layer, Probe, Trace, smallest_epsilon
from halfstep.keras import _compat, _layers, _policies
from halfstep.keras._backends import autodiff, gradients, state
from halfstep.keras._backends.base import Function


def _is_float(x: Tensor) -> bool:
    is_array = ops.is_tensor(x) or isinstance(x, np.ndarray | keras.Variable)
    return is_array and keras.backend.is_float_dtype(x.dtype)


def _numpy(x: Tensor) -> np.ndarray:
    array = np.asarray(ops.convert_to_numpy(x))
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def _is_random(layer: keras.Layer) -> bool:
    parts = _compat.all_layers(layer) if _layers.is_leaf(layer) else [layer]
    return any(map(_compat.draws_random_numbers, parts))


class ModelProbe(Probe):
    pins_inherit = False

    def __init__(self, model: keras.Model, loss_fn: object) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
        if loss_fn is None and not model.compiled:
            raise ValueError("The model has no loss. Compile it, or pass one as `loss_fn`.")
        self._model, self._loss = model, self._loss_of(model, loss_fn)
        self._latest_input: dict[str, tuple[int, ...]] = {}

    @staticmethod
    def _loss_of(model: keras.Model, loss_fn: object) -> Callable[[Batch], Tensor]:
        if inspect.isfunction(loss_fn) and {"model", "batch"} & {
            *inspect.signature(loss_fn).parameters
        }:
            return lambda batch: loss_fn(model, batch)
        chosen = _compat.loss_object(loss_fn) if loss_fn else None

        def loss(batch: Batch) -> Tensor:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
            y_pred = model(x, training=True)
            if chosen is None:
                return _compat.compute_loss(model, x, y, y_pred, weight, training=True)
            return sum(map(ops.sum, model.losses), chosen(y, y_pred, weight))

        return loss

    def build(self, batch: Batch) -> None:
        model = self._model
        if not all(layer.built for layer in _compat.all_layers(model)):
            x = keras.utils.unpack_x_y_sample_weight(batch)[0]
            model(
                tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype), self._tensors(x))
            )
        self._by_path = {path: layer for path, _, layer in _layers.walk(model)}
        with self._precision(()):
            self.layers = {p: self._describe(p, parent, x) for p, parent, x in _layers.walk(model)}

    @staticmethod
    def _tensors(batch: Batch) -> Tensor:
        def convert(x: Tensor) -> Tensor:
            x = x if x is None or ops.is_tensor(x) else np.asarray(x)
            wide = isinstance(x, np.ndarray) and x.dtype == np.float64
            return x if x is None else ops.convert_to_tensor(x, "float32" if wide else None)

        return tree.map_structure(convert, batch)

    @staticmethod
    def _own(layer: keras.Layer) -> list[keras.Variable]:
        return layer.weights if _layers.is_leaf(layer) else _compat.own_weights(layer)

    def _describe(self, path: str, parent: str | None, layer: keras.Layer) -> Layer:
        casts = layer.autocast and not isinstance(layer, keras.Function)
        return Layer(
            path=path,
            name=layer.name,
            kind=type(layer).__name__,
            parent=parent,
            is_leaf=_layers.is_leaf(layer),
            is_list=_layers.is_graph(layer),
            shapes=tuple(tuple(w.shape) for w in self._own(layer)),
            casts_inputs=casts and layer.compute_dtype == "float16",
            epsilon=smallest_epsilon(layer),
            is_custom=_layers.is_custom(layer) or isinstance(layer, keras.layers.Lambda),
        )

    def weights(self) -> Iterator[tuple[str, str, bool, np.ndarray]]:
        for path, layer in self._by_path.items():
            for weight in filter(_is_float, self._own(layer)):
                yield path, weight.name, weight.trainable, _numpy(weight)

    def inputs(self, batch: Batch) -> list[np.ndarray]:
        return [_numpy(x) for x in tree.flatten(batch) if _is_float(x)]

    @contextlib.contextmanager
    def _precision(self, float32: Collection[str] | None) -> Iterator[None]:
        """Set the dtypes, and put back those and all that a stateless scope does not cover."""
        model, buffers = self._model, state.buffers(self._model)
        with contextlib.ExitStack() as undo:
            undo.enter_context(_policies.precision_kept(model))
            undo.callback(state.restore, buffers, state.copy(buffers))
            undo.callback(state.bookmark_randomness([]))
            if float32 is None:
                _policies.use_float32(model)
            else:
                _policies.use_float16(model, float32)
            yield

    def run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        def note_loss(value: Tensor) -> None:
            trace.loss = float(_numpy(value))

        def scaled_loss() -> Tensor:
            loss = ops.cast(ops.sum(self._loss(batch)), "float32")
            return autodiff.tap(loss, note_loss, lambda _: None) * trace.scale

        batch = self._tensors(batch)
        owners = {id(w): path for path, layer in self._by_path.items() for w in self._own(layer)}
        variables = self._model.trainable_variables
        with self._precision(float32), self._watching(trace), _compat.random_in_float32():
            grads = autodiff.gradients(scaled_loss, variables)
        for variable, grad in zip(variables, grads, strict=True):
            if grad is not None:
                trace.saw_weight_gradient(owners[id(variable)], _numpy(gradients.dense(grad)))

    def _watching(self, trace: Trace) -> contextlib.AbstractContextManager[None]:
        """Tap the layers' calls."""
        paths = {id(layer): path for path, layer in self._by_path.items()}

        def tapped(event: Event, values: Batch) -> Batch:
            def tap(x: Tensor) -> Tensor:
                if not (ops.is_tensor(x) and _is_float(x)):
                    return x
                listeners = (
                    lambda v: event.saw_value(_numpy(v)),
                    lambda g: event.saw_gradient(_numpy(g)),
                )
                return _compat.copy_mask(x, autodiff.tap(x, *listeners))

            return tree.map_structure(tap, values)

        def watched(call: Function, layer: keras.Layer, *args: Tensor, **kwargs: Tensor) -> Batch:
            if (path := paths.get(id(layer))) is None:
                return call(layer, *args, **kwargs)
            floats = [x for x in (*args, *tree.flatten(kwargs)) if _is_float(x)]
            if len(args) == len(floats) == 1 and floats[0] is args[0]:
                self._latest_input[path] = tuple(args[0].shape)
            entry = trace.enter(path)
            args, kwargs = tapped(entry, (args, kwargs))
            entry.random = entry.scope is not None and _is_random(self._by_path[entry.scope.path])
            outputs = call(layer, *args, **kwargs)
            return tapped(trace.leave(path, _is_random(layer)), outputs)

        return _compat.LAYER_CALL.through(watched)

    def on_zeros(self, path: str, half: bool) -> Range | None:
        if path not in self._latest_input:
            return None
        with self._precision(() if half else None), keras.StatelessScope(collect_losses=True):
            outputs = self._by_path[path](ops.zeros(self._latest_input[path], "float32"))
        return next((measure(_numpy(x)) for x in tree.flatten(outputs) if _is_float(x)), None)
