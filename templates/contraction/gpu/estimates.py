"""Estimates a tiled product's time on a GPU, in cycles, to choose the default tile and the split of the depth.

The figures are usual ones for GPUs, not measurements of one. A compute unit issues four instructions a cycle, each for
32 work-items.
"""

from typing import NamedTuple

from tuner.templates.lowering.microkernel.gpu import QUAD, GroupTile
from tuner.templates.scheduling.loops import ceil_div

LAUNCH_CYCLES = 4000
BYTES_PER_CYCLE = 24
"""What one compute unit moves from the last-level cache."""
_WARP, _ISSUE = 32, 4
_REGISTERS = 1 << 16
_MOST_RESIDENT = 16
_LOAD_CYCLES = 600
"""From asking for a slab to having it."""
_LOCAL_READ_CYCLES = 2.5
_INSTRUCTIONS_PER_LOAD = 12
"""Its address and its conditions, the load, and the store to local memory."""


class Extents(NamedTuple):
    """A product's, at the typical lengths."""

    matrices: int
    rows: int
    columns: int
    steps: int
    itemsize: int

    @property
    def outputs(self) -> int:
        return self.matrices * self.rows * self.columns

    def tiles(self, tile: GroupTile) -> int:
        return self.matrices * ceil_div(self.rows, tile.height) * ceil_div(self.columns, tile.width)


def cycles(units: int, extents: Extents, tile: GroupTile, parts: int) -> float:
    sums, slab, warps = tile.rows * tile.vectors * tile.lanes, tile.slab or 1, ceil_div(tile.items, _WARP)
    reads = slab * (tile.rows / QUAD + tile.vectors)
    instructions = slab * sums + reads + _INSTRUCTIONS_PER_LOAD * (sum(tile.loads) if tile.slab else reads)
    slab_bytes = slab * (tile.height + tile.width) * extents.itemsize
    busy = max(warps * instructions / _ISSUE, warps * reads * _LOCAL_READ_CYCLES, slab_bytes / BYTES_PER_CYCLE)
    # A warp issues in order, so alone it stalls; a unit overlaps the work-groups that its registers hold.
    alone = max(1.5 * instructions + 100, _LOAD_CYCLES)
    queued = ceil_div(extents.tiles(tile) * parts, units)
    resident = min(queued, _MOST_RESIDENT, max(1, _REGISTERS // (tile.items * (2 * sums + 48))))
    slabs = ceil_div(ceil_div(extents.steps, slab), parts)
    total = max(queued * busy * slabs, ceil_div(queued, resident) * (alone * slabs + 2 * _LOAD_CYCLES))
    written = extents.outputs * extents.itemsize / (units * BYTES_PER_CYCLE)
    joining = LAUNCH_CYCLES + 2 * parts * written + ceil_div(parts, 8) * _LOAD_CYCLES
    return total + written + joining * (parts > 1)
