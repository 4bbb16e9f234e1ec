"""Times seeded everyday resizes, compiled with default configs and through `ops.resize`, beside the best library."""

import argparse
import math
import random
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from benchmark import agreeing_paths
from peers import LIBRARIES, Path, Row
from timing import burst, log, table

import tuner
from tuner import ops
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds
from tuner.measure.inputs import random_array

_PHOTOS = ((2160, 3840), (1080, 1920), (720, 1280), (480, 640), (375, 500), (512, 512), (224, 224), (1200, 900))
_MAPS = ((512, 7), (256, 14), (512, 13), (256, 20), (128, 28), (128, 40), (64, 56), (21, 65), (64, 80), (32, 128))
_WHOLE_RATIOS = (1 / 4, 1 / 3, 1 / 2, 1 / 2, 2, 2, 3, 4)
_MOST_BYTES = 100 << 20


class Case(NamedTuple):
    spec: tuner.Spec
    arguments: dict[str, Any]

    def __str__(self) -> str:
        sizes, mode = "x".join(map(str, self.arguments["sizes"])), self.arguments["mode"]
        return f"{self.spec} to {sizes}, {mode}, like {self.arguments['like']}"


def cases(seed: int) -> Iterator[Case]:
    """Three in five are photos. Half of the ratios are whole numbers, or one over such."""
    rng = random.Random(seed)
    while True:
        ratio = rng.choice(_WHOLE_RATIOS) if rng.random() < 0.5 else 4 ** rng.uniform(-1, 1)
        if rng.random() < 0.6:
            shape, dtype = (*rng.choice(_PHOTOS), rng.choice([1, 3, 3, 4])), rng.choice(["uint8", "uint8", "float32"])
            mode = rng.choice(["nearest", "linear", "linear", "cubic", *["area"] * (ratio < 1)])
            axes, like = (0, 1), "pillow" if mode in ("linear", "cubic") and rng.random() < 0.2 else "opencv"
        else:
            channels, side = rng.choice(_MAPS)
            shape, dtype = (rng.choice([1, 1, 1, 4]), channels, side, side), "float32"
            axes, like, mode = (
                (2, 3),
                "torch",
                rng.choice(["nearest", "nearest", "linear", "linear", "linear", "cubic"]),
            )
        sizes = tuple(round(shape[axis] * ratio) for axis in axes)
        nbytes = math.prod(shape) * max(ratio, 1) ** 2 * np.dtype(dtype).itemsize
        if nbytes <= _MOST_BYTES and min(sizes) >= 7 and sizes != tuple(shape[axis] for axis in axes):
            yield Case(tuner.Spec(shape, dtype), {"sizes": sizes, "axes": axes, "mode": mode, "like": like})


def _once(path: Path) -> float:
    start = time.perf_counter()
    path.run()
    return time.perf_counter() - start


class Timed(NamedTuple):
    case: Case
    own: tuple[float, float]  # compiled, and through `ops.resize`
    peers: tuple[tuple[float, str], ...]  # the fastest on the same arrays, and then in any layout

    def ratio(self, own: int, peer: int) -> float:
        return self.peers[peer][0] / self.own[own]


def timed(case: Case, rounds: int) -> Timed:
    x = random_array(case.spec.shape, case.spec.dtype, np.random.default_rng(0))
    (kernel,) = tuner.compile(resize := partial(ops.resize, **case.arguments), x).kernels
    compiled = tuner.compile(resize, x, configs=[kernel.space.default])
    tolerance = 0 if case.arguments["mode"] == "nearest" else 1e-3 if x.dtype.kind == "f" else 2
    row = Row("resize", [x], compiled(x), kernel.workload.nodes[-1].op, resolve(None, None).threads, tolerance, {})
    paths = [(name, path) for name, peer in LIBRARIES.items() for path in agreeing_paths(name, peer(row), row)]
    paths.sort(key=lambda each: min(_once(each[1]) for _ in range(3)))
    paths = [each for flag in (False, True) for each in [each for each in paths if each[1].is_rearranged == flag][:2]]
    runs = [Path(lambda: compiled(x)), Path(lambda: resize(x)), *(path for _, path in paths)]
    samples = [[burst(path) for path in runs] for _ in range(rounds)]
    own, eager, *others = map(statistics.median, zip(*samples, strict=True))
    found = [(seconds, name, path.is_rearranged) for seconds, (name, path) in zip(others, paths, strict=True)]
    return Timed(case, (own, eager), (min(each for each in found if not each[2])[:2], min(found)[:2]))


def call_overhead(rounds: int) -> float:
    """What a repeated `ops.resize` adds to a compiled call, on an array so small that the kernel takes no time."""
    x, arguments = np.zeros((4, 4, 3), "uint8"), {"sizes": (2, 2), "axes": (0, 1), "mode": "linear"}
    compiled = tuner.compile(partial(ops.resize, **arguments), x)
    runs = Path(lambda: ops.resize(x, **arguments)), Path(lambda: compiled(x))
    return statistics.median(burst(runs[0]) - burst(runs[1]) for _ in range(3 * rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} TUNER_TARGET and TUNER_THREADS choose the device.")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    options, results = parser.parse_args(), []
    for _, case in zip(range(options.cases), cases(options.seed), strict=False):
        results.append(each := timed(case, options.rounds))
        log(f"{case}: {each.peers[0][1]} {each.ratio(0, 0):.2f}, {each.ratio(1, 0):.2f}, {each.ratio(0, 1):.2f}")
    print(f"{backend_for(resolve(None, None)).device}\n")
    lines = []
    for peer, layout in enumerate(("on the same arrays", "in its best layout")):
        for own, title in enumerate(("Compiled", "`ops.resize`")):
            ratios = [each.ratio(own, peer) for each in results]
            figures = (f"{n:.2f}" for n in (statistics.geometric_mean(ratios), statistics.median(ratios), min(ratios)))
            lines.append(
                [f"{title}, against the fastest library {layout}", *figures, str(sum(n < 0.95 for n in ratios))]
            )
    table([f"{len(results)} resizes", "Geometric mean", "Median", "Worst", "Below 0.95"], lines)
    worst = sorted(results, key=lambda each: each.ratio(0, 0))[:5]
    lines = [
        [str(each.case), each.peers[0][1], format_seconds(each.peers[0][0]), f"{each.ratio(0, 0):.2f}"]
        for each in worst
    ]
    table(["The worst on the same arrays", "Fastest library", "Its time", "Compiled against it"], lines)
    print(f"A repeated `ops.resize` adds {format_seconds(call_overhead(options.rounds))} to a compiled call.")


if __name__ == "__main__":
    main()
