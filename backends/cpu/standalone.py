"""Plans as C functions in one object file, which needs only the C library and its threads.

Each function takes pointers to its arrays, its open lengths, and a number of threads. All other symbols are internal,
so that any number of such files link into one program. Only the kernels use the instructions of the target's level, and
a function checks the CPU before it runs them.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, assert_never

from tuner.backends.cpu.binding import pool_source
from tuner.backends.cpu.cpu_check import baseline, check_source
from tuner.backends.cpu.emitter import Emitter, Value, constant
from tuner.backends.cpu.host import MAX_THREADS, Cpu
from tuner.backends.cpu.jit import build_linked
from tuner.backends.cpu.native_sizes import NativeSizes
from tuner.backends.cpu.translate import translate
from tuner.backends.ir.grammar import BOOL, I32, I64, U8
from tuner.backends.ir.sizes.symbols import MAX_LENGTH, Dim, Size
from tuner.backends.runtime.output_pool import ALIGNMENT
from tuner.backends.runtime.plan import (
    FAULT,
    BindCount,
    Block,
    Check,
    Choose,
    Copy,
    Launch,
    Native,
    Nested,
    Plan,
    Slot,
    launches_of,
)


class Status(IntEnum):
    """What a function returns."""

    OK = 0
    OUT_OF_MEMORY = 1
    INDEX_OUT_OF_RANGE = 2
    UNSUPPORTED_CPU = 3
    BAD_LENGTH = 4


class Reported(NamedTuple):
    """A pointer that receives lengths of a result."""

    sizes: Sequence[Size]


class Function(NamedTuple):
    name: str
    plan: Plan
    parameters: Sequence[str | Dim | Reported]  # a string is a slot of the plan, or a name that it does not use
    checks: Sequence[Check] = ()
    takes_threads: bool = True


def build_standalone(functions: Sequence[Function], cpu: Cpu, threads: int) -> bytes:
    """Returns the object file. `threads` is the default thread count, used when a caller passes 0."""
    module = _Module(cpu, threads)
    entries = [module.entry(function) for function in functions]
    declared = [f"declare void @{symbol}(ptr, i64, ptr)" for symbol in module.kernels.values()]
    start_up = Path(__file__).with_name("standalone.ll").read_text()
    main = "\n".join(
        [pool_source(cpu), start_up, check_source(cpu), *module.constants, *declared, *module.declarations, *entries]
    )
    level = f'attributes #0 = {{ "target-cpu"="{cpu.name}" "target-features"="{cpu.feature_string}"'
    kernels = [
        source.replace("@kernel(", f"@{symbol}(", 1).replace("attributes #0 = {", level, 1)
        for source, symbol in module.kernels.items()
    ]
    return build_linked([main, *kernels], baseline(cpu), [function.name for function in functions])


_Job = tuple[Launch, Sequence[Value], Value, Value]
"""A launch, with its sizes and scratch offsets, its tasks, and the bytes of scratch for each thread."""


def _sizes_of(steps: Sequence[Native]) -> Iterator[Size]:
    """The sizes in copies and blocks."""
    for step in steps:
        if isinstance(step, Copy):
            yield from step[2:]
        elif isinstance(step, Block):
            yield from (step.most, *_sizes_of(step.steps))


class _Module:
    def __init__(self, cpu: Cpu, threads: int) -> None:
        self.cpu, self.threads = cpu, threads
        self.kernels: dict[str, str] = {}  # maps a kernel's source to its symbol
        self.source = cache(partial(translate, cpu=cpu))
        self.constants: list[str] = []
        self.declarations: dict[str, None] = {}

    def constant(self, content: bytes) -> str:
        name, text = f"@constant.{len(self.constants)}", ("\\" + content.hex("\\")) * bool(content)
        self.constants.append(f'{name} = private constant [{len(content)} x i8] c"{text}", align 64')
        return name

    def entry(self, function: Function) -> str:
        entry = _Entry(self, function)
        text = entry.text()
        self.declarations |= entry.out.declarations
        return text


class _Entry:
    """One function. Each stage of its plan checks the lengths that are known by then, and allocates its memory."""

    def __init__(self, module: _Module, function: Function) -> None:
        self.module, self.function, self.plan, self.out = module, function, function.plan, Emitter()
        self.names = [f"%parameter{number}" for number in range(len(function.parameters))]
        given = list(zip(function.parameters, self.names, strict=True))
        self.size = NativeSizes(self.out, {dim: name for dim, name in given if isinstance(dim, Dim)})
        self.places = {slot: name for slot, name in given if isinstance(slot, str)}
        self.places |= {name: module.constant(table.tobytes()) for name, table in self.plan.constants.items()}
        self.threads, self.checked = Value(I64, "%threads"), set[Size]()

    def text(self) -> str:
        out, plan, size, parameters = self.out, self.plan, self.size, self.function.parameters
        signatures, stages = [launch.signature for launch in plan.launches], range(len(plan.counts) + 1)
        words = max((len(each.buffers) + len(each.sizes) + len(each.scratch) for each in signatures), default=1)
        out.do(f"%arguments = alloca i64, i64 {words}")
        out.do("%status = alloca i32")
        for stage in stages:
            out.do(f"%memory{stage} = alloca ptr")
            out.do(f"store ptr null, ptr %memory{stage}")
        self.leave_if(out.value(BOOL, f"xor i1 {out.named('call i1 @start()')}, 1"), Status.UNSUPPORTED_CPU)
        asked = "i32 %asked" if self.function.takes_threads else "i32 1"
        wanted = out.named(f"select i1 {out.named(f'icmp sgt {asked}, 0')}, {asked}, i32 {self.module.threads}")
        out.do(f"%threads = call i64 @llvm.umin.i64(i64 {out.named(f'zext i32 {wanted} to i64')}, i64 {MAX_THREADS})")
        for dim in (each for each in parameters if isinstance(each, Dim)):
            self.leave_if(size.compare("slt", size(dim), dim.min), Status.BAD_LENGTH)
            self.leave_if(size.compare("sgt", size(dim), MAX_LENGTH if dim.max is None else dim.max), Status.BAD_LENGTH)

        steps, stage = list[Native](), 0
        for step in plan.steps:
            match step:
                case Launch() | Copy() | Block():
                    steps.append(step)
                case BindCount(dim, slot):
                    self.stage(stage, steps)
                    length = size(next(each for each in plan.temporaries if each.name == slot).shape[0] - 1)
                    last = out.named(f"getelementptr i64, ptr {self.places[slot]}, {length}")
                    size.known[dim], steps, stage = out.value(I64, f"load i64, ptr {last}"), [], stage + 1
                case Choose() | Nested():
                    raise AssertionError("it needs the runner")
                case _:
                    assert_never(step)
        self.stage(stage, steps)
        for each, name in zip(parameters, self.names, strict=True):
            if isinstance(each, Reported):
                for axis, extent in enumerate(each.sizes):
                    out.do(f"store {size(extent)}, ptr {out.named(f'getelementptr i64, ptr {name}, i64 {axis}')}")
        self.leave_if(size.overflowed, Status.BAD_LENGTH)
        if plan.checks_indices:
            fault = out.value(I64, f"load i64, ptr {self.places[FAULT.name]}")
            self.leave_if(size.compare("ne", fault, 0), Status.INDEX_OUT_OF_RANGE)
        out.do(f"store i32 {Status.OK}, ptr %status")
        out.do("br label %leave")
        out.label("leave")
        for stage in stages:
            out.do(f"call void @free(ptr {out.named(f'load ptr, ptr %memory{stage}')})")
        out.do(f"ret i32 {out.named('load i32, ptr %status')}")
        kinds = ("i64" if isinstance(each, Dim) else "ptr" for each in parameters)
        signature = ", ".join([*map("{} {}".format, kinds, self.names), *[asked] * self.function.takes_threads])
        return "\n".join([f"define i32 @{self.function.name}({signature}) nounwind {{", *out.lines, "}"])

    def leave_if(self, condition: Value, status: Status) -> None:
        self.out.do(f"store i32 {status}, ptr %status")
        self.out.do(f"br {condition}, label %leave, label %{(label := self.out.fresh('go'))}")
        self.out.label(label)

    def lay_out(self, sizes: Iterable[Size]) -> list[Value]:
        """A cache-line-aligned offset for each size in bytes, then the total."""
        rounded = (self.size(-(-nbytes // ALIGNMENT) * ALIGNMENT) for nbytes in sizes)
        return list(accumulate(rounded, self.size.add, initial=constant(I64, 0)))

    def stage(self, number: int, steps: Sequence[Native]) -> None:
        out, plan, size, zero = self.out, self.plan, self.size, constant(I64, 0)
        later = {count.dim for count in plan.counts[number:]}
        for check in self.function.checks:
            if not check.needs_any(later) and check.margin not in self.checked:
                self.checked.add(check.margin)
                is_broken = size.compare("slt", size(check.margin), 0)
                self.leave_if(size.overflowed, Status.BAD_LENGTH)
                self.leave_if(is_broken, Status.INDEX_OUT_OF_RANGE if check.is_index else Status.BAD_LENGTH)
        used = {name for step in steps for name in step.slots} - self.places.keys()
        own: list[Slot] = [slot for slot in (*plan.written, *plan.temporaries, *plan.tables) if slot.name in used]
        *offsets, scratch_at = self.lay_out(slot.nbytes for slot in own)
        jobs, widest = list[_Job](), zero
        for extent in _sizes_of(steps):  # a size that is first evaluated in a block would not be known after it
            size(extent)
        for launch in launches_of(steps):
            signature, runs = launch.signature, size.compare("sgt", size(launch.when), 0)
            *starts, stride = self.lay_out(nbytes for nbytes, _ in signature.scratch)
            numbers, tasks = [*(size(each.size) for each in signature.sizes), *starts], size(signature.grid[0][0])
            jobs.append((launch, numbers, size.select(runs, tasks, zero), stride))
            widest = size.extreme("max", widest, size.select(runs, stride, zero))
        nbytes = size.add(size.multiply(self.threads, widest), scratch_at)
        self.leave_if(size.overflowed, Status.BAD_LENGTH)
        error = out.value(I32, f"call i32 @posix_memalign(ptr %memory{number}, i64 64, {nbytes})")
        self.leave_if(size.compare("ne", error, 0), Status.OUT_OF_MEMORY)
        workspace = out.named(f"load ptr, ptr %memory{number}")
        for slot, offset in zip(own, offsets, strict=True):
            self.places[slot.name] = out.named(f"getelementptr i8, ptr {workspace}, {offset}")
        if FAULT in own:
            out.do(f"store i64 0, ptr {self.places[FAULT.name]}")
        scratch = out.named(f"getelementptr i8, ptr {workspace}, {scratch_at}")
        self.run(steps, iter(jobs), scratch, zero)

    def run(self, steps: Sequence[Native], jobs: Iterator[_Job], scratch: str, iteration: Value) -> None:
        """`jobs` has one for each launch, in order."""
        out, size = self.out, self.size
        for step in steps:
            match step:
                case Launch():
                    self.launch(*next(jobs), scratch)
                case Copy(source, target, nbytes, source_step, target_step):
                    to, origin = (
                        out.named(f"getelementptr i8, ptr {self.places[name]}, {out.binary('mul', size(n), iteration)}")
                        for name, n in ((target, target_step), (source, source_step))
                    )
                    out.declarations["declare ptr @memcpy(ptr, ptr, i64)"] = None
                    out.named(f"call ptr @memcpy(ptr {to}, ptr {origin}, {size(nbytes)})")
                case Block():
                    self.repeat(step, jobs, scratch)
                case _:
                    assert_never(step)

    def repeat(self, block: Block, jobs: Iterator[_Job], scratch: str) -> None:
        out, size = self.out, self.size
        start, count, test, body, again, done = map(out.fresh, ("start", "count", "test", "body", "again", "done"))
        out.do(f"br label %{start}")
        out.label(start)
        out.do(f"br label %{count}")
        out.label(count)
        iteration = out.value(I64, f"phi i64 [ 0, %{start} ], [ %{again}.next, %{again} ]")
        out.do(f"br {size.compare('slt', iteration, size(block.most))}, label %{test}, label %{done}")
        out.label(test)
        goes_on = constant(BOOL, 1)
        if block.flag:
            goes_on = size.compare(
                "ne" if block.wanted else "eq", out.value(U8, f"load i8, ptr {self.places[block.flag]}"), 0
            )
        out.do(f"br {goes_on}, label %{body}, label %{done}")
        out.label(body)
        self.run(block.steps, jobs, scratch, iteration)
        out.do(f"br label %{again}")
        out.label(again)
        out.do(f"%{again}.next = add {iteration}, 1")
        out.do(f"br label %{count}")
        out.label(done)

    def launch(self, launch: Launch, numbers: Sequence[Value], tasks: Value, stride: Value, scratch: str) -> None:
        out, module = self.out, self.module
        for position, argument in enumerate([*(f"ptr {self.places[name]}" for name in launch.slots), *numbers]):
            out.do(f"store {argument}, ptr {out.named(f'getelementptr i64, ptr %arguments, i64 {position}')}")
        symbol = module.kernels.setdefault(module.source(launch.kernel), f"kernel.{len(module.kernels)}")
        threads, job = self.size.extreme("min", self.threads, tasks), "poison"
        for position, field in enumerate(
            (f"ptr @{symbol}", "ptr %arguments", tasks, threads, f"ptr {scratch}", stride)
        ):
            job = out.named(f"insertvalue %job {job}, {field}, {position}")
        out.do(f"call void @run_tasks(%job {job})")
