"""Checks that need no pass through the model: of its inputs, its weights and its epsilons."""

from collections.abc import Collection, Hashable, Iterator

import numpy as np

from halfstep.diagnosis import lines
from halfstep.diagnosis.findings import Finding
from halfstep.diagnosis.ranges import measure
from halfstep.diagnosis.trace import Probe

_ROUNDS_TO_ZERO = 2.0**-25


def check_inputs(arrays: list[np.ndarray]) -> Iterator[Finding]:
    for index, array in enumerate(arrays):
        if measure(array).broken:
            count = np.count_nonzero(~np.isfinite(array))
            detail = (
                f"Array {index} of the batch, of shape {array.shape}, holds {count} NaN or inf."
            )
            yield Finding("bad_input", None, detail)


def check_weights(weights: Iterator[tuple[str, str, bool, np.ndarray]]) -> Iterator[Finding]:
    for path, name, trainable, array in weights:
        # Other buffers may hold inf on purpose: a mask, or the least value seen so far.
        must_be_finite = trainable or "mean" in name or "var" in name
        ends = [array.min(initial=0), array.max(initial=0)]
        if np.isnan(ends).any() or (must_be_finite and np.isinf(ends).any()):
            yield Finding("bad_weights", path, f"{name!r} holds NaN or inf.")
        elif trainable and array.dtype == np.float16:
            yield Finding("float16_weights", path, f"{name!r} is stored in float16.")


def check_epsilons(probe: Probe, halves: Collection[str]) -> tuple[list[Finding], list[str]]:
    """Try suspect layers on zeros, where an epsilon is all that stands before NaN.

    Returns the findings, and the layers whose epsilon is that small but does no harm.
    """
    found, harmless = [], []
    verdicts: dict[Hashable, bool] = {}
    for path, layer in probe.layers.items():
        tiny = layer.epsilon is not None and layer.epsilon <= _ROUNDS_TO_ZERO
        if not (layer.is_leaf and path in halves and (tiny or layer.code is not None)):
            continue
        key = (layer.kind, layer.epsilon) if tiny else path
        if key not in verdicts:
            verdicts[key] = _fails_on_zeros(probe, path, tiny)
        if verdicts[key]:
            name = f"Its epsilon, {layer.epsilon:g}," if tiny else "A small constant in it"
            detail = f"{name} is zero in float16, so it fails on an input of zeros."
            found.append(
                Finding("epsilon", path, detail + lines.epsilon_hint(lines.of(layer.code)))
            )
        elif tiny:
            harmless.append(path)
    return found, harmless


def _fails_on_zeros(probe: Probe, path: str, tiny: bool) -> bool:
    try:
        half, full = probe.on_zeros(path, half=True), probe.on_zeros(path, half=False)
    except Exception:  # A layer may refuse zeros, or need arguments that it was not given.
        return False
    if half is None or full is None or full.broken:
        return False
    return half.broken or half.masked_inf > full.masked_inf or (tiny and half.peak == 0 < full.peak)
