"""A compiled program, and the checks on what it is called with."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.backends.device import Array
from tuner.backends.targets import backend_for
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.program import Program
from tuner.graph.spec import NUMBERS, Spec, as_array, is_python_number, number_as
from tuner.kernel import Kernel
from tuner.open_sizes import OpenSizes
from tuner.pipeline import Pipeline


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if seconds * scale >= 100 else 2}f} {unit}"


class Compiled:
    """What `tuner.compile` returns. Threads may share one, and it can be pickled for other processes."""

    def __init__(self, program: Program, kernels: Sequence[Kernel], target: tuple[str, int]) -> None:
        """After a kernel for each of the program's steps come those of its open part."""
        self.kernels = tuple(kernels)
        self._program, self._target, count = program, target, len(program.steps)
        later = OpenSizes(program.rest, kernels[count:], target) if program.rest else None
        self._pipeline = pipeline = Pipeline(program, kernels[:count], later)
        if later:
            later.prepare()
        # A call on clean arrays goes straight to the native entry, which checks them itself.
        self._allocate: Callable[[], Array] | None = None
        if (
            pipeline.runner
            and not (program.returns_tuple or program.narrowed or program.pinned or pipeline.runner.plan.checks_indices)
            and (pipeline.inputs, pipeline.outputs) == (tuple(range(len(program.arguments))), (program.results[0][0],))
            and all(spec.dtype in NUMBERS for spec in (*program.arguments, program.results[0][1]))
        ):
            self._allocate, self._run = pipeline.runner.allocate, pipeline.runner.executable.run

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._program, self.kernels, self._target)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Returns an array, or a tuple of them. `out`, an array or a tuple likewise, receives the result."""
        if out is None and self._allocate:
            result = self._allocate()
            if self._run(*arrays, result):
                return result
            del result
        return self._call_checked(arrays, out)

    def explain(self) -> str:
        """Each kernel's operators and schedule, where that came from, its recorded time, and what is worth knowing."""
        lines = [f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)} on {backend_for(*self._target).device}"]
        for number, kernel in enumerate(self.kernels, 1):
            recorded = "" if kernel.seconds is None else f", recorded at {format_seconds(kernel.seconds)}"
            notes = [*kernel.notes, *dict.fromkeys(node.note for node in kernel.workload.nodes if node.note)]
            if self._program.rest and number > len(self._program.steps):
                notes.append(f"it takes any size; {self._program.rest.stand_in} stands for an open length")
            lines += [
                f"{number}. {kernel.workload}",
                f"   {kernel.origin}{recorded}: {json.dumps(kernel.config)}",
                *(f"   {note}" for note in notes),
            ]
        runner = self._pipeline.runner
        if runner and (blocks := runner.plan.temporaries):
            total = sum(block.nbytes for block in blocks)
            lines.append(
                f"Intermediate results share {len(blocks)} buffer{'s' * (len(blocks) > 1)}, of {total:,} bytes"
            )
        return "\n".join(lines)

    def _takes(self, arrays: Sequence[Array]) -> bool:
        """Whether it was compiled for their shapes, and for the values of those that set a shape."""
        program = self._program
        same_shapes = [array.shape for array in arrays] == [spec.shape for spec in program.arguments]
        return same_shapes and all(np.array_equal(arrays[number], value) for number, value in program.pinned.items())

    def _call_checked(self, arrays: Sequence[Any], out: Any) -> Any:
        program = self._program
        if len(arrays) != len(program.arguments):
            wanted = ", ".join(f"{name} {spec}" for name, spec in zip(program.names, program.arguments, strict=True))
            raise ArgumentTypeError(f"{len(arrays)} arrays were given; pass {len(program.arguments)}: {wanted}")
        inputs = [checked_argument(*each) for each in zip(arrays, program.arguments, program.names, strict=True)]
        targets = {} if out is None else self._targets(out)
        apart = {n: t for n, t in targets.items() if not any(np.may_share_memory(t, array) for array in inputs)}
        values = self._pipeline.run(inputs, apart)
        results = {n: values[n] if s.dtype in NUMBERS else values[n].view(s.dtype)[..., 0] for n, s in program.results}
        if out is None:
            return tuple(results.values()) if program.returns_tuple else results[program.results[0][0]]

        for number, target in targets.items():
            if target.shape != results[number].shape:  # an open length is known only now
                _check(target, Spec(results[number].shape, target.dtype), "out")
        # An `out` that overlaps an input is written only now that nothing more will be read.
        for number, target in targets.items():
            if not np.may_share_memory(target, results[number]):
                np.copyto(target, results[number])
        return tuple(out) if program.returns_tuple else out

    def _targets(self, out: Any) -> dict[int, Array]:
        """The arrays of `out`, checked, by the values that they receive."""
        program = self._program
        if program.returns_tuple and not (isinstance(out, tuple | list) and len(out) == len(program.results)):
            raise ArgumentTypeError(f"out must be a tuple of {len(program.results)} arrays, one for each result")
        targets: dict[int, Array] = {}
        for given, (number, spec) in zip(out if program.returns_tuple else [out], program.results, strict=True):
            if None in spec.shape and not (program.rest and number in program.rest.writes):
                raise ArgumentError("out cannot receive a result whose length depends on the data; leave it out")
            if not hasattr(given, "__dlpack_device__"):
                raise ArgumentTypeError(f"out is a {type(given).__name__}; pass an array that can be written to")
            target = as_array(given, "out")
            _check(target, spec, "out")
            if not target.flags.writeable:
                raise ArgumentError("out is read-only; pass an array that can be written to, or leave it out")
            if any(np.shares_memory(target, other) for other in targets.values()):
                raise ArgumentError("two arrays of out overlap; give each result its own")
            targets[number] = target
        return targets


def _check(array: Array, spec: Spec, name: str) -> None:
    mend = "or compile for it (tuner.jit does so by itself)" if name != "out" else "or leave it out"
    if array.shape != spec.shape and not spec.takes(array.shape):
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
    shape, words = Spec(array.shape, spec.dtype).in_words()
    return np.asarray(array, spec.dtype, order="C").reshape(-1).view(words).reshape(shape)
