"""A program that has been lowered for a device: the workloads to run, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
    """Values are numbered. The arguments come first."""

    arguments: tuple[Spec, ...]
    names: tuple[str, ...]  # of the arguments, for messages
    constants: Mapping[int, Array]
    steps: tuple[Step, ...]
    results: tuple[tuple[int, Spec], ...]
    returns_tuple: bool
    narrowed: tuple[tuple[int, np.dtype[Any]], ...]  # integer arguments, and dtypes that they must fit in
    pinned: Mapping[int, Array]  # arguments that shapes were taken from, so that they must keep these values
    rest: "Rest | None"
    refused_modes: Mapping[int, frozenset[str]] = field(default_factory=dict)  # of Pillow images, by argument

    @cached_property
    def value_count(self) -> int:
        """Above the number of every value."""
        written = (number for step in self.steps for number in step.writes)
        return 1 + max(len(self.arguments), *self.constants, *written, *dict(self.results))

    def check_images(self, given: Sequence[object]) -> None:
        """Pillow resizes an image according to its mode, and that was chosen while tracing."""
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
        """Those of the steps, then those of the rest at its stand-in length."""
        example = self.rest and self.rest.example()
        return [step.workload for step in self.steps] + (example.workloads() if example else [])


@dataclass(frozen=True)
class Rest:
    """The part of a program that waits for lengths: those of open inputs, or the count of an argwhere."""

    calls: Mapping[int, Deferred]  # these and the next three are by their numbers in the traced graph
    constants: Mapping[int, Array]
    inputs: Mapping[int, Spec]
    outputs: tuple[int, ...]
    reads: tuple[int, ...]  # the program's values that are its inputs
    writes: tuple[int, ...]
    names: tuple[str, ...]
    lower: Callable[[Graph], Program]  # for the same device, with the same choices
    stand_in: int  # the length for open axes at which its kernels are tuned and shown

    def shapes(self, length: Callable[[int], int]) -> tuple[Shape, ...]:
        """Of the inputs. `length` gives an open axis its length, from how many come before it in its tensor."""
        return tuple(
            tuple(length(spec.shape[:axis].count(None)) if n is None else n for axis, n in enumerate(spec.shape))
            for spec in self.inputs.values()
        )

    def shapes_of(self, arrays: Sequence[Array]) -> tuple[Shape, ...]:
        """Of the tensors that these arrays store."""
        pairs = zip(arrays, self.inputs.values(), strict=True)
        return tuple(array.shape if spec.dtype in NUMBERS else array.shape[:-1] for array, spec in pairs)

    def example(self) -> Program | None:
        """With the stand-in length, unless its inputs must differ in length."""
        try:
            return self.program(self.shapes(lambda _: self.stand_in))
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
