"""A run of an ATen graph's nodes, as a function that can be traced."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tuner import ops
from tuner.backends.ir.sizes.lengths import estimate
from tuner.backends.ir.sizes.symbols import Dim, Size
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.frontends.numpy.arrays import tensor
from tuner.frontends.torch.layouts import Layout, dense_order, lengths_spec
from tuner.frontends.torch.nodes import DTYPES, UnsupportedNodeError, converted, is_assertion, refusal
from tuner.frontends.torch.sizes import expression, hint, length_of, size_of
from tuner.frontends.torch.weights import borrowed
from tuner.graph.spec import Spec
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing


@dataclass(frozen=True, eq=False)
class Segment:
    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    specs: Mapping[Node, Spec]  # of the inputs whose lengths a user has named
    guards: Sequence[Any] = ()  # SymPy relations that the inputs' lengths must meet

    @cached_property
    def is_open(self) -> bool:
        values = (node.meta.get("val") for node in self.inputs)
        sizes = (size for value in values for size in getattr(value, "shape", [value]))
        return any(isinstance(size, torch.SymInt) and not isinstance(expression(size), int) for size in sizes)

    @cached_property
    def output_orders(self) -> list[tuple[int, ...]]:
        """For each output, the order of its axes in memory that PyTorch would give it, unless that is C order."""

        def order(value: Any) -> tuple[int, ...]:
            lists = (
                [list(map(hint, each)) for each in (value.shape, value.stride())]
                if torch.is_tensor(value)
                else [[None]]
            )
            return () if any(None in each for each in lists) else dense_order(*lists)

        return [order(node.meta.get("val")) for node in self.outputs]

    def program(
        self, values: Sequence[Any], layouts: Mapping[int, Layout], keeps_strides: bool
    ) -> tuple[Callable[..., Any], list[Spec]]:
        """The function and its inputs. The `values` that have no layout are constants in it.

        If it `keeps_strides`, its results are transposed to their `output_orders`.
        """
        dims, own = dict[str, Dim](), dict[int, Spec]()
        for position in layouts:
            own[position] = self._spec(self.inputs[position], values[position], dims)
        specs = [layouts[n].specs(spec, values[n], self.inputs[n].name, self.is_open) for n, spec in own.items()]

        def function(*tensors: Tensor) -> Any:
            given: Iterator[Tensor] = iter(tensors)
            with tracing_user(None):
                known = {self.inputs[n]: layouts[n].traced(given, spec, self.is_open) for n, spec in own.items()}
                constants = {node: values[n] for n, node in enumerate(self.inputs) if n not in layouts}
                results = self._results(known, constants)
                orders = self.output_orders if keeps_strides else [()] * len(results)
                results = [
                    tensor(x).transpose(order) if order else tensor(x) for x, order in zip(results, orders, strict=True)
                ]
                return results[0] if len(results) == 1 else tuple(results)

        names = [self.inputs[n].name for n, each in zip(own, specs, strict=True) for _ in each]
        vars(function)["input_names"] = names
        return function, [spec for each in specs for spec in each]

    def _spec(self, node: Node, value: Any, dims: dict[str, Dim]) -> Spec:
        example: Any = node.meta.get("val")
        if node in self.specs:
            return self.specs[node]
        if isinstance(example, torch.SymInt) and value >= 0:
            return lengths_spec([length_of(example, dims, value)])
        if isinstance(example, torch.SymFloat):
            return Spec((), np.float64)
        if what := refusal(example) if torch.is_tensor(example) else f"an input of {value!r:.40}":
            raise UnsupportedNodeError(next(each for each in self.nodes if each in node.users), what)
        actual = value.shape if torch.is_tensor(value) else [None] * example.ndim
        return Spec([length_of(n, dims, m) for n, m in zip(example.shape, actual, strict=True)], DTYPES[example.dtype])

    def _results(self, known: dict[Node, Any], constants: Mapping[Node, Any]) -> list[Any]:
        graph, sizes = tracing.get(), dict[str, Size]()
        assert graph
        for node, x in list(known.items()):
            is_size = isinstance(example := node.meta["val"], torch.SymInt)
            known[node] = x.shape[0] if is_size else x
            sizes |= zip(
                map(str, map(expression, [example] if is_size else getattr(example, "shape", ()))),
                x.shape,
                strict=False,
            )
        for guard in self.guards:
            with suppress(KeyError):
                graph.require(size_of(guard, sizes), partial(_refusal, guard, sizes))

        def value_of(node: Node) -> Any:
            return known[node] if node in known else _constant(constants[node])

        for node in _needed(self.nodes, self.outputs):
            graph.nodes.current_name = node.name
            if node.op == "get_attr":
                known[node] = _attribute(node)
            else:
                known[node] = converted(node, value_of)
            for each in node.all_input_nodes:
                if all(user in known for user in each.users) and each not in self.outputs:
                    known[each] = None  # so that a constant which has been folded is freed
        failures = sum(known[node] for node in self.nodes if is_assertion(node))
        return _after(failures, list(map(value_of, self.outputs)))


def _after(failures: Size, results: list[Any]) -> list[Any]:
    """Makes the smallest result depend on the number of failed assertions, or no kernel would compute that."""
    if isinstance(failures, int):
        return results
    tensors = list(map(tensor, results))
    n = min(range(len(tensors)), key=lambda n: estimate(tensors[n].size) or math.inf)
    gated = ops.where(tensor(failures) == 0, tensors[n], np.zeros((), tensors[n].dtype))
    return [*results[:n], gated, *results[n + 1 :]]


def _refusal(guard: Any, sizes: Mapping[str, Size]) -> str:
    names = ", ".join(f"{each} is {sizes[str(each)]}" for each in sorted(guard.free_symbols, key=str))
    return f"the program was exported for lengths with {guard}, where {names}"


def _attribute(node: Node) -> Any:
    value = reduce(getattr, str(node.target).split("."), node.graph.owning_module)
    if what := refusal(value) if isinstance(value, torch.Tensor) else "a loop or a branch":
        raise UnsupportedNodeError(node, what)
    return _constant(value)


def _constant(value: Any) -> Any:
    return tensor(borrowed(value)) if isinstance(value, torch.Tensor) else value


def _needed(nodes: Sequence[Node], outputs: Collection[Node]) -> list[Node]:
    needed = {*outputs, *filter(is_assertion, nodes)}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed]
