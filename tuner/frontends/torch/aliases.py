"""A program's results share no memory. Where that would show, PyTorch takes the views again after the program."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg


def _chain(node: Node) -> list[Node]:
    """The node, what it is a view of, and so on to the base."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return [node, *_chain(node.all_input_nodes[0])] if getattr(source.target, "is_view", False) else [node]


def retaken(user: Node, node: Node) -> list[Node]:
    """Gives a user its own copies of the views that lead to one of its inputs, and returns those."""
    copies = dict[Node, Node]()
    with user.graph.inserting_before(user):
        for view in reversed(_chain(node)[:-1]):
            copies[view] = user.graph.node_copy(view, lambda each: copies.get(each, each))
    user.replace_input_with(node, copies.get(node, node))
    return list(copies.values())


def _shared(output: Node, with_inputs: bool) -> list[Node]:
    """The outputs that share a base, and those whose base is an input if `with_inputs`."""
    bases = {node: _chain(node)[-1] for node in output.all_input_nodes}
    counts = Counter(bases.values())
    return [node for node, base in bases.items() if (with_inputs if base.op == "placeholder" else counts[base] > 1)]


def shared_views(output: Node, with_inputs: bool = False) -> list[Node]:
    """Retakes the outputs that share memory. Under `torch.compile`, PyTorch itself restores the views of inputs."""
    return [view for node in _shared(output, with_inputs) for view in retaken(output, node)]


def take(views: Sequence[Node], values: dict[Node, Any]) -> None:
    """Adds the views' values. An input may have other strides than the example had, so a reshape may need a copy."""
    for view in views:
        function: Any = torch.reshape if view.target is torch.ops.aten.view.default else view.target
        arguments: Any = map_arg((view.args, view.kwargs), values.__getitem__)
        values[view] = function(*arguments[0], **arguments[1])
