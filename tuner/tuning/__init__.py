"""`tune`: searches each kernel of a program and records every measurement."""

from collections.abc import Callable
from typing import Any

from tuner.database.location import Database
from tuner.tuning.jobs import Budget, Result, jobs_for


def tune(
    program: Callable[..., Any],
    *inputs: Any,
    target: str | None = None,
    threads: int | None = None,
    db: Database = None,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
) -> Result:
    """Searches for the fastest config of each kernel, and records every measurement in `db`.

    `trials` and `seconds` are for the whole program, and the search stops when either runs out; with neither,
    each kernel gets 20 seconds. Arrays among `inputs` are the data that is timed, and a `Spec` gets random data.
    """
    budget = Budget(trials, seconds, seed)
    jobs = jobs_for(program, inputs)
    from tuner.tuning.run import Run  # brings in Optuna, XGBoost and SQLAlchemy

    return Run(target, threads, db, budget).tune(jobs)
