"""The CPU as a backend."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from tuner.backends.cpu.binding import Binding
from tuner.backends.cpu.host import COMMON_CACHES, NAMED_CPUS, Cpu, host_caches, host_cpu, host_model, refusal
from tuner.backends.cpu.library import Library, load_kernel
from tuner.backends.cpu.translate import translate
from tuner.backends.ir.grammar import Kernel, OptLevel
from tuner.backends.runtime.device import Array, Device, Loaded
from tuner.backends.runtime.memory import HOST, Memory
from tuner.backends.runtime.plan import Code, Plan, Prebuilt
from tuner.errors import DeviceError


@dataclass(frozen=True)
class CpuExecutable:
    run: Callable[..., bool]

    def direct(self, arrays: Sequence[Any]) -> None:
        """The CPU has no device arrays."""

    def timer(self, calls: Iterator[Sequence[Array]]) -> Callable[[int], float]:
        run = self.run

        def seconds_per_run(runs: int) -> float:
            start = time.perf_counter()
            for call in islice(calls, runs):
                run(*call)
            return (time.perf_counter() - start) / runs

        seconds_per_run(2)
        return seconds_per_run


class CpuBackend:
    shares_host_memory = True

    def __init__(self, cpu: Cpu, threads: int) -> None:
        self.cpu, self.refusal, self._threads = cpu, refusal(cpu), threads
        self._loaded: WeakKeyDictionary[Code, Library] = WeakKeyDictionary()

    @cached_property
    def device(self) -> Device:
        """Naming the model loads LLVM, so running a saved program does not ask for this."""
        cpu = self.cpu
        return Device(
            backend="cpu",
            model="another CPU" if self.refusal else host_model(),
            features=cpu.level,
            threads=self._threads,
            driver="",
            vector_bytes=cpu.vector_bytes,
            cache_bytes=COMMON_CACHES if self.refusal else host_caches(),
            has_fma=cpu.has_fma,
            vector_registers=32 if cpu.is_arm or "avx512f" in cpu.features else 16,
            dot_product=cpu.dot_product,
        )

    @classmethod
    def for_host(cls, name: str | None, threads: int) -> "CpuBackend":
        """The backend for this machine, limited to the instruction set of the named CPU if a name is given.

        If this machine cannot run that CPU's code, the backend can only cross-compile.
        """
        host = host_cpu()
        if name is None:
            return cls(host, threads)
        cpu = NAMED_CPUS[name]
        return cls(replace(cpu, triple=host.triple) if cpu.is_arm == host.is_arm else cpu, threads)

    def source(self, plan: Plan) -> str:
        return "\n".join(translate(kernel, self.cpu) for kernel in plan.kernels)

    def code(self, kernel: Kernel, trial: bool = False) -> tuple[str, bytes]:
        source, library = translate(kernel, self.cpu), self._loaded.get(kernel)
        return source, library.code if library else self._compiled([(source, kernel.opt_level)], trial)[0]

    def memory(self, arrays: Sequence[Any], staged: bool) -> Memory:
        return HOST

    def build(self, plan: Plan) -> None:
        self._libraries(plan, False)

    def load(self, plan: Plan, trial: bool = False, clock: Array | None = None) -> Loaded:
        if self.refusal:
            raise DeviceError(f"{self.refusal}; use the target 'cpu'")
        binding = Binding(plan, self._libraries(plan, trial), self._threads, clock)
        return lambda lengths: CpuExecutable(binding.at(lengths))

    def _libraries(self, plan: Plan, trial: bool) -> list[Library]:
        """That of each launch."""
        missing = dict.fromkeys(launch.kernel for launch in plan.launches if launch.kernel not in self._loaded)
        codes: dict[Code, bytes] = {each: each.code for each in missing if isinstance(each, Prebuilt)}
        if new := [each for each in missing if isinstance(each, Kernel)]:
            modules = [(translate(kernel, self.cpu), kernel.opt_level) for kernel in new]
            codes.update(zip(new, self._compiled(modules, trial), strict=True))
        for kernel, code in codes.items():
            self._loaded[kernel] = load_kernel(code)
        return [self._loaded[launch.kernel] for launch in plan.launches]

    def _compiled(self, modules: Sequence[tuple[str, OptLevel]], trial: bool) -> list[bytes]:
        from tuner.backends.cpu.jit import build_object, cached_objects

        if trial:
            return [build_object(source, self.cpu, level) for source, level in modules]
        return cached_objects(modules, self.cpu)
