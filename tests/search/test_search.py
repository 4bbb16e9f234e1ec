import math
import statistics

import numpy as np
import pytest

from tuner.search.domains import SpaceDomain
from tuner.search.knobs import Absent, Knobs
from tuner.search.model import CostModel, PriorTrials, knob_shares
from tuner.search.study import Search
from tuner.templates.scheduling.space import Space

POWERS = (1, 2, 4, 8, 16, 32, 64, 128)


def knobs(pick):
    sizes = [pick(name, POWERS, 1) for name in "abcd"]
    pick("kind", ("x", "y", "z"), "x")
    for name in "efghij":  # two hundred million configs in all
        pick(name, range(5), 0)
    return sizes


def cost(config, best=(16, 4, 64, 8)):
    """A bowl with its bottom at 1, and a region that fails."""
    if config["kind"] == "y":
        return math.inf
    distance = sum(abs(math.log2(config[name] / value)) for name, value in zip("abcd", best, strict=True))
    return (1 + 0.2 * distance) * (1.5 if config["kind"] == "x" else 1)


def run(search, trials, cost=cost):
    seen = []
    while len(seen) < trials and (proposal := search.ask()):
        seen.append(proposal.config)
        search.tell(proposal, cost(proposal.config))
    assert len({str(config) for config in seen}) == len(seen)
    return seen


def mean_best(trials, *settings, seeds=5, **advice):
    searches = [Search(SpaceDomain(Space(knobs)), seed, *settings, **advice) for seed in range(seeds)]
    return statistics.mean(min(map(cost, run(search, trials))) for search in searches)


def test_a_space_too_large_to_list_is_searched_better_than_at_random():
    assert mean_best(80) < 0.8 * mean_best(80, "random")


def prior(best, describe=lambda config: ()):
    space = Space(knobs)
    configs = [space.sample(seed) for seed in range(300)]
    return PriorTrials(configs, [cost(config, best) for config in configs], list(map(describe, configs)), space.default)


@pytest.mark.slow
def test_a_related_task_helps_and_a_misleading_one_is_overruled():
    assert mean_best(10, seeds=20, priors=[prior((16, 8, 64, 8))]) < 0.8 * mean_best(10, seeds=20)
    assert mean_best(80, priors=[prior((1, 128, 1, 128))]) < 0.9 * mean_best(80, "random")


def test_features_carry_a_rule_over_to_a_task_with_other_knob_values():
    """Each task is fastest where `a` fits its cache, which only the feature shows."""

    def taught(cache):
        return prior((cache, 4, 64, 8), lambda config: [config["a"] / cache])

    domain, unseen = SpaceDomain(Space(knobs)), taught(16)
    model = CostModel(domain.knobs, domain.default, [taught(cache) for cache in (2, 4, 64, 128)])
    configs = [{**domain.default, "a": a, "b": 4, "c": 64, "d": 8, "kind": "z"} for a in POWERS]
    speeds = model.predict(domain.knobs.points(configs), np.array([[a / 16] for a in POWERS], "float32"))
    assert POWERS[speeds.argmax()] == 16
    assert set(list(knob_shares(unseen.configs, unseen.costs))[:5]) == {*"abcd", "kind"}


def test_hints_go_first():
    space = Space(knobs)
    hints = [space.sample(seed) for seed in range(3)]
    assert run(Search(SpaceDomain(space), 0, hints=hints), 3) == hints


def test_a_search_converges_only_after_a_long_time_without_progress():
    flat, falling = (Search(SpaceDomain(Space(knobs)), 0, "random") for _ in range(2))
    costs = (0.97**n for n in range(999))
    run(flat, 90, lambda config: 1.0)
    assert not flat.has_converged
    run(flat, 20, lambda config: 1.0)
    run(falling, 110, lambda config: next(costs))
    assert (flat.has_converged, falling.has_converged) == (True, False)


def test_the_cost_model_learns_from_tasks_with_other_algorithms():
    def prior(other):
        configs = [{"tile": tile, **extra} for tile in (1, 2, 4, 8) for extra in ({}, {other: 1}, {other: 2})]
        return PriorTrials(configs, [1 / config["tile"] for config in configs], [], configs[1])

    knobs = Knobs({"tile": [1, 2, 4, 8], "mine": [Absent.KNOB, 1, 2]})
    model = CostModel(knobs, {"tile": 1, "mine": 1}, [prior("theirs"), prior("others")])
    points = knobs.points([{"tile": tile, "mine": 2} for tile in (1, 2, 4, 8)])
    assert model.predict(points, np.empty((4, 0), "float32"))[:, 0].argsort().tolist() == [0, 1, 2, 3]
