"""Plans as C functions in one object file, which needs only the C library and its threads.

Each function takes pointers to its arrays, then a number of threads. All other symbols are internal, so that any
number of such files link into one program. Only the kernels use the instructions of the target's level, and a function
checks the CPU before it runs them.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, assert_never

from tuner.backends.cpu.binding import lay_out, pool_source, scratch_of
from tuner.backends.cpu.cpu_check import baseline, check_source
from tuner.backends.cpu.emitter import Emitter
from tuner.backends.cpu.host import MAX_THREADS, Cpu
from tuner.backends.cpu.jit import build_linked
from tuner.backends.cpu.translate import translate
from tuner.backends.ir.expressions import evaluate
from tuner.backends.runtime.plan import FAULT, BindCount, Launch, Plan


class Status(IntEnum):
    """What a function returns."""

    OK = 0
    OUT_OF_MEMORY = 1
    INDEX_OUT_OF_RANGE = 2
    UNSUPPORTED_CPU = 3


class Function(NamedTuple):
    name: str
    plan: Plan
    parameters: Sequence[str]  # slots and counts of the plan, or names that it does not use


def build_standalone(functions: Sequence[Function], cpu: Cpu, threads: int) -> bytes:
    """Returns the object file. `threads` is the default thread count, used when a caller passes 0."""
    module = _Module(cpu, threads)
    entries = [module.entry(function) for function in functions]
    declared = [f"declare void @{symbol}(ptr, i64, ptr)" for symbol in module.kernels.values()]
    start_up = Path(__file__).with_name("standalone.ll").read_text()
    main = "\n".join([pool_source(cpu), start_up, check_source(cpu), *module.constants, *declared, *entries])
    level = f'attributes #0 = {{ "target-cpu"="{cpu.name}" "target-features"="{cpu.feature_string}"'
    kernels = [
        source.replace("@kernel(", f"@{symbol}(", 1).replace("attributes #0 = {", level, 1)
        for source, symbol in module.kernels.items()
    ]
    return build_linked([main, *kernels], baseline(cpu), [function.name for function in functions])


class _Module:
    def __init__(self, cpu: Cpu, threads: int) -> None:
        self.cpu, self.threads = cpu, threads
        self.kernels: dict[str, str] = {}  # maps a kernel's source to its symbol
        self.source = cache(partial(translate, cpu=cpu))
        self.constants: list[str] = []

    def constant(self, content: bytes) -> str:
        name, text = f"@constant.{len(self.constants)}", ("\\" + content.hex("\\")) * bool(content)
        self.constants.append(f'{name} = private constant [{len(content)} x i8] c"{text}", align 64')
        return name

    def entry(self, function: Function) -> str:
        out, plan = Emitter(), function.plan
        places = {name: f"%parameter{number}" for number, name in enumerate(function.parameters)}
        signature = ", ".join([*(f"ptr {pointer}" for pointer in places.values()), "i32 %asked"])
        places |= {name: self.constant(table.tobytes()) for name, table in plan.constants.items()}
        own = {slot.name: slot for slot in (*plan.written, *plan.temporaries) if slot.name not in places}
        offsets, scratch_at = lay_out([slot.nbytes for slot in own.values()])
        stride = max((scratch_of(launch, plan)[1] for launch in plan.launches), default=0)
        signatures = [launch.signature for launch in plan.launches]
        words = max((len(each.buffers) + len(each.sizes) + len(each.scratch) for each in signatures), default=1)

        out.do(f"%arguments = alloca i64, i64 {words}")
        out.do("%memory = alloca ptr")
        out.do(f"br i1 {out.named('call i1 @start()')}, label %allocate, label %unsupported")
        out.label("unsupported")
        out.do(f"ret i32 {Status.UNSUPPORTED_CPU}")
        out.label("allocate")
        wanted = out.named(f"select i1 {out.named('icmp sgt i32 %asked, 0')}, i32 %asked, i32 {self.threads}")
        out.do(f"%threads = call i64 @llvm.umin.i64(i64 {out.named(f'zext i32 {wanted} to i64')}, i64 {MAX_THREADS})")
        nbytes = out.named(f"add i64 {out.named(f'mul i64 %threads, {stride}')}, {scratch_at}")
        error = out.named(f"call i32 @posix_memalign(ptr %memory, i64 64, i64 {nbytes})")
        out.do(f"br i1 {out.named(f'icmp eq i32 {error}, 0')}, label %run, label %exhausted")
        out.label("exhausted")
        out.do(f"ret i32 {Status.OUT_OF_MEMORY}")
        out.label("run")
        out.do("%workspace = load ptr, ptr %memory")
        out.do(f"%scratch = getelementptr i8, ptr %workspace, i64 {scratch_at}")
        for name, offset in zip(own, offsets, strict=True):
            places[name] = out.named(f"getelementptr i8, ptr %workspace, i64 {offset}")
        if plan.checks_indices:
            out.do(f"store i64 0, ptr {places[FAULT.name]}")
        for step in plan.steps:
            match step:
                case Launch():
                    self.launch(out, step, plan, places)
                case BindCount(name, slot):
                    last = out.named(f"getelementptr i64, ptr {places[slot]}, i64 {own[slot].shape[0] - 1}")
                    out.do(f"store i64 {out.named(f'load i64, ptr {last}')}, ptr {places[name]}")
                case _:
                    assert_never(step)
        fault = out.named(f"load i64, ptr {places[FAULT.name]}") if plan.checks_indices else "0"
        out.do("call void @free(ptr %workspace)")
        failed = out.named(f"icmp ne i64 {fault}, 0")
        out.do(f"ret i32 {out.named(f'select i1 {failed}, i32 {Status.INDEX_OUT_OF_RANGE}, i32 {Status.OK}')}")
        return "\n".join([f"define i32 @{function.name}({signature}) nounwind {{", *out.lines, "}"])

    def launch(self, out: Emitter, launch: Launch, plan: Plan, places: Mapping[str, str]) -> None:
        sizes, (offsets, stride) = launch.sizes(plan), scratch_of(launch, plan)
        arguments = [
            *(f"ptr {places[name]}" for name in launch.slots),
            *(f"i64 {n}" for n in (*sizes.values(), *offsets)),
        ]
        for position, argument in enumerate(arguments):
            out.do(f"store {argument}, ptr {out.named(f'getelementptr i64, ptr %arguments, i64 {position}')}")
        symbol = self.kernels.setdefault(self.source(launch.kernel), f"kernel.{len(self.kernels)}")
        tasks = evaluate(launch.signature.grid[0][0], sizes)
        active_threads = out.named(f"call i64 @llvm.umin.i64(i64 %threads, i64 {tasks})")
        job = "poison"
        fields = (
            f"ptr @{symbol}",
            "ptr %arguments",
            f"i64 {tasks}",
            f"i64 {active_threads}",
            "ptr %scratch",
            f"i64 {stride}",
        )
        for position, field in enumerate(fields):
            job = out.named(f"insertvalue %job {job}, {field}, {position}")
        out.do(f"call void @run_tasks(%job {job})")
