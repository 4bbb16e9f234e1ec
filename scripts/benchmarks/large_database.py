"""Times look-up, `tune list`, import and export on a database of made-up measurements."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import tuner
from tuner import ops
from tuner.backends.targets import backend_for, resolve
from tuner.database.choosing.lookup import Lookup
from tuner.database.location import locate
from tuner.database.log import write_log
from tuner.database.records import Record, RunId, Task
from tuner.frontends.programs import trace_inputs
from tuner.passes.lowering import lower_with
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.schedule import Schedule


def schedule(number: int) -> Schedule:
    spec = tuner.Spec((3, 100, 100 + number), "float32")
    graph = trace_inputs(lambda x: ops.resize(x, (224, 224), axes=(1, 2), mode="linear"), [spec])
    device = backend_for(resolve("cpu", None)).device
    return schedule_for(lower_with(graph, device).steps[0].workload, device)


def records(measurements: int, workloads: int) -> Iterator[Record]:
    """Every tenth workload has no winner, as if its run had been cut short."""
    for number in range(workloads):
        task, space = Task.of(made := schedule(number)), made.space
        configs = [space.sample(seed) for seed in range(20)]
        run = RunId(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=number), "cpu", 0)
        for trial in range(measurements // workloads):
            seconds = 1e-3 * (1 + trial * 7919 % 10007 / 1000)
            yield Record(
                task, run, run.started + timedelta(seconds=trial), "search", configs[trial % 20], "ok", seconds, 2e-3
            )
        if number % 10 != 9:
            yield Record(task, run, run.started, "winner", configs[0], "ok", 1e-3, 2e-3)


def command(*words: object) -> str:
    started = time.perf_counter()
    code = "from tuner.cli.main import main; main()"
    process = subprocess.Popen([sys.executable, "-c", code, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"tune {words[0]} failed")
    return f"{time.perf_counter() - started:.2f} s, {usage.ru_maxrss >> (20 if sys.platform == 'darwin' else 10)} MiB"


def look_up(db: str, number: int, origins: tuple[str, ...]) -> str:
    """With the opening of the database."""
    made, times = schedule(number), []
    for _ in range(9):
        started = time.perf_counter()
        with Lookup(locate(db), strict=True) as lookup:
            assert lookup.choose(made).origin in origins
        times.append(time.perf_counter() - started)
    return f"{1e3 * statistics.median(times):.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measurements", type=int, default=1_000_000)
    parser.add_argument("--workloads", type=int, default=1000, help="at least 10")
    parser.add_argument("--db", help="an empty database to fill (default: a temporary file)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, db = Path(folder, "log.jsonl"), options.db or f"{folder}/tuning.db"
        write_log(log, records(options.measurements, options.workloads))
        command("migrate", "--db", db)
        print("import:", command("import", log, "--db", db))
        print("export:", command("export", Path(folder, "new.jsonl"), "--db", db))
        print("export, merged into an unsorted log:", command("export", log, "--db", db))
        print("list:", command("list", "--db", db))
        print("finding a winner:", look_up(db, 0, ("tuned",)))
        print("finding the best measurement, with no winner:", look_up(db, 9, ("tuned",)))
        print("finding the nearest record:", look_up(db, options.workloads, ("nearest", "default")))


if __name__ == "__main__":
    main()
