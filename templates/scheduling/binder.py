"""Collects what a plan's kernels depend on: tables, and conditions on open lengths."""

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.grammar import Buffer
from tuner.backends.ir.sizes.symbols import Size, is_nonnegative, least
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Launch, Slot
from tuner.templates.scheduling.sizing import Sizing


class Binder:
    def __init__(self, sizing: Sizing) -> None:
        self.sizing = sizing
        self.index_type = ir.I64
        self.constants: dict[str, Array] = {}
        self.computed: list[Slot] = []
        self.first_launches: list[Launch] = []  # those that fill the computed tables
        self.needs: dict[Size, Size] = {}

    def table(self, name: str, content: Array) -> Buffer:
        name = f"{name}{len(self.constants)}"
        self.constants[name] = content
        return Buffer(name, ir.type_of(content.dtype))

    def computed_table(self, name: str, element: ir.Type, length: Size) -> Buffer:
        """A table that depends on open lengths. One of the `first_launches` must fill it."""
        self.computed.append(Slot(f"{name}_{len(self.computed)}", (length,), element.dtype.name))
        return Buffer(self.computed[-1].name, element)

    def need(self, extent: Size, at_least: int) -> None:
        """States that the kernel is right only if the extent is this long. Shorter ones then get another variant."""
        if at_least > 1 and not isinstance(extent, int):
            self.need_margin(extent, extent - at_least)

    def need_margin(self, extent: Size, margin: Size) -> None:
        """States that `margin` must not be negative. Where the `extent` is relaxed, that must no longer be needed."""
        if not is_nonnegative(margin):
            self.needs[extent] = least(margin, self.needs.get(extent, margin))

    def assumes_at_most(self, extent: Size, most: int) -> bool:
        """Whether the kernel may rely on `extent <= most`. If so, longer ones get another variant."""
        if not (is_nonnegative(most - extent) or self.sizing.expects_at_most(extent, most)):
            return False
        self.need_margin(extent, most - extent)
        return True
