"""Object code loads wherever the address space has room, and goes when it is dropped."""

import sys
import textwrap
from pathlib import Path

import pytest

from support import run_python
from tuner.backends.cpu.host import host_cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")

_SCATTER = """
import ctypes, mmap, numpy as np, tuner
from tuner import ops
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]

def reserve(nbytes):
    return libc.mmap(None, nbytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

def scatter():
    "Fills the gaps between mappings, which Linux hands out from the top, then frees single pages 5 GB apart."
    start = reserve(200 << 30)
    for bits in range(32, 11, -1):
        while (last := reserve(1 << bits)) > start:
            pass
        libc.munmap(ctypes.c_void_p(last), ctypes.c_size_t(1 << bits))
    for step in range(1, 40):
        libc.munmap(ctypes.c_void_p(start + (5 << 30) * step), ctypes.c_size_t(mmap.PAGESIZE))
"""


def test_free_pages_far_apart():
    code = """
        tuner.compile(abs, np.ones(3))
        for n in range(1, 9):
            scatter()
            x = np.linspace(0, 1, n, dtype="float32")
            np.testing.assert_allclose(tuner.compile(ops.exp, x)(x), np.exp(x), rtol=1e-6)
        print(n)
    """
    assert run_python(_SCATTER + textwrap.dedent(code)) == "8"


def test_a_released_program_loads_among_them():
    file = Path(__file__).parents[1] / "compiled" / "formats" / f"1-{'arm64' if host_cpu().is_arm else 'x86-64-v2'}"
    code = f"""
        load = tuner.load
        scatter()
        print(load({str(file)!r})(np.ones((12, 17), "float32"), np.arange(3))[0].shape)
    """
    assert run_python(_SCATTER + textwrap.dedent(code)) == "(3, 400)"


def test_code_is_shared_while_it_lives_and_unmapped_when_dropped():
    code = """
        from tuner.backends.cpu import host, jit
        def executable():
            lines = [line.split() for line in open("/proc/self/maps")]
            spans = [line[0].split("-") for line in lines if line[1] == "r-xp" and len(line) == 5]
            return sum(int(end, 16) - int(start, 16) for start, end in spans)
        codes = [jit.build_object(f"define i32 @kernel() {{ ret i32 {n} }}", host.host_cpu()) for n in range(20)]
        before = executable()
        held = [jit.load_kernel(bytes(bytearray(code))) for code in codes * 3]
        print(len({library["kernel"] for library in held}), executable() > before)
        del held
        print(executable() - before)
    """
    assert run_python(code).splitlines() == ["20 True", "0"]
