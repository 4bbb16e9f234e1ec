"""Kernel IR to OpenCL C 1.2.

A half is held as a ushort, because few drivers have cl_khr_fp16. A bool is an int: 0 or 1 as a scalar, and
0 or -1 in the lanes of a vector, as OpenCL's comparisons give it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import assert_never

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.expressions import bitcast, known_factor
from tuner.backends.ir.halves import convert_half
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.opencl.exact import CONVERSIONS, FUNCTIONS, Gap, gaps_affecting
from tuner.errors import InvalidKernelError

PREAMBLE = """#pragma OPENCL FP_CONTRACT OFF
#if defined(__FAST_RELAXED_MATH__) || __FINITE_MATH_ONLY__
#error "the driver is set to build with fast math, which changes answers; take that option out of its settings"
#endif
"""
_NEEDS = "// Needs float32 with "
_WIDEST_LOCAL = 16
"""The bytes that a GPU reads from local memory in one access."""
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_CONVERSIONS = {(ir.F32, ir.F64): "widen", (ir.F64, ir.F32): "narrow"}
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip


def _type(of: ir.Type) -> str:
    if of.lanes not in (1, 2, 4, 8, 16):
        raise InvalidKernelError(f"OpenCL has no vector of {of.lanes} lanes")
    if of.kind == "b":
        name = "int"
    elif of.kind == "f":
        name = {16: "ushort", 32: "float", 64: "double"}[of.bits]
    else:
        name = ("u" if of.kind == "u" else "") + _INTEGERS[of.bits]
    return name + (str(of.lanes) if of.lanes > 1 else "")


def _literal(of: ir.Type, value: float) -> str:
    if of.kind == "f":
        if not math.isfinite(value):
            return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        if of.bits == 32 and 0 < abs(value) < 2.0**-126:  # a compiler may flush the literal
            return f"as_float({of.dtype.type(value).view('uint32')}U)"
        return float(of.dtype.type(value)).hex() + ("f" if of.bits == 32 else "")
    if of.kind == "b":
        return str(-int(value) if of.lanes > 1 else int(value))
    if value == -(2**63):
        return "LONG_MIN"
    return f"{value}{'U' * (of.kind == 'u')}{'L' * (of.bits == 64)}"


def _vector(of: ir.Type, lanes: Sequence[str]) -> str:
    return f"(({_type(of)})({', '.join(lanes[:1] if len(set(lanes)) == 1 else lanes)}))"


def _dot_quads(a: ir.Expr, b: ir.Expr, total: ir.Expr) -> ir.Expr:
    def byte(words: ir.Expr, number: int) -> ir.Expr:
        return bitcast(bitcast(bitcast(words, ir.U32) << (24 - 8 * number), words.type) >> 24, ir.U32)

    return bitcast(sum((byte(a, n) * byte(b, n) for n in range(4)), bitcast(total, ir.U32)), ir.I32)


def launch_shape(signature: ir.Signature, extents: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Global and local sizes. All work-groups lie along the first axis: GPUs allow few on the others."""
    group = tuple(size or 1 for _, size in signature.grid)
    groups = math.prod(-(-extent // size) for extent, size in zip(extents, group, strict=True))
    return (groups * group[0], *group[1:]), group


def group_items(signature: ir.Signature) -> int:
    return math.prod(size or 1 for _, size in signature.grid)


def for_any_group(source: str) -> str | None:
    """Rewrites a program for work-groups of any shape, at the same global size. None if its work-items cooperate."""
    required = re.search(r"__attribute__\(\(reqd_work_group_size\((\d+),.*", source)
    if not required or "barrier(" in source or "__local " in source:
        return None
    source = source.replace(required[0], "").replace("get_group_id(0)", f"(get_global_id(0) / {required[1]})")
    source = source.replace("get_local_id(0)", f"(get_global_id(0) % {required[1]})")
    return source.replace("get_local_id(", "get_global_id(")


def needs_of(source: str) -> set[Gap]:
    """The float32 features that a program needs. One without the preamble lists none, so its text is searched."""
    if source.startswith(PREAMBLE):
        return {gap for gap in Gap if _NEEDS + gap.value in source}
    if not re.search(r"\bfloat\d* ", source):
        return set()
    divides = re.search(r"^(?! *const (int|long) ).*( / |sqrt\()", source, re.MULTILINE)
    return set(Gap) if divides else {Gap.SUBNORMALS}


def translate(
    kernel: ir.Kernel, aligned: bool = False, gaps: frozenset[Gap] = frozenset(), has_fma: bool = True
) -> str:
    """A program that defines a kernel of the same name, and works round the device's `gaps`.

    With `aligned`, a vector that is known to lie on a multiple of its size is moved through a pointer to that type.
    `vloadn` promises only an element's alignment, so GPU compilers split it into one access for each lane.
    """
    if any(axis.group is None for axis in kernel.grid):
        raise InvalidKernelError(f"kernel {kernel.name} has a parallel loop, but OpenCL needs a grid")
    return _Translator(aligned, gaps, has_fma).program(kernel)


class _Translator:
    def __init__(self, aligned: bool, gaps: frozenset[Gap], has_fma: bool) -> None:
        self.aligned, self.gaps, self.has_fma = aligned, gaps, has_fma
        self.needs: set[Gap] = set()
        self.factors: dict[str, int] = {}
        self.sizes: dict[ir.Argument, str] = {}
        self.lines: list[str] = []
        self.depth = 1
        self.names = 0
        self.emulates = False
        self.written: set[ir.Buffer] = set()
        self.in_vectors: set[ir.Buffer] = set()  # those that are accessed through a pointer to a vector

    def program(self, kernel: ir.Kernel) -> str:
        self.sizes = {size: f"size{number}" for number, size in enumerate(kernel.sizes)}
        self.position(kernel.grid)
        self.block(kernel.body)
        scratch = [f"    {self.declaration(buffer, length)};" for buffer, length in kernel.scratch]
        parameters = [
            f"__global {'const ' * (buffer not in self.written)}{_type(buffer.type)} *restrict {buffer.name}"
            for buffer in kernel.buffers
        ] + [f"{_type(size.type)} {name}" for size, name in self.sizes.items()]
        group = [*(axis.group for axis in kernel.grid), 1, 1][:3]
        text = "\n".join(
            [
                f"__kernel __attribute__((reqd_work_group_size({', '.join(map(str, group))})))",
                f"void {kernel.name}({', '.join(parameters)}) {{",
                *scratch,
                *self.lines,
                "}\n",
            ]
        )
        needs = "".join(f"{_NEEDS}{gap.value}.\n" for gap in Gap if gap in self.needs)
        doubles = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * ("double" in text)
        functions = (FUNCTIONS + CONVERSIONS * bool(doubles)) * self.emulates
        return f"{PREAMBLE}{needs}{doubles}{functions}\n{text}"

    def declaration(self, buffer: ir.Buffer, length: Size) -> str:
        if not isinstance(length, int):
            raise InvalidKernelError(f"{buffer.name} needs a constant length in OpenCL")
        alignment = f" __attribute__((aligned({_WIDEST_LOCAL})))" * (buffer in self.in_vectors)
        return f"{'__local ' * (buffer.space == 'local')}{_type(buffer.type)} {buffer.name}[{length}]{alignment}"

    def position(self, grid: Sequence[ir.GridAxis]) -> None:
        """Finds this work-item's place in the grid; see `launch_shape`."""
        index = _type(grid[0].var.type)
        group, outside = f"({index})get_group_id(0)", []
        for number, (var, extent, size) in enumerate(grid):
            assert size
            length = str(extent) if isinstance(extent, int) else self.name(ir.literal(var.type, extent))
            count = f"(({length} + {size - 1}) / {size})"
            place = group if number == len(grid) - 1 else f"{group} % {count}"
            self.line(f"const {index} {var.name} = {place} * {size} + ({index})get_local_id({number});")
            group = f"{group} / {count}"
            if known_factor(extent, {}) % size:
                outside.append(f"{var.name} >= {length}")
        if outside:
            self.line(f"if ({' || '.join(outside)}) return;")

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def block(self, block: Sequence[ir.Stmt]) -> None:
        for stmt in block:
            match stmt:
                case ir.Let(var, value, mutable):
                    self.line(f"{'const ' * (not mutable)}{_type(var.type)} {var.name} = {self.expr(value)};")
                    self.factors[var.name] = 1 if mutable else known_factor(value, self.factors)
                case ir.Assign(var, value):
                    self.line(f"{var.name} = {self.expr(value)};")
                case ir.Store(buffer, index, value):
                    self.written.add(buffer)
                    where, what = self.expr(index), self.expr(value)
                    if value.type.lanes == 1:
                        self.line(f"{buffer.name}[{where}] = {what};")
                    elif self.is_aligned(buffer, index, value.type):
                        self.line(f"*(__{buffer.space} {_type(value.type)} *)({buffer.name} + {where}) = {what};")
                    else:
                        self.line(f"vstore{value.type.lanes}({what}, 0, {buffer.name} + {where});")
                case ir.For(var, start, stop, step, unroll, body):
                    i, first, last = var.name, self.expr(start), self.name(stop)
                    self.factors[i] = math.gcd(known_factor(start, self.factors), step)
                    if unroll > 1:
                        self.line(f"#pragma unroll {unroll}")
                    with self.braces(f"for ({_type(var.type)} {i} = {first}; {i} < {last}; {i} += {step})"):
                        self.block(body)
                case ir.If(condition, then, otherwise):
                    with self.braces(f"if ({self.expr(condition)})"):
                        self.block(then)
                    if otherwise:
                        with self.braces("else"):
                            self.block(otherwise)
                case ir.Barrier():
                    self.line("barrier(CLK_LOCAL_MEM_FENCE);")
                case ir.Prefetch():
                    pass  # a hint, and a GPU hides latency by running other work-items
                case _:
                    assert_never(stmt)

    def is_aligned(self, buffer: ir.Buffer, index: ir.Expr, of: ir.Type) -> bool:
        may_be = buffer.space == "global" or (buffer.space == "local" and of.nbytes <= _WIDEST_LOCAL)
        if is_so := self.aligned and may_be and known_factor(index, self.factors) % of.lanes == 0:
            self.in_vectors.add(buffer)
        return is_so

    def fresh(self) -> str:
        self.names += 1
        return f"v{self.names}"

    def bind(self, value: ir.Expr) -> ir.Expr:
        var = ir.Var(value.type, self.fresh())
        self.block([ir.Let(var, value)])
        return var

    def name(self, value: ir.Expr) -> str:
        """Returns a constant or a variable name for the value, so that repeating it recomputes nothing."""
        return self.expr(value if isinstance(value, ir.Const) else self.bind(value))

    def lanes(self, value: ir.Expr) -> list[str]:
        name = self.expr(value) if isinstance(value, ir.Var) else self.name(value)
        return [name] if value.type.lanes == 1 else [f"{name}.s{lane:x}" for lane in range(value.type.lanes)]

    def expr(self, expr: ir.Expr) -> str:
        match node := ir.kind_of(expr):
            case ir.Const(of, value):
                if of == ir.I32 and isinstance(value, int) and value >= 0:
                    return str(value)
                return _vector(of, [_literal(of, v) for v in (value if isinstance(value, tuple) else [value])])
            case ir.Argument():
                return self.sizes[node]
            case ir.Var(_, name):
                return name
            case ir.Load(of, buffer, index) if index.type.lanes == of.lanes:
                if of.lanes == 1:
                    return f"{buffer.name}[{self.expr(index)}]"
                return _vector(of, [f"{buffer.name}[{lane}]" for lane in self.lanes(index)])
            case ir.Load(of, buffer, index) if self.is_aligned(buffer, index, of):
                return f"(*(__{buffer.space} const {_type(of)} *)({buffer.name} + {self.expr(index)}))"
            case ir.Load(of, buffer, index):
                return f"vload{of.lanes}(0, {buffer.name} + {self.expr(index)})"
            case ir.Shuffle(of, args, picks):
                lanes = [lane for arg in args for lane in self.lanes(arg)]
                sign = "-" * (of.kind == "b" and (of.lanes == 1) != (args[0].type.lanes == 1))
                return _vector(of, [sign + lanes[pick] for pick in picks])
            case ir.Op(of, "convert", (arg,)) if ir.F16 in (of.scalar, arg.type.scalar):
                return self.expr(convert_half(arg, self.bind))
            case ir.Op(of, "dot_pairs" | "permute" | "compress" | "count" as name, args):
                return self.across_lanes(of, name, [self.lanes(arg) for arg in args])
            case ir.Op(of, "dot_quads" | "dot_small_quads", (a, b, total)):
                return self.expr(_dot_quads(self.bind(a), self.bind(b), total))
            case ir.Op(of, "mad", (a, b, c) as args):
                return self.expr(ir.Op(of, "fma", args) if self.has_fma else a * b + c)
            case ir.Op(of, name, args):
                if emulated := self.emulated(of, name, args):
                    return emulated
                return self.operation(of, name, args[0].type, [self.expr(arg) for arg in args])
            case _:
                assert_never(node)

    def emulated(self, of: ir.Type, name: ir.Opcode, args: Sequence[ir.Expr]) -> str | None:
        """Emulates, lane by lane, a float32 operation that the device would get wrong.

        For any other operation, records the features that it needs and returns None.
        """
        first = args[0].type.scalar
        operation = _CONVERSIONS.get((first, of.scalar), "") if name == "convert" else name if first == ir.F32 else ""
        affecting = gaps_affecting(operation)
        if name == "fma" or not affecting & self.gaps:
            self.needs |= affecting
            return None
        self.emulates = True
        sign = "-" * (of.kind == "b" and of.lanes > 1)
        lanes = zip(*map(self.lanes, args), strict=True)
        return _vector(of, [f"{sign}exact_{operation}({', '.join(operands)})" for operands in lanes])

    def operation(self, of: ir.Type, name: ir.Opcode, first: ir.Type, args: list[str]) -> str:
        result = _type(of)
        match name:
            case "min" | "max" | "fma" | "sqrt" | "floor" | "rint":
                return f"{name}({', '.join(args)})"
            case "rem" if of.kind == "f":
                return f"fmod({', '.join(args)})"
            case "select" if of.lanes == 1:
                return f"(({result})({args[0]} ? {args[1]} : {args[2]}))"
            case "select":
                return f"select({args[2]}, {args[1]}, convert_{_type(ir.Type('i', of.bits, of.lanes))}({args[0]}))"
            case "convert":
                return f"convert_{result}({'-' * (first.kind == 'b' and of.lanes > 1)}{args[0]})"
            case "bitcast":
                return f"as_{result}({args[0]})"
            case "round":
                return f"convert_{result}(rint({args[0]}))"
            case "narrow":
                return f"convert_{result}_sat({args[0]})"
            case "eq" | "ne" | "lt" | "le":
                compared = f"({args[0]} {_SYMBOLS[name]} {args[1]})"
                return compared if of.lanes == 1 or first.bits == 32 else f"convert_{result}{compared}"
            case "add" | "sub" | "mul" | "div" | "rem" | "and" | "or" | "xor" | "shl" | "shr":
                if of.lanes == 1 and of.kind != "b" and of.bits < 32:
                    # C computes on small scalars as signed ints, which the product of two ushorts overflows.
                    return f"(({result})({'(uint)' * (of.kind == 'u')}{args[0]} {_SYMBOLS[name]} {args[1]}))"
                return f"({args[0]} {_SYMBOLS[name]} {args[1]})"
            case "mad" | "dot_pairs" | "dot_quads" | "dot_small_quads" | "permute" | "compress" | "count":
                raise AssertionError(f"{name} is not a single operation on each lane")
            case _:
                assert_never(name)

    def across_lanes(self, of: ir.Type, name: ir.Opcode, args: list[list[str]]) -> str:
        """Expands, lane by lane, the cross-lane operations that only CPUs have an instruction for."""
        if name == "count":
            return f"({' + '.join(f'({lane} != 0)' for lane in args[0])})"
        if name == "dot_pairs":
            products = [f"{a} * {b}" for a, b in zip(*args, strict=True)]
            return _vector(of, [" + ".join(products[i : i + 2]) for i in range(0, len(products), 2)])
        array, element = self.fresh(), _type(of.scalar)
        self.line(f"{element} {array}[] = {{{', '.join(args[0])}}};")
        if name == "permute":
            zero = "{0} > 15 ? 0 : " if of.bits == 8 else ""
            return _vector(of, [f"({element})({zero.format(pick)}{array}[{pick}])" for pick in args[1]])
        kept = self.fresh()
        self.line(f"int {kept} = 0;")
        for lane, keep in zip(*args, strict=True):
            self.line(f"if ({keep}) {array}[{kept}++] = {lane};")
        return f"vload{of.lanes}(0, {array})"
