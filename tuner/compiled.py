"""A compiled program, and the checks on what it is called with."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.backends.device import Array, Device
from tuner.backends.plan import OPEN
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.program import Program
from tuner.graph.spec import NUMBERS, Spec, as_array, is_python_number, number_as
from tuner.kernel import Kernel


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if seconds * scale >= 100 else 2}f} {unit}"


class Compiled:
    """What `tuner.compile` returns. Threads may share one, and it can be pickled for other processes."""

    def __init__(self, program: Program, kernels: Sequence[Kernel], device: Device) -> None:
        self.kernels = tuple(kernels)
        self._program = program
        self._device = device
        # A call of one kernel on clean arrays goes straight to the native entry, which checks them itself.
        self._allocate: Callable[[], Array] | None = None
        self._constants = tuple(array.view(array.dtype.name) for array in program.constants.values())
        if (
            len(kernels) == 1
            and not (program.returns_tuple or program.narrowed)
            and program.steps[0].reads == (*range(len(program.arguments)), *program.constants)
            and all(spec.dtype in NUMBERS for spec in program.arguments)
            and program.results[0][1] in NUMBERS
            and OPEN not in kernels[0].workload.output.shape
        ):
            self._allocate, self._run = kernels[0].runner.allocate, kernels[0].runner.executable.run

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._program, self.kernels, self._device)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Returns an array, or a tuple of them. `out`, an array or a tuple likewise, receives the result."""
        if out is None and self._allocate:
            result = self._allocate()
            if self._run(*arrays, *self._constants, result):
                return result
            del result
        return self._call_checked(arrays, out)

    def explain(self) -> str:
        """Each kernel's schedule, where it came from, its recorded time, and why any record was passed over."""
        lines = [f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)} on {self._device}"]
        for number, kernel in enumerate(self.kernels, 1):
            recorded = "" if kernel.seconds is None else f", recorded at {format_seconds(kernel.seconds)}"
            lines += [
                f"{number}. {kernel.workload}",
                f"   {kernel.origin}{recorded}: {json.dumps(kernel.config)}",
                *(f"   {note}" for note in kernel.notes),
            ]
        return "\n".join(lines)

    def _call_checked(self, arrays: Sequence[Any], out: Any) -> Any:
        program = self._program
        if len(arrays) != len(program.arguments):
            wanted = ", ".join(f"{name} {spec}" for name, spec in zip(program.names, program.arguments, strict=True))
            raise ArgumentTypeError(f"{len(arrays)} arrays were given; pass {len(program.arguments)}: {wanted}")
        inputs = [checked_argument(*each) for each in zip(arrays, program.arguments, program.names, strict=True)]
        for position, dtype in program.narrowed:
            number_as(int(inputs[position]), dtype, program.names[position])
        targets = {} if out is None else self._targets(out)

        values = {**dict(enumerate(inputs)), **program.constants}
        last_read = {number: step for step in program.steps for number in step.reads}
        results = dict(program.results)
        for step, kernel in zip(program.steps, self.kernels, strict=True):
            target = targets.get(step.writes)
            in_place = (
                target is not None
                and kernel.workload.output.fits(target)
                and not any(np.may_share_memory(target, array) for array in inputs)
            )
            values[step.writes] = kernel([values[n] for n in step.reads], target if in_place else None)
            if in_place:
                del targets[step.writes]
            for number in step.reads:
                if last_read[number] is step and number not in results:
                    del values[number]

        # An `out` that overlaps an input is written only now that nothing more will be read.
        finished = {n: values[n] if dtype in NUMBERS else values[n].view(dtype)[..., 0] for n, dtype in results.items()}
        for number, target in targets.items():
            np.copyto(target, finished[number])
        if out is not None:
            return tuple(out) if program.returns_tuple else out
        return tuple(finished.values()) if program.returns_tuple else finished[program.results[0][0]]

    def _targets(self, out: Any) -> dict[int, Array]:
        """The arrays of `out`, checked, by the values that they receive."""
        program = self._program
        if program.returns_tuple and not (isinstance(out, tuple | list) and len(out) == len(program.results)):
            raise ArgumentTypeError(f"out must be a tuple of {len(program.results)} arrays, one for each result")
        shapes = {step.writes: step.workload.output.shape for step in program.steps}
        targets: dict[int, Array] = {}
        for given, (number, dtype) in zip(out if program.returns_tuple else [out], program.results, strict=True):
            if OPEN in shapes[number]:
                raise ArgumentError("out cannot receive a result whose length depends on the data; leave it out")
            if not hasattr(given, "__dlpack_device__"):
                raise ArgumentTypeError(f"out is a {type(given).__name__}; pass an array that can be written to")
            target = as_array(given, "out")
            _check(target, Spec(shapes[number] if dtype in NUMBERS else shapes[number][:-1], dtype), "out")
            if not target.flags.writeable:
                raise ArgumentError("out is read-only; pass an array that can be written to, or leave it out")
            if any(np.shares_memory(target, other) for other in targets.values()):
                raise ArgumentError("two arrays of out overlap; give each result its own")
            targets[number] = target
        return targets


def _check(array: Array, spec: Spec, name: str) -> None:
    mend = "or compile for it (tuner.jit does so by itself)" if name != "out" else "or leave it out"
    if array.shape != spec.shape:
        raise ArgumentError(f"{name} has shape {array.shape}; pass shape {spec.shape}, {mend}")
    if array.dtype != spec.dtype and array.dtype.newbyteorder("=") != spec.dtype:
        raise ArgumentTypeError(f"{name} has dtype {array.dtype}; pass {spec.dtype}, {mend}")


def checked_argument(value: Any, spec: Spec, name: str) -> Array:
    array = as_array(value, name)
    # Python's numbers have no dtype of their own, so they take any that is of their kind or a wider one.
    if (isinstance(value, list | tuple) or is_python_number(value)) and spec.dtype in NUMBERS:
        kinds = {"b": "biuf", "i": "iuf", "u": "iuf", "f": "f"}.get(array.dtype.kind, "")
        if spec.dtype.kind in kinds or not array.size:
            array = number_as(value, spec.dtype, name)
    _check(array, spec, name)
    if spec.dtype in NUMBERS:
        return array
    shape, words = spec.in_words()
    return np.asarray(array, spec.dtype, order="C").reshape(-1).view(words).reshape(shape)
