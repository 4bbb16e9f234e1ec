"""Where an x86 CPU reports the features that kernels use, and which of them this one has."""

import ctypes

from tuner.backends.cpu.elf import Pages

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x8000_0000
_BITS = {
    # CPUID's leaf and register, and each feature's bit there.
    (1, EDX): {"sse2": 26},
    (1, ECX): {"ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, EBX): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11},
    (EXTENDED + 1, ECX): {"lzcnt": 5},
}
FEATURE_BITS = {feature: (place, bit) for place, bits in _BITS.items() for feature, bit in bits.items()}
OSXSAVE = 1 << 27
"""In leaf 1's ECX: the operating system lets XGETBV tell which registers it saves."""
SAVED_REGISTERS = {"avx512f": 0b1110_0110, "avx": 0b110}

# LLVM has no intrinsic for CPUID, and llvmlite assembles only for the host, so this function is given as bytes.
CPUID = bytes.fromhex(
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
_XGETBV = bytes.fromhex("31c90f01d0c3")  # xor ecx, ecx; xgetbv; ret


def host_features() -> frozenset[str]:
    """A feature counts only if the operating system also saves its registers."""
    pages = Pages(len(code := CPUID + _XGETBV))
    pages.memory[:] = code
    pages.make_executable(len(code))

    def leaf(number: int) -> list[int]:
        ctypes.PYFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p)(pages.address)(
            number, found := (ctypes.c_uint32 * 4)()
        )
        return list(found)

    leaves = {n: leaf(n) if leaf(n & EXTENDED)[EAX] >= n else [0] * 4 for (n, _), _ in FEATURE_BITS.values()}
    saved = ctypes.PYFUNCTYPE(ctypes.c_uint32)(pages.address + len(CPUID))() if leaves[1][ECX] & OSXSAVE else 0
    features = {name for name, ((n, register), bit) in FEATURE_BITS.items() if leaves[n][register] >> bit & 1}
    return frozenset(features - {name for name, mask in SAVED_REGISTERS.items() if saved & mask != mask})
