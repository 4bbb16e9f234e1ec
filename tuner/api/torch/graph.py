"""Runs a graph from `torch.compile`: in one program, or in several with PyTorch's operators between them."""

import operator
import threading
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from tuner.api.torch.programs import Build, Programs
from tuner.errors import ArgumentError
from tuner.frontends.torch.aliases import retaken, shared_views
from tuner.frontends.torch.nodes import UnsupportedNodeError, assertion_message, is_assertion
from tuner.frontends.torch.segment import Segment


def announce(what: str) -> None:
    warnings.warn(f"tensor-tuner does not support {what}, so that runs in PyTorch", stacklevel=1)


class GraphRunner:
    """It starts as one segment, which is cut at each node that turns out not to be supported."""

    _boxed_call = True  # it takes its arguments as a list

    def __init__(self, module: GraphModule, weights: Collection[int], build: Build) -> None:
        self._module, self._build, self._announced, self._lock = module, build, set[str](), threading.Lock()
        self._placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._weights = {self._placeholders[position] for position in weights}
        self._output = next(reversed(module.graph.nodes))
        self._interpreter = Interpreter(module)
        nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
        views = shared_views(self._output)
        self._steps = [*self._steps_of(nodes), *views]

    def _steps_of(self, nodes: Sequence[Node]) -> list[tuple[Segment, Programs] | Node]:
        inside = set(nodes)
        inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside))
        if not (outputs := [node for node in nodes if not inside.issuperset(node.users)]):
            return list(nodes) if any(map(is_assertion, nodes)) else []
        segment, weights = (
            Segment(nodes, inputs, outputs, {}),
            [n for n, node in enumerate(inputs) if node in self._weights],
        )
        return [(segment, Programs(segment, weights, self._build, keeps_strides=True))]

    def __call__(self, arguments: list[Any]) -> Any:
        values = dict(zip(self._placeholders, arguments, strict=True))
        arguments.clear()
        self._run(self._steps, values)
        return map_arg(self._output.args[0], values.__getitem__)

    def _run(self, steps: Sequence[tuple[Segment, Programs] | Node], values: dict[Node, Any]) -> None:
        waiting = list(reversed(steps))
        while waiting:
            if isinstance(step := waiting.pop(), Node):
                given, named = map_arg((step.args, step.kwargs), values.__getitem__)
                values[step] = getattr(self._interpreter, step.op)(step.target, given, named)
            else:
                segment, programs = step
                try:
                    values.update(
                        zip(segment.outputs, programs([values[node] for node in segment.inputs]), strict=True)
                    )
                except UnsupportedNodeError as error:
                    waiting += reversed(self._cut(step, error))
                except ArgumentError as error:
                    messages = map(assertion_message, filter(is_assertion, segment.nodes))
                    if str(error).startswith(tuple(messages)):
                        raise RuntimeError(str(error)) from None  # as PyTorch does
                    raise

    def _cut(
        self, step: tuple[Segment, Programs], error: UnsupportedNodeError
    ) -> list[tuple[Segment, Programs] | Node]:
        """The nodes that pick among the node's results go with it."""
        nodes, node = list(step[0].nodes), error.node
        picks = [user for user in node.users if user.target is operator.getitem]
        before, after = (
            nodes[: nodes.index(node)],
            [each for each in nodes[nodes.index(node) + 1 :] if each not in picks],
        )
        # This operator may read any part of its operand's storage.
        views = retaken(node, node.all_input_nodes[0]) if "as_strided" in str(node.target) else []
        parts = [*self._steps_of(before), *views, node, *picks, *self._steps_of(after)]
        with self._lock:
            self._steps = [part for each in self._steps for part in (parts if each is step else [each])]
        if error.what not in self._announced:
            self._announced.add(error.what)
            announce(error.what)
        return parts
