"""Contractions in tiles on work-groups: their knobs, and the defaults that fill a GPU."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Kernel, Type
from tuner.backends.ir.sizes.symbols import content
from tuner.backends.runtime.device import Device, GroupLimits
from tuner.backends.runtime.plan import Plan
from tuner.templates.contraction.family import ContractionAlgorithm, Product
from tuner.templates.contraction.gpu.estimates import Extents, cycles
from tuner.templates.contraction.gpu.kernel import Tiling, matrices_of, rows_of, tap_steps
from tuner.templates.contraction.gpu.parts import Parts, outputs_of
from tuner.templates.contraction.packing import panel_width
from tuner.templates.lowering.microkernel.gpu import QUAD, GroupTile, Loads
from tuner.templates.operators.window import Window
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.knobs import BUSY_ITEMS, pick_parts, possible_parts
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_above
from tuner.templates.scheduling.space import Pick, Typical

_SIDES = (1, 2, 4, 8, 16, 32, 64)
_MOST_LOADS = 32
"""Of one slab, by one work-item. Each has its own code and its own registers."""
_MOST_DEFAULT_HELD_BYTES = 160
_LEAST_PART_STEPS = 32
FEW_ROWS, _ROWS_BEYOND_FEW = 4, 64
"""Where few rows are typical, `matrix_vector` takes those, and the tiles are for the calls that have more."""


class _Estimate(NamedTuple):
    """In order of preference."""

    idle_units: int
    cycles: float
    parts: int


@dataclass(frozen=True)
class Tilings:
    """The ways to tile one product on a device."""

    product: Product
    device: Device
    element: Type
    typical: Typical

    @property
    def _limits(self) -> GroupLimits:
        assert self.device.groups
        return self.device.groups

    @cached_property
    def _extents(self) -> Extents:
        product = self.product
        matrices, rows, columns = map(self.typical, (matrices_of(product), rows_of(product), product.columns))
        if rows <= FEW_ROWS and not (self.device.is_host or isinstance(product.rows, int)):
            rows = _ROWS_BEYOND_FEW
        return Extents(matrices, rows, columns, self.typical(product.steps), self.element.itemsize)

    @cached_property
    def _native(self) -> int:
        return self.device.vector_bytes // self.element.itemsize

    @cached_property
    def _loads(self) -> tuple[Loads, Loads]:
        """A vector is loaded whole only if it is contiguous, and never crosses the end of a line."""
        product, quad = self.product, min(QUAD, self._native)
        deep = quad if content(product.depth) % quad == 0 else 1
        left = Loads(True, deep)
        if product.left.stride(-1) != 1:
            is_flat = product.window == Window.pointwise(product.rows) and product.left.stride(-2) == 1
            left = Loads(False, quad if is_flat and content(product.rows) % quad == 0 else 1)
        if product.packed or product.right.stride(-1) == 1:
            return left, Loads(False, 0)
        return left, Loads(True, deep if product.right.stride(-2) == 1 else 1)

    def _tile(self, lanes: int, rows: int, vectors: int, down: int, across: int, slab: int) -> GroupTile:
        left, right = self._loads
        left = left if left.along_depth or rows * down % left.lanes == 0 else Loads(False, 1)
        right = right if right.along_depth else Loads(False, lanes)
        return GroupTile(lanes, rows, vectors, down, across, slab, 1, False, left, right)

    def _fits(self, tile: GroupTile) -> bool:
        """Whether its slabs do. PoCL 3.1 aborts on some barriers in a work-group of two."""
        is_needed = tile.slab < max(QUAD + 1, 2 * self._extents.steps)
        has_room = sum(tile.local_elements) * self.element.itemsize <= self._limits.local_bytes
        return not tile.slab or (is_needed and has_room and tile.items != 2 and sum(tile.loads) <= _MOST_LOADS)

    def _possible_parts(self, slab: int) -> list[int]:
        steps = self.product.window.taps * self.typical(tap_steps(self.product, slab))
        return possible_parts(self.device, self._extents.outputs, ceil_div(steps, slab or QUAD))

    def estimate(self, tile: GroupTile) -> _Estimate:
        """With the best split. That gives every compute unit a work-group, if the depth allows."""
        units, extents = self.device.threads, self._extents
        counts = (n for n in self._possible_parts(tile.slab) if n == 1 or n * _LEAST_PART_STEPS <= extents.steps)
        return min(
            _Estimate(max(0, units - extents.tiles(tile) * n), cycles(units, extents, tile, n), n) for n in counts
        )

    @cached_property
    def default(self) -> GroupTile:
        """What the knobs aim at. Each is then fitted to the limits."""
        _, height, columns, *_ = self._extents
        if self.device.is_host:
            return self._tile(self._native, 6, 4 if self._native >= 16 else 2, 1, 1, 0)
        lanes, limits = min(QUAD, self._native, panel_width(columns)), self._limits
        shapes = [(1, 1), (2, 1), (4, 1), *([] if self.product.window.skips_padding else [(8, 1), (4, 2), (8, 2)])]
        sides = itertools.product(_SIDES, repeat=2)
        groups = [(down, across) for down, across in sides if BUSY_ITEMS <= down * across <= min(256, limits.items)]
        tiles = [
            self._tile(lanes, rows, vectors, down, across, slab)
            for (rows, vectors), (down, across), slab in itertools.product(shapes, groups, (4, 8, 16, 32))
            if rows * down < 2 * height and lanes * vectors * across < 2 * columns
            if max(down, across) <= min(limits.items_by_axis) and (slab > 8 or self._extents.steps <= slab * 2)
        ]
        usable = [tile for tile in tiles if self._fits(tile) and self._held_bytes(tile) <= _MOST_DEFAULT_HELD_BYTES]
        return min(usable, key=self.estimate, default=self._tile(lanes, 1, 1, BUSY_ITEMS, 16, 0))

    def _held_bytes(self, tile: GroupTile) -> int:
        """The registers that hold a work-item's share of the next slab, and each load's position."""
        loads = zip(tile.loads, (tile.left, tile.right), strict=True)
        return sum(count * (each.lanes * self.element.itemsize + 4) for count, each in loads)

    def picked(self, pick: Pick) -> Tiling:
        limits, host, wanted, (_, height, columns, *_) = self._limits, self.device.is_host, self.default, self._extents
        lanes = pick("lanes", (1, 2, 4, 8, 16), wanted.lanes, lambda n: n <= panel_width(columns))
        count, most = ceil_div(columns, lanes), 24 * self._native if host else 128
        vectors = pick("tile_vectors", (1, 2, 4), wanted.vectors, lambda n: n <= count)
        rows = pick(
            "tile_rows", (1, 2, 4, 6, 8), wanted.rows, lambda n: n == 1 or (n <= height and n * vectors * lanes <= most)
        )
        rows_first = pick("rows_first", (False, True), host or not self.product.result.is_contiguous(-1))
        tall, wide = (min(limits.items, n) for n in limits.items_by_axis[:: 1 if rows_first else -1])
        wide, tall = min(wide, power_above(ceil_div(count, vectors))), min(tall, power_above(ceil_div(height, rows)))
        across = pick("group_columns", _SIDES, wanted.across, lambda n: n <= wide)
        items = min(limits.items, limits.private_bytes // (rows * vectors * lanes * self.element.itemsize))
        down = pick("group_rows", _SIDES, wanted.down, lambda n: n <= min(tall, items // across))
        shape = lanes, rows, vectors, down, across
        slab = pick("local_tile", (0, 4, 8, 16, 32), wanted.slab, lambda n: self._fits(self._tile(*shape, n)))
        turns = slab // QUAD or self.typical(self.product.depth)
        unroll = pick("unroll", (1, 2, 4, 8), 1 if host else 4, lambda n: n <= turns)
        prefetches = pick("prefetch", (False, True), not host, lambda p: bool(slab) or not p)
        tile = replace(self._tile(*shape, slab), unroll=unroll, prefetches=prefetches)
        possible, parts = self._possible_parts(slab), 1 if host else self.estimate(tile).parts
        parts = pick_parts(pick, outputs_of(self.product), self._extents.outputs, possible, parts)
        return Tiling(tile, rows_first, Parts(self.product, self.element, parts))

    def loop_features(self, tiling: Tiling) -> LoopFeatures:
        tile, product, parts = tiling.tile, self.product, self.typical(tiling.parts.count)
        groups, sums = self.typical(tiling.groups), tile.rows * tile.vectors
        loads = sum(tile.loads) / tile.slab if tile.slab else tile.rows + tile.vectors
        each = sums * ceil_div(tile.lanes, self._native) + tile.rows / (QUAD if tile.slab else 1) + tile.vectors
        return LoopFeatures(
            operations=groups * tile.items * self._extents.steps / parts * (each + 3 * loads),
            vector_bytes=tile.lanes * self.element.itemsize,
            inner_iterations=(tile.slab // QUAD or product.depth) / tile.unroll,
            tasks=groups,
            group=tile.items,
            working_bytes=tile.slab * (tile.height + tile.width) * self.element.itemsize,
            temporary_bytes=(parts > 1) * parts * outputs_of(product) * self.element.itemsize,
            sums=sums,
        )

    def kernels(self, tiling: Tiling, binder: Binder, name: str) -> list[Kernel]:
        binder.need(self.product.columns, tiling.tile.lanes)
        first = tiling.kernel(Builder(name, binder.index_type), not self.device.is_host)
        return [first, *tiling.parts.joins(binder, name, self.device)]


class GpuContraction(ContractionAlgorithm[tuple[Tilings, Tiling]]):
    version = 2

    def applies(self) -> bool:
        return bool(self.device.groups) and super().applies()

    @cached_property
    def _tilings(self) -> list[Tilings]:
        return [Tilings(product, self.device, self.element, self.sizing.typical) for product in self.products]

    def knobs(self, pick: Pick) -> tuple[Tilings, Tiling]:
        product = self.pick_product(pick)
        tilings = next(each for each in self._tilings if each.product is product)
        return tilings, tilings.picked(pick)

    def loop_features(self, knobs: tuple[Tilings, Tiling]) -> LoopFeatures:
        return knobs[0].loop_features(knobs[1])

    def lower(self, knobs: tuple[Tilings, Tiling]) -> Plan:
        tilings, tiling = knobs
        binder = self.binder(*tiling.parts.temporaries)
        return self.finish(binder, tilings.kernels(tiling, binder, self.workload.symbol), tiling.parts.temporaries)
