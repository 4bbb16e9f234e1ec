"""`tune`: searches each kernel of a program and records every measurement."""

import logging
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from tuner.database.location import Database
from tuner.frontends.programs import Outputs, Source
from tuner.graph.dims import Dims
from tuner.measure.device_lock import OutOfTime, turn
from tuner.tuning.programs.traced import Traced
from tuner.tuning.terms import Budget, Result

if TYPE_CHECKING:
    from tuner.tuning.run import Run

_LOADING_WAIT = 10.0


def tune(
    program: Source,
    *inputs: Any,
    target: str | None = None,
    threads: int | None = None,
    db: Database = None,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    sampler: str = "model",
    casts: str = "flood_fill",
    dims: Dims = None,
    outputs: Outputs = None,
) -> Result:
    """Searches for the fastest config of each kernel, and records every measurement in `db`.

    `trials` and `seconds` are for the whole program, and the search stops when either runs out; with neither,
    it has 20 seconds for each kernel. Arrays among `inputs` are the data that is timed, and a `Spec` gets random
    data. `sampler` may also be one of the baselines, "random" and "tpe". Open lengths are tuned at their typical
    values, and `casts`, `dims` and `outputs` are as in `compile`.
    """
    budget = Budget(trials, seconds, seed, sampler)
    traced = Traced.of(program, inputs, dims=dims, outputs=outputs, casts=casts)
    with open_run(target, threads, db, budget) as run:
        result = run.tune([traced])
    result.raise_errors()
    if not all(kernel.trials or kernel.is_searched for kernel in result.kernels):
        logging.getLogger("tuner").warning(result.advice)
    return result


def open_run(
    target: str | None, threads: int | None, db: Database, budget: Budget, cluster: str | None = None
) -> "Run":
    """Opens a run. Importing Optuna, XGBoost and SQLAlchemy keeps a core busy for a second, so it takes the lock."""
    with ExitStack() as held:
        with suppress(OutOfTime):
            held.enter_context(turn(None, budget.started + min(budget.seconds or _LOADING_WAIT, _LOADING_WAIT)))
        from tuner.tuning.run import Run
    return Run(target, threads, db, budget, cluster)
