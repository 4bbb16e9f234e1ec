"""Writes a part of another family's output."""

from typing import Any

from tuner.backends.ir.grammar import Kernel
from tuner.templates.fusion.formula import Formula
from tuner.templates.injective.cpu import CpuInjective
from tuner.templates.injective.gpu import GpuInjective
from tuner.templates.injective.transpose import TiledTranspose
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.binder import Binder


def fill_kernel(owner: Algorithm[Any], formula: Formula, binder: Binder, name: str) -> Kernel:
    """Builds a kernel that writes the formula, with the default config of the first algorithm that applies."""
    for kind in (TiledTranspose, CpuInjective, GpuInjective):
        algorithm: Any = kind(owner.workload, owner.device, owner.sizing, owner.strides)
        algorithm.formula = formula.by_loop()
        if algorithm.applies():
            break
    kernel: Kernel = algorithm.kernel(algorithm.space.default_knobs, binder, name)
    return kernel
