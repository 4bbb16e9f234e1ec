"""Operators and templates that are defined outside the project, as nodes of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert
from tuner.backends.ir.grammar import Buffer, Expr, type_of
from tuner.backends.ir.printer import format_kernel
from tuner.backends.runtime.device import Array
from tuner.errors import InvalidKernelError
from tuner.templates.operators.elementwise import Elementwise, as_number
from tuner.templates.operators.tolerances import Bounds, finite_magnitudes, may_overflow, unbounded_where
from tuner.templates.operators.workload import EXTENT, Epilogue, Operator


@dataclass(frozen=True)
class _Custom(Operator):
    title: str
    parameters: str
    code: str = field(metadata=EXTENT)  # a hash of the definition, for records
    state: str = field(metadata=EXTENT)  # a hash of all that the definition refers to, for in-process caches
    definition: Any = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.title

    def identity(self) -> dict[str, Any]:
        """Leaves out the code's hash, so that records from before an edit are found, and serve as hints."""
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
    epilogue = Epilogue.SAME_ORDER

    def reference(self, *operands: Array) -> Array:
        return self._reference(self.dtype, operands)

    def bounds(self, *operands: Array) -> Bounds | None:
        """Accepts any result on data that overflows in the reference, or would in a kernel that sums its squares."""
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
