"""The knobs of a contraction on a CPU, and their defaults."""

from dataclasses import dataclass
from typing import Any, Literal

from tuner.backends.ir.sizes.functions import either, is_at_least, upper_bound
from tuner.backends.ir.sizes.symbols import Size, content, dims_of, least
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Shape
from tuner.templates.contraction.family import Product
from tuner.templates.contraction.packing import panel_width
from tuner.templates.lowering.microkernel.cpu import ROWS, VECTORS, tile_shapes
from tuner.templates.lowering.padded_tile import can_lie_in_place
from tuner.templates.operators.window import Window
from tuner.templates.scheduling.knobs import evened_out, pick_tasks
from tuner.templates.scheduling.loops import ceil_div, round_up
from tuner.templates.scheduling.space import Pick

Stores = Literal["registers", "tile", "block", "wide"]
"""Where the epilogue reads the accumulators: from registers, or from scratch after each tile or block. "wide" is after
each block, and several vectors at once, which hides the latency of a long epilogue."""

_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)
_DEPTHS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_MOST_FUSED = 20
"""With more epilogue terms than this, a copy of the epilogue for each register takes too long to compile."""


@dataclass(frozen=True)
class Knobs:
    product: Product
    lanes: int
    rows: int  # rows in a register tile
    vectors: int  # vectors in a panel, which is as wide as a tile
    row_blocks: Any
    column_blocks: Any
    depth_blocks: Any
    least_rows: int  # that a block has, as far as its epilogue relies on that
    least_depth: int
    columns_outside: bool  # among the loops over blocks, the column loop is the outer one
    panels_outside: bool  # within a block, the panel loop is the outer one
    stages_left: bool
    stages_right: bool
    unroll: int
    stores: Stores
    prefetches: bool
    tasks: Any

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def keeps_block(self) -> bool:
        return self.stores in ("block", "wide")

    @property
    def tiles(self) -> Any:
        return ceil_div(self.product.rows, self.rows)

    @property
    def panels(self) -> Any:
        return ceil_div(self.product.columns, self.width)

    @property
    def block(self) -> Shape:
        """The maximum number of tiles, panels and channels in one block."""
        tiles, panels = ceil_div(self.tiles, self.row_blocks), ceil_div(self.panels, self.column_blocks)
        return tiles, panels, ceil_div(self.product.depth, self.depth_blocks)


def _largest_fitting(sizes: tuple[int, ...], each: float, capacity: float) -> int:
    return max((n for n in sizes if n * each <= capacity), default=sizes[0])


def pick_knobs(pick: Pick, product: Product, device: Device, itemsize: int, fused: int, writes_codes: bool) -> Knobs:
    """Picks the knobs. `fused` counts the epilogue's operators. An epilogue that `writes_codes` has a long latency."""
    window, level2, typical = product.window, device.cache_bytes[1], pick.typical
    height, depth, columns = map(typical, (product.rows, product.depth, product.columns))
    widest = min(panel_width(columns), device.vector_bytes // itemsize)
    lanes = pick("lanes", (1, 2, 4, 8, 16), widest, lambda n: widest // 2 <= n <= widest)
    registers = device.vector_registers - (not device.has_fma) - product.step_registers
    line = height if window.results[-1] == product.rows else content(window.results[-1])
    shapes = tile_shapes(height, line, ceil_div(columns, lanes), registers, bool(dims_of([product.rows])))
    vectors = pick("tile_vectors", VECTORS, shapes[0][1], lambda n: any(n == v for _, v in shapes))
    wanted = next(m for m, n in shapes if n == vectors)
    rows = pick("tile_rows", ROWS, wanted, lambda m: (m, vectors) in shapes)
    tiles, panels = ceil_div(product.rows, rows), ceil_div(product.columns, lanes * vectors)
    usual_tiles, usual_panels = ceil_div(height, rows), ceil_div(columns, lanes * vectors)

    left_in_place_ok = can_lie_in_place(product.left, Window.pointwise(1) if window.skips_padding else window)
    # With a large channel stride, each read touches a new cache line, so packing pays if the data is reused.
    scattered = typical(product.left.stride(-1)) * itemsize > 256 and usual_panels > 1
    stages_left = pick("pack_left", (False, True), scattered or not left_in_place_ok, lambda s: s or left_in_place_ok)
    plain, right_bytes = product.right.plain, window.taps * depth * columns * itemsize
    right_in_place_ok = product.packed or bool(plain and plain.stride(-1) == 1 and max(map(len, plain.axes[1:])) == 1)
    compact = product.packed or usual_tiles < 4 or right_bytes <= device.cache_bytes[0] // 2
    stages_right = pick(
        "pack_right",
        (False, True),
        not (right_in_place_ok and compact),
        lambda s: not product.packed if s else right_in_place_ok,
    )

    panel_bytes = window.taps * lanes * vectors * itemsize  # for each channel
    wanted = _largest_fitting(_DEPTHS, panel_bytes, level2 / 3)
    channels = pick("block_depth", _DEPTHS, wanted, lambda n: n == 16 or _may_fill(product.depth, n))
    depth_blocks = upper_bound(1, ceil_div(product.depth, channels))
    least_depth = product.depth // depth_blocks if isinstance(product.depth, int) else min(depth, channels // 2)
    channels = min(channels, depth)
    # The larger operand is read once, and the other is kept in the second-level cache.
    right_is_larger = window.taps * columns > height
    wanted = _largest_fitting(_COUNTS, panel_bytes * channels, level2 / 2)
    block_panels = pick("block_panels", _COUNTS, wanted, lambda n: _may_fill(panels, n))
    keeps_sums = writes_codes or channels < depth or not product.result.is_contiguous(-1)
    row_size = channels + keeps_sums * min(block_panels, usual_panels) * lanes * vectors
    wanted = _largest_fitting(_COUNTS, rows * row_size * itemsize, level2 / (2 if right_is_larger else 8))
    block_tiles = pick("block_tiles", _COUNTS, wanted, lambda n: _may_fill(tiles, n))
    columns_outside = pick("columns_outside", (False, True), stages_right or not stages_left or right_is_larger)
    panels_outside = pick("panels_outside", (False, True), right_is_larger)
    unroll = pick("unroll", (1, 2, 4), 1 if rows * vectors > 12 else 2, lambda n: n == 1 or 4 * n <= channels)
    direct = product.result.is_contiguous(-1)
    stores: Stores = "block" if not direct else "registers" if fused <= _MOST_FUSED else "tile"
    stores = "wide" if direct and writes_codes else stores
    stores = pick("stores", ("registers", "tile", "block", "wide"), stores, lambda s: s == "block" or direct)
    outer = product.batches * product.groups
    output_bytes = outer * product.rows * product.columns * itemsize
    wanted = typical(output_bytes) > level2
    prefetches = pick("prefetch_output", (False, True), wanted, lambda p: stores in ("registers", "tile") or not p)

    counts = ceil_div(tiles, block_tiles), ceil_div(panels, block_panels)
    if dims_of([outer, tiles, panels]):
        by_columns = is_at_least(window.taps * product.columns, product.rows) * is_at_least(panels, device.threads)
        counts = _open_counts(outer, (tiles, panels), counts, by_columns, device.threads)
        least_rows = min(device.vector_bytes // itemsize, height) if stores in ("block", "wide") else rows
        if least_rows > rows:
            counts = least(counts[0], upper_bound(1, tiles // (ceil_div(least_rows, rows) + 1))), counts[1]
    else:
        counts = _balanced_counts(outer, (tiles, panels), counts, right_is_larger, device)
        least_rows = min(height, max(1, tiles // counts[0] - 1) * rows)
    # Each task packs its own operands, so use few tasks where more would only repeat the packing.
    repeats = (stages_right and typical(counts[1] * outer) < 2 * device.threads) or (stages_left and right_is_larger)
    # With fewer than 8 rows, reading the right operand takes longer than the multiplications.
    work = outer * upper_bound(product.rows, 8) * product.columns * itemsize * (2 + product.steps // 8)
    pieces = outer * counts[0] * counts[1]
    tasks = pick_tasks(pick, device, work, pieces, device.threads if repeats else None)
    return Knobs(
        product=product,
        lanes=lanes,
        rows=rows,
        vectors=vectors,
        row_blocks=counts[0],
        column_blocks=counts[1],
        depth_blocks=depth_blocks,
        least_rows=least_rows,
        least_depth=least_depth,
        columns_outside=columns_outside,
        panels_outside=panels_outside,
        stages_left=stages_left,
        stages_right=stages_right,
        unroll=unroll,
        stores=stores,
        prefetches=prefetches,
        tasks=tasks,
    )


def _may_fill(total: Size, block: int) -> bool:
    """Whether the total may fill more than half of a block, as an open one always may."""
    return not isinstance(total, int) or block < 2 * total


def _open_counts(outer: Size, units: Shape, fewest: Shape, by_columns: Size, threads: int) -> tuple[Any, Any]:
    """Block counts for open lengths. Where a few blocks would load the threads unevenly, one axis gets more."""
    pieces = outer * fewest[0] * fewest[1]
    rows, columns = (evened_out(n, most, pieces, threads, 8) for n, most in zip(fewest, units, strict=True))
    return either(by_columns, fewest[0], rows), either(by_columns, columns, fewest[1])


def _balanced_counts(
    outer: int, units: tuple[int, int], fewest: tuple[int, int], by_columns: bool, device: Device
) -> tuple[int, int]:
    """Block counts for rows and columns: at least `fewest`, and more where that balances the threads' load."""
    threads = device.threads
    options = [(n, min(most, round_up(n, threads))) for n, most in zip(fewest, units, strict=True)]

    def makespan(counts: tuple[int, int]) -> float:
        pieces = outer * counts[0] * counts[1]
        each = units[0] / counts[0] * units[1] / counts[1]
        if pieces <= 2 * threads:
            each = ceil_div(units[0], counts[0]) * ceil_div(units[1], counts[1])
        return ceil_div(pieces, threads) * each * (1.05 if counts[not by_columns] > fewest[not by_columns] else 1)

    return min(((m, n) for m in options[0] for n in options[1]), key=makespan)
