"""Keras's convolutions as rescaled products, with a scale for each example and each channel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from halfstep.core.state import Tensor
from halfstep.keras import _rescaling
from halfstep.keras._backends import products
from halfstep.keras._rescaling import LEFT, RESULT

# The spatial axes of the inputs, the kernel and the outputs. No two of them match.
_POSITIONS = "ABC"
_WINDOW = "DEF"
_OUTPUT_POSITIONS = "GHI"


@dataclasses.dataclass(frozen=True)
class _Convolution(_rescaling.Product):
    """A convolution of tensors whose channels are split into groups.

    The letters are `b` for the batch, `g` for the groups, and `i` and `o` for the input and output
    channels of a group.

    Attributes:
        name: That of the Keras operation.
        operation: The operation, as the backend has it.
        settings: Its keyword arguments.
        rank: The number of spatial axes.
    """

    name: str
    operation: Callable[..., Tensor]
    settings: tuple[tuple[str, Any], ...]
    rank: int

    @property
    def channel_axis(self) -> int:
        is_last = dict(self.settings)["data_format"] == "channels_last"
        return self.rank + 1 if is_last else 1

    @property
    def letters(self) -> tuple[str, str, str]:
        def image(positions: str, channels: str) -> str:
            others = "b" + positions[: self.rank]
            return others[: self.channel_axis] + channels + others[self.channel_axis :]

        channels = {"conv": "igo", "depthwise_conv": "gio", "conv_transpose": "goi"}[self.name]
        kernel = _WINDOW[: self.rank] + channels
        return image(_POSITIONS, "gi"), kernel, image(_OUTPUT_POSITIONS, "go")

    @property
    def kernel_group_axis(self) -> int:
        return self.letters[1].index("g")

    def multiply(self, step: _rescaling.Step, first: Tensor, second: Tensor) -> Tensor:
        if step.target == RESULT:
            return self._convolve(first, second)
        if step.target == LEFT:
            return products.transposed(lambda x: self._convolve(x, second), step.shape, first)
        return products.transposed(lambda kernel: self._convolve(first, kernel), step.shape, second)

    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        groups = inputs.shape[self.channel_axis]
        inputs = _merged(inputs, self.channel_axis)
        kernel = _merged(kernel, self.kernel_group_axis)
        outputs = self.operation(inputs, kernel, **dict(self.settings))
        return _split(outputs, self.channel_axis, groups)


def convolve(
    name: str, operation: Callable[..., Tensor], inputs: Tensor, kernel: Tensor, **settings: Any
) -> Tensor:
    """The plain, transposed or depthwise convolution of that name, in float32."""
    settings["data_format"] = settings.get("data_format") or keras.config.image_data_format()
    hashable = tuple(
        (key, tuple(value) if isinstance(value, list | tuple) else value)
        for key, value in settings.items()
    )
    product = _Convolution(name, operation, hashable, len(kernel.shape) - 2)
    groups = 1
    if name == "depthwise_conv":
        groups = kernel.shape[-2]
    elif name == "conv":
        groups = inputs.shape[product.channel_axis] // kernel.shape[-2]
    inputs = _split(inputs, product.channel_axis, groups)
    kernel = _split(kernel, product.kernel_group_axis, groups)
    return _merged(_rescaling.rescaled(product, inputs, kernel), product.channel_axis)


def _split(tensor: Tensor, axis: int, groups: int) -> Tensor:
    shape = list(ops.shape(tensor))
    shape[axis : axis + 1] = [groups, shape[axis] // groups]
    return ops.reshape(tensor, shape)


def _merged(tensor: Tensor, axis: int) -> Tensor:
    shape = list(ops.shape(tensor))
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    return ops.reshape(tensor, shape)
