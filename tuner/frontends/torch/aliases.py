"""A program's results share no memory. Where that would show, PyTorch takes the views again after the program."""

import operator
from collections import Counter

from torch.fx import Node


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


def shared_views(output: Node) -> list[Node]:
    """Retakes the outputs that share a base. PyTorch itself restores the views of inputs."""
    bases = {node: _chain(node)[-1] for node in output.all_input_nodes}
    counts = Counter(bases.values())
    shared = [node for node, base in bases.items() if counts[base] > 1 and base.op != "placeholder"]
    return [view for node in shared for view in retaken(output, node)]
