"""Computes the tables of `Windows` in a first launch, for a row of open length. The row is one tile."""

from tuner.backends.ir.expressions import convert, minimum
from tuner.backends.ir.grammar import Expr, Index, Type
from tuner.backends.ir.sizes.symbols import Size
from tuner.templates.resize.arithmetic import Arithmetic
from tuner.templates.resize.cpu.window_shapes import Shape
from tuner.templates.resize.cpu.windows import Windows, picks_by_offset
from tuner.templates.resize.open_tables import TableKernel, open_tables
from tuner.templates.resize.open_taps import OpenTaps
from tuner.templates.resize.passes import Formats
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import ceil_div


def open_windows(
    formats: Formats,
    arithmetic: Arithmetic,
    shape: Shape,
    parts: int,
    taps: OpenTaps,
    row: tuple[Type, int, Size],
    exact: bool,
    binder: Binder,
) -> Windows:
    """As `Windows.bind`. `row` is the element type, the channels and the length of the rows that are read."""
    formats.state_needs(arithmetic, binder)
    arithmetic, starts, by_pixel, _ = open_tables(taps, arithmetic, binder, formats.device)
    (element, channels, length), kernel = row, TableKernel("windows_kernel", binder, formats.device)
    k, elements, stride = kernel.k, taps.size * channels, parts * shape.outputs
    iterations, steps, limbs = ceil_div(elements, stride), taps.count // shape.depth, arithmetic.limbs
    lookup = picks_by_offset(shape, element, channels, arithmetic.operand) if shape.picks else None
    units = 0 if lookup is None else lookup[0].size
    bases, own_bases = kernel.new("bases", binder.index_type, iterations * parts * shape.windows)
    picks, own_picks = kernel.new("picks", shape.picks or element, iterations * parts * shape.slots * units)
    weights, own_weights = kernel.new("weights", by_pixel.type, iterations * steps * parts * limbs * shape.lanes)
    shared = shape.slots // shape.windows if shape.picks else 1  # slots that read one window

    with (
        kernel.share(iterations, elements) as own_rows,
        k.loop("x", *own_rows) as x,
        k.loop("group", 0, parts * shape.slots // shared) as group,
    ):
        left = k.let(minimum(x * stride, elements - stride) if exact else x * stride)
        number = k.let(x * (parts * shape.slots // shared) + group)

        def locate(own: Index) -> tuple[Expr, Expr]:
            """A slot's pixel, and the element of its first tap. Spare slots repeat their neighbour."""
            output = k.let(minimum(left + group * shape.live + minimum(own, shape.live - 1), elements - 1))
            pixel = k.let(output // channels)
            return pixel, k.let(k.load_index(kernel.own(starts), pixel) * channels + output % channels)

        base = k.variable(locate(0)[1], "base")
        if shape.picks:  # a window at the end of the row starts early, so that its last step still lies inside
            with k.loop("slot", 1, shared) as own:
                k.assign(base, minimum(base, locate(own)[1]))
            k.assign(base, minimum(base, length - shape.window - (taps.count - shape.depth) * channels))
        loads = shape.depth if shape.window == 1 and not shape.picks else 1
        for load in range(loads):
            k.store(own_bases, number * loads + load, convert(base + load * channels, bases.type))
        with k.loop("slot", 0, shared) as own:
            (pixel, first), slot = locate(own), k.let(group * shared + own)
            if lookup is not None:
                chosen = k.load(kernel.own(binder.table("lookup", lookup)), (first - base) * units, units)
                k.store(own_picks, (number * shared + own) * units, chosen)
            with k.loop("step", 0, steps) as step:
                for limb in range(limbs):
                    source = (pixel * limbs + limb) * taps.count + step * shape.depth
                    entry = ((x * steps + step) * parts + slot // shape.slots) * limbs + limb
                    target = entry * shape.lanes + slot % shape.slots * shape.depth
                    k.store(own_weights, target, k.load(kernel.own(by_pixel), source, shape.depth))
    last, advance = elements - stride if exact else None, shape.depth * channels
    chosen_by = picks if shape.picks else None
    return Windows(
        arithmetic, shape, parts, iterations, last, steps, formats.unrolls(steps), advance, bases, chosen_by, weights
    )
