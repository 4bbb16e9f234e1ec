"""On a GPU, a pool whose window is the whole image becomes a reduction, whose work-items share each result."""

from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.pooling.meaning import Pool
from tuner.templates.reduction.meaning import Reduce


def global_pool(context: Context, number: int) -> Replacement | None:
    node = context.nodes[number]
    if context.device.is_host or not isinstance(op := node.op, Pool):
        return None
    if op.kernel != context.nodes[node.operands[0]].shape[2:] or any(op.pads):
        return None
    whole = node._replace(op=Reduce(tuple(range(2, len(node.shape))), op.kind))
    return Replacement(number, lambda new, numbers: new.add(*whole._replace(operands=(numbers[node.operands[0]],))))
