"""The tuning of a program as a whole.

It opens with a profile and a search of the lowering. After its kernels have been searched, their best configs race in
the program, and the program with the winners races its default and its earlier best.
"""

import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from tuner.backends.runtime.device import Array
from tuner.database.choosing.lookup import Lookup
from tuner.database.choosing.programs import may_change, program_task
from tuner.database.records import config_text
from tuner.database.sql.reader import Reader
from tuner.errors import InvalidKernelError
from tuner.graph.graph import Graph
from tuner.measure.races import Race, Raced
from tuner.measure.timing import Heat
from tuner.measure.worker import Outcome
from tuner.passes.lowering import lower_with, lowering_knobs
from tuner.templates.scheduling.space import Config
from tuner.tuning.kernels.kernel import FIRST_TIMEOUT, KernelTuning, TuningContext
from tuner.tuning.programs.jobs import require_typical_lengths
from tuner.tuning.programs.lowered import NO_TIME, Entrants, Lowered, RaceError, Version, times_of
from tuner.tuning.programs.traced import Traced
from tuner.tuning.terms import Job
from tuner.tuning.verdict import Verdict, judge, standard_error

_HEATS = 3
_MOST_CONFIGS = 4
"""Of each kernel, in the race that picks its winner."""
_KERNEL_MARGIN, _PROGRAM_MARGIN = 1.015, 1.005
"""Clear wins in a race. Its timings differ less than those of a kernel alone, and the sum of many less still."""
_STANDARD_ERRORS = 1.5
_MOST_CLOSING = 2.5
"""The play-off gets at most this multiple of its races' time, unless even the shortest one takes longer."""

_log = logging.getLogger("tuner")


class ProgramTuning:
    def __init__(
        self,
        context: TuningContext,
        traced: Traced,
        graph: Graph,
        inputs: Sequence[Any],
        kernel_for: Callable[[Job], KernelTuning],
    ) -> None:
        self._context, self._traced, self._graph, self._inputs = context, traced, graph, inputs
        self._kernel_for, self._entrants = kernel_for, Entrants(context.bench, context.budget.seed)
        self.is_alternative = graph is not traced.graphs[0][0]
        """Whether it is a second trace of a program, whose time does not count again."""
        self._default = self._lower({})
        require_typical_lengths(self._default.program)
        self.title, device = traced.title, context.bench.device
        self._task = program_task(self._default.program, device, traced.title)
        with Lookup(context.recorder.location) as lookup:
            earlier = lookup.lowering(self._default.program, device)
        self.lowered = self._lower(earlier) if earlier else self._default
        kernels = self.kernels(self.lowered)
        self._earlier = Version(self.lowered, _changed(kernels, {key: each.earlier for key, each in kernels.items()}))
        self._trials: list[tuple[Config, Outcome]] = []
        self._run_seconds = self._entry_seconds = self._build_seconds = 0.0
        self._profile: Sequence[Heat[Array]] = ()
        self._seconds: tuple[float, float] | None = None

    @property
    def seconds(self) -> tuple[Any, Any]:
        """The default's time and the winner's: from the program's play-off, or else the sums of its kernels' times."""
        if self._seconds:
            return self._seconds
        results = [self._kernel_for(job).result for job in self.lowered.jobs if job]
        columns = ([each and getattr(each, name) for each in results] for name in ("default_seconds", "best_seconds"))
        default, best = (None if None in own else sum(cast(list[float], own)) for own in columns)
        return default, best

    def _lower(self, choices: Config) -> Lowered:
        program = lower_with(self._graph, self._context.bench.device, {**choices, "casts": self._traced.casts})
        return Lowered(program, choices, self._inputs, self._traced.name)

    def kernels(self, lowered: Lowered | None = None) -> dict[str, KernelTuning]:
        jobs = filter(None, (lowered or self.lowered).jobs)
        return {job.workload.key: self._kernel_for(job) for job in jobs}

    @property
    def is_profiled(self) -> bool:
        return bool(self._profile)

    @property
    def is_whole(self) -> bool:
        """Whether there is more to the program than one kernel."""
        return len(self._default.program.steps) > 1 and bool(self._default.uses)

    def _race(self, versions: Sequence[Version], heats: int, seconds: float, deadline: float) -> Raced:
        """Raises RaceError if building the entrants lasts past the deadline, or if one fails."""
        bench, missing, started = self._context.bench, sum(map(self._entrants.missing, versions)), time.monotonic()
        try:
            request = Race(self._entrants.calls(versions, deadline), heats, seconds)
        except InvalidKernelError as error:
            raise RaceError(str(error)) from None
        built = time.monotonic()
        timeout = min(max(deadline - built, 0), FIRST_TIMEOUT) + 2 * (seconds + self._least(len(versions))) + 1
        raced = bench.race(request, timeout)
        if isinstance(raced, Outcome):
            raise RaceError(raced.message)
        if not self.is_profiled:
            self._run_seconds = _median(times_of(raced.heats), 0)
            self._build_seconds = (built - started) / max(missing, 1)
            self._entry_seconds = max(time.monotonic() - built - seconds, 0) + 0.05 * (built - started)
        return raced

    def _least(self, entrants: int) -> float:
        """The seconds that the shortest race takes."""
        return self._entry_seconds * (1 + entrants) / 2 + entrants * (1 + 2 * _HEATS) * self._run_seconds

    def profile(self, deadline: float) -> None:
        """Tells each kernel its share of a real run. If the program cannot be run, its kernels are tuned apart."""
        if all(kernel.may_use_default for kernel in self.kernels().values()):
            with suppress(RaceError):
                seconds = min(0.3, max(deadline - time.monotonic(), 0) / 20)
                self._profile = self._race([self._earlier], 1, seconds, deadline).heats
                self._note(self.lowered, self._profile, 0)

    def _note(self, lowered: Lowered, heats: Sequence[Heat[Array]], entrant: int) -> None:
        """A kernel that did not run, such as one in a branch that was not taken, gets no share, and is tuned apart."""
        own = [Heat([[each[entrant]] for each in rounds], load) for rounds, load in heats]
        for key, kernel in self.kernels(lowered).items():
            kernel.is_unreached = (seconds := _median(times_of(own, lowered.uses[key]), 0)) <= NO_TIME
            kernel.shares.pop(self, None)
            kernel.shares |= {} if kernel.is_unreached else {self: seconds}

    def search_lowering(self, deadline: float, report: Callable[[str], None]) -> None:
        """Changes one choice at a time, and keeps each change that wins a race. Both sides have default configs."""
        context, best, knobs = self._context, self.lowered, lowering_knobs()
        with Reader(context.recorder.location) as reader:
            tried = {config_text(record.config) for record in reader.records(self._task, "search")}
        # Another layout changes every kernel, so it is the dearest to try.
        for name in sorted(knobs, key=lambda name: (name == "channels_last", knobs[name])):
            choices = {**best.choices, name: not best.choices.get(name, knobs[name])}
            choices = {each: value for each, value in choices.items() if value != knobs.get(each)}
            seconds = min(1.5, max(0.3, 30 * self._run_seconds))
            if time.monotonic() + seconds + self._least(2) > deadline:
                break
            if config_text(choices) in tried or not may_change(name, best.program):
                continue
            other = self._lower(choices)
            versions = [Version(best, {}), Version(other, {})]
            needed = self._build_seconds * sum(map(self._entrants.missing, versions)) + seconds + self._least(2)
            if _is_same(best, other) or time.monotonic() + needed > deadline:
                continue
            if not all(kernel.may_use_default for kernel in self.kernels(other).values()):
                continue
            report(f"{name}={choices.get(name, knobs[name])}")
            try:
                heats, (_, agrees) = self._race(versions, _HEATS, seconds, deadline)
            except RaceError:
                continue
            verdict = self._judge(times_of(heats), 0, None, _PROGRAM_MARGIN)
            unit = verdict.seconds[0] if best is self._default else None
            failure = Outcome("error", message="its results differ from those of the lowering before it")
            self._trials.append((choices, Outcome("ok", verdict.seconds[1], unit) if agrees else failure))
            if agrees and verdict.winner:
                best = other
                self._note(best, heats, 1)
        self.lowered = best

    def _judge(self, heats: Sequence[Heat[float]], default: int, earlier: int | None, margin: float) -> Verdict:
        """The margin grows where the rounds are too few, or too noisy, to show one that small."""
        device, margin = self._context.bench.device, max(margin, math.exp(_STANDARD_ERRORS * standard_error(heats)))
        return judge(heats, default, earlier, device.threads if device.is_host else 1, margin)

    def _columns(self, most: int) -> list[Version]:
        """The n-th version has each kernel's n-th entrant, or else its default."""
        kernels = self.kernels()
        entrants = {key: kernel.finalists(most) for key, kernel in kernels.items()}
        return [
            Version(self.lowered, _changed(kernels, {key: own[n] for key, own in entrants.items() if n < len(own)}))
            for n in range(max(map(len, entrants.values())))
        ]

    def closing_seconds(self, racing: float) -> float:
        """The time to keep for the play-off, if its races may last `racing` seconds in all."""
        return max(self._needed(0, 1), min(self._needed(racing, _MOST_CONFIGS), _MOST_CLOSING * racing))

    def _needed(self, racing: float, most: int) -> float:
        """For a play-off with so many configs of each kernel. With 1, only the whole program races."""
        counts = [len(kernel.finalists(max(most, 2))) for kernel in self.kernels().values()]
        is_first = self._earlier.is_same(Version(self._default, {}))
        choosing = max(racing / 2, self._least(max(2, *counts))) * (most > 1)
        return self._build_seconds * (sum(counts) - len(counts)) + choosing + max(racing / 2, self._least(3 - is_first))

    def close(self, racing: float, deadline: float) -> None:
        """Holds the play-off, and records its winners. If it cannot be held, each kernel is left to hold its own."""
        for choices, outcome in self._trials:
            self._context.recorder.add(self._task, "search", choices, outcome)
        lowerings = dict.fromkeys([self._default, self._earlier.lowered, self.lowered])
        if all(kernel.may_use_default for each in lowerings for kernel in self.kernels(each).values()):
            try:
                self._play_off(racing, deadline)
            except RaceError as error:
                _log.warning(
                    "%s could not be timed as a whole: %s", self.title.encode("unicode_escape").decode(), error
                )

    def _race_kernels(self, most: int, seconds: float) -> dict[str, tuple[Config, float | None]]:
        """Each kernel's winner within the program, and its speed-up."""
        heats, winners = self._race(self._columns(most), _HEATS, seconds, math.inf).heats, {}
        for key, kernel in self.kernels().items():
            if not kernel.is_unreached:
                own, uses = kernel.finalists(most), self.lowered.uses[key]
                # One heat of all the rounds: in a short one, a single stall would outweigh a large gain.
                rounds = [each[: len(own)] for heat in times_of(heats, uses) for each in heat.rounds]
                times = [Heat(rounds, statistics.median(heat.crowding for heat in heats))]
                earlier = own.index(kernel.earlier) if kernel.has_won and kernel.earlier in own else None
                winner, taken, _ = self._judge(times, 0, earlier, _KERNEL_MARGIN)
                kernel.record_play_off(own, [each / len(uses) for each in taken])
                winners[key] = own[winner], taken[0] / taken[winner]
        return dict(winners)

    def _play_off(self, racing: float, deadline: float) -> None:
        fitting = (n for n in range(_MOST_CONFIGS, 1, -1) if time.monotonic() + self._needed(0, n) < deadline)
        kernels, most = self.kernels(), next(fitting, 1)
        if len(self._columns(most)) > 1:
            spare = deadline - time.monotonic() - self._needed(0, most) + self._least(most)
            choices = self._race_kernels(most, min(racing, spare) / 2)
        else:
            choices = {key: kernel.choice_alone for key, kernel in kernels.items() if not kernel.is_unreached}
        chosen = {key: config for key, (config, _) in choices.items()}
        versions: list[Version] = []
        for version in (Version(self._default, {}), self._earlier, Version(self.lowered, _changed(kernels, chosen))):
            versions += [version] * (not any(map(version.is_same, versions)))
        spare = deadline - time.monotonic() - self._entry_seconds * (1 + len(versions)) / 2
        spare = min(max(spare, racing / 4), racing)
        heats = self._race(versions, _HEATS, spare, math.inf).heats if versions[1:] else self._profile
        earlier = next(n for n, version in enumerate(versions) if version.is_same(self._earlier))
        winner, seconds, _ = self._judge(times_of(heats), 0, earlier or None, _PROGRAM_MARGIN)
        if seconds[winner] > seconds[0]:
            _log.warning("Other processes were using the cores, so the earlier best was kept. Tune again when quiet.")
        self._record(self._with_standing(versions[winner], heats, winner, earlier), heats, winner, choices)
        self._context.recorder.add(
            self._task, "winner", self.lowered.choices, Outcome("ok", seconds[winner], seconds[0])
        )
        self._seconds = seconds[0], seconds[winner]

    def _with_standing(self, version: Version, heats: Sequence[Heat[Array]], entrant: int, earlier: int) -> Version:
        """Other programs may share a kernel, so its earlier winner gives way only to a default that has beaten it."""
        configs, before = dict(version.configs), self._earlier.lowered.uses
        for key, kernel in self.kernels(version.lowered).items():
            if key in configs or not (kernel.has_won and kernel.earlier and kernel.earlier != kernel.default):
                continue
            own = _median(times_of(heats, version.lowered.uses[key]), entrant)
            if key not in before or _median(times_of(heats, before[key]), earlier) < _KERNEL_MARGIN * own:
                configs[key] = kernel.earlier
        return Version(version.lowered, configs)

    def _record(
        self,
        version: Version,
        heats: Sequence[Heat[Array]],
        entrant: int,
        choices: Mapping[str, tuple[Config, float | None]],
    ) -> None:
        """Records each kernel's config in the winning version. `choices` has this run's, with their speed-ups."""
        self.lowered = lowered = version.lowered
        self._note(lowered, heats, entrant)
        for key, kernel in self.kernels().items():
            config, (chosen, gain) = version.configs.get(key), choices.get(key, (None, None))
            if not kernel.is_unreached:
                seconds = kernel.shares[self] / len(lowered.uses[key])
                kernel.settle(config, seconds, 1.0 if config is None else gain if config == chosen else None)


def _median(heats: Sequence[Heat[float]], entrant: int) -> float:
    return statistics.median(each[entrant] for heat in heats for each in heat.rounds)


def _changed(kernels: Mapping[str, KernelTuning], configs: Mapping[str, Config | None]) -> dict[str, Config]:
    """The configs that are not their kernels' defaults."""
    return {key: config for key, config in configs.items() if config and config != kernels[key].default}


def _is_same(a: Lowered, b: Lowered) -> bool:
    return [step.workload for step in a.program.steps] == [step.workload for step in b.program.steps]
