"""One lowering of a program, and its versions with different configs, as entrants of a race."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.linker import with_choices
from tuner.backends.runtime.plan import Plan
from tuner.compiled.linking import linked, with_packed_weights
from tuner.database.records import config_text
from tuner.measure.bench import Bench
from tuner.measure.races import Call
from tuner.measure.timing import Heat
from tuner.measure.worker import Outcome
from tuner.passes.program import Program
from tuner.templates.scheduling.algorithm import Packing
from tuner.templates.scheduling.space import Config
from tuner.templates.variants import Variants, Wish
from tuner.tuning.kernels.kernel import FIRST_TIMEOUT
from tuner.tuning.programs.jobs import Sample
from tuner.tuning.terms import Job

NO_TIME = 1e-9


class RaceError(Exception):
    """The program could not be run as a whole: there was no time for it, or it failed."""


class Lowered:
    def __init__(self, program: Program, choices: Config, inputs: Sequence[Any], name: str | None) -> None:
        self.program, self.choices = program, choices
        self.samples = [Sample(program, lengths, inputs, name) for lengths, _ in program.typical]

    @cached_property
    def jobs(self) -> list[Job | None]:
        """One for each element of a race's sample."""
        return [job for sample in self.samples for job in sample.jobs]

    @cached_property
    def uses(self) -> dict[str, list[int]]:
        """For each kernel's key, its positions among the `jobs`."""
        uses = defaultdict(list)
        for position, job in enumerate(self.jobs):
            if job:
                uses[job.workload.key].append(position)
        return dict(uses)


class Version(NamedTuple):
    lowered: Lowered
    configs: Mapping[str, Config]  # by key; a kernel that is left out has its default

    def is_same(self, other: "Version") -> bool:
        return self.lowered is other.lowered and self.configs == other.configs


def times_of(heats: Sequence[Heat[Array]], positions: Any = slice(None)) -> list[Heat[float]]:
    """The heats with the time of some kernels together, or else of all."""
    return [
        Heat([[max(float(sample[positions].sum()), NO_TIME) for sample in each] for each in heat.rounds], heat.crowding)
        for heat in heats
    ]


class _Planned(NamedTuple):
    plan: Plan
    packings: Mapping[int, Packing]


class Entrants:
    """Builds versions of one program. They share their kernels, their packed weights and their inputs."""

    def __init__(self, bench: Bench, seed: int) -> None:
        self._bench, self._seed = bench, seed
        self._built: dict[object, _Planned] = {}
        self._packed: dict[tuple[int, Packing], tuple[Array, Array]] = {}  # the latest race's, with their sources
        self._arguments: dict[int, list[Array]] = {}

    def missing(self, version: Version) -> int:
        """How many of its kernels are still to be built."""
        return len(self._wanted(version).keys() - self._built.keys())

    def calls(self, versions: Sequence[Version], deadline: float) -> list[list[Call]]:
        wanted = {key: each for version in versions for key, each in self._wanted(version).items()}
        self._build({key: each for key, each in wanted.items() if key not in self._built}, deadline)
        earlier, self._packed = self._packed, {}

        def pack(packing: Packing, weights: Array) -> Array:
            if (key := (id(weights), packing)) not in self._packed:
                self._packed[key] = earlier.get(key) or (weights, packing.pack(weights))
            return self._packed[key][1]

        def call(version: Version, number: int) -> Call:
            program, sample = version.lowered.program, version.lowered.samples[number]
            kernels = [self._built[key] for key, _ in self._steps(version, number)]
            own = with_packed_weights(replace(program, constants=dict(program.constants)), kernels, pack)
            plan, reads, writes, _ = linked(own, kernels)
            if number not in self._arguments:
                self._arguments[number] = sample.arguments(np.random.default_rng(self._seed))
            values = {**dict(enumerate(self._arguments[number])), **own.constants}
            given = program.lengths_of([sample.lengths.of(spec.shape) for spec in program.arguments])
            results = [writes.index(value) for value, _ in program.results]
            return Call(plan, [values[n] for n in reads], given, program.checks, len(kernels), results)

        return [[call(version, n) for n in range(len(version.lowered.samples))] for version in versions]

    def _wanted(self, version: Version) -> dict[object, tuple[Variants, Lengths | None]]:
        return dict(each for n in range(len(version.lowered.samples)) for each in self._steps(version, n))

    def _steps(self, version: Version, number: int) -> Iterator[tuple[object, tuple[Variants, Lengths | None]]]:
        """Each step's kernel as `compile` would make it, and its lengths if those are known before the program runs."""
        program, lengths = version.lowered.program, version.lowered.samples[number].lengths
        given = dict(program.lengths_of([lengths.of(spec.shape) for spec in program.arguments]))
        for step in program.steps:
            wishes = [Wish(own, version.configs.get(each.key) if each else None) for own, each in program.tunable(step)]
            is_known = bool(step.workload.dims) and given.keys() >= set(step.workload.dims)
            key = step.workload, number * is_known, *(config_text(wish.config or {}) for wish in wishes)
            yield key, (Variants(step.workload, self._bench.device, wishes), lengths if is_known else None)

    def _build(self, wanted: Mapping[object, tuple[Variants, Lengths | None]], deadline: float) -> None:
        def plans() -> Iterator[Plan]:
            for variants, lengths in wanted.values():
                if time.monotonic() > deadline:
                    return
                plan = variants.plan() if lengths is None else variants.lazy_plan()
                if lengths is not None and plan.choices:  # only the variant for these lengths is built
                    plan = with_choices(plan, [choice.plan_for(lengths) for choice in plan.choices])
                if plan.choices:
                    raise RaceError("a kernel is compiled for each shape as it comes")
                yield plan

        built = self._bench.build(plans(), False, FIRST_TIMEOUT, deadline)
        for (key, (variants, _)), plan in zip(wanted.items(), built, strict=False):
            if isinstance(plan, Outcome):
                raise RaceError(plan.message)
            if plan:
                self._built[key] = _Planned(plan, variants.packings)
        if not self._built.keys() >= wanted.keys():
            raise RaceError("compiling it would take too much of the time")
