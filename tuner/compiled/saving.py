"""Describes a compiled program as the members of an archive."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, assert_never

import msgspec
import numpy as np

from tuner.backends.cpu.backend import CpuBackend
from tuner.backends.cpu.binding import runtime_object
from tuner.backends.ir import grammar as ir
from tuner.backends.runtime.device import Array, Backend
from tuner.backends.runtime.linker import Part
from tuner.backends.runtime.plan import BindCount, Block, Body, Check, Choose, Copy, Launch, Nested, Plan, Slot, Step
from tuner.compiled import manifest
from tuner.compiled.kernel import Kernel
from tuner.compiled.saved_sizes import SizeWriter
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.files import atomic_write
from tuner.graph.spec import Spec
from tuner.passes.program import Program


def require_built(kernels: Sequence[Kernel], what: str) -> None:
    for kernel in kernels:
        if kernel.plan.choices:
            raise ArgumentError(
                f"the kernel {kernel.name} is compiled for each shape as it comes, so the program cannot be {what}; "
                "fix its lengths, or set takes_open_lengths in its template"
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
    require_built(kernels, "saved")
    archive, result_names = _Archive(backend), program.result_names or [""] * len(program.results)
    described = manifest.Manifest(
        format=manifest.FORMAT,
        version=manifest.VERSION,
        machine=archive.machine(),
        device=str(backend.device),
        arguments=list(map(archive.tensor, program.names, range(len(program.names)), program.arguments)),
        results=[archive.tensor(name, *result) for name, result in zip(result_names, program.results, strict=True)],
        returns_tuple=program.returns_tuple,
        argument_writes=program.writes,
        narrowed=[(position, dtype.name) for position, dtype in program.narrowed],
        refused_modes={position: sorted(modes) for position, modes in program.refused_modes.items()},
        pinned={position: archive.array(value) for position, value in program.pinned.items()},
        plan=archive.plan(part.plan),
        reads=list(part.reads),
        writes=list(part.writes),
        kernels=list(map(cache(archive.kernel), kernels)),
        checks=list(map(archive.check, program.checks)),
        atoms=archive.size.atoms,
    )
    return {"program.json": encoded(described), **archive.members}


class _Archive:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._code = cache(backend.code)  # a network repeats its layers
        self.size = SizeWriter()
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

    def tensor(self, name: str, value: int, spec: Spec) -> manifest.Tensor:
        is_added = spec.dtype.type.__module__ == "ml_dtypes"
        dtype = f"ml_dtypes.{spec.dtype.name}" if is_added else repr(np.lib.format.dtype_to_descr(spec.dtype))
        return manifest.Tensor(name, value, list(map(self.size, spec.shape)), dtype)

    def slots(self, slots: Sequence[Slot]) -> list[manifest.Slot]:
        return [manifest.Slot(name, list(map(self.size, shape)), dtype) for name, shape, dtype in slots]

    def check(self, check: Check) -> manifest.Check:
        origins = [(self.size(dim), origin) for dim, origin in check.origins]
        return manifest.Check(self.size(check.margin), check.message, origins, check.is_index)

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
            inputs=self.slots(plan.inputs),
            outputs=self.slots(plan.outputs),
            tables=self.slots(plan.tables),
            temporaries=self.slots(plan.temporaries),
            constants={name: self.array(table) for name, table in plan.constants.items()},
            steps=list(map(self.step, plan.steps)),
        )

    def step(self, step: Step) -> Any:
        match step:
            case Launch():
                return self.launch(step)
            case BindCount(dim, slot, most):
                return manifest.BindCount(self.size(dim), slot, self.size(most))
            case Copy(source, target, nbytes, source_step, target_step):
                return manifest.Copy(
                    source, target, (self.size(nbytes), self.size(source_step), self.size(target_step))
                )
            case Block(steps, most, flag, wanted):
                return manifest.Block(list(map(self.step, steps)), self.size(most), flag, wanted)
            case Nested(bodies, repeat, inputs, outputs, found):
                return manifest.Nested(
                    bodies=list(map(self.body, bodies)),
                    repeat=repeat
                    and manifest.Repeat(repeat.states, repeat.scanned, self.size(repeat.most), repeat.tests),
                    inputs=list(inputs),
                    outputs=self.slots(outputs),
                    found=[(self.size(dim), output, axis) for dim, output, axis in found],
                )
            case Choose():
                raise AssertionError("its code does not exist yet")
            case _:
                assert_never(step)

    def body(self, body: Body) -> manifest.Body:
        checks = list(map(self.check, body.checks))
        return manifest.Body(self.plan(body.plan), list(body.reads), list(body.writes), checks)

    def launch(self, launch: Launch) -> manifest.Launch:
        assert isinstance(launch.kernel, ir.Kernel)
        signature = launch.signature
        source, code = self._code(launch.kernel)
        return manifest.Launch(
            name=signature.name,
            source=self.text(source),
            code=self.member("code", ".bin", code),
            slots=launch.slots,
            sizes=[(self.size(each.size), each.type.dtype.name) for each in signature.sizes],
            scratch=[
                (self.size(nbytes), "local" if space == "local" else "scratch") for nbytes, space in signature.scratch
            ],
            grid=[(self.size(extent), group) for extent, group in signature.grid],
            when=self.size(launch.when),
            owner=launch.owner,
        )
