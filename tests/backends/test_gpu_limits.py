"""What would go wrong on a GPU and looks fine on PoCL: races, small limits and scattered accesses."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import tuner
from families import FAMILIES, GPU, GROUP_SCHEDULES, workload_of
from support import ROOT, lowered, unavailable
from tuner import Spec, ops
from tuner.backends.ir import grammar as ir
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import dims_of
from tuner.backends.opencl.translate import translate
from tuner.backends.runtime.device import GroupLimits
from tuner.backends.targets import backend_for, resolve
from tuner.templates.registry import schedule_for

SMALL_GPU = replace(GPU, has_float64=False, groups=GroupLimits(64, (64, 16), 2048, True, 1 << 20))


def under_oclgrind(code):
    """What it reported."""
    if not shutil.which("oclgrind"):
        unavailable("Oclgrind is not installed")
    checks = ["--data-races", "--max-wgsize", "64", "--local-mem-size", "4096", "--num-threads", "1"]
    checks += ["--build-options", "-cl-opt-disable"]  # its optimiser makes `llvm.abs`, which it cannot run
    start = "from tuner.backends.targets import backend_for, resolve\nbackend = backend_for(resolve('opencl', 1))\n"
    start += "import tuner.backends.opencl.queues as q\nq._KEPT_BYTES = 0\n"  # so that no buffer has room to spare
    start += "assert 'Oclgrind' in backend.device.model and not backend.device.is_host\n"
    result = subprocess.run(
        ["oclgrind", *checks, sys.executable, "-c", start + code],
        capture_output=True,
        text=True,
        timeout=600,
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests" / "support")},
    )
    assert result.returncode == 0, result.stderr
    return re.sub(r"\d+ warnings? generated.\n", "", result.stderr)  # its compiler counts the ones that -w hides


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_sampled_configs_under_oclgrind(part):
    count = 6 * int(os.environ.get("TUNER_TEST_EFFORT", 1))
    names = list(FAMILIES)[part::4]
    code = f"from families import check_sampled\nfor name in {names}: check_sampled(name, backend, range({count}))"
    assert under_oclgrind(code) == ""


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_schedules_for_work_groups_under_oclgrind(part):
    seeds, names = range(5 * int(os.environ.get("TUNER_TEST_EFFORT", 1))), list(GROUP_SCHEDULES)[part::2]
    code = f"from families import check_group_schedule\nfor n in {names}: check_group_schedule(n, backend, {seeds})"
    assert under_oclgrind(code) == ""


@pytest.mark.slow
@pytest.mark.parametrize(("place", "report"), [("item // 2", "data race"), ("item + 1", "Invalid write")])
def test_oclgrind_does_report(place, report):
    code = f"""
from tuner.backends.ir import builder, grammar as ir
from tuner.backends.runtime import plan, runner
k = builder.Builder("wrong", ir.I32)
with k.grid([8], [8]) as (item,):
    k.store(ir.Buffer("y", ir.I32), {place}, item)
runner.Runner(backend, plan.Plan((), (plan.Slot("y", (8,), "int32"),), (plan.Launch(k.finish()),)))([])
"""
    assert report in under_oclgrind(code)


@pytest.mark.parametrize("name", FAMILIES)
def test_spaces_keep_within_small_limits(name):
    schedule = schedule_for(workload_of(name)[0], SMALL_GPU)
    for config in (schedule.space.default, *map(schedule.space.sample, range(12))):
        for kernel in schedule.plan(config).kernels:
            assert SMALL_GPU.groups.excess(kernel.signature) == ""
            assert "double" not in translate(kernel)


def test_no_temporary_outgrows_an_allocation():
    wide = lowered(lambda x: ops.resize(x, (8, 4000), mode="cubic"), [Spec((4000, 8), "float32")])
    schedule = schedule_for(wide.steps[0].workload, SMALL_GPU)
    sizes = [slot.nbytes for seed in range(60) for slot in schedule.plan(schedule.space.sample(seed)).temporaries]
    assert 0 < max(sizes) <= SMALL_GPU.groups.allocation_bytes


def test_limits_are_reported(opencl, monkeypatch):
    queue = backend_for(resolve(opencl, 1)).queue
    monkeypatch.setattr(queue, "device", replace(queue.device, has_float64=False, groups=SMALL_GPU.groups))
    monkeypatch.setattr(queue.programs, "device", queue.device)
    with pytest.raises(tuner.TunerError, match="has no float64"):
        tuner.compile(lambda x: x * 3.25, Spec((5,), "float64"), target=opencl)
    with pytest.raises(tuner.TunerError, match="the limit is 64 work-items"):
        tuner.compile(lambda x: x * 3.25, Spec((1 << 16,), "float32"), target=opencl)
    with pytest.raises(tuner.TunerError, match="at most 1,048,576 bytes in one array"):
        queue.allocate(2 << 20)


class Warp:
    """Follows the first 32 work-items of a kernel through the first turn of each loop. Data reads as ones."""

    def __init__(self, plan, kernel):
        self.tables, self.values, self.lines = plan.constants, {}, defaultdict(list)
        places = np.unravel_index(np.arange(32), [axis.group for axis in reversed(kernel.grid)])
        self.values = {axis.var.name: place[:, None] for axis, place in zip(reversed(kernel.grid), places, strict=True)}
        self.block(kernel.body)

    def block(self, block):
        for stmt in block:
            match stmt:
                case ir.Let(var, value) | ir.Assign(var, value):
                    self.values[var.name] = self.value(value)
                case ir.Store(buffer, index, value):
                    self.touch(buffer, index, value.type.lanes)
                case ir.For(var, start, stop, body=body) if np.any(self.value(start) != self.value(stop)):
                    self.values[var.name] = self.value(start)
                    self.block(body)
                case ir.If(condition, then, otherwise):
                    self.block(then if np.any(self.value(condition)) else otherwise)

    def touch(self, buffer, index, lanes):
        places = self.value(index) + (np.arange(lanes) if index.type.lanes == 1 else 0) + np.zeros((32, 1), int)
        if buffer.name in self.tables:
            return self.tables[buffer.name].reshape(-1).take(places, mode="clip")
        if buffer.space == "global":
            touched = len(np.unique(places * buffer.type.itemsize // 128))
            self.lines[buffer.name].append(touched / math.ceil(places.size * buffer.type.itemsize / 128))
        return 1

    def value(self, expr):
        operations = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.floor_divide, "rem": np.mod}
        operations |= {"min": np.minimum, "max": np.maximum, "lt": np.less, "le": np.less_equal}
        match expr:
            case ir.Const(_, value):
                return np.array(value)
            case ir.Var(_, name):
                return self.values[name]
            case ir.Load(of, buffer, index):
                return self.touch(buffer, index, of.lanes)
            case ir.Op(_, name, args) if name in operations and args[0].type.kind == "i":
                return operations[name](*map(self.value, args))
            case ir.Op(_, "convert", (arg,)) | ir.Shuffle(_, (arg,)):
                return self.value(arg)
        return 1


def most_spread(program, shapes, **changes):
    """The cache lines that one access by a warp touches, over the fewest that could hold its elements."""
    (step,) = lowered(program, [Spec(*each) for each in shapes]).steps
    schedule = schedule_for(step.workload.at(Lengths()), GPU)
    plan = schedule.plan(schedule.space.default | changes)
    slots = [
        slot for slot in (*plan.inputs, *plan.outputs, *plan.temporaries) if not dims_of(slot.shape)
    ]  # data places those
    large = {slot.name for slot in slots if math.prod(slot.shape) > 1 << 16}
    warps = [Warp(plan, launch.kernel) for launch in plan.launches]
    return max(spread for warp in warps for name in large for spread in warp.lines[name])


PLANE, MASK, PHOTO = ((1024, 1024), "float32"), ((1024, 1024), "bool"), ((720, 1280, 3), "uint8")


@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (ops.where, [MASK, PLANE, PLANE]),
        (lambda x: x.T, [PLANE]),
        (lambda x: ops.resize(x, (2048, 2048), mode="linear"), [PLANE]),
        (lambda x: ops.resize(x, (1500, 1500), mode="cubic"), [PLANE]),
        (lambda x: ops.resize(x, (1080, 1920), axes=(0, 1), mode="linear"), [PHOTO]),
        (ops.argwhere, [MASK]),
        (lambda x: ops.cumsum(x, 0), [PLANE]),
        (lambda x: ops.cumsum(x, 1), [PLANE]),
        (lambda x: x.sum(0), [PLANE]),
        (lambda x: x.sum(1), [PLANE]),
        (ops.softmax, [PLANE]),
        (lambda x: ops.softmax(x, 0), [PLANE]),
        (ops.matmul, [PLANE, PLANE]),
        (lambda x: ops.max_pool(x[None, None], 3, pads=1), [PLANE]),
    ],
)
def test_by_default_neighbours_touch_neighbours(program, shapes):
    assert most_spread(program, shapes) <= 2


def test_scattered_accesses_are_noticed():
    assert most_spread(ops.where, [MASK, PLANE, PLANE], items=16, interleaved=False, group_width=32) > 8
