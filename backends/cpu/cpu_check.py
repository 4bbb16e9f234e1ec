"""LLVM IR for `i1 @cpu_is_supported()`, which tells at run time whether code for a CPU can run on this one."""

from collections import defaultdict
from dataclasses import replace

from tuner.backends.cpu.cpuid import CPUID, EAX, ECX, EXTENDED, FEATURE_BITS, OSXSAVE, SAVED_REGISTERS
from tuner.backends.cpu.emitter import Emitter
from tuner.backends.cpu.host import AT_HWCAP, HWCAP_DOTPROD, Cpu

_HAS_DOT_PRODUCT = f"""define i1 @cpu_is_supported() nounwind {{
  %features = call i64 @getauxval(i64 {AT_HWCAP})
  %bit = and i64 %features, {HWCAP_DOTPROD}
  %has = icmp ne i64 %bit, 0
  ret i1 %has
}}
declare i64 @getauxval(i64)"""


def baseline(cpu: Cpu) -> Cpu:
    """The CPU with only the features that its whole architecture has."""
    if cpu.is_arm:
        return replace(cpu, features=frozenset({"neon"}))
    return replace(cpu, name="x86-64", features=frozenset({"sse2"}))


def check_source(cpu: Cpu) -> str:
    """Returns the LLVM IR of the check, which must be compiled for the baseline CPU."""
    if cpu.features == baseline(cpu).features or (cpu.is_arm and "linux" not in cpu.triple):
        return "define i1 @cpu_is_supported() { ret i1 true }"
    if cpu.is_arm:
        return _HAS_DOT_PRODUCT
    masks = defaultdict[tuple[int, int], int](int)
    for place, bit in map(FEATURE_BITS.__getitem__, sorted(cpu.features)):
        masks[place] |= 1 << bit
    saved = next((mask for feature, mask in SAVED_REGISTERS.items() if feature in cpu.features), 0)
    masks[1, ECX] |= OSXSAVE if saved else 0
    out = Emitter()

    def read(leaf: int, register: int) -> str:
        out.do(f"call void @cpuid(i32 {leaf}, ptr %registers)")
        return out.named(f"load i32, ptr {out.named(f'getelementptr i32, ptr %registers, i64 {register}')}")

    def require(comparison: str) -> None:
        met = out.fresh("met")
        out.do(f"br i1 {out.named(comparison)}, label %{met}, label %unsupported")
        out.label(met)

    out.do("%registers = alloca [4 x i32]")
    for (leaf, register), mask in masks.items():
        require(f"icmp uge i32 {read(leaf & EXTENDED, EAX)}, {leaf}")  # an unsupported leaf returns garbage
        require(f"icmp eq i32 {out.named(f'and i32 {read(leaf, register)}, {mask}')}, {mask}")
    if saved:
        state = out.named("call i64 @llvm.x86.xgetbv(i32 0)")
        require(f"icmp eq i64 {out.named(f'and i64 {state}, {saved}')}, {saved}")
    code = ", ".join(f"i8 {byte}" for byte in CPUID)
    return "\n".join(
        [
            "define i1 @cpu_is_supported() nounwind {",
            *out.lines,
            "  ret i1 true\nunsupported:\n  ret i1 false\n}",
            f"define void @cpuid(i32, ptr) naked noinline nounwind optnone prologue [{len(CPUID)} x i8] [{code}] {{",
            "  ret void\n}",
            "declare i64 @llvm.x86.xgetbv(i32)",
        ]
    )
