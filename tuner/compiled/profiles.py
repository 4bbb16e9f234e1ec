"""`Compiled.profile`: each kernel's time in real runs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Array, Backend
from tuner.compiled.explanation import counted, format_seconds, some_names
from tuner.compiled.peaks import peaks_of
from tuner.passes.program import Program
from tuner.templates.operators.indexed import Gather

_SECONDS = 1.0
_RUNS = range(3, 200)


@dataclass(frozen=True)
class KernelTime:
    """The shares are of the device's peaks. They are None where a kernel's work is not known before it runs."""

    name: str
    description: str
    nodes: tuple[str, ...]  # the names of the model's nodes
    seconds: float  # in one run of the program
    arithmetic: float | None  # counted as the direct algorithm's multiply-adds, so Winograd's may be above 1
    bandwidth: float | None  # of memory, so it may be above 1 for data in a cache


@dataclass(frozen=True, repr=False)
class Profile:
    kernels: tuple[KernelTime, ...]  # as in `Compiled.kernels`
    device: str
    peak_flops: float
    peak_bytes_per_second: float

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __iter__(self) -> Iterator[KernelTime]:
        return iter(self.kernels)

    def __len__(self) -> int:
        return len(self.kernels)

    def __repr__(self) -> str:
        """Equal kernels share a row, and the slowest row comes first."""
        equal = defaultdict(list)
        for kernel in self.kernels:
            equal[kernel.description].append(kernel)
        lines = [
            f"{format_seconds(self.seconds)} in {counted(len(self), 'kernel')} on {self.device}",
            f"Peaks: {self.peak_flops / 1e9:.0f} GFLOP/s in float32, "
            f"and {self.peak_bytes_per_second / 1e9:.1f} GB/s from memory",
            f"{'Time':>9} {'Share':>6} {'Uses':>4}  {'Of the peak':<15}  Kernel",
        ]
        for own in sorted(equal.values(), key=lambda own: -sum(each.seconds for each in own)):
            seconds, names = sum(each.seconds for each in own), some_names([n for each in own for n in each.nodes[:1]])
            lines.append(
                f"{format_seconds(seconds):>9} {seconds / (self.seconds or 1):6.1%} {len(own):4}  {_of_peak(own):<15}  "
                f"{own[0].description}{f' ({names})' * bool(names)}"
            )
        return "\n".join(lines)


def _of_peak(equal: Sequence[KernelTime]) -> str:
    """The share of whichever peak the kernels are nearer to."""
    seconds = sum(each.seconds for each in equal)
    share, what = max(
        (sum((getattr(each, what) or 0) * each.seconds for each in equal) / (seconds or 1), what)
        for what in ("arithmetic", "bandwidth")
    )
    return f"{share:4.0%} {what}" if share else "   -"


def profiled(
    run: Callable[[], object],
    clock: Array,
    kernels: Sequence[Any],
    program: Program,
    arrays: Sequence[Any],
    backend: Backend,
) -> Profile:
    """`run` adds each kernel's nanoseconds to the `clock`. A kernel's time is its median."""
    peaks, samples = peaks_of(backend), list[Array]()
    run()
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _RUNS.start or (len(samples) < _RUNS.stop and time.perf_counter() < deadline):
        clock.fill(0)
        run()
        samples.append(clock * 1e-9)
    given = dict(program.lengths_of([np.shape(array) for array in arrays]))

    def timed(number: int, kernel: Any, seconds: float) -> KernelTime:
        step, arithmetic, bandwidth = program.steps[number] if program.steps else None, None, None
        if step and seconds and not program.is_repeated(number) and given.keys() >= set(step.workload.dims):
            workload = step.workload.at(Lengths(given.items()))
            arithmetic = workload.multiply_adds / seconds / peaks.multiply_adds
            if not any(isinstance(node.op, Gather) for node in workload.nodes):  # it reads only a part of its data
                bandwidth = workload.nbytes / seconds / peaks.bytes
        return KernelTime(kernel.name, kernel.description, step.nodes if step else (), seconds, arithmetic, bandwidth)

    times = map(timed, range(len(kernels)), kernels, np.median(samples, axis=0).tolist())
    return Profile(tuple(times), str(backend.device), 2 * peaks.multiply_adds, peaks.bytes)
