"""One call of a Keras operation that multiplies: what it costs, and how it is rescaled."""

import abc
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from halfstep.core.state import Tensor
from halfstep.keras import _contractions, _convolutions
from halfstep.keras._contractions import Equation

Operation = Callable[..., Any]

_EQUATIONS: dict[str, Callable[..., Equation]] = {
    "matmul": _contractions.matmul_equation,
    "dot": _contractions.dot_equation,
    "inner": _contractions.inner_equation,
    "tensordot": _contractions.tensordot_equation,
}


def _size(shape: Iterable[object]) -> int:
    """The number of entries. A dimension that is not known counts as 1."""
    return math.prod(dimension for dimension in shape if isinstance(dimension, int))


class ProductCall(abc.ABC):
    """The arguments of a call, sorted into the operands that it multiplies and the rest."""

    def __init__(self, name: str, operands: Sequence[Tensor], settings: Mapping[str, Any]) -> None:
        self.name = name
        self.operands = [
            operand if isinstance(operand, keras.Variable) else ops.convert_to_tensor(operand)
            for operand in operands
        ]
        self.settings = settings

    @abc.abstractmethod
    def multiply_adds(self, result: Tensor) -> int:
        """What it took to compute the result."""

    def is_ambiguous(self) -> bool:
        """Whether its result may depend on the backend, so that it has to run as it is written."""
        return False

    def suits_rescaling(self) -> bool:
        """If not, it runs as it is written."""
        return True

    @abc.abstractmethod
    def rescaled(self, operands: Sequence[Tensor], plain: Callable[[str], Operation]) -> Tensor:
        """The result in float32.

        Args:
            operands: Its operands, as dense tensors.
            plain: Gives the backend's operation of a name.
        """


class _Contraction(ProductCall):
    def _equation(self) -> Equation:
        ranks = [len(operand.shape) for operand in self.operands]
        if self.name == "einsum":
            return _contractions.einsum_equation(self.settings["subscripts"], ranks)
        return _EQUATIONS[self.name](*ranks, **self.settings)

    def multiply_adds(self, result: Tensor) -> int:
        if len(self.operands) < 2:
            return 0
        return _size(_contractions.sizes_of(self._equation(), self.operands, unknown=1).values())

    def suits_rescaling(self) -> bool:
        # An outer product has no time to gain, and positions times frequencies need every digit.
        return len(self.operands) > 1 and self._adds_up()

    def is_ambiguous(self) -> bool:
        """On TensorFlow, Keras orders an implicit result as it is written, not by the alphabet."""
        subscripts = self.settings.get("subscripts", "->")
        once = _contractions.letters_used_once(subscripts)
        return len(self.operands) > 1 and "->" not in subscripts and once != sorted(once)

    def _adds_up(self) -> bool:
        equation = self._equation()
        sizes = _contractions.sizes_of(equation, self.operands, unknown=2)
        return any(size > 1 for letter, size in sizes.items() if letter not in equation.result)

    def rescaled(self, operands: Sequence[Tensor], plain: Callable[[str], Operation]) -> Tensor:
        return _contractions.contract(self._equation(), operands)


class _Convolution(ProductCall):
    def multiply_adds(self, result: Tensor) -> int:
        inputs, kernel = self.operands
        *window, channels, _ = kernel.shape
        if self.name == "depthwise_conv":
            return _size(result.shape) * _size(window)
        # A transposed kernel has its output channels where a plain one has its input channels.
        image = inputs if self.name == "conv_transpose" else result
        return _size(image.shape) * _size(window) * channels

    def rescaled(self, operands: Sequence[Tensor], plain: Callable[[str], Operation]) -> Tensor:
        return _convolutions.convolve(self.name, plain(self.name), *operands, **self.settings)


class _SeparableConvolution(ProductCall):
    def multiply_adds(self, result: Tensor) -> int:
        _, depthwise, pointwise = self.operands
        positions = _size(result.shape) // pointwise.shape[-1]
        return positions * (_size(depthwise.shape) + _size(pointwise.shape))

    def rescaled(self, operands: Sequence[Tensor], plain: Callable[[str], Operation]) -> Tensor:
        inputs, depthwise, pointwise = operands
        hidden = _convolutions.convolve(
            "depthwise_conv", plain("depthwise_conv"), inputs, depthwise, **self.settings
        )
        data_format = self.settings.get("data_format")
        return _convolutions.convolve(
            "conv", plain("conv"), hidden, pointwise, data_format=data_format
        )


class _Attention(ProductCall):
    def multiply_adds(self, result: Tensor) -> int:
        query, key, _ = self.operands
        # One product gives the scores, and one applies them.
        return (_size(query.shape) + _size(result.shape)) * _size(key.shape[1:2])

    def rescaled(self, operands: Sequence[Tensor], plain: Callable[[str], Operation]) -> Tensor:
        return _contractions.attention(*operands, **self.settings)


# The class of each operation, and how many of its first parameters are operands.
_KINDS: dict[str, tuple[type[ProductCall], int]] = {
    **dict.fromkeys(_EQUATIONS, (_Contraction, 2)),
    "conv": (_Convolution, 2),
    "conv_transpose": (_Convolution, 2),
    "depthwise_conv": (_Convolution, 2),
    "separable_conv": (_SeparableConvolution, 3),
    "dot_product_attention": (_Attention, 3),
}


def parse(name: str, operation: Operation, *args: Any, **kwargs: Any) -> ProductCall:
    """The call `operation(*args, **kwargs)`."""
    if name == "einsum":
        subscripts, *operands = args
        return _Contraction(name, operands, {"subscripts": subscripts})
    kind, count = _KINDS[name]
    arguments = list(inspect.signature(operation).bind(*args, **kwargs).arguments.items())
    return kind(name, [value for _, value in arguments[:count]], dict(arguments[count:]))


def recurrence_multiply_adds(operation: Operation, *args: Any, **kwargs: Any) -> int:
    """The cost of a fused LSTM or GRU, which uses each kernel once a step and example."""
    arguments = inspect.signature(operation).bind(*args, **kwargs).arguments
    kernels = [value for name, value in arguments.items() if name.endswith("kernel")]
    return _size(args[0].shape[:2]) * sum(_size(kernel.shape) for kernel in kernels)
