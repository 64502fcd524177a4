"""Runs a Keras model for the diagnosis, eagerly, on any backend."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from halfstep._errors import NotFloat16Error
from halfstep.core.state import Tensor
from halfstep.diagnosis.ranges import Range, measure
from halfstep.diagnosis.trace import Batch, Event, Layer, Probe, Trace, smallest_epsilon
from halfstep.keras import _compat, _layers, _policies, _products
from halfstep.keras._backends import autodiff, gradients, state
from halfstep.keras._backends.base import Function


def _is_float(x: Tensor) -> bool:
    is_array = ops.is_tensor(x) or isinstance(x, np.ndarray | keras.Variable)
    return is_array and keras.backend.is_float_dtype(x.dtype)


def _numpy(x: Tensor) -> np.ndarray:
    array = np.asarray(ops.convert_to_numpy(x))
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def _users_code(layer: keras.Layer) -> object:
    if isinstance(layer, keras.layers.Lambda):
        return layer.function
    return type(layer) if _layers.is_custom(layer) else None


class ModelProbe(Probe):
    pins_inherit = False

    def __init__(self, model: keras.Model, loss_fn: object) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
        self._model, self.loss_code = model, loss_fn or getattr(model, "loss", None)
        self.has_loss = loss_fn is not None or getattr(model, "compiled", False)
        names = {*inspect.signature(loss_fn).parameters} if inspect.isfunction(loss_fn) else set()
        self._own_loss: Any = loss_fn if {"model", "batch"} & names else None
        self._chosen = _compat.loss_object(loss_fn) if loss_fn and not self._own_loss else None
        self._latest_input: dict[str, tuple[int, ...]] = {}

    def _loss(self, batch: Batch, training: bool) -> Tensor:
        model = self._model
        if self._own_loss:
            return self._own_loss(model, batch)
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = model(x, training=training)
        if self._chosen is None:
            return _compat.compute_loss(model, x, y, y_pred, weight, training)
        return sum(map(ops.sum, model.losses), self._chosen(y, y_pred, weight))

    def build(self, batch: Batch) -> None:
        model, is_pair = self._model, isinstance(batch, tuple) and len(batch) > 1
        takes_one = _layers.is_graph(model) and len(getattr(model, "inputs", [None])) == 1
        if not self.has_loss and is_pair and takes_one:
            raise ValueError(
                "The model has no loss. Compile it, or pass one as `loss_fn`. To compare its "
                "outputs, pass its inputs alone."
            )
        self.has_modes = self._own_loss is None
        if not all(layer.built for layer in _compat.all_layers(model)):
            x = keras.utils.unpack_x_y_sample_weight(batch)[0] if self.has_loss else batch
            model(
                tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype), self._tensors(x))
            )
        self._by_path = {path: layer for path, _, layer in _layers.walk(model)}
        with self._precision(()):
            self.layers = {p: self._describe(p, parent, x) for p, parent, x in _layers.walk(model)}

    def held_objects(self) -> Iterable[object]:
        return [value for x in _compat.all_layers(self._model) for value in vars(x).values()]

    def bookmark_randomness(self) -> Callable[[], None]:
        return state.bookmark_randomness([])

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
            casts_inputs=(casts and layer.compute_dtype == "float16")
            or any(x.dtype == "float16" for x in _compat.input_layers(layer)),
            epsilon=smallest_epsilon(layer),
            code=_users_code(layer),
        )

    def weights(self) -> Iterator[tuple[str, str, bool, np.ndarray]]:
        for path, layer in self._by_path.items():
            for weight in filter(_is_float, self._own(layer)):
                yield path, weight.name, weight.trainable and self.has_loss, _numpy(weight)

    def inputs(self, batch: Batch) -> list[np.ndarray]:
        return [_numpy(x) for x in tree.flatten(batch) if _is_float(x)]

    @contextlib.contextmanager
    def _precision(self, float32: Collection[str] | None) -> Iterator[None]:
        """Set the dtypes, and put back those and all that a stateless scope does not cover."""
        model, buffers = self._model, state.buffers(self._model)
        with contextlib.ExitStack() as undo:
            undo.callback(state.restore, buffers, state.copy(buffers))
            if float32 is None:
                undo.enter_context(_policies.in_float32(model))
                undo.enter_context(autodiff.true_float32())
            else:
                undo.enter_context(_policies.precision_kept(model))
                _policies.use_float16(model, float32)
            yield

    def run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        def note_loss(value: Tensor) -> None:
            trace.loss = float(_numpy(value))

        def scaled_loss() -> Tensor:
            if not self.has_loss:
                outputs = tree.flatten(self._model(batch, training=False))
                trace.outputs = [measure(_numpy(x)) for x in outputs if _is_float(x)]
                return ops.zeros(())
            loss = ops.cast(ops.sum(self._loss(batch, trace.training)), "float32")
            return autodiff.tap(loss, note_loss, lambda _: None) * trace.scale

        batch = self._tensors(batch)
        owners = {id(w): path for path, layer in self._by_path.items() for w in self._own(layer)}
        variables = self._model.trainable_variables if trace.training else []
        with (
            self._precision(float32),
            self._watching(trace),
            _compat.random_in_float32(),
            _products.counted(trace),
        ):
            grads = autodiff.gradients(scaled_loss, variables)
        for index, (variable, grad) in enumerate(zip(variables, grads, strict=True)):
            if grad is not None:
                value = measure(_numpy(gradients.dense(grad)), masks=False)
                trace.weight_gradients[owners[id(variable)], str(index)] = value
        if float32 is None:
            trace.narrow_at = next((e.scope.path for e in trace.events if e.half and e.scope), None)

    def _watching(self, trace: Trace) -> contextlib.AbstractContextManager[None]:
        """Tap the layers' calls."""
        paths = {id(layer): path for path, layer in self._by_path.items() if trace.watching}

        def tapped(event: Event, values: Batch) -> Batch:
            def tap(x: Tensor) -> Tensor:
                if not (ops.is_tensor(x) and _is_float(x)):
                    return x
                index = len(event.values)
                listeners = (
                    lambda v: event.values.append(measure(_numpy(v))),
                    lambda g: event.gradients.update({index: measure(_numpy(g), masks=False)}),
                )
                return _compat.copy_mask(x, autodiff.tap(x, *listeners))

            return tree.map_structure(tap, values)

        def watched(call: Function, layer: keras.Layer, *args: Tensor, **kwargs: Tensor) -> Batch:
            if (path := paths.get(id(layer))) is None:
                return call(layer, *args, **kwargs)
            floats = [x for x in (*args, *tree.flatten(kwargs)) if _is_float(x)]
            if len(args) == len(floats) == 1 and floats[0] is args[0]:
                self._latest_input[path] = tuple(args[0].shape)
            args, kwargs = tapped(trace.enter(path), (args, kwargs))
            loops = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
            with autodiff.unrolled() if loops else contextlib.nullcontext():
                outputs = call(layer, *args, **kwargs)
            return tapped(trace.leave(path), outputs)

        return _compat.LAYER_CALL.through(watched)

    def on_zeros(self, path: str, half: bool) -> Range | None:
        if path not in self._latest_input:
            return None
        with self._precision(() if half else None), keras.StatelessScope(collect_losses=True):
            outputs = self._by_path[path](ops.zeros(self._latest_input[path], "float32"))
        return next((measure(_numpy(x)) for x in tree.flatten(outputs) if _is_float(x)), None)


def of_float16_model(model: keras.Model) -> ModelProbe:
    """For healing, which must not turn float16 on in a model that has none."""
    if not _policies.uses_float16(model):
        raise NotFloat16Error("The model does not compute in float16.")
    return ModelProbe(model, None)
