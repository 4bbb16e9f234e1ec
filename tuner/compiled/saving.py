"""Describes a compiled program as the members of an archive."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, assert_never

import msgspec
import numpy as np

from tuner.backends.cpu.backend import CpuBackend
from tuner.backends.cpu.binding import runtime_object
from tuner.backends.ir import grammar as ir
from tuner.backends.ir.expressions import evaluate
from tuner.backends.runtime.device import Array, Backend
from tuner.backends.runtime.linker import Part
from tuner.backends.runtime.plan import BindCount, Launch, Plan, Slot, Step
from tuner.compiled import manifest
from tuner.compiled.kernel import Kernel
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.files import atomic_write
from tuner.graph.spec import Spec
from tuner.passes.program import Program


def require_fixed(program: Program, what: str) -> None:
    if program.rest:
        raise ArgumentError(
            f"a program with open dimensions, or one that computes on the result of argwhere, plans each size as it "
            f"comes, so it cannot be {what}; compile it for fixed shapes"
        )


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is a {type(path).__name__}; pass the name of a file")
    if "\0" in str(path):
        raise ArgumentError(f"path is {path!r}, with a null character; pass the name of a file")
    return Path(path)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """`atomic_write`, with an OSError turned into an ArgumentError."""
    try:
        with atomic_write(path) as file:
            yield file
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def write_whole(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def encoded(described: manifest.Manifest) -> bytes:
    """The text of `program.json`. Notes about unreadable records are left out, since they reveal where records are."""
    for kernel in described.kernels:
        kernel.notes = [note for note in kernel.notes if not note.startswith("cannot read records")]
    return msgspec.json.format(msgspec.json.encode(described))


def members_of(program: Program, kernels: Sequence[Kernel], part: Part, backend: Backend) -> manifest.Members:
    require_fixed(program, "saved")
    archive, result_names = _Archive(backend), program.result_names or [""] * len(program.results)
    described = manifest.Manifest(
        format=manifest.FORMAT,
        version=manifest.VERSION,
        machine=archive.machine(),
        device=str(backend.device),
        arguments=list(map(_tensor, program.names, range(len(program.names)), program.arguments)),
        results=[_tensor(name, *result) for name, result in zip(result_names, program.results, strict=True)],
        returns_tuple=program.returns_tuple,
        narrowed=[(position, dtype.name) for position, dtype in program.narrowed],
        refused_modes={position: sorted(modes) for position, modes in program.refused_modes.items()},
        pinned={position: archive.array(value) for position, value in program.pinned.items()},
        plan=archive.plan(part.plan),
        reads=list(part.reads),
        writes=list(part.writes),
        kernels=list(map(cache(archive.kernel), kernels)),
    )
    return {"program.json": encoded(described), **archive.members}


def _tensor(name: str, value: int, spec: Spec) -> manifest.Tensor:
    return manifest.Tensor(name, value, spec.shape, repr(np.lib.format.dtype_to_descr(spec.dtype)))


def _slots(slots: Sequence[Slot]) -> list[manifest.Slot]:
    return [manifest.Slot(*slot) for slot in slots]


class _Archive:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._code = cache(backend.code)  # a network repeats its layers
        self.members: manifest.Members = {}
        self._names: dict[bytes | int, str] = {}

    def member(self, folder: str, suffix: str, content: bytes | Array) -> str:
        key = content if isinstance(content, bytes) else id(content)
        name = self._names.setdefault(key, f"{folder}/{len(self._names)}{suffix}")
        self.members[name] = content
        return name

    def text(self, source: str) -> str:
        return self.member("source", ".txt", source.encode())

    def array(self, array: Array) -> str:
        return self.member("constants", ".npy", array)

    def machine(self) -> manifest.Cpu | manifest.OpenCl:
        backend, device = self._backend, self._backend.device
        if isinstance(backend, CpuBackend):
            cpu, (digest, code) = backend.cpu, runtime_object(backend.cpu)
            return manifest.Cpu(cpu.triple, sorted(cpu.features), self.member("code", ".bin", code), digest)
        if device.backend == "opencl":
            return manifest.OpenCl(device.model, device.driver)
        raise ArgumentError(f"a program for {device} cannot be saved")

    def kernel(self, k: Kernel) -> manifest.Kernel:
        times = k.seconds, k.estimated_seconds
        source = self.text("\n".join(self._code(kernel)[0] for kernel in k.plan.kernels))
        return manifest.Kernel(k.name, k.description, k.config, k.origin, *times, list(k.notes), source)

    def plan(self, plan: Plan) -> manifest.Plan:
        return manifest.Plan(
            inputs=_slots(plan.inputs),
            outputs=_slots(plan.outputs),
            temporaries=_slots(plan.temporaries),
            constants={name: self.array(table) for name, table in plan.constants.items()},
            steps=[self.step(step, plan) for step in plan.steps],
        )

    def step(self, step: Step, plan: Plan) -> manifest.Launch | manifest.BindCount:
        match step:
            case Launch():
                return self.launch(step, plan)
            case BindCount(name, slot):
                return manifest.BindCount(name, slot)
            case _:
                assert_never(step)

    def launch(self, launch: Launch, plan: Plan) -> manifest.Launch:
        assert isinstance(launch.kernel, ir.Kernel)
        signature, sizes = launch.signature, launch.sizes(plan)
        source, code = self._code(launch.kernel)
        return manifest.Launch(
            name=signature.name,
            source=self.text(source),
            code=self.member("code", ".bin", code),
            slots=launch.slots,
            sizes=[(sizes[size.name], size.type.dtype.name) for size in signature.sizes],
            scratch=[
                (evaluate(nbytes, sizes), "local" if space == "local" else "scratch")
                for nbytes, space in signature.scratch
            ],
            grid=[(evaluate(extent, sizes), group) for extent, group in signature.grid],
        )
