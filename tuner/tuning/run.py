"""A tuning run: opens the database and the benches, and tunes each distinct kernel on each kind of device."""

import dataclasses
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Self

from tuner.backends.targets import resolve
from tuner.database.choosing.lookup import Lookup
from tuner.database.location import Database, locate
from tuner.database.sql.reader import Reader
from tuner.measure.bench import Bench, LocalBench
from tuner.tuning.allocation import Allocation, Progress
from tuner.tuning.experience import Experience
from tuner.tuning.jobs import Budget, KernelResult, Result, Traced
from tuner.tuning.kernel import KernelTuning, TuningContext
from tuner.tuning.recorder import Recorder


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
        """Each kind of device has the whole budget, since they work at the same time."""
        kernels = [self._kernels(bench, programs) for bench in self.benches]
        if not all(kernels):
            return Result(())
        allocations = [Allocation(*each, self._budget, report) for each in zip(kernels, self.benches, strict=True)]
        if len(allocations) == 1:
            results = allocations[0].run()
        else:
            futures = [_in_thread(allocation.run) for allocation in allocations]
            for future in futures:
                future.exception()  # one kind's failure does not cut the others short
            results = [
                dataclasses.replace(result, name=f"{result.name} on {bench.device}")
                for bench, future in zip(self.benches, futures, strict=True)
                for result in future.result()
            ]
        if missed := sum(result.default_seconds is None and not result.trials for result in results):
            logging.getLogger("tuner").warning("The time ran out before %d of the kernels had a trial.", missed)
        return Result(tuple(results))

    def _kernels(self, bench: Bench, programs: Sequence[Traced]) -> list[KernelTuning]:
        jobs = [job for program in programs for job in program.jobs(bench.device)]
        location, uses = self.recorder.location, Counter(job.workload.key for job in jobs)
        firsts = {job.workload.key: job for job in reversed(jobs)}
        context = TuningContext(bench, self._budget, self.recorder, Experience(location, bench.device))
        with Reader(location) as reader, Lookup(location) as lookup:
            kernels = [KernelTuning(context, firsts[key], count, reader, lookup) for key, count in uses.items()]
        if kernels:
            self.recorder.check_writable([kernel.task for kernel in kernels])
        return kernels


def _in_thread(work: Callable[[], list[KernelResult]]) -> Future[list[KernelResult]]:
    """Runs the work in a daemon thread, since an executor's thread would delay the exit after Ctrl-C."""
    future: Future[list[KernelResult]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
