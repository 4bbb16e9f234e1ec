"""Tunes the benchmark suite and common model shapes on one device, and writes its files in tuning_logs/.

Run it on a quiet machine.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import tuner
from tuner.database.choosing.shipped import FOLDER
from tuner.database.location import locate
from tuner.database.log import write_log
from tuner.database.sql.reader import Reader
from tuner.frontends.text.workload_file import read_workloads
from tuner.tuning import open_run
from tuner.tuning.programs.traced import Traced
from tuner.tuning.terms import Budget

FILES = [
    Path(__file__).parents[1] / "benchmarks" / name for name in ("workloads.toml", "dense.toml", "model_shapes.toml")
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--trials", type=int, default=60, help="for each workload")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = f"{folder}/tuning.db"
        for call in (call for file in FILES for call in read_workloads(file)):
            started = time.monotonic()
            with open_run(options.target, options.threads, db, Budget(options.trials, None, 0)) as run:
                (kernel,) = run.tune([Traced.of(call, call.inputs, call.name)]).kernels
            print(f"{time.monotonic() - started:.1f} s: {kernel}", flush=True)
        with Reader(locate(db)) as reader:
            device = reader.tasks()[0].device
            name = re.sub(r"[^a-z0-9]+", "-", " ".join(map(str, device[:4])).lower())
            write_log(FOLDER / f"{name}.jsonl", reader.everything(best_only=True))
            write_log(FOLDER / "trials" / f"{name}.jsonl.gz", (r for r in reader.everything() if r.phase == "search"))


if __name__ == "__main__":
    try:
        main()
    except tuner.TunerError as error:
        raise SystemExit(f"error: {error}") from None
