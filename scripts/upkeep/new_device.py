"""Everything for an OpenCL device that has not been run before: its tests, its file for tuning_logs/, the benchmark.

The device is the one that the target `opencl` picks; see `tune devices`. It needs the `test` and `benchmark` extras,
and takes about an hour.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", default="60", help="for each workload of the log")
    parser.add_argument("--seconds", default="30", help="of tuning for each row of the benchmark")
    options = parser.parse_args()
    suites = [SCRIPTS / "benchmarks" / name for name in ("workloads.toml", "large.toml", "dense.toml")]
    every_case = {"TUNER_TEST_EFFORT": "1", **os.environ}
    for step in (
        ["-m", "pytest", "-k", "opencl or device_arrays or gpu_defaults", "-m", "not huge"],
        [SCRIPTS / "benchmarks" / "opencl_calls.py"],
        [SCRIPTS / "upkeep" / "refresh_logs.py", "--target", "opencl", "--trials", options.trials],
        [SCRIPTS / "benchmarks" / "benchmark.py", *suites, "--target", "opencl", "--seconds", options.seconds],
    ):
        if status := subprocess.run([sys.executable, *step], cwd=SCRIPTS.parent, env=every_case).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
