"""A traced program, for no device in particular, and a handle on one of its values."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from tuner.backends.ir.sizes.functions import is_equal
from tuner.backends.ir.sizes.symbols import MAX_LENGTH, Dim, Size, Symbolic, decide, dims_of
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import aligned_empty
from tuner.backends.runtime.plan import Check, Shape
from tuner.errors import ArgumentError, IndexRangeError
from tuner.graph import shape_arithmetic
from tuner.graph.nodes import Nodes
from tuner.graph.spec import MAX_BYTES, NUMBERS, Spec, as_array, check_size, too_large
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.indexed import Length
from tuner.templates.operators.views import Slice
from tuner.templates.operators.workload import Input, Operator

_FOLDED = 1 << 16
"""A body gets a view of a constant as a constant of its own, up to so many elements."""


class Held(NamedTuple):
    """A value, without its graph."""

    number: int
    dtype: np.dtype[Any]
    was_number: bool


class ArgumentWrites(NamedTuple):
    """What a program writes to its arguments. Its results are those that it returns, then the other new values."""

    places: tuple[tuple[int, int], ...]  # each written argument's position, and that of its new value among the results
    returned: int
    returns: Literal["tuple", "array", "nothing"]
    in_c_order: tuple[int, ...]  # the written arguments whose strides would decide between a view and a copy


class Graph:
    def __init__(self, folds: bool = True, parent: "Graph | None" = None) -> None:
        """The body of a loop or a branch has a `parent`, whose open lengths it shares."""
        self.nodes, self.parent = Nodes(folds), parent
        self.inner: Graph | None = None  # the body that is being traced now
        self.captured: dict[int, Value] = {}  # in a body: what stands for the parent's nodes, by their numbers
        self.examples: dict[int, Array] = {}  # the values that a model's arguments were given
        self.pins_lengths = False  # a length that depends on those is pinned, where it could be found in each call
        self.arguments: dict[int, tuple[str, Spec]] = {}  # by node: each one's name in messages, and its spec
        self.results: list[Held] = []
        self.result_names: tuple[str, ...] = ()  # only a model has them
        self.returns_tuple = False
        self.writes: ArgumentWrites | None = None
        # Assumptions that tracing made about the arguments, which each call must check:
        self.narrowed: list[tuple[int, np.dtype[Any]]] = []  # integers, and dtypes that they must fit in
        self.pinned: dict[int, Array] = {}  # values that shapes were taken from
        self.refused_modes: dict[int, frozenset[str]] = {}  # Pillow image modes that need another program
        self.number_examples: dict[int, Array] = {}  # the arguments that were Python numbers
        self.checks: dict[Size, Check] = {}  # of open lengths, by margin
        self.size_limits: set[Size] = set()  # the margins that only keep a tensor below the greatest size
        # Where each open length comes from, for messages; and the lengths that depend on the data, with typical values.
        self.origins: dict[Dim, str] = parent.origins if parent else {}
        self.counts: dict[Dim, Size] = parent.counts if parent else {}
        self._counted: dict[tuple[int, bool], Dim] = {}
        self.sizes: dict[int, Array] = {}  # the nodes whose elements are known as size expressions
        self.label = ""  # the label of the operator that is being built

    def require(self, margin: Size, message: Callable[[], str], is_index: bool = False) -> None:
        """Raises if the margin is negative. If that depends on open lengths, each call checks it instead."""
        if (holds := decide(margin)) is False:
            raise (IndexRangeError if is_index else ArgumentError)(message())
        if holds is None and not self.is_checked(margin):
            self.check(margin, message(), is_index)

    def check(self, margin: Size, message: str, is_index: bool = False) -> None:
        """Has each call check that the margin is not negative."""
        origins = tuple((dim, self.origins.get(dim, "")) for dim in dims_of([margin]))
        self.checks[margin] = Check(margin, message, origins, is_index)

    def is_checked(self, margin: Size) -> bool:
        return margin in self.checks or bool(self.parent and self.parent.is_checked(margin))

    def capture(self, number: int, dtype: np.dtype[Any]) -> int:
        """The node that stands for one of the parent's. A constant is a constant here too."""
        outer = self.parent
        assert outer
        if number not in self.captured:
            node = outer.nodes[number]
            if number in outer.nodes.fixed and node.op.decodes:  # quantised weights stay narrow
                own = self._rebuilt(outer.nodes, number)
            elif number in outer.nodes.constants or (number in outer.nodes.fixed and math.prod(node.shape) <= _FOLDED):
                own = self.nodes.constant(outer.nodes.value(number))
            else:
                own = self.nodes.argument(node.shape, node.dtype)
            if number in outer.sizes:
                self.sizes[own] = outer.sizes[number]
            self.captured[number] = Value(self, own, dtype)
        return self.captured[number]._number

    def _rebuilt(self, nodes: Nodes, number: int) -> int:
        """A copy of one of these `nodes`, with all that it depends on."""
        own = dict[int, int]()
        for each in nodes.sources([number]):
            node = nodes[each]._replace(operands=tuple(map(own.__getitem__, nodes[each].operands)))
            own[each] = self.nodes.constant(nodes.constants[each]) if each in nodes.constants else self.nodes.add(*node)
        return own[number]

    def common_length(self, lengths: Sequence[Size], message: Callable[[], str]) -> Size:
        """Requires that the lengths are equal, and returns the simplest of them."""
        chosen = min(lengths, key=lambda n: 0 if isinstance(n, int) else 1 + len(str(n)))
        for length in lengths:
            self.require(is_equal(length, chosen) - 1, message)
        return chosen

    def count_of(self, mask: "Value", transposed: bool) -> Dim:
        """The number of a mask's true elements, as a new `Dim`. The node that lists them binds it."""
        if (key := (mask.number, transposed)) not in self._counted:
            most, origin = math.prod(mask.shape), f"the true elements of a mask of shape {mask.shape}"
            self._counted[key] = self.new_count("count", origin, (most + 1) // 2, most)
        return self._counted[key]

    def new_count(self, stem: str, origin: str, typical: Size, most: Size | None = None) -> Dim:
        """A new `Dim` for a length that depends on the data. The caller must add a node that finds it."""
        taken = {dim.name for dim in self.origins}
        name = next(name for n in itertools.count(1) if (name := f"{stem}{n if n > 1 else ''}") not in taken)
        count = Dim(name, max=most if isinstance(most, int) else None)
        self.counts[count], self.origins[count] = typical, f" ({origin})"
        return count

    def length(self, size: Size, rank: int = 0) -> int:
        """Adds a size as an int64 tensor with `rank` axes of length 1."""
        values = np.array([size], object).reshape((1,) * rank)
        if isinstance(size, int):
            return self.nodes.constant(values.astype(np.int64))
        if max(map(abs, size.terms.values())) > (1 << 62) // MAX_LENGTH:
            self.require((1 << 63) - 1 - abs(size), lambda: f"the number {size} does not fit in int64; use a float")
        self.sizes[number := self.nodes.add(Length(size, rank), [], values.shape, "int64", self.label)] = values
        return number

    def node(
        self, op: Operator, operands: Sequence["Value"], shape: Shape, dtype: np.dtype[Any], note: str = ""
    ) -> int:
        check_size(shape, dtype)
        if not all(isinstance(n, int) for n in shape):
            self.size_limits.add(room := MAX_BYTES // dtype.itemsize - math.prod(shape))
            self.require(room, lambda: too_large(shape, dtype))
        if isinstance(op, Elementwise):
            operands = [x.stretched(shape) for x in operands]
        held = (shape, NUMBERS[dtype]) if dtype in NUMBERS else Spec(shape, dtype).storage_layout()
        label = "cast" if isinstance(op, Cast) else self.label
        values = self._folded(op, operands, shape, dtype) if self.sizes else None
        if values is not None and dtype.kind != "f":
            if all(isinstance(n, int) and abs(n) < 1 << 63 for n in values.flat):
                return self.nodes.constant(values.astype(dtype))
            if values.size == 1 and dtype == np.int64 and not isinstance(values.item(), int):
                return self.length(values.item(), values.ndim)
        number = self.nodes.add(op, [x.number for x in operands], *held, label, note)
        if values is not None:
            self.sizes[number] = values
        return number

    def _folded(self, op: Operator, operands: Sequence["Value"], shape: Shape, dtype: np.dtype[Any]) -> Array | None:
        """The node's elements as size expressions, if it is shape arithmetic."""
        if all(x.number not in self.sizes for x in operands) or list(op.symbolic_fields()):
            return None
        for own, kind in [(shape, dtype), *((x.shape, x.dtype) for x in operands)]:
            if (
                kind.name not in shape_arithmetic.DTYPES
                or dims_of(own)
                or math.prod(own) > shape_arithmetic.MOST_ELEMENTS
            ):
                return None
        given = []
        for x in operands:
            values = self.sizes.get(x.number) if x.constant is None else shape_arithmetic.as_objects(x.constant)
            if values is None:
                return None
            given.append(values)
        folded = shape_arithmetic.fold(op, given, operands[-1].dtype.name, dtype.name)
        if folded is None or any(decide(margin) is False for margin in folded.margins):
            return None
        for margin in folded.margins:
            self.require(margin, lambda: f"a length is too large for arithmetic in {operands[-1].dtype} and {dtype}")
        return folded.values

    def constant(self, array: Array) -> tuple[int, np.dtype[Any]]:
        """Adds a copy of the array as a constant. Returns its node, and its dtype in native byte order."""
        spec = Spec(array.shape, array.dtype)
        shape, dtype = spec.storage_layout()
        copy = aligned_empty(array.shape, spec.dtype)
        copy[...] = array
        return self.nodes.constant(copy.reshape(-1).view(dtype).reshape(shape)), spec.dtype

    def example(self, x: "Value") -> Any:
        """A scalar's value for the Python numbers that tracing was given, or None if it depends on any other input."""
        needed = self.arguments_of(x.number)
        if needed is None or not needed <= self.number_examples.keys():
            return None
        return self.nodes.value(x.number, self.number_examples).item()

    def arguments_of(self, number: int) -> set[int] | None:
        """The arguments that a node can be evaluated from. None if it needs an open length, a loop or a branch."""
        sources = {n: self.nodes[n] for n in self.nodes.sources([number])}
        if any(node.op.is_control or node.sizes() for node in sources.values()):
            return None
        return {n for n, node in sources.items() if isinstance(node.op, Input)} - self.nodes.constants.keys()


class Value:
    """A node of a graph, with the dtype that the user sees. It has no operators; `Tensor` adds those.

    While the body of a loop or a branch is traced, a value from outside counts as a value of that body.
    """

    def __init__(self, graph: Graph, number: int, dtype: np.dtype[Any], was_number: bool = False) -> None:
        self._graph = graph
        self._number, self._lease = number, graph.nodes.lease(number)
        self.dtype = dtype
        self.was_number = was_number  # an input that was a Python number, or arithmetic on such
        self.shape: Shape = graph.nodes[number].shape[: None if dtype in NUMBERS else -1]
        self.ndim = len(self.shape)

    @property
    def graph(self) -> Graph:
        graph = self._graph
        while graph.inner:
            graph = graph.inner
        return graph

    @property
    def number(self) -> int:
        """The number of the node of `graph` that holds the value."""
        graph, number = self._graph, self._number
        while inner := graph.inner:
            graph, number = inner, inner.capture(number, self.dtype)
        return number

    @property
    def origin(self) -> tuple[Graph, int]:
        """The graph that computes the value, and its node there. A body may only have captured it."""
        graph, number = self._graph, self._number
        while graph.parent and (outer := [n for n, x in graph.captured.items() if x._number == number]):
            graph, number = graph.parent, outer[0]
        return graph, number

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
        """Adds a number or an array to this value's graph as a constant. A size counts as a Python number."""
        if isinstance(value, Symbolic):
            return type(self)(self.graph, self.graph.length(value), np.dtype(np.int64), was_number=True)
        return type(self)(self.graph, *self.graph.constant(as_array(value, "the number")))

    def stretched(self, shape: Shape) -> Self:
        """Gives each open axis the length in `shape`, which it must have already, or else be 1 long.

        An axis of length 1 stays as it is. For an open one, the step is 0 or 1 according to the call.
        """
        pairs = list(zip(self.shape, shape[len(shape) - self.ndim :], strict=True))
        if all(n in (1, m) for n, m in pairs):
            return self
        steps = (1 if n == m or not is_equal(n, 1) else is_equal(n, m) for n, m in pairs)
        return self._relabelled([1 if n == 1 else m for n, m in pairs], steps)

    def with_shape(self, shape: Shape) -> Self:
        """The same value, with its lengths written as these expressions, which must be equal to them."""
        return self if shape == self.shape else self._relabelled(shape, [1] * self.ndim)

    def _relabelled(self, shape: Sequence[Size], steps: Iterable[Size]) -> Self:
        op = Slice(tuple(enumerate(steps)), (0,) * self.ndim, tuple(shape))
        return self.derived(op, [self], op.shape, self.dtype)


V = TypeVar("V", bound=Value)
