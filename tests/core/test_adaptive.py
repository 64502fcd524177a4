"""What `Adaptive` has to do, on modelled float16. The contract suite runs it on the real thing."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import regimes
from support.replay import RULES, Trace, load, replay

from halfstep import Adaptive
from halfstep.core import adaptive, machine
from halfstep.core.state import HOST, Observation

GAPS = pytest.mark.parametrize("gap", [2.0**-25, 1, 2.0**11])


def noise(steps, size=1e-2, bits=0.5):
    return size * 2 ** np.random.default_rng(0).normal(0, bits, steps)


def failing(held, gap=1):
    """Which steps were skipped or starved, if tiny gradients are flushed to zero."""
    seen = np.where(np.isfinite(held), held, 0) / gap
    result = replay(Adaptive(stall_after=None), Trace(seen, held), flush_below=2.0**-22)
    return result.skipped | result.starved


@pytest.mark.parametrize("gap", [1, 2.0**11])
@pytest.mark.parametrize("headroom", [0, 10, 18])
def test_it_works_by_the_sixth_step_wherever_the_scale_lies(gap, headroom):
    for exponent in range(-20, 45):
        size = 2.0 ** (15 - headroom - exponent)
        assert not failing(np.full(6, size), gap).all(), exponent


@GAPS
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 9, 200])
def test_it_is_back_within_ten_steps_of_a_storm(gap, length):
    held = noise(400 + length + 30, 1e-6)
    held[400 : 400 + length] = np.inf
    assert failing(held, gap)[400 + length :].sum() < 10
    assert not failing(held, gap)[-20:].any()


@GAPS
@pytest.mark.parametrize(
    ("bits", "steps"), [(8, 10), (20, 10), (30, 10), (-14, 30), (-24, 30), (-36, 30)]
)
def test_it_is_back_soon_after_each_abrupt_change(gap, bits, steps):
    held = noise(2000, 1e-2 if bits > 0 else 1e2)
    held[400:800] *= 2.0**bits
    held[1200:1600] *= 2.0**bits
    bad = failing(held, gap)
    for start in (400, 1200):
        assert bad[start + steps - 1 : start + 400].sum() <= 1


@pytest.mark.parametrize("every", [7, 50, 1000])
def test_bad_batches_that_look_like_overflows_starve_few_steps(every):
    held = noise(20 * every + 4000)
    held[every - 1 :: every] = np.inf
    classic = replay(RULES["Keras"], Trace(np.where(np.isfinite(held), held, 0), held))
    assert (failing(held) & np.isfinite(held)).sum() <= classic.starved.sum() / 8


@pytest.mark.parametrize("step", range(6))
def test_a_bad_batch_during_the_first_climb_does_not_pass_for_the_ceiling(step):
    held = noise(200, 1e-12)
    held[step] = np.inf
    assert failing(held)[40:].sum() <= 1


@pytest.mark.parametrize("share", [0.1, 0.01])
def test_mostly_zero_gradients_cost_few_batches(share):
    held = noise(10_000) * (np.random.default_rng(1).random(10_000) < share)
    assert failing(held).sum() <= 4


@pytest.mark.slow
def test_the_target_on_the_reference_traces():
    ours, classic = (
        np.array(
            [
                [r.skipped.sum(), r.starved.sum()]
                for r in (replay(rule, t) for t in load("reference").values())
            ]
        )
        for rule in (RULES["halfstep"], RULES["Keras"])
    )
    assert classic.sum(0).tolist() == [134, 62_635]
    assert (ours.sum(0) <= [44, 626]).all()
    assert (ours - classic <= [5, 100]).all()


@pytest.mark.parametrize("kind", ["recurring spikes", "spikes that the norm hides", "abrupt jumps"])
def test_it_loses_fewer_batches_than_the_classic_rule_in_random_regimes(kind):
    drawn = regimes.draw(kind, seed=1, count=100, steps=4000)
    ours, classic = (regimes.play(RULES[name], drawn) for name in ("halfstep", "Keras"))
    assert (ours.skipped > classic.skipped + regimes.MANY_MORE).sum() <= 1
    assert sum(map(np.sum, ours)) < sum(map(np.sum, classic))


# The invariants, as the module numbers them.

UNBOUNDED = Adaptive(1.0, 2.0**-120, 2.0**120, None)
sizes = st.sampled_from([0.0, math.inf]) | st.integers(-40, 20).map(lambda n: 2.0**n)
histories = st.lists(
    st.tuples(sizes, st.sampled_from([1, 1, 1, 2, 3, 9, 20] * 3 + [800])), max_size=12
)


def transitions(history):
    """Each step's states and scaled norm, for gradients of those true sizes."""
    state = machine.start(UNBOUNDED)
    for size, times in history:
        for _ in range(times if size < math.inf else min(times, 3)):
            norm = size * state.scale if size * state.scale < 65504 else math.inf
            before, state = state, machine.advance(HOST, UNBOUNDED, state, Observation(norm))
            if state.scale > UNBOUNDED.min_scale:
                yield before, norm, state


@given(histories)
def test_1_and_2_the_scale_moves_by_bounded_strides(history):
    for before, norm, after in transitions(history):
        bits = math.log2(after.scale / before.scale)
        if norm < math.inf:
            assert 0 <= bits <= 8
        else:
            assert -14 <= bits <= -3 or after.scale == before.anchor < before.scale


@given(histories)
def test_3_and_4_only_overflows_that_recur_take_the_level_far_down(history):
    for before, norm, after in transitions(history):
        if norm < math.inf:
            assert not before.settled or after.level <= before.level * 1.001
        elif before.calm >= adaptive.RECENT:
            assert after.level >= min(before.level, before.top * adaptive.SAFE)
        elif before.peak and not before.strikes and not before.zeros:
            assert after.level <= before.level / 2 or max(before.settled, after.settled) > 1


@given(histories)
def test_5_zeros_and_repeated_overflows_teach_nothing(history):
    for before, norm, after in transitions(history):
        if norm == 0 or (norm == math.inf and before.strikes):
            for name in ("peak", "quiet", "level", "top", "settled"):
                assert getattr(after, name) == getattr(before, name)


# One step from a known state, for each clause that the runs above do not pin down.

STEADY = adaptive.blank_state(1.0)._replace(peak=256.0, top=2.0**15, settled=1, calm=100)
INF = math.inf


@pytest.mark.parametrize(
    ("given_state", "norm", "expected"),
    [
        pytest.param({}, 64, {"peak": 255}, id="the peak decays"),
        pytest.param({"quiet": 3}, 64, {"quiet": 2}, id="a loud step offsets a quiet one"),
        pytest.param({}, 64, {"quiet": 0}, id="loud steps are not saved up"),
        pytest.param({"quiet": 6}, 0.5, {"peak": 255}, id="a short fall keeps the peak"),
        pytest.param({"quiet": 8}, 0.5, {"peak": 64, "quiet": 8}, id="a lasting fall cuts it"),
        pytest.param({}, 64, {"level": 256 + 1 / 32}, id="the level creeps"),
        pytest.param({"settled": 0}, 1024, {"level": 1088}, id="the search starts from what works"),
        pytest.param({"settled": 0, "level": 2.0**60}, 1, {"level": 2.0**60}, id="and is bounded"),
        pytest.param({}, 2.0**16, {"top": 2.0**16}, id="the top is what has worked"),
        pytest.param({"peak": 64.0}, 64, {"scale": 2}, id="a little room doubles the scale"),
        pytest.param({"peak": 8.0}, 8, {"scale": 16}, id="more room is a jump"),
        pytest.param({"peak": 0.5}, 0.5, {"scale": 256}, id="much room is a long one"),
        pytest.param(
            {"calm": 768, "strikes": 2}, 1, {"calm": 768, "strikes": 0}, id="calm is capped"
        ),
        pytest.param({}, INF, {"scale": 1 / 8, "level": 32, "calm": 0}, id="an overflow"),
        pytest.param({"strikes": 1}, INF, {"scale": 2.0**-7}, id="a second"),
        pytest.param({"strikes": 2}, INF, {"scale": 2.0**-14}, id="a third"),
        pytest.param({"peak": 2.0**14}, INF, {"level": 128}, id="gradients outgrew the level"),
        pytest.param({"peak": 1.0}, INF, {"level": 32}, id="gradients were under it"),
        pytest.param({"level": 2.0**14}, INF, {"level": 256}, id="a margin under the top"),
        pytest.param({"peak": 0.0}, INF, {"level": 256}, id="nothing was seen yet"),
        pytest.param({"settled": 0}, INF, {"settled": 1}, id="the search ends"),
        pytest.param(
            {"anchor": 1 / 32}, INF, {"scale": 1 / 32, "patience": 16}, id="a jump is undone"
        ),
        pytest.param({"settled": 9}, INF, {"level": 256, "settled": 8}, id="an excuse"),
        pytest.param({"settled": 9, "calm": 768}, INF, {"level": 32, "settled": 1}, id="it lapses"),
        pytest.param({"level": 2.0**-12}, INF, {"level": 256, "settled": 256}, id="bad data"),
        pytest.param({"level": 16.0, "peak": 16.0}, INF, {"level": 2}, id="recurring, far down"),
        pytest.param({"level": 16.0, "peak": 16.0, "calm": 768}, INF, {"level": 8}, id="rare"),
        pytest.param({"level": 4.0, "peak": 4.0, "calm": 768}, INF, {"level": 4}, id="rare, low"),
        pytest.param({"settled": 9, "strikes": 1}, INF, {"settled": 9}, id="a run is one excuse"),
        pytest.param({"quiet": 8}, 1.999, {"peak": 255}, id="a cut never raises the peak"),
        pytest.param({}, 512, {"peak": 512, "calm": 101}, id="the peak rises at once"),
        pytest.param({"zeros": 14}, 0, {"scale": 1}, id="a few zeros"),
        pytest.param({"zeros": 15}, 0, {"scale": 256}, id="many zeros"),
        pytest.param({"zeros": 15}, 256, {"scale": 1}, id="the end of many zeros"),
        pytest.param({"peak": 0.0}, 0, {"scale": 256}, id="nothing but zeros"),
        pytest.param(
            {"zeros": 16, "anchor": 1 / 256},
            INF,
            {"patience": 128, "level": 256},
            id="a probe fails",
        ),
        pytest.param({"zeros": 16}, INF, {"patience": 16}, id="zeros, but no probe"),
        pytest.param(
            {"zeros": 2**24, "patience": 2**24, "anchor": 1 / 256},
            INF,
            {"patience": 2**24},
            id="patience ends",
        ),
    ],
)
def test_one_step(given_state, norm, expected):
    after = machine.advance(HOST, UNBOUNDED, STEADY._replace(**given_state), Observation(norm))
    assert {name: getattr(after, name) for name in expected} == expected
