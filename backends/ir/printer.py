"""The IR as text, for people."""

from collections.abc import Iterator, Sequence
from typing import assert_never

from tuner.backends.ir import grammar as ir


def format_expr(expr: ir.Index) -> str:
    if not isinstance(expr, ir.Expr):
        return str(expr)
    match node := ir.kind_of(expr):
        case ir.Const(value=value):
            return str(value)
        case ir.Argument(size=size):
            return f"{{{size}}}"
        case ir.Var(name=name):
            return name
        case ir.Op(type=result, name="convert" | "bitcast" | "narrow" as name, args=(arg,)):
            return f"{name}<{result}>({format_expr(arg)})"
        case ir.Op(name=name, args=args):
            return f"{name}({', '.join(map(format_expr, args))})"
        case ir.Shuffle(args=args, picks=picks):
            return f"shuffle({', '.join(map(format_expr, args))}, {list(picks)})"
        case ir.Load(buffer=buffer, index=index):
            return f"{buffer.name}[{format_expr(index)}]"
        case _:
            assert_never(node)


def _lines(block: Sequence[ir.Stmt], indent: str) -> Iterator[str]:
    for stmt in block:
        match stmt:
            case ir.Let(var, value, mutable):
                yield f"{indent}{'var' if mutable else 'let'} {var.name}: {var.type} = {format_expr(value)}"
            case ir.Assign(var, value):
                yield f"{indent}{var.name} = {format_expr(value)}"
            case ir.Store(buffer, index, value, streaming):
                how = " streaming" if streaming else ""
                yield f"{indent}{buffer.name}[{format_expr(index)}] = {format_expr(value)}{how}"
            case ir.Prefetch(buffer, index):
                yield f"{indent}prefetch {buffer.name}[{format_expr(index)}]"
            case ir.For(var, start, stop, step, unroll, body):
                how = (f" step {step}" if step > 1 else "") + (f" unroll {unroll}" if unroll > 1 else "")
                yield f"{indent}for {var.name} in {format_expr(start)}..{format_expr(stop)}{how}"
                yield from _lines(body, indent + "  ")
            case ir.If(condition, then, otherwise):
                yield f"{indent}if {format_expr(condition)}"
                yield from _lines(then, indent + "  ")
                if otherwise:
                    yield f"{indent}else"
                    yield from _lines(otherwise, indent + "  ")
            case ir.Barrier():
                yield f"{indent}barrier"
            case _:
                assert_never(stmt)


def format_kernel(kernel: ir.Kernel) -> str:
    parameters = [f"{b.name}: {b.type}[]" for b in kernel.buffers] + list(map(format_expr, kernel.sizes))
    lines = [f"kernel {kernel.name}({', '.join(parameters)})"]
    lines += [f"  {b.space} {b.name}: {b.type}[{format_expr(length)}]" for b, length in kernel.scratch]
    for var, extent, group in kernel.grid:
        span = f"{var.name} in 0..{format_expr(extent)}"
        lines.append(f"  parallel {span}" if group is None else f"  grid {span} group {group}")
    return "\n".join([*lines, *_lines(kernel.body, "    ")])
