"""Hands a kernel its sizes and its tables."""

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.grammar import Buffer, Index, Var
from tuner.backends.runtime.device import Array

SMALL = 4
"""A stride or extent up to this affects the code's structure, so it is a constant even in a general kernel."""


class Binder:
    """Hands a kernel its sizes and tables.

    A size is a constant in a kernel for one shape, and a run-time argument in a general kernel. A schedule
    binds them into a hashable layout and builds its kernel from that alone, so that shapes whose layouts are
    equal share a kernel.
    """

    def __init__(self, general: bool, index_type: ir.Type) -> None:
        self.general = general
        self.opaque = False  # if set, even small sizes are run-time arguments
        self.index_type = index_type
        self.sizes: dict[str, int] = {}
        self.constants: dict[str, Array] = {}

    def size(self, value: int) -> Index:
        if not self.general:
            return int(value)
        name = f"size{len(self.sizes)}"
        self.sizes[name] = int(value)
        return Var(self.index_type, name)

    def small(self, value: int) -> Index:
        return int(value) if abs(value) <= SMALL and not self.opaque else self.size(value)

    def table(self, name: str, content: Array) -> Buffer:
        name = f"{name}{len(self.constants)}"
        self.constants[name] = content
        return Buffer(name, ir.type_of(content.dtype))

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(Var(self.index_type, name) for name in self.sizes)
