"""What `tune run` is given to work on."""

import re
from collections.abc import Sequence
from pathlib import Path

from tuner.errors import ArgumentError
from tuner.frontends.calls import parse_input, parse_words
from tuner.frontends.functions import read_function, users_code
from tuner.frontends.programs import MODEL_SUFFIXES
from tuner.frontends.workload_file import read_workloads
from tuner.tuning.jobs import Job, jobs_for


def jobs_of(what: str, words: Sequence[str]) -> list[Job]:
    if what.lower().endswith(".toml"):
        if words:
            raise ArgumentError(f"a workload file holds its own inputs and arguments; remove {words[0]!r}")
        return [job for call in read_workloads(Path(what)) for job in jobs_for(call, call.inputs, call.name)]
    if what.lower().endswith(MODEL_SUFFIXES):
        return jobs_for(what, [parse_input(word) for word in words])
    if named := re.fullmatch(r"(.+\.py)(?::(\w*))?", what):
        function = read_function(path := Path(named[1]), named[2] or "")
        with users_code(path):
            return jobs_for(function, [parse_input(word) for word in words])
    if "." in what or "/" in what:
        raise ArgumentError(
            f"cannot tune {what!r}; give an operator, FILE.toml, MODEL.onnx, GRAPH.pb or FILE.py:FUNCTION"
        )
    call = parse_words(what, words)
    return jobs_for(call, call.inputs, call.name)
