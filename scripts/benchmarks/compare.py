"""Times this checkout beside another on the suites, the programs and the networks, with no tuning.

Each checkout runs in a process of its own, and the two take turns. Where its arrays lie in memory changes a kernel's
speed for as long as the process lives, so there are several pairs of processes, and the interval is over those.
"""

import argparse
import math
import multiprocessing
import pathlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

ROOT = pathlib.Path(__file__).parents[2]
Row = tuple[Any, list[Any]]
"""What to compile (an operator's name and arguments, a program's name, or a model's path), and its inputs."""


def serve(checkout: str, threads: int, connection: Connection) -> None:
    """Compiles each row that it is sent, and then times it whenever it is sent None. It uses only public names."""
    sys.path.insert(0, checkout)
    from peers import Path
    from program_rows import PROGRAMS
    from timing import burst

    import tuner

    assert pathlib.Path(tuner.__file__).is_relative_to(checkout)

    def compiled(what: Any, inputs: list[Any]) -> Path:
        program = {each.name: each.function for each in PROGRAMS}[what] if isinstance(what, str) else what
        if isinstance(what, tuple):
            program = lambda *tensors: getattr(tuner.ops, what[0])(*tensors, **what[1])  # noqa: E731
        with tempfile.TemporaryDirectory() as folder:
            run = tuner.compile(program, *inputs, target="cpu", threads=threads, db=f"{folder}/none.db")
        return Path(lambda: run(*inputs))

    while True:
        if row := connection.recv():
            path = compiled(*row)
        connection.send(burst(path))


@contextmanager
def server(checkout: pathlib.Path, threads: int) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=(str(checkout.resolve()), threads, theirs)
    )
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()


def all_rows() -> dict[str, dict[str, Row]]:
    from benchmark import make_inputs
    from networks import NETWORKS
    from program_rows import PROGRAMS

    from tuner.frontends.text.workload_file import read_workloads

    def suite(name: str) -> dict[str, Row]:
        calls = read_workloads(pathlib.Path(__file__).with_name(name))
        return {call.name: ((call.op, dict(call.arguments)), make_inputs(call)) for call in calls}

    return {
        "Resize and where": suite("workloads.toml"),
        "Programs": {each.name: (each.name, make_inputs(each)) for each in PROGRAMS},
        "Products and convolutions": suite("dense.toml"),
        "Networks": {name: make() for name, make in NETWORKS.items()},
    }


def log_ratio(pair: list[Connection], row: Row, rounds: int) -> float:
    """The median over the rounds, of the first process's time over the second's."""

    def ask(connection: Connection, request: Row | None) -> float:
        connection.send(request)
        return math.log(connection.recv())

    for connection in pair:
        ask(connection, row)
    orders = (1, -1) * rounds
    times = [[ask(connection, None) for connection in pair[::order]][::order] for order in orders[:rounds]]
    return statistics.median(first - second for first, second in times)


def interval(logs: list[float]) -> list[str]:
    from scipy import stats

    mean, reach = statistics.mean(logs), stats.sem(logs) * stats.t.ppf(0.975, len(logs) - 1)
    return [f"{math.exp(mean):.3f}", f"{math.exp(mean - reach):.3f} to {math.exp(mean + reach):.3f}"]


def main() -> None:
    from timing import log, table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=pathlib.Path, help="the root of the other checkout")
    parser.add_argument("--pairs", type=int, default=8, help="of processes")
    parser.add_argument("--rounds", type=int, default=6, help="for each row, in each pair")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", help="the names of rows")
    options = parser.parse_args()
    groups = {
        title: {name: row for name, row in rows.items() if name in (options.only or rows)}
        for title, rows in all_rows().items()
    }
    logs: dict[str, list[float]] = {name: [] for rows in groups.values() for name in rows}
    for number in range(options.pairs):
        log(f"pair {number + 1} of {options.pairs}")
        with server(ROOT, options.threads) as ours, server(options.other, options.threads) as theirs:
            for rows in groups.values():
                for name, row in rows.items():
                    logs[name].append(log_ratio([ours, theirs], row, options.rounds))
    for title, rows in groups.items():
        if rows:
            means = list(map(statistics.mean, zip(*map(logs.get, rows), strict=True)))
            lines = [[name, *interval(logs[name])] for name in rows] + [["**Geometric mean**", *interval(means)]]
            table([title, "Our time / the other's", "95% interval"], lines)


if __name__ == "__main__":
    main()
