"""Times each row of a workload file beside other libraries whose answers agree.

Without a file it times scripts/benchmarks/workloads.toml, and three programs.
With --target opencl, data stays on the device, and the peers are those that run there.
"""

import argparse
import pathlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import device_peers
import numpy as np
from floor import floor_paths
from halide_peer import halide_paths
from peers import LIBRARIES, Path, Row
from program_rows import PROGRAMS, Program
from timing import burst, log, table

import tuner
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import Target, backend_for, resolve
from tuner.compiled.explanation import format_seconds
from tuner.frontends.programs import trace_inputs
from tuner.frontends.text.calls import Call
from tuner.frontends.text.workload_file import read_rows
from tuner.measure.answers import check_for
from tuner.measure.inputs import random_array
from tuner.passes.lowering import lower_with
from tuner.templates.evaluation import evaluate
from tuner.templates.registry import schedule_for
from tuner.templates.resize.meaning.operator import Resize

_SUITE = pathlib.Path(__file__).with_name("workloads.toml")
_RIVALS = (*LIBRARIES, "PyOpenCL", "CLBlast")
_COLUMNS = ("Tuned", "Default", *_RIVALS, "Halide", "Floor", "Copy", "Transfer")


@dataclass(frozen=True)
class Timed:
    name: str
    seconds: dict[str, float]

    @property
    def rival(self) -> str | None:
        return min((name for name in _RIVALS if name in self.seconds), key=self.seconds.__getitem__, default=None)

    def ratio(self, slower: str | None, faster: str) -> float | None:
        return self.seconds[slower] / self.seconds[faster] if slower in self.seconds else None


def make_inputs(call: Call | Program) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    arrays = [random_array(x.shape, x.dtype, rng) if isinstance(x, tuner.Spec) else x for x in call.inputs]
    if call.op in ("argwhere", "nonzero") and isinstance(call.inputs[0], tuner.Spec):
        arrays[0] = (rng.random(arrays[0].shape) < 0.1).astype(arrays[0].dtype)
    return arrays


def agrees(answer: np.ndarray, row: Row) -> bool:
    """A peer may round in its own way, but must compute the same thing."""
    if answer.shape != row.expected.shape or answer.dtype != row.expected.dtype:
        return False
    if not row.tolerance:
        return np.array_equal(answer, row.expected)
    return bool(np.abs(answer.astype(np.float64) - row.expected).max() <= row.tolerance)


def agreeing_paths(name: str, paths: Iterator[Path], row: Row) -> Iterator[Path]:
    """A peer that is missing, refuses the row or computes something else sits it out."""
    try:
        for path in paths:
            if agrees(path.answer(path.run()), row):
                yield path
            else:
                log(f"  {name}: one path computes something else")
    except Exception as error:
        log(f"  {name}: {type(error).__name__}: {' '.join(str(error).split())[:120]}")


def time_row(call: Call | Program, options: argparse.Namespace, where: Target, db: str) -> Timed:
    arrays, settings = make_inputs(call), {"target": where.name, "threads": where.threads, "db": db}
    # The second operand of a product is constant weights, for us as for the peers. On a device it is an input.
    count = 1 if call.op in ("matmul", "conv") and where.backend == "cpu" else len(arrays)
    program, given = call if count == len(arrays) else lambda x: call(x, *arrays[1:]), arrays[:count]
    if options.seconds:
        tuner.tune(program, *given, seconds=options.seconds, seed=0, **settings)
    tuned = tuner.compile(program, *given, **settings)
    default = tuner.compile(program, *given, configs=[k.space.default for k in tuned.kernels], **settings)
    (kernel,) = tuned.kernels
    log(f"  {kernel.origin}: {kernel.config}")
    traced = lower_with(trace_inputs(program, given), backend_for(where).device)
    operands = [{**dict(enumerate(given)), **traced.constants}[number] for number in traced.steps[0].reads]
    algorithms = schedule_for(kernel.workload, backend_for(where).device).algorithms
    for plan in (tuned.kernels[0].plan, default.kernels[0].plan):
        if fault := check_for(algorithms[plan.algorithm], operands).fault(Runner(backend_for(where), plan)):
            raise SystemExit(f"{call.name}: {fault}")

    op = kernel.workload.nodes[-1].op
    expected = np.ascontiguousarray(evaluate(kernel.workload, operands)[-1])
    if isinstance(call, Program):
        peers, tolerance = call.peers, call.tolerance
    else:
        peers, tolerance = (
            {**LIBRARIES, "Halide": halide_paths},
            0 if op.copies_bits else 1e-3 if expected.dtype.kind == "f" else 2,
        )
    row = Row(
        call.op,
        arrays,
        expected,
        op if isinstance(op, Resize) else None,
        where.threads,
        tolerance,
        getattr(call, "arguments", {}),
    )
    if where.backend == "cpu":
        paths = {"Tuned": [Path(lambda: tuned(*given))], "Default": [Path(lambda: default(*given))]}
        paths["Floor"] = [] if call.op in ("matmul", "conv") else list(floor_paths(row, where.name))
    else:
        queue = device_peers.queue_of(where.name)
        peers = {name: partial(peer, queue=queue) for name, peer in device_peers.LIBRARIES.items()}
        peers = {} if isinstance(call, Program) else peers
        paths = {
            "Tuned": list(device_peers.own_paths(tuned, row, queue)),
            "Default": list(device_peers.own_paths(default, row, queue)),
            "Copy": list(device_peers.copy_paths(row, queue)),
            "Transfer": list(device_peers.transfer_paths(row, queue)),
        }
    for name, peer in peers.items():
        if name not in options.without:
            paths[name] = list(agreeing_paths(name, peer(row), row))

    # Each contender's two best paths go on to the interleaved rounds.
    runs = [
        (name, path)
        for name, found in paths.items()
        for path in (found if len(found) <= 2 else sorted(found, key=burst)[:2])
    ]
    rounds = [[burst(path) for _, path in runs] for _ in range(options.rounds)]
    seconds: dict[str, float] = {}
    for (name, _), samples in zip(runs, zip(*rounds, strict=True), strict=True):
        seconds[name] = min(seconds.get(name, float("inf")), statistics.median(samples))
    return Timed(call.name or call.op, seconds)


def print_tables(rows: list[Timed]) -> None:
    columns = [column for column in _COLUMNS if any(column in row.seconds for row in rows)]
    table(["Row", *columns], [[r.name, *(format_seconds(r.seconds.get(c)) for c in columns)] for r in rows])
    ratios = {
        "Tuned against it": [r.ratio(r.rival, "Tuned") for r in rows],
        "Default against it": [r.ratio(r.rival, "Default") for r in rows],
        "Tuned against Halide": [r.ratio("Halide", "Tuned") for r in rows],
        "Tuned time / floor": [r.ratio("Tuned", "Floor") if "Floor" in r.seconds else None for r in rows],
        "Share of copy bandwidth": [r.ratio("Copy", "Tuned") for r in rows],
    }
    ratios = {title: column for title, column in ratios.items() if any(column)}
    lines = [
        [r.name, r.rival or "-", *(f"{ratio:.2f}" if ratio else "-" for ratio in row_ratios)]
        for r, *row_ratios in zip(rows, *ratios.values(), strict=True)
    ]
    means = [f"**{statistics.geometric_mean(filter(None, c)):.2f}**" for c in ratios.values()]
    table(["Row", "Fastest library", *ratios], [*lines, ["**Geometric mean**", "", *means]])


def draw_chart(rows: list[Timed], device: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.rival]
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, column, colour in ((-0.19, "Tuned", "#1f6fb2"), (0.19, "Default", "#a9c7e2")):
        ratios = [row.ratio(row.rival, column) for row in rows]
        bars = axes.barh(np.arange(len(rows)) + shift, ratios, 0.38, color=colour, label=column)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row.name} ({row.rival})" for row in rows], parse_math=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"Times faster than the fastest library\n{device}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=pathlib.Path, nargs="*", default=[_SUITE])
    parser.add_argument("--seconds", type=float, default=30, help="of tuning for each row; 0 reuses --db")
    parser.add_argument("--db", help="where to keep the records (default: a temporary file)")
    parser.add_argument("--target")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", metavar="ROW", help="the names of the rows to run")
    parser.add_argument("--without", nargs="+", default=[], choices=[*_RIVALS, "Halide"], help="peers to skip")
    parser.add_argument("--chart", type=pathlib.Path, default=pathlib.Path("benchmark.png"))
    options = parser.parse_args()

    where = resolve(options.target, options.threads)
    device = str(backend_for(where).device)
    rows, unsupported = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name, read in (row for file in options.workloads for row in read_rows(file)):
            if options.only and name not in options.only:
                continue
            log(name)
            try:
                call = read()
            except tuner.TunerError as error:
                unsupported.append(f"{name}: not yet supported ({error})")
                continue
            rows.append(time_row(call, options, where, options.db or f"{folder}/tuning.db"))
        programs = []
        for program in PROGRAMS:
            if program.name in options.only if options.only else options.workloads == [_SUITE]:
                log(program.name)
                programs.append(time_row(program, options, where, options.db or f"{folder}/tuning.db"))
    print(f"{device}\n")
    for timed in filter(None, (rows, programs)):
        print_tables(timed)
    print(*unsupported, sep="\n")
    if any(row.rival for row in rows):
        draw_chart(rows, device, options.chart)


if __name__ == "__main__":
    try:
        main()
    except tuner.TunerError as error:
        sys.exit(f"error: {error}")
