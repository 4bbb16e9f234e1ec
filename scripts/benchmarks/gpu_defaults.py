"""Shows what a GPU would get by default for each layer of a network, without that GPU.

The device's description comes from a shipped log. Registers, spills and loads come from compiling the kernels to PTX,
which needs Debian's clang-15 and libclc-15, and NVIDIA's ptxas on the PATH (it is in PyPI's nvidia-cuda-nvcc-cu12).
"""

import argparse
import math
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from networks import NETWORKS
from timing import table

from tuner.backends.ir.grammar import Kernel
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.opencl.translate import launch_shape, translate
from tuner.backends.runtime.device import Device
from tuner.database.choosing.shipped import shipped_winners
from tuner.database.sql.reader import Reader
from tuner.frontends.programs import trace_inputs
from tuner.passes.lowering import lower_with
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.knobs import BUSY_ITEMS

_CLANG = "clang-15 -x cl -cl-std=CL1.2 -O3 -w -target nvptx64--nvidiacl -march=sm_80 -S -o - -"
_LIBRARY = "-Xclang -mlink-builtin-bitcode -Xclang /usr/lib/clc/nvptx64--nvidiacl.bc"


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int  # with private arrays that stayed in memory
    loads: Counter[int]  # the instructions that load from global memory, by their bytes


def described(model: str) -> Device:
    for place in shipped_winners():
        with Reader(place) as reader:
            if (task := reader.tasks()[0]).device.backend == "opencl" and model in task.device.model:
                schedule = task.schedule()
                assert schedule
                return schedule.device
    raise SystemExit(f"error: no shipped log is from an OpenCL device called {model}")


def resources(kernel: Kernel) -> Resources:
    command = f"{_CLANG} {_LIBRARY}".split()
    ptx = subprocess.check_output(command, input=translate(kernel, aligned=True), text=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx.replace(", texmode_independent", ""))
        command = ["ptxas", "-v", "-arch=sm_90", "k.ptx"]
        report = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
    found = re.findall(r"ld\.global(?:\.nc)?(?:\.v(\d))?\.\w(\d+)", ptx)
    return Resources(
        int(re.findall(r"Used (\d+) registers", report)[0]),
        sum(map(int, re.findall(r"(\d+) bytes stack frame", report))),
        Counter(int(lanes or 1) * int(bits) // 8 for lanes, bits in found),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="H100", help="a part of its name")
    parser.add_argument("--only", nargs="+", choices=NETWORKS, default=["resnet-50", "minilm-l6"])
    options = parser.parse_args()
    device = described(options.device)
    for name in options.only:
        path, inputs = NETWORKS[name]()
        uses = Counter(step.workload for step in lower_with(trace_inputs(path, inputs), device, {}).steps)
        lines, launches = [], 0
        for workload, count in uses.items():
            plan = schedule_for(workload.at(Lengths()), device).plan()
            launches += count * len(plan.kernels)
            for number, kernel in enumerate(plan.kernels):
                items, group = map(math.prod, launch_shape(kernel.signature, [axis.extent for axis in kernel.grid]))
                fills = items // group >= device.threads and group >= BUSY_ITEMS
                registers, spilled, loads = resources(kernel)
                widths = ", ".join(f"{n} of {nbytes}" for nbytes, n in sorted(loads.items(), reverse=True))
                layer = [f"{count} x {workload}", plan.algorithm] if number == 0 else ["", ""]
                lines.append(
                    [*layer, *map(str, (items // group, group, "yes" if fills else "no", registers, spilled, widths))]
                )
        print(f"{name} on {device}: {uses.total()} kernels, {launches} launches\n")
        table(["Kernel", "Algorithm", "Groups", "Items", "Fills", "Registers", "Spilled", "Loads, by bytes"], lines)


if __name__ == "__main__":
    main()
