"""Files, copies and recompilation."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import optimizers
from support.keras_runs import make_model, values
from support.problem import assert_same_bits, bad_batch, batch
from support.versions import READS_FIXTURES

from halfstep import SAM, Backoff
from halfstep.keras import LossScaleOptimizer, prepare

pytestmark = pytest.mark.keras

FIXTURES = Path(__file__).parents[1] / "fixtures"
RULE = Backoff(2.0**20, growth_interval=3)


def compiled(optimizer="adam"):
    model = make_model(batchnorm=True, dropout=True)
    model.compile(optimizer, "mse")
    return model


def train(model, steps=2):
    for i in range(steps):
        model.train_on_batch(*batch(i))
    return model


def state(model):
    return values([*model.variables, *model.optimizer.variables])


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def assert_protected(model):
    before = model.get_weights()
    history = model.fit(*bad_batch(1e6)[:2], verbose=0).history
    assert history["skipped_steps"][0] >= 1
    assert_same_bits(model.get_weights(), before)


@pytest.mark.parametrize(
    "duplicate",
    [reloaded, lambda m, _: copy.deepcopy(m), lambda m, _: pickle.loads(pickle.dumps(m))],
    ids=["load_model", "deepcopy", "pickle"],
)
@pytest.mark.costly("tensorflow")
def test_a_copy_is_prepared_and_continues_bit_for_bit(duplicate, tmp_path):
    model = train(prepare(compiled(), rule=RULE, retries=9))
    twin = duplicate(model, tmp_path)
    assert_same_bits(state(train(twin, 4)), state(train(model, 4)))
    assert twin.optimizer.status().retried_steps > 0
    assert_protected(twin)


@pytest.mark.costly("tensorflow")
def test_protection_and_settings_survive_compile_and_a_new_optimizer():
    model = prepare(compiled(), rule=RULE, retries=9, sam=SAM(0.1))
    model.compile("sgd", "mae")
    assert prepare(prepare(model)).optimizer.get_config()["prepared"]["sam"]["rho"] == 0.1
    assert_protected(prepare(model, sam=None))
    model.optimizer = optimizers.Adam()
    assert_protected(model)
    assert (model.optimizer.rule, model.optimizer.get_config()["prepared"]["retries"]) == (RULE, 9)


@pytest.mark.costly("tensorflow")
def test_a_clone_is_prepared_and_shares_nothing_with_its_source():
    model = train(prepare(compiled(), rule=RULE, retries=9))
    before, clone = state(model), keras.models.clone_model(model)
    assert_protected(clone)
    assert clone.optimizer.rule == RULE
    assert_same_bits(state(model), before)


def test_a_prepared_optimizer_without_its_model_refuses_to_train():
    optimizer = LossScaleOptimizer.from_config(prepare(compiled()).optimizer.get_config())
    with pytest.raises(ValueError, match=r"halfstep\.keras\.prepare\(model\)"):
        optimizer.apply([keras.ops.ones(1)], [keras.Variable([1.0])])


def test_weights_load_into_a_prepared_model_that_has_not_trained(tmp_path):
    model = train(prepare(compiled(), rule=RULE), 9)
    model.save_weights(tmp_path / "a.weights.h5")
    fresh = prepare(compiled(), rule=RULE)
    fresh.load_weights(tmp_path / "a.weights.h5")
    assert_same_bits(state(fresh), state(model))


@pytest.mark.filterwarnings("error:Skipping")
def test_weights_pass_to_and_from_the_stock_wrapper(tmp_path):
    def stock():
        return compiled(optimizers.LossScaleOptimizer(optimizers.Adam(), 2.0**17))

    source = train(stock(), 6)
    source.save_weights(tmp_path / "stock.weights.h5")
    ours = prepare(compiled())
    ours.load_weights(tmp_path / "stock.weights.h5")
    assert ours.optimizer.status().scale == float(source.optimizer.dynamic_scale) < 2.0**17
    ours.save_weights(tmp_path / "ours.weights.h5")
    back = train(stock(), 1)
    back.load_weights(tmp_path / "ours.weights.h5")
    assert_same_bits(values(back.optimizer.variables), values(source.optimizer.variables))


def test_a_stock_scale_that_collapsed_to_zero_starts_over(tmp_path):
    source = train(compiled(optimizers.LossScaleOptimizer(optimizers.Adam())), 1)
    source.optimizer.dynamic_scale.assign(0.0)
    source.save_weights(tmp_path / "stock.weights.h5")
    ours = prepare(compiled(), rule=RULE)
    ours.load_weights(tmp_path / "stock.weights.h5")
    assert ours.optimizer.status().scale == RULE.initial_scale


def test_a_float32_checkpoint_keeps_its_optimizer_slots(tmp_path):
    source = train(compiled())
    source.save_weights(tmp_path / "bare.weights.h5")
    ours = prepare(compiled())
    ours.load_weights(tmp_path / "bare.weights.h5")
    assert_same_bits(
        values(ours.optimizer.inner_optimizer.variables), values(source.optimizer.variables)
    )


def test_a_later_format_is_refused(tmp_path):
    path, model = tmp_path / "a.weights.h5", train(prepare(compiled()), 1)
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        file["optimizer/halfstep_state/vars/version"][()] = 99
    with pytest.raises(ValueError, match="upgrade halfstep"):
        model.load_weights(path)


@READS_FIXTURES
@pytest.mark.parametrize("written_on", ["jax", "tensorflow", "torch"])
def test_format_1_opens_on_every_backend(written_on):
    model = keras.saving.load_model(FIXTURES / f"prepared_v1_{written_on}.keras")
    if keras.backend.backend() == "torch":
        model.jit_compile = False  # A file from JAX asks for it, and here it takes a minute.
    status = model.optimizer.status()
    assert (status.scale, status.applied_steps, status.skipped_steps) == (128, 2, 1)
    assert (model.optimizer.rule, int(model.optimizer.iterations)) == (
        Backoff(256, growth_interval=7),
        2,
    )
    assert model.optimizer.get_config()["prepared"]["sam"]["rho"] == 0.1
    assert_protected(model)


@READS_FIXTURES
@pytest.mark.backends("jax")
@pytest.mark.costly
def test_inference_needs_no_halfstep():
    code = (
        "import sys; sys.modules['halfstep'] = None; import keras, numpy\n"
        "model = keras.saving.load_model(sys.argv[1], compile=False)\n"
        "print(float(model(numpy.ones((1, 4)))[0, 0]))"
    )
    path = FIXTURES / "prepared_v1_torch.keras"
    out = subprocess.check_output([sys.executable, "-c", code, path], env=os.environ, timeout=120)
    assert float(out) == float(keras.saving.load_model(path)(np.ones((1, 4)))[0, 0])
