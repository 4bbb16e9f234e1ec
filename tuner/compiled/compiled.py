"""A compiled program, and the checks on what it is called with."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.backends.runtime.device import Array, Backend, GroupLimitError
from tuner.backends.runtime.linker import Part
from tuner.backends.runtime.memory import HOST, Memory, is_on_device
from tuner.backends.runtime.plan import BindCount, Launch, Shape, Slot
from tuner.backends.runtime.runner import KEPT_SIZES, Given, Runner
from tuner.backends.targets import Target, backend_for
from tuner.compiled.argument_writes import call_and_write
from tuner.compiled.arguments import check_array, checked_argument, checked_out
from tuner.compiled.direct import Direct, direct_call
from tuner.compiled.explanation import explain
from tuner.compiled.group_limits import within_group_limits
from tuner.compiled.kernel import Kernel, is_crop
from tuner.compiled.linking import linked
from tuner.errors import ArgumentError, ArgumentTypeError, DeviceError
from tuner.graph.spec import NUMBERS, Spec
from tuner.passes.program import Program

if TYPE_CHECKING:
    from tuner.compiled.profiles import Profile


class Compiled:
    """What `tuner.compile` returns. Threads may share one, and it can be pickled for other processes."""

    def __init__(self, program: Program, kernels: Sequence[Kernel], target: Target) -> None:
        """`kernels` has one for each step of the program. Weights are already packed."""
        self._target, backend = target, backend_for(target)
        try:
            self._start(program, kernels, backend, linked(program, kernels))
        except GroupLimitError:
            kernels = within_group_limits(kernels, target)
            self._start(program, kernels, backend, linked(program, kernels))

    def _start(
        self, program: Program, kernels: Sequence[Any], backend: Backend, part: Part, runner: Runner | None = None
    ) -> None:
        self.kernels = tuple(kernels)
        self._program, self._backend, self._part = program, backend, part
        # There is no runner if it was built for another machine.
        self._runner = None if backend.refusal else runner or Runner(backend, part.plan, checks=program.checks)
        self._is_direct = not (backend.refusal or program.narrowed or program.pinned or program.writes) and all(
            spec.dtype in NUMBERS for spec in (*program.arguments, *(spec for _, spec in program.results))
        )
        self._by_shapes: dict[tuple[Shape, ...], Direct] = {}
        self._direct: Direct | None = None
        if self._is_direct and not (program.open_axes or part.plan.choices):
            self._direct = self._direct_for(())

    @property
    def _where(self) -> str:
        return str(self._backend.device)

    def _direct_for(self, given: Given) -> Direct:
        assert self._runner
        return direct_call(self._program, self._part, self._runner, self._backend, given)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._program, self.kernels, self._target)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Returns an array, or a tuple of them. `out`, an array or a tuple likewise, receives the result.

        An argument that the function writes to is written to. On OpenCL, given any `pyopencl.array.Array`, it runs on
        the first one's queue and leaves its results there.
        """
        # With open lengths, the latest call's shapes are tried first.
        result = direct(arrays, out) if (direct := self._direct) else None
        if result is None and (other := self._direct_by_shapes(arrays)) and other is not direct:
            self._direct, result = other, other(arrays, out)
        if result is not None:
            return result
        if self._program.writes:
            return call_and_write(self._pure, self._program, self._backend, arrays, out)
        return self._call_checked(arrays, out)

    @cached_property
    def _pure(self) -> "Compiled":
        """The program without its writes to arguments. It returns their new values after its other results."""
        pure = object.__new__(Compiled)
        pure._start(replace(self._program, writes=None), self.kernels, self._backend, self._part, self._runner)
        return pure

    def _direct_by_shapes(self, arrays: Sequence[Any]) -> Direct | None:
        shapes: Any = tuple([x.shape if type(x) is np.ndarray or is_on_device(x) else None for x in arrays])
        if (direct := self._by_shapes.get(shapes)) or not (self._is_direct and self._has_fixed_lengths(shapes)):
            return direct
        if len(self._by_shapes) >= KEPT_SIZES:
            self._by_shapes = {}
        direct = self._by_shapes[shapes] = self._direct_for(self._program.lengths_of(shapes))
        return direct

    def _has_fixed_lengths(self, shapes: Sequence[Any]) -> bool:
        specs = self._program.arguments
        return len(shapes) == len(specs) and None not in shapes and all(map(Spec.takes, specs, shapes))

    def _accepts(self, shapes: Sequence[Shape]) -> bool:
        """Whether a call with these shapes passes the checks on its lengths."""
        return self._has_fixed_lengths(shapes) and self._checked_lengths(shapes) is not None

    def _checked_lengths(self, shapes: Sequence[Shape], free: Given = ()) -> Given | None:
        """The lengths of a call with these shapes, or None if they fail its checks. `free` has other lengths."""
        try:
            given = self._program.lengths_of(shapes) + free
            if self._runner:
                self._runner.bound(given)
        except ArgumentError:
            return None
        return given

    def _bound_to(self, shapes: Sequence[Shape], free: Given) -> Callable[..., Any] | None:
        """The program for arrays of these shapes, or None if they fail its checks."""
        if (given := self._checked_lengths(shapes, free)) is None:
            return None
        direct = self._direct_for(given) if self._is_direct else None

        def call(*arrays: Any) -> Any:
            result = direct(arrays, None) if direct else None
            return self._call_checked(arrays, None, free) if result is None else result

        return call

    @property
    def inputs(self) -> dict[str, Spec]:
        """Each input's spec, in order, by its name in the model or the name of its parameter."""
        return dict(zip(self._program.names, self._program.arguments, strict=True))

    @property
    def outputs(self) -> dict[str, Spec]:
        """Each result's spec, in order, by its name in the model. A function's are "output 0" and so on."""
        return dict(zip(self._result_names, (spec for _, spec in self._program.results), strict=False))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A call that takes the arrays of `inputs` by name, and returns those of `outputs` by name."""
        return self._by_name(feed, self)

    def _by_name(self, feed: Mapping[str, Any], call: Callable[..., Any]) -> dict[str, Any]:
        names = self._program.names
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"feed is a {type(feed).__name__}; pass a dict with the keys {list(names)}")
        if feed.keys() != set(names):
            faults = [f"lacks {name!r}" for name in names if name not in feed]
            faults += [f"has {name!r}, which is no input" for name in feed if name not in names]
            raise ArgumentError(f"feed {' and '.join(faults)}; pass a dict with the keys {list(names)}")
        results = call(*(feed[name] for name in names))
        arrays = results if isinstance(results, tuple) else [results] * (results is not None)
        return dict(zip(self._result_names, arrays, strict=True))

    @cached_property
    def _result_names(self) -> Sequence[str]:
        program = self._program
        count = program.writes.returned if program.writes else len(program.results)
        return program.result_names or [f"output {n}" for n in range(count)]

    def explain(self) -> str:
        """A summary, the kernels' shares of the time, then each one's operators, config and that config's origin."""
        return explain(self.kernels, self._part.plan.temporaries, self._where)

    def profile(self, *arrays: Any) -> "Profile":
        """Times each kernel in real runs on these arrays, for about a second. The result prints as a table."""
        from tuner.compiled.profiles import profiled

        if any(launch.owner < 0 for launch in self._part.plan.launches) and len(self.kernels) > 1:
            raise ArgumentError("release 0.1.0 saved this program without what a profile needs; save it again")
        given = [x.get() if is_on_device(x) else np.ascontiguousarray(x) if _is_view(x) else x for x in arrays]
        self._call_checked(given, None)
        timed, clock = copy.copy(self), np.zeros(len(self.kernels), np.int64)
        timed._runner = Runner(self._backend, self._part.plan, checks=self._program.checks, clock=clock)
        return profiled(
            lambda: timed._call_checked(given, None), clock, self.kernels, self._program, given, self._backend
        )

    def __copy__(self) -> "Compiled":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes its code and constants as one file, for `tuner.load`."""
        from tuner.compiled.archive import zipped
        from tuner.compiled.saving import as_path, write_whole

        write_whole(as_path(path), zipped(self._members()))

    def _members(self) -> dict[str, bytes | Array]:
        from tuner.compiled.saving import members_of

        return members_of(self._program, self.kernels, self._part, self._backend)

    def _takes(self, arrays: Sequence[Array]) -> bool:
        """Whether it was compiled for these arrays' shapes, and for the values of those that are pinned."""
        return [x.shape for x in arrays] == [spec.shape for spec in self._program.arguments] and self._has_values(
            arrays
        )

    def _has_values(self, arrays: Sequence[Array]) -> bool:
        return all(np.array_equal(arrays[number], value) for number, value in self._program.pinned.items())

    def _call_checked(self, arrays: Sequence[Any], out: Any, free: Given = ()) -> Any:
        program = self._program
        if self._runner is None:
            raise DeviceError(f"{self._backend.refusal}; it can be saved for another machine, but not called here")
        if len(arrays) != len(program.arguments):
            wanted = ", ".join(f"{name} {spec}" for name, spec in zip(program.names, program.arguments, strict=True))
            raise ArgumentTypeError(f"{len(arrays)} arrays were given; pass {len(program.arguments)}: {wanted}")
        program.check_images(arrays)
        given = [*arrays, *(out if isinstance(out, tuple | list) else [out])]
        memory = self._backend.memory(given, bool(self._part.plan.waits))
        with memory:
            return self._call_in(memory, arrays, out, free)

    def _call_in(self, memory: Memory, arrays: Sequence[Any], out: Any, free: Given = ()) -> Any:
        program = self._program
        inputs = [
            checked_argument(*each, memory) for each in zip(arrays, program.arguments, program.names, strict=True)
        ]
        targets = {} if out is None else self._targets(out, memory)
        apart = dict(compress(targets.items(), memory.apart([*targets.values()], inputs))) if targets else {}
        values = self._values(inputs, apart, memory, program.lengths_of([array.shape for array in inputs]) + free)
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
                check_array(target, Spec(results[number].shape, target.dtype), "out")
        # An `out` that overlaps an input is written only now that nothing more will be read.
        for number, target in targets.items():
            if target is not results[number] and not memory.any_shared([target, results[number]]):
                memory.copy(target, results[number])
        return tuple(out) if program.returns_tuple else out

    def _values(
        self, arguments: Sequence[Any], offered: Mapping[int, Any], memory: Memory, given: Given
    ) -> dict[int, Any]:
        """Runs the program on checked arrays, and returns its values by number, including the results.

        A result is written straight into the array that is offered for it, if that fits and nothing can fail later.
        """
        program, (plan, reads, writes, _), runner = self._program, self._part, self._runner
        assert runner
        program.check_values(lambda position: memory.fetch(arguments[position]))
        values = {**dict(enumerate(arguments)), **program.constants}
        stage = runner.bound(given)
        usable = {position: offered[n] for position, n in enumerate(writes) if n in offered}
        if stage.checks_indices or plan.waits or any(x.shape != stage.outputs[n].shape for n, x in usable.items()):
            usable = {}
        outputs = None
        if len(program.steps) == 1 and not program.flows and memory is HOST and any(map(is_crop, arguments)):
            outputs = self.kernels[0].on_crops([values[n] for n in program.steps[0].reads], usable, given)
        if outputs is None:
            inputs = [
                memory.fitted(values[n], Slot("", values[n].shape, slot.dtype))
                for n, slot in zip(reads, plan.inputs, strict=True)
            ]
            outputs = runner(inputs, usable, memory, given)
        return values | dict(zip(writes, outputs, strict=True))

    def _targets(self, out: Any, memory: Memory) -> dict[int, Any]:
        """Checks the arrays of `out`, and returns them keyed by the number of the value that each receives."""
        program = self._program
        if program.returns_tuple and not (isinstance(out, tuple | list) and len(out) == len(program.results)):
            raise ArgumentTypeError(f"out must be a tuple of {len(program.results)} arrays, one for each result")
        targets: dict[int, Any] = {}
        for given, (number, spec) in zip(out if program.returns_tuple else [out], program.results, strict=True):
            if number in self._counted:
                raise ArgumentError("out cannot receive a result whose length depends on the data; leave it out")
            targets[number] = checked_out(given, spec, memory)
        if len(targets) > 1 and memory.any_shared([*targets.values()]):
            raise ArgumentError("two arrays of out overlap; give each result its own")
        return targets

    @cached_property
    def _counted(self) -> set[int]:
        """The values that hold the positions of an argwhere, which the launch after a count writes."""
        plan, _, writes, _ = self._part
        pairs = [(a, b) for a, b in pairwise(plan.steps) if isinstance(a, BindCount) and isinstance(b, Launch)]
        outputs = zip(writes, plan.outputs, strict=True)
        return {
            n
            for n, slot in outputs
            for count, launch in pairs
            if count.slot in launch.slots and slot.name in launch.slots
        }


def _is_view(array: object) -> bool:
    return isinstance(array, np.ndarray) and not array.flags.c_contiguous
