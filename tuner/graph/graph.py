"""A traced program, for no device in particular, and a handle on one of its values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import aligned_empty
from tuner.graph.nodes import Nodes
from tuner.graph.spec import NUMBERS, Spec, as_array, check_size
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.workload import OPEN, Input, Operator, Shape


class Held(NamedTuple):
    """A value, without its graph."""

    number: int
    dtype: np.dtype[Any]
    was_number: bool


@dataclass(frozen=True, eq=False)
class Deferred(Operator):
    """A call on tensors whose lengths are not known yet. It is replayed once they are."""

    label: str
    build: Callable[..., Any]
    given: tuple[Any, ...]
    __eq__, __hash__ = object.__eq__, object.__hash__


class Graph:
    def __init__(self, folds: bool = True) -> None:
        self.nodes = Nodes(folds)
        self.arguments: dict[int, tuple[str, Spec]] = {}  # by node: each one's name in messages, and its spec
        self.results: list[Held] = []
        self.result_names: tuple[str, ...] = ()  # only a model has them
        self.returns_tuple = False
        # Assumptions that tracing made about the arguments, which each call must check:
        self.narrowed: list[tuple[int, np.dtype[Any]]] = []  # integers, and dtypes that they must fit in
        self.pinned: dict[int, Array] = {}  # values that shapes were taken from
        self.refused_modes: dict[int, frozenset[str]] = {}  # Pillow image modes that need another program
        self.number_examples: dict[int, Array] = {}  # the arguments that were Python numbers
        self.label = ""  # the label of the operator that is being built

    def node(
        self, op: Operator, operands: Sequence["Value"], shape: Shape, dtype: np.dtype[Any], note: str = ""
    ) -> int:
        check_size(shape, dtype)
        held = (shape, NUMBERS[dtype]) if dtype in NUMBERS else Spec(shape, dtype).storage_layout()
        label = "cast" if isinstance(op, Cast) else self.label
        return self.nodes.add(op, [x.number for x in operands], *held, label, note)

    def constant(self, array: Array) -> tuple[int, np.dtype[Any]]:
        """Adds a copy of the array as a constant. Returns its node, and its dtype in native byte order."""
        spec = Spec(array.shape, array.dtype)
        shape, dtype = spec.storage_layout()
        copy = aligned_empty(array.shape, spec.dtype)
        copy[...] = array
        return self.nodes.constant(copy.reshape(-1).view(dtype).reshape(shape)), spec.dtype

    def example(self, x: "Value") -> Any:
        """A scalar's value for the Python numbers that tracing was given, or None if it depends on any other input."""
        sources = self.nodes.sources([x.number])
        arguments = {n for n in sources if isinstance(self.nodes[n].op, Input)} - self.nodes.constants.keys()
        if not arguments <= self.number_examples.keys():
            return None
        return self.nodes.value(x.number, self.number_examples).item()


class Value:
    """A node of a graph, with the dtype that the user sees. It has no operators; `Tensor` adds those."""

    def __init__(self, graph: Graph, number: int, dtype: np.dtype[Any], was_number: bool = False) -> None:
        self.graph = graph
        self._number, self._lease = number, graph.nodes.lease(number)
        self.dtype = dtype
        self.was_number = was_number  # an input that was a Python number, or arithmetic on such
        shape = graph.nodes[number].shape[: None if dtype in NUMBERS else -1]
        self.shape: tuple[Any, ...] = tuple(None if n == OPEN else n for n in shape)
        self.ndim = len(self.shape)

    @property
    def number(self) -> int:
        """The number of the node that holds the value."""
        return self._number

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def held(self) -> Held:
        return Held(self.number, self.dtype, self.was_number)

    @property
    def constant(self) -> Array | None:
        """The value's elements, or None if they depend on an input."""
        return self.graph.nodes.value(self.number) if self.number in self.graph.nodes.fixed else None

    def derived(
        self, op: Operator, operands: Sequence["Value"], shape: Shape, dtype: np.dtype[Any], note: str = ""
    ) -> Self:
        """Adds a node to this value's graph, and returns it as a value."""
        return type(self)(self.graph, self.graph.node(op, operands, shape, dtype, note), dtype)

    def literal(self, value: object) -> Self:
        """Adds a number or an array to this value's graph as a constant."""
        return type(self)(self.graph, *self.graph.constant(as_array(value, "the number")))


V = TypeVar("V", bound=Value)
