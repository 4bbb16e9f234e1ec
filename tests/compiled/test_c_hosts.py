"""An object file in the hands of a C program: on older CPUs, with other linkers, unloaded, and in other float modes."""

import platform
import shutil
import subprocess

import pytest
from llvmlite.binding import get_host_cpu_features

import tuner
from support import unavailable
from tuner.backends.cpu.cpu_check import baseline, check_source
from tuner.backends.cpu.host import Cpu, host_cpu
from tuner.backends.cpu.jit import build_object
from tuner.compiled.c_export import write_library

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it links x86-64 code with this machine's compiler")

_START = """
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "tuner_third.h"
#define N (1 << 20)
float x[N], y[N], alone[N];
int threads(void) {
    int count = -2;
    DIR *folder = opendir("/proc/self/task");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}
"""


@pytest.fixture
def run(tmp_path):
    def run(*command):
        if not shutil.which(command[0]) and not command[0].startswith("./"):
            unavailable(f"{command[0]} is not installed")
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def write(folder, source, target="cpu"):
    compiled = tuner.compile(lambda x: x / 3, tuner.Spec((1 << 20,), "float32"), target=target, threads=4)
    write_library(folder, "third", [("third", compiled)])
    (folder / "main.c").write_text(_START + source)


@on_x86
@pytest.mark.parametrize(
    ("level", "supported", "unsupported"),
    [
        ("v2", ["Nehalem", "Haswell"], ["qemu64", "Penryn", "Nehalem,-ssse3", "Nehalem,-sse4.1"]),
        (
            "v3",
            ["Haswell", "EPYC"],
            # Without XSAVE, no system saves the AVX registers. `level` is the last leaf of CPUID.
            ["qemu64", "Nehalem", "IvyBridge", "Haswell,level=6"]
            + [f"Haswell,-{name}" for name in ("xsave", "avx", "avx2", "fma", "f16c", "bmi2", "abm", "movbe")],
        ),
        ("v4", [], ["Nehalem", "Haswell"]),
    ],
)
def test_an_older_cpu_gets_a_status(run, tmp_path, level, supported, unsupported):
    source = """int main(void) {
        x[N - 1] = 6;
        for (int turn = 0; turn < 2; turn++) printf("%d ", tuner_third(x, y, 2));
        printf("%d", (int) y[N - 1]);
        return TUNER_UNSUPPORTED_CPU != 3;
    }"""
    write(tmp_path, source, f"cpu:x86-64-{level}")
    run("cc", "main.c", "tuner_third.o", "-lm", "-pthread")
    printed = {model: run("qemu-x86_64", "-cpu", model, "./a.out") for model in supported + unsupported}
    assert printed == dict.fromkeys(supported, "0 0 2") | dict.fromkeys(unsupported, "3 3 0")


@on_x86
def test_the_check_agrees_with_llvm_on_this_cpu(run, tmp_path):
    (tmp_path / "main.c").write_text(
        "char cpu_is_supported(void); int main(void) { putchar(48 + (cpu_is_supported() & 1)); }"
    )
    for feature in ["avx2", "avx512f", "avx512vl", "avx512vbmi", "avx512vbmi2", "avx512vnni"]:
        cpu = Cpu(host_cpu().triple, "x86-64", frozenset({feature}))
        (tmp_path / "check.o").write_bytes(build_object(check_source(cpu), baseline(cpu)))
        run("cc", "-include", "stdio.h", "main.c", "check.o")
        assert run("./a.out") == str(int(get_host_cpu_features()[feature])), feature


@pytest.mark.parametrize("linker", ["bfd", "lld"])
def test_threads_work_from_a_constructor_and_after_a_fork(run, tmp_path, linker):
    source = """
    int works(void) {
        x[N - 1] = 6, y[N - 1] = 0;
        return tuner_third(x, y, 3) == TUNER_OK && y[N - 1] == 2 && threads() == 3;
    }
    __attribute__((constructor(101))) static void first(void) { assert(works()); }
    int main(void) {
        int status;
        if (!fork()) return !works();
        wait(&status);
        printf("%d %d", status, works());
    }"""
    write(tmp_path, source)
    run(f"ld.{linker}", "--version")
    run("cc", f"-fuse-ld={linker}", "main.c", "tuner_third.o", "-lm", "-pthread")
    assert run("./a.out") == "0 1"
    assert b".ctors" not in (tmp_path / "tuner_third.o").read_bytes()


@pytest.mark.parametrize("linker", ["bfd", "lld"])
def test_unloading_ends_the_workers(run, tmp_path, linker):
    source = """int main(void) {
        for (int turn = 0; turn < 30; turn++) {
            void *library = dlopen("./third.so", RTLD_NOW);
            int (*third)(const float *, float *, int) = dlsym(library, "tuner_third");
            if (turn % 5) assert(third(x, y, 4) == TUNER_OK && threads() == 4);
            if (turn % 2) usleep(5000); /* the workers fall asleep */
            dlclose(library);
            assert(!dlopen("./third.so", RTLD_NOW | RTLD_NOLOAD));
            while (threads() > 1) usleep(100); /* a joined thread is listed a moment longer */
        }
        int status;
        if (!fork()) return 0;
        wait(&status);
        printf("%d", status);
    }"""
    write(tmp_path, source)
    run(f"ld.{linker}", "--version")
    run("cc", f"-fuse-ld={linker}", "-shared", "tuner_third.o", "-lm", "-pthread", "-o", "third.so")
    run("cc", "main.c", "-ldl")
    assert run("./a.out") == "0"


def test_exit_while_another_thread_calls(run, tmp_path):
    source = """#include <pthread.h>
    void *call(void *unused) { for (;;) assert(tuner_third(x, y, 3) == TUNER_OK); }
    int main(void) {
        pthread_t thread;
        pthread_create(&thread, NULL, call, NULL);
        while (threads() < 4) usleep(100);
        printf("done");
    }"""
    write(tmp_path, source)
    run("cc", "main.c", "tuner_third.o", "-lm", "-pthread")
    assert {run("./a.out") for _ in range(10)} == {"done"}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cpu:arm64"])
def test_every_thread_takes_the_callers_float_mode(run, tmp_path, target):
    source = """
    #ifdef __x86_64__
    static const unsigned flushes[] = {0x8000, 0x40};
    #define FLUSH(bits) __builtin_ia32_ldmxcsr(0x1f80 | (bits))
    #else
    static const unsigned flushes[] = {1 << 24, 1 << 24};
    #define FLUSH(bits) __builtin_aarch64_set_fpcr(bits)
    #endif
    void compare(void) {
        tuner_third(x, alone, 1);
        for (int turn = 0; turn < 4; turn++) {
            tuner_third(x, y, 4);
            assert(!memcmp(y, alone, sizeof y));
        }
        unsigned bits[2];
        memcpy(bits, y, sizeof bits);
        printf("%x,%x ", bits[0], bits[1]);
    }
    int main(void) {
        for (int i = 0; i < N; i++) x[i] = i % 64 ? 1 : 0x3p-149f;
        FLUSH(flushes[0]); compare();
        FLUSH(0); compare();
        FLUSH(flushes[1]); compare();
        FLUSH(0); fesetround(FE_DOWNWARD); compare();
    }"""
    write(tmp_path, source, target)
    compiler, emulator = ("cc", []) if target == "cpu" else ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])
    run(compiler, "main.c", "tuner_third.o", "-lm", "-pthread", *["-static"] * len(emulator))
    assert run(*emulator, "./a.out").split() == ["0,3eaaaaab", "1,3eaaaaab", "0,3eaaaaab", "1,3eaaaaaa"]
