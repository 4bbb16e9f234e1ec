"""How a run shares its budget, with kernels and a clock that are made up."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tuner.tuning import allocation
from tuner.tuning.allocation import Allocation
from tuner.tuning.terms import Budget

TRIAL, PLAY_OFF = 0.25, 1.0


class Kernel:
    """`seconds` is its share of a program's time, and `earlier` the number of trials that other runs have made."""

    has_hint = False
    held_bytes = opening_seconds = 0
    trial_seconds, best, result = TRIAL, ({}, 1.0), None

    def __init__(self, clock, seconds, space=9999, earlier=0, is_assured=True):
        self.clock, self.space, self.earlier, self.is_assured, self.trials = clock, space, earlier, is_assured, 0
        self.best_seconds = self.program_seconds = seconds
        self.task, self.shares, self.schedule = SimpleNamespace(name="kernel"), {}, SimpleNamespace(algorithms=[""])
        self.job = SimpleNamespace(workload=SimpleNamespace(key=id(self), multiply_adds=0))

    is_done = property(lambda self: self.trials >= self.space)
    all_trials = property(lambda self: self.earlier + self.trials)
    is_checked = property(lambda self: self.all_trials > 0)
    expected_improvement = property(lambda self: 1 / (1 + self.all_trials) ** 1.5)

    def closing_seconds(self, playing):
        return PLAY_OFF * (self.trials > 1)

    def step(self, most, seconds, deadline):
        self.trials += 1
        self.clock.now += TRIAL

    def close(self, playing, seconds_left):
        self.clock.now += self.closing_seconds(playing)
        self.result = "closed"


@pytest.fixture
def share(monkeypatch):
    def run(kernels, trials=None, seconds=None):
        budget = Budget(trials, seconds, 0)
        clock = SimpleNamespace(now=budget.started)
        monkeypatch.setattr(allocation, "time", SimpleNamespace(monotonic=lambda: clock.now))
        bench = SimpleNamespace(width=1, turn=lambda deadline: nullcontext())
        kernels = [Kernel(clock, *each) for each in kernels]
        program = Mock(is_whole=False, is_profiled=False, is_alternative=False)
        program.lowered.jobs = [kernel.job for kernel in kernels]
        program.kernels.return_value = {id(kernel): kernel for kernel in kernels}
        Allocation([program], bench, budget, lambda _: None).run()
        return [kernel.trials for kernel in kernels], clock.now - budget.started

    return run


def test_a_models_kernels_are_opened_by_their_time_and_a_later_run_moves_on(share):
    times = [1e-6] * 20 + [1e-3, 3e-3]
    first, _ = share([(each, 9999, 0, False) for each in times], seconds=3)
    assert first == [0] * 21 + [8]
    second, _ = share([(each, 9999, done, False) for each, done in zip(times, first, strict=True)], seconds=3)
    assert second == [0] * 20 + [8, 0]


def test_a_budget_in_trials_keeps_one_for_each_kernel(share):
    assert share([(each, 9999, 0, False) for each in (1e-6, 1e-2, 1e-6)], trials=10)[0] == [1, 8, 1]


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
