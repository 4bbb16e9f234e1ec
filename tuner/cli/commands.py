"""The commands and their options."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import display, records, upkeep

app = typer.Typer(
    help="Find the fastest way to run tensor operators on this machine, and record it.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Db = Annotated[
    str | None,
    typer.Option(help="A SQLite file, a PostgreSQL URL or a .jsonl log. Default: TUNER_DB, or your own file."),
]
What = Annotated[
    str,
    typer.Argument(metavar="WHAT", help="An operator, FILE.toml, MODEL.onnx, MODEL.pt2, GRAPH.pb or FILE.py:FUNCTION."),
]
Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT]... [NAME=VALUE]...", help="An input is DTYPE:SHAPE or a .npy file."),
]
Trials = Annotated[int | None, typer.Option(help="Stop after so many in all, but one a kernel at least.")]
Target = Annotated[str | None, typer.Option(help="cpu, cpu:NAME, opencl or opencl:N; see `tune devices`.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. Default: all that may be used.")]
Seed = Annotated[int | None, typer.Option(help="Seeds the search and the random data.")]
Sampler = Annotated[str, typer.Option(help="model, or one of the baselines: random and tpe.")]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Measure on a Dask cluster's workers.")]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=LENGTHS", help="An open dimension's typical lengths, such as seq=1,128."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tensor-tuner {version('tensor-tuner')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the release and exit.")] = False,
) -> None:
    pass


@app.command()
def run(
    what: What,
    words: Words = None,
    dims: Dims = None,
    trials: Trials = None,
    seconds: Annotated[float | None, typer.Option(help="Stop after so long in all. Default: 20 a kernel.")] = None,
    target: Target = None,
    threads: Threads = None,
    db: Db = None,
    seed: Seed = None,
    sampler: Sampler = "model",
    cluster: Cluster = None,
    as_json: Json = False,
) -> None:
    """Tune an operator, a workload file, a model or a function.

    Example: tune run resize float32:1x64x128x128 sizes=256,256 axes=2,3 mode=linear
    """
    started = time.monotonic()
    if sys.stderr.isatty() or (what.lower().endswith((".onnx", ".pb")) and Path(what).is_file()):
        display.note(f"Reading {what}")
    from tuner.cli.search import search
    from tuner.tuning.terms import Budget

    with search(
        what, words or [], dims or [], Budget(trials, seconds, seed, sampler, started), target, threads, db, cluster
    ) as result:
        if as_json:
            print(json.dumps(dataclasses.asdict(result)))
        else:
            display.results(result)


@app.command()
def build(
    what: What,
    words: Words = None,
    dims: Dims = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write an object file and a C header here.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a program for tuner.load.")] = None,
    trials: Annotated[int | None, typer.Option(help="Tune first, for so many trials.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Tune first, for so long.")] = None,
    target: Target = None,
    threads: Threads = None,
    db: Db = None,
    seed: Seed = None,
    sampler: Sampler = "model",
    cluster: Cluster = None,
    as_json: Json = False,
) -> None:
    """Compile what `run` takes, with the best recorded schedules, into files that need no tuner.

    With neither -o nor --save, it only shows the kernels.

    Example: tune build resize uint8:720x1280x3 sizes=360,640 axes=0,1 mode=linear -o build
    """
    from tuner.cli import build

    build.check(what, output, save, target, db)
    if trials is not None or seconds is not None:
        from tuner.cli.search import search
        from tuner.tuning.terms import Budget

        with search(
            what, words or [], dims or [], Budget(trials, seconds, seed, sampler), target, threads, db, cluster
        ):
            pass
    built = build.build(what, words or [], dims or [], output, save, target=target, threads=threads, db=db)
    for line in [json.dumps(built)] if as_json else map(display.printable, built["files"]):
        print(line)


@app.command()
def profile(
    what: What,
    words: Words = None,
    dims: Dims = None,
    target: Target = None,
    threads: Threads = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Time each kernel of what `run` takes, in real runs with the best recorded schedules.

    Example: tune profile model.onnx --dim batch=1
    """
    from tuner.cli.profiling import profiles

    found = profiles(what, words or [], dims or [], target=target, threads=threads, db=db)
    if as_json:
        print(json.dumps([{"name": name, "seconds": each.seconds, **dataclasses.asdict(each)} for name, each in found]))
    else:
        display.texts([line for name, each in found for line in (f"{name}:", *str(each).splitlines())])


@app.command("list")
def list_workloads(
    text: Annotated[
        str, typer.Option("--filter", help="Only those whose id, name, shapes or device have this text.")
    ] = "",
    sort: Annotated[str, typer.Option(help=f"{', '.join(records.ORDERS)}.")] = "oldest",
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the recorded workloads, with their best times."""
    records.list_workloads(db, text, sort, as_json)


@app.command()
def show(
    workload: Annotated[str, typer.Argument(help="An id or a name from `tune list`. Default: the newest.")] = "",
    db: Db = None,
    code: Annotated[bool, typer.Option("--code", help="Also print its LLVM IR or OpenCL C.")] = False,
    ir: Annotated[bool, typer.Option("--ir", help="Also print its kernel IR.")] = False,
) -> None:
    """Show a workload's best config."""
    records.show(workload, db, code, ir)


@app.command()
def report(
    file: Annotated[Path, typer.Argument(help="The HTML file to write.")] = Path("report.html"),
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The same as FILE.")] = None,
    db: Db = None,
) -> None:
    """Write the records as one HTML file, with charts."""
    upkeep.report(output or file, db)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The log to write: NAME.jsonl, NAME.jsonl.gz, or - for the output.")],
    best: Annotated[bool, typer.Option("--best", help="Only what `compile` would use: a line a workload.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the records that only FILE has.")] = False,
    db: Db = None,
) -> None:
    """Write the records as JSON Lines, merged with those that FILE has."""
    upkeep.export(file, db, best, replace)


@app.command("import")
def import_logs(files: Annotated[list[Path], typer.Argument(help="Logs from `tune export`.")], db: Db = None) -> None:
    """Add the records of logs that the database lacks: all of them, or none if a line is bad."""
    upkeep.import_logs(files, db)


@app.command()
def prune(
    keep: Annotated[int, typer.Option(min=1, max=10_000, help="Measurements to keep for each workload.")] = 1,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove them without asking.")] = False,
    db: Db = None,
) -> None:
    """Show the records that `compile` would never use, and remove them."""
    upkeep.prune(db, keep, yes)


@app.command()
def migrate(db: Db = None) -> None:
    """Create a database's tables, or bring them to this release's schema."""
    upkeep.migrate(db)


@app.command()
def devices() -> None:
    """List the targets that this machine has."""
    display.devices()
