"""Runs random operators, shapes, dtypes and configs against the reference, with every buffer beside an unreadable page.

A case is its seed, so `--first SEED --cases 1` repeats one. Cases run in child processes, since a fault is a crash.
"""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

_BATCH = 250
_PROCESSES = multiprocessing.get_context("spawn")


def run_cases(seeds: range, target: str, current: Any, failures: Any) -> None:
    from cases import DRAWS
    from support import check_config

    for seed in seeds:
        current.value, kind = seed, list(DRAWS)[seed // 4 % len(DRAWS)]
        try:
            check_config(*DRAWS[kind](seed), target, seed * bool(seed % 7), is_open=seed % 5 in (0, 3))
        except Exception:
            failures.value += 1
            print(f"case {seed} ({kind}) failed:\n{traceback.format_exc(-2)}", flush=True)


def run_batch(seeds: range, target: str) -> int:
    current, failures = _PROCESSES.Value("q", seeds.start), _PROCESSES.Value("q", 0)
    while seeds:
        child = _PROCESSES.Process(target=run_cases, args=(seeds, target, current, failures))
        child.start()
        child.join()
        if not child.exitcode:
            break
        print(f"case {current.value} crashed, with status {child.exitcode}", flush=True)
        failures.value += 1
        seeds = range(current.value + 1, seeds.stop)
    return failures.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.cases)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    with ThreadPoolExecutor(options.jobs) as pool:
        failures = sum(pool.map(run_batch, batches, [options.target] * len(batches)))
    print(f"{len(seeds):,} cases, {failures} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
