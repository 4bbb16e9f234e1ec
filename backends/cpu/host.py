"""Describes the CPU that this process runs on, and the CPUs that a target can name."""

import ctypes
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tuner.backends.cpu.cpuid import host_features
from tuner.backends.runtime.device import DotProduct

MAX_THREADS = 256
COMMON_CACHES = (32 << 10, 512 << 10, 8 << 20)

_V2 = frozenset({"sse2", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": frozenset({"sse2"})}
_EXTENSIONS = frozenset({"avx512vbmi", "avx512vbmi2", "avx512vnni", "dotprod"})
"""What kernels use beyond x86-64-v4 and arm64. No other feature is enabled, so a saved program requires no other."""
AT_HWCAP, HWCAP_DOTPROD = 16, 1 << 20
"""The key for `getauxval` on arm64 Linux, and the bit of its answer that stands for `sdot`."""


@dataclass(frozen=True)
class Cpu:
    """What LLVM generates code for."""

    triple: str
    name: str
    features: frozenset[str]
    is_host: bool = False  # LLVM then tunes instruction selection and scheduling for this machine's microarchitecture

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def level(self) -> str:
        if self.is_arm:
            return "arm64"
        return next((name for name, needs in _LEVELS.items() if needs <= self.features), "x86-64")

    @property
    def extensions(self) -> list[str]:
        return sorted(self.features & _EXTENSIONS)

    @property
    def vector_bytes(self) -> int:
        return {"x86-64-v4": 64, "x86-64-v3": 32}.get(self.level, 16)

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.features

    @property
    def dot_product(self) -> DotProduct:
        if self.is_arm:
            return "alike_bytes" if "dotprod" in self.features else "none"
        return "mixed_bytes" if "avx512vnni" in self.features else "none" if self.level == "x86-64" else "pairs"

    @property
    def feature_string(self) -> str:
        return ",".join([f"+{f}" for f in sorted(self.features)])


NAMED_CPUS = {
    "x86-64-v2": Cpu("x86_64-unknown-linux-gnu", "x86-64-v2", _V2),
    "x86-64-v3": Cpu("x86_64-unknown-linux-gnu", "x86-64-v3", _V3),
    "x86-64-v4": Cpu("x86_64-unknown-linux-gnu", "x86-64-v4", _V4),
    "x86-64-v4-vnni": Cpu("x86_64-unknown-linux-gnu", "x86-64-v4", _V4 | {"avx512vnni"}),
    "arm64": Cpu("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})),
    "arm64-dotprod": Cpu("aarch64-unknown-linux-gnu", "generic", frozenset({"neon", "dotprod"})),
}


def _llvm() -> Any:
    """Imported late, since a saved program needs none of it."""
    from tuner.backends.cpu.llvm_lock import llvm

    return llvm


@cache
def host_core() -> str:
    """LLVM's name for this machine's microarchitecture."""
    return str(_llvm().get_host_cpu_name())


@cache
def host_cpu() -> Cpu:
    found = Cpu(
        f"{platform.machine()}-unknown-linux-gnu" if sys.platform == "linux" else _llvm().get_process_triple(),
        "",
        frozenset(),
        True,
    )
    if found.is_arm:
        has_dot = sys.platform == "darwin" or ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP)) & HWCAP_DOTPROD
        return replace(NAMED_CPUS["arm64-dotprod" if has_dot else "arm64"], triple=found.triple, is_host=True)
    found = replace(found, features=host_features())
    extensions = found.extensions if found.level == "x86-64-v4" else ()
    return replace(found, name=found.level, features=_LEVELS[found.level].union(extensions))


def refusal(cpu: Cpu) -> str:
    """Why this machine cannot run code for that CPU; empty if it can."""
    host = host_cpu()
    if cpu.is_arm != host.is_arm:
        return f"the code is for {cpu.level}, and this CPU is {host.level}"
    if ("linux" in cpu.triple) != ("linux" in host.triple):
        return f"the code is for {cpu.triple}, and this system is {host.triple}"
    if missing := sorted(cpu.features - host.features):
        return f"the code is for {cpu.level}, and this CPU is {host.level}, without {', '.join(missing)}"
    return ""


def _read(path: str | Path) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes()).strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


@cache
def host_model() -> str:
    """The CPU's brand string and LLVM's name for its core, since VMs report one brand for many kinds of core."""
    if sys.platform == "darwin":
        brand = _sysctl("machdep.cpu.brand_string")
    else:
        found = re.search(r"^model name\s*:\s*(.+)", _read("/proc/cpuinfo"), re.MULTILINE)
        brand = found[1] if found else platform.machine()
    return f"{' '.join(brand.split())} [{host_core()}]"


@cache
def host_caches() -> tuple[int, int, int]:
    """Bytes of data cache at each level. A level that the system does not report gets a common size."""
    sizes = dict(enumerate(COMMON_CACHES, 1))
    if sys.platform == "darwin":
        for level, name in ((1, "hw.l1dcachesize"), (2, "hw.l2cachesize")):
            sizes[level] = int(_sysctl(name) or sizes[level])
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)K", _read(index / "size"))
        if size and _read(index / "type") != "Instruction":
            sizes[int(_read(index / "level"))] = int(size[1]) << 10
    return sizes[1], sizes[2], sizes[3]


def _cgroup_mounts() -> Iterator[tuple[bool, str, str]]:
    """Yields (is cgroup v2, root cgroup, mount point) for each mount that may hold CPU quotas."""
    yield from ((True, "/", "/sys/fs/cgroup"), (False, "/", "/sys/fs/cgroup/cpu"))
    pattern = r"^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)$"
    for *paths, is_v2, options in re.findall(pattern, _read("/proc/self/mountinfo"), re.MULTILINE):
        if is_v2 or "cpu" in options.split(","):
            top, folder = (re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path) for path in paths)
            yield bool(is_v2), top, folder


def _cgroup_folders() -> Iterator[Path]:
    """Yields the folders of this process's cgroups and of all their ancestors, since each one's quota applies."""
    listed = re.findall(r"^\d+:((?:[^:\n]*,)?cpu(?:,[^:\n]*)?|):(.*)", _read("/proc/self/cgroup"), re.MULTILINE)
    groups = {not controllers: Path(path) for controllers, path in listed}
    for is_v2, top, folder in _cgroup_mounts():
        own = groups.get(is_v2, Path(top))
        below = own.relative_to(top) if own.is_relative_to(top) and ".." not in own.parts else Path()
        yield from (folder / each for each in (below, *below.parents))


@cache
def _quota() -> int:
    """The cores that cgroups, of version 2 or 1, let this process use."""
    cores = MAX_THREADS
    for folder in set(_cgroup_folders()):
        limit = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(map(str.isdecimal, limit)):
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def default_threads() -> int:
    # A data loader's workers are daemonic, and already fill the cores between them.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _quota(), MAX_THREADS)
