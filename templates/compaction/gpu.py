"""Compaction on a GPU: one chunk per work-group, one segment of it per work-item, and prefix sums in local memory."""

from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, count, maximum, minimum, select, shuffle
from tuner.backends.ir.grammar import I64, U16, Const, Expr, Index, Type
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.runtime.plan import Plan
from tuner.templates.compaction.family import OFFSETS, CompactionAlgorithm, Mask
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_below, vectors_then_scalars
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Knobs:
    group: int
    items: int
    lanes: int
    scan_group: int
    staged: bool


class GpuCompaction(CompactionAlgorithm[Knobs]):
    name = "compaction"
    version = 2

    def applies(self) -> bool:
        return bool(self.device.groups)

    def knobs(self, pick: Pick) -> Knobs:
        limits = self.device.groups
        assert limits
        largest = min(limits.items, limits.items_by_axis[0], limits.local_bytes // I64.itemsize)
        sizes = (1, 4, 16, 32, 64, 128, 256, 512)
        group = pick("group", sizes, 256 if limits.lockstep else 4, lambda n: n <= largest)
        staging = limits.local_bytes // (group * U16.itemsize) - 4
        items = pick(
            "items", (1, 4, 8, 16, 32, 64, 256, 1024), min(16, power_below(staging)) if limits.lockstep else 1024
        )
        lanes = pick("lanes", (1, 4, 8, 16), 16, lambda n: n <= items)
        scan_group = pick("scan_group", (1, 32, 256), 256 if limits.lockstep else 1, lambda n: n <= largest)
        fits = group * (items + 4) * U16.itemsize <= limits.local_bytes and group * items <= 1 << 16
        staged = pick("local_tile", (False, True), limits.lockstep, lambda s: fits or not s)
        return Knobs(group, items, lanes, scan_group, staged)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        return LoopFeatures(
            operations=(1 + self.elements) * (1 + 2 / knobs.lanes + 4 * knobs.group.bit_length() / knobs.items),
            vector_bytes=knobs.lanes,
            inner_iterations=knobs.items / knobs.lanes,
            tasks=max(1, ceil_div(self.elements, knobs.group * knobs.items)),
            group=knobs.group,
            working_bytes=knobs.group * I64.itemsize,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder = self.binder(self.largest_result)
        chunk = knobs.group * knobs.items
        chunks = upper_bound(1, ceil_div(self.elements, chunk))
        mask, index = self.bind_mask(chunk, chunks), binder.index_type
        counting = [_count(mask, knobs, index), _scan(mask.chunks, knobs.scan_group, index)]
        *kernels, writing = (k.finish() for k in (*counting, _write(mask, knobs, index)))
        return self.count_then_write(binder, chunks, kernels, writing)


def _prefix_sum(k: Builder, value: Expr, local_id: Expr, group: int) -> Expr:
    """The inclusive prefix sum of `value` over the work-items of a work-group."""
    shared = k.allocate("shared", value.type, group, "local")
    total = k.variable(value, "total")
    for step in range(group.bit_length() - 1):
        k.store(shared, local_id, total)
        k.barrier()
        earlier = k.load(shared, maximum(local_id - (1 << step), 0))
        k.assign(total, total + select(local_id >= 1 << step, earlier, 0))
        k.barrier()
    return total


def _count_segment(k: Builder, mask: Mask, knobs: Knobs, item: Expr) -> tuple[Expr, Expr, Expr]:
    """A work-item's start and stop in the mask, and how many true elements lie between."""
    start, stop = (k.let(minimum(i * knobs.items, mask.elements)) for i in (item, item + 1))
    found = k.variable(0, "found")
    for x, lanes in vectors_then_scalars(k, start, stop, knobs.lanes):
        k.assign(found, found + k.index(count(mask.read(k, x, lanes))))
    return start, stop, found


def _count(mask: Mask, knobs: Knobs, index_type: Type) -> Builder:
    k = Builder("count_kernel", index_type)
    with k.grid([mask.chunks * knobs.group], [knobs.group]) as (item,):
        local_id = k.let(item % knobs.group)
        total = _prefix_sum(k, _count_segment(k, mask, knobs, item)[2], local_id, knobs.group)
        with k.when(local_id.eq(knobs.group - 1)):
            k.store(OFFSETS, item // knobs.group + 1, convert(total, I64))
    return k


def _scan(chunks: Index, group: int, index_type: Type) -> Builder:
    k = Builder("scan_kernel", index_type)
    with k.grid([group], [group]) as (local_id,):
        start, stop = (k.let(minimum(i * ceil_div(chunks, group), chunks) + 1) for i in (local_id, local_id + 1))
        mine = k.variable(Const(I64, 0), "mine")
        with k.loop("chunk", start, stop) as chunk:
            k.assign(mine, mine + k.load(OFFSETS, chunk))
        offset = k.variable(_prefix_sum(k, mine, local_id, group) - mine, "offset")
        with k.when(local_id.eq(0)):
            k.store(OFFSETS, 0, offset)
        with k.loop("chunk", start, stop) as chunk:
            k.assign(offset, offset + k.load(OFFSETS, chunk))
            k.store(OFFSETS, chunk, offset)
    return k


def _write(mask: Mask, knobs: Knobs, index_type: Type) -> Builder:
    """Writes the positions. If `staged`, they are first collected in local memory, so that the stores coalesce."""
    k, length = Builder("write_kernel", index_type), knobs.group * knobs.items
    with k.grid([mask.chunks * knobs.group], [knobs.group]) as (item,):
        local_id, chunk = k.let(item % knobs.group), k.let(item // knobs.group)
        start, stop, found = _count_segment(k, mask, knobs, item)
        first, end = k.load_index(OFFSETS, chunk), k.load_index(OFFSETS, chunk + 1)
        row = k.variable(first + _prefix_sum(k, found, local_id, knobs.group) - found, "row")
        if knobs.staged:
            places = k.allocate("places", U16, length, "local")
            for x, lanes in vectors_then_scalars(k, start, stop, knobs.lanes):
                truths = k.let(mask.read(k, x, lanes))
                for lane in range(lanes):
                    with k.when(shuffle([truths], [lane]) & (row < end)):
                        k.store(places, row - first, convert(x + lane - chunk * length, U16))
                        k.assign(row, row + 1)
            k.barrier()
            # If the mask has changed since it was counted, some entries are uninitialised.
            with k.loop("row", first + local_id, end, knobs.group) as own:
                mask.write(
                    k, own, k.let(minimum(chunk * length + k.load_index(places, own - first), mask.elements - 1))
                )
        else:
            with k.when(found > 0), k.loop("x", start, stop) as x, k.when(mask.read(k, x, 1) & (row < end)):
                mask.write(k, row, x)
                k.assign(row, row + 1)
            with k.when(local_id.eq(knobs.group - 1)):
                mask.fill(k, row, end)
    return k
