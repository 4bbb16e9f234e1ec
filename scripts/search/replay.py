"""Replays exhaustive tuning runs through `tuner.minimize`, beside the baselines, and plots the curves.

A score is the optimum's time over the best time found so far: the mean over seeds, then over spaces. A file is
KERNEL.DEVICE.csv.gz, with a column for each knob and then `ms`, which is empty for a failure.
"""

import argparse
import csv
import gzip
import math
import multiprocessing
import random
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

import tuner
from tuner.search.settings import Sampler

Trials = list[tuple[dict, float]]

_HISTORY = 200
_MARKS = (10, 20, 50, 100, 200)
_WAYS = {
    "model": "Ours",
    "searched": "Ours, with other devices' searches",
    "sampled": "Ours, with other devices' random samples",
    "bayes_opt": "Kernel Tuner's Bayesian optimisation",
    "dual_annealing": "Kernel Tuner's dual annealing",
    "simulated_annealing": "Kernel Tuner's simulated annealing",
    "tpe": "Optuna's TPE",
    "random": "Random",
}
_COLOURS = "#1f6fb2", "#1b8a5a", "#7cc3a0", "#8e44ad", "#c39bd3", "#c0392b", "#d9822b", "#777777"


class Replayed(NamedTuple):
    trials: Trials
    scores: np.ndarray  # after each trial
    seconds: np.ndarray  # that the search itself took before each


def _value(text: str) -> int | bool | str:
    return int(text) if text.isdecimal() else {"True": True, "False": False}.get(text, text)


@cache
def read_space(path: Path) -> Trials:
    with gzip.open(path, "rt", newline="") as file:
        (*knobs, _), *rows = csv.reader(file)
    configs = ({knob: _value(text) for knob, text in zip(knobs, row, strict=False) if text} for row in rows)
    return [(config, float(row[-1] or math.inf) / 1e3) for config, row in zip(configs, rows, strict=True)]


def replay(space: Trials, trials: int, seed: int, sampler: str = "model", history: tuple[Trials, ...] = ()) -> Replayed:
    times = {tuple(config.values()): seconds for config, seconds in space}
    tried, clock = [], [time.perf_counter()]

    def cost(config: dict) -> float:
        clock.append(time.perf_counter())
        tried.append((config, times[tuple(config.values())]))
        return tried[-1][1]

    if sampler in get_args(Sampler):
        configs = [config for config, _ in space]
        tuner.minimize(cost, configs, trials=trials, seed=seed, history=history, sampler=sampler)
    else:
        from kernel_tuner_peer import tried_by

        tried = tried_by(sampler, space, trials, seed)
    best = np.minimum.accumulate([seconds for _, seconds in tried])
    return Replayed(tried, min(times.values()) / np.pad(best, (0, trials - len(best)), "edge"), np.diff(clock))


def _replay_file(path: Path, *arguments: object) -> Replayed:
    return replay(read_space(path), *arguments)


def replay_all(paths: list[Path], ways: list[str], seeds: int) -> dict[str, list[list[Replayed]]]:
    """By way, space and seed. A history is 200 trials on each other device that ran the same kernel."""
    runs: dict[str, list[list[Replayed]]] = {}

    def history(way: str, path: Path, seed: int) -> tuple[Trials, ...]:
        others = [
            n for n, other in enumerate(paths) if other != path and other.name.split(".")[0] == path.name.split(".")[0]
        ]
        if way == "searched":
            return tuple(runs["model"][n][(seed + 1 + n) % seeds].trials for n in others)
        spaces = [read_space(paths[n]) for n in others]
        return tuple(
            random.Random(f"{seed} {n}").sample(space, min(_HISTORY, len(space))) for n, space in enumerate(spaces)
        )

    with multiprocessing.get_context("spawn").Pool() as pool:
        for way in ways:
            jobs = [
                (path, 50, seed, "model", history(way, path, seed))
                if way in ("searched", "sampled")
                else (path, _HISTORY, seed, way)
                for path in paths
                for seed in range(seeds)
            ]
            done = pool.starmap(_replay_file, jobs, chunksize=2)
            runs[way] = [done[first : first + seeds] for first in range(0, len(done), seeds)]
    return runs


def print_table(head: list[str], rows: list[list[str]]) -> None:
    for cells in (head, ["---", *["--:"] * (len(head) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def at_marks(scores: np.ndarray, marks: tuple[int, ...] = _MARKS) -> list[str]:
    return [f"{scores[..., n - 1].mean():.3f}" if n <= scores.shape[-1] else "-" for n in marks]


def plot(scores: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    colours = dict(zip(_WAYS, _COLOURS, strict=True))
    for way, curves in scores.items():
        axes.plot(np.arange(curves.shape[-1]) + 1, curves.mean((0, 1)), color=colours[way], label=_WAYS[way])
    axes.set(xlabel="Trials", ylabel="Share of the optimum's speed", xlim=(0, _HISTORY), ylim=(0.6, 1.005))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parents[3] / "shared" / "replay")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--without", nargs="+", default=[], choices=list(_WAYS)[1:], help="ways to skip")
    parser.add_argument("--chart", type=Path, default=Path("replay.png"))
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.csv.gz"))
    if not paths or options.seeds < 1:
        parser.error(f"{options.folder} holds no .csv.gz file" if not paths else "--seeds must be at least 1")

    runs = replay_all(paths, [way for way in _WAYS if way not in options.without], options.seeds)
    scores = {way: np.array([[run.scores for run in space] for space in spaces]) for way, spaces in runs.items()}
    print_table(["Trials", *map(str, _MARKS)], [[_WAYS[way], *at_marks(each)] for way, each in scores.items()])
    by_space = [[path.name[:-7], *at_marks(each)] for path, each in zip(paths, scores["model"], strict=True)]
    print_table(["Ours, by space", *map(str, _MARKS)], by_space)
    plot(scores, options.chart)

    largest = max(map(read_space, paths), key=len)
    replay(largest, 1, 0)  # loads the libraries
    seconds = replay(largest, 2000, 0).seconds
    spans = [(first, end) for first, end in ((0, 50), (50, 200), (200, 1000), (1000, 2000)) if first < len(seconds)]
    print_table(
        ["Trials", *(f"{first + 1} to {end}" for first, end in spans)],
        [["The search's own time, a trial", *(f"{1e3 * seconds[first:end].mean():.1f} ms" for first, end in spans)]],
    )


if __name__ == "__main__":
    main()
