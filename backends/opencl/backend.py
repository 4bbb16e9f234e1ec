"""An OpenCL device as a backend."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from weakref import WeakKeyDictionary

import pyopencl as cl

from tuner.backends.device import Array
from tuner.backends.expressions import evaluate
from tuner.backends.ir import Kernel
from tuner.backends.opencl.devices import choose_device, describe
from tuner.backends.opencl.translate import launch_shape, translate
from tuner.backends.plan import FAULT, Plan
from tuner.errors import DeviceError


class OpenClBackend:
    def __init__(self, device: cl.Device) -> None:
        self.device = describe(device)
        self._process = os.getpid()
        with self.driver():
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.launching = threading.Lock()  # a kernel object holds its arguments until it is enqueued
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._built: WeakKeyDictionary[Kernel, cl.Kernel] = WeakKeyDictionary()

    @contextmanager
    def driver(self) -> Iterator[None]:
        """Surrounds calls into the driver, and reports its failures."""
        if os.getpid() != self._process:
            raise DeviceError("OpenCL does not survive fork; start worker processes with spawn or forkserver")
        try:
            yield
        except cl.Error as error:
            raise DeviceError(f"{self.device.model}: {error}") from error

    def source(self, plan: Plan) -> str:
        return "\n".join(translate(kernel) for kernel in plan.kernels)

    def build(self, plan: Plan) -> None:
        with self.driver():
            for launch in plan.launches:
                self._build(launch.kernel)

    def load(self, plan: Plan, trial: bool = False) -> "OpenClExecutable":
        with self.driver():
            return OpenClExecutable(self, plan, [self._build(launch.kernel) for launch in plan.launches], trial)

    def _build(self, kernel: Kernel) -> cl.Kernel:
        built = self._built.get(kernel)
        if built is None:
            source = translate(kernel)
            if "cl_khr_fp64" in source and not self.device.has_float64:
                raise DeviceError(f"{self.device.model} has no float64; use float32 or the target 'cpu'")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                program = cl.Program(self.context, source).build(self._options)
            built = self._built[kernel] = cl.Kernel(program, kernel.name)
        return built

    def allocate(self, nbytes: int) -> cl.Buffer:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def upload(self, array: Array) -> cl.Buffer:
        if not array.size:
            return self.allocate(0)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)


class OpenClExecutable:
    def __init__(self, backend: OpenClBackend, plan: Plan, kernels: Sequence[cl.Kernel], trial: bool) -> None:
        self._backend = backend
        self._plan = plan
        self._kernels = kernels
        self._trial = trial
        self._constants = {name: backend.upload(table) for name, table in plan.constants.items()}

    def run(self, *arrays: Array) -> bool:
        plan = self._plan
        slots = (*plan.inputs, *plan.written)
        if len(arrays) != len(slots) or not all(s.fits(a) for s, a in zip(slots, arrays, strict=True)):
            return False
        if plan.launches:
            with self._backend.driver():
                buffers = self._buffers(arrays)
                self._launch(buffers)
                for slot, array in zip(plan.written, arrays[len(plan.inputs) :], strict=True):
                    if array.size:
                        cl.enqueue_copy(self._backend.queue, array, buffers[slot.name])
        return True

    def timer(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[int], float]:
        with self._backend.driver():
            buffers = self._buffers([*inputs, outputs[0]])

        def seconds_a_run(runs: int) -> float:
            with self._backend.driver():
                events = [event for _ in range(runs) for event in self._launch(buffers)]
                self._backend.queue.finish()
                return float(sum(event.profile.end - event.profile.start for event in events) * 1e-9 / runs)

        seconds_a_run(1)
        return seconds_a_run

    def _buffers(self, arrays: Sequence[Array]) -> dict[str, cl.Buffer]:
        backend, plan, buffers = self._backend, self._plan, dict(self._constants)
        for position, (slot, array) in enumerate(zip((*plan.inputs, *plan.written), arrays, strict=True)):
            is_read = position < len(plan.inputs) or slot == FAULT or self._trial
            buffers[slot.name] = backend.upload(array) if is_read else backend.allocate(array.nbytes)
        return buffers | {slot.name: backend.allocate(slot.nbytes) for slot in plan.temporaries}

    def _launch(self, buffers: dict[str, cl.Buffer]) -> list[cl.Event]:
        events = []
        for launch, built in zip(self._plan.launches, self._kernels, strict=True):
            kernel, sizes = launch.kernel, launch.sizes(self._plan)
            shape = launch_shape(kernel, [evaluate(axis.extent, sizes) for axis in kernel.grid])
            with self._backend.launching:
                built.set_args(
                    *(buffers[name] for name in launch.slots),
                    *(size.type.dtype.type(sizes[size.name]) for size in kernel.sizes),
                )
                events.append(cl.enqueue_nd_range_kernel(self._backend.queue, built, *shape))
        return events


@cache
def open_backend(number: int | None) -> OpenClBackend:
    return OpenClBackend(choose_device(number))
