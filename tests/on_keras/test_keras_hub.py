"""Tiny models from keras-hub, above all a Gemma 3 that overflows float16 and clamps to it."""

import functools

import keras
import numpy as np
import pytest
from support.keras_healing import told
from support.keras_products import error

import halfstep

pytestmark = [pytest.mark.keras, pytest.mark.costly]

IDS = np.random.default_rng(0).integers(1, 50, (2, 8))
X = {"token_ids": IDS, "padding_mask": np.ones((2, 8), bool)}
Y = np.roll(IDS, -1, 1)
NO_IMAGES = np.zeros((2, 0, 1, 1, 3), "float32")
PROMPT = {"token_ids": IDS, "images": NO_IMAGES, "padding_mask": np.tile(np.arange(8) < 3, (2, 1))}


@pytest.fixture
def gemma():
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)

    def make(policy, version=3):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        if version == 3:
            make_backbone = functools.partial(keras_hub.models.Gemma3Backbone, image_size=None)
            make_task = keras_hub.models.Gemma3CausalLM
        else:
            make_backbone = keras_hub.models.GemmaBackbone
            make_task = keras_hub.models.GemmaCausalLM
        backbone = make_backbone(
            vocabulary_size=50,
            num_layers=2,
            num_query_heads=2,
            num_key_value_heads=1,
            hidden_dim=16,
            intermediate_dim=32,
            head_dim=8,
            use_post_ffw_norm=True,
            use_post_attention_norm=True,
        )
        for weight in backbone.weights:
            if "post_ffw_norm" in weight.path:
                weight.assign(np.full(weight.shape, 6e4, "float32"))
            if "ffw_linear" in weight.path:
                weight.assign(weight * 3e5)
        return compiled(make_task(backbone=backbone, preprocessor=None))

    yield make
    keras.config.set_dtype_policy("float32")


def compiled(model):
    optimizer = keras.optimizers.SGD(1e-3)
    model.compile(optimizer=optimizer, sampler="greedy", weighted_metrics=None, jit_compile="auto")
    return model


def with_lora(model):
    keras.utils.set_random_seed(1)
    model.backbone.enable_lora(2)
    return compiled(model)


def generated(model, prompt=PROMPT):
    return np.asarray(model.generate(prompt, stop_token_ids=None)["token_ids"])


def update(model):
    """What one step does to the adapters."""
    before = np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])
    model.fit(X, Y, shuffle=False, verbose=0)
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights]) - before


def by_plan(model):
    report = halfstep.diagnose(model, (X, Y))
    assert {path.rpartition("/")[2] for path in report.rescaled_layers} >= {"ffw_linear"}
    assert report.float16_share > 0.85  # Keras takes the logits in float32 under any policy.
    return halfstep.repair(model, report)


@pytest.mark.parametrize("mend", [halfstep.full_range, by_plan])
@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_trains_generates_and_loads_like_float32(gemma, mend, lora_first, tmp_path):
    reference = with_lora(gemma("float32"))
    logits = reference.predict(X, verbose=0)
    model = gemma("mixed_float16")
    if lora_first:
        with_lora(model)
    assert not error(model.predict(X, verbose=0), logits) < 0.05
    generated(model)  # This compiles a function that the repair has to drop.
    mend(model)
    if not lora_first:
        with_lora(model)

    assert error(model.predict(X, verbose=0), logits) < 0.01
    np.testing.assert_array_equal(generated(model), generated(reference))
    if mend is by_plan:
        halfstep.keras.prepare(model, retries=8)
    assert error(update(model), update(reference)) < 0.02

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert 1e-5 < error(loaded.predict(X, verbose=0), reference.predict(X, verbose=0)) < 0.01


@pytest.mark.parametrize("name", ["attention", "attention/value"])
@pytest.mark.parametrize("is_rescaled", [False, True])
def test_a_plan_for_a_part_of_attention_can_generate(gemma, name, is_rescaled):
    """The cache is float16, and is given keys or values that are not."""

    def tame(model):
        for weight in model.weights:
            if "post_ffw_norm" in weight.path:
                weight.assign(weight * 0)
            if "ffw_linear" in weight.path:
                weight.assign(weight / 3e5)
        return model

    model = tame(gemma("mixed_float16"))
    structure = halfstep.plan_of(model).structure
    paths = [path for path, _ in structure if path.endswith(f"decoder_block_0/{name}")]
    halfstep.repair(model, halfstep.Plan(paths, structure, paths if is_rescaled else ()))
    np.testing.assert_array_equal(generated(model), generated(tame(gemma("float32"))))


def test_values_that_overflow_float16_pass_through_the_cache(gemma):
    def with_large_values(model):
        for weight in model.weights:
            if "post_ffw_norm" in weight.path:
                weight.assign(weight * 0)
            if "ffw_linear" in weight.path:
                weight.assign(weight / 3e5)
            if "attention/value" in weight.path:
                weight.assign(weight * 1e6)
        return model

    model = with_large_values(gemma("mixed_float16"))
    halfstep.repair(model, halfstep.diagnose(model, (X, Y)))
    assert len(halfstep.plan_of(model).layers) < 20
    np.testing.assert_array_equal(generated(model), generated(with_large_values(gemma("float32"))))


def test_a_repair_of_the_backbone_renews_its_tasks_generate_and_no_other(gemma):
    wanted = generated(gemma("float32"))
    model, other = gemma("mixed_float16"), gemma("mixed_float16")
    assert (generated(model) != wanted).any()
    others_function = other.make_generate_function()
    halfstep.full_range(model.backbone)
    np.testing.assert_array_equal(generated(model), wanted)
    assert other.generate_function is others_function

    task_plan, backbone_plan = halfstep.plan_of(model), halfstep.plan_of(model.backbone)
    halfstep.repair(other, backbone_plan)
    np.testing.assert_array_equal(generated(other), wanted)
    taken_out = halfstep.repair(gemma("mixed_float16").backbone, task_plan)
    assert len(halfstep.plan_of(taken_out).rescaled_layers) == len(backbone_plan.layers)


def only_clamping(model):
    """Its products fit float16. Its sums do not, and are clamped, so that all stays finite."""
    for weight in model.weights:
        if "ffw_linear" in weight.path:
            weight.assign(weight / 3e5)
    return model


def test_heal_alone_finds_and_heals_the_clamp(gemma):
    reference = with_lora(only_clamping(gemma("float32")))
    model = with_lora(only_clamping(gemma("mixed_float16")))
    assert 0.05 < error(model.predict(X, verbose=0), reference.predict(X, verbose=0)) < np.inf
    halfstep.keras.prepare(model, heal=True)
    with told() as texts:
        assert error(update(model), update(reference)) < 0.02
        assert error(model.predict(X, verbose=0), reference.predict(X, verbose=0)) < 0.01
    assert [text[:25] for text in texts] == ["Step 1: halfstep repaired"]


@pytest.mark.parametrize("change", [only_clamping, lambda model: model], ids=["clamps", "NaN"])
def test_generation_heals(gemma, change):
    wanted = generated(change(gemma("float32")))
    model = halfstep.keras.prepare(change(gemma("mixed_float16")), heal=True)
    with told() as texts:
        np.testing.assert_array_equal(generated(model), wanted)
        np.testing.assert_array_equal(generated(model), wanted)
    assert [text[:29] for text in texts] == ["Generation: halfstep repaired"]


# For a second beam, Gemma 3 slices its mask beyond its end, so the beams are Gemma 2's.
@pytest.mark.parametrize(("sampler", "version"), [("top_k", 3), ("beam", 2)])
def test_a_new_token_that_overflows_is_healed_and_sampled_as_in_float32(gemma, sampler, version):
    """Only the tokens that are not in the prompt have embeddings too large for float16."""
    prompt = {**PROMPT, "token_ids": np.where(PROMPT["padding_mask"], IDS % 3 + 1, 0)}

    def made(policy):
        import keras_hub

        model = only_clamping(gemma(policy, version))
        for weight in model.weights:
            if "post_ffw_norm" in weight.path:
                weight.assign(weight * 0)
        table = model.backbone.token_embedding.embeddings
        values = table.numpy()
        values[4:] *= 6e4 / np.abs(values).max()
        table.assign(values)
        samplers = keras_hub.samplers
        seeded = samplers.TopKSampler(3, seed=1) if sampler == "top_k" else samplers.BeamSampler(2)
        model.compile(optimizer="sgd", sampler=seeded)
        return model

    model = halfstep.keras.prepare(made("mixed_float16"), heal=True)
    reference = made("float32")
    with told() as texts:
        np.testing.assert_array_equal(generated(model, prompt), generated(reference, prompt))
    assert len(texts) == 1
    for seed, expected in zip(model.sampler.variables, reference.sampler.variables, strict=False):
        np.testing.assert_array_equal(seed.numpy(), expected.numpy())


@pytest.fixture
def mixtral():
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)

    def make(policy, sampler):
        keras.config.set_dtype_policy(policy)
        backbone = keras_hub.models.MixtralBackbone(
            vocabulary_size=50,
            num_layers=1,
            num_query_heads=2,
            num_key_value_heads=1,
            hidden_dim=16,
            intermediate_dim=32,
            num_experts=2,
            top_k=2,
            dropout=0.1,  # It rules out fused attention, which JAX 0.7 lacks for float16 on a CPU.
        )
        rng = np.random.default_rng(1)
        for weight in backbone.weights:
            if len(weight.shape) > 1:
                weight.assign(np.float32(0.4 * rng.normal(size=weight.shape)))
        model = keras_hub.models.MixtralCausalLM(backbone, preprocessor=None)
        model.compile(optimizer="sgd", sampler=sampler)
        return model

    yield make
    keras.config.set_dtype_policy("float32")


def test_a_row_that_is_nan_in_float32_too_leaves_the_other_its_tokens(mixtral):
    def made(policy):
        model = mixtral(policy, "greedy")
        table = model.backbone.token_embedding.embeddings
        values = table.numpy()
        values[IDS[0, 0]] = np.nan
        table.assign(values)
        return model

    wanted = generated(made("float32"))[1]
    assert wanted.all()
    model = halfstep.keras.prepare(made("mixed_float16"), heal=True)
    with told() as texts:
        np.testing.assert_array_equal(generated(model)[1], wanted)
        np.testing.assert_array_equal(generated(model)[1], wanted)
    assert len(texts) == 1
    assert "It fails in float32 too" in texts[0]


@pytest.mark.parametrize("needs_repair", [False, True])
def test_contrastive_search_squares_large_hidden_states_as_float32_does(mixtral, needs_repair):
    """The hidden states fit float16, and their squares do not. A repair does not reach them."""

    def made(policy):
        model = mixtral(policy, "contrastive")
        for weight in model.weights:
            if "sequence_output_layernorm" in weight.path:
                weight.assign(weight * 100)
            if "reverse_embeddings" in weight.path:
                weight.assign(weight / 100)
            if needs_repair and "/value/" in weight.path:
                weight.assign(weight * 1e5)
            if needs_repair and "/attention_output/" in weight.path:
                weight.assign(weight / 1e5)
        return model

    wanted = generated(made("float32"))
    model = halfstep.keras.prepare(made("mixed_float16"), heal=True)
    with told() as texts:
        np.testing.assert_array_equal(generated(model), wanted)
    assert [text[:29] for text in texts] == ["Generation: halfstep repaired"] * needs_repair
    assert model.backbone.layer_norm.compute_dtype == "float16"


def test_a_clamp_that_only_new_tokens_reach_is_found_and_healed(gemma):
    """The prompt's embeddings are zero, and so is all that the model makes of them."""
    prompt = {name: np.repeat(array, 2, axis=0) for name, array in PROMPT.items()}
    prompt["token_ids"] = np.zeros_like(prompt["token_ids"])

    def made(policy):
        import keras_hub

        model = only_clamping(gemma(policy))
        table = model.backbone.token_embedding.embeddings
        values = table.numpy()
        values[0] = 0
        table.assign(values)
        # The first token is drawn from equal logits. The others are the likeliest.
        sampler = keras_hub.samplers.RandomSampler(seed=1, temperature=1e-4)
        model.compile(optimizer="sgd", sampler=sampler)
        return model

    model = halfstep.keras.prepare(made("mixed_float16"), heal=True)
    reference = made("float32")
    with told() as texts:
        np.testing.assert_array_equal(generated(model, prompt), generated(reference, prompt))
        np.testing.assert_array_equal(generated(model, prompt), generated(reference, prompt))
    assert [text[:29] for text in texts] == ["Generation: halfstep repaired"]
    seed, expected = model.sampler.seed_generator.state, reference.sampler.seed_generator.state
    np.testing.assert_array_equal(seed.numpy(), expected.numpy())
    assert error(model.predict_on_batch(X), reference.predict_on_batch(X)) < 0.01
