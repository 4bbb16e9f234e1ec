"""Size expressions as LLVM instructions, for code that runs without Python."""

from collections.abc import Mapping
from functools import reduce
from typing import assert_never

from tuner.backends.cpu.emitter import Emitter, Value, constant
from tuner.backends.ir.grammar import BOOL, F32, F64, I64
from tuner.backends.ir.sizes.symbols import Atom, Size
from tuner.errors import ArgumentError


class NativeSizes:
    """Evaluates each size once, so the code must run from top to bottom. It notes any overflow in `overflowed`."""

    def __init__(self, out: Emitter, given: Mapping[Size, str]) -> None:
        self._out, self.overflowed = out, constant(BOOL, 0)
        self.known = {size: Value(I64, name) for size, name in given.items()}

    def __call__(self, size: Size) -> Value:
        if isinstance(size, int):
            if abs(size) >> 63:
                raise ArgumentError("a length is computed with a number that does not fit in 64 bits; fix the length")
            return constant(I64, size)
        if size not in self.known:
            if isinstance(size, Atom):
                self.known[size] = self._atom(size)
            else:
                terms = (reduce(self.multiply, map(self, monomial), self(n)) for monomial, n in size.terms.items())
                self.known[size] = reduce(self.add, terms)
        return self.known[size]

    def add(self, a: Value, b: Value) -> Value:
        return self._checked("sadd", a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._checked("smul", a, b)

    def compare(self, how: str, a: Value, b: Value | int) -> Value:
        return self._out.value(BOOL, f"icmp {how} {a}, {b if isinstance(b, int) else b.text}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self._out.value(I64, f"select {condition}, {a}, {b}")

    def extreme(self, which: str, *values: Value) -> Value:
        return reduce(lambda a, b: self._out.call(I64, f"llvm.s{which}.i64", a, b), values)

    def _checked(self, name: str, a: Value, b: Value) -> Value:
        out, function = self._out, f"{{ i64, i1 }} @llvm.{name}.with.overflow.i64"
        out.declarations[f"declare {function}(i64, i64)"] = None
        pair = f"{{ i64, i1 }} {out.named(f'call {function}({a}, {b})')}"
        self.overflowed = out.binary("or", self.overflowed, out.value(BOOL, f"extractvalue {pair}, 1"))
        return out.value(I64, f"extractvalue {pair}, 0")

    def _atom(self, atom: Atom) -> Value:
        out, zero = self._out, constant(I64, 0)
        if atom.kind in ("floor", "floor32", "round"):
            length, above, below = atom.operands
            assert isinstance(above, int)
            assert isinstance(below, int)
            product = out.binary("fmul", out.cast("sitofp", self(length), F64), constant(F64, above / below))
            if atom.kind == "floor32":
                product = out.cast("fpext", out.cast("fptrunc", product, F32), F64)
            whole = out.call(F64, "llvm.rint.f64" if atom.kind == "round" else "llvm.floor.f64", product)
            return out.call(I64, "llvm.fptosi.sat.i64.f64", whole)
        values = list(map(self, atom.operands))
        match atom.kind:
            case "min" | "max":
                return self.extreme(atom.kind, *values)
            case "==":
                return out.cast("zext", self.compare("eq", *values), I64)
            case "if":
                return self.select(self.compare("ne", values[0], 0), *values[1:])
            case "broadcast":
                return self.select(
                    self.compare("eq", self.extreme("min", *values), 0), zero, self.extreme("max", *values)
                )
            case "//":
                is_zero = self.compare("eq", values[1], 0)
                a, b = self.select(is_zero, zero, values[0]), self.select(is_zero, constant(I64, 1), values[1])
                rest = out.binary("srem", a, b)
                rounds_up = out.binary(
                    "and", self.compare("ne", rest, 0), self.compare("slt", out.binary("xor", rest, b), 0)
                )
                return out.binary("sub", out.binary("sdiv", a, b), out.cast("zext", rounds_up, I64))
            case "dim":
                raise AssertionError(f"{atom} is not bound")
            case _:
                assert_never(atom.kind)
