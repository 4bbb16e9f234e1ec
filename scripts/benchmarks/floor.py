"""The floor of a row: kernels that read its inputs and write its output once, and compute nothing."""

from collections.abc import Callable, Iterator

import numpy as np
from peers import Path, Row

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import zeros
from tuner.backends.ir.grammar import U8, Buffer
from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.plan import Launch, Plan, Slot
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.templates.scheduling.loops import share

_LINE = 64
_LINES_A_STEP = 16


def floor_paths(row: Row, target: str) -> Iterator[Path]:
    """Reads and writes are interleaved, so they overlap. Each way of storing and of sharing out is one path."""
    inputs = [array.reshape(-1).view(np.uint8) for array in row.arrays if array.nbytes >= _LINE]
    slots = [Slot(f"x{number}", array.shape, "uint8") for number, array in enumerate(inputs)]
    output = Slot("y", (row.expected.nbytes,), "uint8")
    steps = max(1, output.nbytes // _LINE // _LINES_A_STEP)
    for tasks, streaming in ((1, False), (4 * row.threads, False), (4 * row.threads, True)):
        k = Builder("floor_kernel")
        with k.parallel(tasks) as task:
            mixed = k.variable(zeros(U8.times(_LINE)), "mixed")
            with k.loop("step", *share(k, task, tasks, steps)) as step:
                for slot in slots:
                    with k.loop("line", *share(k, step, steps, slot.nbytes // _LINE)) as line:
                        k.assign(mixed, mixed ^ k.load(Buffer(slot.name, U8), line * _LINE, _LINE))
                with k.loop("line", *share(k, step, steps, output.nbytes // _LINE)) as line:
                    k.store(Buffer(output.name, U8), line * _LINE, mixed, streaming)
        runner = Runner(backend_for(resolve(target, row.threads)), Plan(tuple(slots), (output,), (Launch(k.finish()),)))
        native, allocate = runner.bound().executable.run, allocator(output.shape, output.dtype)

        def run(native: Callable[..., bool] = native, allocate: Callable[[], np.ndarray] = allocate) -> np.ndarray:
            out = allocate()
            native(*inputs, out)
            return out

        yield Path(run)
