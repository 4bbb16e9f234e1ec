"""What a template returns: kernels to launch, and the memory that they need, as data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuner.backends.ir.grammar import Kernel, type_of

OPEN = -1
"""In a slot's shape, an extent that is known only when the plan runs."""


class Slot(NamedTuple):
    """An array that kernels refer to by name."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * type_of(self.dtype).bits // 8

    def fits(self, array: object) -> bool:
        return (
            isinstance(array, np.ndarray)
            and array.dtype == self.dtype
            and array.ndim == len(self.shape)
            and all(wanted in (OPEN, n) for wanted, n in zip(self.shape, array.shape, strict=True))
            and array.flags.c_contiguous
            and array.flags.aligned
        )


FAULT = Slot("fault", (3,), "int64")
"""Starts as zeros. A kernel that meets an index out of range stores here 1, the index, and the axis's length."""


@dataclass(frozen=True, eq=False)
class Prebuilt(Kernel):
    """A kernel from a saved program. It has no body, and its other fields say only how to launch it."""

    source: str
    code: bytes  # an object file, or an OpenCL binary; empty where the source must be built again


class Launch(NamedTuple):
    kernel: Kernel
    renamed: Mapping[str, str] = {}  # the plan's name for each buffer or size that the kernel calls otherwise

    @property
    def slots(self) -> list[str]:
        return [self.renamed.get(buffer.name, buffer.name) for buffer in self.kernel.buffers]

    def sizes(self, plan: "Plan") -> dict[str, int]:
        """By the kernel's names."""
        return {size.name: plan.sizes[self.renamed.get(size.name, size.name)] for size in self.kernel.sizes}


@dataclass(frozen=True)
class Plan:
    """Launches run in order. Each takes its buffers and its run-time sizes from the plan, by name."""

    inputs: tuple[Slot, ...]
    output: Slot
    launches: tuple[Launch, ...] = ()
    temporaries: tuple[Slot, ...] = ()
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    # The first call waits for this plan's code, whose loops leave the compiler little to find.
    hurried: bool = False
    # Set when the result's length depends on the data. This plan's output then ends with that length. The
    # sequel takes the same inputs and that output, and the length binds the OPEN extent of its result.
    sequel: "Plan | None" = None
    earlier_outputs: tuple[Slot, ...] = ()  # of a program with several results

    @cached_property
    def checks_indices(self) -> bool:
        return any(FAULT.name in launch.slots for launch in self.launches)

    @cached_property
    def written(self) -> tuple[Slot, ...]:
        """The arrays that a run takes after its inputs."""
        return (FAULT,) * self.checks_indices + (*self.earlier_outputs, self.output)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(launch.kernel for launch in self.launches) + (self.sequel.kernels if self.sequel else ())
