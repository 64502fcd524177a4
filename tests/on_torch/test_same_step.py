"""A step that is run again is the same step: random runs that fail, beside float32."""

import pytest
import torch
from support import messages, random_runs

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.costly) for seed in range(12, 48))]
LOOPS = [random_runs.in_plain_pytorch, random_runs.in_transformers, random_runs.in_lightning]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("train", LOOPS)
def test_a_run_that_fails_has_float32s_updates_hook_calls_and_draws(train, seed, tmp_path):
    case = random_runs.draw_case(seed)
    print(case)
    full = train(case, tmp_path)
    with messages.recorded() as caught:
        half = train(case, tmp_path, random_runs.FAILURES[case.failure])

    assert (half.status.applied_steps, half.status.skipped_steps) == (random_runs.STEPS, 0)
    if case.failure == "gradients overflow":
        assert half.status.retried_steps > 0
        assert not messages.of_steps(caught)
    else:
        assert half.status.healed_steps > 0
        assert messages.of_steps(caught)

    assert half.events == full.events
    assert half.model.passes == full.model.passes
    assert half.model.drawn.tolist() == full.model.drawn.tolist()
    assert half.model.rows_seen == full.model.rows_seen
    assert half.model.hook_calls == full.model.hook_calls
    statistics = dict(half.model.norm.named_buffers())
    expected = dict(full.model.norm.named_buffers())
    torch.testing.assert_close(statistics, expected, rtol=5e-3, atol=1e-3)

    errors = (half.updates() - full.updates()).norm(dim=1) / full.updates().norm(dim=1)
    assert errors.max() < 0.02
    assert half.hooks_in_passes == full.hooks_in_passes
