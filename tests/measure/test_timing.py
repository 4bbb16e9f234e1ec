"""Timing and judging, on made-up clocks."""

import itertools
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from support import eventually
from tuner.measure.device_lock import OutOfTime, turn
from tuner.measure.timing import Heat, time_beside, time_heat
from tuner.tuning.verdict import judge, standard_error


class Drifting:
    """A kernel on a machine that gets slower with every sample."""

    def __init__(self, seconds, clock):
        self.seconds, self.clock, self.samples = seconds, clock, 0

    def sample(self):
        self.samples += 1
        return self.seconds * 1.01 ** next(self.clock)


def test_drift_cancels_and_clear_losers_are_dropped_early(monkeypatch):
    monkeypatch.setattr("tuner.measure.timing._TRIAL_SECONDS", 999)
    clock, samples = itertools.count(100), []
    for ratio in (3, 1.5, 1.1, 0.8):
        candidate = Drifting(ratio, clock)
        seconds, baseline = time_beside(candidate, Drifting(1, clock), best=1)
        assert seconds / baseline == pytest.approx(ratio, rel=0.02)
        samples.append(candidate.samples)
    assert samples == sorted(set(samples))


def test_a_play_off_is_not_decided_by_drift():
    clock = itertools.count()
    heats = [time_heat([Drifting(seconds, clock).sample for seconds in (1, 1, 1.1, 0.9)], 999) for _ in range(3)]
    verdict = judge(heats, 0, None, cores=1)
    assert verdict.winner == 3
    assert verdict.seconds[3] / verdict.seconds[0] == pytest.approx(0.9, abs=0.04)


def heats(*by_heat, crowding=1.0):
    rng = random.Random(0)
    return [Heat([[t * rng.uniform(0.99, 1.01) for t in times] for _ in range(9)], crowding) for times in by_heat]


def test_a_win_must_be_clear_and_hold_in_every_heat():
    assert judge(heats(*[(1, 0.99)] * 3), 0, None, 2).winner == 0
    assert judge(heats((1, 0.7), (1, 1.05), (1, 0.7)), 0, None, 2).winner == 0
    assert judge(heats(*[(1, 0.94, 0.9)] * 3), 0, None, 2).winner == 2
    lucky = heats(*[(1, 1.1)] * 3)
    lucky[0].rounds[0][1] = 0.1
    assert judge(lucky, 0, None, 2).winner == 0
    assert judge(heats(*[(1, 0.99)] * 3), None, None, 2).winner == 1


def test_on_crowded_cores_the_holder_keeps_its_place_against_all_but_a_rout():
    assert judge(heats(*[(1, 0.7)] * 3, crowding=1.9), 0, None, 2).winner == 0
    assert judge(heats(*[(1, 0.4)] * 3, crowding=1.9), 0, None, 2).winner == 1
    assert judge(heats(*[(1, 1.2)] * 3, crowding=1.9), 0, 1, 2).winner == 1
    assert judge(heats(*[(1, 1.2)] * 3), 0, 1, 2).winner == 0
    assert judge(heats(*[(1, 0.7)] * 3, crowding=1.9), 0, None, cores=1).winner == 1


def test_turns_never_overlap_and_no_one_is_starved():
    inside, order = [], []

    def work(name):
        while min(order.count(0), order.count(1)) < 5 and len(order) < 2000:
            with turn(None):
                inside.append(name)
                time.sleep(0.005)
                order.append(inside.pop() if len(inside) == 1 else "overlap")

    threads = [threading.Thread(target=work, args=(name,)) for name in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert "overlap" not in order
    assert min(order.count(0), order.count(1)) >= 5


def test_a_killed_process_gives_up_its_turn(tmp_path):
    code = (
        f"from tuner.measure.device_lock import turn\nwith turn(None): open({str(tmp_path / 'held')!r}, 'w'); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as holder:
        assert eventually((tmp_path / "held").exists)
        with pytest.raises(OutOfTime), turn(None, time.monotonic()):
            pass
        holder.kill()
    with turn(None, time.monotonic()):
        pass


def test_the_standard_error_is_that_of_a_median():
    ratios = np.exp(np.random.default_rng(0).normal(0.3, 0.1, 2500))
    found = standard_error([Heat([[2.0, 2 * ratio] for ratio in ratios], 1.0)])
    assert found == pytest.approx(1.253 * 0.1 / 50, 0.1)
