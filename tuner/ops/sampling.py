"""Operators that read an image at computed positions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

import numpy as np

from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import (
    as_flag,
    as_real,
    as_sizes,
    at_least,
    require_broadcast,
    require_numbers,
    require_one_of,
)
from tuner.graph.operations.arithmetic import ufunc
from tuner.graph.operations.gathers import check_range
from tuner.graph.tensor import Tensor
from tuner.ops.counting import positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.indexing import as_indices
from tuner.ops.opening import Open
from tuner.ops.selecting import where
from tuner.templates.sampling.meaning import FARTHEST, Border, Mode, RoiAlign, Sample

_OPENCV_BORDERS: dict[str, Border] = {
    "constant": "constant", "replicate": "edge", "reflect": "symmetric", "reflect_101": "reflect", "wrap": "wrap"
}  # fmt: skip
_TORCH_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_MOST_TAPS = 256


def grid_sample(
    x: Any, grid: Any, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False
) -> Any:
    """ONNX's and PyTorch's grid sampling, of (batch, channels, spatial axes) at a grid of (batch, new axes, rank).

    A point lists its coordinates from the last axis to the first, each from -1 to 1 across the image. `mode` is
    "nearest", "linear" or "cubic", or PyTorch's names for them. `padding_mode` is "zeros", "border" or "reflection".

    >>> grid_sample([[[[0.0, 10.0], [20.0, 30.0]]]], [[[[0.0, 0.0], [1.0, -1.0]]]], align_corners=True).tolist()
    [[[[15.0, 10.0]]]]
    """
    require_one_of(mode, "mode", (*get_args(Mode), *_TORCH_MODES))
    require_one_of(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    settings = _TORCH_MODES.get(mode, mode), padding_mode, as_flag(align_corners, "align_corners")
    return dispatch("grid_sample", _grid_sample, {"x": as_operand(x, "x"), "grid": as_operand(grid, "grid")}, *settings)


def affine_grid(theta: Any, size: Sequence[int], align_corners: bool = False) -> Any:
    """The grid for `grid_sample` of affine maps, as (batch, 2, 3) or (batch, 3, 4).

    `size` is the shape of the sampled result. In a traced function the grid is never stored.

    >>> affine_grid([[[1.0, 0.0, 0.5], [0.0, 1.0, 0.0]]], (1, 1, 1, 2)).tolist()
    [[[[0.0, 0.0], [1.0, 0.0]]]]
    """
    settings = Open(as_sizes(size, "size")), as_flag(align_corners, "align_corners")
    return dispatch("affine_grid", _affine_grid, {"theta": as_operand(theta, "theta")}, *settings)


def roi_align(
    x: Any,
    rois: Any,
    batch_indices: Any,
    output_height: int = 1,
    output_width: int = 1,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    mode: str = "avg",
    coordinate_transformation_mode: str = "half_pixel",
) -> Any:
    """ONNX's RoiAlign: for each region (x1, y1, x2, y2) of `rois`, a grid of bins that pool bilinear samples.

    `x` is (batch, channels, height, width). A bin has `sampling_ratio` samples along each axis, or with 0 as many as it
    is pixels long, up to 1,024. `mode` is "avg" or "max". torchvision's `aligned=True` is "half_pixel", and
    `aligned=False` is "output_half_pixel".

    >>> roi_align([[[[0.0, 10.0], [20.0, 30.0]]]], [[0, 0, 2, 2]], [0], 1, 2).tolist()
    [[[[10.0, 20.0]]]]
    """
    require_one_of(mode, "mode", ("avg", "max"))
    require_one_of(
        coordinate_transformation_mode, "coordinate_transformation_mode", ("half_pixel", "output_half_pixel")
    )
    bins = at_least(1, output_height, "output_height"), at_least(1, output_width, "output_width")
    op = RoiAlign(bins, at_least(0, sampling_ratio, "sampling_ratio"), "avg" if mode == "avg" else "max")
    operands = {"x": as_operand(x, "x"), "rois": as_operand(rois, "rois"), "batch_indices": as_indices(batch_indices)}
    settings = op, as_real(spatial_scale, "spatial_scale"), coordinate_transformation_mode == "half_pixel"
    return dispatch("roi_align", _roi_align, operands, *settings)


def warp_affine(
    x: Any,
    matrix: Any,
    dsize: Sequence[int],
    mode: str = "linear",
    border_mode: str = "constant",
    border_value: Any = 0,
    inverse_map: bool = False,
) -> Any:
    """OpenCV's warpAffine, of (height, width), (height, width, channels) or a batch of the latter.

    The 2 by 3 `matrix`, or one for each image, maps the image to the result, or with `inverse_map` the other way.
    `dsize` is (width, height), as in OpenCV. `mode` is "nearest", "linear" or "cubic". `border_mode` is "constant",
    "replicate", "reflect", "reflect_101" or "wrap". `border_value` is one for all channels, or one for each.

    >>> warp_affine([[0.0, 10.0, 20.0]], [[1, 0, 0.5], [0, 1, 0]], (3, 1), border_value=-10).tolist()
    [[-5.0, 5.0, 15.0]]
    """
    return _dispatch_warp("warp_affine", x, matrix, dsize, mode, border_mode, border_value, inverse_map)


def warp_perspective(
    x: Any,
    matrix: Any,
    dsize: Sequence[int],
    mode: str = "linear",
    border_mode: str = "constant",
    border_value: Any = 0,
    inverse_map: bool = False,
) -> Any:
    """OpenCV's warpPerspective. It is as `warp_affine`, with a `matrix` of 3 by 3.

    >>> warp_perspective([[0.0, 10.0, 20.0]], [[2, 0, 0], [0, 2, 0], [0, 0, 1]], (4, 1)).tolist()
    [[0.0, 5.0, 10.0, 15.0]]
    """
    return _dispatch_warp("warp_perspective", x, matrix, dsize, mode, border_mode, border_value, inverse_map)


def _real(x: Tensor) -> np.dtype[Any]:
    """The dtype that an image is interpolated in."""
    return np.result_type(require_numbers(x.dtype, "x"), np.float32)


def _require_pixels(x: Tensor) -> None:
    for length in x.shape[2:]:
        for margin in (length - 1, int(FARTHEST) - 4 - length):
            x.graph.require(
                margin, lambda: f"the image's axes are {x.shape[2:]} long; each needs from 1 to 2^29 - 4 pixels"
            )


def sampled(x: Tensor, fill: Tensor, coordinates: Sequence[Tensor], mode: Mode, border: Border) -> Tensor:
    """`x` is (batch, channels, spatial axes), and the coordinates, in pixels, are each (batch, new axes)."""
    _require_pixels(x)
    if mode != "nearest" and (2 if mode == "linear" else 4) ** len(coordinates) > _MOST_TAPS:
        raise ArgumentError(
            f"{mode} sampling of {len(coordinates)} axes has over {_MOST_TAPS} taps, which is the limit"
        )
    is_stored = mode == "nearest" or (x.dtype.kind in "iu" and x.dtype.itemsize <= 2)
    image, shape = x if is_stored else x.astype(_real(x)), (*x.shape[:2], *coordinates[0].shape[1:])
    operands = [
        image,
        views.broadcast_to(fill.astype(image.dtype), x.shape[1:2]),
        *(each.astype(_real(x)) for each in coordinates),
    ]
    y = x.graph.add(Sample(mode, border), operands, shape, image.dtype)
    return (y if is_stored or x.dtype.kind == "f" else ufunc("rint", y)).astype(x.dtype)


def _grid_sample(x: Tensor, grid: Tensor, mode: Mode, padding: str, aligned: bool) -> Tensor:
    rank = x.ndim - 2
    mismatch = partial(
        "x has shape {} and grid {}; pass (batch, channels, n axes) and (batch, n axes, n)".format, x.shape, grid.shape
    )
    x.graph.require(min(rank - 1, -abs(grid.ndim - x.ndim)), mismatch)
    batch, _ = (x.graph.common_length(pair, mismatch) for pair in ((x.shape[0], grid.shape[0]), (rank, grid.shape[-1])))
    x, grid = x.with_shape((batch, *x.shape[1:])), grid.with_shape((batch, *grid.shape[1:-1], rank))
    grid, coordinates = grid.astype(np.result_type(_real(x), _real(grid))), []
    for axis, length in enumerate(x.shape[2:]):
        given, pixels = grid[..., rank - 1 - axis], x.graph.tensor(length).astype(grid.dtype)
        at = (given + 1) / 2 * (pixels - 1) if aligned else ((given + 1) * pixels - 1) / 2
        if padding == "reflection" and mode == "nearest":  # a tie is rounded after the reflection
            span, low = (ufunc("maximum", pixels - 1, 1), 0.0) if aligned else (pixels, -0.5)
            turns = ufunc("floor", abs(at - low) / span)
            rest = abs(at - low) - turns * span
            at = where(ufunc("floor", turns / 2) * 2 == turns, rest, span - rest) + low
        coordinates.append(at)
    mirror: Border = "edge" if mode == "nearest" else "reflect" if aligned else "symmetric"
    border: Border = "constant" if padding == "zeros" else "edge" if padding == "border" else mirror
    image = x if mode == "nearest" else x.astype(_real(x))  # ONNX truncates an integer result
    return sampled(image, x.graph.tensor(np.zeros((), image.dtype)), coordinates, mode, border).astype(x.dtype)


def _mapped(rows: Sequence[Sequence[Tensor]], axes: Sequence[Tensor]) -> list[Tensor]:
    """An affine map of a grid. A row has a factor for each axis, from the last to the first, then an offset.

    Each of those has a value for each image, and each axis is a vector of positions.
    """
    results = []
    for *factors, total in ([views.expand_dims(x, range(1, len(axes) + 1)) for x in row] for row in rows):
        for axis, (factor, steps) in enumerate(zip(reversed(factors), axes, strict=True)):
            total = factor * views.expand_dims(steps, range(1, len(axes) - axis)) + total
        results.append(total)
    return results


def _affine_grid(theta: Tensor, size: Shape, aligned: bool) -> Tensor:
    rank, graph, real = len(size) - 2, theta.graph, _real(theta)
    mismatch = partial(
        "theta has shape {} and size is {}; pass (batch, n, n + 1) and (batch, channels, n lengths)".format,
        theta.shape,
        size,
    )
    for margin in (rank - 1, -abs(theta.ndim - 3), *size):
        graph.require(margin, mismatch)
    for pair in zip(theta.shape, (size[0], rank, rank + 1), strict=True):
        graph.common_length(pair, mismatch)
    axes = []
    for length in size[2:]:
        pixels = graph.tensor(length).astype(real)
        axes.append(
            (positions(graph, length, real) * 2 + 1 - pixels) / (ufunc("maximum", pixels - 1, 1) if aligned else pixels)
        )
    rows = [[theta[:, row, column].astype(real) for column in range(rank + 1)] for row in range(rank)]
    return views.stack(*_mapped(rows, axes), rank + 1).astype(np.result_type(theta.dtype, np.float16))  # type: ignore[no-any-return]


def _roi_align(x: Tensor, rois: Tensor, batches: Tensor, op: RoiAlign, scale: float, is_half_pixel: bool) -> Tensor:
    message = (
        "x has shape {}, rois {} and batch_indices {}; pass (batch, channels, height, width), (count, 4) and (count,)"
    )
    mismatch, graph, real = partial(message.format, x.shape, rois.shape, batches.shape), x.graph, _real(x)
    graph.require(-abs(x.ndim - 4) - abs(rois.ndim - 2) - abs(batches.ndim - 1), mismatch)
    count, _ = shape = tuple(
        graph.common_length(pair, mismatch) for pair in zip(rois.shape, (batches.shape[0], 4), strict=True)
    )
    _require_pixels(x)
    check_range([batches], x.shape[:1])
    corners = rois.with_shape(shape).astype(real) * scale - 0.5 * is_half_pixel
    starts, sizes = [corners[:, 1], corners[:, 0]], [corners[:, 3] - corners[:, 1], corners[:, 2] - corners[:, 0]]
    steps = [(size if is_half_pixel else ufunc("maximum", size, 1)) / n for size, n in zip(sizes, op.bins, strict=True)]
    y = graph.add(
        op, [x.astype(real), batches.with_shape((count,)), *starts, *steps], (count, x.shape[1], *op.bins), real
    )
    return y.astype(x.dtype if x.dtype.kind == "f" else real)


def _dispatch_warp(
    name: str, x: Any, matrix: Any, dsize: Any, mode: str, border: str, value: Any, is_inverse: bool
) -> Any:
    require_one_of(mode, "mode", get_args(Mode))
    require_one_of(border, "border_mode", _OPENCV_BORDERS)
    if len(size := as_sizes(dsize, "dsize")) != 2:
        raise ArgumentError(f"dsize is {size}; pass (width, height)")
    operands = {
        "x": as_operand(x, "x"),
        "matrix": as_operand(matrix, "matrix"),
        "border_value": as_operand(value, "border_value"),
    }
    settings = (
        Open(size[::-1]),
        mode,
        _OPENCV_BORDERS[border],
        as_flag(is_inverse, "inverse_map"),
        2 + (name == "warp_perspective"),
    )
    return dispatch(name, _warp, operands, *settings)


def _warp(
    x: Tensor, matrix: Tensor, fill: Tensor, size: Shape, mode: Mode, border: Border, is_inverse: bool, height: int
) -> Tensor:
    graph, real = x.graph, _real(x)
    if not 2 <= x.ndim <= 4:
        raise ArgumentError(f"x has shape {x.shape}; pass (height, width), with channels last and a batch first if any")
    if not 2 <= matrix.ndim <= 2 + (x.ndim == 4) or tuple(map(int, matrix.shape[-2:])) != (height, 3):
        raise ArgumentError(f"matrix has shape {matrix.shape}; pass ({height}, 3), or one for each image of a batch")
    for length in size:
        graph.require(length, lambda: f"dsize is {size[::-1]}; pass lengths from 0")
    images = x[None, ..., None] if x.ndim == 2 else x[None] if x.ndim == 3 else x
    stack = views.broadcast_to(matrix, (images.shape[0], height, 3))
    rows = [[stack[:, row, column] for column in range(3)] for row in range(height)]
    rows = [[each.astype(real) for each in row] for row in (rows if is_inverse else _inverted(rows))]
    across, down, *depth = _mapped(rows, [positions(graph, length, real) for length in size])
    coordinates = [each / depth[0] if depth else each for each in (down, across)]
    misfit = partial("border_value has shape {}; pass one number, or one for each channel".format, fill.shape)
    graph.require(1 - fill.ndim, misfit)
    require_broadcast(graph, fill.size, images.shape[3], misfit)
    # Like OpenCV, it rounds and saturates the border's value.
    fill = ufunc("rint", fill.astype(real)) if x.dtype.kind != "f" and fill.dtype != x.dtype else fill
    y = sampled(images.transpose(0, 3, 1, 2), fill.astype(x.dtype), coordinates, mode, border).transpose(0, 2, 3, 1)
    return y[0, ..., 0] if x.ndim == 2 else y[0] if x.ndim == 3 else y


def _inverted(rows: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Inverts by cofactors in float64, with an affine map's third row implied. A singular matrix gives zeros."""
    m: list[list[Any]] = [[x.astype(np.float64) for x in row] for row in rows] + [[0, 0, 1]] * (3 - len(rows))

    def cofactor(row: int, column: int) -> Any:
        a, b, c, d = (m[(row + down) % 3][(column + across) % 3] for down in (1, 2) for across in (1, 2))
        return a * d - b * c

    determinant = cofactor(2, 2) if len(rows) == 2 else sum(m[0][column] * cofactor(0, column) for column in range(3))
    factor = where(determinant == 0, 0, 1 / determinant)
    return [[cofactor(column, row) * factor for column in range(3)] for row in range(len(rows))]
