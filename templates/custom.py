"""Operators and templates that are defined outside the project, as nodes and as a schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tuner.backends import ir
from tuner.backends.builder import Builder
from tuner.backends.device import Array
from tuner.backends.expressions import convert
from tuner.backends.ir import BOOL, U8, Buffer, Expr, Index, type_of
from tuner.backends.plan import Plan
from tuner.backends.printer import format_kernel
from tuner.errors import InvalidKernelError
from tuner.templates.accessor import Accessor, Writer
from tuner.templates.formula import inline
from tuner.templates.injective.elementwise import Elementwise, as_number
from tuner.templates.landing import land
from tuner.templates.rounding import Bounds, finite_magnitudes, may_overflow, unbounded_where
from tuner.templates.schedule import Schedule
from tuner.templates.space import Pick
from tuner.templates.workload import EXTENT, Operator, Shape

_SAMPLES = 8


@dataclass(frozen=True)
class _Custom(Operator):
    title: str
    parameters: str
    code: str = field(metadata=EXTENT)  # a hash of the definition, for records
    state: str = field(metadata=EXTENT)  # one of all that it names, for this process's caches
    definition: Any = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.title

    def identity(self) -> dict[str, Any]:
        """Without the code, so that the records of an earlier edit are found, and serve as hints."""
        return {"title": self.title, "parameters": self.parameters}

    def arguments(self) -> str:
        return self.parameters

    def _reference(self, dtype: Any, operands: Sequence[Array]) -> Array:
        return np.asarray(self.definition.reference(*operands)).astype(dtype)

    def bounds(self, *operands: Array) -> Bounds | None:
        exact = self.reference(*operands)
        if exact.dtype.kind != "f" or not self.definition.tolerance:
            return None
        largest = np.abs(exact[np.isfinite(exact)]).max(initial=0)
        slack = max(self.definition.tolerance, float(np.finfo(exact.dtype).eps)) * largest
        return np.asarray(exact - slack), np.asarray(exact + slack)


@dataclass(frozen=True)
class CustomElementwise(_Custom, Elementwise):
    def reference(self, *operands: Array) -> Array:
        return self._reference(operands[0].dtype, np.broadcast_arrays(*operands))

    def approximates(self, dtype: str) -> bool:
        return True

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        numbers = [k.let(x) for x in ir.unify(*(as_number(x, dtype) for x in operands))]
        result = self.definition.compute(k, *numbers)
        if not isinstance(result, Expr) or result.type.scalar != numbers[0].type.scalar:
            found = getattr(result, "type", type(result).__name__)
            raise InvalidKernelError(f"{self.title}.compute returned {found}; return {numbers[0].type}")
        return convert(result, type_of(dtype))

    def revision(self, dtype: str, operands: int) -> str:
        k, element = Builder("revision"), type_of(dtype)
        with k.parallel(1):
            values = [k.load(Buffer(f"x{n}", element), 0, 4) for n in range(operands)]
            k.store(Buffer("y", element), 0, self.compute(k, dtype, *values))
        return self.code + format_kernel(k.finish())


@dataclass(frozen=True)
class CustomTemplate(_Custom):
    dtype: str = field(default="", compare=False)
    is_anchor = True
    fuses_after = "in order"

    def reference(self, *operands: Array) -> Array:
        return self._reference(self.dtype, operands)

    def bounds(self, *operands: Array) -> Bounds | None:
        """Anything is right on data that overflows in the reference, or would in a kernel that sums its squares."""
        overflows = [
            bool(may_overflow((finite_magnitudes(x) ** 2).sum(), np.promote_types(x.dtype, np.float32)))
            for x in operands
            if x.dtype.kind == "f"
        ]
        with np.errstate(over="call", call=lambda *_: overflows.append(True)):
            bounds = super().bounds(*operands)
            if bounds is None:
                bounds = (self.reference(*operands),) * 2
        return unbounded_where(np.full(bounds[0].shape, any(overflows)), bounds)

    def revision(self, dtype: str, operands: int) -> str:
        return self.code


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
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def read(self, at: Sequence[Index], lanes: int = 1) -> Expr:
        """So many neighbours along the last axis, from this position on. All must lie inside the array."""
        if not (self._k and self._source):
            raise InvalidKernelError("only an input can be read, and only in `schedule`")
        return self._k.let(self._source.read(self._k, self._checked(at), lanes))

    def write(self, at: Sequence[Index], value: Expr) -> None:
        """The lanes go to neighbours along the last axis."""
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
        return [self._k.index(entry) if isinstance(entry, Expr) else int(entry) for entry in at]


class CustomSchedule(Schedule[Any]):
    version = 1

    @cached_property
    def _parts(self) -> tuple[CustomTemplate, tuple[int, ...], list[Operand]]:
        """The operator, its operands' nodes, and the output followed by the inputs."""
        nodes = self.workload.nodes
        op, node = next((node.op, node) for node in nodes if isinstance(node.op, CustomTemplate))
        arrays = [node, *(nodes[number] for number in node.operands)]
        return op, node.operands, [Operand(each.shape, np.dtype(each.dtype)) for each in arrays]

    @property
    def template(self) -> str:  # type: ignore[override]
        return f"{self._parts[0].title}.{'gpu' if self.device.groups else 'cpu'}"

    def knobs(self, pick: Pick) -> Any:
        op, _, arrays = self._parts
        return op.definition.knobs(pick, self.device, *arrays)

    def lower(self, knobs: Any) -> Plan:
        (op, numbers, (output, *inputs)), binder = self._parts, self.binder()
        binder.general = False
        k, landing = Builder(self.workload.symbol, binder.index_type), land(self.workload, self.strides)
        assert landing

        def axes(array: Operand) -> list[list[int]]:
            return [[axis] for axis in range(len(array.shape))]

        sources = [
            Operand(x.shape, x.dtype, k, Accessor.bind(inline(self.workload, number, self.strides), axes(x), binder))
            for x, number in zip(inputs, numbers, strict=True)
        ]
        result = Writer.bind(landing.after, self.output, axes(output), binder)
        op.definition.schedule(k, knobs, Operand(output.shape, output.dtype, k, None, result), *sources)
        return self.finish(binder, [k.finish()])

    def edits(self) -> list[str]:
        """Generated code also shows edits to whatever the definition calls."""
        space, texts = self.space, [repr(dict(self.space.knobs))]
        for config in (space.default, *map(space.sample, range(_SAMPLES))):
            try:
                texts += map(format_kernel, self.plan(config).kernels)
            except InvalidKernelError as error:
                texts.append(str(error))
        return [*super().edits(), *texts]
