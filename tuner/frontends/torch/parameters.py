"""Matches a call's arguments with those that a program was exported for."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from tuner.errors import ArgumentTypeError


class Parameters:
    def __init__(self, program: ExportedProgram, module: torch.nn.Module | None) -> None:
        positional, keywords = program.call_spec.in_spec.children()
        self._structures, count = [*positional.children(), *keywords.children()], positional.num_children
        signature = program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or [f"input {n}" for n in range(count)]
        self._names: list[str] = [*names[:count], *keywords.context]
        declared = () if module is None else inspect.signature(module.forward).parameters.values()
        self._defaults = {each.name: each.default for each in declared if each.default is not each.empty}

    def leaves(self, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The arguments out of their tuples and dicts, in the order of the program's inputs."""
        names, values = self._names, self._defaults | dict(zip(self._names, given, strict=False)) | dict(named)
        faults = [f"{len(given)} inputs were given"] * (len(given) > len(names))
        faults += [f"{name} was given twice" for name in names[: len(given)] if name in named]
        faults += [f"{name} was given" for name in named if name not in names]
        faults += [f"{name} is missing" for name in names if name not in values]
        if faults:
            raise ArgumentTypeError(f"{faults[0]}, but the module was compiled for ({', '.join(names)})")
        leaves = []
        for name, structure in zip(names, self._structures, strict=True):
            try:
                leaves += structure.flatten_up_to(values[name])
            except ValueError as error:
                raise ArgumentTypeError(f"{name} is not nested as its example was: {error}") from None
        return leaves
