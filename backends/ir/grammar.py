"""The kernel IR.

    kernel = name buffer* scratch* (parallel extent | grid extent+ group+) stmt*
    stmt   = let var = expr | var var = expr | var = expr
           | buffer[index] = expr [streaming] | prefetch buffer[index]
           | for var in start..stop step n [unroll n] stmt* | if expr stmt* else stmt* | barrier
    expr   = constant | size | var | op(expr+) | shuffle(expr+, lane*)
           | buffer[index]                 a scalar index loads adjacent lanes, a vector index gathers
    op     = add sub mul div rem min max and or xor shl shr eq ne lt le
           | select fma mad sqrt floor rint convert bitcast round narrow
           | dot_pairs dot_quads dot_small_quads permute compress count
    type   = (bool | i8..i64 | u8..u64 | f16 | f32 | f64) x lanes

A `size` is an expression of open lengths, which the host evaluates and passes as an argument.
`validator.py` states the type rule of each op. Signed arithmetic must not overflow and unsigned
arithmetic wraps. Integer `div` and `rem` take operands that are not negative; on floats `rem` is C's `fmod`.
`f16` is for storage: it can be moved and converted, nothing more.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from tuner.backends.ir.sizes.symbols import Size, Symbolic, content, exact_quotient

Opcode: TypeAlias = Literal[
    "add", "sub", "mul", "div", "rem", "min", "max", "and", "or", "xor", "shl", "shr",
    "eq", "ne", "lt", "le",
    "select", "fma", "mad", "sqrt", "floor", "rint", "convert", "bitcast", "round", "narrow",
    "dot_pairs", "dot_quads", "dot_small_quads", "permute", "compress", "count",
]  # fmt: skip
COMPARISONS = ("eq", "ne", "lt", "le")


class Type(NamedTuple):
    kind: str  # NumPy's letter: b, i, u or f
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        name = "bool" if self.kind == "b" else f"{self.kind}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return self.times(1)

    @property
    def unsigned(self) -> Type:
        return Type("u", self.bits, self.lanes)

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def nbytes(self) -> int:
        return self.itemsize * self.lanes

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.kind}{self.itemsize}")


BOOL = Type("b", 1)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))


@cache
def type_of(dtype: np.dtype[Any] | str) -> Type:
    """The IR type that stores an element of this dtype. A NumPy bool is a byte, true when it is not zero."""
    dtype = np.dtype(dtype)
    return U8 if dtype.kind == "b" else Type(dtype.kind, 8 * dtype.itemsize)


def _method(name: Opcode, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    if swapped:
        return lambda self, other: binary(name, other, self)
    return lambda self, other: binary(name, self, other)


@dataclass(frozen=True)
class Expr:
    """`==` compares expressions as data; `.eq` and `.ne` compare their values."""

    type: Type

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __floordiv__, __rfloordiv__ = _method("div"), _method("div", True)
    __truediv__, __rtruediv__ = __floordiv__, __rfloordiv__
    __mod__, __rmod__ = _method("rem"), _method("rem", True)
    __lshift__, __rlshift__ = _method("shl"), _method("shl", True)
    __lt__, __gt__ = _method("lt"), _method("lt", True)
    __le__, __ge__ = _method("le"), _method("le", True)
    __and__, __or__, __xor__, __rshift__ = _method("and"), _method("or"), _method("xor"), _method("shr")
    eq, ne = _method("eq"), _method("ne")

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no value until the kernel runs; use select() or when()")


Operand: TypeAlias = Expr | Size | float
Index: TypeAlias = Expr | Size
"""A size or a position: a Python int or a size expression, where it does not depend on the kernel's variables."""


@dataclass(frozen=True)
class Const(Expr):
    value: int | float | tuple[int, ...]  # one for all lanes, or one for each


@dataclass(frozen=True)
class Argument(Expr):
    size: Size


@dataclass(frozen=True)
class Var(Expr):
    name: str


@dataclass(frozen=True)
class Op(Expr):
    name: Opcode
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Shuffle(Expr):
    args: tuple[Expr, ...]
    picks: tuple[int, ...]  # indices into the concatenated lanes of the arguments


@dataclass(frozen=True)
class Load(Expr):
    buffer: Buffer
    index: Expr


ExprKind: TypeAlias = Const | Argument | Var | Op | Shuffle | Load
"""Every `Expr` is one of these. A translator matches on `kind_of(expr)`, so that it cannot leave one out."""


def kind_of(expr: Expr) -> ExprKind:
    return cast(ExprKind, expr)


Space: TypeAlias = Literal["global", "scratch", "local"]
"""Scratch belongs to one thread or work-item, and local memory to one work-group."""


class Buffer(NamedTuple):
    name: str
    type: Type
    space: Space = "global"


@dataclass(frozen=True)
class Let:
    var: Var
    value: Expr
    mutable: bool = False


@dataclass(frozen=True)
class Assign:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Expr
    value: Expr
    streaming: bool = False  # bypass the cache, where the address allows it


@dataclass(frozen=True)
class Prefetch:
    buffer: Buffer
    index: Expr  # may lie outside the buffer


@dataclass(frozen=True)
class For:
    var: Var
    start: Expr
    stop: Expr
    step: int
    unroll: int
    body: tuple[Stmt, ...]


@dataclass(frozen=True)
class If:
    condition: Expr
    then: tuple[Stmt, ...]
    otherwise: tuple[Stmt, ...] = ()


@dataclass(frozen=True)
class Barrier:
    pass


Stmt: TypeAlias = Let | Assign | Store | Prefetch | For | If | Barrier


class GridAxis(NamedTuple):
    """One axis of the outermost loop, whose iterations may run at once and in any order."""

    var: Var
    extent: Size
    group: int | None = None  # the work-group's extent; None for a CPU's parallel loop


OptLevel: TypeAlias = Literal["none", "quick", "full"]


class Signature(NamedTuple):
    """All that is needed to launch a kernel."""

    name: str
    buffers: tuple[str, ...]
    sizes: tuple[Argument, ...]
    scratch: tuple[tuple[Size, Space], ...]  # each buffer's size in bytes, and its memory space
    grid: tuple[tuple[Size, int | None], ...]  # each axis's extent, and its work-group size


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Argument, ...]
    scratch: tuple[tuple[Buffer, Size], ...]  # with their lengths
    grid: tuple[GridAxis, ...]
    body: tuple[Stmt, ...]
    opt_level: OptLevel = "full"  # "quick" suits a kernel that gains little from optimisation

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            self.name,
            tuple(buffer.name for buffer in self.buffers),
            self.sizes,
            tuple((length * buffer.type.itemsize, buffer.space) for buffer, length in self.scratch),
            tuple((axis.extent, axis.group) for axis in self.grid),
        )


def splat(value: Expr, lanes: int) -> Expr:
    """Broadcasts a scalar to every lane. A vector is returned unchanged."""
    if value.type.lanes > 1 or lanes == 1:
        return value
    if isinstance(value, Const):
        return Const(value.type.times(lanes), value.value)
    return Shuffle(value.type.times(lanes), (value,), (0,) * lanes)


def literal(of: Type, value: Size | float) -> Expr:
    """A constant, or an argument. An argument's constant factor stays in the code, where it shows alignment."""
    if not isinstance(value, Symbolic):
        return Const(of, value)
    if of.kind != "i":
        return Op(of, "convert", (literal(I64, value),))
    return Argument(of, cast(Size, exact_quotient(value, content(value)))) * content(value)


def unify(*operands: Operand) -> tuple[Expr, ...]:
    """Broadcasts the operands to one lane count. Numbers and sizes take the type of the first expression."""
    types = [x.type for x in operands if isinstance(x, Expr)]
    lanes = max(t.lanes for t in types)
    return tuple(splat(x if isinstance(x, Expr) else literal(types[0].scalar, x), lanes) for x in operands)


_RIGHT_IDENTITY = {"add": 0, "sub": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}


def binary(name: Opcode, left: Operand, right: Operand) -> Expr:
    a, b = unify(left, right)
    if name in COMPARISONS:
        return Op(BOOL.times(a.type.lanes), name, (a, b))
    if a.type.kind != "f" and a.type == b.type:
        if name in ("add", "mul") and isinstance(a, Const):
            a, b = b, a
        if isinstance(b, Const):
            if b.value == _RIGHT_IDENTITY.get(name):
                return a
            if (name, b.value) in (("mul", 0), ("rem", 1)):
                return Const(a.type, 0)
    return Op(a.type, name, (a, b))
