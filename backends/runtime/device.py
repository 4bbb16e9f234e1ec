"""What a template may know about a device, and what a backend offers for one."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

from numpy.typing import NDArray

from tuner.backends.ir.grammar import Kernel, Signature
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.memory import Memory
from tuner.backends.runtime.plan import Plan
from tuner.errors import DeviceError

Array: TypeAlias = NDArray[Any]
DotProduct: TypeAlias = Literal["none", "pairs", "mixed_bytes", "alike_bytes"]
"""The most that one instruction sums in a 32-bit lane: two products of int16, or four of bytes, whose signedness must
differ or be alike."""


@dataclass(frozen=True)
class GroupLimits:
    """What one work-group may use."""

    items: int
    items_by_axis: tuple[int, int]
    local_bytes: int
    lockstep: bool  # neighbouring work-items run in lockstep and coalesce memory accesses, as on a GPU
    allocation_bytes: int = 1 << 40  # the maximum size of one buffer
    private_bytes: ClassVar[int] = 512 << 10  # per work-group; a CPU driver keeps them on one thread's stack

    def excess(self, signature: Signature) -> str:
        """Describes the limit that a kernel exceeds; empty if there is none."""
        group = [size or 1 for _, size in signature.grid]
        if math.prod(group) > self.items or any(n > most for n, most in zip(group, self.items_by_axis, strict=False)):
            return f"its work-group is {'x'.join(map(str, group))}, and the limit is {self.items} work-items"
        local = sum(nbytes for nbytes, space in signature.scratch if space == "local" and isinstance(nbytes, int))
        return f"it needs {local} bytes of local memory, of {self.local_bytes}" if local > self.local_bytes else ""


class GroupLimitError(DeviceError):
    """A kernel's work-group is larger than the `limit` that the driver gives for that kernel."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


@dataclass(frozen=True)
class Device:
    # These five fields identify the device in measurement records.
    backend: str
    model: str
    features: str
    threads: int
    driver: str

    vector_bytes: int
    cache_bytes: tuple[int, int, int]  # L1 and L2 per core, and the last-level cache
    has_fma: bool = True
    has_float64: bool = True
    groups: GroupLimits | None = None  # None where work is shared between threads, not work-groups
    vector_registers: int = 16
    dot_product: DotProduct = "none"

    @property
    def is_host(self) -> bool:
        """Whether the device's kernels run on the host's CPU cores."""
        return not (self.groups and self.groups.lockstep)

    def __str__(self) -> str:
        return device_name(self.backend, self.model, self.features, self.threads, self.driver)


def device_name(backend: str, model: str, features: str, threads: int, driver: str) -> str:
    """A device's display name. A record may name a backend that this release lacks."""
    details = {
        "cpu": f"{features}, {threads} thread{'s' * (threads != 1)}",
        "opencl": f"OpenCL, {threads} compute units, driver {driver}",
    }
    return f"{model} ({details.get(backend, backend)})"


class Executable(Protocol):
    """A loaded Plan of launches, at one set of lengths. Any number of threads may run it at once."""

    @property
    def run(self) -> Callable[..., bool]:
        """Takes the inputs, then the plan's `written` arrays, and fills those.

        Returns False, having done nothing, unless each is a C-contiguous, aligned ndarray with the shape
        and the dtype of its slot, or else a device array that the backend's `Memory` has fitted.
        """

    def direct(self, arrays: Sequence[Any]) -> list[Any] | None:
        """Takes the inputs, and then all the outputs or none, as device arrays. Runs the plan, and returns its outputs.

        Returns None unless the arrays fit as they are, on one queue, and the outputs overlap nothing.
        """

    def timer(self, calls: Iterator[Sequence[Array]]) -> Callable[[int], float]:
        """Returns a function that runs the plan n times, on data already in place, and returns seconds per run.

        Each run takes the next arguments from `calls`, which never ends, and repeats a limited number of arrays.
        """


Loaded: TypeAlias = Callable[[Lengths], Executable]
"""Binds a plan to lengths. It compiles nothing."""


class Backend(Hashable, Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def refusal(self) -> str:
        """Why this machine cannot run the backend's code, which can then only be saved; empty if it can."""

    @property
    def shares_host_memory(self) -> bool:
        """Whether its kernels read and write NumPy's arrays in place."""

    def source(self, plan: Plan) -> str:
        """The generated code."""

    def code(self, kernel: Kernel, trial: bool = False) -> tuple[str, bytes]:
        """The kernel's source and binary, as a `Prebuilt` stores them."""

    def memory(self, arrays: Sequence[Any], staged: bool) -> Memory:
        """The `Memory` for a call with these arguments. A `staged` call passes arrays from one plan to another."""

    def build(self, plan: Plan) -> None:
        """Does the slow part of `load` in advance. The code lasts as long as the plan's kernels do."""

    def load(self, plan: Plan, trial: bool = False, clock: Array | None = None) -> Loaded:
        """Builds the plan's kernels.

        A `trial` bypasses the code cache, and output elements that it fails to write keep their previous values.
        Each launch adds its nanoseconds to its owner's element of the `clock`, an int64 array.
        """
