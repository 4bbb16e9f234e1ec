"""A workload: the small graph that one kernel computes, and the key of its records."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tuner.backends.ir.sizes.functions import substituted
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Dim, Size, Symbolic, dims_of
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape, Slot
from tuner.templates.operators.tolerances import Bounds, Summation

COUNT = Dim("?")
"""In a recorded workload, the count that it finds itself. JSON has -1 for it."""
EXTENT = {"extent": True}
"""Metadata of an operator's field that changes with the shape, and so is no part of the structure."""
OPTIONAL = {"optional": True}
"""Metadata of a field that is left out of a workload's key while it has its default."""
LAYOUT = "layout"
"""The label of a transpose that the compiler added. It is left out of a kernel's name and shapes."""


class Epilogue(Enum):
    """What may be fused after an anchor."""

    NONE = auto()
    SAME_ORDER = auto()  # operators that keep every element, and the order of the axes
    ANY_ORDER = auto()  # operators that keep every element
    WHOLE_ROWS = auto()  # operators that keep rows contiguous; they may crop and pad


@dataclass(frozen=True)
class Operator:
    """What a node computes. Its fields are canonical, so equal operators compare equal, and fit in JSON."""

    is_anchor: ClassVar[bool] = False
    """An anchor has algorithms of its own. Other operators are inlined into its loads and stores."""
    epilogue: ClassVar[Epilogue] = Epilogue.NONE
    copies_bits: ClassVar[bool] = False
    decodes: ClassVar[bool] = False
    """Whether it widens its first operand's codes. Each reader does that anew, so that only the codes are stored."""
    encodes: ClassVar[bool] = False
    """Whether it rounds floats to codes."""
    finds_count: ClassVar[bool] = False
    """Whether one length of its result depends on the data."""
    is_control: ClassVar[bool] = False
    """Whether it is a loop, a branch or a result of one. Those have no reference, and are in no kernel."""
    weights: ClassVar[int | None] = None
    """The index of the operand that an algorithm may pack, if it is a constant."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def reference(self, *operands: Array) -> Array:
        """The meaning of the operator, in plain NumPy."""
        raise NotImplementedError

    def summation(self, shapes: Sequence[Shape]) -> Summation | None:
        """Describes the operator as a sum of products, for operands of these shapes. None if it is not one."""
        return None

    def multiply_adds(self, shapes: Sequence[Shape], result: Shape) -> Any:
        """How many the direct algorithm does, for an operator whose speed they may limit."""
        return 0

    def bounds(self, *operands: Array) -> Bounds | None:
        """The lowest and highest acceptable results, for an operator that may differ from its reference."""
        summation = self.summation([x.shape for x in operands])
        return summation.bounds(operands) if summation and operands[0].dtype.kind == "f" else None

    def working_dtype(self, operand: str) -> str:
        """The dtype that an anchor's kernels convert an operand of this dtype to."""
        return operand

    def approximates(self, dtype: str) -> bool:
        """Whether its results of this dtype may differ from the reference, though all schedules give the same."""
        return False

    def moved_operands(self, count: int) -> range:
        """Which of `count` operands are copied unchanged into the result. A cast may be moved across those."""
        return range(0)

    def index_limits(self, shapes: Sequence[Shape]) -> dict[int, int]:
        """Maps each operand that holds indices to the length of the axis that it indexes."""
        return {}

    def random_weights(self, shape: Shape, rng: np.random.Generator) -> Array | None:
        """For weights in a format that random bits do not fit."""
        return None

    def row_axis(self, order: Sequence[int]) -> int:
        """For `Epilogue.WHOLE_ROWS`: the outermost axis of a row, when the axes are looped over in this order."""
        raise NotImplementedError

    def revision(self, dtype: str, operands: int) -> str:
        """For an operator from outside the project, text that changes whenever it is edited."""
        return ""

    def symbolic_fields(self) -> Iterator[Symbolic]:
        """The size expressions in its fields."""
        return _symbolic(tuple(vars(self).values()))

    def with_sizes(self, change: Callable[[Symbolic], Size]) -> Self:
        if next(self.symbolic_fields(), None) is None:
            return self
        return dataclasses.replace(self, **{name: _changed(value, change) for name, value in vars(self).items()})

    def cases(self, operand: "Node") -> Sequence[Size]:
        """Conditions on open lengths, each 0 or 1, on which its meaning depends. Each case gets its own kernel."""
        return ()

    def identity(self) -> dict[str, Any]:
        """The fields that go into a workload's key."""
        fields = ((f, getattr(self, f.name)) for f in dataclasses.fields(self) if f.compare)
        return {f.name: value for f, value in fields if f.metadata != OPTIONAL or value != f.default}

    def arguments(self) -> str:
        """The fields that distinguish this operator from others of its name, for display."""
        return ""


def _symbolic(value: object) -> Iterator[Symbolic]:
    if isinstance(value, Symbolic):
        yield value
    elif type(value) is tuple:
        for each in value:
            yield from _symbolic(each)


def _changed(value: Any, change: Callable[[Symbolic], Size]) -> Any:
    if type(value) is tuple:
        return tuple(_changed(each, change) for each in value)
    return change(value) if isinstance(value, Symbolic) else value


@dataclass(frozen=True)
class Input(Operator):
    position: int
    constant: bool = field(default=False, metadata=OPTIONAL)  # set only for an anchor's weights
    copies_bits = True


class Node(NamedTuple):
    op: Operator
    operands: tuple[int, ...]  # earlier nodes
    shape: Shape
    dtype: str
    # These two are for display only, and not part of a workload's key.
    label: str = ""  # the function of `ops` that made it
    note: str = ""

    def sizes(self) -> list[Symbolic]:
        return [*_symbolic(self.shape), *self.op.symbolic_fields()]


def format_spec(shape: Shape, dtype: object) -> str:
    lengths = ("?" if n is None or n is COUNT else f"{{{n}}}" if isinstance(n, Symbolic) else str(n) for n in shape)
    return f"{dtype}:{'x'.join(lengths)}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Workload:
    """Inputs first, in order, and the first result last. At most one node is an anchor."""

    nodes: tuple[Node, ...]
    other_results: tuple[int, ...] = ()  # in order; each has the first result's shape

    @cached_property
    def inputs(self) -> tuple[Slot, ...]:
        return tuple(Slot(f"x{n.op.position}", n.shape, n.dtype) for n in self.nodes if isinstance(n.op, Input))

    @property
    def results(self) -> tuple[int, ...]:
        return len(self.nodes) - 1, *self.other_results

    @cached_property
    def outputs(self) -> tuple[Slot, ...]:
        nodes = (self.nodes[number] for number in self.results)
        return tuple(Slot(f"y{position or ''}", node.shape, node.dtype) for position, node in enumerate(nodes))

    @property
    def output(self) -> Slot:
        """The first output."""
        return self.outputs[0]

    @property
    def nbytes(self) -> Any:
        """The total size of the inputs and outputs. A count that it finds is taken as 1."""
        total = sum(slot.nbytes for slot in (*self.inputs, *self.outputs))
        return substituted(total, {self.count: 1}) if self.count else total

    @property
    def work(self) -> Any:
        """`nbytes`, plus the floats behind any codes. Those are never stored, but take as long to compute."""
        floats = (node for node in self.nodes if node.op.decodes or node.op.encodes)
        return self.nbytes + sum(4 * math.prod(node.shape) for node in floats)

    @property
    def multiply_adds(self) -> Any:
        return sum(n.op.multiply_adds([self.nodes[each].shape for each in n.operands], n.shape) for n in self.nodes)

    @cached_property
    def count(self) -> Dim | None:
        """The length that the workload finds, if there is one."""
        return dims_of(self.output.shape)[0] if self.nodes[-1].op.finds_count else None

    @cached_property
    def dims(self) -> list[Dim]:
        """The lengths that it must be given."""
        return [dim for dim in dims_of(size for node in self.nodes for size in node.sizes()) if dim != self.count]

    def with_sizes(self, change: Callable[[Symbolic], Size]) -> "Workload":
        nodes = (
            node._replace(op=node.op.with_sizes(change), shape=_changed(node.shape, change)) for node in self.nodes
        )
        return Workload(tuple(nodes), self.other_results)

    def at(self, lengths: Lengths) -> "Workload":
        """The workload for these lengths, as it is tuned and recorded."""
        if not (self.dims or self.count):
            return self
        return self.with_sizes(lambda size: COUNT if size == self.count else lengths[size])

    @cached_property
    def constant_weights(self) -> int | None:
        """The position of the input that an algorithm may pack."""
        return next((op.position for op, *_ in self.nodes if isinstance(op, Input) and op.constant), None)

    @cached_property
    def anchor(self) -> int | None:
        return next((number for number, node in enumerate(self.nodes) if node.op.is_anchor), None)

    @cached_property
    def name(self) -> str:
        from_last = dict.fromkeys(node.label or node.op.name for node in reversed(self.nodes[len(self.inputs) :]))
        return "+".join(name for name in reversed(from_last) if name != LAYOUT)

    @property
    def symbol(self) -> str:
        """The kernel's name in generated code."""
        name = self.nodes[-1 if self.anchor is None else self.anchor].op.name
        return f"{name if name.isascii() and name.isidentifier() else 'user'}_kernel"

    def __str__(self) -> str:
        """Describes the workload with the shapes that the user wrote, whatever order the axes are stored in."""
        shapes = {slot.name: slot.shape for slot in (*self.inputs, *self.outputs)}
        moved = {}
        for number, node in enumerate(self.nodes):
            if node.label == LAYOUT and number in self.results:
                moved[self.outputs[self.results.index(number)].name] = self.nodes[node.operands[0]].shape
            elif node.label == LAYOUT:
                moved[self.inputs[node.operands[0]].name] = node.shape
        inputs, outputs = (
            " ".join(format_spec((shapes | moved)[slot.name], slot.dtype) for slot in slots)
            for slots in (self.inputs, self.outputs)
        )
        arguments = "".join(f" {text}" for node in self.nodes if (text := node.op.arguments()))
        layouts = f" channels_last={','.join(sorted(moved))}" if moved else ""
        return f"{self.name} {inputs} -> {outputs}{arguments}{layouts}"

    def to_json(self) -> list[dict[str, Any]]:
        assert not self.dims, "an open workload is recorded at its typical lengths"
        return [
            {
                "op": type(op).__name__,
                "operands": operands,
                "shape": _changed(shape, lambda _: -1),
                "dtype": dtype,
                "fields": op.identity(),
            }
            | ({"result": True} if number in self.other_results else {})
            for number, (op, operands, shape, dtype, *_) in enumerate(self.nodes)
        ]

    @cached_property
    def key(self) -> str:
        return digest(self.to_json())

    @cached_property
    def structure(self) -> str:
        """A digest that is equal for workloads that differ only in their extents."""

        def fields(op: Operator) -> list[object]:
            return [getattr(op, f.name) for f in dataclasses.fields(op) if f.compare and not f.metadata]

        nodes = [
            [n.op.name, _changed(tuple(fields(n.op)), lambda _: 1), n.operands, len(n.shape), n.dtype]
            for n in self.nodes
        ]
        return digest([*nodes, *self.other_results])
