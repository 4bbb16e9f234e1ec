"""Times quantised models beside ONNX Runtime on the same files, and beside our own float32 originals."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from decoders import Feed, Run, on_onnxruntime
from quantised_models import EIGHT_BIT, FOUR_BIT, Quantised
from timing import log, race, table

import tuner
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds


def deviation(run: Run, original: Run, feeds: list[Feed]) -> float:
    """The root mean square error of the first result, relative to that of the float model."""
    found, expected = (np.stack([next(iter(each(feed).values())) for feed in feeds]) for each in (run, original))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def row(model: Quantised, options: argparse.Namespace, db: str) -> list[str]:
    feed, threads = model.feeds[0], resolve("cpu", options.threads).threads

    def compiled(path: Path, seconds: float) -> Run:
        if seconds:
            tuner.tune(path, *feed.values(), seconds=seconds, seed=0, db=db, threads=threads)
        return tuner.compile(path, *feed.values(), db=db, threads=threads).run

    runs = {"default": compiled(model.path, 0), "tuned": compiled(model.path, options.seconds)}
    runs |= {"peer": on_onnxruntime(model.path, threads), "float": compiled(model.original, options.seconds / 2)}
    errors = [deviation(runs[name], runs["float"], model.feeds) for name in ("tuned", "peer")]
    default, tuned, peer, wide = race({name: partial(run, feed) for name, run in runs.items()}, options.rounds).values()
    ratios = f"{peer / tuned:.2f}", f"{wide / tuned:.2f}"
    return [*map(format_seconds, (default, tuned, peer)), *ratios, *(f"{error:.3f}" for error in errors)]


def print_table(models: Mapping[str, Callable[[], Quantised]], options: argparse.Namespace) -> None:
    lines = []
    for name in filter(options.only.__contains__, models):
        with tempfile.TemporaryDirectory() as folder:
            lines.append([name, *row(models[name](), options, f"{folder}/records.db")])
        log("  ".join(lines[-1]))
    if lines:
        means = [f"**{statistics.geometric_mean(float(line[n]) for line in lines):.2f}**" for n in (4, 5)]
        head = [
            "Model",
            "Default",
            "Tuned",
            "ONNX Runtime",
            "Against it",
            "Against our float32",
            "Our error",
            "Its error",
        ]
        table(head, [*lines, ["**Geometric mean**", "", "", "", *means, "", ""]])


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*EIGHT_BIT, *FOUR_BIT]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="MODEL", help=", ".join(names))
    parser.add_argument("--seconds", type=float, default=40, help="of tuning for each model; its original gets half")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    print(f"{backend_for(resolve('cpu', options.threads)).device}\n")
    for models in (EIGHT_BIT, FOUR_BIT):
        print_table(models, options)


if __name__ == "__main__":
    main()
