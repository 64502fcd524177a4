"""The scaler's state in `.keras` and `.weights.h5` files."""

from collections.abc import MutableMapping
from typing import TypeAlias

import keras
import numpy as np

from halfstep.core import formats
from halfstep.core.state import FLOAT_FIELDS, State, Tensor
from halfstep.diagnosis.plan import Plan
from halfstep.keras import _precision, _stored
from halfstep.keras._scaler import KerasScaler
from halfstep.keras._state import seeds_of
from halfstep.step import records

Store: TypeAlias = MutableMapping[str, Tensor]
"""One object's arrays in a weights file."""


class SavedState(keras.Layer):
    """Saves what the stock wrapper has no place for.

    Keras stores an optimizer's variables by position, and drops them all if their number differs.
    So they keep the stock layout, and the rest goes in this child, which the stock class ignores.
    """

    def __init__(self, scaler: KerasScaler) -> None:
        super().__init__(name="halfstep_state", dtype="float32")
        self._scaler = scaler

    def _seeds(self) -> list[keras.Variable]:
        return [] if self._scaler.model is None else seeds_of(self._scaler.model)

    def _plan(self) -> Plan:
        model = self._scaler.model
        return Plan() if model is None else _precision.current_plan(model)

    def save_own_variables(self, store: Store) -> None:
        """Save the scaler's whole state, the model's seeds and the record of any repairs."""
        content = self._scaler.host_state()._asdict()
        # Keras leaves dropout's seeds out of its files, and no resume is exact without them.
        content["seeds"] = [seed.numpy() for seed in self._seeds()]
        for name, value in formats.KERAS_SCALER.write(content).items():
            dtype = np.float32 if name in FLOAT_FIELDS else np.int64
            store[name] = np.array(value, dtype)
        record = self._scaler.supervisor.healer.record(self._plan())
        if record is not None:
            store["healing"] = records.to_bytes(record)

    def load_own_variables(self, store: Store) -> None:
        """Load all that, but for the record's plan, which `_weight_files` gives to the model."""
        names = list(store.keys())
        if "version" not in names:  # The stock wrapper or a bare optimizer wrote the file.
            return
        content = _stored.scaler({name: np.array(store[name]) for name in names})
        self._scaler.adopt(State(*(content[name].item() for name in State._fields)))
        record = records.from_bytes(content["healing"]) if "healing" in content else None
        self._scaler.supervisor.healer.load_state_dict(record, Plan(), lambda plan: None)
        seeds = self._seeds()
        if len(seeds) == len(content["seeds"]):
            for seed, value in zip(seeds, content["seeds"], strict=True):
                seed.assign(value.astype(seed.dtype))
