"""Builds a kernel with `with` blocks for loops and branches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.expressions import as_size, convert
from tuner.backends.ir.grammar import Buffer, Const, Expr, Index, Kernel, Operand, Stmt, Type, Var
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.ir.validator import validate
from tuner.errors import InvalidKernelError


class Builder:
    """Collects statements in order. Positions and loop counters have the type `index_type`."""

    def __init__(self, name: str, index_type: Type = ir.I64) -> None:
        self.name = name
        self.index_type = index_type
        self._block: list[Stmt] = []
        self._buffers: set[Buffer] = set()
        self._scratch: list[tuple[Buffer, Size]] = []
        self._grid: tuple[ir.GridAxis, ...] = ()
        self._names = 0

    def finish(self, opt_level: ir.OptLevel = "full") -> Kernel:
        """The validated kernel. It takes the global buffers that it used, in order of name, then the sizes."""
        buffers = tuple(sorted(b for b in self._buffers if b.space == "global"))
        kernel = Kernel(self.name, buffers, (), tuple(self._scratch), self._grid, tuple(self._block), opt_level)
        return replace(kernel, sizes=validate(kernel))

    def index(self, value: Index) -> Expr:
        return convert(value, self.index_type) if isinstance(value, Expr) else ir.literal(self.index_type, value)

    def let(self, value: Index, name: str = "t") -> Expr:
        """Binds a value to a new variable, so that it is computed once, at this point."""
        value = value if isinstance(value, Expr) else self.index(value)
        if isinstance(value, Const | ir.Argument):
            return value
        var = self._fresh(name, value.type)
        self._block.append(ir.Let(var, value))
        return var

    def variable(self, initial: Operand, name: str = "v", *, like: Expr | Type | None = None) -> Var:
        """A value that `assign` may change. A number takes the type of `like`, or else float32 or the index type."""
        if not isinstance(initial, Expr):
            usual = ir.F32 if isinstance(initial, float | np.floating) else self.index_type
            initial = ir.literal(like.type if isinstance(like, Expr) else like or usual, initial)
        var = self._fresh(name, initial.type)
        self._block.append(ir.Let(var, initial, mutable=True))
        return var

    def assign(self, var: Var, value: Operand) -> None:
        if isinstance(value, Expr) and var.type not in (value.type, value.type.times(var.type.lanes)):
            raise InvalidKernelError(
                f"a variable of {var.type} cannot take a {value.type}; make it with k.variable(0.0, like=...)"
            )
        self._block.append(ir.Assign(var, ir.unify(var, value)[1]))

    def allocate(
        self, name: str, element: Type, length: Index, space: Literal["scratch", "local"] = "scratch"
    ) -> Buffer:
        """Uninitialised memory that lasts for one iteration of the parallel loop, or one work-group."""
        buffer = Buffer(self._fresh(name, element).name, element, space)
        self._scratch.append((buffer, as_size(length)))
        return buffer

    def load(self, buffer: Buffer, index: Index, lanes: int = 1) -> Expr:
        """Loads `lanes` adjacent elements, or gathers one element per lane if the index is a vector."""
        self._buffers.add(buffer)
        position = self.index(index)
        return self.let(ir.Load(buffer.type.times(max(lanes, position.type.lanes)), buffer, position))

    def load_index(self, buffer: Buffer, index: Index, lanes: int = 1) -> Expr:
        """Loads from a table of indices, and converts the result to the index type."""
        return self.index(self.load(buffer, index, lanes))

    def store(self, buffer: Buffer, index: Index, value: Expr, streaming: bool = False) -> None:
        self._buffers.add(buffer)
        self._block.append(ir.Store(buffer, self.index(index), value, streaming))

    def prefetch(self, buffer: Buffer, index: Index) -> None:
        self._buffers.add(buffer)
        self._block.append(ir.Prefetch(buffer, self.index(index)))

    def barrier(self) -> None:
        self._block.append(ir.Barrier())

    @contextmanager
    def parallel(self, tasks: Index) -> Iterator[Expr]:
        """The outermost loop of a CPU kernel, shared between threads."""
        self._grid = (ir.GridAxis(self._fresh("task", self.index_type), as_size(tasks)),)
        yield self._grid[0].var

    @contextmanager
    def grid(self, extents: Sequence[Index], group: Sequence[int]) -> Iterator[tuple[Expr, ...]]:
        """The outermost loops of a GPU kernel, fastest first, tiled into work-groups."""
        self._grid = tuple(
            ir.GridAxis(self._fresh("item", self.index_type), as_size(extent), size)
            for extent, size in zip(extents, group, strict=True)
        )
        yield tuple(axis.var for axis in self._grid)

    @contextmanager
    def loop(self, name: str, start: Index, stop: Index, step: int = 1, unroll: int = 1) -> Iterator[Expr]:
        var = self._fresh(name, self.index_type)
        with self._nested() as body:
            yield var
        self._block.append(ir.For(var, self.index(start), self.index(stop), step, unroll, tuple(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        self._block.append(ir.If(condition, tuple(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` block that has just ended."""
        branch = self._block.pop()
        assert isinstance(branch, ir.If), "otherwise() must follow when()"
        with self._nested() as body:
            yield
        self._block.append(replace(branch, otherwise=tuple(body)))

    @contextmanager
    def _nested(self) -> Iterator[list[Stmt]]:
        outer, self._block = self._block, []
        yield self._block
        self._block = outer

    def _fresh(self, name: str, of: Type) -> Var:
        self._names += 1
        return Var(of, f"{name}_{self._names}")
