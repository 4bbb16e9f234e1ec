"""Tunes models of the zoo for their first inputs' shapes, then times each beside its default and the peers."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

from decoders import on_onnxruntime
from timing import log, race, table
from zoo import error_of, on_openvino
from zoo_models import MODELS, Model

import tuner
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds


def speed_up(before: Callable[[], object], after: Callable[[], object], seconds: float) -> float:
    """The median ratio over pairs of calls, whose order alternates. Each timed call follows one of its own kind."""
    ratios, end = list[float](), time.perf_counter() + seconds
    while len(ratios) < 20 or time.perf_counter() < end:
        taken = {}
        for run in (before, after)[:: 1 if len(ratios) % 2 else -1]:
            run()
            start = time.perf_counter()
            run()
            taken[run] = time.perf_counter() - start
        ratios.append(taken[before] / taken[after])
    return statistics.median(ratios)


def row(model: Model, seconds: float, db: str, threads: int, rounds: int) -> list[str]:
    feed, options = model.feeds[0], {"db": db, "threads": threads}
    default = tuner.compile(model.path, *feed.values(), db=f"{db}.none", threads=threads)
    start = time.perf_counter()
    result = tuner.tune(model.path, *feed.values(), seconds=seconds, seed=0, **options)
    taken, tuned = time.perf_counter() - start, tuner.compile(model.path, *feed.values(), **options)
    peer = on_onnxruntime(model.path, threads)
    expected = peer(feed)
    assert error_of(tuned.run(feed), expected, model.unordered_axis) <= model.tolerance
    gain = speed_up(partial(default.run, feed), partial(tuned.run, feed), 5)
    runs = {"own": tuned.run, "ONNX Runtime": peer, **on_openvino(model, expected, threads)}
    own, *others = race({name: partial(run, feed) for name, run in runs.items()}, rounds).values()
    rate = sum(kernel.trials for kernel in result.kernels) / taken
    return [f"{taken:.0f} s", f"{rate:.1f}", format_seconds(own), f"{gain:.2f}", f"{min(others) / own:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=120, help="of tuning for each model")
    parser.add_argument(
        "--after", choices=MODELS, metavar="MODEL", help="tune it first; the others get a fifth as long"
    )
    parser.add_argument("--rounds", type=int, default=9, help="of timing beside the peers")
    parser.add_argument("--threads", type=int)
    options, lines = parser.parse_args(), []
    where = resolve("cpu", options.threads)
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.after, *options.only] if options.after else options.only:
            seconds = options.seconds / (5 if options.after and lines else 1)
            db = f"{folder}/{options.after or name}.db"
            lines.append([name, *row(MODELS[name](), seconds, db, where.threads, options.rounds)])
            log("  ".join(lines[-1]))
    means = [f"**{statistics.geometric_mean(float(line[n]) for line in lines):.2f}**" for n in (-2, -1)]
    print(f"{backend_for(where).device}\n")
    table(
        ["Model", "Tuning", "Trials a second", "Tuned", "Against its default", "Against the faster peer"],
        [*lines, ["**Geometric mean**", "", "", "", *means]],
    )


if __name__ == "__main__":
    main()
