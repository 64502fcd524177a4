"""A `generate_function` of keras-hub's that heals.

NaN logits give tokens like any others, and they are made inside a compiled loop. So the sampler's
`next` is watched, and raises a flag that the loop carries out.
"""

from collections.abc import Callable, Mapping

import keras
import numpy as np
from keras import ops

from halfstep.core.state import Tensor
from halfstep.keras import _caches, _compat, _turns
from halfstep.keras._answers import InferenceCall
from halfstep.keras._backends import FitAdapter, control, state
from halfstep.keras._backends.base import Function, FunctionCall
from halfstep.keras._computations import Prediction
from halfstep.keras._functions import Functions
from halfstep.step.calls import Answer, CallHealer
from halfstep.step.engine import Batch

_FLAG = "_halfstep_flag"


class GenerateFunction:
    """What `generate` calls in place of keras-hub's function.

    Args:
        model: The prepared language model.
        make: keras-hub's own `make_generate_function`.
        healer: That of generation.
    """

    def __init__(self, model: keras.Model, make: _compat.Method, healer: CallHealer) -> None:
        self._fit = FitAdapter(model, state, step="generate")
        self._healer = healer
        self._functions = Functions(Prediction(model), "generate", make)

    def __call__(self, inputs: Mapping[str, Tensor], stop_token_ids: object = None) -> object:
        call = FunctionCall(self._fit, [inputs])
        with _turns.of(self._fit.model):
            return self._healer.run(Generation(self._functions, call, inputs, stop_token_ids))


class Generation(InferenceCall):
    """It is examined by a plain pass over the prompt and, once there are any, the new tokens."""

    def __init__(
        self,
        functions: Functions,
        call: FunctionCall,
        inputs: Mapping[str, Tensor],
        stop_token_ids: object,
    ) -> None:
        super().__init__(functions, call)
        self._inputs = inputs
        self._stop_token_ids = stop_token_ids
        self._sampler = self._model.sampler
        self._flag = _flag_of(self._sampler)
        self._rewind_sampler = call.bookmark(self._sampler.variables)
        self._has_failed = False
        self._check: Callable[[Generation], None] | None = None
        self.batch = self._as_batch(inputs)

    def _as_batch(self, arrays: Mapping[str, Tensor]) -> Batch:
        """Those of the arrays that the model's `call` takes."""
        taken = getattr(self._model, "input", None)
        if not isinstance(taken, dict):
            return (dict(arrays),)
        return ({name: arrays[name] for name in taken if name in arrays},)

    def check_afterwards(self, check: Callable[["Generation"], None]) -> None:
        """Have the text of the next attempt checked, unless that attempt fails."""
        self._check = check

    def attempt(self, float32: bool = False) -> Answer:
        check = self._check
        self._check = None
        answer = self._generate(float32)
        if check is None or not answer.is_finite:
            return answer
        self._examine_with(answer.value)
        treatments = self.plan().treatments
        check(self)
        if self.plan().treatments == treatments:
            return answer
        self.rewind()
        return self._generate(float32)

    def _generate(self, float32: bool) -> Answer:
        with (
            self._functions.using(float32) as function,
            _caches.widened_where_treated(self._model),
            _compat.call_patch(type(self._sampler)).through(self._sample),
        ):
            outputs = function(dict(self._inputs), stop_token_ids=self._stop_token_ids)
        is_finite = not self._flag.numpy().any()
        if not is_finite:
            self._flag.assign(ops.zeros_like(self._flag.value))
            self._note_first_failure(outputs)
        return Answer(outputs, all(self.gather(is_finite)))

    def _note_first_failure(self, outputs: object) -> None:
        """The tokens up to the failure are the ones that caused it."""
        if not self._has_failed:
            self._examine_with(outputs)
        self._has_failed = True

    def _examine_with(self, outputs: object) -> None:
        """Put the new tokens in the batch. Outputs without names have no place in it."""
        if isinstance(outputs, Mapping):
            generated = {name: array for name, array in outputs.items() if array is not None}
            self.batch = self._as_batch({**self._inputs, **generated})

    def _sample(
        self,
        original: Function,
        sampler: object,
        /,
        next: Function,
        *args: object,
        **kwargs: object,
    ) -> object:
        """The detour of the sampler, which runs only while the function is traced, if it is."""

        def watched_next(*arguments: object, **keywords: object) -> object:
            results: Batch = next(*arguments, **keywords)
            logits, hidden_states, cache = results
            # A mask may be -inf, but not on every token.
            has_a_token = ops.any(logits > -np.inf, axis=-1, keepdims=True)
            is_row_finite = ops.all(logits < np.inf, axis=-1, keepdims=True) & has_a_token
            flag = self._flag.value
            self._flag.assign(ops.where(ops.all(is_row_finite), flag, ops.ones_like(flag)))
            # A sampler may raise on NaN, and the tokens that led to it would be lost. Later
            # attempts may raise, but a compiled function also serves the first of other calls.
            if not self._has_failed or control.is_symbolic(logits):
                logits = ops.where(is_row_finite, logits, ops.zeros_like(logits))
            return logits, _widened(hidden_states), cache

        if "hidden_states" in kwargs:
            kwargs["hidden_states"] = _widened(kwargs["hidden_states"])
        return original(sampler, watched_next, *args, **kwargs)

    def rewind(self) -> None:
        super().rewind()
        self._rewind_sampler()


def _widened(hidden_states: Tensor | None) -> Tensor | None:
    """Contrastive search squares them, which overflows float16 once their norm passes 256."""
    if hidden_states is None or _compat.dtype_of(hidden_states) != "float16":
        return hidden_states
    return ops.cast(hidden_states, "float32")


def _flag_of(sampler: object) -> keras.Variable:
    """A variable of zeros. A sampler carries only those of its seed generators through its loop."""
    if not hasattr(sampler, _FLAG):
        setattr(sampler, _FLAG, keras.random.SeedGenerator(0))
    return getattr(sampler, _FLAG).state
