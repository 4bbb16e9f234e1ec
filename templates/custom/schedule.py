"""The schedule of a user's template, and its view of the inputs and the output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert
from tuner.backends.ir.grammar import BOOL, U8, Expr, Index, type_of
from tuner.backends.ir.sizes.symbols import Symbolic
from tuner.backends.runtime.plan import Plan, Shape
from tuner.errors import InvalidKernelError
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import inline
from tuner.templates.fusion.output_map import map_output
from tuner.templates.operators.custom import CustomTemplate
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Operand:
    """An input or the output, as a template sees it. What is fused before or after it is hidden inside."""

    shape: Shape
    dtype: np.dtype[Any]
    _k: Builder | None = None
    _source: Accessor | None = None
    _result: Writer | None = None

    @property
    def type(self) -> ir.Type:
        return type_of(self.dtype)

    @property
    def nbytes(self) -> Any:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, at: Sequence[Index], lanes: int = 1) -> Expr:
        """Reads `lanes` adjacent elements along the last axis, starting at `at`. All must be in bounds."""
        if not (self._k and self._source):
            raise InvalidKernelError("only an input can be read, and only in `schedule`")
        return self._k.let(self._source.read(self._k, self._checked(at), lanes))

    def write(self, at: Sequence[Index], value: Expr) -> None:
        """Writes the lanes to adjacent elements along the last axis, starting at `at`."""
        if not (self._k and self._result):
            raise InvalidKernelError("only the output can be written, and only in `schedule`")
        value = convert(value, U8) if value.type.scalar == BOOL else value
        if value.type.scalar != self.type:
            raise InvalidKernelError(f"the output holds {self.type}, not {value.type.scalar}; convert the value")
        self._result.write(self._k, self._checked(at), self._k.let(value))

    def _checked(self, at: Sequence[Index]) -> list[Index]:
        assert self._k
        if len(at) != len(self.shape):
            raise InvalidKernelError(f"a position has {len(at)} entries, but the array has {len(self.shape)} axes")
        return [self._k.index(entry) if isinstance(entry, Expr | Symbolic) else int(entry) for entry in at]


class CustomAlgorithm(Algorithm[Any]):
    name = "custom"

    @cached_property
    def _parts(self) -> tuple[CustomTemplate, tuple[int, ...], list[Operand]]:
        """The operator, its operands' nodes, and the output followed by the inputs."""
        nodes = self.workload.nodes
        op, node = next((node.op, node) for node in nodes if isinstance(node.op, CustomTemplate))
        arrays = [node, *(nodes[number] for number in node.operands)]
        return op, node.operands, [Operand(each.shape, np.dtype(each.dtype)) for each in arrays]

    @property
    def takes_open_lengths(self) -> bool:  # type: ignore[override]
        return bool(self._parts[0].definition.takes_open_lengths)

    @property
    def template(self) -> str:
        return f"{self._parts[0].title}.{'gpu' if self.device.groups else 'cpu'}"

    def knobs(self, pick: Pick) -> Any:
        op, _, arrays = self._parts
        return op.definition.knobs(pick, self.device, *arrays)

    def lower(self, knobs: Any) -> Plan:
        (op, numbers, (output, *inputs)), binder = self._parts, self.binder()
        k, output_map = Builder(self.workload.symbol, binder.index_type), map_output(self.workload, self.strides)
        assert output_map

        def axes(array: Operand) -> list[list[int]]:
            return [[axis] for axis in range(len(array.shape))]

        sources = [
            Operand(x.shape, x.dtype, k, Accessor.bind(inline(self.workload, number, self.strides), axes(x)))
            for x, number in zip(inputs, numbers, strict=True)
        ]
        result = Writer.bind(output_map.after, self.outputs, axes(output))
        op.definition.schedule(k, knobs, Operand(output.shape, output.dtype, k, None, result), *sources)
        return self.finish(binder, [k.finish()])
