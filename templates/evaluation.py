"""Evaluates nodes on the host, for constant folding and for checking candidates."""

from collections.abc import Sequence

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.templates.operators.workload import Input, Node, Workload
from tuner.templates.registry import schedule_for


def evaluate_node(node: Node, operands: Sequence[Array]) -> Array:
    """Evaluates a node with its NumPy reference.

    An approximation, such as `exp`, gives the same bits in every kernel, and later nodes may depend on the last
    bit. So it is computed by a kernel of its own, whose result is used wherever it lies within the bounds.
    """
    with np.errstate(all="ignore"):
        exact = np.asarray(node.op.reference(*operands))
        bounds = node.op.bounds(*operands) if node.op.approximates(node.dtype) else None
    if bounds is None:
        return exact
    inputs = [Node(Input(position), (), x.shape, x.dtype.name) for position, x in enumerate(operands)]
    alone, backend = (
        Workload((*inputs, node._replace(operands=tuple(range(len(inputs)))))),
        backend_for(resolve("cpu", 1)),
    )
    runner = Runner(backend, schedule_for(alone, backend.device, general=True).plan())
    (computed,) = runner([np.array(x, order="C").view(x.dtype.name) for x in operands])
    return np.where((computed >= bounds[0]) & (computed <= bounds[1]), computed, exact)


def evaluate(workload: Workload, inputs: Sequence[Array]) -> list[Array]:
    """Every node's value."""
    values = list(inputs)
    for node in workload.nodes[len(inputs) :]:
        values.append(evaluate_node(node, [values[operand] for operand in node.operands]))
    return values
