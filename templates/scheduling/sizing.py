"""What one variant of a kernel may expect of its open lengths."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Size

ANY_EXTENT = 0
"""In place of an extent: a need that only the variant which assumes nothing gives up."""


@dataclass(frozen=True)
class Sizing:
    lengths: Lengths = field(default_factory=Lengths)  # the typical ones
    relaxed: frozenset[Size] = frozenset()  # the extents that nothing may be assumed of
    relaxes_all: bool = False
    cases: Mapping[Size, bool] = field(default_factory=dict)  # see `Operator.cases`

    def is_relaxed(self, size: Size) -> bool:
        return not isinstance(size, int) and (self.relaxes_all or size in self.relaxed)

    def expects_at_most(self, size: Size, most: int) -> bool:
        return not self.is_relaxed(size) and self.typical(size) <= most

    def typical(self, size: Size) -> int:
        """The magnitude to pick knobs for. A relaxed extent counts as 1, so that no vector or tile exceeds it."""
        if isinstance(size, int):
            return abs(size)
        return 1 if self.is_relaxed(size) else abs(self.lengths[size]) or 1
