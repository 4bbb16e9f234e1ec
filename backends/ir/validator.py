"""The rules that every kernel obeys. They are checked first because LLVM aborts on some invalid input."""

from collections.abc import Sequence
from typing import assert_never

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.expressions import known_factor
from tuner.backends.ir.printer import format_expr
from tuner.errors import InvalidKernelError

Scope = dict[ir.Var, bool]
"""The variables in scope, and whether each is mutable."""


def _well_typed(name: ir.Opcode, result: ir.Type, args: list[ir.Type]) -> bool:
    first = args[0]
    integer = first.kind in "iu"
    real = first.kind == "f" and first.bits > 16
    mask = ir.BOOL.times(result.lanes)
    match name:
        case "add" | "sub" | "mul" | "div" | "rem":
            return args == [result] * 2 and (integer or real)
        case "min" | "max" | "shl" | "shr":
            return args == [result] * 2 and integer
        case "and" | "or" | "xor":
            return args == [result] * 2 and first.kind != "f"
        case "eq" | "ne" | "lt" | "le":
            return args == [first] * 2 and result == ir.BOOL.times(first.lanes) and (integer or real)
        case "select":
            return args == [mask, result, result] and result.kind != "b"
        case "fma" | "mad":
            return args == [result] * 3 and real
        case "sqrt" | "floor" | "rint":
            return args == [result] and real
        case "convert":
            ends = {first.scalar, result.scalar}
            halves = ir.F16 not in ends or ends == {ir.F16, ir.F32}
            return len(args) == 1 and first.lanes == result.lanes and result.kind != "b" and halves
        case "bitcast":
            return len(args) == 1 and first.nbytes == result.nbytes > 0
        case "round":
            return len(args) == 1 and real and result == ir.I32.times(first.lanes)
        case "narrow":
            smaller = result.kind in "iu" and result.bits < first.bits
            return args == [ir.Type("i", first.bits, result.lanes)] and smaller
        case "dot_pairs":
            return args == [ir.I16.times(2 * result.lanes)] * 2 and result.scalar == ir.I32
        case "dot_quads" | "dot_small_quads":
            are_words = all(arg in (result, result.unsigned) for arg in args[:2])
            return are_words and args[2:] == [result] and result.scalar == ir.I32
        case "permute":
            of_bytes = args == [result] * 2 and result.scalar == ir.U8 and result.lanes % 16 == 0
            return of_bytes or (args[1:] == [result] and first.scalar == result.scalar == ir.U32)
        case "compress":
            return args == [result, mask] and result.nbytes == 16 and result.lanes <= 8
        case "count":
            return len(args) == 1 and first.kind == "b" and result == ir.I32
        case _:
            assert_never(name)


class _Checker:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.sizes: dict[ir.Argument, None] = {}
        self.buffers = {*kernel.buffers, *(buffer for buffer, _ in kernel.scratch)}

    def require(self, holds: bool, rule: str, where: ir.Index) -> None:
        if not holds:
            raise InvalidKernelError(f"kernel {self.kernel.name}: {rule}: {format_expr(where)}")

    def access(self, buffer: ir.Buffer, index: ir.Expr, value: ir.Type, scope: Scope) -> None:
        self.expr(index, scope)
        self.require(buffer in self.buffers, f"{buffer.name} is not declared", index)
        self.require(index.type.kind == "i", "an index must be a signed integer", index)
        self.require(value.scalar == buffer.type, f"{buffer.name} holds {buffer.type}, not {value}", index)

    def expr(self, expr: ir.Expr, scope: Scope) -> None:
        match node := ir.kind_of(expr):
            case ir.Const(result, value):
                fits = not isinstance(value, tuple) or len(value) == result.lanes
                whole = result.kind == "f" or not isinstance(value, float)
                self.require(fits and whole and result.scalar != ir.F16, f"not a {result} constant", expr)
            case ir.Argument():
                self.sizes[node] = None
            case ir.Var():
                self.require(expr in scope, "used outside its scope", expr)
            case ir.Op(result, name, args):
                for arg in args:
                    self.expr(arg, scope)
                types = [arg.type for arg in args]
                if not _well_typed(name, result, types):
                    self.require(False, f"{name} cannot make {result} of {', '.join(map(str, types))}", expr)
            case ir.Shuffle(result, args, picks):
                for arg in args:
                    self.expr(arg, scope)
                alike = all(arg.type == result.times(args[0].type.lanes) for arg in args)
                inside = min(picks) >= 0 and max(picks) < len(args) * args[0].type.lanes
                self.require(alike and inside and len(picks) == result.lanes, "bad shuffle", expr)
            case ir.Load(result, buffer, index):
                self.access(buffer, index, result, scope)
                self.require(index.type.lanes in (1, result.lanes), "a gather has one index a lane", expr)
            case _:
                assert_never(node)

    def block(self, block: Sequence[ir.Stmt], outer: Scope) -> None:
        scope = dict(outer)
        for stmt in block:
            match stmt:
                case ir.Let(var, value, mutable):
                    self.expr(value, scope)
                    self.require(var not in scope and var.type == value.type, "bad definition", var)
                    scope[var] = mutable
                case ir.Assign(var, value):
                    self.expr(value, scope)
                    self.require(scope.get(var, False) and var.type == value.type, "bad assignment", var)
                case ir.Store(buffer, index, value):
                    self.expr(value, scope)
                    self.access(buffer, index, value.type, scope)
                    self.require(index.type.lanes == 1, "a store takes a scalar index", index)
                case ir.Prefetch(buffer, index):
                    self.access(buffer, index, buffer.type, scope)
                case ir.For(var, start, stop, step, _, body):
                    self.expr(start, scope)
                    self.expr(stop, scope)
                    alike = var.type == start.type == stop.type == var.type.scalar
                    self.require(alike and step > 0, "a loop counts up between scalars of one type", var)
                    self.block(body, {**scope, var: False})
                case ir.If(condition, then, otherwise):
                    self.expr(condition, scope)
                    self.require(condition.type == ir.BOOL, "a branch needs a scalar bool", condition)
                    self.block(then, scope)
                    self.block(otherwise, scope)
                case ir.Barrier():
                    for var, extent, group in self.kernel.grid:
                        whole = group is not None and known_factor(extent, {}) % group == 0
                        self.require(whole, "a barrier needs a grid of whole work-groups", var)
                case _:
                    assert_never(stmt)


def validate(kernel: ir.Kernel) -> tuple[ir.Argument, ...]:
    """Returns the sizes that the kernel uses. Raises InvalidKernelError, with the rule and what breaks it."""
    checker = _Checker(kernel)
    checker.require(len(kernel.grid) in (1, 2), "a kernel has one or two parallel axes", len(kernel.grid))
    for var, extent, group in kernel.grid:
        if group:  # a work-item finds its place from the extents
            checker.expr(ir.literal(var.type, extent), {})
    checker.block(kernel.body, {axis.var: False for axis in kernel.grid})
    return tuple(checker.sizes)
