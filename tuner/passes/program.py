"""A program that has been lowered for a device: the workloads to run, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.errors import ArgumentError, ArgumentTypeError, TunerError
from tuner.graph.graph import Deferred, Graph, Held
from tuner.graph.spec import NUMBERS, Spec, image_mode, number_as
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import trace
from tuner.passes.steps import Step
from tuner.templates.operators.workload import Shape, Workload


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
    rest: "Rest | None"
    refused_modes: Mapping[int, frozenset[str]] = field(default_factory=dict)  # Pillow image modes, by argument
    result_names: tuple[str, ...] = ()  # only a model has them

    @property
    def value_count(self) -> int:
        """One more than the highest value number."""
        written = (number for step in self.steps for number in step.writes)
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

    def workloads(self) -> list[Workload]:
        """The workloads of the steps, then those of the open part at its placeholder length."""
        example = self.rest and self.rest.example()
        return [step.workload for step in self.steps] + (example.workloads() if example else [])


@dataclass(frozen=True)
class Rest:
    """A program's open part, deferred until lengths are known: those of open inputs, or an argwhere's count."""

    calls: Mapping[int, Deferred]  # this and the next three use the traced graph's node numbers
    constants: Mapping[int, Array]
    inputs: Mapping[int, Spec]
    outputs: tuple[int, ...]
    reads: tuple[int, ...]  # the program's values that are its inputs
    writes: tuple[int, ...]
    names: tuple[str, ...]
    lower: Callable[[Graph], Program]  # for the same device, with the same choices
    placeholder_length: int  # the length for open axes at which its kernels are tuned and shown

    def shapes(self, length: Callable[[int], int]) -> tuple[Shape, ...]:
        """The inputs' shapes. `length(n)` gives the length of a tensor's n-th open axis."""
        return tuple(
            tuple(length(spec.shape[:axis].count(None)) if n is None else n for axis, n in enumerate(spec.shape))
            for spec in self.inputs.values()
        )

    def shapes_of(self, arrays: Sequence[Array]) -> tuple[Shape, ...]:
        """The logical shapes of the inputs that these arrays store."""
        pairs = zip(arrays, self.inputs.values(), strict=True)
        return tuple(array.shape if spec.dtype in NUMBERS else array.shape[:-1] for array, spec in pairs)

    def example(self) -> Program | None:
        """The program at the placeholder length, or None if it cannot be traced with all open lengths equal."""
        try:
            return self.program(self.shapes(lambda _: self.placeholder_length))
        except TunerError:
            return None

    def program(self, shapes: Sequence[Shape]) -> Program:
        def replay(*tensors: Tensor) -> list[Tensor]:
            graph = tensors[0].graph
            values = dict(zip(self.inputs, tensors, strict=True))
            values |= {number: graph.adopt(array) for number, array in self.constants.items()}
            for number, call in self.calls.items():
                given = [
                    Tensor(graph, values[x.number].number, *x[1:]) if isinstance(x, Held) else x for x in call.given
                ]
                values[number] = graph.apply(call.label, call.build, *given)
            return [values[number] for number in self.outputs]

        specs = [Spec(shape, spec.dtype) for shape, spec in zip(shapes, self.inputs.values(), strict=True)]
        return self.lower(trace(replay, specs, self.names))
