"""What a template returns: kernels to launch, and the memory that they need, as data."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tuner.backends.ir.grammar import Kernel, Signature, type_of
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Dim, Size
from tuner.errors import ArgumentError, IndexRangeError

Shape: TypeAlias = tuple[Any, ...]
"""Each length is a `Size`."""


class Slot(NamedTuple):
    """An array that kernels refer to by name."""

    name: str
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> Any:
        return math.prod(self.shape) * type_of(self.dtype).itemsize

    def at(self, lengths: Lengths) -> "Slot":
        return Slot(self.name, lengths.of(self.shape), self.dtype)

    def fits(self, array: object) -> bool:
        return (
            isinstance(array, np.ndarray)
            and array.dtype == self.dtype
            and array.shape == self.shape
            and array.flags.c_contiguous
            and array.flags.aligned
        )


FAULT = Slot("fault", (3,), "int64")
"""The error buffer, initially zeros. On an out-of-range index a kernel stores 1, the index and the axis's length."""


@dataclass(frozen=True, eq=False)
class Prebuilt:
    """A kernel from a saved program."""

    signature: Signature
    source: str
    code: bytes  # an object file, or an OpenCL binary; empty where the source must be built again


Code: TypeAlias = Kernel | Prebuilt


class Launch(NamedTuple):
    kernel: Code
    renamed: Mapping[str, str] = {}  # maps the kernel's buffer names to the plan's, where they differ
    when: Size = 1  # it runs only where this is above 0

    @property
    def signature(self) -> Signature:
        return self.kernel.signature

    @property
    def slots(self) -> list[str]:
        return [self.renamed.get(name, name) for name in self.signature.buffers]


class BindCount(NamedTuple):
    """Waits for the launches before it, and takes the last element of an int64 temporary as the length of `dim`."""

    dim: Dim
    slot: str
    most: Size


class Choose(NamedTuple):
    """Runs a plan that is built only once a call needs it. Calls that get the same object share its code."""

    plan_for: Callable[[Lengths], "Plan"]
    renamed: Mapping[str, str]  # for each input and output of that plan

    @property
    def slots(self) -> list[str]:
        return list(self.renamed.values())


class Check(NamedTuple):
    """A condition on a call's lengths."""

    margin: Size  # must not be negative
    message: str
    origins: tuple[tuple[Dim, str], ...]  # where each of its `Dim`s comes from
    is_index: bool = False

    def needs_any(self, dims: Collection[Dim]) -> bool:
        return any(dim in dims for dim, _ in self.origins)

    def error(self, lengths: Lengths) -> ArgumentError:
        found = ", ".join(f"{dim} is {lengths[dim]}{origin}" for dim, origin in self.origins)
        return (IndexRangeError if self.is_index else ArgumentError)(f"{self.message}. In this call {found}")


Step: TypeAlias = Launch | BindCount | Choose


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps run in order. Each launch takes its buffers from the plan, by name."""

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    steps: tuple[Step, ...] = ()
    temporaries: tuple[Slot, ...] = ()
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    needs: Mapping[Size, Size] = field(default_factory=dict)  # by extent: what must not be negative for it to be right
    tables: tuple[Slot, ...] = ()  # temporaries that depend on the lengths alone, so a backend may keep them
    algorithm: str = ""  # the algorithm that made the plan; it determines input packing and error bounds

    @cached_property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Launch))

    @cached_property
    def counts(self) -> tuple[BindCount, ...]:
        return tuple(step for step in self.steps if isinstance(step, BindCount))

    @cached_property
    def choices(self) -> tuple[Choose, ...]:
        return tuple(step for step in self.steps if isinstance(step, Choose))

    def fills_tables(self, launch: Launch) -> bool:
        """Whether the launch touches only tables and constants, so that it gives the same in every run."""
        names = set(launch.slots) - self.constants.keys()
        return bool(names) and names <= self._table_names

    @cached_property
    def _table_names(self) -> frozenset[str]:
        return frozenset(slot.name for slot in self.tables)

    @cached_property
    def checks_indices(self) -> bool:
        return any(FAULT.name in launch.slots for launch in self.launches)

    @cached_property
    def written(self) -> tuple[Slot, ...]:
        """The arrays that a run takes after its inputs."""
        return (FAULT,) * self.checks_indices + self.outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The IR of its launches. A saved program has none."""
        return tuple(launch.kernel for launch in self.launches if isinstance(launch.kernel, Kernel))
