"""The base of algorithms that leave a part of the output to an elementwise kernel, such as a border or a copy."""

from collections.abc import Callable
from typing import Any

from tuner.backends.ir.grammar import Kernel
from tuner.templates.fusion.formula import Formula
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.space import Knobs

Fill = Callable[[Algorithm[Any], Formula, Binder, str], Kernel]
"""Builds a kernel of this name, which writes a formula to an algorithm's outputs."""


class FillingAlgorithm(Algorithm[Knobs]):
    def __init__(self, *arguments: Any, fill: Fill) -> None:
        """The registry passes `fill`, since it comes from another family."""
        super().__init__(*arguments)
        self.fill = fill
