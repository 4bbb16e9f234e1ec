"""Replays our own spaces, from scripts/search/measure_spaces.py, through the search that `tune` runs.

Also scores the cost model on each workload, after training it on all the others.
"""

import argparse
import multiprocessing
from functools import cache
from pathlib import Path

import numpy as np
from measure_spaces import IN_DEPTH, schedules
from replay import at_marks, print_table, read_space

from tuner.database.choosing.nearness import carry_over, distance
from tuner.database.records import Task
from tuner.search.domains import Drawn, ListDomain, SpaceDomain
from tuner.search.knobs import Knobs, Matrix, Points
from tuner.search.model import CostModel, PriorTrials
from tuner.search.study import Search
from tuner.tuning.kernels.experience import HINTS, prior_from

_TRIALS = 50
_RECORDS = 100
_NOISE = 1.05
"""Times that differ by less are ties: about the median of the noise that measure_spaces.py prints."""


class MeasuredDomain(ListDomain):
    """The configs of a space that have been measured, with their features."""

    def __init__(self, prior: PriorTrials, knobs: Knobs) -> None:
        points = knobs.points(prior.configs)
        super().__init__(knobs, points)
        self.default = prior.default
        self.places = {key: place for place, key in enumerate(knobs.keys(points).tolist())}
        self.costs, self.features = np.array(prior.costs), np.array(prior.features, np.float32)
        self.everything = Drawn(points, self.features)

    def describe(self, points: Points) -> Matrix:
        return self.features[[self.places[key] for key in self.knobs.keys(points).tolist()]]


@cache
def prior(folder: Path, name: str, count: int | None = None) -> PriorTrials:
    """A file's first row is the default, and the rest are in random order."""
    return prior_from(schedules()[name], read_space(folder / f"{name}.csv.gz")[:count])


@cache
def domain(folder: Path, name: str) -> MeasuredDomain:
    return MeasuredDomain(prior(folder, name), SpaceDomain(schedules()[name].space).knobs)


def others(folder: Path, name: str) -> list[str]:
    """The other workloads of its template, nearest first."""
    tasks = {other: Task.of(schedule) for other, schedule in schedules().items()}
    found = [other for other in tasks if other != name and (folder / f"{other}.csv.gz").exists()]
    return sorted(
        (o for o in found if tasks[o].template == tasks[name].template), key=lambda o: distance(tasks[name], tasks[o])
    )


def search(folder: Path, name: str, sampler: str, taught: bool, from_default: bool, seed: int) -> np.ndarray:
    here, space = domain(folder, name), schedules()[name].space
    records = {other: prior(folder, other, _RECORDS) for other in others(folder, name) if taught}
    winners = [carry_over(r.configs[np.argmin(r.costs)], schedules()[other], space) for other, r in records.items()]
    hints = [config for config in winners[: 3 * HINTS] if config != space.default][:HINTS]
    hints = [here.knobs.config(here.nearest(point)) for point in here.knobs.points(hints)]
    # Without the default, it is neither tried first nor there to be found.
    costs = here.costs if from_default else np.append(np.inf, here.costs[1:])
    found = Search(here, seed, sampler, [(space.default, costs[0])] * from_default, hints, list(records.values()))
    taken = [costs[0]] * from_default
    while len(taken) < _TRIALS and (proposal := found.ask()):
        taken.append(costs[here.places[here.knobs.key(proposal.point)]])
        found.tell(proposal, taken[-1])
    return costs.min() / np.minimum.accumulate(taken)


def left_out(folder: Path, name: str) -> tuple[float, float]:
    """The share of untied pairs that the model orders rightly, and the best of its top five against the optimum."""
    here = domain(folder, name)
    model = CostModel(here.knobs, here.default, [prior(folder, other, _RECORDS) for other in others(folder, name)])
    speeds, costs = model.predict(*here.everything)[1:, 0], here.costs[1:]  # the default would be an easy pick
    faster = _NOISE * costs[:, None] < costs
    ordered = (speeds[:, None] > speeds)[faster].mean() if faster.any() else np.nan
    return ordered, costs.min() / costs[np.argsort(-speeds)[:5]].min()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    folder, seeds = options.folder, range(options.seeds)
    ways = {
        "With other shapes' records": ("model", True, True),
        "With no records": ("model", False, True),
        "Random": ("random", False, True),
        "With other shapes' records, the default left out": ("model", True, False),
        "With no records, the default left out": ("model", False, False),
        "Random, the default left out": ("random", False, False),
    }
    names = [name for name in schedules() if (folder / f"{name}.csv.gz").exists()]
    if not set(IN_DEPTH) <= set(names):
        parser.error(f"{folder} lacks some spaces; run scripts/search/measure_spaces.py on it first")
    with multiprocessing.get_context("fork").Pool() as pool:
        rows, marks = [], (1, 10, 20, 50)
        for label, way in ways.items():
            scores = np.array(pool.starmap(search, [(folder, name, *way, seed) for name in IN_DEPTH for seed in seeds]))
            by_space = scores.reshape(len(IN_DEPTH), -1, _TRIALS)
            rows.append([label, *at_marks(scores, marks), *(" / ".join(at_marks(each, (10, 50))) for each in by_space)])
        print_table(["Trials", *map(str, marks), *IN_DEPTH], rows)
        found = dict(zip(names, pool.starmap(left_out, [(folder, name) for name in names]), strict=True))
    rows = {name: found[name] for name in IN_DEPTH}
    rows["Mean of those four"] = np.mean(list(rows.values()), axis=0)
    rows[f"Mean of all {len(found)} workloads"] = np.nanmean(list(found.values()), axis=0)
    head = ["Left out of training", "Pairs in the right order", "Best of the top 5"]
    print_table(head, [[name, f"{pairs:.1%}", f"{top:.3f}"] for name, (pairs, top) in rows.items()])


if __name__ == "__main__":
    main()
