"""The tuning that `tune run` does, and `tune build` if it is given a budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tuner.cli import display
from tuner.cli.programs import for_each
from tuner.errors import ArgumentError, DatabaseError
from tuner.tuning import open_run
from tuner.tuning.programs.traced import Traced
from tuner.tuning.terms import Budget, Result


@contextmanager
def search(
    what: str,
    words: Sequence[str],
    dims: Sequence[str],
    budget: Budget,
    target: str | None,
    threads: int | None,
    db: str | None,
    cluster: str | None = None,
) -> Iterator[Result]:
    """Tunes and yields the result. Errors of single kernels and of the database raise once the caller has shown it."""
    programs = for_each(
        what, words, dims, lambda given: Traced.of(given.program, given.inputs, given.label, given.dims)
    )
    if all(program.is_empty for program in programs):
        raise ArgumentError("the result has no elements, so there is nothing to tune; give every axis a length")
    with open_run(target, threads, db, budget, cluster) as tuning:
        for bench in tuning.benches:
            display.note(f"Device: {bench.device}" + f", on {bench.width} of the workers" * (cluster is not None))
        display.note(f"Database: {tuning.recorder.location}")
        with display.progress() as show_progress:
            result = tuning.tune(programs, show_progress)
    yield result
    result.raise_errors()
    if unsaved := tuning.recorder.unsaved:
        raise DatabaseError(f"some records did not reach the database; add them with `tune import {unsaved}`")
