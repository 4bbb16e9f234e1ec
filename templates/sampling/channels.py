"""Sampling with channels in the lanes. Once the image is packed, every tap is one load of a whole vector."""

import itertools

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, minimum, select
from tuner.backends.runtime.plan import Plan
from tuner.templates.sampling.family import PointsAlgorithm, all_of
from tuner.templates.sampling.meaning import interpolated
from tuner.templates.sampling.planes import ChannelsAlgorithm, Knobs
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, flatten, repeat, unflatten
from tuner.templates.scheduling.space import Pick

_LEAST_CHANNELS = 8


class ChannelSampling(PointsAlgorithm[Knobs], ChannelsAlgorithm):
    name = "channel_sampling"

    def is_preferred(self) -> bool:
        """Packing touches every pixel, and pays if the taps are not far fewer."""
        reads = self.typical(self.points) * self.count ** len(self.lengths)
        is_dense = 2 * reads >= self.typical(self.pixels) and self.typical(self.points) >= _LEAST_CHANNELS
        return self.device.is_host and self.typical(self.channels) >= _LEAST_CHANNELS and is_dense

    def knobs(self, pick: Pick) -> Knobs:
        return self.pick_knobs(pick, 64 // self.device.vector_bytes, None, self.count ** len(self.lengths))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        return self.features(knobs, self.count ** len(self.lengths))

    def lower(self, knobs: Knobs) -> Plan:
        (binder, slots), lanes, border = self.start(knobs), knobs.lanes, self.op.border
        of, corners = (
            self.offset_type(binder, self.pixels + 1),
            list(itertools.product(range(self.count), repeat=len(self.lengths))),
        )
        k = Builder(self.workload.symbol, binder.index_type)
        tile = k.allocate("tile", self.element, lanes * knobs.block)
        places = k.allocate("places", of, lanes * len(corners))
        weights = k.allocate("weights", self.real, lanes * self.count * len(self.lengths))
        with knobs.grid.items(k) as (row, column):
            batch, block = unflatten(k, row, [self.node.shape[0], ceil_div(self.channels, knobs.block)])
            first, read = k.let(minimum(column * lanes, self.points - lanes)), self.pixel_reader(k, knobs, batch, block)
            taps = self.taps(k, [[0], range(1, len(self.node.shape) - 1)], [batch, first], lanes)
            along = [[convert(each.place(k, tap, border), of) for tap in range(self.count)] for each in taps]
            for number, corner in enumerate(corners):
                pixel = k.let(flatten([own[tap] for own, tap in zip(along, corner, strict=True)], self.lengths))
                is_inside = all_of([each.is_inside(tap, tap) for each, tap in zip(taps, corner, strict=True)])
                k.store(
                    places, number * lanes, select(is_inside, pixel, self.pixels) if border == "constant" else pixel
                )
            for number, weight in enumerate(weight for each in taps for weight in each.weights):
                k.store(weights, number * lanes, weight)
            with k.loop("point", 0, lanes) as point:
                pixels = {corner: k.load_index(places, number * lanes + point) for number, corner in enumerate(corners)}
                own = [
                    [k.load(weights, (axis * self.count + tap) * lanes + point) for tap in range(len(each.weights))]
                    for axis, each in enumerate(taps)
                ]
                for vector in repeat(k, "vector", knobs.vectors, knobs.vectors <= 2):
                    total = interpolated(
                        own, {corner: read(pixel, vector) for corner, pixel in pixels.items()}.__getitem__
                    )
                    k.store(tile, point * knobs.block + vector * lanes, self.rounded(k, total))
            self.write_tile(k, knobs, tile, batch, block, first)
        fill = self.reader(1, [[0]]) if border == "constant" else None
        return self.finish(binder, [self.pack(knobs, binder.index_type, fill), k.finish()], slots)
