"""Gives each resized axis its arithmetic and its tables, and blends whole vectors along one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.backends.builder import Builder
from tuner.backends.device import Array, Device
from tuner.backends.expressions import BLOCK_BYTES, bitcast, minimum, shuffle
from tuner.backends.ir import I16, I32, Buffer, Expr, Index, Type, splat, type_of
from tuner.templates.loops import repeat
from tuner.templates.resize.arithmetic import LIMB_BITS, Arithmetic, Fixed, Floating
from tuner.templates.resize.meaning import Resize
from tuner.templates.resize.precision import even_weights, float_dtype, gain, library_weights
from tuner.templates.resize.taps import Taps
from tuner.templates.schedule import Binder

_WEIGHT_BITS = 14
_BETWEEN_BITS = 6
"""Bits after the point that an 8-bit image keeps between two fixed-point passes."""
_MOST_UNROLLED = 6


@dataclass(frozen=True)
class Formats:
    """The number formats of one resize."""

    op: Resize
    dtype: str
    tables: Sequence[Taps]
    device: Device
    general: bool

    @property
    def allows_fixed(self) -> bool:
        """Whether 16-bit fixed point stays within one step of the exact answer."""
        return (
            self.op.mode != "nearest"
            and self.dtype in ("int8", "uint8")
            and len(self.tables) <= 2
            and all(taps.count <= 32 and gain(taps) < 1.99 for taps in self.tables)
        )

    def arithmetic(self, fixed: bool, first: bool, last: bool) -> Arithmetic:
        """The arithmetic of a pass, from its place in the order. `weigh` completes it."""
        element = type_of(self.dtype)
        if self.op.mode == "nearest":
            return Arithmetic(element, element)
        if self.op.rounds_each_pass(self.dtype):
            paired = not self.device.groups
            return Fixed(I16 if paired else I32, element, 0, paired and self.op.like == "pillow", False)
        if fixed:
            shift = _WEIGHT_BITS + _BETWEEN_BITS * (last - first)
            return Fixed(I16, element if last else I16, shift, split=False, halves_to_even=last)
        working = type_of(float_dtype(self.dtype, self.tables))
        if not self.device.has_float64 and element.bits <= 32 and element != I32:
            working = type_of("float32")
        return Floating(working, element if last else working, self.device.has_fma, element.kind == "f")

    def weigh(self, arithmetic: Arithmetic, taps: Taps, binder: Binder) -> tuple[Arithmetic, Array]:
        """The arithmetic for these taps, and their weights by (pixel, limb, tap)."""
        if isinstance(arithmetic, Floating):
            weights = taps.weights.astype(arithmetic.operand.dtype)
            guarded = arithmetic.guarded and (self.general or not weights.all())
            return replace(arithmetic, guarded=guarded), weights[:, None]
        if not isinstance(arithmetic, Fixed):
            return arithmetic, np.empty((taps.size, 0, 1), np.uint8)
        if self.op.rounds_each_pass(self.dtype):
            whole, bits = library_weights(taps, self.op.like)
            arithmetic = replace(arithmetic, shift=binder.size(bits))
        else:
            whole = even_weights(taps, _WEIGHT_BITS)
        limbs = np.empty((taps.size, arithmetic.limbs, taps.count), arithmetic.operand.dtype)
        if arithmetic.split:
            limbs[:, 0], limbs[:, 1] = whole & (1 << LIMB_BITS) - 1, whole >> LIMB_BITS
        else:
            limbs[:, 0] = whole
        return arithmetic, limbs

    def unrolls(self, steps: int) -> bool:
        """A general kernel counts its taps at run time where their number goes with the ratio."""
        return steps <= _MOST_UNROLLED and not (
            self.general and (self.op.antialias or self.op.mode == "area")
        )


@dataclass(frozen=True)
class Pass:
    """A pass whose lanes all belong to the pixels that it is given."""

    arithmetic: Arithmetic
    starts: Buffer
    weights: Buffer
    steps: Index
    unrolled: bool
    last: Index | None  # of the input, if padded taps run past it

    @classmethod
    def bind(cls, formats: Formats, arithmetic: Arithmetic, taps: Taps, binder: Binder) -> "Pass":
        taps = taps.padded(arithmetic.step)
        arithmetic, weights = formats.weigh(arithmetic, taps, binder)
        steps = taps.count // arithmetic.step
        unrolled = formats.unrolls(steps)
        return cls(
            arithmetic,
            binder.table("starts", taps.starts.astype(binder.index_type.dtype)),
            binder.table("weights", weights),
            steps if unrolled else binder.size(steps),
            unrolled,
            taps.length - 1 if taps.count > taps.length else None,
        )

    @property
    def taps(self) -> Index:
        return self.steps * self.arithmetic.step

    def blend(self, k: Builder, pixel: Index, lanes: int, fetch: Callable[[Index], Expr]) -> Expr:
        """The weighted sum of what `fetch` gives for each input pixel that an output pixel depends on."""
        arithmetic, step = self.arithmetic, self.arithmetic.step
        order = _pair_order(lanes) if step == 2 else range(lanes)
        start, sums = k.load_index(self.starts, pixel), arithmetic.begin(k, lanes)
        for i in repeat(k, "tap", self.steps, self.unrolled):
            sources = [start + (i * step + j) for j in range(step)]
            taps = [
                arithmetic.prepare(fetch(s if self.last is None else minimum(s, self.last))) for s in sources
            ]
            weights = [
                k.load(self.weights, (pixel * arithmetic.limbs + limb) * self.taps + i * step, step)
                for limb in range(arithmetic.limbs)
            ]
            if step == 2:
                weights = [bitcast(splat(bitcast(pair, I32), lanes), I16) for pair in weights]
            arithmetic.add(
                k, sums, shuffle(taps, (j * lanes + lane for lane in order for j in range(step))), weights
            )
        result = arithmetic.finish(k, arithmetic.total(sums))
        return k.let(shuffle([result], np.argsort(order).tolist()))


def _pair_order(lanes: int, element: Type = I16) -> Sequence[int]:
    """Lanes in the order that interleaving gives without crossing blocks: the low halves, then the high."""
    half = BLOCK_BYTES // element.itemsize // 2
    return sorted(range(lanes), key=lambda lane: lane // half % 2)
