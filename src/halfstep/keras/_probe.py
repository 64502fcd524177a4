"""Runs a Keras model for the diagnosis, eagerly, and for checks, compiled, on any backend."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import keras
from keras import ops, tree

from halfstep._errors import NotFloat16Error
from halfstep.core.state import Tensor
from halfstep.diagnosis.plan import ALL_RESCALED, Plan, Treatment
from halfstep.diagnosis.ranges import Range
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
from halfstep.keras import (
    _building,
    _compat,
    _layers,
    _measuring,
    _own_steps,
    _policies,
    _products,
    _treatments,
)
from halfstep.keras._backends import autodiff, gradients, products, state
from halfstep.keras._backends.base import Function, on_host
from halfstep.keras._computations import Computation, GivenLoss, Outputs, Prediction
from halfstep.keras._measuring import is_float
from halfstep.keras._models import Models
from halfstep.keras._step_names import names_in_step
from halfstep.keras._unwatched import UnwatchedPasses

_NO_TARGETS = (
    "The batch has no targets for the compiled loss, so only the outputs were compared. Pass "
    "`(x, y)` to try a training step too."
)


class KerasProbe(Probe):
    """The probe of one computation of a model. It changes precision by the layers' dtype policies.

    It can be kept from batch to batch, and then compiles its unwatched passes only once.

    Attributes:
        models: The model, with any others that its passes were seen to run.
    """

    pins_inherit = False
    meter = autodiff.meter

    follows_other_models = True
    """Whether models that the pass runs, and that the first does not hold, count as its layers."""

    def __init__(self, computation: Computation) -> None:
        self.models = Models(computation.model)
        self.float32_is_slow = products.has_gpu()
        self._by_path: dict[str, keras.Layer] = {}
        self._precisions: tuple[object, ...] = ()  # Of the layers, when they were last described.
        self._latest_input_shapes: dict[str, tuple[int, ...]] = {}
        self._use(computation)

    def _use(self, computation: Computation) -> None:
        self._computation = computation
        self._unwatched = UnwatchedPasses(computation)
        self.has_loss = computation.has_loss
        self.loss_code = computation.loss_code

    def build(self, batch: Batch) -> None:
        self._computation.build(batch)
        self.has_modes = self._computation.has_modes
        self._describe_layers()

    def _describe_layers(self) -> None:
        """Bring `layers` up to date, if any layer is new or has another precision."""
        precisions = tuple(
            (id(layer), layer.built, _policies.precision_of(layer))
            for layer in self.models.all_layers()
        )
        if precisions == self._precisions:
            return
        self._by_path = {path: layer for path, _, layer in self.models.walk()}
        treatments = {_treatments.of(layer) for layer in self._by_path.values()}
        self.has_full_range = Treatment.AS_IT_IS not in treatments
        with self.models.in_precision(Plan()):
            self.layers = {
                path: _describe(path, parent, layer) for path, parent, layer in self.models.walk()
            }
        self._precisions = precisions

    def held_objects(self) -> Iterable[object]:
        return [value for layer in self._by_path.values() for value in vars(layer).values()]

    def bookmark_randomness(self) -> Callable[[], None]:
        return state.bookmark_randomness([])

    def weights(self) -> Iterator[Weight]:
        for path, layer in self._by_path.items():
            for weight in filter(is_float, _own_weights(layer)):
                yield Weight(
                    path=path,
                    name=weight.name,
                    trainable=weight.trainable and self.has_loss,
                    is_statistic=names_a_statistic(weight.name),
                    values=_measuring.ends_of(weight),
                )

    def inputs(self, batch: Batch) -> list[Tensor]:
        floats = filter(is_float, tree.flatten(batch))
        return [_measuring.measurable(_building.as_tensor(x)) for x in floats]

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        batch = tree.map_structure(_building.as_tensor, batch)
        known_models = len(self.models.each)
        with contextlib.ExitStack() as undo:
            buffers = [buffer for model in self.models.each for buffer in state.buffers(model)]
            undo.callback(state.restore, buffers, state.copy(buffers))
            undo.enter_context(self._computation.leaving_no_trace())
            if plan is None:
                undo.enter_context(autodiff.true_float32())
            if trace.watching:
                self._run_watched(batch, trace, plan)
            else:
                self._run_unwatched(batch, trace, plan)
        if len(self.models.each) > known_models:
            self._describe_layers()

    def _run_watched(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        # An error of the first pass goes to the user, and so keeps the form that Keras gives it.
        is_first_pass = plan is None and (trace.training or not self.has_loss)
        with (
            contextlib.nullcontext() if is_first_pass else _whole_tracebacks(),
            self._setting(plan, self._watcher(trace)),
            _products.counted(trace),
        ):
            result = self._computation.run(batch, trace.training, trace.scale)
        if result.loss is not None:
            trace.loss = float(on_host(result.loss))
        trace.outputs = [_measuring.range_of(output) for output in result.outputs]
        if result.loss is None and not result.outputs:
            trace.outputs = _latest_outputs(trace)
        keys = self._keys_of_weights()
        for gradient, variable in result.gradients:
            if gradient is not None and id(variable) in keys:
                measured = _measuring.range_of(gradients.dense(gradient), masks=False)
                trace.weight_gradients[keys[id(variable)]] = measured
        if plan is None:
            trace.narrow_at = _first_in_float16(trace)

    def _run_unwatched(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        key = None if plan is None else (plan, self._precisions)
        if plan == ALL_RESCALED:
            plan = self.models.plan_with_full_range()
        setting = functools.partial(self._setting, plan)
        summary = self._unwatched.run(batch, trace.training, trace.scale, key, setting)
        trace.loss = summary.loss
        trace.float16_peak = summary.float16_peak
        trace.outputs = [_measuring.range_of(output) for output in summary.outputs]
        keys = self._keys_of_weights()
        for outline, variable in summary.gradients:
            if id(variable) in keys:
                measured = outline.as_range(math.prod(variable.shape))
                trace.weight_gradients[keys[id(variable)]] = measured

    def _keys_of_weights(self) -> dict[int, tuple[str, str]]:
        """Each goes by its layer and its index, since two weights may have one name."""
        return {
            id(weight): (path, str(index))
            for path, layer in self._by_path.items()
            for index, weight in enumerate(_own_weights(layer))
        }

    def on_zeros(self, path: str, half: bool) -> Range | None:
        if path not in self._latest_input_shapes:
            return None
        zeros = ops.zeros(self._latest_input_shapes[path], "float32")
        with contextlib.ExitStack() as undo:
            buffers = state.buffers(self._by_path[path])
            undo.callback(state.restore, buffers, state.copy(buffers))
            undo.enter_context(_whole_tracebacks())
            undo.enter_context(self.models.in_precision(Plan() if half else None))
            if not half:
                undo.enter_context(autodiff.true_float32())
            undo.enter_context(keras.StatelessScope(collect_losses=True))
            outputs = self._by_path[path](zeros)
        floats = [x for x in tree.flatten(outputs) if is_float(x)]
        return _measuring.range_of(floats[0]) if floats else None

    @contextlib.contextmanager
    def _setting(self, plan: Plan | None, detour: Function) -> Iterator[None]:
        """A block for one pass, in which the calls of layers go through the detour."""
        known = set(map(id, self.models.all_layers()))

        def call(
            original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
        ) -> object:
            if id(layer) not in known and self.follows_other_models and self.models.adopt(layer):
                known.update(map(id, _compat.all_layers(layer)))
                self._by_path = {path: each for path, _, each in self.models.walk()}
                if plan is None:
                    undo.enter_context(_policies.precision_kept(layer))
                    _policies.use_float32(layer)
            return detour(original, layer, *args, **kwargs)

        with contextlib.ExitStack() as undo:
            undo.enter_context(self.models.in_precision(plan))
            undo.enter_context(_compat.random_in_float32())
            undo.enter_context(autodiff.same_draws())
            undo.enter_context(_compat.LAYER_CALL.through(call))
            yield

    def _watcher(self, trace: Trace) -> Function:
        """A detour that records what goes into each layer, and what comes out."""
        paths = {id(layer): path for path, layer in self._by_path.items()}

        def watched(
            call: Function, layer: keras.Layer, /, *args: Tensor, **kwargs: Tensor
        ) -> Batch:
            if len(paths) < len(self._by_path):  # The pass has met another model.
                paths.update({id(each): path for path, each in self._by_path.items()})
            path = paths.get(id(layer))
            if path is None:
                return call(layer, *args, **kwargs)
            takes_one_tensor = len(args) == 1 and is_float(args[0])
            if takes_one_tensor and not any(map(is_float, tree.flatten(kwargs))):
                self._latest_input_shapes[path] = tuple(args[0].shape)
            args, kwargs = _tapped(trace.enter(path), (args, kwargs))
            has_loop = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
            with autodiff.unrolled() if has_loop else contextlib.nullcontext():
                outputs = call(layer, *args, **kwargs)
            return _tapped(trace.leave(path), outputs)

        return watched


class ModelProbe(KerasProbe):
    """The probe of `diagnose`. Its plan is for the one model, so it follows no others.

    Args:
        model: The model, which need not be built yet.
        loss_fn: A loss as `compile` takes it, or `loss_fn(model, batch)`, or `None` for the
            compiled loss or the model's own `train_step`.
    """

    follows_other_models = False

    def __init__(self, model: keras.Model, loss_fn: object) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
        super().__init__(Outputs(model))
        self._model = model
        self._loss_fn = loss_fn

    def build(self, batch: Batch) -> None:
        computation = self._computation_for(batch)
        self.notes = (_NO_TARGETS,) if isinstance(computation, Prediction) else ()
        self._use(computation)
        super().build(batch)

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        with autodiff.as_on_a_gpu():  # The model may be meant for another machine.
            super().run(batch, trace, plan)

    def _computation_for(self, batch: Batch) -> Computation:
        model = self._model
        if self._loss_fn is not None:
            return GivenLoss(model, self._loss_fn)
        if not getattr(model, "compiled", False):
            _refuse_targets_without_a_loss(model, batch)
            return Outputs(model)
        if _is_diagnosed_by_its_step(model):
            return _own_steps.computation_of(model, "train")
        _, targets, _ = keras.utils.unpack_x_y_sample_weight(batch)
        needs_targets = model.loss is not None and not _layers.overrides(model, "compute_loss")
        return Prediction(model) if targets is None and needs_targets else GivenLoss(model, None)


def _is_diagnosed_by_its_step(model: keras.Model) -> bool:
    """A step that does not scale its loss yet is a poor guide, if there is another."""
    if not _layers.overrides(model, "train_step"):
        return False
    has_other_way = model.loss is not None and _layers.overrides(model, "call")
    return not has_other_way or "scale_loss" in names_in_step(model)


def _refuse_targets_without_a_loss(model: keras.Layer, batch: Batch) -> None:
    has_targets = isinstance(batch, tuple) and len(batch) > 1
    takes_one_input = _layers.is_graph(model) and len(getattr(model, "inputs", [None])) == 1
    if has_targets and takes_one_input:
        raise ValueError(
            "The model has no loss. Compile it, or pass one as `loss_fn`. To compare its "
            "outputs, pass its inputs alone."
        )


def require_float16(model: keras.Model) -> None:
    """Healing must not turn float16 on in a model that has none."""
    if not _policies.uses_float16(model):
        raise NotFloat16Error("The model does not compute in float16.")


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
        if not (ops.is_tensor(x) and is_float(x)):
            return x
        index = len(event.values)

        def record_value(value: Tensor) -> None:
            event.values.append(_measuring.range_of(value))

        def record_gradient(gradient: Tensor) -> None:
            event.gradients[index] = _measuring.range_of(gradient, masks=False)

        return _compat.copy_mask(x, autodiff.tap(x, record_value, record_gradient))

    return tree.map_structure(tap, values)


def _latest_outputs(trace: Trace) -> list[Range]:
    """The last floats that a layer gave. They stand in for outputs such as class ids."""
    for event in reversed(trace.events):
        if event.values and not event.entering:
            return event.values
    return []


def _first_in_float16(trace: Trace) -> str | None:
    """The path of the first layer that handed on a float16 tensor."""
    for event in trace.events:
        if event.half and event.scope:
            return event.scope.path
    return None


def _describe(path: str, parent: str | None, layer: keras.Layer) -> Layer:
    """The layer as the diagnosis sees it, under the dtype policy that it has now."""
    has_float16_input = any(x.dtype == "float16" for x in _compat.input_layers(layer))
    return Layer(
        path=path,
        name=layer.name,
        kind=type(layer).__name__,
        parent=parent,
        is_leaf=_layers.is_leaf(layer),
        is_list=_layers.is_graph(layer),
        shapes=tuple(tuple(weight.shape) for weight in _own_weights(layer)),
        casts_inputs=_policies.narrows_its_inputs(layer) or has_float16_input,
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
