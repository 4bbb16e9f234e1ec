"""A workload: the small graph that one kernel computes, and the key of its records."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tuner.backends.device import Array
from tuner.backends.plan import OPEN, Slot

Shape = tuple[int, ...]

EXTENT = {"extent": True}
"""Metadata of an operator's field that changes with the shape, and so is no part of the structure."""


@dataclass(frozen=True)
class Operator:
    """What a node computes. Its fields are canonical, so equal operators compare equal, and fit in JSON."""

    is_anchor: ClassVar[bool] = False
    """An anchor has a schedule family of its own. Other operators are inlined into its loads and stores."""
    copies_bits: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def reference(self, *operands: Array) -> Array:
        """The meaning of the operator, in plain NumPy."""
        raise NotImplementedError

    def bounds(self, *operands: Array) -> tuple[Array, Array] | None:
        """The lowest and highest right answers, for an operator that may differ from its reference."""
        return None

    def arguments(self) -> str:
        """The fields that tell this operator from others of its name, for people."""
        return ""


@dataclass(frozen=True)
class Input(Operator):
    position: int
    copies_bits = True


class Node(NamedTuple):
    op: Operator
    operands: tuple[int, ...]  # earlier nodes
    shape: Shape
    dtype: str


def format_spec(shape: Shape, dtype: object) -> str:
    return f"{dtype}:{'x'.join('?' if n == OPEN else str(n) for n in shape)}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Workload:
    """Inputs first, in order, and the result last. At most one node is an anchor."""

    nodes: tuple[Node, ...]

    @cached_property
    def inputs(self) -> tuple[Slot, ...]:
        return tuple(Slot(f"x{n.op.position}", n.shape, n.dtype) for n in self.nodes if isinstance(n.op, Input))

    @cached_property
    def output(self) -> Slot:
        return Slot("y", self.nodes[-1].shape, self.nodes[-1].dtype)

    @cached_property
    def anchor(self) -> int | None:
        return next((number for number, node in enumerate(self.nodes) if node.op.is_anchor), None)

    @cached_property
    def name(self) -> str:
        return "+".join(dict.fromkeys(node.op.name for node in self.nodes[len(self.inputs) :]))

    @property
    def symbol(self) -> str:
        """The kernel's name in generated code."""
        return f"{self.nodes[-1 if self.anchor is None else self.anchor].op.name}_kernel"

    def __str__(self) -> str:
        inputs = " ".join(format_spec(slot.shape, slot.dtype) for slot in self.inputs)
        arguments = "".join(f" {text}" for node in self.nodes if (text := node.op.arguments()))
        return f"{self.name} {inputs} -> {format_spec(self.output.shape, self.output.dtype)}{arguments}"

    def to_json(self) -> list[dict[str, Any]]:
        return [{**node._asdict(), "op": type(node.op).__name__, "fields": vars(node.op)} for node in self.nodes]

    @cached_property
    def key(self) -> str:
        return digest(self.to_json())

    @cached_property
    def structure(self) -> str:
        """The same for workloads that differ only in their extents."""

        def fields(op: Operator) -> list[object]:
            return [getattr(op, f.name) for f in dataclasses.fields(op) if f.metadata != EXTENT]

        return digest([[n.op.name, fields(n.op), n.operands, len(n.shape), n.dtype] for n in self.nodes])

    def evaluate(self, inputs: Sequence[Array], anchor_value: Array | None = None) -> list[Array]:
        """Every node's value by its reference, with the anchor's replaced if one is given."""
        values = list(inputs)
        with np.errstate(all="ignore"):
            for node in self.nodes[len(inputs) :]:
                if node.op.is_anchor and anchor_value is not None:
                    values.append(anchor_value)
                else:
                    values.append(np.asarray(node.op.reference(*(values[i] for i in node.operands))))
        return values
