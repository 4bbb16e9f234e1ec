"""Drawn shapes, options and configs against the NumPy reference, with arrays beside unreadable pages."""

import dataclasses
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import strategies as st

from cases import DRAWS
from families import FAMILIES, check_sampled
from support import QUICK_ON_BOTH, ROOT, check_config, for_examples
from tuner.backends.cpu.host import host_cpu
from tuner.backends.targets import backend_for, resolve

# Hypothesis favours its simplest values, so the examples are built from a seed that it draws.
SEEDS = st.integers(0, 2**32)
COUNTS = {
    "attention": 18,
    "order": 30,
    "sampling": 30,
    "resize": 100,
    "everyday_resize": 24,
    "where": 30,
    "positions": 18,
    "move": 36,
    "matmul": 30,
    "conv": 30,
    "conv_3x3": 18,
    "separable": 8,
    "integer": 18,
    "weight_only": 11,
    "pool": 30,
    "reduction": 36,
}
EACH_KIND = pytest.mark.parametrize(
    ("draw", "count"), [pytest.param(DRAWS[name], COUNTS[name], id=name) for name in DRAWS]
)


@QUICK_ON_BOTH
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_right(target, name):
    check_sampled(name, backend_for(resolve(target, 3)), [0] if target == "opencl" else [0, 1, 2])


@pytest.mark.slow
@EACH_KIND
def test_every_config_is_right(target, draw, count):
    @for_examples(target, count, SEEDS)
    def check(seed):
        check_config(*draw(seed), target, 0 if seed % 7 == 0 else seed, is_open=seed % 5 in (0, 3))


@pytest.mark.slow
@EACH_KIND
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_schedules_for_other_vector_widths_are_right(draw, count, vector_bytes):
    device = dataclasses.replace(
        backend_for(resolve("cpu", 3)).device, vector_bytes=vector_bytes, cache_bytes=(512, 2048, 8192)
    )

    @for_examples("cpu", count // 4, SEEDS)
    def check(seed):
        check_config(*draw(seed + vector_bytes), "cpu", 0 if seed % 3 == 0 else seed, device=device)


@pytest.mark.slow
@EACH_KIND
def test_defaults_for_a_small_gpu_are_right(opencl, draw, count):
    device = backend_for(resolve(opencl, 3)).device
    limits = dataclasses.replace(device.groups, lockstep=True, items=64, local_bytes=1024)

    @for_examples(opencl, count // 6, SEEDS)
    def check(seed):
        check_config(*draw(seed + 1), opencl, 0, device=dataclasses.replace(device, groups=limits))


@pytest.mark.slow
@EACH_KIND
@pytest.mark.skipif(host_cpu().is_arm, reason="it has one instruction set")
@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3"])
def test_older_instruction_sets_are_right(draw, count, level):
    for_examples("cpu", count // 6, SEEDS)(lambda seed: check_config(*draw(seed + 2), f"cpu:{level}", seed))


@pytest.mark.slow
@pytest.mark.parametrize(("buffer", "place"), [("x", -1), ("x", 5), ("y", 5), ("table", 5), ("held", -1), ("own", 16)])
def test_the_fences_do_catch_an_access(buffer, place):
    code = f"""
        import numpy as np, fences
        from tuner.backends.ir import builder, grammar as ir
        from tuner.backends.runtime import plan, runner
        k = builder.Builder("stray")
        with k.parallel(1):
            own = k.allocate("own", ir.F32, 16)
            k.store(own if {buffer == "own"} else ir.Buffer({buffer!r}, ir.F32), {place}, ir.Const(ir.F32, 1.0))
        x, y, held = (plan.Slot(name, (5,), "float32") for name in ("x", "y", "held"))
        stray = plan.Plan((x,), (y,), (plan.Launch(k.finish()),), (held,), dict(table=np.ones(5, "float32")))
        runner.Runner(fences.Fenced("cpu"), stray)([np.ones(5, "float32")])
    """
    command, environment = (
        [sys.executable, "-c", textwrap.dedent(code)],
        {**os.environ, "PYTHONPATH": str(ROOT / "tests" / "support")},
    )
    assert subprocess.run(command, env=environment).returncode in (-signal.SIGSEGV, -signal.SIGBUS)
