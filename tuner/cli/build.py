"""`tune build`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.api.compiler import compile
from tuner.backends.targets import resolve
from tuner.cli import display
from tuner.cli.outputs import check_output, refuse_log
from tuner.cli.programs import Given, files_read, for_each
from tuner.compiled.c_export import library_files, write_library
from tuner.compiled.compiled import Compiled
from tuner.errors import ArgumentError
from tuner.frontends.programs import is_model, read_model


def check(what: str, folder: Path | None, saved: Path | None, target: str | None, db: str | None) -> None:
    """Checks the output options before any time is spent on tuning."""
    if folder and resolve(target, None).backend != "cpu":
        raise ArgumentError("an object file holds CPU code; pick a cpu target, or write a saved program with --save")
    if saved and what.lower().endswith(".toml"):
        raise ArgumentError("--save writes one program, and a workload file may hold many; use -o DIR")
    for path in filter(None, (folder, saved)):
        check_output(path, db)
        refuse_log(path, "another file")


def build(
    what: str, words: Sequence[str], dims: Sequence[str], folder: Path | None, saved: Path | None, **options: Any
) -> dict[str, Any]:
    """`options` are those of `compile`. Returns what `--json` prints."""

    def compiled_from(given: Given) -> tuple[str, Compiled]:
        program = given.program
        if folder and is_model(program):  # a C caller allocates the results, so their shapes cannot depend on values
            program = replace(read_model(program), pins_lengths=True)
        return given.name, compile(program, *given.inputs, dims=given.dims, **options)

    with files_read() as inputs:
        programs = for_each(what, words, dims, compiled_from)
    name = Path(what).stem if what.lower().endswith(".toml") else programs[0][0]
    files = [*(library_files(folder, name) if folder else ()), *([saved] if saved else ())]
    for file in files:
        check_output(file, options["db"], inputs)
    if len({os.path.realpath(each) for each in [*files, folder] if each}) < len(files) + bool(folder):
        raise ArgumentError(f"two of the outputs are one file: {', '.join(map(str, files))}; give each its own name")
    if folder:
        write_library(folder, name, programs)
    if saved:
        programs[0][1].save(saved)
    for _, compiled in programs:
        for line in compiled.explain().splitlines():
            display.note(line)
    kernels = [{"name": k.name, "origin": k.origin, "config": k.config} for _, each in programs for k in each.kernels]
    return {"kernels": kernels, "files": list(map(str, files))}
