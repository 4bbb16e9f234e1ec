"""Lowers a Graph for a device: quantised layers, casts, rewrites, layouts, and then fusion."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuner.backends.ir.sizes.symbols import Dim, Size, dims_of
from tuner.backends.runtime.device import Array, Device
from tuner.backends.runtime.plan import Slot
from tuner.graph.control import Control, Result
from tuner.graph.graph import Graph, Value
from tuner.graph.nodes import Nodes
from tuner.graph.operations.arguments import require_one_of
from tuner.passes.casts import flood_fill
from tuner.passes.fusion import fuse
from tuner.passes.layouts import channels_last
from tuner.passes.program import Flow, Program, Scope
from tuner.passes.quantised.moves import moved_codes
from tuner.passes.quantised.products import integer_product
from tuner.passes.quantised.weights import narrow_weights
from tuner.passes.rewrites.activations import activation
from tuner.passes.rewrites.attention import attention
from tuner.passes.rewrites.global_pools import global_pool
from tuner.passes.rewrites.normalisation import normalisation
from tuner.passes.rewrites.resize_reduction import resize_into_reduction
from tuner.passes.rewrites.rewriter import Rule, rewrite
from tuner.passes.rewrites.row_totals import row_total
from tuner.passes.rewrites.separable import any_separable, separable
from tuner.passes.rewrites.siblings import siblings
from tuner.passes.steps import Step
from tuner.passes.typical import Typical, typical_lengths
from tuner.templates.operators.views import Transpose
from tuner.templates.operators.workload import Input
from tuner.templates.scheduling.space import Config, Pick

CASTS = ("flood_fill", "none")
_RULES: dict[str, Rule] = {
    "resize_into_reduction": resize_into_reduction,
    "row_totals": row_total,
    "attention": attention,
    "normalisations": normalisation,
    "activations": activation,
    "separable": separable,
    "small_separable": any_separable,
    "siblings": siblings,
    "global_pools": global_pool,
}
_QUANTISED: Sequence[Sequence[Rule]] = ([moved_codes, integer_product], [narrow_weights])
_OFF_BY_DEFAULT = {"small_separable"}


def lower(graph: Graph, device: Device, pick: Pick) -> Program:
    """Each pass is a knob, so `Space(partial(lower, graph, device))` holds all of a graph's programs."""
    passes = _Passes(
        moves_casts=pick("casts", CASTS, "flood_fill") == "flood_fill",
        rules=[rule for name, rule in _RULES.items() if pick(name, (False, True), name not in _OFF_BY_DEFAULT)],
        channels_last=pick("channels_last", (False, True), True),
        several_results=pick("several_results", (False, True), True),
    )
    lowering = _Lowering(device, passes, typical_lengths(graph))
    whole = lowering.scope(graph, range(len(graph.results)), set(), ())
    return Program(
        arguments=tuple(spec for _, spec in graph.arguments.values()),
        names=tuple(name for name, _ in graph.arguments.values()),
        constants=lowering.constants,
        steps=tuple(lowering.steps),
        order=whole.order,
        results=tuple((number, Value(graph, *x).spec) for number, x in zip(whole.results, graph.results, strict=True)),
        returns_tuple=graph.returns_tuple,
        narrowed=tuple(graph.narrowed),
        pinned=graph.pinned,
        checks=whole.checks,
        typical=lowering.typical,
        refused_modes=graph.refused_modes,
        result_names=graph.result_names,
        writes=graph.writes,
    )


def lowering_knobs() -> Config:
    """The defaults of the knobs that tuning may change."""
    return {name: name not in _OFF_BY_DEFAULT for name in (*_RULES, "channels_last", "several_results")}


def lower_with(graph: Graph, device: Device, config: Config | None = None) -> Program:
    """The knobs that the config leaves out have their defaults."""
    config = config or {}
    require_one_of(config.get("casts", CASTS[0]), "casts", CASTS)
    return lower(graph, device, Pick.like(config))


class _Passes(NamedTuple):
    moves_casts: bool
    rules: Sequence[Rule]
    channels_last: bool
    several_results: bool


class _Lowering:
    """Collects the steps and the constants of a graph and its bodies. Each gets a range of value numbers of its own."""

    def __init__(self, device: Device, passes: _Passes, typical: tuple[Typical, ...]) -> None:
        self.device, self.passes, self.typical = device, passes, typical
        self.steps, self.constants, self._values = list[Step](), dict[int, Array](), 0

    def scope(self, graph: Graph, wanted: Iterable[int], bound: set[Dim], margins: tuple[Size, ...]) -> Scope:
        """Lowers the `wanted` results. The counts in `bound` are known, and it runs only where the `margins` hold."""
        nodes, results, steps, stored = self._fused(graph, [graph.results[position].number for position in wanted])
        base, self._values = self._values, self._values + len(nodes)
        outputs = nodes.readers(nodes.sources(stored))
        controls = {number: op for number in nodes.sources(stored) if isinstance(op := nodes[number].op, Control)}
        bound = bound.union(filter(None, (step.workload.count for step in steps)))
        bound.update(each.dim for op in controls.values() for each in op.found)
        checks = tuple(check for check in graph.checks.values() if not check.needs_any(graph.counts.keys() - bound))
        failing = [check for check in checks if any(lengths[check.margin] < 0 for lengths, _ in self.typical)]
        margins += tuple(check.margin for check in failing if graph.parent and not check.needs_any(graph.counts))
        order, read = list[int | Flow](), set[int]()
        units: dict[int, Step | Control] = {**{step.writes[0]: step for step in steps}, **controls}
        for number, step in sorted(units.items()):
            if isinstance(step, Control):
                order.append(self._flow(step, nodes, number, outputs[number], base, bound, margins))
                read.update(nodes[number].operands)
                continue
            counts = graph.counts.keys() & step.workload.dims
            own = margins + tuple(check.margin for check in failing if check.needs_any(counts))
            order.append(len(self.steps))
            reads, writes = _shifted(step.reads, base), _shifted(step.writes, base)
            self.steps.append(step._replace(reads=reads, writes=writes, margins=own))
            read.update(step.reads)
        self.constants |= {base + number: array for number, array in nodes.constants.items() if number in read}
        return Scope(tuple(order), _shifted(nodes.arguments, base), _shifted(results, base), checks)

    def _fused(self, graph: Graph, results: list[int]) -> tuple[Nodes, list[int], Sequence[Step], list[int]]:
        """Runs the passes. Returns the new nodes, the results among them, their steps, and all that must be stored."""
        nodes, numbers, passes = graph.nodes, [*results, *_counting(graph.nodes, results)], self.passes
        for rules in _QUANTISED:  # weights are left to the second sweep only if no integer product has taken them
            nodes, numbers = rewrite(nodes, numbers, rules, self.device, self.typical[0].lengths)
        if passes.moves_casts:
            nodes, numbers = flood_fill(nodes, numbers)
        nodes, numbers = rewrite(nodes, numbers, passes.rules, self.device, self.typical[0].lengths)
        nodes, own = _own_arrays(nodes, numbers[: len(results)], may_repeat=bool(graph.parent))
        stored = own + numbers[len(results) :]
        moved = channels_last(nodes, stored) if passes.channels_last else frozenset()
        return nodes, own, fuse(nodes, stored, moved, passes.several_results), stored

    def _flow(
        self,
        op: Control,
        nodes: Nodes,
        number: int,
        results: Sequence[int],
        base: int,
        bound: set[Dim],
        margins: tuple[Size, ...],
    ) -> Flow:
        """`results` are the `Result` nodes that are read. Other results are dropped, unless the loop needs them."""
        values = {each.position: n for n in results if isinstance(each := nodes[n].op, Result)}
        kept, repeat, operands = _needed(op, values), op.repeat, nodes[number].operands
        # The arguments of a body are a loop's operands, or those of a branch after its condition.
        used = [n for n in range(len(operands) - (not repeat)) if not repeat or n >= repeat.states or n in kept]
        bodies = [self.scope(body, kept, bound, margins) for body in op.bodies]
        reads = [operands[n] for n in (used if repeat else range(len(operands)))]
        writes = []
        for position in kept:
            if position not in values:  # the next value number serves
                self._values += 1
            shape, dtype = op.specs[position].storage_layout()
            writes.append(
                (
                    base + values[position] if position in values else self._values - 1,
                    Slot(f"y{position}", shape, dtype),
                )
            )
        return Flow(
            bodies=tuple(body._replace(arguments=tuple(body.arguments[n] for n in used)) for body in bodies),
            repeat=repeat and repeat._replace(states=sum(position < repeat.states for position in kept)),
            found=tuple(each._replace(output=kept.index(each.output)) for each in op.found),
            reads=tuple((base + n, Slot(f"x{place}", nodes[n].shape, nodes[n].dtype)) for place, n in enumerate(reads)),
            writes=tuple(writes),
        )


def _shifted(numbers: Iterable[int], base: int) -> tuple[int, ...]:
    return tuple(base + number for number in numbers)


def _needed(op: Control, read: Iterable[int]) -> list[int]:
    """The results that are read or give a length, and the states of a loop that those depend on."""
    needed, body = {*read, *(each.output for each in op.found)}, op.bodies[0]
    needed.update([0] if op.repeat and op.repeat.tests else [])
    while op.repeat:
        results = [body.results[position].number for position in needed]
        sources = body.nodes.sources([*results, *_counting(body.nodes, results)])
        if not (states := {number for number in sources if number < op.repeat.states} - needed):
            break
        needed |= states
    return sorted(needed)


def _counting(nodes: Nodes, results: Sequence[int]) -> list[int]:
    """The nodes that find a count which a result depends on. It may use only the count, and none of their elements."""
    finders = {dims_of(node.shape)[0]: number for number, node in enumerate(nodes) if node.op.finds_count}
    finders |= {each.dim: n for n, (op, *_) in enumerate(nodes) if isinstance(op, Control) for each in op.found}
    found = dict[int, None]()
    while finders:
        live = nodes.sources([*results, *found])
        if not (wanted := finders.keys() & set(dims_of(size for number in live for size in nodes[number].sizes()))):
            break
        found |= dict.fromkeys(sorted(map(finders.pop, wanted)))
    return list(found)


def _own_arrays(nodes: Nodes, results: list[int], may_repeat: bool) -> tuple[Nodes, list[int]]:
    """Adds copies, so that every result is an array which some step has written. Unless it `may_repeat`, its own."""
    nodes, own, taken = nodes.snapshot(), list[int](), set[int]()
    for number in results:
        node = nodes[number]
        if isinstance(node.op, Input) or (number in taken and not may_repeat):
            copy = Transpose(tuple(range(len(node.shape))))
            nodes.append(node._replace(op=copy, operands=(number,), label="", note=""))
            number = len(nodes) - 1
        own.append(number)
        taken.add(number)
    return nodes, own
