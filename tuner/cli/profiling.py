"""`tune profile`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.api.compiler import compile
from tuner.cli.programs import Given, for_each
from tuner.compiled.profiles import Profile
from tuner.tuning.programs.jobs import Sample, require_typical_lengths


def profiles(what: str, words: Sequence[str], dims: Sequence[str], **options: Any) -> list[tuple[str, Profile]]:
    """A profile of each program, at each of its typical sizes. An input that is only a spec gets random data."""

    def profiled(given: Given) -> list[tuple[str, Profile]]:
        compiled = compile(given.program, *given.inputs, dims=given.dims, **options)
        require_typical_lengths(program := compiled._program)
        found = []
        for lengths, _ in program.typical:
            arrays = Sample(program, lengths, given.inputs, None).arguments(np.random.default_rng(0))
            sizes = "".join(f", {dim} = {n}" for dim, n in program.lengths_of([array.shape for array in arrays]))
            found.append((given.name + sizes, compiled.profile(*arrays)))
        return found

    return [each for own in for_each(what, words, dims, profiled) for each in own]
