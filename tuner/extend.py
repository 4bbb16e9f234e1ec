"""What is needed to define an operator or a template outside the project. `docs/templates.md` shows how."""

from tuner.api.extend import Elementwise, Template
from tuner.backends.ir.expressions import convert, fma, maximum, minimum, select, sqrt
from tuner.backends.ir.grammar import type_of
from tuner.templates.scheduling.grid import pick_grid
from tuner.templates.scheduling.loops import vector_or_scalars

__all__ = [
    "Elementwise",
    "Template",
    "convert",
    "fma",
    "maximum",
    "minimum",
    "pick_grid",
    "select",
    "sqrt",
    "type_of",
    "vector_or_scalars",
]
