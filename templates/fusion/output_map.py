"""Maps an anchor's elements to positions in the output, through the fused epilogue.

A schedule loops over the anchor's axes in the order that the output holds them, so a transpose after the anchor
becomes strided reads before it. Likewise a slice or a flip after it chooses which elements are computed at all.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tuner.templates.fusion.formula import Anchored, Formula, Lookup, inline, inline_results, restricted
from tuner.templates.operators.affine import Box, Linear, Position, Range, dense_strides, whole_box
from tuner.templates.operators.workload import Epilogue, Workload
from tuner.templates.scheduling.algorithm import Strides


@dataclass(frozen=True)
class OutputMap:
    order: list[int]  # the anchor's axes, in the output's order
    ranges: Sequence[Range]  # for each of its axes, the elements that are needed, in the output's order
    after: Formula  # with an axis for each of `order`
    border: list[Formula]  # the rest of the output, such as padding

    def is_contiguous(self, axis: int) -> bool:
        """Whether this axis of the anchor and those that follow it in `order` are contiguous in the output."""
        loops = self.after.loops_of(range(self.order.index(axis), len(self.order)))
        dense = dense_strides([self.after.loops[loop] for loop in loops])
        return all(self.after.target.strides[loop] == stride for loop, stride in zip(loops, dense, strict=True))


def map_output(workload: Workload, strides: Strides) -> OutputMap | None:
    """Returns the output map, or None unless the anchor maps axis by axis, each element to at most one output."""
    whole = inline_results(workload, strides)
    found = list(_anchors(whole))
    if len(found) != 1 or found[0] not in whole.terms or found[0].coordinates is None:
        return None
    coordinates, box = found[0].coordinates, found[0].box
    moving = [loop for loop, span in enumerate(box) if span.length != 1]
    loops = [[loop for loop in moving if coordinate.strides[loop]] for coordinate in coordinates]
    moved = sorted((axis for axis, own in enumerate(loops) if own), key=loops.__getitem__)
    if [loop for axis in moved for loop in loops[axis]] != moving:
        return None
    ranges = []
    for coordinate, own in zip(coordinates, loops, strict=True):
        steps, first = coordinate.strides, coordinate.first(box)
        if any(steps[outer] != steps[inner] * box[inner].length for outer, inner in pairwise(own)):
            return None
        ranges.append(Range(first, math.prod(box[loop].length for loop in own), steps[own[-1]] if own else 1))
    next_moved = iter(moved)
    order = [next(next_moved) if own else axis for axis, own in enumerate(loops)]
    if workload.dims and box != whole_box(whole.loops):
        return None
    border = [restricted(workload, whole, part, strides) for part in _border_boxes(box, whole_box(whole.loops))]
    after = restricted(workload, whole, box, strides) if border else whole.by_loop()
    return OutputMap(order, ranges, replace(after, axes=tuple(after.loops_of(loops[axis]) for axis in order)), border)


def can_fuse_epilogue(workload: Workload) -> bool:
    """Whether the anchor's schedules can compute the whole workload."""
    assert workload.anchor is not None
    anchor = workload.nodes[workload.anchor]
    if 0 in workload.output.shape or anchor.op.epilogue is Epilogue.NONE:
        return anchor.op.epilogue is not Epilogue.NONE
    output_map = map_output(workload, {})
    if output_map is None:
        return False
    is_whole = tuple(output_map.ranges) == whole_box(anchor.shape) and not output_map.border
    if anchor.op.epilogue is Epilogue.WHOLE_ROWS:
        return (is_whole or not workload.dims) and output_map.is_contiguous(anchor.op.row_axis(output_map.order))
    return is_whole and (anchor.op.epilogue is Epilogue.ANY_ORDER or output_map.order == sorted(output_map.order))


def operand_formula(workload: Workload, strides: Strides, order: list[int], ranges: Sequence[Range]) -> Formula:
    """The formula for these ranges of the anchor's first operand, with its axes in this order."""
    assert workload.anchor is not None
    operand = workload.nodes[workload.anchor].operands[0]
    coordinates = [
        Linear(span.start, tuple(span.step * (each == axis) for each in order)) for axis, span in enumerate(ranges)
    ]
    at = Position.of(coordinates, workload.nodes[operand].shape, len(order))
    return inline(workload, operand, strides, tuple(ranges[axis].length for axis in order), at)


def _anchors(formula: Formula) -> Iterator[Anchored]:
    for term in formula.terms:
        if isinstance(term, Anchored):
            yield term
        elif isinstance(term, Lookup):
            yield from (each._replace(coordinates=None) for each in _anchors(term.source))


def _border_boxes(box: Box, whole: Box) -> Iterator[Box]:
    for loop, (inside, span) in enumerate(zip(box, whole, strict=True)):
        for outside in (Range(0, inside.start), Range(inside.stop, span.stop - inside.stop)):
            if outside.length:
                yield (*box[:loop], outside, *whole[loop + 1 :])
