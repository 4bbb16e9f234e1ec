"""NEON forms of the operations in `portable.py`. LLVM finds the others by itself."""

from tuner.backends.cpu.emitter import Value
from tuner.backends.cpu.portable import Portable


class Neon(Portable):
    converts_halves = True
    # An instruction barrier takes about as long as x86's pause; `yield` takes no time at all.
    pause = "call void @llvm.aarch64.isb(i32 15)"
    pause_declaration = "declare void @llvm.aarch64.isb(i32)"

    def permute_block(self, table: Value, picks: Value) -> Value:
        return self.out.call(table.type, "llvm.aarch64.neon.tbl1.v16i8", table, picks)

    def dot_quads(self, a: Value, b: Value, total: Value) -> Value:
        if total.type.nbytes % 16 or self.cpu.dot_product != "alike_bytes" or a.type != b.type:
            return super().dot_quads(a, b, total)
        name = "sdot" if a.type.kind == "i" else "udot"
        return self.by_quads(f"llvm.aarch64.neon.{name}.v4i32.v16i8", 16, total, a, b)
