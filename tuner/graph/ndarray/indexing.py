"""Transposes, reshapes, indexing and assignment. Each gives a view where NumPy does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from tuner.backends.ir.sizes.symbols import Symbolic, same
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentTypeError
from tuner.graph.ndarray.refusals import UnsupportedError
from tuner.graph.ndarray.stored import Stored
from tuner.graph.operations import gathers, views, writes
from tuner.graph.operations.arguments import as_axes, require_one_of
from tuner.graph.spec import is_python_number, nested, number_as
from tuner.graph.storage import Reshaped, Sliced, Transposed


class Indexing(Stored):
    def transpose(self, *axes: Any) -> Self:
        """The same as `ops.transpose`."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = tuple(reversed(range(self.ndim))) if given is None else as_axes(given, self.ndim)
        step = Reshaped(self.shape) if order == tuple(range(self.ndim)) else Transposed(order)
        return self._sharing(self._apply("transpose", views.transpose, self, order), step)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        """The same as `ops.reshape`."""
        lengths = views.as_new_shape(shape[0] if len(shape) == 1 else shape, "shape", self.size)
        return self._reshaped(lengths, order, False)

    def ravel(self, order: str = "C") -> Self:
        if order in ("A", "K"):  # the order in memory, which only a call knows
            if sum(not same(n, 1) for n in self.shape) > 1:
                raise UnsupportedError(f"ravel with order={order!r} over several axes", "pass 'C' or 'F'")
            order = "C"
        return self._reshaped((-1,), order, True)

    def _reshaped(self, shape: Shape, order: str, needs_contiguous: bool) -> Self:
        require_one_of(order, "order", ("C", "F"))
        if order == "F":
            return self.T._reshaped(shape[::-1], "C", needs_contiguous).T
        result = self._apply("reshape", views.reshape, self, shape)
        self.storage.needs_c_order |= not self.graph.label and (needs_contiguous or self.ndim > 1)
        if self.graph.label or (result.number == self.number and not needs_contiguous):
            return self._sharing(result, Reshaped(result.shape))
        with tracing_user(None):
            is_view = self.storage.is_reshaped_in_place(self._steps, result.shape, needs_contiguous)
        if is_view is None and not self.is_scalar:
            self.storage.may_share(result.storage)
        result.storage.is_c_ordered = is_view is not None or result.ndim < 2
        return self._sharing(result, Reshaped(result.shape)) if is_view else result

    def flatten(self, order: str = "C") -> Self:
        return self.copy().ravel(order).copy()

    def squeeze(self, axis: Any = None) -> Self:
        """The same as `ops.squeeze`."""
        result = self._apply("squeeze", views.squeeze, self, None if axis is None else as_axes(axis, self.ndim))
        return self._sharing(result, Reshaped(result.shape))

    def __getitem__(self, key: object) -> Self:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(gathers.is_basic, parts)):
            indices = list(map(self._as_index, parts))
            result = self._apply("take", gathers.advanced_index, self, indices)
            result.storage.is_c_ordered = result.ndim < 2 or (self.is_c_ordered and isinstance(indices[0], Stored))
            if result.ndim and all(x.is_scalar for x in indices if isinstance(x, Stored)):
                self.storage.may_share(result.storage)  # NumPy takes a scalar as it takes an integer
            return result
        with tracing_user(None):
            step = Sliced(views.slice_of(self, parts))
        build: Any = step.read if self.storage.writes else lambda x: views.view(x, step.where, step.where.shape)
        result = self._apply("slice", build, self)
        if all(isinstance(part, slice) and (axis < 2 or views.is_whole(part)) for axis, part in enumerate(parts)):
            result.image = self.image
        return self._sharing(result, step) if result.ndim or any(part is Ellipsis for part in parts) else result

    def __setitem__(self, key: object, value: object) -> None:
        if self.is_scalar:
            raise ArgumentTypeError("a scalar has no elements to assign to; assign to its name")
        is_numbers = is_python_number(value) or (
            isinstance(value, list | tuple) and not nested(value, Stored | Symbolic)
        )
        new = self.graph.tensor(number_as(value, self.dtype, "the value") if is_numbers else value, "the value")
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(gathers.is_basic, parts)):
            assert self.graph.numpy, "operators call `ops`"
            self.graph.numpy.assign(self, list(map(self._as_index, parts)), new)
            return
        target = self[parts if any(part is Ellipsis for part in parts) else (*parts, ...)]
        if (new.storage, new._steps) != (target.storage, target._steps):  # as it is after `x[key] += y`
            target.overwrite(self._apply("copy", writes.assigned, new, target.shape, self.dtype))

    def _as_index(self, part: Any) -> Any:
        if gathers.is_basic(part):
            return part
        return self.graph.tensor(
            np.zeros(0, np.int64) if isinstance(part, list | tuple) and not part else part, "an index"
        )

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError(f"a tensor of shape {self.shape} has no length while it is traced")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Self]:
        return (self[position] for position in range(len(self)))
