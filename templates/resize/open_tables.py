"""The first launches of a resize with open lengths, which compute the tables that are otherwise constants."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, maximum, minimum, rint, select
from tuner.backends.ir.grammar import F64, I32, I64, Buffer, Const, Expr, Index, Type
from tuner.backends.ir.sizes.symbols import Size, least
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Launch
from tuner.templates.operators.elementwise import magnitude
from tuner.templates.resize.arithmetic import LIMB_BITS, WEIGHT_BITS, Arithmetic, Fixed, Floating
from tuner.templates.resize.meaning.precision import LIBRARY_BITS
from tuner.templates.resize.open_taps import OpenTaps
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import share

_GROUP = 64
_MOST_ITEMS = 4096
_ENTRIES_PER_TASK = 1024
_DRIFTS = 1 << 8
"""Added to a pixel's number of bits if the library's own rounding would change a constant image."""


class Tables(NamedTuple):
    arithmetic: Arithmetic
    starts: Buffer
    weights: Buffer  # by (pixel, limb, tap)
    ring_offsets: Buffer | None


class TableKernel:
    """Builds a launch that fills tables. Its buffers have fixed names, so that axes share its code."""

    def __init__(self, name: str, binder: Binder, device: Device) -> None:
        self.k, self._binder, self._device = Builder(name, I64), binder, device
        self._names: dict[str, str] = {}

    def own(self, table: Buffer) -> Buffer:
        """The kernel's name for one of the plan's tables."""
        name = next((own for own, each in self._names.items() if each == table.name), f"table{len(self._names)}")
        self._names[name] = table.name
        return table._replace(name=name)

    def new(self, name: str, element: Type, length: Size) -> tuple[Buffer, Buffer]:
        """A new table, as the plan names it and as the kernel does."""
        table = self._binder.computed_table(name, element, length)
        return table, self.own(table)

    @contextmanager
    def share(self, rows: Size, entries: Size) -> Iterator[tuple[Expr, Expr]]:
        """Opens the outermost loop, and yields an item's range of the rows. `entries` measures the work."""
        k, limits = self.k, self._device.groups
        items = least(rows, _MOST_ITEMS) if limits else least(self._device.threads, entries // _ENTRIES_PER_TASK + 1)
        items = items if entries else 1
        if limits:
            with k.grid([items], [min(_GROUP, limits.items, limits.items_by_axis[0])]) as (item,):
                yield share(k, item, items, rows)
        else:
            with k.parallel(items) as item:
                yield share(k, item, items, rows)
        self._binder.first_launches.append(Launch(k.finish("quick"), self._names))


def open_tables(
    taps: OpenTaps, arithmetic: Arithmetic, binder: Binder, device: Device, ring: tuple[Size, Size] | None = None
) -> Tables:
    """`ring` is the number of rows and the pitch of the ring that the pass reads, if it reads one."""
    kernel, count, size = TableKernel("taps_kernel", binder, device), taps.count, taps.size
    k, is_library = kernel.k, taps.op.rounds_each_pass(taps.dtype)
    starts, own_starts = kernel.new("starts", binder.index_type, size)
    offsets, own_offsets = kernel.new("places", binder.index_type, size * count) if ring else (None, None)
    weights = binder.computed_table("weights", arithmetic.operand, size * arithmetic.limbs * count)
    exact = binder.computed_table("exact", F64, size * count * bool(arithmetic.limbs))
    bits = binder.computed_table("bits", I32, size * is_library)
    skips = bool(ring) and isinstance(arithmetic, Floating) and arithmetic.guarded

    with kernel.share(size, 0 if taps.is_sequential else size * count) as own:
        running = k.variable(taps.ratio * 0.5 if taps.is_sequential else 0, "running")
        with k.loop("pixel", *own) as pixel:
            row = _Row(k, kernel.own(exact), k.let(pixel * count), count)
            start = _weigh(taps, pixel, row) if arithmetic.limbs else taps.nearest(k, pixel, running)
            k.store(own_starts, pixel, convert(start, binder.index_type))
            if taps.is_sequential:
                k.assign(running, running + taps.ratio)
            if is_library:
                k.store(kernel.own(bits), pixel, _library_bits(row, taps.op.like == "torch"))
            elif isinstance(arithmetic, Fixed):
                _store_fixed(row, kernel.own(weights), arithmetic, Const(F64, 1 << WEIGHT_BITS), Const(I32, 1).ne(0))
            elif arithmetic.limbs:
                for tap, weight in row.weights():
                    k.store(kernel.own(weights), row.first + tap, convert(weight, arithmetic.operand))
            if ring and own_offsets:
                with k.loop("tap", 0, count) as tap:
                    place = (start + tap) % ring[0]
                    if skips:
                        place = select(k.load(kernel.own(weights), row.first + tap).eq(0.0), ring[0], place)
                    k.store(own_offsets, row.first + tap, convert(place * ring[1], binder.index_type))
    if isinstance(arithmetic, Fixed) and is_library:
        arithmetic = _round_as_library(taps, arithmetic, (exact, bits, weights), binder, device)
    return Tables(arithmetic, starts, weights, offsets)


class _Row(NamedTuple):
    """One pixel's weights in float64."""

    k: Builder
    table: Buffer
    first: Expr
    length: Size

    def weights(self) -> Iterator[tuple[Expr, Expr]]:
        with self.k.loop("tap", 0, self.length) as tap:
            yield tap, self.k.load(self.table, self.first + tap)


def _weigh(taps: OpenTaps, pixel: Expr, row: _Row) -> Expr:
    """Stores a pixel's weights, which sum to one, and returns the input pixel that they start at."""
    k, last, (first, weight_of) = row.k, taps.length - 1, taps.filter(row.k, pixel)
    start = k.let(minimum(maximum(first, 0), maximum(taps.length - taps.count, 0)), "start")

    def place(tap: Index) -> Expr:
        return k.let(row.first + minimum(maximum(first + tap, 0), last) - start)

    with k.loop("tap", 0, row.length) as tap:
        k.store(row.table, row.first + tap, Const(F64, 0.0))
    total = k.variable(Const(F64, 0.0), "total")
    with k.loop("tap", 0, taps.reach) as tap:
        weight, at = k.let(weight_of(tap)), place(tap)
        if taps.op.exclude_outside or taps.op.mode == "area":
            weight = k.let(select((first + tap >= 0) & (first + tap <= last), weight, 0.0))
        k.store(row.table, at, k.load(row.table, at) + weight)
        k.assign(total, total + weight)
    with k.when(total.eq(0.0)):  # nothing is left of the filter, so take the middle of it
        k.store(row.table, place((taps.reach - 1) // 2), Const(F64, 1.0))
        k.assign(total, 1.0)
    for tap, weight in row.weights():
        k.store(row.table, row.first + tap, weight / total)
    return start


def _rounded(k: Builder, value: Expr) -> Expr:
    """To nearest, with ties away from zero."""
    value = k.let(value)
    return convert(value + select(value < 0.0, Const(F64, -0.5), 0.5), I32)


def _library_bits(row: _Row, as_torch: bool) -> Expr:
    """The most fractional bits that one pixel allows; see `library_weights`."""
    k, one = row.k, float(1 << LIBRARY_BITS)
    gain, largest, total = (k.variable(Const(of, 0), "so_far") for of in (F64, F64, I32))
    for _, weight in row.weights():
        size = k.let(magnitude(weight))
        k.assign(gain, gain + size)
        k.assign(largest, select(size > largest, size, largest))
        k.assign(total, total + _rounded(k, weight * one))
    bits, unit = k.variable(Const(I32, LIBRARY_BITS), "bits"), k.variable(Const(F64, one), "unit")
    with k.loop("attempt", 0, 12 if as_torch else 8):
        overflows = gain * unit > 2 * one
        with k.when(overflows | (largest * unit + 0.5 >= 2.0**15) if as_torch else overflows):
            k.assign(bits, bits - 1)
            k.assign(unit, unit * 0.5)
    drift = k.let(total - (1 << LIBRARY_BITS))
    return bits + select(maximum(drift, 0 - drift) > (1 << LIBRARY_BITS) // 510, Const(I32, _DRIFTS), 0)  # type: ignore[arg-type]


def _round_as_library(
    taps: OpenTaps, arithmetic: Fixed, tables: tuple[Buffer, Buffer, Buffer], binder: Binder, device: Device
) -> Fixed:
    """A second launch, since the number of bits depends on the weights of all pixels."""
    kernel = TableKernel("rounding_kernel", binder, device)
    k, (exact, allowed, weights), (shift, own_shift) = kernel.k, map(kernel.own, tables), kernel.new("shift", I32, 1)
    with kernel.share(taps.size, taps.size * taps.count) as (first, end):
        bits, most = k.variable(Const(I32, LIBRARY_BITS), "bits"), k.variable(Const(I32, 0), "most")
        with k.loop("pixel", 0, taps.size) as pixel:
            own = k.load(allowed, pixel)
            k.assign(bits, minimum(bits, own % _DRIFTS))
            k.assign(most, maximum(most, own))
        with k.when(first.eq(0) & (end > 0)):
            k.store(own_shift, 0, bits)
        with k.loop("pixel", first, end) as pixel:
            row = _Row(k, exact, k.let(pixel * taps.count), taps.count)
            _store_fixed(row, weights, arithmetic, k.let(convert(1 << bits, F64)), k.let(most >= _DRIFTS))
    return replace(arithmetic, shift=shift)


def _store_fixed(row: _Row, table: Buffer, arithmetic: Fixed, one: Expr, is_even: Expr) -> None:
    """Stores weights in fixed point. If `is_even`, each carries the rounding error of those before."""
    k = row.k
    running, done = row.k.variable(Const(F64, 0.0), "running"), row.k.variable(Const(I32, 0), "done")
    for tap, weight in row.weights():
        k.assign(running, running + weight)
        whole = k.let(select(is_even, convert(rint(running * one), I32) - done, _rounded(k, weight * one)))
        k.assign(done, done + whole)
        for limb, part in enumerate(
            [whole & (1 << LIMB_BITS) - 1, whole >> LIMB_BITS] if arithmetic.split else [whole]
        ):
            k.store(table, row.first * arithmetic.limbs + limb * row.length + tap, convert(part, table.type))
