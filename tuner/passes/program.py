"""A program that has been lowered for a device: the workloads to run, in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import MAX_LENGTH, Dim, Size, Symbolic
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Check, Found, Repeat, Shape, Slot
from tuner.backends.runtime.runner import Given
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.dims import describe_range
from tuner.graph.graph import ArgumentWrites
from tuner.graph.spec import Spec, image_mode, number_as
from tuner.passes.steps import Step
from tuner.passes.typical import Typical
from tuner.templates.fusion.output_map import can_fuse_epilogue
from tuner.templates.operators.workload import Workload


class Scope(NamedTuple):
    """The body of a loop or a branch."""

    order: tuple["int | Flow", ...]  # see `Program.order`
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    checks: tuple[Check, ...]


class Flow(NamedTuple):
    """A loop or a branch; see `Nested`. Each value that it reads or writes comes with its slot."""

    bodies: tuple[Scope, ...]
    repeat: Repeat | None
    found: tuple[Found, ...]
    reads: tuple[tuple[int, Slot], ...]
    writes: tuple[tuple[int, Slot], ...]


def _flows(order: Iterable[int | Flow]) -> Iterator[Flow]:
    for each in order:
        if isinstance(each, Flow):
            yield from (each, *(inner for body in each.bodies for inner in _flows(body.order)))


@dataclass(frozen=True)
class Program:
    """A lowered program. Its values are numbered, and the arguments come first."""

    arguments: tuple[Spec, ...]
    names: tuple[str, ...]  # of the arguments, for messages
    constants: dict[int, Array]
    steps: tuple[Step, ...]
    results: tuple[tuple[int, Spec], ...]
    returns_tuple: bool
    narrowed: tuple[tuple[int, np.dtype[Any]], ...]  # integer arguments, and dtypes that they must fit in
    pinned: Mapping[int, Array]  # arguments that shapes were taken from, so that they must keep these values
    checks: tuple[Check, ...] = ()
    typical: tuple[Typical, ...] = ()
    refused_modes: Mapping[int, frozenset[str]] = field(default_factory=dict)  # Pillow image modes, by argument
    result_names: tuple[str, ...] = ()  # only a model has them
    writes: ArgumentWrites | None = None
    order: tuple[int | Flow, ...] = ()  # what runs: positions in `steps`, which holds those of bodies too, and flows

    @cached_property
    def flows(self) -> tuple[Flow, ...]:
        """All loops and branches, at any depth."""
        return tuple(_flows(self.order))

    @property
    def value_count(self) -> int:
        """One more than the highest value number."""
        written = [number for step in self.steps for number in step.writes]
        for flow in self.flows:
            written += [*dict(flow.writes), *(number for body in flow.bodies for number in body.arguments)]
        return 1 + max(len(self.arguments), *self.constants, *written, *dict(self.results))

    def check_images(self, given: Sequence[object]) -> None:
        """Refuses an image whose mode Pillow resizes differently from the mode that was traced."""
        for position, refused in self.refused_modes.items():
            if mode := min(refused.intersection(image_mode(given[position]).split(",")), default=""):
                raise ArgumentTypeError(
                    f"{self.names[position]} is an image of mode {mode}, which like='pillow' resizes in another way "
                    "than the input that was compiled for; compile with such an image, or use tuner.jit"
                )

    def check_values(self, value_of: Callable[[int], Array]) -> None:
        """Checks what tracing assumed of the arguments' values. `value_of` fetches one by its position."""
        for position, dtype in self.narrowed:
            number_as(int(value_of(position)), dtype, self.names[position])
        for position, value in self.pinned.items():
            if not np.array_equal(value_of(position), value, equal_nan=True):
                raise ArgumentError(
                    f"{self.names[position]} sets a shape, and was {value.tolist()!r:.60} when the model was "
                    "compiled; pass that again, or compile for the new value"
                )

    @cached_property
    def open_axes(self) -> list[tuple[int, int, Symbolic]]:
        """The argument, the axis and the length of each open axis. Plain `Dim`s come first, and they are bound."""
        axes = ((n, axis, size) for n, spec in enumerate(self.arguments) for axis, size in enumerate(spec.shape))
        return sorted(
            (each for each in axes if not isinstance(each[2], int)), key=lambda each: not isinstance(each[2], Dim)
        )

    def lengths_of(self, shapes: Sequence[Shape]) -> Given:
        """The length of each `Dim`, for arguments that have the right ranks."""
        found = dict[Size, int]()
        for position, axis, size in self.open_axes:
            length = shapes[position][axis]
            if not isinstance(size, Dim):
                if length != (wanted := Lengths(found)[size]):
                    place = self._place(position, axis)
                    raise ArgumentError(f"{place} is {length} long; it must be {size}, which is {wanted} in this call")
            elif found.setdefault(size, length) != length:
                first = next(self._place(*place) for *place, each in self.open_axes if each == size)
                raise ArgumentError(
                    f"the dimension {size.name!r} is {length} on {self._place(position, axis)}, but {found[size]} on "
                    f"{first}; pass equal lengths"
                )
            elif not size.min <= length <= size.bounds[1] or length > MAX_LENGTH:
                raise ArgumentError(
                    f"the dimension {size.name!r} is {length} on {self._place(position, axis)}; "
                    f"pass a length {describe_range(size)}"
                )
        return tuple(found.items())

    def _place(self, position: Any, axis: Any) -> str:
        return f"axis {axis} of {self.names[position]}"

    def is_repeated(self, step: int) -> bool:
        """Whether the step is in a loop or a branch, so that a run may launch it any number of times."""
        return step not in self._outermost

    @cached_property
    def _outermost(self) -> set[int]:
        return {each for each in self.order if isinstance(each, int)}

    def tunable(self, step: Step) -> list[tuple[Lengths, Workload | None]]:
        """A step at each distinct typical size, by falling work, as a workload that can be tuned and looked up."""
        found: dict[Workload, tuple[Lengths, Workload | None]] = {}
        # Lengths that no call can have get no variant, unless there are no others.
        for lengths, is_valid in [each for each in self.typical if each.is_valid] or self.typical[:1]:
            workload = step.workload.at(lengths)
            is_valid &= min(lengths.of(step.margins), default=0) >= 0
            is_usable = not step.workload.dims or (is_valid and _has_work(workload))
            found.setdefault(workload, (lengths, workload if is_usable else None))
        return [found[workload] for workload in sorted(found, key=lambda each: -each.nbytes)]


def _has_work(workload: Workload) -> bool:
    if workload.anchor is None:
        return 0 not in workload.output.shape
    anchor = workload.nodes[workload.anchor]
    shapes = (workload.output.shape, *(workload.nodes[number].shape for number in anchor.operands))
    return all(0 not in shape for shape in shapes) and (anchor is workload.nodes[-1] or can_fuse_epilogue(workload))
