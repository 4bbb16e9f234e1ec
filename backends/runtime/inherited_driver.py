"""Detects a fork after an OpenCL driver has started. The child lacks the driver's threads, and would hang."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from tuner.errors import DeviceError

_DRIVERS = re.compile(rb"/lib(pocl|nvidia-opencl|amdocl|igdrcl|intelocl|RusticlOpenCL|MesaOpenCL)")

is_started = False  # by this package
is_inherited = False


def refuse() -> None:
    if is_inherited:
        raise DeviceError("OpenCL does not survive fork; start worker processes with spawn or forkserver")


def _caller_started_driver() -> bool:
    if "pyopencl" in sys.modules:
        with suppress(OSError):
            return bool(_DRIVERS.search(Path("/proc/self/maps").read_bytes()))
    return False


def _in_child() -> None:
    global is_inherited
    is_inherited = is_started or _caller_started_driver()


os.register_at_fork(after_in_child=_in_child)
