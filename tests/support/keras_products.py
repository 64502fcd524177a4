"""Gradients and counts of multiply-adds on each Keras backend, without any code of halfstep's."""

import collections
import math
from unittest import mock

import keras
import numpy as np
from keras import ops

BACKEND = keras.backend.backend()


def gradients(function, arguments):
    """The gradients of a scalar function. They can be differentiated again."""
    if BACKEND == "jax":
        import jax

        return jax.grad(lambda values: function(*values))(list(arguments))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(arguments)
            value = function(*arguments)
        found = tape.gradient(value, list(arguments), unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in found]
    import torch

    arguments = [x if x.requires_grad else x.detach().requires_grad_() for x in arguments]
    value = function(*arguments)
    return list(torch.autograd.grad(value, arguments, create_graph=True, materialize_grads=True))


def both_passes(layer, upstream=1.0, **options):
    """A function of the layer's trained weights and its inputs, for its output and gradients."""
    count = len(layer.trainable_variables)

    def forward(*values):
        mapping = list(zip(layer.trainable_variables, values[:count], strict=True))
        with keras.StatelessScope(mapping):
            return layer(*values[count:], **options)

    def run(*values):
        def loss(*floats):
            output = ops.cast(forward(*floats, *values[len(floats) :]), "float32")
            return ops.sum(output * ops.array(upstream))

        floats = [x for x in values if keras.backend.is_float_dtype(x.dtype)]
        return [forward(*values), *gradients(loss, floats)]

    return run


def arguments_of(layer, *inputs):
    """What the function of `both_passes` takes. Inputs that are not floats go last."""
    return [ops.array(x) for x in (*(v.numpy() for v in layer.trainable_variables), *inputs)]


def evaluate(function, arguments):
    """The results as float64 arrays. On JAX, one compilation is quicker than many small ones."""
    if BACKEND == "jax":
        import jax

        function = jax.jit(function)
    return [np.asarray(ops.convert_to_numpy(x), np.float64) for x in function(*arguments)]


def error(found, wanted):
    """The relative distance, for values of any magnitude."""
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def float16_share(function, arguments):
    """Of all the multiply-adds that the framework is given for this call."""
    counts = collections.Counter()
    {"jax": _count_jax, "tensorflow": _count_tensorflow, "torch": _count_torch}[BACKEND](
        function, arguments, counts
    )
    return counts[True] / counts.total()


def _count_jax(function, arguments, counts):
    import jax
    from jax.extend import core

    home = core if hasattr(core, "jaxprs_in_params") else jax.core  # Later versions moved it.

    def visit(jaxpr, times):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("dot_general", "conv_general_dilated"):
                left, right = (operand.aval for operand in equation.invars)
                result = equation.outvars[0].aval
                if equation.primitive.name == "dot_general":
                    (summed, _), _ = equation.params["dimension_numbers"]
                    terms = math.prod(left.shape[axis] for axis in summed)
                else:
                    output_axis = equation.params["dimension_numbers"].rhs_spec[0]
                    terms = right.size // right.shape[output_axis]
                counts[left.dtype == right.dtype == "float16"] += times * result.size * terms
            for inner in home.jaxprs_in_params(equation.params):
                visit(inner, times * equation.params.get("length", 1))

    visit(jax.make_jaxpr(function)(*arguments).jaxpr, 1)


def _count_tensorflow(function, arguments, counts):
    """The body of a loop counts once."""
    import tensorflow as tf

    def size(tensor):
        return math.prod(length or 1 for length in tensor.shape)

    def cost(operation):
        first, second = operation.inputs[:2]
        result = operation.outputs[0]
        if operation.type == "Einsum":
            terms = operation.get_attr("equation").decode().split("->")[0].split(",")
            sizes = dict(zip(terms[0], first.shape, strict=True))
            sizes |= dict(zip(terms[1], second.shape, strict=True))
            return math.prod(length or 1 for length in sizes.values())
        if "MatMul" in operation.type:
            flag = "transpose_a" if operation.type == "MatMul" else "adj_x"
            return size(result) * first.shape[-2 if operation.get_attr(flag) else -1]
        kernel = result if "BackpropFilter" in operation.type else second
        image = operation.inputs[2] if "Backprop" in operation.type else result
        return size(image) * size(kernel) // kernel.shape[-1]

    def visit(graph):
        for operation in graph.get_operations():
            kind = operation.type
            is_einsum = kind == "Einsum" and len(operation.inputs) == 2
            if is_einsum or "MatMul" in kind or kind.startswith(("Conv2", "Conv3", "Depthwise")):
                counts[operation.outputs[0].dtype == tf.float16] += cost(operation)
            for attribute in operation.node_def.attr.values():
                if attribute.func.name:
                    visit(graph._get_function(attribute.func.name).graph)

    visit(tf.function(function, autograph=False).get_concrete_function(*arguments).graph)


def _count_torch(function, arguments, counts):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            formula = flop_registry.get(operation.overloadpacket)
            if formula and not args[0].is_meta:
                cost = formula(*args, **(kwargs or {}), out_val=result)
                counts[args[0].dtype == torch.float16] += cost
            return result

    with _matmul_as_on_a_gpu(), Counter():
        function(*arguments)


def _matmul_as_on_a_gpu():
    """On PyTorch, Keras widens the operands of a float16 `matmul` if they are on the CPU."""
    import torch
    from keras.src import backend

    module = getattr(backend, "ops", backend).numpy
    on_the_cpu = module.matmul

    def matmul(x1, x2):
        x1, x2 = ops.convert_to_tensor(x1), ops.convert_to_tensor(x2)
        if x1.dtype == x2.dtype == torch.float16:
            return torch.matmul(x1, x2)
        return on_the_cpu(x1, x2)

    return mock.patch.object(module, "matmul", matmul)
