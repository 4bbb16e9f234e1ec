"""A tuning run: opens the database and the benches, and tunes each distinct kernel on each kind of device."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Self

from tuner.backends.targets import resolve
from tuner.database.location import Database, locate
from tuner.measure.bench import Bench, LocalBench
from tuner.tuning.allocation import Allocation
from tuner.tuning.kernels.experience import Experience
from tuner.tuning.kernels.kernel import KernelTuning, TuningContext
from tuner.tuning.kernels.prospects import advice
from tuner.tuning.programs.program import ProgramTuning
from tuner.tuning.programs.traced import Traced
from tuner.tuning.recorder import Recorder
from tuner.tuning.terms import Budget, Job, Progress, Result


class Run:
    """A context manager."""

    def __init__(
        self, target: str | None, threads: int | None, db: Database, budget: Budget, cluster: str | None = None
    ) -> None:
        where, self._budget = resolve(target, threads), budget
        with ExitStack() as opened:
            self.benches: Sequence[Bench]
            if cluster is None:
                self.benches = [LocalBench(where)]
            else:
                from tuner.measure.cluster import Cluster

                # Unless `threads` is given, each machine uses its own default.
                self.benches = opened.enter_context(closing(Cluster(cluster, (where.name, threads)))).benches()
            for bench in self.benches:
                opened.callback(bench.close)
            self.recorder = Recorder(locate(db), where.name, budget.seed)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def tune(self, programs: Sequence[Traced], report: Callable[[Progress], None] = lambda _: None) -> Result:
        """Each kind of device has the whole budget, since they work at the same time.

        A kernel with no right config raises nothing here: see `Result.raise_errors`.
        """
        if len(self.benches) == 1:
            return self._tune_on(self.benches[0], programs, report)
        futures = [_in_thread(partial(self._tune_on, bench, programs, report)) for bench in self.benches]
        for future in futures:
            future.exception()  # one kind's failure does not cut the others short
        kernels = [
            replace(kernel, name=f"{kernel.name} on {bench.device}")
            for bench, future in zip(self.benches, futures, strict=True)
            for kernel in future.result().kernels
        ]
        return Result(tuple(kernels))

    def _tune_on(self, bench: Bench, traced: Sequence[Traced], report: Callable[[Progress], None]) -> Result:
        location, budget, kernels = self.recorder.location, self._budget, dict[str, KernelTuning]()
        context = TuningContext(bench, budget, self.recorder, Experience(location, bench.device))
        kernel_for = partial(_kernel_for, context, kernels)
        programs = [ProgramTuning(context, each, *graph, kernel_for) for each in traced for graph in each.graphs]
        if not kernels:
            return Result(())
        self.recorder.check_writable([kernel.task for kernel in kernels.values()])
        allocation = Allocation(programs, bench, budget, report)
        allocation.run()
        results = [
            replace(kernel.result, uses=len(kernel.uses), nodes=tuple(n for job in kernel.uses for n in job.nodes[:1]))
            for kernel in allocation.kernels
            if kernel.result
        ]
        times = [program.seconds for program in programs if not program.is_alternative]
        default, best = (None if None in own else sum(own) for own in zip(*times, strict=True))
        saved = max(1 - best / default, 0) if best and default else 0
        outlook = advice(allocation.kernels, saved, time.monotonic() - budget.started)
        return Result(tuple(results), default, best, outlook)


def _kernel_for(context: TuningContext, known: dict[str, KernelTuning], job: Job) -> KernelTuning:
    if job.workload.key not in known:
        known[job.workload.key] = KernelTuning(context, job)
    return known[job.workload.key]


def _in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Runs the work in a daemon thread, since an executor's thread would delay the exit after Ctrl-C."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
