"""The IR's operations that have no Python operator."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.grammar import Argument, Const, Expr, Index, Op, Operand, Shuffle, Type, Var, splat, unify
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import Size, Symbolic, content, least
from tuner.errors import InvalidKernelError

BLOCK_BYTES = 16
"""Every instruction set can shuffle bytes within a block of this size."""


_ON_SIZES: dict[ir.Opcode, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "rem": operator.mod,
    "min": least,
    "max": upper_bound,
    "convert": operator.pos,
}


def minimum(a: Index, b: Index) -> Index:
    return ir.binary("min", a, b) if isinstance(a, Expr) or isinstance(b, Expr) else least(a, b)


def maximum(a: Index, b: Index) -> Index:
    return ir.binary("max", a, b) if isinstance(a, Expr) or isinstance(b, Expr) else upper_bound(a, b)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    a, b = unify(then, otherwise)
    lanes = max(a.type.lanes, condition.type.lanes)
    return Op(a.type.times(lanes), "select", tuple(splat(x, lanes) for x in (condition, a, b)))


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """a * b + c with one rounding."""
    args = unify(a, b, c)
    return Op(args[0].type, "fma", args)


def mad(a: Expr, b: Operand, c: Operand) -> Expr:
    """a * b + c, with one rounding on a device that has a fused multiply-add, and with two on any other."""
    args = unify(a, b, c)
    return Op(args[0].type, "mad", args)


def sqrt(value: Expr) -> Expr:
    return Op(value.type, "sqrt", (value,))


def floor(value: Expr) -> Expr:
    return Op(value.type, "floor", (value,))


def rint(value: Expr) -> Expr:
    """Rounds to the nearest whole float, ties to even."""
    return Op(value.type, "rint", (value,))


def convert(value: Expr, to: Type) -> Expr:
    """Integers wrap and floats round to nearest. A float that becomes an integer is truncated, and must fit."""
    to = to.times(value.type.lanes)
    return value if value.type == to else Op(to, "convert", (value,))


def bitcast(value: Expr, to: Type) -> Expr:
    """Reinterprets the bytes as elements of `to`, in as many lanes as they fill."""
    to = to.times(value.type.nbytes // to.itemsize)
    return value if value.type == to else Op(to, "bitcast", (value,))


def round_to_int(value: Expr) -> Expr:
    """Rounds to the nearest i32, ties to even. The result must fit."""
    return Op(ir.I32.times(value.type.lanes), "round", (value,))


def narrow(value: Expr, to: Type) -> Expr:
    """Converts a signed integer to a narrower type, with saturation."""
    to = to.times(value.type.lanes)
    return value if value.type == to else Op(to, "narrow", (value,))


def dot_pairs(a: Expr, b: Expr) -> Expr:
    """Lane i is a[2i] * b[2i] + a[2i + 1] * b[2i + 1], from i16 to i32."""
    return Op(ir.I32.times(a.type.lanes // 2), "dot_pairs", (a, b))


def dot_quads(a: Expr, b: Expr, total: Expr, are_small: bool = False) -> Expr:
    """Adds to each i32 lane of `total` the products of the four bytes in that lane of `a` and of `b`.

    The bytes of a u32 are unsigned, and those of an i32 signed. Nothing saturates, and the total wraps. `are_small`
    promises that the first two products sum to an int16, and so do the last two.
    """
    return Op(total.type, "dot_small_quads" if are_small else "dot_quads", unify(a, b, total))


def permute(table: Expr, picks: Expr) -> Expr:
    """Lanes of `table` chosen at run time.

    u32 picks choose from the whole table. u8 picks choose within their own block of 16 bytes, and a pick
    of 128 gives zero.
    """
    return Op(picks.type, "permute", (table, picks))


def compress(value: Expr, keep: Expr) -> Expr:
    """Moves the kept lanes to the front, in order. The other lanes are undefined."""
    return Op(value.type, "compress", (value, keep))


def count(mask: Expr) -> Expr:
    """How many lanes are true."""
    return Op(ir.I32, "count", (mask,))


def shuffle(args: Sequence[Expr], picks: Iterable[int]) -> Expr:
    picks = tuple(picks)
    if len(args) == 1 and picks == tuple(range(args[0].type.lanes)):
        return args[0]
    return Shuffle(args[0].type.times(len(picks)), tuple(args), picks)


def concatenate(args: Sequence[Expr]) -> Expr:
    return shuffle(args, range(sum(arg.type.lanes for arg in args)))


def zeros(of: Type) -> Expr:
    return bitcast(Const(of.unsigned, 0), of)


def lane_values(element: Type, values: Iterable[int]) -> Expr:
    """A constant with its own value in each lane."""
    values = tuple(values)
    return Const(element.times(len(values)), values if len(values) > 1 else values[0])


def known_factor(value: Index, factors: Mapping[str, int]) -> int:
    """A known divisor of an integer expression, given a known divisor of each variable in `factors`."""
    match value:
        case int(number) | Const(value=int(number)):
            return abs(number)
        case Symbolic():
            return content(value)
        case Var(name=name):
            return factors.get(name, 1)
        case Op(name="mul", args=args):
            return math.prod(known_factor(arg, factors) for arg in args)
        case Op(name="add" | "sub" | "min" | "max" | "rem" | "select" as name, args=args):
            return math.gcd(*(known_factor(arg, factors) for arg in args[name == "select" :]))
    return 1


def as_size(extent: Index) -> Size:
    """An extent as the host computes it. It cannot depend on a variable of the kernel."""
    match extent:
        case int() | Symbolic():
            return extent
        case Const(value=int(size)) | Argument(size=size):
            return size
        case Op(name=name, args=args) if name in _ON_SIZES:
            return _ON_SIZES[name](*map(as_size, args))
    raise InvalidKernelError("the extent of a grid, or the length of a buffer, depends on a variable of the kernel")
