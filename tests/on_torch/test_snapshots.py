"""What is put back for a pass to run again, and what a replay makes of the gaps between passes."""

import collections
import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from halfstep.torch._attributes import AttributeSnapshot
from halfstep.torch._copies import MutationCache
from halfstep.torch._moments import Moment, Scope, bookmark_batch


class Meter:
    def __init__(self):
        self.total = 0.0
        self.values = []

    def __eq__(self, other):
        return vars(self) == vars(other)


class Holder:
    def __init__(self):
        self.count = 0
        self.items = [1, 2, 3]
        self.seen = {1}
        self.window = collections.deque([1, 2], maxlen=2)
        self.counter = collections.Counter(a=1)
        self.metrics = {"train": collections.defaultdict(list, loss=[0.5]), "eval": {}}
        self.meter = Meter()
        self.history = list(range(5000))
        self.table = dict.fromkeys(range(5000))


CHANGES = [
    "holder.count += 1",
    "holder.new = 1",
    "holder.items.append(4)",
    "holder.items.pop(0)",
    "holder.items = []",
    "holder.seen.add(2)",
    "holder.window.append(3)",
    "holder.counter.update('ab')",
    "holder.metrics['train']['loss'].append(0.25)",
    "holder.metrics['train']['accuracy'].append(1.0)",
    "holder.metrics.pop('train')",
    "holder.meter.total += 1; holder.meter.values.append(1)",
    "holder.history.append(-1)",
    "holder.table[-1] = 1",
    "del holder.count",
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_taken_back_in_the_same_objects_and_can_be_made_again(change):
    holder = Holder()
    objects = dict(vars(holder))
    before = AttributeSnapshot([holder])
    exec(change)
    changed = copy.deepcopy(vars(holder))
    edits = before.edits_until(AttributeSnapshot([holder]))

    before.restore()
    assert vars(holder) == vars(Holder()) != changed
    assert all(getattr(holder, name) is value for name, value in objects.items())
    assert list(holder.metrics) == ["train", "eval"]

    for edit in edits:
        edit()
    assert vars(holder) == changed


def test_only_what_a_large_container_gained_between_two_snapshots_is_added_again():
    holder = Holder()
    before = AttributeSnapshot([holder])
    holder.history.append("between")
    holder.table["between"] = 1
    after = AttributeSnapshot([holder])
    holder.history.append("later")
    holder.table["later"] = 1

    edits = before.edits_until(after)
    before.restore()
    for edit in edits:
        edit()
    assert holder.history[5000:] == list(holder.table)[5000:] == ["between"]


def test_a_large_container_is_never_read():
    class Unreadable(list):
        def __iter__(self):
            raise AssertionError("It was read.")

    holder = Holder()
    holder.examples = Unreadable(range(5000))
    snapshot = AttributeSnapshot([holder])
    holder.examples.append(0)
    snapshot.restore()
    assert len(holder.examples) == 5000


def test_an_object_that_holds_more_than_data_is_left_alone():
    holder = Holder()
    holder.meter.lock = threading.Lock()
    snapshot = AttributeSnapshot([holder])
    holder.meter.total = 1.0
    snapshot.restore()
    assert holder.meter.total == 1.0


def test_a_moment_rewinds_the_generators_that_a_module_holds():
    model = nn.Linear(1, 1)
    model.generators = {"torch": torch.Generator(), "others": [random.Random(0)]}
    model.numpy = np.random.default_rng(0)

    def draws():
        return [
            torch.rand((), generator=model.generators["torch"]).item(),
            model.generators["others"][0].random(),
            model.numpy.random(),
            torch.rand(()).item(),
            random.random(),
            np.random.rand(),
        ]

    moment = Moment(Scope(model, [], MutationCache()))
    first = draws()
    assert not set(draws()) & set(first)
    moment.restore()
    assert draws() == first


@pytest.mark.parametrize("rows", [4, 2**16], ids=["small", "large"])
def test_a_batch_gets_back_its_keys_its_order_its_values_and_its_shapes(rows):
    x = torch.ones(rows, 1)
    batch = {"x": x, "y": np.ones(rows), "names": ["a"]}
    restore = bookmark_batch(batch)
    batch.pop("x").mul_(2).squeeze_()
    batch["y"] *= 2
    batch["names"].clear()
    restore()
    assert list(batch) == ["x", "y", "names"]
    assert batch["x"] is x
    assert torch.equal(x, torch.ones(rows, 1))
    assert (batch["y"] == 1).all()
    assert batch["names"] == ["a"]
