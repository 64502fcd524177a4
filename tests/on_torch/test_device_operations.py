"""Where the host is the limit, a step costs what it launches."""

import collections

import pytest
from support import device_operations

from halfstep import Adaptive, Backoff

MOST_ADDED = 40


@pytest.mark.parametrize("layers", [2, 20])
@pytest.mark.parametrize(
    "options",
    [{"rule": Adaptive(256)}, {"rule": Backoff(256)}, {"rule": Adaptive(256), "heal": True}],
    ids=["adaptive", "backoff", "heal"],
)
def test_the_trainer_adds_few_operations_to_a_clean_fused_step(options, layers):
    unguarded = collections.Counter(device_operations.of_a_loop(layers=layers))
    guarded = collections.Counter(device_operations.of_the_trainer(layers, **options))
    assert guarded["_fused_adam_"] == unguarded["_fused_adam_"] == 1
    assert guarded.total() - unguarded.total() <= MOST_ADDED, guarded - unguarded
