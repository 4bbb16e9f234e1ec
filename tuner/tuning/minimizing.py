"""`minimize`: the search and the records, for code that is not ours."""

import math
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.database.location import Database
from tuner.errors import ArgumentError, ArgumentTypeError, TunerError
from tuner.search.knobs import Absent
from tuner.search.users_spaces import Constraint, Flat, UsersSpace, flat, users_space
from tuner.tuning.terms import DEFAULT_SECONDS, Budget

if TYPE_CHECKING:
    from tuner.search.study import Search
    from tuner.tuning.named_records import NamedRecords

Trials = list[tuple[Flat, float]]

_HINTS = 3
_MOST_HINTS = 8
_LEAST_COST = 1e-300


class Best(dict[Any, Any]):
    """The fastest config."""

    seconds: float  # its cost
    trials: int  # how many configs this call has measured


def minimize(
    cost: Callable[[Any], float],
    configs: Iterable[Mapping[Any, Any]] | Mapping[Any, Iterable[Any]],
    *,
    constraint: Constraint | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    db: Database = None,
    name: str | None = None,
    seed: int | None = None,
    history: Iterable[Iterable[tuple[Mapping[Any, Any], float]]] = (),
    sampler: str = "model",
) -> Best:
    """Returns the fastest config that it finds by calling `cost`, as a dict that also has `.seconds` and `.trials`.

    `configs` is a list of dicts, or maps each knob to its values. Only those that `constraint(config)` accepts are
    tried. `cost(config)` returns seconds; `math.inf` or an exception is a failure. The search stops when `trials` or
    `seconds` run out, and with neither after 20 seconds. With `db`, each trial is recorded under `name`: earlier runs
    on this device count, and those on others guide the search. `history` holds a list of `(config, seconds)` for
    each further related task. `sampler` may also be "random" or "tpe".

    >>> import tuner
    >>> space = {"tile": [2**i for i in range(10)], "unroll": range(1, 9)}
    >>> best = tuner.minimize(lambda c: c["tile"] + 4096 / c["tile"] + (c["unroll"] - 4) ** 2, space, trials=40, seed=0)
    >>> best, best.seconds
    ({'tile': 64, 'unroll': 4}, 128.0)
    """
    budget = Budget(trials, seconds, seed, sampler)
    if not callable(cost):
        raise ArgumentTypeError(f"cost is a {type(cost).__name__}; pass a function from a config to its seconds")
    title = _checked_name(name, cost, db)
    space, related, records = users_space(configs, constraint), _checked_history(history), None
    if db is not None:
        from tuner.tuning.named_records import NamedRecords

        records = NamedRecords(db, title, budget.seed)
        related += records.elsewhere
    search = _search(space, budget, records.earlier if records else [], related)
    count, error = _run(search, space, cost, budget, records, title)
    for found, least in search.leaders(1):
        best = Best(space.config(space.domain.knobs.closest(found)))
        best.seconds, best.trials = least * (least > _LEAST_COST), count
        if records:
            records.add_winner(found, least)
        return best
    cause = f"the last error was {type(error).__name__}: {error}" if error else "check why cost returns math.inf"
    raise TunerError(f"every config that was tried failed; allow more trials, or mend it: {cause}") from error


def _search(space: UsersSpace, budget: Budget, earlier: Trials, related: Sequence[Trials]) -> "Search":
    from tuner.search.model import PriorTrials  # XGBoost and Optuna load only now
    from tuner.search.study import Search

    domain, knobs = space.domain, space.domain.knobs
    priors = [
        PriorTrials([{k: c.get(k, Absent.KNOB) for k in knobs.values} for c, _ in task], [t for _, t in task], [], None)
        for task in related
    ]
    hints = [knobs.config(domain.nearest(knobs.closest(config))) for config in _winners(priors)]
    return Search(domain, budget.seed, budget.sampler, earlier, hints, priors)


def _run(
    search: "Search",
    space: UsersSpace,
    cost: Callable[[Any], float],
    budget: Budget,
    records: "NamedRecords | None",
    title: str,
) -> tuple[int, Exception | None]:
    """Returns the number of trials, and the last exception of `cost`."""
    from rich.console import Console

    from tuner.progress import progress_bar

    seconds, most = budget.seconds or (math.inf if budget.trials else DEFAULT_SECONDS), budget.trials or math.inf
    count, error, started = 0, None, time.monotonic()
    with progress_bar(Console(stderr=True)) as show:
        while count < most and (proposal := search.ask()):
            config, message, predicted = space.config(proposal.point), "", proposal.predicted
            try:
                returned = cost(dict(config))  # `cost` may change it
            except Exception as raised:
                returned, error, message = math.inf, raised, f"{type(raised).__name__}: {raised}"
            taken = _checked_seconds(returned, f"cost({config!r}) returned")
            search.tell(proposal, taken)
            if records:
                records.add(proposal.config, taken, message, predicted)
            count, now = count + 1, time.monotonic()
            best = "".join(f", best {least:.3g} s" for _, least in search.leaders(1))
            show(max(count / most, (now - budget.started) / seconds), f"{title!r}: trial {count}{best}")
            if now + (now - started) / count / 2 > budget.started + seconds:
                break
    return count, error


def _checked_name(name: object, cost: Any, db: Database) -> str:
    """A function's name and code serve, but not a lambda's or a closure's, which may stand for several searches."""
    own, code = str(getattr(cost, "__qualname__", "<")), getattr(cost, "__code__", None)
    if name is None and db is None:
        return own if own.isidentifier() else "minimize"
    if name is None and own.isidentifier() and code:
        return f"{own}-{zlib.crc32(repr(_contents(code)).encode()):08x}"
    if name is None:
        raise ArgumentError('the records in db need a name for this search; pass one, such as name="gemm-1024"')
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 200):
        raise ArgumentError(f"name is {name!r:.60}; pass a text of 1 to 200 printable characters")
    return name


def _contents(constant: object) -> object:
    """A function's code, without the addresses and the order of sets, which change between runs."""
    if isinstance(constant, CodeType):
        return constant.co_code, constant.co_names, list(map(_contents, constant.co_consts))
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _checked_history(history: Any) -> list[Trials]:
    try:
        pairs = [[(flat(config, {}), seconds) for config, seconds in task] for task in history]
    except (AttributeError, TypeError, ValueError):
        raise ArgumentTypeError("history must hold one list of (config, seconds) pairs for each task") from None
    return [[(config, _checked_seconds(seconds, "history holds")) for config, seconds in task] for task in pairs]


def _checked_seconds(value: Any, source: str) -> float:
    if not hasattr(value, "__float__") or np.ndim(value):
        raise ArgumentTypeError(f"{source} {value!r}, where seconds belong, or math.inf for a failure")
    if not float(value) >= 0:
        raise ArgumentError(f"{source} {value!r}; seconds must be 0 or more, or math.inf for a failure")
    return max(float(value), _LEAST_COST)


def _winners(priors: Sequence[Any]) -> list[dict[Any, Any]]:
    """The configs to try first: each related task's best, and its runners-up too if there are few tasks."""
    ranked = [
        [prior.configs[n] for n in np.argsort(prior.costs)[:_HINTS] if prior.costs[n] < math.inf] for prior in priors
    ]
    in_turn = [configs[rank] for rank in range(_HINTS) for configs in ranked if rank < len(configs)]
    return in_turn[: min(max(len(priors), _HINTS), _MOST_HINTS)]
