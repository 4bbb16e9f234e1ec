"""The variants of a kernel, which together take every length.

The first is for the typical lengths. A schedule may need more than that its extents are not empty, such as a row that
fills a vector. Each next variant gives up one such assumption, and the last needs nothing. A call runs the first
variant whose needs it meets. All of them read one copy of the packed weights.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from tuner.backends.ir.sizes.functions import either, is_at_least, substituted
from tuner.backends.ir.sizes.lengths import Evaluator, Lengths
from tuner.backends.ir.sizes.symbols import Atom, Size, terms_of
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.linker import extended
from tuner.backends.runtime.plan import Choose, Plan
from tuner.backends.runtime.runner import KEPT_SIZES
from tuner.errors import NotTunedError
from tuner.templates.fusion.output_map import can_fuse_epilogue
from tuner.templates.operators.views import Slice
from tuner.templates.operators.workload import Workload
from tuner.templates.registry import algorithms_for, schedule_for
from tuner.templates.scheduling.algorithm import Packing, Strides
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.sizing import ANY_EXTENT, Sizing
from tuner.templates.scheduling.space import ALGORITHM, Config

_MOST_RELAXED = 2
"""After this many single assumptions, the next variant gives up all of them."""


class Wish(NamedTuple):
    """Typical lengths, and the config that is wanted there."""

    lengths: Lengths
    config: Config | None = None


class _Variant(NamedTuple):
    margins: list[Size]  # it is right where none of these is negative
    plan: Plan


class Variants:
    def __init__(
        self,
        workload: Workload,
        device: Device,
        wishes: Sequence[Wish],
        strides: Strides | None = None,
        wrong: Sequence[Config] = (),
    ) -> None:
        """`wishes` are in order of falling work. No variant gets a config that is `wrong`."""
        self._workload, self._device, self._wishes, self._strides = workload, device, wishes, strides
        self._wrong = wrong
        self._served: tuple[Evaluator, Plan] | None = None  # a lazy plan's usual variants, and where they run
        self._chains: dict[tuple[int, bool, tuple[bool, ...]], list[_Variant]] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._workload.dims or self._strides)

    @cached_property
    def is_per_shape(self) -> bool:
        """Whether no algorithm takes open lengths, so that each shape is compiled when it comes."""
        return self.is_open and not algorithms_for(self._workload, self._device, self._sizing(0, ()), self._strides)

    def schedule(self) -> Schedule:
        """That of the first variant."""
        if self.is_per_shape:
            return schedule_for(self._workload.at(self._wishes[0].lengths), self._device)
        workload = self._unstretched[0] if self._unstretched else self._workload
        return Schedule(algorithms_for(workload, self._device, self._sizing(0, ()), self._strides))

    @cached_property
    def config(self) -> Config:
        return self._fitted(self.schedule(), self._wishes[0].config)

    @cached_property
    def _algorithm(self) -> str:
        return self.schedule().configured(self.config).algorithm.name

    @cached_property
    def packings(self) -> Mapping[int, Packing]:
        if self._workload.constant_weights is None or self.is_per_shape:
            return {}
        return self.schedule().algorithms[self._algorithm].packings

    def plan(self) -> Plan:
        """One plan with the launches of all variants, each under its condition."""
        if self.is_per_shape:
            return self.lazy_plan()
        if self._workload.count or not self.is_open:
            return self._variant(0, False, (), 0).plan
        return self._joined(self._all())

    def _joined(self, variants: Iterable[_Variant]) -> Plan:
        whole, unserved = self._frame(), is_at_least(math.prod(self._workload.output.shape), 1)
        names = {slot.name: slot.name for slot in (*whole.inputs, *whole.outputs)}
        for margins, plan in variants:
            holds: Size = 1
            for margin in margins:
                holds = either(is_at_least(margin, 0), holds, 0)
            if (when := either(holds, unserved, 0)) != 0:
                whole, unserved = extended(whole, plan, names, when), either(holds, 0, unserved)
        return whole

    def lazy_plan(self) -> Plan:
        """A plan that builds each variant only when a call needs it."""
        if self._workload.count or not self.is_open:
            return self.plan()
        frame = self._frame()
        names = {slot.name: slot.name for slot in (*frame.inputs, *frame.outputs)}
        return replace(frame, steps=(Choose(partial(self._plan_for, frame), names),))

    def _frame(self) -> Plan:
        if self.is_per_shape:
            return Plan(self._workload.inputs, self._workload.outputs)
        algorithms = algorithms_for(self._workload, self._device, self._sizing(0, ()), self._strides)
        inputs = next(each.inputs for each in algorithms if each.packings == self.packings)
        return Plan(inputs, self._workload.outputs, algorithm=self._algorithm)

    def _plan_for(self, empty: Plan, lengths: Lengths) -> Plan:
        if self._served and max(self._served[0](lengths)):
            return self._served[1]
        if 0 in lengths.of(self._workload.output.shape):
            return empty
        if self.is_per_shape:
            return self._for_shape(self._workload.at(lengths))
        found = next(each for each in self._all(lengths) if min(lengths.of(each.margins), default=0) >= 0)
        usual = [] if self._served else [next(self._in_case(truths)) for truths in self._truths()]
        if all(found.plan is not each.plan for each in usual):
            return found.plan
        # No case is rarer than another, so the first variants of all are compiled together.
        joint = self._joined(usual)
        self._served = Evaluator([0, *(launch.when for launch in joint.launches)]), joint
        return joint

    @cached_property
    def _for_shape(self) -> Callable[[Workload], Plan]:
        return lru_cache(KEPT_SIZES)(self._fixed_plan)

    def _fixed_plan(self, workload: Workload) -> Plan:
        schedule = schedule_for(workload, self._device)
        return schedule.plan(self._fitted(schedule, self._wishes[0].config))

    def _all(self, lengths: Lengths | None = None) -> Iterator[_Variant]:
        """The variants in order. Given `lengths`, those that are known not to serve them are not built."""
        return itertools.chain.from_iterable(self._in_case(truths, lengths) for truths in self._truths())

    def _truths(self) -> Iterator[tuple[bool, ...]]:
        return itertools.product((True, False), repeat=len(self._cases))

    def _in_case(self, truths: tuple[bool, ...], lengths: Lengths | None = None) -> Iterator[_Variant]:
        last, work = len(self._wishes) - 1, self._workload.nbytes
        case = [condition - 1 if truth else -condition for condition, truth in zip(self._cases, truths, strict=True)]
        chains = []
        for number, wish in enumerate(self._wishes):
            # Two typical lengths share the work between them at their geometric mean.
            smaller = self._wishes[min(number + 1, last)].lengths[work]
            margins = case + [work - math.isqrt(wish.lengths[work] * smaller)] * (number < last)
            chains.append((number, bool(self._unstretched), margins + (self._unstretched or (None, []))[1]))
        for number, is_unstretched, margins in chains + [(last, False, case)] * bool(self._unstretched):
            if lengths is not None and min(lengths.of(margins), default=0) < 0:
                continue
            for position in itertools.count():
                needs, plan = self._variant(number, is_unstretched, truths, position)
                yield _Variant(margins + needs, plan)
                if not needs or number < last:
                    break

    def _variant(self, number: int, is_unstretched: bool, truths: tuple[bool, ...], position: int) -> _Variant:
        chain = self._chains.get((number, is_unstretched, truths), [])
        if position == len(chain):
            relaxed = frozenset(min(each.plan.needs, key=lambda extent: extent == ANY_EXTENT) for each in chain)
            is_last = ANY_EXTENT in relaxed or len(relaxed) < len(chain) or len(chain) > _MOST_RELAXED
            is_rare = bool(self._unstretched) and not is_unstretched
            sizing = replace(self._sizing(number, truths), relaxed=relaxed, relaxes_all=is_last or is_rare)
            workload = self._unstretched[0] if self._unstretched and is_unstretched else self._workload
            algorithms = algorithms_for(workload, self._device, sizing, self._strides)
            is_first = not (number or chain or is_rare)
            if not is_first:
                algorithms = [each for each in algorithms if each.packings == self.packings]
            schedule = Schedule(algorithms)
            plan = schedule.plan(self._fitted(schedule, None if chain or is_rare else self._wishes[number].config))
            assert not (sizing.relaxes_all and plan.needs), f"{plan.algorithm} needs {plan.needs} in its last variant"
            chain = self._chains[number, is_unstretched, truths] = [*chain, _Variant(list(plan.needs.values()), plan)]
        return chain[position]

    def _sizing(self, number: int, truths: tuple[bool, ...]) -> Sizing:
        lengths = self._wishes[number].lengths
        truths = truths or tuple(bool(lengths[condition]) for condition in self._cases)
        return Sizing(lengths, cases=dict(zip(self._cases, truths, strict=True)))

    def _fitted(self, schedule: Schedule, wanted: Config | None) -> Config:
        for config in (wanted, None, *(wish.config for wish in self._wishes)):
            if config is not None and config.get(ALGORITHM, "") not in ("", *schedule.algorithms):
                continue
            if (fitted := schedule.space.fit(config) if config else schedule.space.default) not in self._wrong:
                return fitted
        raise NotTunedError(
            f"the default config of {self._workload} gave a wrong answer on {self._device}, and no right config is on "
            "record; run tuner.tune or `tune run` with the same target, threads and db, or mend the template"
        )

    @cached_property
    def _cases(self) -> Sequence[Size]:
        if self._workload.anchor is None:
            return ()
        op, operands, *_ = self._workload.nodes[self._workload.anchor]
        return op.cases(self._workload.nodes[operands[0]])

    @cached_property
    def _unstretched(self) -> tuple[Workload, list[Size]] | None:
        """The workload where no open length of 1 is broadcast, with the margins for that. None if none can be.

        Such a broadcast is a step of 0 or 1 that is known only at run time, and it takes a gather.
        """
        views = (node.op for node in self._workload.nodes if isinstance(node.op, Slice))
        steps = (source[1] for view in views for source in view.sources if source)
        atoms = (atom for step in steps for monomial in terms_of(step) for atom in monomial)
        if not (tests := list(dict.fromkeys(atom for atom in atoms if atom.kind == "=="))) or self._workload.count:
            return None
        workload = self._workload.with_sizes(partial(substituted, values=dict.fromkeys(tests, 1)))
        pairs = [test.operands for test in tests]
        while pairs:  # equal lengths become one expression, so that their loops merge
            a, b = sorted(pairs.pop(), key=lambda x: x.depth if isinstance(x, Atom) else -1)
            if isinstance(b, Atom) and a != b:
                change = partial(substituted, values={b: a})
                workload, pairs = workload.with_sizes(change), [tuple(map(change, pair)) for pair in pairs]
        is_usable = workload.anchor is None or can_fuse_epilogue(workload) or workload.anchor == len(workload.nodes) - 1
        return (workload, [test - 1 for test in tests]) if is_usable else None
