import math
import statistics

import numpy as np
import pytest

from tuner.search.domains import SpaceDomain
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


def test_trials_whose_default_is_of_another_algorithm_are_passed_over():
    domain, usual = SpaceDomain(Space(knobs)), prior((2, 4, 64, 8), lambda config: [1.0])
    other = usual._replace(default={"algorithm": "elsewhere", "tile": 4})
    assert [len(CostModel(domain.knobs, domain.default, each)) for each in ([other], [other, usual])] == [0, 1]


@pytest.mark.parametrize("sampler", ["model", "random", "tpe"])
def test_earlier_trials_are_not_repeated_and_a_failure_is_for_good(sampler):
    domain = SpaceDomain(Space(lambda pick: pick("a", (1, 2, 4, 8), 1, lambda a: a != 8)))
    measured = [({"a": 1}, math.inf), ({"a": 1}, 0.1), ({"a": 2}, 0.5), ({"a": 3}, 0.01), ({"a": 8}, 0.01)]
    search = Search(domain, 0, sampler, measured)
    assert run(search, 9, lambda config: 1.0) == [{"a": 4}]
    assert search.leaders(9) == [({"a": 2}, 0.5), ({"a": 4}, 1.0)]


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
