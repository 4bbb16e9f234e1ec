"""Links a program's kernels into one plan, so that a run is one native call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tuner.backends.runtime.linker import Part, link
from tuner.compiled.kernel import Kernel
from tuner.passes.program import Program
from tuner.templates.scheduling.algorithm import Packing


def with_packed_weights(program: Program, kernels: Sequence[Kernel]) -> Program:
    """The program with its weights packed for its kernels' algorithms. It takes over the given program's constants.

    Each weight is dropped as soon as its last reader has packed it, so that a model is never in memory twice.
    """
    constants, steps, packed = program.constants, [], dict[tuple[int, Packing], int]()
    readers = Counter(number for step in program.steps for number in step.reads)
    first_unused = program.value_count
    for step, kernel in zip(program.steps, kernels, strict=True):
        reads = list(step.reads)
        for position, packing in kernel.packings.items():
            if (key := (weights := reads[position], packing)) not in packed:
                packed[key] = first_unused + len(packed)
                constants[packed[key]] = packing.pack(constants[weights])
            reads[position] = packed[key]
            readers[weights] -= 1
            if not readers[weights]:
                del constants[weights]
        steps.append(step._replace(reads=tuple(reads)))
    return replace(program, steps=tuple(steps))


def parts_of(program: Program, kernels: Sequence[Kernel]) -> list[Part]:
    """One part to link for each step."""
    return [Part(kernel.plan, step.reads, step.writes) for step, kernel in zip(program.steps, kernels, strict=True)]


def linked(program: Program, kernels: Sequence[Kernel]) -> Part:
    """The steps as one plan, which reads the arguments, and writes the results."""
    parts = parts_of(program, kernels)
    kept = dict(program.results)
    inputs = tuple(sorted({n for part in parts for n in part.reads if n < len(program.arguments)}))
    outputs = tuple(n for part in parts for n in part.writes if n in kept)
    if len(parts) == 1 and parts[0].reads == inputs:
        return parts[0]
    return Part(link(parts, inputs, outputs, program.constants, program.typical[0].lengths), inputs, outputs)
