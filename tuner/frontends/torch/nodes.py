"""Converts the nodes of an ATen graph to calls of `ops`."""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tuner import ops
from tuner.backends.ir.sizes.symbols import Size, Symbolic
from tuner.errors import ModelError, TunerError
from tuner.frontends.arithmetic import widened
from tuner.frontends.numpy.arrays import tensor
from tuner.frontends.torch.layers import LAYERS, TRAINING
from tuner.frontends.torch.pointwise import BINARY, COMPARISONS, POINTWISE
from tuner.frontends.torch.recurrent import RECURRENT
from tuner.frontends.torch.sizes import expression
from tuner.frontends.torch.tensors import TENSORS
from tuner.graph.lengths import as_length
from tuner.graph.spec import NUMBERS
from tuner.graph.tensor import Tensor

DTYPES = {getattr(torch, name): dtype for dtype, name in NUMBERS.items()}
_CONVERTERS = TENSORS | LAYERS | RECURRENT
_RANDOM = ("native_dropout", "bernoulli")
_STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{
        each: each for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
    },
    torch.sym_max: ops.maximum,
    torch.sym_min: ops.minimum,
    torch.sym_sum: sum,
}
_ON_FLOATS: dict[Any, Callable[..., Any]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.pow)},
    torch.sym_float: operator.pos,
    vars(torch)["_sym_sqrt"]: ops.sqrt,
}


class UnsupportedNodeError(ModelError):
    """`what` names the operator, or the kind of tensor, that we lack."""

    def __init__(self, node: Node, what: str) -> None:
        super().__init__(f"{what} is not supported, at the node {node.name}")
        self.node, self.what = node, what

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelError, self.args


def refusal(value: object) -> str:
    """What kind of tensor it is, if we cannot take that kind. Otherwise an empty string."""
    if not isinstance(value, torch.Tensor):
        return ""
    if value.device.type != "cpu" or value.layout != torch.strided:
        return f"a {value.device.type} tensor" if value.layout == torch.strided else f"the layout {value.layout}"
    return "" if value.dtype in DTYPES else f"the dtype {value.dtype}"


def is_assertion(node: Node) -> bool:
    """On a tensor's values."""
    return str(node.target).startswith("aten._assert_async")


def assertion_message(node: Node) -> str:
    return str(node.args[1]).rstrip(".") if node.args[1:] else "an assertion on a tensor failed"


def _failures(condition: Tensor, message: str) -> Size:
    """1 if an assertion fails, and else 0. A call that needs this length finds it, and raises if it is 1."""
    failures = as_length((condition.reshape(()) == 0).astype(np.int64), "the number of failed assertions")
    condition.graph.require(-failures, lambda: message)
    return failures


def converted(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """The node's value: a tensor, a size, or a list of tensors. A float that is not known yet is a float64 tensor."""
    wanted = node.meta.get("val")
    if what := next(filter(None, (refusal(each.meta.get("val")) for each in (node, *node.all_input_nodes))), ""):
        raise UnsupportedNodeError(node, what)
    arguments: Any = map_arg((node.args, node.kwargs), value_of)
    given, named = arguments
    if node.target is operator.getitem:
        results, position = given
        if position >= len(results):
            source = node.all_input_nodes[0]
            raise UnsupportedNodeError(source, f"result {position} of {source.target}")
        return results[position]
    name = getattr(node.target, "__name__", str(node.target))
    try:
        result = _called(node, name, list(given), {key: x for key, x in named.items() if key not in _STORAGE})
    except (TunerError, NotImplementedError, TypeError) as error:
        target = node.args[1] if name == "with_effects" else node.target  # that only orders the call of an operator
        kind = str(target) if isinstance(target, torch._ops.OperatorBase) else name
        raise UnsupportedNodeError(node, f"{kind} ({error})" if str(error) else kind) from error
    if isinstance(wanted, torch.Tensor):
        return _like(result, wanted)
    return list(map(_like, result, wanted)) if isinstance(wanted, list | tuple) else result


def _like(result: Any, wanted: torch.Tensor) -> Tensor:
    return tensor(result).astype(DTYPES[wanted.dtype]).copy()


def _called(node: Node, name: str, given: list[Any], named: Mapping[str, Any]) -> Any:
    wanted, packet = node.meta.get("val"), name.partition(".")[0]
    if getattr(node.target, "namespace", None) != "aten":
        if isinstance(wanted, torch.SymInt | int) and node.target in _ON_SIZES:
            return _ON_SIZES[node.target](*given)
        if isinstance(wanted, torch.SymFloat | float) and node.target in _ON_FLOATS:
            return _ON_FLOATS[node.target](*(tensor(x).astype(np.float64).copy() for x in given))
        raise NotImplementedError
    if is_assertion(node):
        return _failures(given[0], assertion_message(node))
    if packet in _RANDOM:
        raise NotImplementedError(TRAINING)
    if packet == "as_strided" and _same_elements(node.all_input_nodes[0].meta["val"], wanted):
        return given[0]
    if packet in POINTWISE or packet in COMPARISONS:
        return _pointwise(node, packet, given, named)
    if (convert := _CONVERTERS.get(name) or _CONVERTERS.get(packet)) is None or name == "view.dtype":
        raise NotImplementedError
    if _takes_dtype(convert):
        named = {**named, "dtype": DTYPES[node.meta["val"].dtype]}
    return convert(*given, **named)


def _same_elements(*values: Any) -> bool:
    """Of two views of one storage. They may differ in the strides of axes of length 1."""
    a, b = (
        [expression(x.storage_offset())]
        + [1 if expression(n) == 1 else (expression(n), expression(x.stride(axis))) for axis, n in enumerate(x.shape)]
        for x in values
    )
    return bool(a == b)


@cache
def _takes_dtype(convert: Callable[..., Any]) -> bool:
    parameter = inspect.signature(convert).parameters.get("dtype")
    return parameter is not None and parameter.default is parameter.empty


def _pointwise(node: Node, name: str, given: list[Any], named: Mapping[str, Any]) -> Any:
    """Halves are computed in float32, and rounded once."""
    dtype = node.meta["val"].dtype
    if name in COMPARISONS:
        examples: Any = map_arg(node.args, lambda each: _example(each.meta["val"]))
        dtype = torch.result_type(*examples)
    count = 2 if name in BINARY or name in COMPARISONS else 1

    def operand(position: int, x: Any) -> Any:
        if not (position < count or isinstance(x, Tensor | Symbolic)):
            return x
        is_number = not isinstance(x, Tensor) and name not in COMPARISONS
        return widened(tensor(x).astype(np.float32 if is_number and dtype == torch.float16 else DTYPES[dtype])).copy()

    return (POINTWISE.get(name) or COMPARISONS[name])(*map(operand, range(len(given)), given), **named)


def _example(value: Any) -> Any:
    """Something that is promoted as the value is."""
    if isinstance(value, torch.Tensor):
        return torch.empty((0,) * bool(value.ndim), dtype=value.dtype)
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
