"""Evaluates nodes on the host, for constant folding and for checking candidates."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Dim
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.templates.operators.workload import Input, Node, Operator, Workload
from tuner.templates.variants import Variants, Wish

_ELEMENTS = Dim("elements")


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
    flat = [np.array(np.broadcast_to(x, exact.shape), order="C").reshape(-1).view(x.dtype.name) for x in operands]
    runner = _elementwise_runner(node.op, tuple(x.dtype.name for x in operands), node.dtype)
    computed = runner(flat, given=((_ELEMENTS, exact.size),))[0].reshape(exact.shape)
    return np.where((computed >= bounds[0]) & (computed <= bounds[1]), computed, exact)


@lru_cache(maxsize=64)
def _elementwise_runner(op: Operator, operands: tuple[str, ...], dtype: str) -> Runner:
    inputs = [Node(Input(position), (), (_ELEMENTS,), each) for position, each in enumerate(operands)]
    workload = Workload((*inputs, Node(op, tuple(range(len(inputs))), (_ELEMENTS,), dtype)))
    backend = backend_for(resolve("cpu", 1))
    return Runner(backend, Variants(workload, backend.device, [Wish(Lengths({_ELEMENTS: 1024}))]).lazy_plan())


def evaluate(workload: Workload, inputs: Sequence[Array]) -> list[Array]:
    """Every node's value."""
    values = list(inputs)
    for node in workload.nodes[len(inputs) :]:
        values.append(evaluate_node(node, [values[operand] for operand in node.operands]))
    return values


def reference_seconds(workload: Workload) -> float:
    """Roughly how long `evaluate` takes."""
    elements = sum(abs(math.prod(n for n in node.shape if isinstance(n, int))) for node in workload.nodes)
    return float(2e-4 + workload.multiply_adds / 1e10 + elements * 4e-9)
