import math
import statistics

from tuner.search.study import Search
from tuner.templates.space import Space

POWERS = (1, 2, 4, 8, 16, 32, 64, 128)


def knobs(pick):
    for name in "abcd":
        pick(name, POWERS, 1)
    pick("kind", ("x", "y", "z"), "x")


def cost(config):
    """A bowl with its bottom at 1, and a region that fails."""
    if config["kind"] == "y":
        return None
    distance = sum(abs(math.log2(config[name] / best)) for name, best in zip("abcd", (16, 4, 64, 8), strict=True))
    return (1 + 0.2 * distance) * (1.5 if config["kind"] == "x" else 1)


def test_the_model_beats_random_sampling_and_repeats_nothing():
    space, guided, blind = Space(knobs), [], []
    for seed in range(5):
        search, seen = Search(space, [], seed), []
        for _ in range(60):
            seen.append(search.ask())
            search.tell(cost(seen[-1]))
        assert seen[0] == space.default
        assert len({str(sorted(config.items())) for config in seen}) == 60
        guided.append(search.ranking()[0][1])
        blind.append(min(cost(space.sample(100 * seed + turn)) or math.inf for turn in range(60)))
    assert statistics.mean(guided) < 0.8 * statistics.mean(blind)


def test_history_is_not_searched_again_and_a_failure_is_for_good():
    space = Space(lambda pick: pick("a", (1, 2, 4), 1))
    search = Search(space, [({"a": 1}, None), ({"a": 1}, 0.1), ({"a": 2}, 0.5), ({"a": 3}, 0.01)], 0)
    assert search.ask() == {"a": 4}
    search.tell(1.0)
    assert search.ask() is None
    assert search.ranking() == [({"a": 2}, 0.5), ({"a": 4}, 1.0), ({"a": 1}, math.inf)]
