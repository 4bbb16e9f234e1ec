"""A 3x3 convolution by Winograd's transforms, on work-groups, in three launches.

for each tile and vector of channels: transform its pixels into points
for each point: sums[point] = pixels[point] @ weights[point], as a tiled product
for each tile and vector of columns: transform its sums into results, and write those
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import count, zeros
from tuner.backends.ir.grammar import Buffer, Expr, Index, Kernel
from tuner.backends.runtime.plan import Plan, Slot
from tuner.templates.contraction.family import Product
from tuner.templates.contraction.gpu.estimates import BYTES_PER_CYCLE, LAUNCH_CYCLES
from tuner.templates.contraction.gpu.kernel import Tiling
from tuner.templates.contraction.gpu.tiles import Tilings
from tuner.templates.contraction.winograd.family import WinogradAlgorithm
from tuner.templates.contraction.winograd.transforms import TAPS, Transforms
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import Anchored, Formula
from tuner.templates.lowering.windows import read_tap
from tuner.templates.operators.window import Window
from tuner.templates.scheduling.knobs import BUSY_ITEMS
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import unflatten
from tuner.templates.scheduling.space import Pick

_MOST_HELD = 144
"""Floats that a work-item of a transform keeps in registers."""
_LEAST_GAIN = 1.3
_AXES = [[0], [1], [2]]


@dataclass(frozen=True)
class Knobs:
    lanes: int  # in the transforms
    group: int
    tiling: Tiling


class _PointProducts(Product):
    """A product for each point of a tile. The packed weights hold a point's matrix where a tap's would be."""

    @property
    def panel_depth(self) -> int:
        return int((self.batches + TAPS) * self.depth)

    def read_right(self, k: Builder, batch: Index, tap: Index, channel: Index, start: Expr, lanes: int) -> Expr:
        return super().read_right(k, 0, batch, channel, start, lanes)


class GpuWinograd(WinogradAlgorithm[Knobs]):
    def applies(self) -> bool:
        limits = self.device.groups
        if not (limits and super().applies()):
            return False
        return all(not isinstance(slot.nbytes, int) or slot.nbytes <= limits.allocation_bytes for slot in self._points)

    def is_preferred(self) -> bool:
        """Only tiles of 4 are estimated: those of 2 seldom repay their traffic, and those of 6 have larger errors.

        An open length might outgrow an allocation, in a call that the direct algorithm can make.
        """
        if self.device.is_host or self.transforms.results != 4 or self.workload.dims:
            return False
        direct = Tilings(self.product, self.device, self.element, self.sizing.typical)
        moved = (self.workload.nbytes + sum(slot.nbytes for slot in self._points)) / self.device.threads
        own = self._tilings.estimate(self._tilings.default).cycles + 2 * LAUNCH_CYCLES + 2 * moved / BYTES_PER_CYCLE
        return bool(own * _LEAST_GAIN < direct.estimate(direct.default).cycles)

    @cached_property
    def _points(self) -> list[Slot]:
        """The transformed pixels and the sums, as (point, tile, channel)."""
        product, leading = self.product, (self.transforms.side**2, math.prod(self.counts))
        return [
            Slot("pixels", (*leading, product.depth), "float32"),
            Slot("sums", (*leading, product.columns), "float32"),
        ]

    @cached_property
    def _tilings(self) -> Tilings:
        pixels, sums = (Buffer(slot.name, self.element) for slot in self._points)
        points, tiles, depth = self._points[0].shape
        left = Accessor.bind(Formula.of_buffer(pixels, self._points[0].shape), _AXES)
        stored = replace(Formula.of_buffer(sums, self._points[1].shape), terms=(Anchored(None, ()),))
        operands = left, self.product.right, Writer.bind(stored, [sums], _AXES)
        products = _PointProducts(*operands, Window.pointwise(tiles), points, 1, depth, self.product.columns, True)
        return Tilings(products, self.device, self.element, self.sizing.typical)

    def knobs(self, pick: Pick) -> Knobs:
        product, limits = self.product, self.device.groups
        assert limits
        whole, most = math.gcd(product.depth, product.columns), _MOST_HELD // self.transforms.side**2
        wanted = 4 if product.left.stride(-1) == 1 else 1
        lanes = pick("transform_lanes", (1, 2, 4), wanted, lambda n: n == 1 or (whole % n == 0 and n <= most))
        items = min(limits.items, limits.items_by_axis[0])
        group = pick("transform_group", (1, 32, 64, 128, 256), BUSY_ITEMS, lambda n: n <= items)
        return Knobs(lanes, group, self._tilings.picked(pick))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        inner, nbytes = self._tilings.loop_features(knobs.tiling), sum(slot.nbytes for slot in self._points)
        operations = inner.operations + 3 * nbytes / knobs.lanes
        return inner._replace(operations=operations, temporary_bytes=inner.temporary_bytes + nbytes)

    def lower(self, knobs: Knobs) -> Plan:
        temporaries, name = [*self._points, *knobs.tiling.parts.temporaries], self.workload.symbol
        binder = self.binder(*temporaries)
        kernels = [
            self._transform_pixels(Builder(f"{name}_pixels", binder.index_type), knobs),
            *self._tilings.kernels(knobs.tiling, binder, name),
            self._transform_sums(Builder(f"{name}_results", binder.index_type), knobs),
        ]
        return self.finish(binder, kernels, temporaries)

    def _tile_of(self, k: Builder, item: Expr, channels: int, lanes: int) -> tuple[Index, Expr, Expr, Expr]:
        """A work-item's image, the top and the left of its tile, and its first channel."""
        batch, down, across, vector = unflatten(k, item, [*self.counts, channels // lanes])
        step = self.transforms.results
        return batch, k.let(down * step), k.let(across * step), k.let(vector * lanes)

    def _transform_pixels(self, k: Builder, knobs: Knobs) -> Kernel:
        product, side, lanes, (name, (_, tiles, depth), _) = (
            self.product,
            self.transforms.side,
            knobs.lanes,
            self._points[0],
        )
        # The last tiles reach past the padding that the layer has, so every pixel is tested.
        window = product.window._replace(kernel=(side, side), results=tuple(n + side for n in product.window.results))
        with k.grid([tiles * (depth // lanes)], [knobs.group]) as (item,):
            batch, top, left, channel = self._tile_of(k, item, depth, lanes)

            def pixel(y: int, x: int) -> Expr:
                return read_tap(
                    k, window, product.left, [batch, top, left, channel], (y, x), zeros(self.element), lanes
                )

            columns = [self.transforms.of_pixels(k, [pixel(y, x) for y in range(side)]) for x in range(side)]
            points = (value for row in zip(*columns, strict=True) for value in self.transforms.of_pixels(k, row))
            for point, value in enumerate(points):
                k.store(Buffer(name, self.element), point * tiles * depth + item * lanes, value)
        return k.finish()

    def _transform_sums(self, k: Builder, knobs: Knobs) -> Kernel:
        side, step, (name, (_, tiles, columns), _) = self.transforms.side, self.transforms.results, self._points[1]
        result, (height, width) = self.product.result, self.node.shape[2:]
        lanes = knobs.lanes if result.is_contiguous(-1) else 1
        with k.grid([tiles * (columns // lanes)], [knobs.group]) as (item,):
            batch, top, left, column = self._tile_of(k, item, columns, lanes)

            def total(y: int, x: int) -> Expr:
                return k.load(Buffer(name, self.element), (y * side + x) * tiles * columns + item * lanes, lanes)

            lines = [self.transforms.of_sums(k, [total(y, x) for y in range(side)]) for x in range(side)]
            values = [value for row in zip(*lines, strict=True) for value in self.transforms.of_sums(k, row)]
            held, probe = k.allocate("results", self.element, step * step * lanes), k.let(reduce(add, values))
            for number, value in enumerate(values):
                k.store(held, number * lanes, value)

            def write(is_finite: bool) -> None:
                with k.loop("number", 0, step * step, unroll=step * step if is_finite else 1) as number:
                    y, x = k.let(top + number // step), k.let(left + number % step)
                    with k.when((y < height) & (x < width)):
                        value = (
                            k.load(held, number * lanes, lanes)
                            if is_finite
                            else self.direct(k, batch, (y, x), column, lanes)
                        )
                        result.write(k, [batch, y * width + x, column], value)

            with k.when(count((probe - probe).eq(0.0)).eq(lanes)):
                write(True)
            with k.otherwise():
                write(False)
        return k.finish()


class GpuWinograd2(GpuWinograd):
    name, transforms = "winograd_2", Transforms(2)


class GpuWinograd4(GpuWinograd):
    name, transforms = "winograd_4", Transforms(4)


class GpuWinograd6(GpuWinograd):
    name, transforms = "winograd_6", Transforms(6)
