"""Finds the integer codes behind an operand of a contraction, and builds nodes from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.graph.nodes import Nodes
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.quantisation import Centre, Dequantize
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Node, Operator

BYTES = ("int8", "uint8")


class Factor(NamedTuple):
    """An operand that is `views((codes - zero) * scale)`. The numbers are those of the old nodes."""

    codes: int
    zero: int | None
    scale: int | None
    views: Sequence[Node]  # in order
    shape: Shape  # before them

    def viewed(self, values: Array) -> Array:
        """Codes, zero points or scales, with one for each element of the operand."""
        return reduce(lambda x, view: view.op.reference(x), self.views, np.broadcast_to(values, self.shape))

    def centred(self, nodes: Nodes) -> Array:
        """The operand of a constant, without its scale."""
        codes = nodes.value(self.codes)
        if self.zero is not None and (zero := nodes.value(self.zero)).any():
            codes = np.subtract(codes, zero, dtype=np.int16 if codes.itemsize == 1 else np.int32)
        return self.viewed(codes)


def factor_of(nodes: Nodes, number: int) -> Factor:
    views = list[Node]()
    while isinstance((node := nodes[number]).op, View):
        views.insert(0, node)
        (number,) = node.operands
    if isinstance(node.op, Dequantize) or node.op == Centre("int32"):
        codes, zero, *scale = node.operands
        return Factor(codes, zero, scale[0] if scale else None, views, node.shape)
    is_widened = node.op in (Cast("int16"), Cast("int32")) and nodes[node.operands[0]].dtype in (*BYTES, "int16")
    return Factor(node.operands[0] if is_widened else number, None, None, views, node.shape)


@dataclass(frozen=True)
class Adder:
    """Adds nodes to the new graph. An operand that is an array becomes a constant."""

    new: Nodes
    numbers: Mapping[int, int]
    label: str

    def number(self, operand: int | Array | np.generic) -> int:
        return operand if isinstance(operand, int) else self.new.constant(np.asarray(operand))

    def add(self, op: Operator, operands: Sequence[Any], shape: Shape, dtype: str) -> int:
        return self.new.add(op, list(map(self.number, operands)), shape, dtype, self.label)

    def applied(self, function: str, x: Any, y: Any) -> int:
        """A ufunc. The shape of one operand must be that of the result."""
        pair = [self.new[self.number(each)] for each in (x, y)]
        shape = max((node.shape for node in pair), key=len)
        return self.add(Ufunc(function), (x, y), shape, pair[0].dtype)

    def cast(self, x: int, dtype: str) -> int:
        return x if self.new[x].dtype == dtype else self.add(Cast(dtype), [x], self.new[x].shape, dtype)

    def centred(self, factor: Factor, dtype: str, zero: Any = None) -> int:
        """The operand without its scale. Given a `zero`, that is subtracted in place of its own."""
        codes = self.numbers[factor.codes]
        zero = self.numbers[factor.zero] if zero is None and factor.zero is not None else zero
        if zero is not None or self.new[codes].dtype != dtype:
            codes = self.add(Centre(dtype), [codes, np.int8(0) if zero is None else zero], factor.shape, dtype)
        return self.viewed(factor, codes)

    def viewed(self, factor: Factor, number: int) -> int:
        for view in factor.views:
            number = self.new.add(view.op, [number], view.shape, self.new[number].dtype, view.label)
        return number
