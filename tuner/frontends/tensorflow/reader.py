"""Reads a frozen TensorFlow graph. Its inputs are the placeholders, and its outputs the nodes that nothing reads."""

import graphlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import graph_pb2

from tuner.errors import ModelError
from tuner.frontends.model import Declared, Model, blaming, chosen_outputs, refuse_huge, refuse_unsupported
from tuner.frontends.tensorflow.operators import OPERATORS, dtype_of
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing


def read_graph(path: Path, chosen: Sequence[str] | None = None) -> Model:
    try:
        data = path.read_bytes()
        nodes = graph_pb2.GraphDef.FromString(data).node
    except (OSError, DecodeError) as error:
        cause = getattr(error, "strerror", f"{error}; a SavedModel must be frozen first")
        raise ModelError(f"cannot read {path} as a frozen TensorFlow graph: {cause}") from None
    refuse_huge(str(path), len(nodes))
    read = {_producer(name) for node in nodes for name in node.input}
    outputs = tuple(node.name for node in nodes if node.name not in read and node.op != "NoOp")
    if not outputs or not all(node.op for node in nodes):
        raise ModelError(f"{path} has no outputs; is it a frozen TensorFlow graph, and is it whole?")
    if chosen is not None:
        outputs = tuple(chosen_outputs(chosen, outputs, {node.name for node in nodes if node.op != "NoOp"}))
    needed = _needed(nodes, outputs).values()
    refuse_unsupported(str(path), (node.op for node in needed if node.op not in (*OPERATORS, "Placeholder", "NoOp")))
    inputs = tuple(_declared(str(path), node) for node in nodes if node.op == "Placeholder")
    build = _Build(str(path), data, outputs)
    return Model(str(path), inputs, build, outputs)


def _producer(name: str) -> str:
    return name.removeprefix("^").removesuffix(":0")


def _needed(nodes: Any, outputs: Sequence[str]) -> dict[str, Any]:
    """The nodes that the outputs depend on, by name."""
    by_name, found, waiting = {node.name: node for node in nodes}, dict[str, Any](), list(outputs)
    while waiting:
        if (name := waiting.pop()) in by_name and name not in found:
            found[name] = by_name[name]
            waiting += map(_producer, by_name[name].input)
    return {name: node for name, node in by_name.items() if name in found}


def _declared(source: str, node: Any) -> Declared:
    with blaming(source, f"placeholder {node.name!r}"):
        shape = node.attr["shape"].shape if "shape" in node.attr else None
        lengths = (
            None if shape is None or shape.unknown_rank else tuple(n.size if n.size >= 0 else None for n in shape.dim)
        )
        return Declared(node.name, lengths, dtype_of(node.attr["dtype"].type))


@dataclass(frozen=True)
class _Build:
    source: str
    data: bytes
    outputs: tuple[str, ...]

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        graph, nodes = tracing.get(), _needed(graph_pb2.GraphDef.FromString(self.data).node, self.outputs)
        assert graph
        values = dict(inputs)
        # A name that starts with a caret is a control dependency, which carries no value.
        reads = {
            name: [_producer(each) for each in node.input if not each.startswith("^")] for name, node in nodes.items()
        }
        with blaming(self.source, "its graph"):
            order = list(graphlib.TopologicalSorter(reads).static_order())
        unread = Counter([*(each for sources in reads.values() for each in sources), *self.outputs])
        for name in order:
            if name not in nodes:
                raise ModelError(f"{self.source} reads {name!r}, which is not one of its nodes")
            if (node := nodes[name]).op in OPERATORS:
                graph.nodes.current_name = name
                with blaming(self.source, f"{node.op} node {name!r}"), np.errstate(all="ignore"):
                    values[name] = graph.tensor(OPERATORS[node.op](node.attr, *(values[each] for each in reads[name])))
            unread.subtract(reads[name])
            for spent in (each for each in reads[name] if not unread[each]):
                values.pop(spent, None)  # a constant that has been folded into another is then freed
        graph.nodes.current_name = ""
        return [values[name] for name in self.outputs]
