"""Fuses a depthwise convolution into the pointwise one that follows it, so that its result is never stored."""

import math
from collections.abc import Mapping

import numpy as np

from tuner.backends.runtime.output_pool import aligned_empty
from tuner.graph.nodes import Nodes
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.contraction.meaning import Conv
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.stencil import Stencil
from tuner.templates.operators.window import is_depthwise

_MOST_TAPS = 9
_LEAST_CHANNELS = 64
_MOST_BETWEEN = 12


def separable(context: Context, number: int) -> Replacement | None:
    """Where it saves traffic: on a CPU, for an image that outgrows a core's cache and has several vectors a pixel."""
    op, operands, *_ = context.nodes[number]
    if not isinstance(op, Conv) or context.device.groups:
        return None
    image = context.typical.of(context.nodes[operands[0]].shape)
    is_large = 4 * math.prod(image) > context.device.cache_bytes[1] and image[1] >= _LEAST_CHANNELS
    return any_separable(context, number) if is_large else None


def any_separable(context: Context, number: int) -> Replacement | None:
    nodes, (op, operands, shape, dtype, label, _) = context.nodes, context.nodes[number]
    if not isinstance(op, Conv) or op.skips_padding or math.prod(op.kernel) > _MOST_TAPS:
        return None
    (x, weights), stencil = operands, Stencil(op.kernel, op.strides, op.dilations, op.pads)
    if not is_depthwise(nodes[x].shape, nodes[weights].shape) or weights not in nodes.constants:
        return None
    if {dtype, nodes[x].dtype, nodes[weights].dtype} != {"float32"} or not _feeds_pointwise(context, number):
        return None
    if nodes[x].op.decodes:  # a stencil reads stored floats, which would replace the codes
        return None
    if x not in context.channels_last or not (nodes[x].op.is_anchor or isinstance(nodes[x].op, Elementwise)):
        return None
    by_tap = aligned_empty((math.prod(op.kernel), shape[1]), np.dtype(dtype))
    by_tap[...] = nodes.constants[weights].reshape(shape[1], -1).T

    def build(new: Nodes, numbers: Mapping[int, int]) -> int:
        return new.add(stencil, [numbers[x], new.constant(by_tap)], shape, dtype, label)

    return Replacement(number, build)


def _feeds_pointwise(context: Context, number: int) -> bool:
    """Whether all that depends on a node goes through elementwise operators into one pointwise convolution."""
    nodes, between, ends, waiting = context.nodes, {number}, set[int](), [number]
    while waiting and len(between) <= _MOST_BETWEEN:
        if (readers := context.readers_of(waiting.pop())) is None:
            return False
        for reader in set(readers) - between:
            if isinstance(nodes[reader].op, Elementwise) and nodes[reader].shape == nodes[number].shape:
                between.add(reader)
                waiting.append(reader)
            else:
                ends.add(reader)
    if waiting or len(ends) != 1:
        return False
    op, operands, *_ = nodes[ends.pop()]
    is_pointwise = isinstance(op, Conv) and op.groups == 1 and {*op.kernel, *op.strides} == {1} and not any(op.pads)
    return is_pointwise and operands[1] not in between
