"""A compiled program, and the checks on what it is called with."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import compress
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array, Backend, GroupLimitError
from tuner.backends.runtime.linker import Part
from tuner.backends.runtime.memory import HOST, Memory, is_on_device
from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import Target, backend_for
from tuner.compiled.explanation import explain
from tuner.compiled.group_limits import within_group_limits
from tuner.compiled.kernel import Kernel, is_crop
from tuner.compiled.linking import linked
from tuner.compiled.open_sizes import OpenSizes
from tuner.errors import ArgumentError, ArgumentTypeError, DeviceError
from tuner.graph.spec import NUMBERS, Spec, as_array, is_python_number, number_as
from tuner.passes.program import Program
from tuner.templates.operators.workload import Shape

_KEPT_SIZES = 64


class Compiled:
    """What `tuner.compile` returns. Threads may share one, and it can be pickled for other processes."""

    def __init__(self, program: Program, kernels: Sequence[Kernel], target: Target) -> None:
        """`kernels` has one for each step of the program, then those of its open part. Weights are already packed."""
        self._target = target
        try:
            self._link(program, kernels)
        except GroupLimitError:
            self._link(program, within_group_limits(kernels, len(program.steps), target))

    def _link(self, program: Program, kernels: Sequence[Kernel]) -> None:
        self._start(program, kernels, backend_for(self._target), linked(program, kernels))
        if program.rest and self._runner:
            sizes = OpenSizes(program.rest, kernels[len(program.steps) :], self._target)
            self._rest_for = lru_cache(_KEPT_SIZES)(partial(_rest_for, sizes, self._target))
            sizes.prepare()

    def _start(self, program: Program, kernels: Sequence[Any], backend: Backend, part: Part) -> None:
        self.kernels = tuple(kernels)
        self._program, self._backend, self._part, self._where = program, backend, part, str(backend.device)
        self._runner = None if backend.refusal else Runner(backend, part.plan)  # None if built for another machine
        # Fast path: a call on plain arrays goes straight to the native entry point, which checks them itself.
        self._allocate: Callable[[], Array] | None = None
        self._allocate_each: list[Callable[[], Array]] = []
        if (
            self._runner
            and (executable := self._runner.executable)
            and backend.shares_host_memory
            and not (program.rest or program.narrowed or program.pinned)
            and tuple(part.reads) == tuple(range(len(program.arguments)))
            and all(spec.dtype in NUMBERS for spec in (*program.arguments, *(spec for _, spec in program.results)))
        ):
            self._run, allocators = executable.run, [allocator(slot.shape, slot.dtype) for slot in part.plan.outputs]
            if program.returns_tuple:
                positions = {number: position for position, number in enumerate(part.writes)}
                self._allocate_each, self._order = allocators, [positions[number] for number, _ in program.results]
            else:
                (self._allocate,) = allocators

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._program, self.kernels, self._target)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Returns an array, or a tuple of them. `out`, an array or a tuple likewise, receives the result.

        On OpenCL, given any `pyopencl.array.Array`, it runs on the first one's queue and leaves its results there.
        """
        if out is None and self._allocate:
            result = self._allocate()
            if self._run(*arrays, result):
                return result
            del result
        elif out is None and self._allocate_each:
            results = [allocate() for allocate in self._allocate_each]
            if self._run(*arrays, *results):
                return tuple(map(results.__getitem__, self._order))
            del results
        return self._call_checked(arrays, out)

    @property
    def inputs(self) -> dict[str, Spec]:
        """Each input's spec, in order, by its name in the model or the name of its parameter."""
        return dict(zip(self._program.names, self._program.arguments, strict=True))

    @property
    def outputs(self) -> dict[str, Spec]:
        """Each result's spec, in order, by its name in the model. A function's are "output 0" and so on."""
        return dict(zip(self._result_names, (spec for _, spec in self._program.results), strict=True))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A call that takes the arrays of `inputs` by name, and returns those of `outputs` by name."""
        names = self._program.names
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"feed is a {type(feed).__name__}; pass a dict with the keys {list(names)}")
        if feed.keys() != set(names):
            faults = [f"lacks {name!r}" for name in names if name not in feed]
            faults += [f"has {name!r}, which is no input" for name in feed if name not in names]
            raise ArgumentError(f"feed {' and '.join(faults)}; pass a dict with the keys {list(names)}")
        results = self(*(feed[name] for name in names))
        return dict(zip(self._result_names, results if self._program.returns_tuple else [results], strict=True))

    @cached_property
    def _result_names(self) -> Sequence[str]:
        return self._program.result_names or [f"output {n}" for n in range(len(self._program.results))]

    def explain(self) -> str:
        """Lists each kernel's operators, its schedule and that schedule's origin, then each one's share of the time."""
        return explain(self._program, self.kernels, self._part.plan.temporaries, self._where)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes its code and constants as one file, for `tuner.load`."""
        from tuner.compiled.archive import zipped
        from tuner.compiled.saving import as_path, write_whole

        write_whole(as_path(path), zipped(self._members()))

    def _members(self) -> dict[str, bytes | Array]:
        from tuner.compiled.saving import members_of

        return members_of(self._program, self.kernels, self._part, self._backend)

    def _takes(self, arrays: Sequence[Array]) -> bool:
        """Whether it was compiled for these arrays' shapes, and for the values of the arrays that set a shape."""
        program = self._program
        same_shapes = [array.shape for array in arrays] == [spec.shape for spec in program.arguments]
        return same_shapes and all(np.array_equal(arrays[number], value) for number, value in program.pinned.items())

    def _call_checked(self, arrays: Sequence[Any], out: Any) -> Any:
        program = self._program
        if self._runner is None:
            raise DeviceError(f"{self._backend.refusal}; it can be saved for another machine, but not called here")
        if len(arrays) != len(program.arguments):
            wanted = ", ".join(f"{name} {spec}" for name, spec in zip(program.names, program.arguments, strict=True))
            raise ArgumentTypeError(f"{len(arrays)} arrays were given; pass {len(program.arguments)}: {wanted}")
        program.check_images(arrays)
        given = [*arrays, *(out if isinstance(out, tuple | list) else [out])]
        memory = self._backend.memory(given, bool(program.rest) or self._part.plan.binds_counts)
        with memory:
            return self._call_in(memory, arrays, out)

    def _call_in(self, memory: Memory, arrays: Sequence[Any], out: Any) -> Any:
        program = self._program
        inputs = [
            checked_argument(*each, memory) for each in zip(arrays, program.arguments, program.names, strict=True)
        ]
        targets = {} if out is None else self._targets(out, memory)
        apart = dict(compress(targets.items(), memory.apart([*targets.values()], inputs))) if targets else {}
        values = self._values(inputs, apart, memory)
        results = {
            n: values[n] if spec.dtype in NUMBERS else memory.viewed(values[n], values[n].shape[:-1], spec.dtype)
            for n, spec in program.results
        }
        if out is None:
            stays = memory is HOST or any(map(is_on_device, arrays))
            returned = tuple(results.values() if stays else map(memory.fetch, results.values()))
            return returned if program.returns_tuple else returned[0]

        for number, target in targets.items():
            if target.shape != results[number].shape:  # an open length is known only now
                _check(target, Spec(results[number].shape, target.dtype), "out")
        # An `out` that overlaps an input is written only now that nothing more will be read.
        for number, target in targets.items():
            if target is not results[number] and not memory.any_shared([target, results[number]]):
                memory.copy(target, results[number])
        return tuple(out) if program.returns_tuple else out

    def _values(self, arguments: Sequence[Any], offered: Mapping[int, Any], memory: Memory) -> dict[int, Any]:
        """Runs the program on checked arrays, and returns its values by number, including the results.

        A result is written straight into the array that is offered for it, if that fits and nothing can fail later.
        """
        program, (plan, reads, writes), runner = self._program, self._part, self._runner
        assert runner
        program.check_values(lambda position: memory.fetch(arguments[position]))
        values = {**dict(enumerate(arguments)), **program.constants}
        may_fail = program.rest or plan.checks_indices or plan.binds_counts
        usable = (
            {}
            if may_fail or not offered
            else {position: offered[n] for position, n in enumerate(writes) if n in offered}
        )
        outputs = None
        if len(program.steps) == 1 and memory is HOST and any(map(is_crop, arguments)):
            outputs = self.kernels[0].on_crops([values[n] for n in program.steps[0].reads], usable)
        if outputs is None:
            inputs = [memory.fitted(values[n], slot) for n, slot in zip(reads, plan.inputs, strict=True)]
            outputs = runner(inputs, usable, memory)
        values.update(zip(writes, outputs, strict=True))
        if program.rest:
            given = [values[number] for number in program.rest.reads]
            rest = self._rest_for(program.rest.shapes_of(given))
            theirs = dict(zip(program.rest.writes, dict(rest._program.results), strict=True))
            done = rest._values(given, {theirs[n]: array for n, array in offered.items() if n in theirs}, memory)
            values |= {number: done[their] for number, their in theirs.items()}
        return values

    def _targets(self, out: Any, memory: Memory) -> dict[int, Any]:
        """Checks the arrays of `out`, and returns them keyed by the number of the value that each receives."""
        program = self._program
        if program.returns_tuple and not (isinstance(out, tuple | list) and len(out) == len(program.results)):
            raise ArgumentTypeError(f"out must be a tuple of {len(program.results)} arrays, one for each result")
        targets: dict[int, Any] = {}
        sized_later = set(program.rest.writes if program.rest else ())
        for given, (number, spec) in zip(out if program.returns_tuple else [out], program.results, strict=True):
            if None in spec.shape and number not in sized_later:
                raise ArgumentError("out cannot receive a result whose length depends on the data; leave it out")
            if memory is not HOST and is_on_device(given):
                target = _on_device(given, spec, "out", memory)
            elif hasattr(given, "__dlpack_device__") or is_on_device(given):
                _check(target := as_array(given, "out"), spec, "out")
                if not target.flags.writeable:
                    raise ArgumentError("out is read-only; pass an array that can be written to, or leave it out")
            else:
                raise ArgumentTypeError(f"out is a {type(given).__name__}; pass an array that can be written to")
            targets[number] = target
        if len(targets) > 1 and memory.any_shared([*targets.values()]):
            raise ArgumentError("two arrays of out overlap; give each result its own")
        return targets


def _rest_for(sizes: OpenSizes, target: Target, shapes: tuple[Shape, ...]) -> Compiled:
    """Plans a program's open part for inputs of these shapes."""
    (program, kernels), rest = sizes.planned(shapes), Compiled.__new__(Compiled)
    rest._start(program, kernels, backend_for(target), linked(program, kernels))
    if program.rest:
        rest._rest_for = lru_cache(_KEPT_SIZES)(partial(_rest_for, sizes.after(program.rest), target))
    return rest


def _check(array: Array, spec: Spec, name: str) -> None:
    advice = "or compile for it (tuner.jit does so by itself)" if name != "out" else "or leave it out"
    if array.shape != spec.shape and not spec.takes(array.shape):
        raise ArgumentError(f"{name} has shape {array.shape}; pass shape {spec.shape}, {advice}")
    if array.dtype != spec.dtype and array.dtype.newbyteorder("=") != spec.dtype:
        raise ArgumentTypeError(f"{name} has dtype {array.dtype}; pass {spec.dtype}, {advice}")


def _on_device(array: Any, spec: Spec, name: str, memory: Memory) -> Any:
    if (array.size and not array.flags.c_contiguous) or not array.dtype.isnative:
        raise ArgumentError(f"{name} is a device array that is not contiguous; slice or transpose it in the program")
    if array.dtype == np.int8 and spec.dtype == np.bool_:  # what pyopencl's comparisons give
        array = memory.viewed(array, array.shape, spec.dtype)
    _check(array, spec, name)
    return array


def checked_argument(value: Any, spec: Spec, name: str, memory: Memory = HOST) -> Any:
    if memory is not HOST and is_on_device(value):
        array = _on_device(value, spec, name, memory)
    else:
        array = as_array(value, name)
        # Python numbers have no dtype of their own, so they convert to any dtype of their kind or of a wider kind.
        if (isinstance(value, list | tuple) or is_python_number(value)) and spec.dtype in NUMBERS:
            kinds = {"b": "biuf", "i": "iuf", "u": "iuf", "f": "f"}.get(array.dtype.kind, "")
            if spec.dtype.kind in kinds or not array.size:
                array = number_as(value, spec.dtype, name)
        _check(array, spec, name)
        if spec.dtype not in NUMBERS:
            array = np.asarray(array, spec.dtype)
    return array if spec.dtype in NUMBERS else memory.viewed(array, *Spec(array.shape, spec.dtype).storage_layout())
