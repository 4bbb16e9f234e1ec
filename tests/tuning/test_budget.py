"""How a run shares its budget, with kernels and a clock that are made up."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tuner.tuning import allocation
from tuner.tuning.allocation import Allocation
from tuner.tuning.jobs import Budget

TRIAL, PLAY_OFF = 0.25, 1.0


class Kernel:
    held_bytes = 0

    def __init__(self, clock, seconds, space=9999):
        self.clock, self.best_seconds, self.space, self.trials = clock, seconds, space, 0
        self.task = SimpleNamespace(name="kernel")

    is_done = property(lambda self: self.trials >= self.space)
    saving_rate = property(lambda self: self.best_seconds / (1 + self.trials) ** 1.5)

    def closing_seconds(self, playing):
        return PLAY_OFF * (self.trials > 1)

    def step(self, most, seconds_left):
        self.trials += 1
        self.clock.now += TRIAL

    def close(self, playing, seconds_left):
        self.clock.now += self.closing_seconds(playing)
        return self.trials


@pytest.fixture
def share(monkeypatch):
    def run(kernels, trials=None, seconds=None):
        budget = Budget(trials, seconds, 0)
        clock = SimpleNamespace(now=budget.started)
        monkeypatch.setattr(allocation, "time", SimpleNamespace(monotonic=lambda: clock.now))
        bench = SimpleNamespace(width=1, turn=lambda deadline: nullcontext())
        counts = Allocation([Kernel(clock, *each) for each in kernels], bench, budget, lambda _: None).run()
        return counts, clock.now - budget.started

    return run


def test_trials_go_where_the_saving_is_largest(share):
    (small, large, medium), _ = share([(1e-6,), (1e-2,), (1e-3,)], trials=200)
    assert 0 < small < medium < large
    assert small + medium + large == 200


def test_a_spent_space_leaves_its_share_to_the_others(share):
    assert share([(1.0, 3), (1e-6,)], trials=50)[0] == [3, 47]
    counts, seconds = share([(1.0, 3), (1.0, 12)], seconds=100)
    assert (counts, seconds) == ([3, 12], pytest.approx(15 * TRIAL + 2 * PLAY_OFF))


@pytest.mark.parametrize(("kernels", "seconds"), [(1, 5), (3, 10), (14, 12), (14, 60), (100, 5)])
def test_seconds_hold_with_the_play_offs_included(share, kernels, seconds):
    counts, taken = share([(1e-3,)] * kernels, seconds=seconds)
    assert seconds - 2 * TRIAL <= taken <= seconds + PLAY_OFF + TRIAL
    assert min(counts) >= (kernels * TRIAL < seconds)
