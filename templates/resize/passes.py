"""Gives each resized axis its arithmetic and its tables, and blends whole vectors along one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import BLOCK_BYTES, bitcast, minimum, shuffle
from tuner.backends.ir.grammar import I16, I32, U8, U16, Buffer, Expr, Index, splat, type_of
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import Size, is_nonnegative
from tuner.backends.runtime.device import Array, Device
from tuner.templates.resize.arithmetic import LIMB_BITS, WEIGHT_BITS, Arithmetic, Fixed, Floating
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.precision import MOST_FLOAT32_TAPS, even_weights, gain, library_weights
from tuner.templates.resize.meaning.taps import Taps
from tuner.templates.resize.meaning.wide_pass import WidePass
from tuner.templates.resize.open_tables import open_tables
from tuner.templates.resize.open_taps import OpenTaps
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import repeat
from tuner.templates.scheduling.sizing import Sizing

_INTERMEDIATE_BITS = 6
"""Fractional bits that an 8-bit image keeps between two fixed-point passes."""
_MOST_UNROLLED = 6
_MOST_FIXED_TAPS = 32

Table: TypeAlias = Taps | OpenTaps


@dataclass(frozen=True)
class Formats:
    """The number formats of one resize."""

    op: Resize
    dtype: str
    tables: Sequence[Table]
    device: Device
    sizing: Sizing

    @cached_property
    def allows_fixed(self) -> bool:
        """Whether 16-bit fixed point stays within one step of the exact answer."""
        return (
            self.op.mode != "nearest"
            and not self.op.rounds_each_pass(self.dtype)
            and self.dtype in ("int8", "uint8")
            and len(self.tables) <= 2
            and self.sizing.expects_at_most(self._longest, _MOST_FIXED_TAPS)
            and all(gain(taps) < 1.99 if isinstance(taps, Taps) else self._has_low_gain for taps in self.tables)
        )

    @property
    def _has_low_gain(self) -> bool:
        """Whether the filter amplifies a value less than twice, at any scale."""
        op = self.op
        is_mild = not (op.exclude_outside or op.antialias) and -1 <= op.cubic_coeff_a <= 0
        return op.mode in ("linear", "area") or is_mild

    @cached_property
    def _longest(self) -> Size:
        return reduce(upper_bound, (taps.count for taps in self.tables))

    @cached_property
    def _total(self) -> Size:
        return sum(taps.count for taps in self.tables)

    @property
    def _allows_float32(self) -> bool:
        """As `float_dtype`, which is for known lengths."""
        is_wide = isinstance(self.op, WidePass) or self.dtype in ("float64", "int32")
        return not is_wide and self.sizing.expects_at_most(self._total + 1, MOST_FLOAT32_TAPS + 1)

    def state_needs(self, arithmetic: Arithmetic, binder: Binder) -> None:
        """States the number of taps up to which the arithmetic is precise enough."""
        if isinstance(arithmetic, Fixed) and not self.op.rounds_each_pass(self.dtype):
            binder.need_margin(self._longest, _MOST_FIXED_TAPS - self._longest)
        elif isinstance(arithmetic, Floating) and self._allows_float32:
            binder.need_margin(self._total + 1, MOST_FLOAT32_TAPS - self._total)  # one more, to differ from `_longest`

    def arithmetic(self, fixed: bool, first: bool, last: bool) -> Arithmetic:
        """The arithmetic of a pass, given whether it is the first or the last. `weigh` completes it."""
        element = type_of(self.dtype)
        if self.op.mode == "nearest":
            return Arithmetic(element, element)
        if self.op.rounds_each_pass(self.dtype):
            paired = not self.device.groups
            return Fixed(I16 if paired else I32, element, 0, paired and self.op.like == "pillow", False)
        if fixed:
            shift = WEIGHT_BITS + _INTERMEDIATE_BITS * (last - first)
            return Fixed(I16, element if last else I16, shift, split=False, halves_to_even=last)
        working = type_of("float32" if self._allows_float32 else "float64")
        if not self.device.has_float64 and element.bits <= 32 and element != I32:
            working = type_of("float32")
        if isinstance(self.op, WidePass):
            return Floating(working, element, guarded=False, as_pillow=True)
        return Floating(working, element if last else working, element.kind == "f")

    def weigh(self, arithmetic: Arithmetic, taps: Taps) -> tuple[Arithmetic, Array]:
        """The arithmetic for these taps, and their weights by (pixel, limb, tap)."""
        if isinstance(arithmetic, Floating):
            weights = taps.weights.astype(arithmetic.operand.dtype)
            guarded = arithmetic.guarded and not weights.all()
            return replace(arithmetic, guarded=guarded), weights[:, None]
        if not isinstance(arithmetic, Fixed):
            return arithmetic, np.empty((taps.size, 0, 1), np.uint8)
        if self.op.rounds_each_pass(self.dtype):
            whole, bits = library_weights(taps, self.op.like)
            arithmetic = replace(arithmetic, shift=bits)
        else:
            whole = even_weights(taps, WEIGHT_BITS)
        limbs = np.empty((taps.size, arithmetic.limbs, taps.count), arithmetic.operand.dtype)
        if arithmetic.split:
            limbs[:, 0], limbs[:, 1] = whole & (1 << LIMB_BITS) - 1, whole >> LIMB_BITS
        else:
            limbs[:, 0] = whole
        return arithmetic, limbs

    def unrolls(self, steps: Size) -> bool:
        """Whether to unroll the taps: not if their number is open, or nested passes would bloat the code."""
        return isinstance(steps, int) and steps <= _MOST_UNROLLED and len(self.tables) <= 3


@dataclass(frozen=True)
class Pass:
    """A pass that gives all lanes the same weights, or, for a vector of pixels, gathers each one's."""

    arithmetic: Arithmetic
    starts: Buffer
    weights: Buffer
    steps: Index
    vector_bytes: int
    unrolled: bool = False
    last: Index | None = None  # the input's last index, if padded taps run past it
    ring_offsets: Buffer | None = None  # the offset of each tap's row in the ring buffer
    ring_unit: Size = 1  # what those offsets are multiplied by
    reads_zero_row: bool = False  # zero-weight taps read the row of zeros after the ring's last row

    @classmethod
    def bind(
        cls,
        formats: Formats,
        arithmetic: Arithmetic,
        taps: Table,
        binder: Binder,
        vector_bytes: int = BLOCK_BYTES,
        ring: tuple[Any, Any] | None = None,
    ) -> "Pass":
        """`ring` is the number of rows and the pitch of the ring that the pass reads, if it reads one."""
        taps = taps.padded(arithmetic.step)
        formats.state_needs(arithmetic, binder)
        if isinstance(taps, OpenTaps):
            arithmetic, starts, weights, ring_offsets = open_tables(taps, arithmetic, binder, formats.device, ring)
        else:
            arithmetic, values = formats.weigh(arithmetic, taps)
            starts = binder.table("starts", taps.starts.astype(binder.index_type.dtype))
            weights, ring_offsets = binder.table("weights", values), None
            if ring:
                slots = (taps.starts[:, None] + np.arange(taps.count)) % ring[0]
                if isinstance(arithmetic, Floating) and arithmetic.guarded:
                    slots[values[:, 0] == 0] = ring[0]
                ring_offsets = binder.table("places", slots * (ring[1] if isinstance(ring[1], int) else 1))
        skips = bool(ring) and isinstance(arithmetic, Floating) and arithmetic.guarded
        steps = taps.count // arithmetic.step
        return cls(
            arithmetic=replace(arithmetic, guarded=False) if skips else arithmetic,  # type: ignore[call-arg]
            starts=starts,
            weights=weights,
            steps=steps,
            unrolled=formats.unrolls(steps),
            last=None if is_nonnegative(taps.length - taps.count) else taps.length - 1,
            ring_offsets=ring_offsets,
            ring_unit=ring[1] if ring and isinstance(taps, Taps) and not isinstance(ring[1], int) else 1,
            reads_zero_row=skips,
            vector_bytes=vector_bytes,
        )

    @property
    def taps(self) -> Index:
        return self.steps * self.arithmetic.step

    def blend(self, k: Builder, pixel: Index, lanes: int, fetch: Callable[[Index], Expr]) -> Expr:
        """The weighted sum for an output pixel. `fetch` takes each tap's input pixel, or its offset in the ring."""
        arithmetic, step = self.arithmetic, self.arithmetic.step
        start, sums = k.load_index(self.starts, pixel), arithmetic.begin(k, lanes)

        def source(tap: Index) -> Index:
            if self.ring_offsets:
                return k.load_index(self.ring_offsets, pixel * self.taps + tap) * self.ring_unit
            return start + tap if self.last is None else minimum(start + tap, self.last)

        order: Sequence[int] = range(lanes)
        for i in repeat(k, "tap", self.steps, self.unrolled):
            taps = [fetch(source(i * step + j)) for j in range(step)]
            weights = [
                k.load(self.weights, (pixel * arithmetic.limbs + limb) * self.taps + i * step, step)
                for limb in range(arithmetic.limbs)
            ]
            if step == 2:
                order, pairs = self._interleave(*taps)
                arithmetic.add(k, sums, pairs, [bitcast(splat(bitcast(w, I32), lanes), I16) for w in weights])
            else:
                arithmetic.add(k, sums, arithmetic.prepare(taps[0]), weights)
        result = arithmetic.finish(k, arithmetic.total(sums))
        return k.let(shuffle([result], np.argsort(order).tolist()))

    def blend_held(self, k: Builder, pixel: Index, taps: Sequence[Expr]) -> Expr:
        """As `blend`, given each tap's values. The pass must be unrolled."""
        remaining = iter(taps)
        return self.blend(k, pixel, taps[0].type.lanes, lambda _: next(remaining))

    def _interleave(self, a: Expr, b: Expr) -> tuple[list[int], Expr]:
        """The lanes of two taps as i16 pairs, and the order that they are then in.

        That order comes from unpacking within 16-byte blocks. Packing the results undoes most of it.
        """
        lanes = a.type.lanes
        if a.type.scalar == U8 and lanes >= BLOCK_BYTES:
            # Bytes are interleaved in pairs, and a mask and a shift then separate the even from the odd ones.
            twos, pairs = self._interleave(bitcast(a, I16), bitcast(b, I16))
            words = bitcast(pairs, U16)
            per = min(self.vector_bytes // I32.itemsize, len(twos))
            order = [2 * two + odd for i in range(0, len(twos), per) for odd in (0, 1) for two in twos[i : i + per]]
            picks = (i + odd + j for i in range(0, lanes, 2 * per) for odd in (0, lanes) for j in range(2 * per))
            return order, bitcast(shuffle([words & 0xFF, words >> 8], picks), I16)
        register = self.vector_bytes // I16.itemsize
        order = sorted(range(lanes), key=lambda lane: (lane // register, lane // 4 % 2))
        return order, self.arithmetic.prepare(shuffle([a, b], (i + j for i in order for j in (0, lanes))))
