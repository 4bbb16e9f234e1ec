"""Writes LLVM instructions as text."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tuner.backends.ir.grammar import Type


def type_name(of: Type) -> str:
    # A half is held as its bits, so that moving one never needs a conversion.
    element = {("f", 32): "float", ("f", 64): "double"}.get((of.kind, of.bits), f"i{of.bits}")
    return element if of.lanes == 1 else f"<{of.lanes} x {element}>"


def overload(of: Type) -> str:
    """A type as it is written in the name of an intrinsic."""
    return f"{f'v{of.lanes}' if of.lanes > 1 else ''}{'f' if of.kind == 'f' and of.bits > 16 else 'i'}{of.bits}"


class Value(NamedTuple):
    type: Type
    text: str

    def __str__(self) -> str:
        return f"{type_name(self.type)} {self.text}"


def _literal(of: Type, value: float) -> str:
    if of.kind == "f":
        return "0x" + struct.pack(">d", of.dtype.type(value)).hex()
    return str(int(value))


def constant(of: Type, value: float | Sequence[int]) -> Value:
    element = type_name(of.scalar)
    if isinstance(value, Sequence):
        return Value(of, f"<{element} {f', {element} '.join(map(str, value))}>")
    return Value(of, _literal(of, value) if of.lanes == 1 else f"splat ({element} {_literal(of, value)})")


class Emitter:
    """The body of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._names = 0

    def fresh(self, name: str = "") -> str:
        self._names += 1
        return f"{name}.{self._names}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def named(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self.do(f"{name} = {instruction}")
        return name

    def value(self, of: Type, instruction: str) -> Value:
        return Value(of, self.named(instruction))

    def binary(self, instruction: str, a: Value, b: Value) -> Value:
        return self.value(a.type, f"{instruction} {a}, {b.text}")

    def cast(self, instruction: str, value: Value, to: Type) -> Value:
        if type_name(value.type) == type_name(to):
            return Value(to, value.text)
        return self.value(to, f"{instruction} {value} to {type_name(to)}")

    def resized(self, value: Value, to: Type) -> Value:
        """Extends or truncates an integer or a bool."""
        extend = "sext" if value.type.kind == "i" else "zext"
        return self.cast("trunc" if to.bits < value.type.bits else extend, value, to.times(value.type.lanes))

    def call(self, result: Type, name: str, *args: Value) -> Value:
        parameters = ", ".join(type_name(arg.type) for arg in args)
        self.declarations[f"declare {type_name(result)} @{name}({parameters})"] = None
        return self.value(result, f"call {type_name(result)} @{name}({', '.join(map(str, args))})")

    def table(self, name: str, content: np.ndarray[tuple[int, ...], np.dtype[np.uint8]]) -> str:
        """Declares a constant byte array, and returns a pointer to it."""
        text = "".join(f"\\{byte:02x}" for byte in content.tobytes())
        self.declarations[f'@{name} = private constant [{content.size} x i8] c"{text}", align 64'] = None
        return f"@{name}"

    def lane(self, vector: Value, position: Value | int) -> Value:
        if vector.type.lanes == 1:
            return vector
        where = f"i32 {position}" if isinstance(position, int) else position
        return self.value(vector.type.scalar, f"extractelement {vector}, {where}")

    def shuffle(self, args: Sequence[Value], picks: Iterable[int]) -> Value:
        """Chooses lanes from any number of values of one type."""
        picks = tuple(picks)
        lanes = args[0].type.lanes
        result = args[0].type.times(len(picks))
        if len(picks) == 1:
            return self.lane(args[picks[0] // lanes], picks[0] % lanes)
        if lanes == 1:
            vector = Value(result, "poison")
            for position, pick in enumerate(picks[:1] if len(args) == 1 else picks):
                vector = self.value(result, f"insertelement {vector}, {args[pick]}, i32 {position}")
            return self.shuffle([vector], picks) if len(args) == 1 else vector
        if len(args) > 2:
            padded = [*args, args[-1]]
            pairs = [self.shuffle(padded[i : i + 2], range(2 * lanes)) for i in range(0, len(args), 2)]
            return self.shuffle(pairs, picks)
        mask = constant(Type("i", 32, len(picks)), picks)
        return self.value(result, f"shufflevector {args[0]}, {args[-1]}, {mask}")

    def split(self, vector: Value, lanes: int) -> list[Value]:
        if vector.type.lanes == lanes:
            return [vector]
        return [self.shuffle([vector], range(i, i + lanes)) for i in range(0, vector.type.lanes, lanes)]

    def join(self, parts: Sequence[Value]) -> Value:
        return parts[0] if len(parts) == 1 else self.shuffle(parts, range(len(parts) * parts[0].type.lanes))
