"""Times what `jit` adds to a call of a compiled program, for each kind of captured value."""

import statistics
import timeit
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

import tuner
from tuner import ops

_ROUNDS = 15
_LARGE = 1 << 22


def programs() -> dict[str, Callable]:
    gain, config = 2.0, SimpleNamespace(bias=1.0, limit=6.0)
    small, large, frozen = (np.ones(length, "float32") for length in (16, _LARGE, _LARGE))
    frozen.setflags(write=False)
    return {
        "Nothing": lambda x: x * 2,
        "Three scalars, two of them attributes": lambda x: ops.minimum(x * gain + config.bias, config.limit),
        "An array of 64 bytes": lambda x: x * small,
        "A writable array of 16 MiB": lambda x: x * large.max(),
        "A read-only array of 16 MiB": lambda x: x * frozen.max(),
    }


def main() -> None:
    x = np.ones(16, "float32")
    print("| Captured | `compile` | `jit` | Added |\n| --- | --: | --: | --: |")
    for name, program in programs().items():
        functions = tuner.compile(program, x), tuner.jit(program)
        assert np.array_equal(*(function(x) for function in functions))
        timers = [timeit.Timer(lambda function=function: function(x)) for function in functions]
        calls = max(1, int(0.02 / (timers[1].timeit(10) / 10)))
        rounds = [[timer.timeit(calls) / calls * 1e6 for timer in timers] for _ in range(_ROUNDS)]
        compiled, jitted = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {compiled:,.1f} µs | {jitted:,.1f} µs | {jitted - compiled:,.1f} µs |")


if __name__ == "__main__":
    main()
