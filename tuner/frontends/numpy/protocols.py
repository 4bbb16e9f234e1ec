"""`__array_ufunc__` and `__array_function__`: looks a call up in the table, and applies the keywords that all share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.errors import ArgumentTypeError
from tuner.frontends.numpy import assignment
from tuner.frontends.numpy.creation import CONSTRUCTORS
from tuner.frontends.numpy.numerics import promotes_as
from tuner.frontends.numpy.table import FUNCTIONS, REDUCTIONS, UFUNCS
from tuner.graph.ndarray.refusals import UnsupportedError
from tuner.graph.operations import writes
from tuner.graph.spec import is_python_number, nested
from tuner.graph.tensor import Tensor, Tracer


class Protocols:
    assign = staticmethod(assignment.assign)

    def function(self, function: Any, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
        traced = FUNCTIONS.get(function) or CONSTRUCTORS.get(name.removeprefix("np."))
        if traced is None and not hasattr(function, "_implementation"):  # another constructor, given like=
            raise UnsupportedError(f"{name} with like=")
        if traced is None:
            return _on_values(_graph_of(given, named), name, lambda: function._implementation(*given, **named))
        named = {key: value for key, value in named.items() if value is not np._NoValue}
        if named.get("device") in (None, "cpu"):  # NumPy has no other
            named.pop("device", None)
        signature, out = inspect.signature(traced), named.pop("out", None)
        try:
            bound = signature.bind(*given, **named)
        except TypeError as error:
            raise UnsupportedError(f"{name} with these arguments ({error})") from None
        if "out" in bound.arguments:
            out, bound.arguments["out"] = bound.arguments["out"], None
        result = _as_numpy(traced(*bound.args, **bound.kwargs), given)
        return (
            result if out is None else _stored(out, result, True, "unsafe" if function in _CAST_FREELY else "same_kind")
        )

    def ufunc(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
        name = f"{'np.' * hasattr(np, ufunc.__name__)}{ufunc.__name__}{f'.{method}' * (method != '__call__')}"
        graph, named = _graph_of(inputs, options), dict(options)
        outs, traced, kind = named.pop("out", ()), UFUNCS.get(ufunc.__name__), REDUCTIONS.get(ufunc.__name__)
        if traced and method == "at" and len(inputs) == 3 and ufunc.__name__ in assignment.COMBINING:
            return assignment.combine(ufunc.__name__, *inputs)
        if kind and method == "reduce":
            return self.function(kind.total, inputs, {"axis": 0, **named, "out": next(iter(outs), None)})
        if kind and kind.running and method == "accumulate":
            return self.function(kind.running, inputs, {"axis": 0, **named, "out": next(iter(outs), None)})
        if not traced or method not in ("__call__", "outer"):
            return _on_values(graph, name, lambda: getattr(ufunc, method)(*map(np.asarray, inputs), **options))
        where, dtype, casting = named.pop("where", True), named.pop("dtype", None), named.pop("casting", "same_kind")
        if unknown := named.keys() - {"order", "subok"}:
            raise UnsupportedError(f"{name} with {min(unknown)}=")
        operands = [graph.operand(x, "an operand") for x in inputs]
        if method == "outer":
            left, right = map(graph.tensor, operands)
            operands = [left[(..., *[None] * right.ndim)], right]
        if dtype is not None:
            kinds = map(promotes_as, operands)
            signature = (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)
            wanted = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), signature=signature, casting=casting)
            operands = [graph.tensor(x).astype(each) for x, each in zip(operands, wanted, strict=False)]
        if all(is_python_number(x) or x.was_number for x in operands):  # NumPy's rules hold for those, not Python's
            widest = max(range(len(operands)), key=lambda n: graph.tensor(operands[n]).dtype.kind == "f")
            operands[widest] = graph.tensor(operands[widest]).copy()
        results = _as_numpy(traced(*operands), inputs)
        pairs = zip(results if ufunc.nout > 1 else [results], outs or [None] * ufunc.nout, strict=True)
        stored = [result if out is None else _stored(out, result, where, casting) for result, out in pairs]
        return tuple(stored) if ufunc.nout > 1 else stored[0]


_CAST_FREELY = (np.sum, np.prod, np.mean, np.max, np.min, np.cumsum, np.cumprod)


def _graph_of(given: Sequence[Any], named: Mapping[str, Any]) -> Tracer:
    graph: Tracer = nested([*given, *named.values()], Tensor)[0].graph
    return graph


def _as_numpy(result: Any, given: Sequence[Any]) -> Any:
    """What NumPy computes from a Python number has a dtype of its own."""
    if isinstance(result, Tensor) and result.was_number:
        result = +result if any(result is x for x in given) else result
        result.was_number = False
    return result


def _on_values(graph: Tracer, name: str, call: Callable[[], Any]) -> Any:
    """Leaves a call to NumPy, which suits one that needs only shapes, or only constants. NumPy may hide an error."""
    before = graph.root.array_uses
    try:
        with tracing_user(None):
            result = call()
    except (AttributeError, TypeError, ValueError):
        raise UnsupportedError(name) from None
    if graph.root.array_uses != before:
        raise UnsupportedError(name)
    return result


def _stored(out: Any, result: Any, where: Any, casting: Any) -> Tensor:
    if not isinstance(out, Tensor):
        result.graph.root.array_uses += 1
        raise ArgumentTypeError("out is an array, which cannot hold a traced result; make it with np.empty_like(x)")
    result = out.graph.tensor(result)
    if out.is_scalar or result.ndim > out.ndim or not np.can_cast(result.dtype, out.dtype, casting):
        raise ArgumentTypeError(f"a result of {result.spec} cannot be written to an out of {out.spec}")
    value = out.graph.apply("copy", writes.assigned, result, out.shape, out.dtype)
    out[...] = value if where is True else ops.where(where, value, out)
    return out
