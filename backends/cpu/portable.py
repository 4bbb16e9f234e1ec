"""The operations that need a particular instruction to be fast, in a form that is right on any CPU."""

import numpy as np

from tuner.backends.cpu.emitter import Emitter, Value, constant, overload, type_name
from tuner.backends.cpu.host import Cpu
from tuner.backends.ir.grammar import BOOL, I16, I32, I64, U8, Type


class Portable:
    """The portable implementations. Each instruction set's subclass overrides those that it can do faster."""

    converts_halves = False
    pause = ""
    """The instruction that a spinning thread repeats, and what it needs declared."""
    pause_declaration = ""

    def __init__(self, cpu: Cpu, out: Emitter) -> None:
        self.cpu = cpu
        self.out = out

    def permute(self, table: Value, picks: Value) -> Value:
        out = self.out
        if table.type.bits == 32:
            lanes = [out.lane(table, out.lane(picks, i)) for i in range(picks.type.lanes)]
            return out.join(lanes)
        blocks = zip(out.split(table, 16), out.split(picks, 16), strict=True)
        return out.join([self.permute_block(*block) for block in blocks])

    def permute_block(self, table: Value, picks: Value) -> Value:
        out = self.out
        inside = out.binary("and", picks, constant(picks.type, 15))
        chosen = out.join([out.lane(table, out.lane(inside, i)) for i in range(16)])
        zero = out.value(BOOL.times(16), f"icmp slt {picks}, zeroinitializer")
        return out.value(table.type, f"select {zero}, {constant(table.type, 0)}, {chosen}")

    def dot_pairs(self, a: Value, b: Value) -> Value:
        out = self.out
        products = out.binary("mul", out.resized(a, I32), out.resized(b, I32))
        even, odd = (out.shuffle([products], range(first, a.type.lanes, 2)) for first in (0, 1))
        return out.binary("add", even, odd)

    def dot_quads(self, a: Value, b: Value, total: Value) -> Value:
        """Widens the even and the odd bytes to 16 bits. x86's `pmaddubsw` would take them as they are, and saturate."""
        for pair in zip(self._widened_bytes(a), self._widened_bytes(b), strict=True):
            total = self.out.binary("add", total, self.dot_pairs(*pair))
        return total

    def dot_small_quads(self, a: Value, b: Value, total: Value) -> Value:
        return self.dot_quads(a, b, total)

    def by_quads(self, intrinsic: str, width: int, total: Value, a: Value, b: Value) -> Value:
        """Calls an intrinsic that takes a total and two registers of `width` bytes."""
        out = self.out
        factors = (out.split(out.cast("bitcast", x, U8.times(x.type.nbytes)), width) for x in (a, b))
        parts = zip(out.split(total, width // 4), *factors, strict=True)
        return out.join([out.call(I32.times(width // 4), intrinsic, *part) for part in parts])

    def _widened_bytes(self, words: Value) -> list[Value]:
        out, shorts = self.out, I16.times(2 * words.type.lanes)
        odd, eight = out.cast("bitcast", words, shorts), constant(shorts, 8)
        shift = "ashr" if words.type.kind == "i" else "lshr"
        return [out.binary(shift, x, eight) for x in (out.binary("shl", odd, eight), odd)]

    def narrow(self, value: Value, to: Type) -> Value:
        limits = np.iinfo(to.dtype)
        for name, limit in (("smax", limits.min), ("smin", limits.max)):
            bound = constant(value.type, limit)
            value = self.out.call(value.type, f"llvm.{name}.{overload(value.type)}", value, bound)
        return self.out.resized(value, to)

    def round(self, value: Value) -> Value:
        whole = self.out.call(value.type, f"llvm.roundeven.{overload(value.type)}", value)
        return self.out.cast("fptosi", whole, I32.times(value.type.lanes))

    def bits_of(self, mask: Value) -> Value:
        return self.out.cast("bitcast", mask, Type("u", mask.type.lanes))

    def count(self, mask: Value) -> Value:
        bits = self.bits_of(mask)
        return self.out.resized(self.out.call(bits.type, f"llvm.ctpop.i{bits.type.bits}", bits), I32)

    def compress(self, value: Value, keep: Value) -> Value:
        """One byte shuffle, looked up by the mask. LLVM's own compress branches on every lane."""
        out, lanes, size = self.out, value.type.lanes, value.type.itemsize
        dropped = ~(np.arange(1 << lanes)[:, None] >> np.arange(lanes)) & 1
        order = np.argsort(dropped, axis=1, kind="stable")
        table = out.table(f"compress{lanes}", (order[:, :, None] * size + np.arange(size)).astype(np.uint8))
        block = U8.times(16)
        row = out.named(f"getelementptr {type_name(block)}, ptr {table}, {out.resized(self.bits_of(keep), I64)}")
        picks = out.value(block, f"load {type_name(block)}, ptr {row}")
        return out.cast("bitcast", self.permute(out.cast("bitcast", value, block), picks), value.type)

    def finish_streaming(self) -> None:
        """Makes streaming stores visible before the task is reported done."""
        self.out.do("fence seq_cst")
