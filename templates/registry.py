"""Finds the schedule for a workload, and the operators that a stored workload names."""

from collections.abc import Sequence
from typing import Any

from tuner.backends.runtime.device import Device
from tuner.templates.compaction.cpu import CpuCompaction
from tuner.templates.compaction.gpu import GpuCompaction
from tuner.templates.compaction.meaning import Positions
from tuner.templates.contraction.cpu import CpuContraction
from tuner.templates.contraction.gpu import GpuContraction
from tuner.templates.contraction.meaning import Conv, Matmul
from tuner.templates.custom.schedule import CustomSchedule
from tuner.templates.fusion.formula import inline
from tuner.templates.injective.family import Empty
from tuner.templates.injective.schedules import injective_schedule
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.custom import CustomTemplate
from tuner.templates.operators.elementwise import Where
from tuner.templates.operators.indexed import Concatenate, Gather, Iota
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import Reshape, Slice, Transpose
from tuner.templates.operators.workload import Input, Node, Operator, Workload
from tuner.templates.pooling.cpu import CpuPooling
from tuner.templates.pooling.gpu import GpuPooling
from tuner.templates.pooling.meaning import Pool
from tuner.templates.reduction.meaning import Normalise, Reduce
from tuner.templates.reduction.schedule import Reduction
from tuner.templates.resize.cpu.schedule import CpuResize
from tuner.templates.resize.gpu.schedule import GpuResize
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.wide_pass import WidePass
from tuner.templates.scan.meaning import Cumsum
from tuner.templates.scan.schedule import CumsumSchedule
from tuner.templates.scatter.meaning import Scatter
from tuner.templates.scatter.schedule import ScatterSchedule
from tuner.templates.scheduling.schedule import Schedule, Strides

# By the anchor's class: the schedule for threads, and the one for work-groups.
_FAMILIES: dict[type[Operator], tuple[type[Schedule[Any]], type[Schedule[Any]]]] = {
    Resize: (CpuResize, GpuResize),
    WidePass: (CpuResize, GpuResize),
    Positions: (CpuCompaction, GpuCompaction),
    Cumsum: (CumsumSchedule, CumsumSchedule),
    Scatter: (ScatterSchedule, ScatterSchedule),
    Matmul: (CpuContraction, GpuContraction),
    Conv: (CpuContraction, GpuContraction),
    Pool: (CpuPooling, GpuPooling),
    Reduce: (Reduction, Reduction),
    Normalise: (Reduction, Reduction),
    CustomTemplate: (CustomSchedule, CustomSchedule),
}
_INLINED = (Input, Cast, Concatenate, Gather, Iota, Reshape, Slice, Transpose, Ufunc, Where)
_OPERATORS = {op.__name__: op for op in (*_INLINED, *_FAMILIES)}


def schedule_for(
    workload: Workload, device: Device, general: bool = False, strides: Strides | None = None, steady: bool = False
) -> Schedule[Any]:
    anchor = None if workload.anchor is None else type(workload.nodes[workload.anchor].op)
    empty = Empty(workload, device, general, strides, steady)
    if 0 in workload.output.shape and anchor is not Positions:
        return empty
    if anchor is None:
        return injective_schedule(empty, inline(workload, len(workload.nodes) - 1, empty.strides))
    return _FAMILIES[anchor][device.groups is not None](workload, device, general, strides, steady)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def workload_from_json(nodes: Sequence[dict[str, Any]]) -> Workload:
    """The inverse of `Workload.to_json`."""
    return Workload(
        tuple(
            Node(
                _OPERATORS[node["op"]](**{name: _tuples(value) for name, value in node["fields"].items()}),
                tuple(node["operands"]),
                tuple(node["shape"]),
                node["dtype"],
            )
            for node in nodes
        )
    )
