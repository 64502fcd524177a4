"""JAX's meter says of an array on a device what NumPy's says of the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from halfstep._arrays.jax_meter import METER
from halfstep.diagnosis import ranges

NORMAL = np.random.default_rng(0).normal(size=(400, 256)).astype(np.float32)


def with_value(value, where=(7, 9)):
    values = NORMAL.copy()
    values[where] = value
    return values


CASES = {
    "normal": NORMAL,
    "float16": NORMAL.astype(np.float16),
    "few": NORMAL[0, :8],
    "empty": NORMAL[:0],
    "nan": with_value(np.nan),
    "inf": with_value(np.inf),
    "mask": with_value(-np.inf, np.s_[:, 128:]),
    "huge": NORMAL * 1e30,
    "tiny": NORMAL * 1e-25,
    "ids": np.rint(np.abs(NORMAL) * 5000),
}


def assert_same(found, expected):
    for name in ("peak", "broken", "masked_inf", "half", "size", "whole"):
        assert getattr(found, name) == getattr(expected, name), name
    assert found.rms == pytest.approx(expected.rms, rel=1e-3, abs=0)
    np.testing.assert_array_equal(found.sample, expected.sample)


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_numpy(case):
    assert_same(METER.measure(jnp.asarray(CASES[case])), ranges.measure(CASES[case]))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_it_takes_a_sharded_array(kind):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("model",), axis_types=(kind,))
    array = jax.device_put(CASES["nan"], jax.NamedSharding(mesh, jax.P(None, "model")))
    assert_same(METER.measure(array), ranges.measure(CASES["nan"]))
    assert METER.count_not_finite(array) == 1
    assert np.isnan(METER.ends(array)).all()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("rows", [1, 400])
def test_the_ends_show_whether_an_array_is_float16(dtype, rows):
    array = jnp.asarray(NORMAL[:rows], dtype)
    ends = METER.ends(array)
    values = np.asarray(array, np.float32)
    assert ends.tolist() == [values.min(), values.max()]
    assert (ends.dtype == np.float16) == (dtype == jnp.float16)
