"""Kernel IR to LLVM IR.

Every kernel has the same C signature, and runs one iteration of its parallel loop per call:

    void kernel(const int64_t *arguments, int64_t task, void *scratch);

`arguments` holds the addresses of the kernel's buffers, then its run-time sizes, then the offset of each
scratch buffer within `scratch`.
"""

from collections.abc import Sequence
from typing import assert_never

from tuner.backends.cpu.emitter import Emitter, Value, constant, overload, type_name
from tuner.backends.cpu.host import Cpu, host_core
from tuner.backends.cpu.neon import Neon
from tuner.backends.cpu.portable import Portable
from tuner.backends.cpu.x86 import X86
from tuner.backends.ir import grammar as ir
from tuner.backends.ir.halves import convert_half
from tuner.errors import InvalidKernelError

# For signed integers, unsigned integers and floats.
_INSTRUCTIONS = {
    "add": ("add nsw", "add", "fadd"),
    "sub": ("sub nsw", "sub", "fsub"),
    "mul": ("mul nsw", "mul", "fmul"),
    "div": ("udiv", "udiv", "fdiv"),
    "rem": ("urem", "urem", "frem"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "shl": ("shl", "shl"),
    "shr": ("ashr", "lshr"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
}
_MANY_SUMS = 6
_COLUMN = {"i": 0, "u": 1, "b": 1, "f": 2}


def instruction_set(cpu: Cpu) -> type[Portable]:
    return Neon if cpu.is_arm else Portable if cpu.level == "x86-64" else X86


def translate(kernel: ir.Kernel, cpu: Cpu) -> str:
    """A module that defines the function `kernel`."""
    if len(kernel.grid) != 1 or kernel.grid[0].group is not None:
        raise InvalidKernelError(f"kernel {kernel.name} has work-groups, which a CPU does not")
    return _Translator(cpu).module(kernel)


def _only_accumulates(loop: ir.For) -> bool:
    """Whether it is a micro-kernel's loop, which is then marked as hot.

    LLVM takes the most deeply nested loop for the hottest, and would spill a sum to keep an epilogue's constant.
    """
    is_plain = all(isinstance(stmt, ir.Let | ir.Assign | ir.Prefetch) for stmt in loop.body)
    return is_plain and sum(isinstance(stmt, ir.Assign) for stmt in loop.body) >= _MANY_SUMS


class _Translator:
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.out = Emitter()
        self.isa = instruction_set(cpu)(cpu, self.out)
        self.values: dict[str, Value] = {}
        self.sizes: dict[ir.Argument, Value] = {}
        self.stack_slots: list[str] = []
        self.metadata = ["!0 = !{i32 1}", '!1 = !{!"branch_weights", i32 4096, i32 1}']
        self.streams = False

    def module(self, kernel: ir.Kernel) -> str:
        out, task = self.out, kernel.grid[0].var
        scratch = [buffer for buffer, _ in kernel.scratch]
        self.values = {task.name: Value(task.type, f"%{task.name}")}
        self.sizes = {size: Value(ir.I64, f"%size{number}") for number, size in enumerate(kernel.sizes)}
        self.block(kernel.body)
        if self.streams:
            self.isa.finish_streaming()
        body, out.lines = out.lines, []

        # The body is a function of its own because only parameters can be declared not to alias.
        def argument(position: int, of: str) -> str:
            return out.named(f"load {of}, ptr {out.named(f'getelementptr i64, ptr %arguments, i64 {position}')}")

        passed = [f"ptr {argument(i, 'ptr')}" for i in range(len(kernel.buffers))]
        passed += [f"i64 {argument(len(passed) + i, 'i64')}" for i in range(len(kernel.sizes))]
        offsets = [argument(len(passed) + i, "i64") for i in range(len(scratch))]
        passed += [f"ptr {out.named(f'getelementptr i8, ptr %scratch, i64 {offset}')}" for offset in offsets]
        parameters = [
            *(f"ptr noalias %{buffer.name}" for buffer in kernel.buffers),
            *map(str, self.sizes.values()),
            *(f"ptr noalias align 64 %{buffer.name}" for buffer in scratch),
            f"i64 %{task.name}",
        ]
        bits = 8 * self.cpu.vector_bytes
        tuning = f' "tune-cpu"="{host_core()}"' if self.cpu.is_host else ""
        lines = [
            "define void @kernel(ptr %arguments, i64 %task, ptr %scratch) #0 {",
            *out.lines,
            f"  call void @{kernel.name}({', '.join([*passed, 'i64 %task'])})",
            "  ret void\n}\n",
            f"define internal void @{kernel.name}({', '.join(parameters)}) #0 {{",
            *self.stack_slots,
            *body,
            "  ret void\n}\n",
            *out.declarations,
            f'attributes #0 = {{ nounwind "no-builtins" "min-legal-vector-width"="{bits}"{tuning} }}',
            *self.metadata,
        ]
        return "\n".join(lines) + "\n"

    def block(self, block: Sequence[ir.Stmt]) -> None:
        out = self.out
        for stmt in block:
            match stmt:
                case ir.Let(var, value, mutable=False):
                    self.values[var.name] = self.expr(value)
                case ir.Let(var, value):
                    self.declare(var, self.expr(value))
                case ir.Assign(var, value):
                    out.do(f"store {self.expr(value)}, ptr %{var.name}")
                case ir.Store(buffer, index, value, streaming):
                    self.store(self.address(buffer, self.expr(index)), self.expr(value), streaming)
                case ir.Prefetch(buffer, index):
                    address = out.named(
                        f"getelementptr {type_name(buffer.type)}, ptr %{buffer.name}, {self.expr(index)}"
                    )
                    out.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
                    out.do(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 3, i32 1)")
                case ir.For():
                    self.loop(stmt)
                case ir.If(condition, then, otherwise):
                    yes, no, end = map(out.fresh, ("then", "else", "end"))
                    out.do(f"br {self.expr(condition)}, label %{yes}, label %{no}")
                    for label, branch in ((yes, then), (no, otherwise)):
                        out.label(label)
                        self.block(branch)
                        out.do(f"br label %{end}")
                    out.label(end)
                case ir.Barrier():
                    raise InvalidKernelError("a barrier needs work-groups, which a CPU does not have")
                case _:
                    assert_never(stmt)

    def declare(self, var: ir.Var, initial: Value) -> None:
        self.stack_slots.append(f"  %{var.name} = alloca {type_name(var.type)}")
        self.out.do(f"store {initial}, ptr %{var.name}")

    def loop(self, loop: ir.For) -> None:
        out = self.out
        test, body, end = (f"{loop.var.name}.{part}" for part in ("test", "body", "end"))
        stop = self.expr(loop.stop)
        self.declare(loop.var, self.expr(loop.start))
        out.do(f"br label %{test}")
        out.label(test)
        counter = self.values[loop.var.name] = self.expr(loop.var)
        weights = ", !prof !1" * _only_accumulates(loop)
        out.do(f"br i1 {out.named(f'icmp slt {counter}, {stop.text}')}, label %{body}, label %{end}{weights}")
        out.label(body)
        self.block(loop.body)
        out.do(f"store {out.binary('add nsw', counter, constant(counter.type, loop.step))}, ptr %{loop.var.name}")
        hint = ""
        if loop.unroll > 1:
            node = f"!{len(self.metadata)}"
            self.metadata.append(f'{node} = distinct !{{{node}, !{{!"llvm.loop.unroll.count", i32 {loop.unroll}}}}}')
            hint = f", !llvm.loop {node}"
        out.do(f"br label %{test}{hint}")
        out.label(end)

    def address(self, buffer: ir.Buffer, index: Value) -> str:
        return self.out.named(f"getelementptr inbounds {type_name(buffer.type)}, ptr %{buffer.name}, {index}")

    def store(self, address: str, value: Value, streaming: bool) -> None:
        out = self.out
        plain = f"store {value}, ptr {address}, align {value.type.itemsize}"
        alignment = min(value.type.nbytes, self.cpu.vector_bytes)
        if not streaming or alignment not in (16, 32, 64):
            out.do(plain)
            return
        # A streaming store faults on an unaligned address, and the caller may bring any output array.
        self.streams = True
        stream, cached, end = map(out.fresh, ("stream", "cached", "end"))
        low_bits = out.named(f"and i64 {out.named(f'ptrtoint ptr {address} to i64')}, {alignment - 1}")
        out.do(f"br i1 {out.named(f'icmp eq i64 {low_bits}, 0')}, label %{stream}, label %{cached}")
        out.label(stream)
        # Volatile, or LLVM merges the two stores into the plain one.
        out.do(f"store volatile {value}, ptr {address}, align {alignment}, !nontemporal !0")
        out.do(f"br label %{end}")
        out.label(cached)
        out.do(plain)
        out.do(f"br label %{end}")
        out.label(end)

    def load(self, of: ir.Type, buffer: ir.Buffer, index: Value) -> Value:
        if index.type.lanes > 1:
            # Scalar loads are as fast as the gather instructions on most CPUs, and much faster on some.
            return self.out.join([self.load(of.scalar, buffer, i) for i in self.out.split(index, 1)])
        return self.out.value(of, f"load {type_name(of)}, ptr {self.address(buffer, index)}, align {of.itemsize}")

    def expr(self, expr: ir.Expr) -> Value:
        match node := ir.kind_of(expr):
            case ir.Const(of, value):
                return constant(of, value)
            case ir.Argument(of):
                return self.out.resized(self.sizes[node], of)
            case ir.Var(of, name):
                return self.values.get(name) or self.out.value(of, f"load {type_name(of)}, ptr %{name}")
            case ir.Load(of, buffer, index):
                return self.load(of, buffer, self.expr(index))
            case ir.Shuffle(_, args, picks):
                return self.out.shuffle([self.expr(arg) for arg in args], picks)
            case ir.Op(of, "convert", (arg,)) if ir.F16 in (of.scalar, arg.type.scalar):
                return self.convert_half(arg, of)
            case ir.Op(of, name, args):
                return self.operation(of, name, [self.expr(arg) for arg in args])
            case _:
                assert_never(node)

    def operation(self, of: ir.Type, name: ir.Opcode, args: list[Value]) -> Value:
        out, first = self.out, args[0]
        match name:
            case "min" | "max":
                return out.call(of, f"llvm.{'s' if of.kind == 'i' else 'u'}{name}.{overload(of)}", *args)
            case "mad" if self.cpu.has_fma:
                return self.operation(of, "fma", args)
            case "mad":
                return self.operation(of, "add", [self.operation(of, "mul", args[:2]), args[2]])
            case "fma" | "sqrt" | "floor" | "rint":
                return out.call(of, f"llvm.{name}.{overload(of)}", *args)
            case "select":
                return out.value(of, f"select {', '.join(map(str, args))}")
            case "convert":
                return self.convert(first, of)
            case "bitcast":
                return out.cast("bitcast", first, of)
            case "narrow":
                return self.isa.narrow(first, of)
            case "round":
                return self.isa.round(first)
            case "count":
                return self.isa.count(first)
            case "dot_pairs":
                return self.isa.dot_pairs(*args)
            case "dot_quads":
                return self.isa.dot_quads(*args)
            case "dot_small_quads":
                return self.isa.dot_small_quads(*args)
            case "permute":
                return self.isa.permute(*args)
            case "compress":
                return self.isa.compress(*args)
            case (
                "add" | "sub" | "mul" | "div" | "rem" | "and" | "or" | "xor" | "shl" | "shr" | "eq" | "ne" | "lt" | "le"
            ):
                return out.value(of, f"{_INSTRUCTIONS[name][_COLUMN[first.type.kind]]} {first}, {args[1].text}")
            case _:
                assert_never(name)

    def convert(self, value: Value, to: ir.Type) -> Value:
        source = value.type
        if source.kind == to.kind == "f":
            return self.out.cast("fpext" if to.bits > source.bits else "fptrunc", value, to)
        if source.kind == "f":
            return self.out.cast("fptosi" if to.kind == "i" else "fptoui", value, to)
        if to.kind == "f":
            return self.out.cast("sitofp" if source.kind == "i" else "uitofp", value, to)
        return self.out.resized(value, to)

    def convert_half(self, arg: ir.Expr, to: ir.Type) -> Value:
        out = self.out
        if not self.isa.converts_halves:
            return self.expr(convert_half(arg, self.bind))
        value = self.expr(arg)
        half = "half" if to.lanes == 1 else f"<{to.lanes} x half>"
        first, second = ("bitcast", "fpext") if to.bits == 32 else ("fptrunc", "bitcast")
        return out.value(to, f"{second} {half} {out.named(f'{first} {value} to {half}')} to {type_name(to)}")

    def bind(self, value: ir.Expr) -> ir.Expr:
        var = ir.Var(value.type, self.out.fresh())
        self.values[var.name] = self.expr(value)
        return var
