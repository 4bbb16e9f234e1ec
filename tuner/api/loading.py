"""Reads a saved program. Its code is loaded as it is, with no database, template or compiler."""

import ast
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any, assert_never

import msgspec
import numpy as np

from tuner.backends.cpu.binding import offer_runtime
from tuner.backends.cpu.host import Cpu, refusal
from tuner.backends.ir import grammar as ir
from tuner.backends.runtime.device import Array, Backend
from tuner.backends.runtime.linker import Part
from tuner.backends.runtime.plan import (
    BindCount,
    Block,
    Body,
    Check,
    Copy,
    Found,
    Launch,
    Nested,
    Plan,
    Prebuilt,
    Repeat,
    Slot,
)
from tuner.backends.targets import backend_for, resolve
from tuner.compiled import format1, manifest
from tuner.compiled.archive import unzipped
from tuner.compiled.compiled import Compiled
from tuner.compiled.saved_sizes import SizeReader
from tuner.compiled.saving import as_path, encoded
from tuner.errors import DeviceError, ModelError, TunerError
from tuner.graph.graph import ArgumentWrites
from tuner.graph.spec import Spec
from tuner.passes.program import Program
from tuner.templates.scheduling.space import Config

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    TokenError,
    AttributeError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Compiled:
    """Reads what `Compiled.save` wrote. The file is code: load only one that you would trust as a library."""
    file, threads = as_path(path), resolve("cpu", threads).threads
    with _load_errors(file):
        members = unzipped(file)
    return Loaded(members, file, threads)


@contextmanager
def _load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise DeviceError(f"cannot load {path}: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except _DAMAGE as error:
        cause = error if isinstance(error, TunerError) else f"it is damaged, or is no saved program ({error})"
        raise ModelError(f"cannot load {path}: {cause}") from None


@dataclass(frozen=True)
class LoadedKernel:
    """What a saved program records about a kernel. It has no `space`, which only the template knows."""

    name: str
    description: str
    config: Config = field(repr=False)
    origin: str
    seconds: float | None = field(repr=False)
    estimated_seconds: float = field(repr=False)
    notes: tuple[str, ...] = field(repr=False)
    source: str = field(repr=False)


class Loaded(Compiled):
    def __init__(self, members: manifest.Members, path: Path, threads: int) -> None:
        """`path` is used only in messages."""
        self._origin, archive = (members, path, threads), _Archive(members)
        with _load_errors(path):
            described = archive.description()
            archive.size = SizeReader(described.atoms)
            backend = archive.backend(described.machine, threads)
            part = Part(archive.plan(described.plan), described.reads, described.writes)
            kernels = list(map(archive.described, described.kernels))
            self._start(archive.program(described), kernels, backend, part)
        self._built_for = described.device

    @property
    def _where(self) -> str:
        return f"{self._backend.device}, loaded from a file that was built for {self._built_for}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, self._origin

    def _members(self) -> manifest.Members:
        members = self._origin[0]
        return members | {"program.json": encoded(_Archive(members).description())}


class _Archive:
    def __init__(self, members: manifest.Members) -> None:
        self._members, self._has_binaries = members, True
        self._texts: dict[str, str] = {}  # equal kernels share their source
        self._kernels: dict[object, Prebuilt] = {}
        self.size = SizeReader([])

    def read(self, member: str) -> bytes:
        return bytes(self._members[member])

    def text(self, member: str) -> str:
        if member not in self._texts:
            self._texts[member] = self.read(member).decode()
        return self._texts[member]

    def array(self, member: str) -> Array:
        return np.asarray(self._members[member])

    def description(self) -> manifest.Manifest:
        text = self.read("program.json")
        header = msgspec.json.decode(text, type=manifest.Header)
        if header.format != manifest.FORMAT:
            raise ValueError(f"its format is {header.format!r:.40}")
        if header.version > manifest.VERSION:
            raise ModelError(
                f"it has format version {header.version}, and this release reads up to {manifest.VERSION}; "
                "upgrade tensor-tuner"
            )
        return format1.upgraded(text) if header.version == 1 else msgspec.json.decode(text, type=manifest.Manifest)

    def backend(self, machine: manifest.Cpu | manifest.OpenCl, threads: int) -> Backend:
        if isinstance(machine, manifest.Cpu):
            if why := refusal(Cpu(machine.triple, "", frozenset(machine.features))):
                raise DeviceError(f"{why}; save it again on this machine, or with a target that it has (tune devices)")
            offer_runtime(machine.runtime_digest, self.read(machine.runtime))
            return backend_for(resolve("cpu", threads))
        from tuner.backends.opencl.devices import describe, list_devices, target_of

        same = next((each for each in list_devices() if describe(each).model == machine.model), None)
        backend = backend_for(resolve(target_of(same) if same else "opencl", threads))
        self._has_binaries = (backend.device.model, backend.device.driver) == (machine.model, machine.driver)
        return backend

    def program(self, described: manifest.Manifest) -> Program:
        return Program(
            arguments=tuple(map(self.spec, described.arguments)),
            names=tuple(each.name for each in described.arguments),
            constants={},
            steps=(),
            results=tuple((each.value, self.spec(each)) for each in described.results),
            returns_tuple=described.returns_tuple,
            writes=described.argument_writes and ArgumentWrites(*described.argument_writes),
            narrowed=tuple((position, np.dtype(dtype)) for position, dtype in described.narrowed),
            pinned={position: self.array(member) for position, member in described.pinned.items()},
            checks=tuple(map(self.check, described.checks)),
            result_names=tuple(each.name for each in described.results if each.name),
            refused_modes={position: frozenset(modes) for position, modes in described.refused_modes.items()},
        )

    def described(self, k: manifest.Kernel) -> LoadedKernel:
        times = k.seconds, k.estimated_seconds
        return LoadedKernel(k.name, k.description, k.config, k.origin, *times, tuple(k.notes), self.text(k.source))

    def plan(self, plan: manifest.Plan) -> Plan:
        steps = tuple(map(self.step, plan.steps))
        constants = {name: self.array(member) for name, member in plan.constants.items()}
        inputs, outputs, temporaries, tables = map(
            self.slots, (plan.inputs, plan.outputs, plan.temporaries, plan.tables)
        )
        return Plan(inputs, outputs, steps, temporaries, constants, tables=tables)

    def step(self, step: manifest.Step) -> Any:
        match step:
            case manifest.Launch():
                return self.launch(step)
            case manifest.Copy():
                return Copy(step.source, step.target, *map(self.size, step.sizes))
            case manifest.Block():
                return Block(tuple(map(self.step, step.steps)), self.size(step.most), step.flag, step.wanted)
            case manifest.BindCount():
                return BindCount(self.size.dim(step.dim), step.slot, self.size(step.most))
            case manifest.Nested(repeat=repeat):
                return Nested(
                    bodies=tuple(map(self.body, step.bodies)),
                    repeat=Repeat(repeat.states, repeat.scanned, self.size(repeat.most), repeat.tests)
                    if repeat
                    else None,
                    inputs=tuple(step.inputs),
                    outputs=self.slots(step.outputs),
                    found=tuple(Found(self.size.dim(dim), output, axis) for dim, output, axis in step.found),
                )
            case _:
                assert_never(step)

    def body(self, body: manifest.Body) -> Body:
        return Body(self.plan(body.plan), tuple(body.reads), tuple(body.writes), tuple(map(self.check, body.checks)))

    def launch(self, launch: manifest.Launch) -> Launch:
        signature = ir.Signature(
            launch.name,
            tuple(f"buffer{number}" for number in range(len(launch.slots))),
            tuple(ir.Argument(ir.type_of(dtype), self.size(size)) for size, dtype in launch.sizes),
            tuple((self.size(nbytes), space) for nbytes, space in launch.scratch),
            tuple((self.size(extent), group) for extent, group in launch.grid),
        )
        if (key := (signature, launch.source, launch.code)) not in self._kernels:  # a network repeats its layers
            code = self.read(launch.code) if self._has_binaries else b""
            self._kernels[key] = Prebuilt(signature, self.text(launch.source), code)
        renamed = dict(zip(signature.buffers, launch.slots, strict=True))
        return Launch(self._kernels[key], renamed, self.size(launch.when), launch.owner)

    def slots(self, slots: list[manifest.Slot]) -> tuple[Slot, ...]:
        return tuple(Slot(each.name, tuple(map(self.size, each.shape)), each.dtype) for each in slots)

    def spec(self, tensor: manifest.Tensor) -> Spec:
        return Spec(map(self.size, tensor.shape), _dtype(tensor.dtype))

    def check(self, check: manifest.Check) -> Check:
        origins = tuple((self.size.dim(dim), origin) for dim, origin in check.origins)
        return Check(self.size(check.margin), check.message, origins, check.is_index)


def _dtype(text: str) -> Any:
    if not text.startswith(prefix := "ml_dtypes."):
        return np.lib.format.descr_to_dtype(ast.literal_eval(text))
    try:
        import ml_dtypes  # noqa: F401 (it registers its names with NumPy)
    except ImportError:
        raise ModelError(f"the program has an array of {text}; pip install ml_dtypes") from None
    return np.dtype(text.removeprefix(prefix))
