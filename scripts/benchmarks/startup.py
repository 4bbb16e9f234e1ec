"""Times importing the package, and compiling one recorded kernel, each in fresh processes."""

import os
import statistics
import subprocess
import sys
import tempfile

_ROUNDS = 7
_PROGRAM = """
import tuner
from tuner import ops
program = lambda x: ops.resize(x, (256, 256), axes=(2, 3), mode="linear")
x = tuner.Spec((1, 64, 128, 128), "float32")
"""
_COMPILE = "tuner.compile(program, x, strict=True)"


def seconds(setup: str, statement: str, **environment: str) -> float:
    code = f"{setup}\nimport time\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **environment}))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TUNER_DB": f"{folder}/tuning.db", "TUNER_CACHE": f"{folder}/cache"}
        seconds(_PROGRAM, "tuner.tune(program, x, trials=20)")
        rounds = [
            {
                "`import tuner`, after `import numpy`": seconds("import numpy", "import tuner"),
                "`from tuner import ops`, likewise": seconds("import numpy", "from tuner import ops"),
                "`tuner.compile`, empty code cache": seconds(_PROGRAM, _COMPILE, TUNER_CACHE=f"{folder}/{turn}"),
                "`tuner.compile`, from the code cache": seconds(_PROGRAM, _COMPILE, TUNER_CACHE=f"{folder}/{turn}"),
            }
            for turn in range(_ROUNDS)
        ]
    print("| Step | Time |\n| --- | --: |")
    for step in rounds[0]:
        print(f"| {step} | {statistics.median(each[step] for each in rounds):.2f} s |")


if __name__ == "__main__":
    main()
