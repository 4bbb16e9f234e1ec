"""Lowers a Graph for a device: casts, rewrites, layouts, and then fusion."""

from tuner.backends.ir.sizes.symbols import dims_of
from tuner.backends.runtime.device import Device
from tuner.graph.graph import Graph, Value
from tuner.graph.nodes import Nodes
from tuner.graph.operations.arguments import require_one_of
from tuner.passes.casts import flood_fill
from tuner.passes.fusion import fuse
from tuner.passes.layouts import channels_last
from tuner.passes.program import Program
from tuner.passes.rewrites.resize_reduction import resize_into_reduction
from tuner.passes.rewrites.rewriter import Rule, rewrite
from tuner.passes.rewrites.row_totals import row_total
from tuner.passes.typical import typical_lengths
from tuner.templates.operators.views import Transpose
from tuner.templates.operators.workload import Input
from tuner.templates.scheduling.space import Config, Pick

CASTS = ("flood_fill", "none")
_RULES: dict[str, Rule] = {"resize_into_reduction": resize_into_reduction, "row_totals": row_total}


def lower(graph: Graph, device: Device, pick: Pick) -> Program:
    """Each pass is a knob, so `Space(partial(lower, graph, device))` holds all of a graph's programs."""
    nodes, results = graph.nodes, [x.number for x in graph.results]
    numbers = [*results, *_counting(graph)]
    if pick("casts", CASTS, "flood_fill") == "flood_fill":
        nodes, numbers = flood_fill(nodes, numbers)
    rules = [rule for name, rule in _RULES.items() if pick(name, (False, True), True)]
    nodes, numbers = rewrite(nodes, numbers, rules, device)
    nodes, own = _own_arrays(nodes, numbers[: len(results)])
    stored = own + numbers[len(results) :]
    moved = channels_last(nodes, stored) if pick("channels_last", (False, True), True) else frozenset()
    steps = fuse(nodes, stored, moved, several_results=pick("several_results", (False, True), True))
    needed, counted = {n for step in steps for n in step.reads}, {step.workload.count for step in steps}
    unused = graph.counts.keys() - counted
    checks = tuple(check for check in graph.checks.values() if not check.needs_any(unused))
    return Program(
        arguments=tuple(spec for _, spec in graph.arguments.values()),
        names=tuple(name for name, _ in graph.arguments.values()),
        constants={number: array for number, array in nodes.constants.items() if number in needed},
        steps=steps,
        results=tuple((number, Value(graph, *x).spec) for number, x in zip(own, graph.results, strict=True)),
        returns_tuple=graph.returns_tuple,
        narrowed=tuple(graph.narrowed),
        pinned=graph.pinned,
        checks=checks,
        typical=typical_lengths(graph),
        refused_modes=graph.refused_modes,
        result_names=graph.result_names,
    )


def lower_with(graph: Graph, device: Device, config: Config | None = None) -> Program:
    """The knobs that the config leaves out have their defaults."""
    config = config or {}
    require_one_of(config.get("casts", CASTS[0]), "casts", CASTS)
    return lower(graph, device, Pick.like(config))


def _counting(graph: Graph) -> list[int]:
    """The nodes whose count a result depends on. It may use only the count, and none of their elements."""
    nodes, found = graph.nodes, dict[int, None]()
    finders = {dims_of(node.shape)[0]: number for number, node in enumerate(nodes) if node.op.finds_count}
    while finders:
        live = nodes.sources([*(x.number for x in graph.results), *found])
        if not (wanted := finders.keys() & set(dims_of(size for number in live for size in nodes[number].sizes()))):
            break
        found |= dict.fromkeys(sorted(map(finders.pop, wanted)))
    return list(found)


def _own_arrays(nodes: Nodes, results: list[int]) -> tuple[Nodes, list[int]]:
    """Adds copies, so that every result is an array of its own, which some kernel has written."""
    nodes, own = nodes.snapshot(), dict[int, None]()
    for number in results:
        node = nodes[number]
        if isinstance(node.op, Input) or number in own:
            copy = Transpose(tuple(range(len(node.shape))))
            nodes.append(node._replace(op=copy, operands=(number,), label="", note=""))
            number = len(nodes) - 1
        own[number] = None
    return nodes, list(own)
