"""What more trials are expected to gain."""

import heapq
import math
from collections.abc import Mapping, Sequence

from tuner.tuning.kernels.kernel import KernelTuning

_LEAST_HEADROOM = 0.1
_WITH_ALGORITHMS = 0.3
_PEAK_OVER_BEST = 1.1
_USUAL_GAIN = 0.25
"""The share of a kernel's headroom that an endless search typically takes."""
_PRIOR_WEIGHT = 0.03
_FEW_TRIALS = 8


def headrooms(kernels: Sequence[KernelTuning]) -> dict[KernelTuning, float]:
    """The share of each kernel's time that is not bound by arithmetic, going by the fastest one's rate.

    A kernel with several algorithms may also come to need less arithmetic.
    """
    rates = {
        kernel: kernel.job.workload.multiply_adds * len(kernel.uses) / kernel.program_seconds * bool(kernel.shares)
        for kernel in kernels
    }
    direct = [rate for kernel, rate in rates.items() if len(kernel.schedule.algorithms) == 1]
    peak = _PEAK_OVER_BEST * max(direct, default=0) or math.inf
    return {
        kernel: max(1 - rate / peak, _WITH_ALGORITHMS if len(kernel.schedule.algorithms) > 1 else _LEAST_HEADROOM)
        for kernel, rate in rates.items()
    }


def _remaining(trials: float) -> float:
    """The share of a search's whole gain that is still to come."""
    return 1 / math.sqrt(1 + trials / 4)


def advice(kernels: Sequence[KernelTuning], saved: float, seconds: float) -> str:
    """Says what another run of `seconds` would gain. This one `saved` a share of the time.

    A typical search's gain is scaled by how this run's compares with it.
    """
    total, headroom = sum(kernel.program_seconds for kernel in kernels), headrooms(kernels)
    rate = total / sum(kernel.program_seconds * kernel.trial_seconds for kernel in kernels)  # trials a second
    stakes = {kernel: kernel.program_seconds / total * headroom[kernel] for kernel in kernels}
    working = [kernel for kernel in kernels if not (kernel.result and kernel.result.error)]
    waiting = [kernel for kernel in working if kernel.all_trials < _FEW_TRIALS and not kernel.is_done]
    searched = sum(stake * (1 - _remaining(kernel.all_trials)) for kernel, stake in stakes.items())
    # What a kernel gained with few trials was borrowed from other records, and says nothing about searching.
    borrowed = sum(kernel.program_seconds / total * (1 / min(kernel.best[1], 1) - 1) for kernel in waiting)
    scale = (max(saved - borrowed, 0) + _PRIOR_WEIGHT * _USUAL_GAIN) / (searched + _PRIOR_WEIGHT)
    share = sum(kernel.program_seconds for kernel in waiting) / total
    longer = max(seconds, len(waiting) * 2 * _FEW_TRIALS / rate) if share > 0.2 else seconds
    gain = scale * _greedy(
        {kernel: stake for kernel, stake in stakes.items() if not kernel.is_done}, int(longer * rate)
    )
    amount = f"about {gain:.0%}" if gain >= 0.01 else "less than 1%"
    outlook = f"Another {float(f'{max(longer, 1):.2g}'):.0f} seconds are expected to gain {amount}."
    if share <= 0.2:
        return outlook
    return (
        f"The budget was too small for {_FEW_TRIALS} trials of each kernel: {len(waiting)} of {len(kernels)} had "
        f"fewer, with {share:.0%} of the time. {outlook}"
    )


def _greedy(stakes: Mapping[KernelTuning, float], trials: int) -> float:
    """The gain of so many trials, if each goes where it gains most."""

    def entry(stake: float, done: int) -> tuple[float, float, int]:
        return stake * (_remaining(done + 1) - _remaining(done)), stake, done

    heap, gain = sorted(entry(stake, kernel.all_trials) for kernel, stake in stakes.items()), 0.0
    for _ in range(min(trials, 100_000) if heap else 0):
        gain -= heapq.heapreplace(heap, entry(heap[0][1], heap[0][2] + 1))[0]
    return gain
