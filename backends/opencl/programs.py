"""Builds kernels for one device in one context, ignoring build options in the environment that change results."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyopencl as cl

from tuner.backends.opencl.devices import describe, float32_gaps
from tuner.backends.opencl.exact import Gap
from tuner.backends.opencl.translate import PREAMBLE, for_any_group, group_items, needs_of, translate
from tuner.backends.runtime.code_cache import cached
from tuner.backends.runtime.device import GroupLimitError
from tuner.backends.runtime.plan import Code, Prebuilt
from tuner.errors import DeviceError

_OPTION_VARIABLES = (
    "PYOPENCL_BUILD_OPTIONS",
    "POCL_EXTRA_BUILD_FLAGS",
    "OCLGRIND_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
    "AMD_OCL_LINK_OPTIONS",
    "AMD_OCL_LINK_OPTIONS_APPEND",
)
"""pyopencl or a driver adds these to every build."""
_INEXACT = re.compile(r"(?<!\S)-(Ofast|(cl-|f)\S*(math|mad|zero|precision|fp-|denorm|honor|approx)\S*)")
_environment = threading.Lock()


class Built(NamedTuple):
    program: cl.Program
    name: str
    takes_any_group: bool  # the driver chooses the work-group


class Programs:
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self._device, self.device = context, device, describe(device)
        self._gaps = float32_gaps(device)
        self._built: WeakKeyDictionary[Code, Built] = WeakKeyDictionary()
        self._options = ["-cl-std=CL1.2", "-w"]
        if Gap.DIVISION not in self._gaps:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def source(self, kernel: Code) -> str:
        if isinstance(kernel, Prebuilt):
            return kernel.source
        return translate(kernel, not self.device.is_host, self._gaps, self.device.has_fma)

    def binary(self, source: str, trial: bool = False) -> bytes:
        if trial:
            return self._binary_of(self._program(source))
        platform = self._device.platform
        with _environment:
            added = [os.environ.get(name, "") for name in _OPTION_VARIABLES]
        recipe = (platform.name, platform.version, self.device.model, self.device.driver, *self._options, *added)
        return cached("\n".join((*recipe, source)), lambda: self._binary_of(self._program(source)))

    def built(self, kernel: Code, trial: bool = False) -> Built:
        """Builds a kernel, once. A `trial` bypasses the code cache."""
        if kernel not in self._built:
            source, items = self.source(kernel), group_items(kernel.signature)
            self._check(kernel, source)
            # A saved binary whose source lacks the preamble may have been built with any options.
            saved = kernel.code if isinstance(kernel, Prebuilt) and source.startswith(PREAMBLE) else b""
            built = Built(self._loaded(source, saved, trial), kernel.signature.name, False)
            # A kernel that takes many registers has a lower limit than the device.
            most = cl.kernel_work_group_info.WORK_GROUP_SIZE
            limit: Any = cl.Kernel(built.program, built.name).get_work_group_info(most, self._device)
            if items > limit:
                if not (any_group_source := for_any_group(source)):
                    raise GroupLimitError(
                        f"{self.device.model} cannot run {kernel.signature.name}: its work-group has {items} "
                        f"work-items, and the limit for this kernel is {limit}; compile it on this device, with a "
                        "smaller work-group",
                        limit,
                    )
                built = Built(self._loaded(any_group_source, b"", trial), built.name, True)
            self._built[kernel] = built
        return self._built[kernel]

    def _loaded(self, source: str, saved: bytes, trial: bool) -> cl.Program:
        program = None
        if saved or not trial:
            binary = saved or self.binary(source)
            with suppress(cl.Error):  # a driver may reject its own binary even at the same version
                program = self._program([self._device], [binary])
        return program or self._program(source)

    def _program(self, *origin: Any) -> cl.Program:
        with _exact_options(), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            # False switches pyopencl's own cache off.
            program: cl.Program = cl.Program(self._context, *origin).build(self._options, [self._device], False)  # type: ignore[arg-type]
        return program

    def _binary_of(self, program: cl.Program) -> bytes:
        devices: Any = program.get_info(cl.program_info.DEVICES)
        binaries: Any = program.get_info(cl.program_info.BINARIES)
        return bytes(binaries[devices.index(self._device)])

    def _check(self, kernel: Code, source: str) -> None:
        if "cl_khr_fp64" in source and not self.device.has_float64:
            raise DeviceError(f"{self.device.model} has no float64; use float32 or the target 'cpu'")
        if lacking := sorted(gap.value for gap in self._gaps & needs_of(source)):
            advice = "compile it again on this device" if isinstance(kernel, Prebuilt) else "write its fma as a * b + c"
            raise DeviceError(
                f"{kernel.signature.name} needs float32 with {' and '.join(lacking)}, which {self.device.model} lacks; "
                f"{advice}, or use the target 'cpu'"
            )
        assert self.device.groups
        if excess := self.device.groups.excess(kernel.signature):
            raise DeviceError(f"{self.device.model} cannot run {kernel.signature.name}: {excess}")


@contextmanager
def _exact_options() -> Iterator[None]:
    """Temporarily removes inexact options from the environment. Others stay, since another thread may be building."""
    with _environment:
        hidden = {name: value for name in _OPTION_VARIABLES if _INEXACT.search(value := os.environ.get(name, ""))}
        if hidden:
            try:
                os.environ.update({name: _INEXACT.sub("", value) for name, value in hidden.items()})
                yield
            finally:
                os.environ.update(hidden)
            return
    yield
