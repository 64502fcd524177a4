"""The kinds of fault that a diagnosis can find."""

import dataclasses

TITLES = {
    "bad_input": "Non-finite input",
    "bad_weights": "Non-finite weights",
    "float16_weights": "float16 weights",
    "float32_fails": "Non-finite in float32 too",
    "no_gradient": "No gradient reaches the weights",
    "no_reference": "No float32 reference could be had",
    "overflow": "Forward overflow",
    "raises": "float16 raises an error",
    "rounded": "Whole numbers are rounded",
    "wrong_values": "Wrong values",
    "wrong_gradients": "Wrong gradients",
    "gradient_overflow": "Gradient overflow",
    "gradient_underflow": "Gradient underflow",
    "needs_digits": "Products need more digits",
    "epsilon": "Epsilon is zero",
    "near_limit": "Close to the limit",
}

# What to do if no plan was found.
FIXES = {
    "bad_input": "Clean the data: replace or drop the NaN and inf values.",
    "bad_weights": "Go back to a checkpoint whose weights are finite.",
    "float16_weights": "Keep the weights in float32, and only compute in float16.",
    "float32_fails": (
        "This is not a float16 problem. Look there for a log, square root or division at zero, "
        "or for a run that has diverged."
    ),
    "no_gradient": (
        "The model cannot learn, in any dtype. Look in the loss for a detach, a stop_gradient, "
        "an argmax, or a trip through NumPy or Python numbers."
    ),
    "needs_digits": (
        "Range is not the cause: the model magnifies any rounding, and would do so in TF32 or "
        "bfloat16 too. No small set of float32 layers was found that removes the error. Diagnose "
        "with the batch size that you train with. If the error stays, compare a short run with "
        "float32."
    ),
    "no_reference": (
        "Nothing was found, but that proves little. Take the half-precision arithmetic out of that "
        "layer, and diagnose again."
    ),
}

RISKS = ("near_limit", "epsilon")
"""These do no harm on the data that was tried."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong.

    Attributes:
        kind: What is wrong, such as "overflow".
        layer: The path of the layer, or `None` if the fault is in no layer.
        detail: The evidence, in a sentence.
    """

    kind: str
    layer: str | None
    detail: str
