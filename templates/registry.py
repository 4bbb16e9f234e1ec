"""The algorithms of each anchor, and the operators that a stored workload may name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tuner.backends.runtime.device import Device
from tuner.templates.attention.groups import AttentionGroups
from tuner.templates.attention.meaning import Attention
from tuner.templates.attention.rows import AttentionRows
from tuner.templates.attention.tiles import AttentionTiles
from tuner.templates.compaction.as_length import AsLengthAlgorithm
from tuner.templates.compaction.cpu import CpuCompaction
from tuner.templates.compaction.gpu import GpuCompaction
from tuner.templates.compaction.meaning import AsLength, Positions
from tuner.templates.contraction.blocks.family import BlocksMatrixVector, CpuBlocks, GpuBlocks
from tuner.templates.contraction.blocks.few_rows import FewRows
from tuner.templates.contraction.blocks.meaning import BlockMatmul
from tuner.templates.contraction.cpu import CpuContraction
from tuner.templates.contraction.gpu.matrix_vector import MatrixVector
from tuner.templates.contraction.gpu.tiles import GpuContraction
from tuner.templates.contraction.integer.algorithms import CpuPairs, CpuQuads, GpuQuads, QuadsMatrixVector
from tuner.templates.contraction.integer.outliers import Outliers
from tuner.templates.contraction.integer.winograd import IntegerWinograd
from tuner.templates.contraction.meaning import Conv, Matmul
from tuner.templates.contraction.winograd.cpu import CpuWinograd2, CpuWinograd4, CpuWinograd6
from tuner.templates.contraction.winograd.gpu import GpuWinograd2, GpuWinograd4, GpuWinograd6
from tuner.templates.custom.schedule import CustomAlgorithm
from tuner.templates.injective.cpu import CpuInjective
from tuner.templates.injective.family import Empty
from tuner.templates.injective.fill import fill_kernel
from tuner.templates.injective.gpu import GpuInjective
from tuner.templates.injective.transpose import TiledTranspose
from tuner.templates.operators.bits import Bitcast, Threefry
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.custom import CustomElementwise, CustomTemplate
from tuner.templates.operators.elementwise import Where
from tuner.templates.operators.gates import GeluGate, SiluGate
from tuner.templates.operators.indexed import Concatenate, Gather, Iota, Length
from tuner.templates.operators.quantisation import Centre, Dequantize, Quantize
from tuner.templates.operators.stencil import Stencil
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import Reshape, Slice, Transpose
from tuner.templates.operators.workload import COUNT, Input, Node, Operator, Workload
from tuner.templates.pooling.cpu import CpuPooling
from tuner.templates.pooling.gpu import GpuPooling
from tuner.templates.pooling.meaning import Pool
from tuner.templates.reduction.meaning import Normalise, Reduce, RowTotal
from tuner.templates.reduction.schedule import Reduction
from tuner.templates.reduction.short_rows import ShortRows
from tuner.templates.resize.cpu.planes import SmallPlanes
from tuner.templates.resize.cpu.schedule import CpuResize
from tuner.templates.resize.cpu.whole_ratio import WholeRatio
from tuner.templates.resize.gpu.rolling_rows import RollingRows
from tuner.templates.resize.gpu.schedule import GpuResize
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.wide_pass import WidePass
from tuner.templates.sampling.channels import ChannelSampling
from tuner.templates.sampling.meaning import RoiAlign, Sample
from tuner.templates.sampling.pixels import PixelSampling
from tuner.templates.sampling.roi_align import RoiAlignAlgorithm
from tuner.templates.scan.meaning import Cumprod, Cumsum
from tuner.templates.scan.schedule import CumsumAlgorithm
from tuner.templates.scatter.meaning import Scatter
from tuner.templates.scatter.schedule import ScatterAlgorithm
from tuner.templates.scheduling.algorithm import Algorithm, Strides
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.sizing import Sizing
from tuner.templates.sort.bisection import Bisection
from tuner.templates.sort.heap import HeapSelect
from tuner.templates.sort.meaning import Argsort, SearchSorted, Suppress
from tuner.templates.sort.merge import MergeSort
from tuner.templates.sort.radix import RadixSort
from tuner.templates.sort.suppression import Suppression

# Each algorithm, with the anchors that it is for. One with no anchors is for workloads that have none.
# Add new ones at the end: a workload's records are filed under the first that applies.
ALGORITHMS: list[tuple[Callable[..., Algorithm[Any]], list[type[Operator]]]] = [
    (TiledTranspose, []),
    (CpuInjective, []),
    (GpuInjective, []),
    (partial(CpuResize, fill=fill_kernel), [Resize, WidePass]),
    (partial(GpuResize, fill=fill_kernel), [Resize, WidePass]),
    (CpuCompaction, [Positions]),
    (GpuCompaction, [Positions]),
    (CumsumAlgorithm, [Cumsum, Cumprod]),
    (partial(ScatterAlgorithm, fill=fill_kernel), [Scatter]),
    (CpuContraction, [Matmul, Conv]),
    (GpuContraction, [Matmul, Conv]),
    (CpuPooling, [Pool, Conv]),
    (GpuPooling, [Pool, Conv]),
    (Reduction, [Reduce, RowTotal, Normalise]),
    (CustomAlgorithm, [CustomTemplate]),
    (ShortRows, [RowTotal]),
    (AsLengthAlgorithm, [AsLength]),
    (MergeSort, [Argsort]),
    (RadixSort, [Argsort]),
    (HeapSelect, [Argsort]),
    (Bisection, [SearchSorted]),
    (Suppression, [Suppress]),
    (PixelSampling, [Sample]),
    (ChannelSampling, [Sample]),
    (RoiAlignAlgorithm, [RoiAlign]),
    (AttentionTiles, [Attention]),
    (AttentionRows, [Attention]),
    (CpuWinograd2, [Conv]),
    (CpuWinograd4, [Conv]),
    (CpuWinograd6, [Conv]),
    (GpuWinograd2, [Conv]),
    (GpuWinograd4, [Conv]),
    (GpuWinograd6, [Conv]),
    (partial(WholeRatio, fill=fill_kernel), [Resize]),
    (SmallPlanes, [Resize]),
    (MatrixVector, [Matmul, Conv]),
    (AttentionGroups, [Attention]),
    (partial(RollingRows, fill=fill_kernel), [Resize]),
    (CpuPairs, [Matmul, Conv]),
    (CpuQuads, [Matmul, Conv]),
    (GpuQuads, [Matmul, Conv]),
    (QuadsMatrixVector, [Matmul, Conv]),
    (Outliers, [Matmul, Conv]),
    (IntegerWinograd, [Conv]),
    (CpuBlocks, [BlockMatmul]),
    (GpuBlocks, [BlockMatmul]),
    (FewRows, [BlockMatmul]),
    (BlocksMatrixVector, [BlockMatmul]),
]
_INLINED = (
    *(Input, Concatenate, Gather, Iota, Length, Reshape, Slice, Transpose, Stencil),
    *(Bitcast, Cast, GeluGate, SiluGate, Threefry, Ufunc, Where, Centre, Dequantize, Quantize),
)
_OPERATORS = {op.__name__: op for op in (*_INLINED, *(anchor for _, anchors in ALGORITHMS for anchor in anchors))}


def algorithms_for(
    workload: Workload, device: Device, sizing: Sizing | None = None, strides: Strides | None = None
) -> list[Algorithm[Any]]:
    """Those that apply. For a workload with open lengths there may be none."""
    anchor = None if workload.anchor is None else type(workload.nodes[workload.anchor].op)
    if 0 in workload.output.shape and not workload.count:
        return [Empty(workload, device, sizing)]
    kinds = [kind for kind, anchors in ALGORITHMS if (anchor in anchors if anchor else not anchors)]
    algorithms, is_open = (kind(workload, device, sizing, strides) for kind in kinds), bool(workload.dims or strides)
    return [each for each in algorithms if (not is_open or each.takes_open_lengths) and each.applies()]


def schedule_for(workload: Workload, device: Device, sizing: Sizing | None = None) -> Schedule:
    return Schedule(algorithms_for(workload, device, sizing))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def workload_from_json(nodes: Sequence[dict[str, Any]], custom: Workload | None = None) -> Workload:
    """The inverse of `Workload.to_json`. Operators from outside the project must be among those of `custom`."""

    def operator(name: str, fields: dict[str, Any]) -> Any:
        for op in (node.op for node in custom.nodes) if custom else ():
            if isinstance(op, CustomElementwise | CustomTemplate) and (type(op).__name__, op.identity()) == (
                name,
                fields,
            ):
                return op
        return _OPERATORS[name](**{field: _tuples(value) for field, value in fields.items()})

    return Workload(
        tuple(
            Node(
                operator(node["op"], node["fields"]),
                tuple(node["operands"]),
                tuple(COUNT if n == -1 else n for n in node["shape"]),
                node["dtype"],
            )
            for node in nodes
        ),
        tuple(number for number, node in enumerate(nodes) if node.get("result")),
    )
