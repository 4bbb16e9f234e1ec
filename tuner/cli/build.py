"""`tune build`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner.backends.targets import resolve
from tuner.cli import display
from tuner.cli.programs import for_each
from tuner.compiler import compile
from tuner.errors import ArgumentError
from tuner.shipping.c_library import write_library


def check(what: str, folder: Path | None, saved: Path | None, target: str | None) -> None:
    """Before any time goes into tuning."""
    if folder and not resolve(target, None)[0].startswith("cpu"):
        raise ArgumentError("an object file holds CPU code; pick a cpu target, or write a saved program with --save")
    if saved and what.lower().endswith(".toml"):
        raise ArgumentError("--save writes one program, and a workload file may hold many; use -o DIR")


def build(what: str, words: Sequence[str], folder: Path | None, saved: Path | None, **options: Any) -> dict[str, Any]:
    """`options` are those of `compile`. Returns what `--json` prints."""
    programs = for_each(what, words, lambda given: (given.name, compile(given.program, *given.inputs, **options)))
    files = []
    if folder:
        files += write_library(folder, Path(what).stem if what.lower().endswith(".toml") else programs[0][0], programs)
    if saved:
        programs[0][1].save(saved)
        files.append(saved)
    for _, compiled in programs:
        for line in compiled.explain().splitlines():
            display.note(line)
    kernels = [{"name": k.name, "origin": k.origin, "config": k.config} for _, each in programs for k in each.kernels]
    return {"kernels": kernels, "files": list(map(str, files))}
