"""SSE4, AVX2 and AVX-512 forms of the operations in `portable.py`."""

from collections.abc import Mapping

from tuner.backends.cpu.emitter import Emitter, Value, constant
from tuner.backends.cpu.host import Cpu
from tuner.backends.cpu.portable import Portable
from tuner.backends.ir.grammar import BOOL, F32, I16, I32, U8, Type

# Intrinsics, keyed by operand size in bytes.
_SHUFFLE_BYTES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
_PERMUTE_WORDS = {32: "avx2.permd", 64: "avx512.permvar.si.512"}
_PERMUTE_TWO = {32: "avx512.vpermi2var.d.256", 64: "avx512.vpermi2var.d.512"}
_DOT_PAIRS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_DOT_BYTE_PAIRS = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_PACK = {
    ("i", 16): {16: "sse2.packssdw.128", 32: "avx2.packssdw", 64: "avx512.packssdw.512"},
    ("u", 16): {16: "sse41.packusdw", 32: "avx2.packusdw", 64: "avx512.packusdw.512"},
    ("i", 8): {16: "sse2.packsswb.128", 32: "avx2.packsswb", 64: "avx512.packsswb.512"},
    ("u", 8): {16: "sse2.packuswb.128", 32: "avx2.packuswb", 64: "avx512.packuswb.512"},
}


class X86(Portable):
    pause = "call void @llvm.x86.sse2.pause()"
    pause_declaration = "declare void @llvm.x86.sse2.pause()"

    def __init__(self, cpu: Cpu, out: Emitter) -> None:
        super().__init__(cpu, out)
        self.converts_halves = "f16c" in cpu.features

    def _width(self, nbytes: int) -> int:
        """The size in bytes of the widest register that divides `nbytes`, or 0 if none does."""
        return next((n for n in (64, 32, 16) if n <= self.cpu.vector_bytes and nbytes % n == 0), 0)

    def _by_register(self, names: Mapping[int, str], result: Type, a: Value, b: Value) -> Value:
        width = self._width(a.type.nbytes)
        parts = zip(*(self.out.split(x, width // x.type.itemsize) for x in (a, b)), strict=True)
        part_type = result.times(width // result.itemsize)
        return self.out.join([self.out.call(part_type, f"llvm.x86.{names[width]}", *p) for p in parts])

    def permute(self, table: Value, picks: Value) -> Value:
        out, width = self.out, picks.type.nbytes
        if table.type.bits == 8:
            return self._by_register(_SHUFFLE_BYTES, table.type, table, picks)
        if width not in _PERMUTE_WORDS or width > self.cpu.vector_bytes:
            return super().permute(table, picks)
        one = f"llvm.x86.{_PERMUTE_WORDS[width]}"
        if table.type.nbytes == width:
            return out.call(picks.type, one, table, picks)
        if table.type.nbytes != 2 * width:
            return super().permute(table, picks)
        lanes = picks.type.lanes
        low, high = out.split(table, lanes)
        if self.cpu.vector_bytes == 64:
            return out.call(picks.type, f"llvm.x86.{_PERMUTE_TWO[width]}", low, picks, high)
        is_high = out.value(BOOL.times(lanes), f"icmp sgt {picks}, {constant(picks.type, lanes - 1).text}")
        low, high = (out.call(picks.type, one, half, picks) for half in (low, high))
        return out.value(picks.type, f"select {is_high}, {high}, {low}")

    def dot_pairs(self, a: Value, b: Value) -> Value:
        return self._by_register(_DOT_PAIRS, I32, a, b) if self._width(a.type.nbytes) else super().dot_pairs(a, b)

    def dot_quads(self, a: Value, b: Value, total: Value) -> Value:
        width = self._width(total.type.nbytes)
        if not width or self.cpu.dot_product != "mixed_bytes" or a.type == b.type:
            return super().dot_quads(a, b, total)
        factors = (a, b) if a.type.kind == "u" else (b, a)
        return self.by_quads(f"llvm.x86.avx512.vpdpbusd.{8 * width}", width, total, *factors)

    def dot_small_quads(self, a: Value, b: Value, total: Value) -> Value:
        if not self._width(total.type.nbytes) or self.cpu.dot_product != "pairs" or a.type == b.type:
            return self.dot_quads(a, b, total)
        factors = (
            self.out.cast("bitcast", x, U8.times(x.type.nbytes)) for x in ((a, b) if a.type.kind == "u" else (b, a))
        )
        pairs = self._by_register(_DOT_BYTE_PAIRS, I16, *factors)
        return self.out.binary("add", total, self.dot_pairs(pairs, constant(pairs.type, 1)))

    def narrow(self, value: Value, to: Type) -> Value:
        out, ratio = self.out, value.type.bits // to.bits
        width = self._width(value.type.nbytes // ratio)
        if value.type.bits > 32 or not width:
            return self.narrow(self.narrow(value, I16), to) if (ratio, to.bits) == (4, 8) else super().narrow(value, to)
        parts = out.split(value, width // value.type.itemsize)
        for step in [I16, to] if ratio == 4 else [to]:
            name, result = f"llvm.x86.{_PACK[step.kind, step.bits][width]}", step.times(width // step.itemsize)
            parts = [out.call(result, name, *parts[i : i + 2]) for i in range(0, len(parts), 2)]
        # A pack works on each block of 16 bytes by itself, so each block holds a run from every operand.
        # The shuffle that restores the order is explicit, and merges with any that follows.
        run = 16 // value.type.itemsize
        order = sorted(range(width // to.itemsize), key=lambda lane: lane // run % ratio)
        return out.join([out.shuffle([part], order) for part in parts])

    def round(self, value: Value) -> Value:
        width = self._width(value.type.nbytes)
        if not width or value.type.scalar != F32:
            return super().round(value)
        out, result = self.out, I32.times(width // 4)
        name = {16: "sse2.cvtps2dq", 32: "avx.cvt.ps2dq.256", 64: "avx512.mask.cvtps2dq.512"}[width]
        # The AVX-512 form also takes a fill value, a mask of lanes and "the current rounding mode".
        more = [constant(result, 0), constant(I16, -1), constant(I32, 4)] if width == 64 else []
        return out.join([out.call(result, f"llvm.x86.{name}", p, *more) for p in out.split(value, result.lanes)])

    def finish_streaming(self) -> None:
        self.out.declarations["declare void @llvm.x86.sse.sfence()"] = None
        self.out.do("call void @llvm.x86.sse.sfence()")
