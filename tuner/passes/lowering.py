"""Lowers a Graph for a device: casts, rewrites, layouts, and then fusion."""

from functools import partial

from tuner.backends.runtime.device import Device
from tuner.graph.graph import Deferred, Graph, Held, Value
from tuner.graph.nodes import Nodes
from tuner.graph.operations.arguments import require_one_of
from tuner.graph.tensor import placeholder_length
from tuner.passes.casts import flood_fill
from tuner.passes.fusion import fuse
from tuner.passes.layouts import channels_last
from tuner.passes.program import Program, Rest
from tuner.passes.rewrites.resize_reduction import resize_into_reduction
from tuner.passes.rewrites.rewriter import Rule, rewrite
from tuner.passes.rewrites.row_totals import row_total
from tuner.passes.steps import Step
from tuner.templates.operators.views import Transpose
from tuner.templates.operators.workload import OPEN, Input
from tuner.templates.scheduling.space import Config, Pick

CASTS = ("flood_fill", "none")
_RULES: dict[str, Rule] = {"resize_into_reduction": resize_into_reduction, "row_totals": row_total}
_PLACEHOLDER_COUNT = 1008
_PLACEHOLDER_ELEMENTS = 1 << 21


def lower(graph: Graph, device: Device, pick: Pick) -> Program:
    """Each pass is a knob, so `Space(partial(lower, graph, device))` holds all of a graph's programs."""
    live = graph.nodes.sources(x.number for x in graph.results)
    calls = {n: op for n in live if isinstance(op := graph.nodes[n].op, Deferred)}
    held = {x.number: x for call in calls.values() for x in call.given if isinstance(x, Held) and x.number not in calls}
    carried = [number for number in held if number not in graph.nodes.constants]
    now = [x.number for x in graph.results if x.number not in calls]
    nodes, steps, own, reads = _passes(graph.nodes, now, carried, device, pick)

    later = [x.number for x in graph.results if x.number in calls]
    writes, rest = range(len(nodes), len(nodes) + len(later)), None
    specs = tuple(spec for _, spec in graph.arguments.values())
    if calls:
        most = _PLACEHOLDER_ELEMENTS if any(None in spec.shape for spec in specs) else _PLACEHOLDER_COUNT
        shapes = [graph.nodes[n].shape for n in carried if OPEN in graph.nodes[n].shape]
        rest = Rest(
            calls=calls,
            constants={number: graph.nodes.constants[number] for number in held if number in graph.nodes.constants},
            inputs={n: Value(graph, *held[n]).spec for n in carried},
            outputs=tuple(later),
            reads=tuple(reads),
            writes=tuple(writes),
            names=tuple(graph.arguments[n][0] if n in graph.arguments else "a result" for n in carried),
            lower=partial(lower_with, device=device, config=dict(pick.config)),
            placeholder_length=placeholder_length(shapes, _PLACEHOLDER_ELEMENTS, most),
        )
    needed, firsts, seconds = {*reads, *(n for step in steps for n in step.reads)}, iter(own), iter(writes)
    return Program(
        arguments=specs,
        names=tuple(name for name, _ in graph.arguments.values()),
        constants={number: array for number, array in nodes.constants.items() if number in needed},
        steps=steps,
        results=tuple((next(seconds if x.number in calls else firsts), Value(graph, *x).spec) for x in graph.results),
        returns_tuple=graph.returns_tuple,
        narrowed=tuple(graph.narrowed),
        pinned=graph.pinned,
        rest=rest,
        refused_modes=graph.refused_modes,
        result_names=graph.result_names,
    )


def lower_with(graph: Graph, device: Device, config: Config | None = None) -> Program:
    """The knobs that the config leaves out have their defaults."""
    config = config or {}
    require_one_of(config.get("casts", CASTS[0]), "casts", CASTS)
    return lower(graph, device, Pick.like(config))


def _passes(
    nodes: Nodes, results: list[int], carried: list[int], device: Device, pick: Pick
) -> tuple[Nodes, tuple[Step, ...], list[int], list[int]]:
    """The new nodes, the steps that compute them, and the numbers there of the results and of the `carried` values."""
    numbers = results + carried
    if pick("casts", CASTS, "flood_fill") == "flood_fill":
        nodes, numbers = flood_fill(nodes, numbers)
    rules = [rule for name, rule in _RULES.items() if pick(name, (False, True), True)]
    nodes, numbers = rewrite(nodes, numbers, rules, device)
    nodes, own = _own_arrays(nodes, numbers[: len(results)])
    stored = own + numbers[len(results) :]
    moved = channels_last(nodes, stored) if pick("channels_last", (False, True), True) else frozenset()
    steps = fuse(nodes, stored, moved, several_results=pick("several_results", (False, True), True))
    return nodes, steps, own, stored[len(own) :]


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
