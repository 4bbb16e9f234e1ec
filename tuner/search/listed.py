"""`minimize`: the search on a list of configs, for code that is not ours."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError, TunerError
from tuner.search.domains import ListDomain
from tuner.search.knobs import Absent, Knobs
from tuner.search.settings import checked_sampler, checked_seed, checked_trials

C = TypeVar("C", bound=Mapping[Any, Any])

_HINTS = 3
_MOST_HINTS = 8
_LEAST_COST = 1e-300


def minimize(
    cost: Callable[[C], float],
    configs: Iterable[C],
    *,
    trials: int,
    seed: int | None = None,
    history: Iterable[Iterable[tuple[Mapping[Any, Any], float]]] = (),
    sampler: str = "model",
) -> C:
    """Returns the fastest of `configs` that it finds by calling `cost` on `trials` different ones.

    `cost(config)` returns seconds, or `math.inf` for a failure. `history` holds a list of `(config, seconds)` for
    each related task, such as this kernel on another device. `sampler` may also be "random" or "tpe".

    >>> import tuner
    >>> configs = [{"tile": 2**i, "unroll": u} for i in range(10) for u in range(1, 9)]
    >>> tuner.minimize(lambda c: c["tile"] + 4096 / c["tile"] + (c["unroll"] - 4) ** 2, configs, trials=40, seed=0)
    {'tile': 64, 'unroll': 4}
    """
    settings = checked_seed(seed), checked_sampler(sampler)
    trials = checked_trials(trials)
    if not callable(cost):
        raise ArgumentTypeError(f"cost is a {type(cost).__name__}; pass a function from a config to its seconds")
    listed = _checked_configs(configs)
    tasks = _checked_history(history)
    from tuner.search.model import PriorTrials  # XGBoost and Optuna load only now
    from tuner.search.study import Search

    flat = [_flat(config) for config in listed]
    names = list(dict.fromkeys(name for config in flat for name in config))
    columns = [[config.get(name, Absent.KNOB) for config in flat] for name in names]
    knobs = Knobs({name: _distinct(column) for name, column in zip(names, columns, strict=True)})
    points = knobs.by_columns(columns, len(listed))
    priors = [
        PriorTrials(
            [{name: config.get(name, Absent.KNOB) for name in names} for config, _ in task],
            [t for _, t in task],
            [],
            None,
        )
        for task in tasks
    ]
    domain = ListDomain(knobs, points)
    hints = [knobs.config(domain.nearest(knobs.closest(config))) for config in _winners(priors)]
    search = Search(domain, *settings, hints=hints, priors=priors)
    by_key: dict[int, C] = dict(zip(knobs.keys(points)[::-1].tolist(), listed[::-1], strict=True))
    for _ in range(trials):
        if (proposal := search.ask()) is None:
            break
        config = by_key[knobs.key(proposal.point)]
        given: Any = dict(config)  # `cost` may change it
        search.tell(proposal, _checked_seconds(cost(given), f"cost({config!r}) returned"))
    for best, _ in search.leaders(1):
        return by_key[knobs.key(knobs.closest(best))]
    raise TunerError("every config that was tried failed; allow more trials, or check why cost returns math.inf")


def _checked_configs(configs: Iterable[C]) -> list[C]:
    listed = list(configs) if isinstance(configs, Iterable) else [configs]
    if not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentTypeError('configs must be a list of dicts, such as [{"tile": 8}, {"tile": 16}]')
    if not listed:
        raise ArgumentError("configs is empty; pass at least one dict of knobs")
    return listed


def _checked_history(history: Any) -> list[list[tuple[dict[Any, Hashable], float]]]:
    try:
        pairs = [[(_flat(config), seconds) for config, seconds in task] for task in history]
    except (AttributeError, TypeError, ValueError):
        raise ArgumentTypeError("history must hold one list of (config, seconds) pairs for each task") from None
    return [[(config, _checked_seconds(seconds, "history holds")) for config, seconds in task] for task in pairs]


def _checked_seconds(value: Any, source: str) -> float:
    if not hasattr(value, "__float__") or np.ndim(value):
        raise ArgumentTypeError(f"{source} {value!r}, where seconds belong, or math.inf for a failure")
    if not float(value) >= 0:
        raise ArgumentError(f"{source} {value!r}; seconds must be 0 or more, or math.inf for a failure")
    return max(float(value), _LEAST_COST)


def _flat(config: Mapping[Any, Any]) -> dict[Any, Hashable]:
    """Flattens a config, so that each entry of a tuple, such as a work-group's shape, is a knob of its own."""
    flat: dict[Any, Hashable] = {}
    for name, value in config.items():
        if type(value) in (int, str, bool):
            flat[name] = value
        elif isinstance(value, list | tuple | Mapping) and value:
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            flat |= _flat({(name, part): each for part, each in parts})
        else:
            flat[name] = value if isinstance(value, Hashable) else repr(value)
    return flat


def _distinct(values: Sequence[Any]) -> list[Any]:
    """The distinct values: numbers in ascending order, then the rest."""
    return sorted(dict.fromkeys(values), key=lambda value: float(value) if isinstance(value, Real) else math.inf)


def _winners(priors: Sequence[Any]) -> list[dict[Any, Any]]:
    """The configs to try first: each related task's best, and its runners-up too if there are few tasks."""
    ranked = [
        [prior.configs[n] for n in np.argsort(prior.costs)[:_HINTS] if prior.costs[n] < math.inf] for prior in priors
    ]
    in_turn = [configs[rank] for rank in range(_HINTS) for configs in ranked if rank < len(configs)]
    return in_turn[: min(max(len(priors), _HINTS), _MOST_HINTS)]
