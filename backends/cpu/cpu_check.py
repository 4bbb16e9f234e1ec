"""LLVM IR for `i1 @cpu_is_supported()`, which tells at run time whether code for a CPU can run on this one."""

from collections import defaultdict
from dataclasses import replace

from tuner.backends.cpu.emitter import Emitter
from tuner.backends.cpu.host import Cpu

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0000
_BITS = {
    # CPUID's leaf and register, and each feature's bit there.
    (1, _EDX): {"sse2": 26},
    (1, _ECX): {"ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, _EBX): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11},
    (_EXTENDED + 1, _ECX): {"lzcnt": 5},
}
_FEATURE_BITS = {feature: (place, bit) for place, bits in _BITS.items() for feature, bit in bits.items()}
_OSXSAVE = 1 << 27
"""In leaf 1's ECX: the operating system lets XGETBV tell which registers it saves."""
_SAVED_REGISTERS = {"avx512f": 0b1110_0110, "avx": 0b110}

# LLVM has no intrinsic for CPUID, and llvmlite assembles only for the host, so this function is given as bytes.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "89f8"  # mov eax, edi
    "31c9"  # xor ecx, ecx
    "0fa2"  # cpuid
    "8906"  # mov [rsi], eax
    "895e04"  # mov [rsi + 4], ebx
    "894e08"  # mov [rsi + 8], ecx
    "89560c"  # mov [rsi + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)


def baseline(cpu: Cpu) -> Cpu:
    """The CPU with only the features that its whole architecture has. arm64 has a single level."""
    return cpu if cpu.is_arm else replace(cpu, name="x86-64", features=frozenset({"sse2"}))


def check_source(cpu: Cpu) -> str:
    """Returns the LLVM IR of the check, which must be compiled for the baseline CPU."""
    if cpu.features == baseline(cpu).features:
        return "define i1 @cpu_is_supported() { ret i1 true }"
    masks = defaultdict[tuple[int, int], int](int)
    for place, bit in map(_FEATURE_BITS.__getitem__, sorted(cpu.features)):
        masks[place] |= 1 << bit
    saved = next((mask for feature, mask in _SAVED_REGISTERS.items() if feature in cpu.features), 0)
    masks[1, _ECX] |= _OSXSAVE if saved else 0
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
        require(f"icmp uge i32 {read(leaf & _EXTENDED, _EAX)}, {leaf}")  # an unsupported leaf returns garbage
        require(f"icmp eq i32 {out.named(f'and i32 {read(leaf, register)}, {mask}')}, {mask}")
    if saved:
        state = out.named("call i64 @llvm.x86.xgetbv(i32 0)")
        require(f"icmp eq i64 {out.named(f'and i64 {state}, {saved}')}, {saved}")
    code = ", ".join(f"i8 {byte}" for byte in _CPUID)
    return "\n".join(
        [
            "define i1 @cpu_is_supported() nounwind {",
            *out.lines,
            "  ret i1 true\nunsupported:\n  ret i1 false\n}",
            f"define void @cpuid(i32, ptr) naked noinline nounwind optnone prologue [{len(_CPUID)} x i8] [{code}] {{",
            "  ret void\n}",
            "declare i64 @llvm.x86.xgetbv(i32)",
        ]
    )
