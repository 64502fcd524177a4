"""Agreement between real processes and replicas. The work is done by the scripts beside this."""

import math
import socket

import pytest
from support import agreement, problem
from support.processes import launch
from support.versions import needs

NAMES = list(agreement.SCENARIOS)
KERAS_NAMES = [name for name in NAMES if "accumulation" not in name]
FSDP2_ON_CPU = needs("torch", "2.7", "FSDP2 needs a GPU before it")


@pytest.fixture(scope="module")
def torch_ranks(tmp_path_factory):
    return launch("torch_worker.py", tmp_path_factory.mktemp("torch"))


@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp2", marks=FSDP2_ON_CPU)])
class TestPyTorch:
    @pytest.mark.parametrize("name", NAMES)
    def test_trainer(self, torch_ranks, engine, name):
        agreement.check(name, [rank[f"trainer {engine} {name}"] for rank in torch_ranks])

    @pytest.mark.parametrize("name", ["skip", "default rule", "stall", "sam first", "sam second"])
    def test_grad_scaler(self, torch_ranks, engine, name):
        agreement.check(name, [rank[f"scaler {engine} {name}"] for rank in torch_ranks])

    def test_norms_are_global_and_cost_one_scalar_a_pass(self, torch_ranks, engine):
        plain, sam = (torch_ranks[1][f"{kind} {engine}"] for kind in ("deep", "deep sam"))
        assert max(plain["error"], sam["error"]) < 1e-6
        assert (plain["scalars"], sam["scalars"]) == (1, 2)
        assert plain["syncs"] == (engine == "ddp")

    def test_full_range_before_or_after_wrapping(self, torch_ranks, engine):
        for error, float16_share in torch_ranks[0][f"rescaled {engine}"]:
            assert error < 0.01
            assert float16_share == 1

    def test_full_range_on_a_frozen_float16_base(self, torch_ranks, engine):
        assert torch_ranks[0][f"frozen {engine}"] < 0.01

    def test_a_mean_over_tokens_is_taken_over_all_ranks(self, torch_ranks, engine):
        assert max(rank[f"tokens {engine}"] for rank in torch_ranks) < 1e-3


@pytest.mark.costly
@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp2", marks=FSDP2_ON_CPU)])
class TestTroubleOnOneRank:
    def test_all_ranks_skip_a_nan_input(self, engine, tmp_path):
        first, second = launch("one_rank_worker.py", tmp_path, engine, "NaN input", timeout=90)
        assert first == second
        assert first["applied"] == [True, False, True]
        assert first["error"] < 0.01

    def test_all_ranks_go_on_alike_if_float32_does_not_fit(self, engine, tmp_path):
        first, second = launch("one_rank_worker.py", tmp_path, engine, "no memory", timeout=90)
        assert first == second
        assert first["applied"][0] is first["applied"][2] is True
        assert first["error"] < 0.01


def test_ranks_with_uneven_inputs_finish_in_the_same_state(torch_ranks):
    first, second = (rank["uneven"] for rank in torch_ranks)
    assert first == second
    assert first[:3] == [128, 3, 1]


@needs("torch", "2.13", "an older release may hide its collectives from function modes")
def test_a_collective_in_a_rescaled_module_fills_a_float16_buffer(torch_ranks):
    assert [rank["collective"] for rank in torch_ranks] == [[1, 2], [1, 2]]


def test_a_pytorch_rank_without_gradients_votes_and_follows(torch_ranks):
    assert [rank["no gradients"] for rank in torch_ranks] == [[128, 1, 1], [128, 1, 0]]


@pytest.mark.slow
def test_transformers_and_lightning_heal_on_two_ranks(tmp_path):
    first, second = launch("loops_worker.py", tmp_path)
    assert first == second
    assert [result["steps"] for result in first.values()] == [[2, 1, 0]] * 2
    assert all(0 < result["error"] < 0.01 for result in first.values())


@pytest.fixture(scope="module")
def jax_ranks(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # With a persistent cache, several processes of JAX 0.12 hang on a CPU, without halfstep too.
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return launch("jax_worker.py", tmp_path_factory.mktemp("jax"), str(port), **settings)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.costly
def test_jax_processes(jax_ranks, name):
    agreement.check(name, [rank[name] for rank in jax_ranks])
    assert jax_ranks[1][name]["compilations"] == 1 + (name == "heal")


@pytest.mark.keras
@pytest.mark.backends("torch")
@needs("keras", "3.16", "keras.distribution has no PyTorch backend before it")
@pytest.mark.costly
class TestKerasOnPyTorch:
    @pytest.fixture(scope="class")
    def ranks(self, tmp_path_factory):
        return launch("keras_worker.py", tmp_path_factory.mktemp("keras"))

    @pytest.mark.parametrize("kind", ["data", "model"])
    @pytest.mark.parametrize("name", KERAS_NAMES)
    def test_fit(self, ranks, kind, name):
        agreement.check(name, [rank[f"{kind} {name}"] for rank in ranks])

    @pytest.mark.parametrize("kind", ["data", "model"])
    def test_full_range(self, ranks, kind):
        for rank in ranks:
            problem.assert_moved_like(rank[f"{kind} full_range"], problem.train([problem.large()]))

    @pytest.mark.parametrize("kind", ["data", "model"])
    def test_all_ranks_heal_an_evaluation(self, ranks, kind):
        loss, repaired_layers = ranks[0][f"{kind} evaluation"]
        assert math.isfinite(loss)
        assert repaired_layers > 0
        assert ranks[1][f"{kind} evaluation"] == [loss, repaired_layers]

    def test_training_heals_after_one_rank_has_healed_a_prediction_alone(self, ranks):
        for rank in ranks:
            problem.assert_moved_like(rank["healed alone"], problem.train([problem.large()]))


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.keras
@pytest.mark.backends("tensorflow")
class TestMirroredStrategy:
    @pytest.fixture(scope="class")
    def results(self, tmp_path_factory):
        return launch("keras_worker.py", tmp_path_factory.mktemp("keras"), ranks=1)[0]

    @pytest.mark.parametrize("name", ["skip", "default rule", "stall"])
    def test_fit(self, results, name):
        agreement.check(name, [results[name]])
        assert results[f"{name} copies"]

    def test_full_range(self, results):
        problem.assert_moved_like(results["full_range"], problem.train([problem.large()]))

    def test_statistics_and_metrics_stay_clean(self, results):
        history, expected = results["histories"]
        assert history == expected | {"skipped_steps": [1]}
        assert history["loss_scale"] == [512]
        assert results["statistics"][0] == results["statistics"][1]
        assert results["statistics copies"]

    def test_retries_are_refused_with_the_reason(self, results):
        assert "tf.distribute" in results["refusal"]
