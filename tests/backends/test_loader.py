"""Object code loads wherever the address space has room, and goes when it is dropped."""

import ctypes
import sys
import textwrap
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

import tuner
from support import run_python
from tuner import ops
from tuner.backends.cpu import jit
from tuner.backends.cpu.cpuid import FEATURE_BITS, host_features
from tuner.backends.cpu.host import host_cpu
from tuner.backends.cpu.library import Library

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
        from tuner.backends.cpu import host, jit, library
        def executable():
            lines = [line.split() for line in open("/proc/self/maps")]
            spans = [line[0].split("-") for line in lines if line[1] == "r-xp" and len(line) == 5]
            return sum(int(end, 16) - int(start, 16) for start, end in spans)
        codes = [jit.build_object(f"define i32 @kernel() {{ ret i32 {n} }}", host.host_cpu()) for n in range(20)]
        before = executable()
        held = [library.load_kernel(bytes(bytearray(code))) for code in codes * 3]
        print(len({each["kernel"] for each in held}), executable() > before)
        del held
        print(executable() - before)
    """
    assert run_python(code).splitlines() == ["20 True", "0"]


def test_a_saved_program_runs_without_llvm(tmp_path):
    if host_cpu().is_arm:
        pytest.skip("LLVM loads the code on arm64")
    tuner.compile(lambda x: ops.fmod(x, 3), tuner.Spec(("n",), "float32")).save(tmp_path / "saved")  # it calls libm
    code = f"""
        import sys, numpy as np, tuner
        print(tuner.load({str(tmp_path / "saved")!r})(np.full(1 << 20, 5, "float32"))[-1], "llvmlite" in sys.modules)
    """
    assert run_python(code, TUNER_CACHE=tmp_path / "empty") == "2.0 False"


def test_both_loaders_agree():
    source = """
        @count = internal global i32 40
        @place = internal global ptr @count
        declare i32 @abs(i32)
        define i32 @f(i32 %n) {
            %at = load volatile ptr, ptr @place
            %old = load i32, ptr %at
            %size = call i32 @abs(i32 %n)
            %new = add i32 %old, %size
            store i32 %new, ptr %at
            ret i32 %new
        }
    """
    code = jit.build_object(source, host_cpu(), "none")
    for loaded in (Library(code, ["f"]), jit.link(code, ["f"], {})):
        function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(loaded["f"])
        assert [function(-2), function(3)] == [42, 45]


def test_the_features_of_this_cpu_are_those_that_llvm_finds():
    if host_cpu().is_arm:
        pytest.skip("arm64 has one level")
    assert host_features() == {name for name, has in get_host_cpu_features().items() if has} & FEATURE_BITS.keys()
