import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from support import noise
from tuner.backends.cpu.backend import CpuBackend
from tuner.backends.cpu.binding import runtime_source
from tuner.backends.cpu.host import NAMED_CPUS, Cpu, host_cpu
from tuner.backends.cpu.jit import build_object
from tuner.backends.cpu.translate import translate
from tuner.backends.ir import expressions as e
from tuner.backends.ir import grammar as ir
from tuner.backends.ir.builder import Builder
from tuner.backends.ir.printer import format_kernel
from tuner.backends.ir.validator import validate
from tuner.backends.opencl import translate as opencl_translate
from tuner.backends.runtime.plan import Launch, Plan, Slot
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.errors import InvalidKernelError

X, Y = ir.Buffer("x", ir.F32), ir.Buffer("y", ir.F32)


def test_printer():
    k = Builder("double")
    with k.parallel(4) as task, k.loop("i", 0, 64, 8, unroll=2) as i:
        with k.when(i < 32):
            k.store(Y, task * 64 + i, k.load(X, i, 8) * 2.0, streaming=True)
        with k.otherwise():
            k.prefetch(X, i)
    assert format_kernel(k.finish()).splitlines() == [
        "kernel double(x: f32[], y: f32[])",
        "  parallel task_1 in 0..4",
        "    for i_2 in 0..64 step 8 unroll 2",
        "      if lt(i_2, 32)",
        "        let t_3: f32x8 = x[i_2]",
        "        y[add(mul(task_1, 64), i_2)] = mul(t_3, 2.0) streaming",
        "      else",
        "        prefetch x[i_2]",
    ]


def _leaks_a_counter(k):
    with k.loop("i", 0, 4) as i:
        pass
    k.load(X, i)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda k: k.let(k.load(X, 0) + k.index(1)), "add cannot make f32 of f32, i64"),
        (lambda k: k.let(k.load(X, 0, 4) + k.load(X, 0, 8)), "add cannot make"),
        (lambda k: k.let(k.load(X, 0) << 1), "shl cannot make"),
        (lambda k: k.store(Y, 0, k.index(1)), "y holds f32, not i64"),
        (lambda k: k.let(e.shuffle([k.load(X, 0, 4)], [0, 4])), "bad shuffle"),
        (lambda k: k.assign(k.load(X, 0), 1.0), "bad assignment"),
        (lambda k: k.load(ir.Buffer("s", ir.F32, "scratch"), 0), "s is not declared"),
        (lambda k: k.barrier(), "whole work-groups"),
        (_leaks_a_counter, "outside its scope"),
    ],
)
def test_validator_names_the_rule(build, message):
    k = Builder("bad")
    with k.parallel(1):
        build(k)
    with pytest.raises(InvalidKernelError, match=message):
        k.finish()


def plan_for(function, arrays, result, groups):
    k = Builder("operation")
    with k.grid([1], [1]) if groups else k.parallel(1):
        value = function(*(k.load(ir.Buffer(f"x{i}", ir.type_of(a.dtype)), 0, a.size) for i, a in enumerate(arrays)))
        k.store(ir.Buffer("y", value.type.scalar), 0, value)
    slots = tuple(Slot(f"x{i}", a.shape, a.dtype.name) for i, a in enumerate(arrays))
    return Plan(slots, (Slot("y", result.shape, result.dtype.name),), (Launch(k.finish()),))


def operations(n):
    """For vectors of n bytes: an operation, its operands and its answer."""
    a, b = noise([n // 2], "int16", 1), noise([n // 2], "int16", 2)
    yield e.dot_pairs, [a, b], (a.astype("int32") * b).reshape(-1, 2).sum(1, dtype="int32")
    for left, right in itertools.product("ui", repeat=2):
        a, b, total = noise([n], f"{left}1", 1), noise([n], f"{right}1", 2), noise([n // 4], "int32")
        a[:8], b[:4], b[4:8] = np.iinfo(a.dtype).max, np.iinfo(b.dtype).max, np.iinfo(b.dtype).min
        sums = (a.astype("int32") * b).reshape(-1, 4).sum(1, dtype="int32")
        yield e.dot_quads, [a.view(f"{left}4"), b.view(f"{right}4"), total], total + sums
        b = b >> 1 if right == "i" else b >> 2
        sums = (a.astype("int32") * b).reshape(-1, 4).sum(1, dtype="int32")
        yield partial(e.dot_quads, are_small=True), [a.view(f"{left}4"), b.view(f"{right}4"), total], total + sums
    table, picks = noise([n], "uint8"), noise([n], "uint8", 3) % 16
    picks[::5] = 128
    yield e.permute, [table, picks], np.where(picks < 128, table[np.arange(n) // 16 * 16 + picks % 16], 0)
    for windows in (1, 2):
        words, picks = noise([windows * n // 4], "uint32"), noise([n // 4], "uint32", 4) % (windows * n // 4)
        yield e.permute, [words, picks], words[picks]
    wide = noise([n], "int32") >> np.arange(n, dtype="int32") % 27
    for to in ("uint8", "int8", "uint16", "int16"):
        clipped = wide.clip(np.iinfo(to).min, np.iinfo(to).max).astype(to)
        yield (lambda x, to=to: e.narrow(x, ir.type_of(to))), [wide], clipped
    halves = np.arange(-n // 8, n // 8, dtype="float32") / 2
    yield e.round_to_int, [halves], np.rint(halves).astype("int32")
    yield (lambda x: e.count(x > 99)), [table], np.array([(table > 99).sum()], "int32")
    short = np.array([5, 0, 7, 0, 0, 9, 0, 3], "uint16")
    yield (lambda x: e.shuffle([e.compress(x, x > 0)], range(4))), [short], short[short > 0]


def cpu_backend(name):
    if name == "baseline":  # on x86-64, the portable forms alone
        return CpuBackend(Cpu(host_cpu().triple, "generic", frozenset()), 1)
    backend = backend_for(resolve(name, 1))
    return None if backend.refusal else backend


@pytest.mark.parametrize("width", [16, 32, 64])
def test_lane_operations_on_every_instruction_set_of_this_cpu(width):
    for backend in filter(None, map(cpu_backend, ["baseline", "cpu", *(f"cpu:{name}" for name in NAMED_CPUS)])):
        for function, arrays, expected in operations(width):
            (actual,) = Runner(backend, plan_for(function, arrays, expected, False))(arrays)
            np.testing.assert_array_equal(actual, expected, err_msg=str(backend.cpu.name))


@pytest.mark.slow
def test_lane_operations_in_opencl(opencl):
    for function, arrays, expected in operations(16):
        (actual,) = Runner(backend_for(resolve(opencl, 1)), plan_for(function, arrays, expected, True))(arrays)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", NAMED_CPUS)
def test_code_builds_for_cpus_that_this_one_is_not(name):
    cpu = NAMED_CPUS[name]
    kernels = [plan_for(*operation, False).kernels[0] for operation in operations(cpu.vector_bytes)]
    machine = {True: 183, False: 62}[cpu.is_arm]  # ELF's numbers for arm64 and x86-64
    assert build_object(runtime_source(cpu), cpu, "none")[18] == machine
    for kernel in kernels:
        assert build_object(translate(kernel, cpu), cpu)[18] == machine


def to_opencl(kernel):
    return opencl_translate.translate(kernel, True, frozenset())


@pytest.mark.parametrize("walk", [validate, format_kernel, lambda kernel: translate(kernel, host_cpu()), to_opencl])
def test_an_unknown_statement_is_never_dropped(walk):
    k = Builder("unknown")
    with k.grid([1], [1]) if walk is to_opencl else k.parallel(1):
        k.store(Y, 0, k.load(X, 0))
    kernel = k.finish()
    with pytest.raises(AssertionError, match="unreachable"):
        walk(replace(kernel, body=(*kernel.body, "a new statement")))
