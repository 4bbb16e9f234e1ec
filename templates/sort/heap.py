"""Top-k with a heap of the best so far. Most vectors of a row hold nothing better than its root, and are skipped.

A row may be cut into parts. A second launch then selects from the parts' results.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, count, minimum, select
from tuner.backends.ir.grammar import Buffer, Expr, Index, Kernel, Type
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import Size, least
from tuner.backends.runtime.plan import Plan, Slot
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loops import share, vectors_then_scalars
from tuner.templates.scheduling.space import Pick
from tuner.templates.sort.family import SortAlgorithm, Span, bit_length, highest


@dataclass(frozen=True)
class Knobs:
    lanes: int
    parts: Any
    grid: Grid


@dataclass(frozen=True)
class _Heap:
    """Pairs of a key and a place, with the greatest at the root."""

    k: Builder
    keys: Span
    places: Span
    levels: Size

    def entry(self, at: Index) -> tuple[Expr, Expr]:
        return self.keys.load(self.k, at), self.places.load(self.k, at)

    def put(self, at: Index, key: Expr, place: Expr) -> None:
        self.keys.store(self.k, at, key)
        self.places.store(self.k, at, place)

    def replace_root(self, key: Expr, place: Expr, size: Index) -> None:
        k, entry = self.k, (key, self.k.let(convert(place, self.places.buffer.type)))
        hole, end = k.variable(0, "hole"), k.variable(size, "end")
        with k.loop("level", 1, self.levels), k.when(2 * hole + 1 < end):
            left, right = k.let(2 * hole + 1), k.let(minimum(2 * hole + 2, end - 1))
            child = k.let(select(_is_above(self.entry(right), self.entry(left)), right, left))
            with k.when(_is_above(greater := self.entry(child), entry)):
                self.put(hole, *greater)
                k.assign(hole, child)
            with k.otherwise():
                k.assign(end, 0)
        self.put(hole, *entry)


def _is_above(a: tuple[Expr, Expr], b: tuple[Expr, Expr]) -> Expr:
    return (a[0] > b[0]) | (a[0].eq(b[0]) & (a[1] > b[1]))


class HeapSelect(SortAlgorithm[Knobs]):
    name = "heap_select"

    def applies(self) -> bool:
        return bool(self.op.count != self.length)

    def is_preferred(self) -> bool:
        return 16 * self.typical(self.op.count) <= self.typical(self.length) or self.typical(self.op.count) <= 2

    def knobs(self, pick: Pick) -> Knobs:
        device, (rows, length, kept) = self.device, map(self.typical, (self.rows, self.length, self.op.count))
        native = min(16, device.vector_bytes // self.key.itemsize) if device.is_host else 1
        lanes = pick("lanes", (1, 4, 8, 16), native, lambda n: n <= length)
        # The second launch reads `kept` results of each part, so it balances the first at the square root.
        wanted = min(device.threads // rows, length >> 15) if device.is_host else int((length / kept) ** 0.5)
        wanted = pick("parts", (1, 2, 4, 8, 16, 64, 256, 1024), wanted, lambda n: n == 1 or 2 * n * kept <= length)
        parts = upper_bound(1, least(wanted, self.length // upper_bound(self.op.count, 1))) if wanted > 1 else 1
        return Knobs(lanes, parts, pick_grid(pick, device, self.rows, parts, 2 * self.workload.nbytes))

    def lower(self, knobs: Knobs) -> Plan:
        kept, slots = self.op.count, list[Slot]()
        binder = self.binder()
        index, result = binder.index_type, (None, self.output)
        if knobs.parts == 1:
            return self.finish(binder, [self._kernel(knobs, index, slots, self.length, self.keys, None, result)], slots)
        found, total = (Buffer("keys", self.key), Buffer("places", self.place)), knobs.parts * kept
        slots += [Slot(each.name, (self.rows, total), each.type.dtype.name) for each in found]
        last = replace(knobs, parts=1, grid=replace(knobs.grid, columns=1))

        def keys(k: Builder, row: Index, at: Index, lanes: int) -> Expr:
            return k.load(found[0], row * total + at, lanes)

        kernels = [
            self._kernel(knobs, index, slots, self.length, self.keys, None, found),
            self._kernel(last, index, slots, total, keys, found[1], result),
        ]
        return self.finish(binder, kernels, slots)

    def _kernel(
        self,
        knobs: Knobs,
        index: Type,
        slots: list[Slot],
        length: Size,
        keys: Callable[[Builder, Index, Index, int], Expr],
        places: Buffer | None,
        targets: tuple[Buffer | None, Buffer],
    ) -> Kernel:
        """Each part has at least as many elements as are kept, and equal keys come in the order of their places."""
        k, kept = Builder(self.workload.symbol, index), self.op.count
        seen = k.allocate("seen", self.key, knobs.lanes)
        with knobs.grid.items(k) as (row, part):
            item, (start, stop) = k.let(row * knobs.parts + part), share(k, part, knobs.parts, length)
            own = (self.own_memory(k, slots, of, kept, item, self.rows * knobs.parts) for of in (self.key, self.place))
            heap = _Heap(k, next(own), next(own), bit_length(kept))

            def offer(key: Expr, at: Expr) -> None:
                heap.replace_root(key, k.load(places, row * length + at) if places else at, kept)

            with k.loop("at", 0, kept) as at:
                heap.put(at, highest(self.key), highest(self.place))
            with k.loop("at", start, start + kept) as at:
                offer(keys(k, row, at, 1), at)
            worst = k.variable(heap.keys.load(k, 0), "worst")
            for at, lanes in vectors_then_scalars(k, start + kept, stop, knobs.lanes):
                with k.when(count((vector := keys(k, row, at, lanes)) < worst) > 0):
                    k.store(seen, 0, vector)
                    with k.loop("lane", 0, lanes) as lane, k.when((key := k.load(seen, lane)) < worst):
                        offer(key, at + lane)
                        k.assign(worst, heap.keys.load(k, 0))
            with k.loop("taken", 0, kept) as taken:
                last = k.let(kept - 1 - taken)
                for target, value in zip(targets, heap.entry(0), strict=True):
                    if target:
                        Span(target).store(k, item * kept + last, value)
                heap.replace_root(*heap.entry(last), last)
        return k.finish()
