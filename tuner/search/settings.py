"""Checks the arguments that `tune` and `minimize` share."""

import random
from numbers import Integral
from typing import Literal, cast, get_args

from tuner.errors import ArgumentError, not_one_of

Sampler = Literal["model", "random", "tpe"]


def checked_trials(trials: object) -> int:
    if isinstance(trials, bool) or not isinstance(trials, Integral) or int(trials) < 1:
        raise ArgumentError(f"trials is {trials!r}; pass a whole number of at least 1")
    return int(trials)


def checked_seed(seed: object) -> int:
    """Checks a seed, or draws a random one for None."""
    if seed is None:
        return random.SystemRandom().getrandbits(31)
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 1 << 63:
        raise ArgumentError(f"seed is {seed!r}; pass a whole number from 0 to 2**63 - 1")
    return int(seed)


def checked_sampler(sampler: object) -> Sampler:
    if sampler not in get_args(Sampler):
        raise not_one_of("the sampler", sampler, get_args(Sampler))
    return cast(Sampler, sampler)
