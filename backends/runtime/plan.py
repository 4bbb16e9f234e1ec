"""What a template returns: kernels to launch, and the memory that they need, as data."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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
    owner: int = 0  # which of a program's kernels it belongs to

    @property
    def signature(self) -> Signature:
        return self.kernel.signature

    @property
    def slots(self) -> list[str]:
        return [self.renamed.get(name, name) for name in self.signature.buffers]


class Copy(NamedTuple):
    """Copies bytes. In iteration n of the innermost `Block`, each end starts n of its steps into its slot."""

    source: str
    target: str
    nbytes: Size
    source_step: Size = 0
    target_step: Size = 0

    @property
    def slots(self) -> list[str]:
        return [self.source, self.target]


class Block(NamedTuple):
    """Steps that a backend repeats `most` times. With a `flag`, a bool, it stops once that is not as `wanted`."""

    steps: tuple["Native", ...]
    most: Size
    flag: str | None = None
    wanted: bool = True

    @property
    def slots(self) -> list[str]:
        return [*filter(None, [self.flag]), *(name for step in self.steps for name in step.slots)]


class BindCount(NamedTuple):
    """Waits for the launches before it, and takes the last element of an int64 temporary as the length of `dim`."""

    dim: Dim
    slot: str
    most: Size

    @property
    def slots(self) -> list[str]:
        return [self.slot]

    @property
    def dims(self) -> list[Dim]:
        return [self.dim]


class Choose(NamedTuple):
    """Runs a plan that is built only once a call needs it. Calls that get the same object share its code."""

    plan_for: Callable[[Lengths], "Plan"]
    renamed: Mapping[str, str]  # for each input and output of that plan
    owner: int = 0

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
        message = f"{self.message}. In this call {found}" if found else self.message
        return (IndexRangeError if self.is_index else ArgumentError)(message)


class Body(NamedTuple):
    """A plan that runs inside another, and the checks on its lengths."""

    plan: "Plan"
    reads: tuple[int, ...]  # for each input of the plan, its position among the arguments
    writes: tuple[int, ...]  # for each result, its position among the outputs of the plan
    checks: tuple[Check, ...] = ()


class Found(NamedTuple):
    """A length that is known once a `Nested` step has run: that of an axis of one of its outputs."""

    dim: Dim
    output: int
    axis: int


class Repeat(NamedTuple):
    """How a loop runs its body.

    The loop's inputs are the initial states, the arrays that it scans, and others. The body takes the states, a row of
    each scanned array, and the others. It returns the next states, then rows, which the loop stacks.
    """

    states: int
    scanned: int
    most: Size
    tests: bool  # the first state is a bool, and the loop stops when that is false


class Nested(NamedTuple):
    """A loop or a branch that the runner runs, since its lengths are bound or checked each time that a body starts.

    Without `repeat` it is a branch: its first input chooses the first body if it is true, and the second otherwise.
    """

    bodies: tuple[Body, ...]
    repeat: Repeat | None
    inputs: tuple[str, ...]
    outputs: tuple[Slot, ...]
    found: tuple[Found, ...] = ()

    @property
    def slots(self) -> list[str]:
        return [*self.inputs, *(slot.name for slot in self.outputs)]

    @property
    def dims(self) -> list[Dim]:
        return [each.dim for each in self.found]


Native: TypeAlias = Launch | Copy | Block
"""What a backend runs back to back."""
Wait: TypeAlias = BindCount | Nested
"""What the runner does between the stages of a plan."""
Step: TypeAlias = Native | Wait | Choose


def launches_of(steps: Iterable[Step]) -> Iterator[Launch]:
    """In order, with those in blocks."""
    for step in steps:
        if isinstance(step, Launch):
            yield step
        elif isinstance(step, Block):
            yield from launches_of(step.steps)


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
        return tuple(launches_of(self.steps))

    @cached_property
    def waits(self) -> tuple[Wait, ...]:
        return tuple(step for step in self.steps if isinstance(step, BindCount | Nested))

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
