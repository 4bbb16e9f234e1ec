"""Compaction on a CPU. Each task takes one chunk, and packs its true lanes block by block without branches."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import compress, convert, count, lane_values, minimum, shuffle
from tuner.backends.ir.grammar import I64, U16, U32, Buffer, Expr, Type
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import is_nonnegative
from tuner.backends.runtime.plan import Plan
from tuner.templates.compaction.family import OFFSETS, CompactionAlgorithm, Mask
from tuner.templates.scheduling.knobs import pick_tasks
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, round_up, vectors_then_scalars
from tuner.templates.scheduling.space import Pick

_PACKED_LANES = 8


@dataclass(frozen=True)
class Knobs:
    count_lanes: int
    block: int
    scan_lanes: int
    skip_empty: bool
    write_lanes: int


class CpuCompaction(CompactionAlgorithm[tuple[Knobs, Any]]):
    name = "compaction"

    def applies(self) -> bool:
        return not self.device.groups

    @property
    def _fits_32_bits(self) -> bool:
        return is_nonnegative((1 << 32) - 1 - self.elements)

    def knobs(self, pick: Pick) -> tuple[Knobs, Any]:
        knobs = Knobs(
            count_lanes=pick("count_lanes", (8, 16, 32, 64), max(32, self.device.vector_bytes)),
            block=pick("block", (256, 1024, 4096, 16384), 4096),
            scan_lanes=pick("scan_lanes", (8, 16, 32, 64), 32),
            # Wins on sparse or clustered masks, and loses where the branch cannot be predicted.
            skip_empty=pick("skip_empty", (False, True), False),
            # Vector division by a constant is fast only in 32 bits.
            write_lanes=pick("write_lanes", (1, 4, 8), 8 if self._fits_32_bits or self.workload.dims else 1),
        )
        return knobs, pick_tasks(pick, self.device, 4 * self.elements, ceil_div(self.elements, 1024))

    def loop_features(self, knobs: tuple[Knobs, Any]) -> LoopFeatures:
        settings, tasks = knobs
        steps = (settings.count_lanes, settings.scan_lanes, settings.write_lanes)
        return LoopFeatures(
            operations=(1 + self.elements) * sum(1 / lanes for lanes in steps),
            vector_bytes=settings.write_lanes * I64.itemsize,
            inner_iterations=settings.block / settings.scan_lanes,
            tasks=tasks,
            working_bytes=settings.block * U16.itemsize,
        )

    def lower(self, knobs: tuple[Knobs, Any]) -> Plan:
        binder, (settings, tasks) = self.binder(), knobs
        chunk = round_up(upper_bound(1, ceil_div(self.elements, tasks)), 64)
        chunks = upper_bound(1, ceil_div(self.elements, chunk))
        mask = self.bind_mask(chunk, chunks)
        flat_type = U32 if self._fits_32_bits else I64
        *counting, writing = (
            k.finish() for k in (_count(mask, settings), _scan(mask), _write(mask, settings, flat_type))
        )
        return self.count_then_write(binder, chunks, counting, writing)


def _count(mask: Mask, knobs: Knobs) -> Builder:
    k = Builder("count_kernel")
    with k.parallel(mask.chunks) as chunk:
        start, found = k.let(chunk * mask.chunk), k.variable(0, "found")
        for x, lanes in vectors_then_scalars(k, start, minimum(start + mask.chunk, mask.elements), knobs.count_lanes):
            k.assign(found, found + k.index(count(mask.read(k, x, lanes))))
        k.store(OFFSETS, chunk + 1, found)
    return k


def _scan(mask: Mask) -> Builder:
    k = Builder("scan_kernel")
    with k.parallel(1):
        k.store(OFFSETS, 0, k.index(0))
        with k.loop("chunk", 0, mask.chunks) as chunk:
            k.store(OFFSETS, chunk + 1, k.load(OFFSETS, chunk) + k.load(OFFSETS, chunk + 1))
    return k


def _write(mask: Mask, knobs: Knobs, flat_type: Type) -> Builder:
    k = Builder("write_kernel")
    packed = k.allocate("packed", U16, knobs.block + _PACKED_LANES)
    with k.parallel(mask.chunks) as chunk:
        row, end = k.variable(k.load(OFFSETS, chunk), "row"), k.load(OFFSETS, chunk + 1)
        stop = k.let(minimum((chunk + 1) * mask.chunk, mask.elements))
        with k.loop("block", chunk * mask.chunk, stop, knobs.block) as block:
            found = _pack(k, mask, knobs, packed, block, k.let(minimum(stop - block, knobs.block)))
            rows = k.let(minimum(found, end - row))
            for i, lanes in vectors_then_scalars(k, 0, rows, knobs.write_lanes):
                flat = convert(k.load(packed, i, lanes), flat_type) + convert(block, flat_type)
                mask.write(k, k.let(row + i), k.let(flat))
            k.assign(row, row + rows)
        mask.fill(k, row, end)
    return k


def _pack(k: Builder, mask: Mask, knobs: Knobs, packed: Buffer, block: Expr, length: Expr) -> Expr:
    """Stores the offsets of a block's true elements at the front of `packed`, and returns their count."""
    found = k.variable(0, "found")
    for x, lanes in vectors_then_scalars(k, 0, length, knobs.scan_lanes):
        true, width = mask.read(k, block + x, lanes), min(lanes, _PACKED_LANES)
        with k.when(count(true) > 0) if knobs.skip_empty else nullcontext():
            for first in range(0, lanes, width):
                keep = k.let(shuffle([true], range(first, first + width)))
                offsets = convert(x, U16) + lane_values(U16, range(first, first + width))
                k.store(packed, found, compress(offsets, keep) if width > 1 else offsets)
                k.assign(found, found + k.index(count(keep)))
    return found
