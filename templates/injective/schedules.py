"""Chooses among the injective schedules."""

from typing import Any

from tuner.templates.fusion.formula import Formula
from tuner.templates.injective.cpu import CpuInjective
from tuner.templates.injective.family import InjectiveSchedule
from tuner.templates.injective.gpu import GpuInjective
from tuner.templates.injective.transpose import Tiled
from tuner.templates.scheduling.schedule import Schedule


def injective_schedule(like: Schedule[Any], formula: Formula) -> InjectiveSchedule[Any]:
    """One that writes a formula to the output of another schedule's workload."""
    task = like.workload, like.device, like.general, like.strides, like.steady
    tiled, plain = Tiled(*task), GpuInjective(*task) if like.device.groups else CpuInjective(*task)
    tiled.formula = plain.formula = formula.by_loop()
    return plain if tiled.crossing is None else tiled
