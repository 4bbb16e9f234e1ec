"""Writes a compiled program as a ZIP archive of a manifest, code and `.npy` constants."""

import io
import os
import uuid
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from tuner.backends.cpu.backend import CpuBackend
from tuner.backends.cpu.runtime import runtime_object
from tuner.backends.device import Array, Backend
from tuner.backends.expressions import evaluate
from tuner.backends.plan import OPEN, Launch, Plan, Slot
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.program import Program
from tuner.graph.spec import Spec
from tuner.kernel import Kernel
from tuner.pipeline import stages_of
from tuner.shipping import manifest


def require_fixed(program: Program, what: str) -> None:
    if program.rest:
        raise ArgumentError(
            f"a program with open dimensions, or one that computes on the result of argwhere, plans each size as it "
            f"comes, so it cannot be {what}; compile it for fixed shapes"
        )


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is a {type(path).__name__}; pass the name of a file")
    return Path(path)


def write_whole(path: Path, content: bytes) -> None:
    """What the path held stays until all of the new content is written."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


def archive_of(program: Program, kernels: Sequence[Kernel], backend: Backend) -> bytes:
    require_fixed(program, "saved")
    stages, file = stages_of(program, kernels), io.BytesIO()
    with _Archive(file, backend) as archive:
        read = {number for stage in stages for number in stage.reads}
        described = manifest.Manifest(
            format=manifest.FORMAT,
            version=manifest.VERSION,
            machine=archive.machine(),
            device=str(backend.device),
            arguments=list(map(_tensor, program.names, range(len(program.names)), program.arguments)),
            results=[_tensor("", number, spec) for number, spec in program.results],
            returns_tuple=program.returns_tuple,
            narrowed=[(position, dtype.name) for position, dtype in program.narrowed],
            pinned={position: archive.array(value) for position, value in program.pinned.items()},
            constants={number: archive.array(value) for number, value in program.constants.items() if number in read},
            stages=[manifest.Stage(archive.plan(plan), list(reads), list(writes)) for plan, reads, writes in stages],
            kernels=[
                manifest.Kernel(
                    k.name, k.description, k.config, k.origin, k.seconds, list(k.notes), archive.text(k.source)
                )
                for k in kernels
            ],
        )
        archive.writestr(zipfile.ZipInfo("program.json"), msgspec.json.format(msgspec.json.encode(described)))
    return file.getvalue()


def _tensor(name: str, value: int, spec: Spec) -> manifest.Tensor:
    shape = tuple(OPEN if n is None else n for n in spec.shape)
    return manifest.Tensor(name, value, shape, repr(np.lib.format.dtype_to_descr(spec.dtype)))


def _slots(slots: Sequence[Slot]) -> list[manifest.Slot]:
    return [manifest.Slot(*slot) for slot in slots]


class _Archive(zipfile.ZipFile):
    """Members have no date, so equal programs give equal files."""

    def __init__(self, file: BinaryIO, backend: Backend) -> None:
        super().__init__(file, "w")
        self._backend = backend
        self._members: dict[bytes, str] = {}

    def member(self, folder: str, suffix: str, content: bytes) -> str:
        if content not in self._members:
            self._members[content] = name = f"{folder}/{len(self._members)}{suffix}"
            self.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED if suffix == ".txt" else None)
        return self._members[content]

    def text(self, source: str) -> str:
        return self.member("source", ".txt", source.encode())

    def array(self, array: Array) -> str:
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        return self.member("constants", ".npy", file.getvalue())

    def machine(self) -> manifest.Cpu | manifest.OpenCl:
        backend = self._backend
        if not isinstance(backend, CpuBackend):
            return manifest.OpenCl(backend.device.model, backend.device.driver)
        digest, code = runtime_object(backend.cpu)
        return manifest.Cpu(backend.cpu.triple, sorted(backend.cpu.features), self.member("code", ".bin", code), digest)

    def plan(self, plan: Plan) -> manifest.Plan:
        return manifest.Plan(
            inputs=_slots(plan.inputs),
            outputs=_slots([*plan.earlier_outputs, plan.output]),
            temporaries=_slots(plan.temporaries),
            constants={name: self.array(table) for name, table in plan.constants.items()},
            launches=[self.launch(launch, plan) for launch in plan.launches],
            sequel=self.plan(plan.sequel) if plan.sequel else None,
        )

    def launch(self, launch: Launch, plan: Plan) -> manifest.Launch:
        kernel, sizes = launch.kernel, launch.sizes(plan)
        source, code = self._backend.code(kernel)
        return manifest.Launch(
            name=kernel.name,
            source=self.text(source),
            code=self.member("code", ".bin", code),
            slots=launch.slots,
            sizes=[(sizes[size.name], size.type.dtype.name) for size in kernel.sizes],
            scratch=[
                (evaluate(length, sizes) * buffer.type.itemsize, "local" if buffer.space == "local" else "scratch")
                for buffer, length in kernel.scratch
            ],
            grid=[(evaluate(axis.extent, sizes), axis.group) for axis in kernel.grid],
        )
