"""What a saved program's `program.json` holds. `format1.py` converts the files of an earlier version.

Nothing here refers to an operator, a template or a knob: a file keeps working when those change.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from numpy.typing import NDArray

FORMAT = "tensor-tuner program"
VERSION = 2

Count = Annotated[int, Meta(ge=0)]
Size = int | list[Annotated[list[int], Meta(min_length=1)]]
"""An integer, or a polynomial. Each term is a coefficient, then the positions of its factors in `Manifest.atoms`."""
Member = str
"""The name of another file in the archive."""
Members = dict[Member, bytes | NDArray[Any]]


class Header(Struct):
    format: str
    version: int


class Dim(Struct, tag="dim"):
    name: str
    min: Count
    max: Count | None
    typical: list[Count]


class Function(Struct, tag="function"):
    kind: Literal["//", "min", "max", "==", "if", "broadcast", "floor", "floor32", "round"]
    operands: list[Size]  # of earlier atoms


class Check(Struct):
    margin: Size
    message: str
    origins: list[tuple[Size, str]]
    is_index: bool


class Slot(Struct):
    name: str
    shape: list[Size]
    dtype: str


class Launch(Struct, tag="launch"):
    name: str
    source: Member  # LLVM IR or OpenCL C
    code: Member  # an object file, or the driver's binary
    slots: list[str]
    sizes: list[tuple[Size, str]]  # each size argument's value and dtype
    scratch: list[tuple[Size, Literal["scratch", "local"]]]  # in bytes
    grid: list[tuple[Size, Count | None]]  # each axis's extent and work-group size
    when: Size = 1
    owner: int = -1  # its position among the kernels, which format 1 lacks


class BindCount(Struct, tag="count"):
    dim: Size
    slot: str
    most: Size


class Copy(Struct, tag="copy"):
    source: str
    target: str
    sizes: tuple[Size, Size, Size]  # the bytes, the source's step and the target's


class Block(Struct, tag="block"):
    steps: "list[Launch | Copy | Block]"
    most: Size
    flag: str | None
    wanted: bool


class Body(Struct):
    plan: "Plan"
    reads: list[Count]
    writes: list[Count]
    checks: list[Check]


class Repeat(Struct):
    states: Count
    scanned: Count
    most: Size
    tests: bool


class Nested(Struct, tag="nested"):
    bodies: Annotated[list[Body], Meta(min_length=1)]
    repeat: Repeat | None
    inputs: list[str]
    outputs: list[Slot]
    found: list[tuple[Size, Count, Count]]


Step = Launch | Copy | Block | BindCount | Nested


class Plan(Struct):
    inputs: list[Slot]
    outputs: list[Slot]
    temporaries: list[Slot]
    constants: dict[str, Member]
    steps: list[Step]
    tables: list[Slot] = field(default_factory=list)


class Tensor(Struct):
    name: str
    value: Count
    shape: list[Size]
    dtype: str  # as a .npy file's header writes it, or such as ml_dtypes.int4


class Kernel(Struct):
    """A kernel's description. It is for display, and is not needed to run the program."""

    name: str
    description: str
    config: dict[str, int | str | bool]
    origin: str
    seconds: float | None
    estimated_seconds: Annotated[float, Meta(gt=0)]
    notes: list[str]
    source: Member


class Cpu(Struct, tag="cpu"):
    triple: str
    features: list[str]
    runtime: Member  # the thread pool and the entry from Python
    runtime_digest: str  # a hash of their source; a release whose hash differs builds its own runtime


class OpenCl(Struct, tag="opencl"):
    model: str
    driver: str


class Manifest(Header):
    machine: Cpu | OpenCl
    device: str  # for display
    arguments: list[Tensor]
    results: Annotated[list[Tensor], Meta(min_length=1)]
    returns_tuple: bool
    narrowed: list[tuple[Count, str]]
    pinned: dict[Count, Member]
    plan: Plan
    reads: list[Count]  # the values that are the plan's inputs; the arguments are the first values
    writes: Annotated[list[Count], Meta(min_length=1)]
    kernels: list[Kernel]
    atoms: list[Dim | Function]
    checks: list[Check]
    refused_modes: dict[Count, list[str]] = field(default_factory=dict)  # Pillow image modes, by argument
    argument_writes: (
        tuple[tuple[tuple[Count, Count], ...], Count, Literal["tuple", "array", "nothing"], tuple[Count, ...]] | None
    ) = None
