"""What a template returns: kernels to launch, and the memory that they need, as data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tuner.backends.ir.grammar import Kernel, Signature, type_of


class Counted(NamedTuple):
    """An axis whose length is a count that the plan finds as it runs."""

    axis: int
    name: str


class Slot(NamedTuple):
    """An array that kernels refer to by name."""

    name: str
    shape: tuple[int, ...]  # a counted axis has its greatest length here
    dtype: str
    counted: Counted | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * type_of(self.dtype).bits // 8

    def shape_with(self, length: int) -> tuple[int, ...]:
        """The shape, with `length` for the counted axis."""
        if not self.counted:
            return self.shape
        return (*self.shape[: self.counted.axis], length, *self.shape[self.counted.axis + 1 :])

    def fits(self, array: object) -> bool:
        return (
            isinstance(array, np.ndarray)
            and array.dtype == self.dtype
            and array.ndim == len(self.shape)
            and array.shape == (self.shape_with(array.shape[self.counted.axis]) if self.counted else self.shape)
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
    renamed: Mapping[str, str] = {}  # maps the kernel's buffer and size names to the plan's, where they differ

    @property
    def signature(self) -> Signature:
        return self.kernel.signature

    @property
    def slots(self) -> list[str]:
        return [self.renamed.get(name, name) for name in self.signature.buffers]

    def sizes(self, plan: "Plan") -> dict[str, int]:
        """The values of the run-time sizes, keyed by the kernel's names for them."""
        return {size.name: plan.sizes[self.renamed.get(size.name, size.name)] for size in self.signature.sizes}


class BindCount(NamedTuple):
    """Waits for the launches before it, and takes the last element of an int64 temporary as a count."""

    name: str
    slot: str


Step: TypeAlias = Launch | BindCount
OptLevel: TypeAlias = Literal["none", "quick", "full"]


@dataclass(frozen=True)
class Plan:
    """Steps run in order. Each launch takes its buffers and its run-time sizes from the plan, by name."""

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    steps: tuple[Step, ...] = ()
    temporaries: tuple[Slot, ...] = ()
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    opt_level: OptLevel = "full"  # "quick" suits code compiled during a call, which gains little from optimisation
    algorithm: str = ""  # the algorithm that made the plan; it determines input packing and error bounds

    @cached_property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Launch))

    @cached_property
    def binds_counts(self) -> bool:
        return len(self.launches) < len(self.steps)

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
