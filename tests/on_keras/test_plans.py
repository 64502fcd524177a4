"""A Keras model's plan: reading it, applying it to another model, and its way through files."""

import copy
import pathlib
import re
import warnings

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from support import stored
from support.keras_products import error
from support.keras_runs import make_model
from support.stored import FIXTURES
from support.versions import READS_FIXTURES, needs
from support.ways.on_keras import FUNCTIONAL, SUBCLASSED, X, fitted, stack, through, under

import halfstep.keras
from halfstep import Plan, full_range, plan_of, repair
from halfstep.step import records

pytestmark = pytest.mark.keras

MENDS = {
    "float32": lambda model: repair(model, ["second", "norm"]),
    "rescaled": lambda model: repair(model, Plan(("second", "norm"), rescaled_layers=("second",))),
    "full_range": full_range,
}
each_mend = pytest.mark.parametrize("mend", MENDS.values(), ids=MENDS)


@pytest.fixture(autouse=True)
def _mixed_float16():
    with under("mixed_float16"):
        yield


def sequential():
    return keras.Sequential([keras.Input((8,)), *stack()])


def unnamed():
    """Its layers have other names each time."""
    parts = [layers.Dense(8), layers.LayerNormalization(), layers.Dense(8)]
    return keras.Sequential([keras.Input((8,)), *parts])


def by_position(model):
    """The treatment of each layer, whatever its name."""
    plan = plan_of(model)
    return [plan.treatments.get(path) for path, _ in plan.structure]


def is_right(outputs):
    return error(np.float32(keras.ops.convert_to_numpy(outputs)), FUNCTIONAL.expected()) < 0.01


def compiled(model):
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def healing():
    return halfstep.keras.prepare(compiled(sequential()), heal=True)


def told(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [str(each.message) for each in caught if "has repaired this" in str(each.message)]


@each_mend
@pytest.mark.parametrize("make", [sequential, FUNCTIONAL.build, SUBCLASSED.build])
def test_a_plan_is_reproduced_by_repair_and_by_each_file(make, mend, tmp_path):
    model = mend(make())
    assert {"second", "norm"} <= set(plan_of(model).layers)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    from_weights = make()
    assert not plan_of(from_weights).layers
    from_weights.load_weights(tmp_path / "model.weights.h5")
    from_json = repair(make(), Plan.from_json(plan_of(model).to_json()))
    for other in (from_weights, from_json, keras.saving.load_model(tmp_path / "model.keras")):
        assert plan_of(other) == plan_of(model)
        assert is_right(other(X))


@each_mend
def test_a_plan_stays_and_fits_when_the_model_is_quantized_or_has_lora(mend):
    def changed(model):
        model.get_layer("second").quantize("int4")
        model.get_layer("first").enable_lora(2)
        return model

    plan = plan_of(mend(sequential()))
    assert plan_of(changed(mend(sequential()))) == plan
    assert plan_of(repair(changed(sequential()), plan)) == plan


def test_a_plan_follows_a_model_with_automatic_names_into_and_out_of_others():
    def holding(inner, *head):
        return keras.Sequential([keras.Input((8,)), inner, *head])

    model = unnamed()
    repair(model, [model.layers[1].name])
    inner = unnamed()
    outer = repair(holding(inner, layers.Dense(1)), plan_of(model))
    taken_out = repair(unnamed(), plan_of(outer))
    in_another = unnamed()
    repair(holding(in_another, layers.ReLU(), layers.Dense(2)), plan_of(outer))
    for other in (inner, taken_out, in_another):
        assert by_position(other) == by_position(model)
    with pytest.raises(ValueError, match="for another model"):
        repair(sequential(), plan_of(outer))


def test_missing_ok_and_prepare_change_no_plan():
    model = sequential()
    assert repair(model, missing_ok=True) is model
    assert not plan_of(model).layers
    with pytest.raises(ValueError, match="carries no plan"):
        repair(model)
    plan = plan_of(MENDS["rescaled"](model))
    assert plan_of(repair(model, missing_ok=True)) == plan
    assert plan_of(halfstep.keras.prepare(compiled(model), heal=True)) == plan


def test_weights_leave_a_float32_model_in_float32(tmp_path):
    MENDS["rescaled"](sequential()).save_weights(tmp_path / "model.weights.h5")
    with under("float32"):
        model = sequential()
    model.load_weights(tmp_path / "model.weights.h5")
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}
    assert not plan_of(model).layers


def test_weights_that_do_not_fit_bring_no_plan_unless_mismatches_are_skipped(tmp_path):
    MENDS["float32"](sequential()).save_weights(tmp_path / "model.weights.h5")
    model = keras.Sequential([keras.Input((8,)), *stack()[:3], layers.Dense(2)])
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(tmp_path / "model.weights.h5")
    assert not plan_of(model).layers
    with pytest.warns(UserWarning, match="could not be loaded"):
        model.load_weights(tmp_path / "model.weights.h5", skip_mismatch=True)
    assert plan_of(model).layers == ("second", "norm")


def with_automatic_names(*head):
    """As `sequential`, but for the names and what follows its third layer."""
    parts = [type(part).from_config({**part.get_config(), "name": None}) for part in stack()]
    return keras.Sequential([keras.Input((8,)), *parts[:3], *(head or parts[3:])])


def with_its_middle_repaired():
    model = with_automatic_names()
    return repair(model, [layer.name for layer in model.layers[1:3]])


def as_float32_gives(model, make):
    with under("float32"):
        reference = make()
    reference.set_weights([keras.ops.convert_to_numpy(weight) for weight in model.weights])
    return error(FUNCTIONAL.output(model), FUNCTIONAL.output(reference)) < 0.01


class Pair(keras.Model):
    def __init__(self, names):
        super().__init__()
        for name in names:
            setattr(self, name, with_automatic_names())
        self.built = True


def test_a_repair_follows_the_weights_when_parts_are_made_in_another_order(tmp_path):
    saved = Pair(["generator", "critic"])
    repair(saved.critic, [layer.name for layer in saved.critic.layers[1:3]])
    saved.save_weights(tmp_path / "model.weights.h5")
    model = Pair(["critic", "generator"])
    model.load_weights(tmp_path / "model.weights.h5")
    assert is_right(model.critic(X))
    assert not plan_of(model.generator).layers


@pytest.mark.parametrize("max_shard_size", [None, 4e-7])
def test_a_repair_follows_the_weights_into_another_kind_of_model(max_shard_size, tmp_path):
    file = tmp_path / ("model.weights.json" if max_shard_size else "model.weights.h5")
    with_its_middle_repaired().save_weights(file, max_shard_size=max_shard_size)
    model = FUNCTIONAL.build()
    model.load_weights(file)
    assert plan_of(model).layers == ("second", "norm")
    assert is_right(model(X))


@pytest.mark.filterwarnings("ignore:A total of")
def test_full_range_reaches_a_new_head(tmp_path):
    def make():
        return with_automatic_names(layers.Dense(3), layers.Rescaling(1e6), layers.Dense(2))

    full_range(with_automatic_names()).save_weights(tmp_path / "model.weights.h5")
    model = make()
    model.load_weights(tmp_path / "model.weights.h5", skip_mismatch=True)
    assert as_float32_gives(model, make)


def test_a_new_layer_after_a_repaired_one_is_told_of(tmp_path):
    with_its_middle_repaired().save_weights(tmp_path / "model.weights.h5")
    parts = stack()
    parts.insert(2, layers.Dropout(0.1, name="added"))
    model = keras.Sequential([keras.Input((8,)), *parts])
    with pytest.warns(RuntimeWarning, match="lacked added.*`model = halfstep.full_range"):
        model.load_weights(tmp_path / "model.weights.h5")
    assert plan_of(model).layers == ("second", "norm")
    assert is_right(full_range(model)(X))


@each_mend
def test_a_plan_passes_through_a_float32_model_until_that_loads_other_weights(mend, tmp_path):
    def after_a_round_trip():
        middle.save_weights(tmp_path / "again.weights.h5")
        model = sequential()
        model.load_weights(tmp_path / "again.weights.h5")
        return model

    mend(sequential()).save_weights(tmp_path / "repaired.weights.h5")
    sequential().save_weights(tmp_path / "plain.weights.h5")
    with under("float32"):
        middle = sequential()
    middle.load_weights(tmp_path / "repaired.weights.h5")
    assert is_right(after_a_round_trip()(X))
    middle.load_weights(tmp_path / "plain.weights.h5")
    assert not plan_of(after_a_round_trip()).layers


class Typed(keras.Model):
    """It passes its dtype on to the layers that have weights, as keras-hub's models do."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        with under(self.dtype_policy.name):
            self.parts = stack()
        for part in self.parts:
            part.build((None, 8))
        self.unused = layers.Dropout(0.1)
        self.built = True

    def call(self, x):
        return through(self.parts, x)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_model_that_is_asked_for_another_dtype_computes_as_without_halfstep(dtype, tmp_path):
    model = MENDS["rescaled"](Typed())
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = Typed(dtype=dtype)
    loaded.load_weights(tmp_path / "model.weights.h5")
    remade = type(model).from_config({**model.get_config(), "dtype": dtype})
    expected = FUNCTIONAL.output(Typed(dtype=dtype))
    for other in (loaded, remade):
        assert not plan_of(other).layers
        np.testing.assert_array_equal(FUNCTIONAL.output(other), expected)


def test_repairing_another_instance_of_a_repaired_class_leaves_clones_of_the_first_alone():
    model = MENDS["rescaled"](SUBCLASSED.build())
    other = type(model)()
    other.build((None, 8))
    repair(other, ["last"])
    assert is_right(keras.models.clone_model(model)(X))


def after_its_line(message, **scope):
    [line] = re.findall("`([^`]+)`", message)
    exec(line, {"halfstep": halfstep}, scope)
    return scope[line.partition(" ")[0]]


@each_mend
def test_copying_weights_layer_by_layer_is_told_of(mend):
    model, other = mend(sequential()), sequential()
    assert not told(other.get_layer("second").get_weights)
    [message] = told(model.get_layer("second").get_weights)
    assert is_right(after_its_line(message, model=model, other=other)(X))


def nested():
    return keras.Sequential([keras.Input((8,)), sequential()])


@each_mend
@pytest.mark.backends("torch")
def test_a_state_dict_is_told_of_once(mend):
    import torch

    assert not told(nested().state_dict)
    model = mend(nested())
    for owner in (model, torch.nn.Sequential(model)):
        [message] = told(owner.state_dict)
        assert is_right(after_its_line(message, model=nested())(X))


@each_mend
@pytest.mark.backends("tensorflow")
def test_a_tensorflow_checkpoint_is_told_of_once(mend, tmp_path):
    import tensorflow as tf

    def manager(checkpoint):
        return tf.train.CheckpointManager(checkpoint, tmp_path, max_to_keep=1)

    plain = nested()
    assert not told(manager(tf.train.Checkpoint(model=plain)).save)
    model = mend(nested())
    for checkpoint in (tf.train.Checkpoint(model=model), tf.train.Checkpoint(model)):
        [message] = told(manager(checkpoint).save)
        assert is_right(after_its_line(message, model=nested())(X))


@pytest.mark.parametrize("places", [[], {"second": 1}, None])
def test_malformed_places_are_refused(places, tmp_path):
    MENDS["float32"](sequential()).save_weights(tmp_path / "model.weights.h5")
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        group = file["halfstep_plan/vars"]
        del group["places"]
        group["places"] = records.to_bytes({"version": 1, "places": places})
    with pytest.raises(ValueError, match="`places` must be an object of strings"):
        sequential().load_weights(tmp_path / "model.weights.h5")


@pytest.mark.costly("jax", "tensorflow")
def test_a_repair_renews_the_functions_of_models_that_hold_its_layers_and_of_no_other():
    inner, unrelated = sequential(), sequential()
    outer = keras.Sequential([keras.Input((8,)), inner])
    sharing = keras.Sequential([keras.Input((8,)), *inner.layers])
    untouched = keras.Sequential([keras.Input((8,)), inner.layers[0]])
    for model in (outer, sharing, untouched, unrelated):
        model.predict(X, verbose=0)
    kept = [untouched.predict_function, unrelated.predict_function]
    MENDS["rescaled"](inner)
    assert [untouched.predict_function, unrelated.predict_function] == kept
    assert is_right(outer.predict(X, verbose=0))
    assert is_right(sharing.predict(X, verbose=0))


@pytest.mark.costly("jax", "tensorflow")
@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_callback_can_repair_the_model_in_the_middle_of_fit(is_prepared):
    class Repairing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            full_range(self.model)

    model = compiled(sequential())
    if is_prepared:
        halfstep.keras.prepare(model)
    history = model.fit(X, X, epochs=2, verbose=0, callbacks=[Repairing()])
    assert np.isfinite(history.history["loss"]).tolist() == [False, True]


@pytest.mark.costly("jax", "tensorflow")
@pytest.mark.filterwarnings("ignore:Step 1. halfstep repaired", "ignore:Skipping")
def test_a_heal_stays_through_backup_and_restore_compile_and_an_unprepared_load(tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "backup", delete_checkpoint=False)

    first = healing()
    first.fit(X, X, verbose=0, callbacks=[backup()])
    assert plan_of(first).layers
    resumed = healing()
    history = resumed.fit(X, X, epochs=2, verbose=0, callbacks=[backup()])
    assert (history.epoch, history.history["healed_steps"]) == ([1], [1])
    compiled(resumed).save_weights(tmp_path / "model.weights.h5")
    for model in (healing(), sequential()):
        model.load_weights(tmp_path / "model.weights.h5")
        assert plan_of(model) == plan_of(first)
        assert is_right(model(X))


def test_saving_says_nothing_where_there_is_nothing_to_do(tmp_path):
    plain, repaired = sequential(), MENDS["rescaled"](sequential())
    assert not told(lambda: plain.save_weights(tmp_path / "model.weights.h5"))
    assert not told(plain.get_weights)
    assert not told(lambda: repaired.save(tmp_path / "model.keras"))
    assert not told(lambda: copy.deepcopy(full_range(SUBCLASSED.build())))


def test_a_sequential_model_whose_inputs_would_be_narrowed_says_to_import_halfstep(tmp_path):
    [message] = told(lambda: full_range(sequential()).save(tmp_path / "model.keras"))
    assert "`import halfstep.keras`" in message


def with_a_weaker_layer_in_a_block():
    model = sequential()
    return repair(model, Plan(("<model>", "second"), plan_of(model).structure))


def with_an_automatic_name():
    model = unnamed()
    return repair(model, [model.layers[1].name])


@pytest.mark.parametrize(
    ("mended", "make"),
    [(with_a_weaker_layer_in_a_block, sequential), (with_an_automatic_name, unnamed)],
)
def test_a_plan_that_names_would_not_reproduce_is_told_as_a_file(
    mended, make, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model = mended()
    [message] = told(model.get_weights)
    to_save, to_apply = re.findall("`([^`]+)`", message)
    scope = {"halfstep": halfstep, "pathlib": pathlib, "model": model}
    exec(to_save, scope)
    scope["model"] = make()
    exec(to_apply, scope)
    assert by_position(scope["model"]) == by_position(model)


@READS_FIXTURES
def test_the_second_releases_healed_weights_repair_a_model_that_is_not_prepared():
    healed = stored.keras_model(heal=True)
    healed.load_weights(FIXTURES / "healed_v2.weights.h5")
    assert plan_of(healed).layers
    uncompiled = keras.saving.load_model(FIXTURES / "healed_v2.keras", compile=False)
    plain = make_model()
    plain.load_weights(FIXTURES / "healed_v2.weights.h5")
    assert by_position(plain) == by_position(uncompiled) == by_position(healed)


def test_the_first_releases_repaired_block_has_its_plan():
    stored.keras_block()  # This registers its class.
    model = keras.saving.load_model(FIXTURES / "repaired_v1.keras")
    block = model.layers[0]
    assert plan_of(model).layers[-2:] == tuple(f"{block.name}/{x.name}" for x in block.parts[1:])
    assert f"{block.name}/{block.parts[0].name}" not in plan_of(model).layers
    assert not plan_of(model).rescaled_layers


@pytest.mark.backends("jax")
@pytest.mark.costly
def test_a_repair_renews_a_jax_trainer_whose_state_then_tells_of_it():
    import halfstep.jax

    model = compiled(sequential())
    trainer = halfstep.jax.Trainer.from_keras(model)
    assert np.isnan(trainer.step((X, X))["loss"])
    assert np.isnan(trainer.predict(X)).any()
    assert full_range(trainer) is trainer
    assert plan_of(trainer) == plan_of(model)
    assert np.isfinite(trainer.step((X, X))["loss"])
    assert is_right(trainer.predict(X))
    [message] = told(trainer.state_dict)
    assert "halfstep.full_range(model)" in message


def test_a_plan_in_a_stored_weights_file():
    model = FUNCTIONAL.build()
    model.load_weights(FIXTURES / "with_plan_v2.weights.h5")
    assert plan_of(model) == plan_of(MENDS["rescaled"](FUNCTIONAL.build()))
    reference = FUNCTIONAL.build("float32")  # Each backend draws other weights from a seed.
    reference.load_weights(FIXTURES / "with_plan_v2.weights.h5")
    assert error(FUNCTIONAL.output(model), FUNCTIONAL.output(reference)) < 0.01


def test_the_places_in_a_stored_weights_file():
    """It is of a `Sequential` model with automatic names, so its structure would not match."""
    model = FUNCTIONAL.build()
    model.load_weights(FIXTURES / "with_places_v1.weights.h5")
    assert plan_of(model).layers == ("second", "norm")
    assert as_float32_gives(model, FUNCTIONAL.make)


@needs("keras", "3.16", "Keras cannot load a model from an Orbax checkpoint")
@pytest.mark.backends("jax")
@pytest.mark.costly
def test_an_orbax_checkpoint_of_a_whole_model_loads_repaired(tmp_path):
    callback = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    model = fitted(MENDS["rescaled"](SUBCLASSED.build()), callback)
    loaded = keras.saving.load_model(str(tmp_path))
    assert plan_of(loaded) == plan_of(model)
    assert is_right(loaded(X))


def test_a_repaired_class_is_not_among_those_that_keras_hub_picks_a_task_from():
    model = full_range(SUBCLASSED.build())
    assert type(model) not in keras.saving.get_custom_objects().values()


def test_a_legacy_file_names_the_own_class_of_a_repaired_block(tmp_path):
    model = keras.Sequential([keras.Input((8,)), full_range(SUBCLASSED.build())])
    model.save(tmp_path / "model.h5")
    assert b"halfstep>" not in (tmp_path / "model.h5").read_bytes()
    assert is_right(full_range(keras.saving.load_model(tmp_path / "model.h5"))(X))
