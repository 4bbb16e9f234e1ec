"""Narrows a contraction of 8-bit codes, whether they were dequantised or only widened for it.

    quantize((dequantize(x) @ dequantize(w) + bias) / scale)
    becomes   quantize(float(x @ w - zero * sum(w)) * factor + offset)

With constant weights both operands stay bytes: the zero point of x moves into that correction, and fills a
convolution's padding. Other operands have their zero points subtracted, in int16.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array, DotProduct
from tuner.graph.nodes import Nodes
from tuner.passes.quantised.factors import BYTES, Adder, Factor, factor_of
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.contraction.meaning import FEW_IN, Conv, Matmul, in_words, large
from tuner.templates.operators.quantisation import Quantize
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.window import is_depthwise
from tuner.templates.reduction.meaning import Reduce

_LARGEST_PRODUCT = 255 * 255
_LEAST_SCALE = 1e-20
"""A smaller one is not folded, since its reciprocal could overflow a factor."""
_CODES_FOR: dict[DotProduct, str] = {"mixed_bytes": "uint8", "alike_bytes": "int8"}
"""The dtype of the activations that a dot product instruction multiplies by signed weights."""


class _Requantisation(NamedTuple):
    """What follows a layer, up to the division by the next scale."""

    last: int
    bias: Array | None
    limits: list[tuple[str, Array]]  # of a relu or a clip
    scale: float


def integer_product(context: Context, number: int) -> Replacement | None:
    nodes, (op, operands, *_) = context.nodes, context.nodes[number]
    if not isinstance(op, Matmul | Conv) or op.accumulator not in ("int32", "float32"):
        return None
    x, w = (factor_of(nodes, operand) for operand in operands)
    layer = _Layer(nodes, number, op, x, w, context.device.dot_product)
    if op.accumulator == "int32":
        weights = layer.constant_weights() if layer.is_narrow(x) else None
        if weights is None and not (layer.is_narrow(x) and layer.is_narrow(w)):
            return None
        return Replacement(number, lambda new, numbers: layer.sums(Adder(new, numbers, layer.label), weights, "int32"))
    if not all(each.scale is not None and nodes[each.codes].dtype in BYTES for each in (x, w)):
        return None
    if not (layer.has_one_scale(x) and layer.sums_fit(1 << 31)) or (scales := layer.weight_scales()) is None:
        return None
    after = _requantisation(context, number) if x.scale in nodes.constants and not isinstance(scales, int) else None
    return Replacement(after.last if after else number, lambda new, numbers: layer.reals(new, numbers, scales, after))


def _requantisation(context: Context, number: int) -> _Requantisation | None:
    nodes, bias, limits = context.nodes, None, list[tuple[str, Array]]()
    while (reader := context.only_reader(number)) is not None:
        op, operands, shape, dtype, *_ = nodes[reader]
        others = [nodes.constants.get(each) for each in operands if each != number]
        if not isinstance(op, Ufunc) or (shape, dtype) != nodes[number][2:4] or len(others) != 1 or others[0] is None:
            return None
        if (
            op.function == "divide"
            and operands[0] == number
            and others[0].size == 1
            and others[0].item() > _LEAST_SCALE
        ):
            last = context.only_reader(reader)
            is_last = last is not None and isinstance(nodes[last].op, Quantize)
            return _Requantisation(reader, bias, limits, others[0].item()) if is_last else None
        if op.function == "add" and bias is None and not limits:
            bias = others[0]
        elif op.function in ("maximum", "minimum"):
            limits.append((op.function, others[0]))
        else:
            return None
        number = reader
    return None


@dataclass(frozen=True)
class _Layer:
    nodes: Nodes
    number: int
    op: Matmul | Conv
    x: Factor
    w: Factor
    dot_product: DotProduct

    @property
    def label(self) -> str:
        return self.nodes[self.number].label

    @property
    def _shapes(self) -> list[Any]:
        return [self.nodes[each].shape for each in self.nodes[self.number].operands]

    @property
    def _depth_axes(self) -> tuple[int, ...]:
        """Of the weights."""
        return tuple(range(1, len(self._shapes[1]))) if isinstance(self.op, Conv) else (0,)

    def _by_output(self, values: Array) -> Array:
        """One value for each column, in a shape that broadcasts to the result."""
        return values.reshape(-1, *[1] * (len(self._shapes[1]) - 2))

    def is_narrow(self, factor: Factor) -> bool:
        dtype = self.nodes[factor.codes].dtype
        return factor.scale is None and (dtype in BYTES or (dtype == "int16" and factor.zero is None))

    def has_one_scale(self, factor: Factor) -> bool:
        return factor.scale is not None and self.nodes[factor.scale].shape == ()

    def sums_fit(self, limit: int) -> bool:
        """An open depth counts as too long."""
        shapes = self._shapes
        terms = math.prod(shapes[1][1:]) if isinstance(self.op, Conv) else shapes[0][-1]
        return isinstance(terms, int) and terms * _LARGEST_PRODUCT < limit

    @property
    def _has_constant_weights(self) -> bool:
        is_shared = isinstance(self.op, Conv) or len(self._shapes[1]) == 2
        return is_shared and self.nodes[self.number].operands[1] in self.nodes.fixed

    def constant_weights(self) -> Array | None:
        """Without their zero points. None unless they are constant, and fit in int16."""
        if not self._has_constant_weights:
            return None
        weights = self.w.centred(self.nodes)
        return weights if weights.min() >= -(1 << 15) and weights.max() < 1 << 15 else None

    def weight_scales(self) -> Array | int | None:
        """One for each column, or the node that holds the only one. None if they differ along the depth."""
        assert self.w.scale is not None
        if self.has_one_scale(self.w):
            return self.nodes.constants.get(self.w.scale, self.w.scale)
        if not self._has_constant_weights:
            return None
        scales = self.w.viewed(self.nodes.value(self.w.scale))
        first = scales[tuple(slice(1) if axis in self._depth_axes else slice(None) for axis in range(scales.ndim))]
        return self._by_output(first) if (scales == first).all() else None

    def reals(self, new: Nodes, numbers: Mapping[int, int], scales: Array | int, after: _Requantisation | None) -> int:
        assert self.x.scale is not None
        build = Adder(new, numbers, self.label)
        sums = self.sums(build, self.constant_weights(), "float32")
        if after is None or isinstance(scales, int):
            both = numbers[self.x.scale], numbers[scales] if isinstance(scales, int) else build.number(scales)
            return build.applied("multiply", sums, build.applied("multiply", *(build.cast(n, "float32") for n in both)))

        def in_steps(values: Array) -> Array:
            return np.asarray(values.astype(np.float64) / after.scale, np.float32)

        y = build.applied("multiply", sums, in_steps(scales.astype(np.float64) * self.nodes.constants[self.x.scale]))
        for function, values in ([] if after.bias is None else [("add", after.bias)]) + after.limits:
            y = build.applied(function, y, in_steps(values))
        return y

    def sums(self, build: Adder, weights: Array | None, dtype: str) -> int:
        """The exact sums of the products of both operands' centred codes."""
        op, shape, are_bytes = self.op, self.nodes[self.number].shape, self.nodes[self.x.codes].dtype in BYTES
        fit_nine_bits = abs(weights.astype(np.int32)).max() < 256 if weights is not None else self._are_bytes(self.w)

        def centred(operands: str, accumulator: str) -> int:
            right = build.centred(self.w, operands) if weights is None else weights.astype(operands)
            pair = build.centred(self.x, operands), right
            return build.cast(build.add(replace(op, accumulator=accumulator), pair, shape, accumulator), dtype)

        if isinstance(op, Conv) and is_depthwise(*self._shapes):
            # No dot product spans a depthwise window. Float32 holds its sums exactly, and multiplies faster than int32.
            working = "float32" if are_bytes and fit_nine_bits and self.sums_fit(1 << 24) else "int32"
            return centred(working, working)
        if weights is not None and are_bytes and (sums := self._of_bytes(build, weights)) is not None:
            return build.cast(sums, dtype)
        if weights is None and all(self._are_bytes(each) and each.zero is None for each in (self.x, self.w)):
            pair = [build.viewed(each, build.numbers[each.codes]) for each in (self.x, self.w)]
            return build.cast(build.add(replace(op, accumulator="int32"), pair, shape, "int32"), dtype)
        return centred("int16", "int32")

    def _are_bytes(self, factor: Factor) -> bool:
        return self.nodes[factor.codes].dtype in BYTES

    def _of_bytes(self, build: Adder, weights: Array) -> int | None:
        """The sums from a product of bytes. None if a zero point cannot be taken out of it."""
        nodes, op, x, shape = self.nodes, replace(self.op, accumulator="int32"), self.x, self.nodes[self.number].shape
        low, high = (extreme(weights, self._depth_axes, keepdims=True).astype(np.int32) for extreme in (np.min, np.max))
        shifts = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)  # bring each column into the range of int8
        if (high - low).max() > 255 or (x.zero is not None and nodes[x.zero].shape):
            return None
        weights = (weights - shifts if shifts.any() else weights).astype(np.int8)
        wanted = _CODES_FOR.get(self.dot_product, given := nodes[x.codes].dtype)
        if self.dot_product == "pairs" and (share := large(in_words(weights, 4)).mean()) <= 1 / FEW_IN:
            op, wanted = replace(op, large_words="few" if share else "none"), "uint8"
        moved = np.int32(np.iinfo(wanted).min - np.iinfo(given).min)
        zero = build.number(np.int32(0)) if x.zero is None else build.cast(build.numbers[x.zero], "int32")
        zero = build.applied("add", zero, moved) if moved else zero
        fill = build.new.constants.get(zero)
        if isinstance(op, Conv):
            is_padded = op.window(self._shapes[0]).is_padded
            if shifts.any() or (is_padded and fill is None):
                return None
            op = replace(op, fill=int(fill) if is_padded and fill is not None else 0, skips_padding=False)
        codes = build.centred(x, wanted, -moved) if moved else build.viewed(x, build.numbers[x.codes])
        sums = build.add(op, [codes, weights], shape, "int32")
        if fill is None or fill:
            totals = self._by_output(weights.sum(self._depth_axes, np.int32))
            sums = build.applied("subtract", sums, build.applied("multiply", totals, zero))
        if shifts.any():
            rows = build.add(Reduce((len(shape) - 1,), "sum"), [build.centred(x, "int32")], (*shape[:-1], 1), "int32")
            sums = build.applied("add", sums, build.add(Ufunc("multiply"), [rows, shifts[0]], shape, "int32"))
        return sums
