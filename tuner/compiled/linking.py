"""Links a program's kernels into one plan, so that a run is one native call."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.backends.runtime.linker import Part, link
from tuner.compiled.kernel import Kernel
from tuner.passes.program import Program
from tuner.templates.scheduling.algorithm import Packing


def with_packed_weights(program: Program, kernels: Sequence[Kernel]) -> Program:
    """The program with its weights packed as each kernel's algorithm needs. Weights that no step reads are dropped."""
    constants, steps, packed = dict(program.constants), [], dict[tuple[int, Packing], int]()
    for step, kernel in zip(program.steps, kernels, strict=False):
        reads = list(step.reads)
        for position, packing in kernel.packings.items():
            if (key := (reads[position], packing)) not in packed:
                packed[key] = program.value_count + len(packed)
                constants[packed[key]] = packing.pack(constants[reads[position]])
            reads[position] = packed[key]
        steps.append(step._replace(reads=tuple(reads)))
    needed = {*(n for step in steps for n in step.reads), *(program.rest.reads if program.rest else ())}
    return replace(program, steps=tuple(steps), constants={n: array for n, array in constants.items() if n in needed})


def parts_of(program: Program, kernels: Sequence[Kernel]) -> list[Part]:
    """One part to link for each step. The kernels of the program's open part are left out."""
    return [Part(kernel.plan, step.reads, step.writes) for step, kernel in zip(program.steps, kernels, strict=False)]


def linked(program: Program, kernels: Sequence[Kernel]) -> Part:
    """The steps as one plan, which reads the arguments, and writes the results and the inputs of the open part."""
    parts = parts_of(program, kernels)
    kept = {*dict(program.results), *(program.rest.reads if program.rest else ())}
    inputs = tuple(sorted({n for part in parts for n in part.reads if n < len(program.arguments)}))
    outputs = tuple(n for part in parts for n in part.writes if n in kept)
    if len(parts) == 1 and parts[0].reads == inputs:
        return parts[0]
    return Part(link(parts, inputs, outputs, program.constants), inputs, outputs)
