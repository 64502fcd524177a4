"""The problem that every front end is given, and its solution in float64 NumPy.

The model is one dense layer in float16. The loss is the squared error times `size`, so `size`
decides which loss scales really overflow or underflow. For healing, the same layer is built as a
sum of three, so that each can fail at a step of its own.
"""

import numpy as np

KERNEL = np.array([[0.5], [-0.25], [0.75], [0.125]], np.float32)
BIAS = np.array([0.25], np.float32)
LEARNING_RATE = 2.0**-4
BRANCHES = {"first": slice(0, 1), "second": slice(1, 2), "third": slice(2, 4)}  # And their columns.


def batch(seed=0, size=1.0, examples=8):
    """(x, y, weight). The inputs are exact in float16."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(examples, 4)).astype(np.float16).astype(np.float32)
    y = rng.normal(2, 1, size=(examples, 1)).astype(np.float32)
    return x, y, np.full(examples, size, np.float32)


def bad_batch(value=np.nan, row=-1):
    x, y, weight = batch()
    x[row, 0] = value
    return x, y, weight


def large(seed=0):
    """Its inputs do not fit float16, and its loss and gradients are of the usual size."""
    x, y, weight = batch(seed)
    return x * 2.0**18, y, weight * 2.0**-36


def near_the_limit(seed=0):
    """Its inputs fit float16, though only just, and so do the outputs."""
    x, y, weight = batch(seed)
    x[0] = [0.0, 49152.0, 0.0, 0.0]
    weight[0] = 2.0**-28
    return x, y, weight


def beyond_the_clamp(seed=0):
    """Its inputs fit float16, and its outputs do not. A model that clamps them stays finite."""
    x, y, weight = batch(seed)
    x[:] = np.sign(KERNEL.T) * (49152.0 + 256 * np.round(4 * x))
    return x, y, weight * 2.0**-34


def large_in(branch, seed=0):
    """Half of its rows have an input that does not fit float16, which only that branch reads."""
    x, y, weight = batch(seed)
    x[::2, BRANCHES[branch]] = np.copysign(2.0**18, x[::2, BRANCHES[branch]])
    weight[::2] = 2.0**-34
    return x, y, weight


def joined(weights):
    """The kernel and the bias, from the kernels of one or more branches and then the bias."""
    return [np.concatenate(weights[:-1]), weights[-1]]


def loss(weights, data):
    x, y, weight = data
    return np.mean(weight * (x @ weights[0] + weights[1] - y)[:, 0] ** 2)


def gradients(weights, data):
    x, y, weight = (np.asarray(part, np.float64) for part in data)
    delta = 2 * weight[:, None] * (x @ weights[0] + weights[1] - y) / len(x)
    return [x.T @ delta, delta.sum(0)]


def norm(tensors):
    return np.sqrt(sum((t**2).sum() for t in tensors))


def sam_gradients(weights, data, sam):
    """Foret et al., equation 2, and Kwon et al., algorithm 1."""
    sizes = [np.abs(w) + sam.eta if sam.adaptive else 1.0 for w in weights]
    first = [t * g for t, g in zip(sizes, gradients(weights, data), strict=True)]
    length = sam.rho / norm(first) if norm(first) else 0.0
    uphill = [w + length * t * g for w, t, g in zip(weights, sizes, first, strict=True)]
    return gradients(uphill, data)


def train(batches, optimizer="sgd", lr=LEARNING_RATE, clip=None, decay=0.0, sam=None, parts=1):
    """The weights after these batches."""
    weights = [KERNEL.astype(np.float64), BIAS.astype(np.float64)]
    first, second = [0.0, 0.0], [0.0, 0.0]
    for count, data in enumerate(batches, 1):
        if sam is None:
            grads = gradients(weights, data)
        else:
            pieces = zip(
                *(np.split(a, parts if sam.per_micro_batch else 1) for a in data), strict=True
            )
            each = [sam_gradients(weights, piece, sam) for piece in pieces]
            grads = [np.mean(g, axis=0) for g in zip(*each, strict=True)]
        if clip:
            grads = [g * min(1, clip / norm(grads)) for g in grads]
        for i, g in enumerate(grads):
            if optimizer == "adamw":
                first[i], second[i] = 0.9 * first[i] + 0.1 * g, 0.999 * second[i] + 0.001 * g**2
                g = first[i] / (1 - 0.9**count) / np.sqrt(second[i] / (1 - 0.999**count))
            weights[i] = weights[i] * (1 - lr * decay) - lr * g
    return weights


def assert_moved_like(actual, expected, tolerance=5e-3):
    """The weights moved as they should have, to within `tolerance` of that movement."""
    start = [KERNEL, BIAS]
    error = norm([a - e for a, e in zip(actual, expected, strict=True)])
    assert error <= tolerance * norm([e - s for e, s in zip(expected, start, strict=True)])


def assert_same_bits(actual, expected):
    assert [np.asarray(a).tobytes() for a in actual] == [np.asarray(e).tobytes() for e in expected]
