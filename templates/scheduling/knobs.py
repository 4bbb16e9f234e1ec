"""Knobs that mean the same in several families."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Buffer, Index
from tuner.backends.ir.sizes.functions import either, is_at_least, is_equal, upper_bound
from tuner.backends.ir.sizes.symbols import Size, least
from tuner.backends.runtime.device import Device
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.loops import power_above, power_below, round_up
from tuner.templates.scheduling.space import Pick

Stores = Literal["plain", "prefetched", "aligned", "streaming"]

BUSY_ITEMS = 64
"""A GPU's default gives each compute unit a work-group of at least so many items, where there is that much work."""
_SIDES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_THREAD_COST_BYTES = 96 << 10
"""Bytes of memory traffic that take about as long as waking another thread."""


def pick_tasks(pick: Pick, device: Device, work: Size, pieces: Size, worthwhile: int | None = None) -> Any:
    """How many tasks share `pieces` independent pieces, which move `work` bytes in all.

    The default is at most `worthwhile` tasks, or one for each thread if that is more.
    """
    # More tasks than threads let the others make up for one that starts late. Zero is a single task.
    usual_work, usual_pieces = pick.typical(work), pick.typical(pieces)
    most = min(usual_work >> 19, usual_pieces if worthwhile is None else worthwhile)
    default = 0 if usual_work < 2 * _THREAD_COST_BYTES else min(8, max(1, most // device.threads))
    per_thread = pick(
        "tasks_per_thread",
        (0, 1, 2, 4, 8, 32),
        default,
        lambda n: n == 0 or (device.threads > 1 and max(1, n // 2 * device.threads) < usual_pieces),
    )
    if isinstance(work, int):
        return upper_bound(1, least(per_thread * device.threads, pieces, max(2, 8 * work // _THREAD_COST_BYTES)))
    # Whatever suits the typical work, much less is done by one thread, and much more by all.
    threshold = min(usual_work, 2 * _THREAD_COST_BYTES) if per_thread else max(2 * usual_work, 2 * _THREAD_COST_BYTES)
    shared = least(max(per_thread, 1) * device.threads, upper_bound(2, 8 * work // _THREAD_COST_BYTES))
    return either(is_at_least(work, threshold), upper_bound(1, least(shared, pieces)), 1)


def evened_out(count: Size, most: Size, pieces: Size, threads: int, plenty: int) -> Size:
    """A block count, rounded up to a multiple of the threads if `pieces` would load them unevenly.

    With `plenty` of pieces for each thread, the load counts as even.
    """
    is_even = either(is_at_least(pieces, plenty * threads), 1, is_equal(pieces % threads, 0))
    return either(is_even, count, least(most, round_up(count, threads)))


def pick_stores(
    pick: Pick, algorithm: Algorithm[Any], row_bytes: Size, store_bytes: int, scattered: bool = False
) -> Stores:
    """Picks the store mode: plain, prefetched, shifted to aligned addresses, or also bypassing the cache.

    Stores that are `scattered` over many rows while the reads are sequential are faster through the cache.
    """
    device, output_bytes = algorithm.device, algorithm.typical(sum(y.nbytes for y in algorithm.workload.outputs))
    unaligned_rows = row_bytes % 64 != 0 and row_bytes != algorithm.workload.output.nbytes
    possible: dict[Stores, bool] = {
        "plain": True,
        "prefetched": output_bytes > device.cache_bytes[1] // 2,
        "aligned": unaligned_rows and store_bytes >= 16,
        "streaming": output_bytes > device.cache_bytes[1] // 2 and store_bytes >= 16,
    }
    # The last-level cache is shared with other cores, and often with other virtual machines.
    outgrows_cache = output_bytes > min(device.cache_bytes[2] // 4, 8 << 20)
    default: Stores = "prefetched" if output_bytes > device.threads * device.cache_bytes[1] else "plain"
    if (
        outgrows_cache
        and possible["streaming"]
        and not scattered
        and (not unaligned_rows or algorithm.typical(row_bytes) >= 2048)
    ):
        default = "streaming"
    return pick("stores", get_args(Stores), default, possible.__getitem__)


def prefetch_output(k: Builder, outputs: Sequence[Buffer], position: Index, lanes: int) -> None:
    """Prefetches the cache lines that stores will soon reach. Stores retire in order, so one miss stalls the rest."""
    for output in outputs:
        line, ahead = 64 // output.type.itemsize, 1024 // output.type.itemsize
        for offset in range(0, lanes, line):
            k.prefetch(output, position + (ahead + offset))


def pick_columns(pick: Pick, device: Device, width: Size, itemsize: int) -> tuple[int, int]:
    """Picks the lanes of a vector, and the number of elements of a row that one item takes."""
    native, width = device.vector_bytes // itemsize, pick.typical(width)
    lanes = pick("lanes", (1, 2, 4, 8, 16), native if device.is_host else 1, lambda n: n <= width)
    vectors = pick(
        "vectors", (1, 4, 16, 64, 256), 64 if device.is_host else 1, lambda n: n == 1 or n * lanes < 4 * width
    )
    return lanes, lanes * vectors


def pick_group(
    pick: Pick,
    device: Device,
    width: Size,
    height: Size,
    default: tuple[int, int] | None = None,
    fits: Callable[[int, int], bool] = lambda across, down: True,
) -> tuple[int, int]:
    """Picks a work-group shape for a grid of `width` by `height` work-items. `fits` must accept 8 by 1."""
    limits, width, height = device.groups, pick.typical(width), pick.typical(height)
    assert limits
    items = min(limits.items, _SIDES[-1])
    widest = min(items, limits.items_by_axis[0], power_above(width))
    usual = 256
    while not device.is_host and usual > BUSY_ITEMS and width * height < usual * device.threads:
        usual //= 2
    wanted = default[0] if default else usual if height == 1 else 64
    across = pick("group_width", _SIDES, wanted, lambda n: min(widest, 8) <= n <= widest and fits(n, 1))
    tallest = min(items // across, limits.items_by_axis[1], power_above(height))
    wanted = default[1] if default else max(1, usual // across)
    return across, pick("group_height", _SIDES[:9], wanted, lambda n: n <= tallest and fits(across, n))


def pick_flat_group(pick: Pick, default: int, most: int) -> tuple[int, int]:
    """The knobs of `pick_group`, for a work-group of one row."""
    width = pick("group_width", _SIDES, default, lambda n: n <= most)
    return width, pick("group_height", _SIDES[:9], 1, lambda n: n == 1)


def busy_group(device: Device) -> int:
    """The work-group of a small launch that has no knobs."""
    assert device.groups
    return power_below(min(BUSY_ITEMS, device.groups.items, device.groups.items_by_axis[0]))


def possible_parts(device: Device, outputs: int, pieces: int) -> list[int]:
    """Into how many parts work-groups may split sums of so many `pieces`. All parts' results must fit one buffer."""
    assert device.groups
    most = min(device.groups.allocation_bytes // 8, 1 << 28) // outputs
    return [n for n in _PARTS if n == 1 or n <= min(pieces, most)]


def pick_parts(pick: Pick, outputs: Size, usual: int, possible: Sequence[int], at_least: int) -> Any:
    """A call with more results than `usual` gets fewer parts, so that their sums take little more memory."""
    count = pick("parts", _PARTS, next((n for n in possible if n >= at_least), possible[-1]), possible.__contains__)
    if count == 1 or isinstance(outputs, int):
        return count
    return upper_bound(1, least(count, count * usual // upper_bound(1, outputs)))
