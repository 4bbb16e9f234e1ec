"""What is kept for each command queue, ours or a caller's: built kernels, constants and room for temporaries."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import pyopencl as cl

from tuner.backends.cache import cached
from tuner.backends.device import Array
from tuner.backends.ir import Kernel
from tuner.backends.opencl.devices import describe
from tuner.backends.opencl.translate import translate
from tuner.backends.plan import Prebuilt
from tuner.errors import DeviceError

_KEPT_BYTES = 256 << 20
"""The most room for temporaries that a queue keeps between calls."""


class Queue:
    def __init__(self, commands: cl.CommandQueue) -> None:
        self.commands, self.context, self._device = commands, commands.context, commands.device
        self.device = describe(self._device)
        self.launching = threading.Lock()  # held while a whole plan is enqueued
        self.last: list[cl.Event] = []  # the latest launch, which may still be using the temporaries
        self.loaded: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # by executable
        self._process = os.getpid()
        self._alignment = self._device.mem_base_addr_align // 8
        self._built: WeakKeyDictionary[Kernel, cl.Kernel] = WeakKeyDictionary()
        self._room: list[cl.Buffer] = []
        self._options = ["-cl-std=CL1.2", "-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    @contextmanager
    def driver(self) -> Iterator[None]:
        """Surrounds calls into the driver, and reports its failures."""
        if os.getpid() != self._process:
            raise DeviceError("OpenCL does not survive fork; start worker processes with spawn or forkserver")
        try:
            yield
        except cl.Error as error:
            raise DeviceError(f"{self.device.model}: {error}") from error

    # Code.

    def source(self, kernel: Kernel) -> str:
        return kernel.source if isinstance(kernel, Prebuilt) else translate(kernel, aligned=not self.device.is_host)

    def binary(self, kernel: Kernel) -> bytes:
        source, platform = self.source(kernel), self._device.platform
        recipe = (platform.name, platform.version, self.device.model, self.device.driver, *self._options, source)
        return cached("\n".join(recipe), lambda: self._binary_of(self._program(source)))

    def built(self, kernel: Kernel, trial: bool = False) -> cl.Kernel:
        """A `trial` stays out of the code cache."""
        if kernel not in self._built:
            source, program = self.source(kernel), None
            self._check(kernel, source)
            if not trial:
                binary = (isinstance(kernel, Prebuilt) and kernel.code) or self.binary(kernel)
                with suppress(cl.Error):  # a driver may disown a binary without having changed its version
                    program = self._program([self._device], [binary])
            self._built[kernel] = cl.Kernel(program or self._program(source), kernel.name)
        return self._built[kernel]

    def _program(self, *origin: Any) -> cl.Program:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            # False switches pyopencl's own cache off.
            program: cl.Program = cl.Program(self.context, *origin).build(self._options, [self._device], False)  # type: ignore[arg-type]
        return program

    def _binary_of(self, program: cl.Program) -> bytes:
        devices: Any = program.get_info(cl.program_info.DEVICES)
        binaries: Any = program.get_info(cl.program_info.BINARIES)
        return bytes(binaries[devices.index(self._device)])

    def _check(self, kernel: Kernel, source: str) -> None:
        if "cl_khr_fp64" in source and not self.device.has_float64:
            raise DeviceError(f"{self.device.model} has no float64; use float32 or the target 'cpu'")
        assert self.device.groups
        if excess := self.device.groups.excess(kernel):
            raise DeviceError(f"{self.device.model} cannot run {kernel.name}: {excess}")

    # Memory.

    def check_allocation(self, nbytes: int) -> None:
        assert self.device.groups
        if nbytes > (most := self.device.groups.allocation_bytes):
            raise DeviceError(
                f"{self.device.model} holds at most {most:,} bytes in one array, not {nbytes:,}; split it"
            )

    def allocate(self, nbytes: int) -> cl.Buffer:
        self.check_allocation(nbytes)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def upload(self, array: Array) -> cl.Buffer:
        if not array.size:
            return self.allocate(0)
        self.check_allocation(array.nbytes)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    def temporaries(self, sizes: Sequence[int]) -> list[cl.Buffer]:
        """All plans on this queue share them: allocating on a GPU is slow, and freeing may wait for it."""
        kept = self._room
        room = [
            kept[n] if n < len(kept) and kept[n].size >= size else self.allocate(size) for n, size in enumerate(sizes)
        ]
        if sum(buffer.size for buffer in (*room, *kept[len(room) :])) <= _KEPT_BYTES:
            kept[: len(room)] = room
        return room

    def can_address(self, array: Any) -> bool:
        """Whether a buffer can start where a device array does."""
        if not array.offset:
            return True
        return array.offset % self._alignment == 0 and not array.base_data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)

    def buffer_of(self, array: Any) -> Any:
        if not array.size:
            return self.allocate(0)
        if not array.offset:
            return array.base_data
        whole: Any = cl.Buffer.from_int_ptr(array.base_data.int_ptr)  # a pool's buffer lacks the method
        return whole.get_sub_region(array.offset, array.nbytes)
