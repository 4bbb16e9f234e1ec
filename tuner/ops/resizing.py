"""`resize`: checks its arguments, and adds its nodes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, get_args

import numpy as np

from tuner.backends.ir.sizes.functions import in_lowest_terms, upper_bound
from tuner.backends.ir.sizes.symbols import dims_of
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Graph
from tuner.graph.operations.arguments import as_flag, require_one_of
from tuner.graph.spec import NUMBERS
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing
from tuner.ops.counting import positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.image_modes import Treatment, resize_image, treatment_of
from tuner.ops.opening import TYPICAL, Fixed, Open, has_sizes
from tuner.ops.repeats import repeatable
from tuner.ops.resize_lengths import REAL, Request
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Where
from tuner.templates.resize.cpu.planes import LEAST_PLANES, WIDEST
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.options import Coordinates, Library, Mode, NearestMode, Options, preset
from tuner.templates.resize.open_taps import OpenTaps

P = ParamSpec("P")

_CHOICES = {
    "mode": get_args(Mode),
    "coordinate_transformation_mode": get_args(Coordinates),
    "nearest_mode": get_args(NearestMode),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "like": get_args(Library),
}
_INTERPOLATED = ("float16", "float32", "float64", "int8", "uint8", "int16", "uint16", "int32")
_MOST_RATIO = 8
_NO_OPEN_LENGTHS = Graph()
"""On arrays every check is decided at once, so this graph stays empty."""


def _with_presets(function: Callable[P, Any]) -> Callable[P, Any]:
    """Fills in a library's defaults for the keywords that the caller left out, which only a wrapper can detect."""

    @functools.wraps(function)
    def call(*args: P.args, **given: P.kwargs) -> Any:
        like, mode = str(given.get("like")), str(given.get("mode", "nearest"))
        selectors = (
            as_flag(given.get("antialias", False), "antialias"),
            str(given.get("coordinate_transformation_mode")),
        )
        if like == "pillow" and mode in _CHOICES["mode"]:
            image = args[0] if args else given.get("x")
            if treatment_of(image, mode) is Treatment.NEAREST:
                given["mode"] = mode = "nearest"
        keywords: Any = {**preset(like, mode, *selectors), **given}
        return function(*args, **keywords)

    return call


@repeatable(1)
@_with_presets
def resize(
    x: Any,
    sizes: Sequence[Any] | None = None,
    *,
    scales: Sequence[float] | None = None,
    axes: Sequence[int] | None = None,
    mode: Mode = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: NearestMode = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    like: Library | None = None,
) -> Any:
    """ONNX's Resize. `sizes` or `scales` has an entry for each of `axes`, or for every axis.

    `like` replaces the defaults and the arithmetic with those of "torch", "opencv", "pillow" or
    "tensorflow"; a keyword that is passed overrides both.

    >>> resize([0.0, 4.0], [4], mode="linear")
    array([0., 1., 3., 4.])
    """
    image, x = x, as_operand(x, "x")
    named = (
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        keep_aspect_ratio_policy,
        "torch" if like is None else like,
    )
    for (name, choices), value in zip(_CHOICES.items(), named, strict=True):
        require_one_of(value, name, choices)
    treatment = treatment_of(image, mode) if like == "pillow" else Treatment.PLAIN
    exclude_outside, antialias = as_flag(exclude_outside, "exclude_outside"), as_flag(antialias, "antialias")
    if not isinstance(cubic_coeff_a, REAL) or not -4 <= float(cubic_coeff_a) <= 4:
        raise ArgumentError(f"cubic_coeff_a is {cubic_coeff_a!r}; pass a number from -4 to 4, usually -0.75 or -0.5")
    if not isinstance(extrapolation_value, REAL) or (
        isinstance(extrapolation_value, int) and abs(extrapolation_value) >> 1023
    ):
        raise ArgumentTypeError(f"extrapolation_value is {extrapolation_value!r:.40}; pass a number that float64 holds")
    dtype = x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")
    if mode != "nearest" and NUMBERS.get(dtype) not in _INTERPOLATED:
        raise ArgumentTypeError(f"x has dtype {dtype}; for mode {mode!r} cast it to one of {', '.join(_INTERPOLATED)}")
    if mode == "area" and coordinate_transformation_mode != "half_pixel":
        raise ArgumentError("mode 'area' places pixels by their edges; leave coordinate_transformation_mode out")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if roi is not None and not crops:
        raise ArgumentError("roi needs coordinate_transformation_mode='tf_crop_and_resize'; pass that or drop roi")
    if crops and dtype not in NUMBERS:
        raise ArgumentTypeError(f"x has dtype {dtype}, which cannot hold extrapolation_value; slice it to crop it")

    filters = mode not in ("nearest", "area")
    options = Options(
        mode=mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode=nearest_mode if mode == "nearest" else Resize.nearest_mode,
        cubic_coeff_a=float(cubic_coeff_a) if mode == "cubic" else Resize.cubic_coeff_a,
        exclude_outside=filters and bool(exclude_outside),
        antialias=filters and bool(antialias),
        like=like or None,
    )
    request = Request.of(x.shape, sizes, scales, axes, roi, keep_aspect_ratio_policy, options)
    planned: Any = request
    fixed = Fixed()
    if graph := tracing.get() if has_sizes(request.sizes) else None:
        x = graph.tensor(x, "x")
    if not isinstance(x, Tensor):
        planned = _opened(op := request.operator(x.shape, dtype, _NO_OPEN_LENGTHS), x.shape)
        fixed = Fixed(typical=_typical_side(op, x.shape))
    if not crops:
        return dispatch("resize", _resize, {"x": x}, planned, treatment, fixed=fixed)
    with np.errstate(all="ignore"):
        number = np.array(float(extrapolation_value))
        fill = Cast(NUMBERS[dtype]).reference(np.rint(number) if dtype.kind in "iu" else number)
    return dispatch("resize", _crop, {"x": x, "extrapolation_value": np.asarray(fill)}, planned, treatment)


def _typical_side(op: Resize, shape: Shape) -> int:
    """Feature maps get a kernel of their own, for short rows."""
    if op.axes != (len(shape) - 2, len(shape) - 1) or op.sizes[1] > WIDEST or math.prod(shape[:-2]) < LEAST_PLANES:
        return TYPICAL
    return WIDEST // _MOST_RATIO if op.sizes[1] > shape[-1] else WIDEST // 2


def _opened(op: Resize, shape: Shape) -> tuple[Resize, tuple[Any, ...]]:
    """The operator without its lengths, and those as settings. Only a whole-number ratio stays in the code."""
    axes: list[tuple[Any, ...]] = []
    for number, size, (above, below) in zip(op.axes, op.sizes, op.scales, strict=True):
        length = shape[number]
        # With a fixed number of taps, the best kernel depends on whether the axis grows, or shrinks by up to half.
        typical = TYPICAL // (4 if op.antialias or 2 * size < length else 2 if size < length else 1)
        if size * below != length * above:
            axes.append((Open(size, typical, number), Open(above, typical, number), Open(below, axis=number)))
        elif 1 in (above, below) and max(above, below) <= _MOST_RATIO and not op.antialias:
            axes.append((None, above, below))
        else:
            axes.append((Open(size, typical, number), None, None))
    return replace(op, sizes=(), scales=()), tuple(axes)


def _operator(x: Tensor, planned: Request | tuple[Resize, tuple[Any, ...]]) -> Resize:
    if isinstance(planned, Request):
        return planned.operator(x.shape, x.dtype, x.graph)
    (op, axes), sizes, scales = planned, [], []
    for number, (size, above, below) in zip(op.axes, axes, strict=True):
        sizes.append(x.shape[number] * above // below if size is None else size)
        scales.append((above, below) if above else in_lowest_terms(size, x.shape[number]))
    return replace(op, sizes=tuple(sizes), scales=tuple(scales))


def _resize(x: Tensor, planned: Any, treatment: Treatment) -> Tensor:
    return resize_image(x, _operator(x, planned), treatment, _plain)


def _plain(x: Tensor, op: Resize) -> Tensor:
    for number, axis in op.open_axes(x.shape).items():
        if (taps := OpenTaps(op, x.dtype.name, axis)).fits_64_bits and dims_of(taps.line):
            a, b, d = taps.line
            message = partial("axis {} is too long to be resized with open lengths; fix its length".format, number)
            x.graph.require((1 << 61) - upper_bound(a, -a) * axis.size - upper_bound(b, -b) - d, message)
    sizes = dict(zip(op.axes, op.sizes, strict=True))
    return x.graph.add(op, [x], tuple(sizes.get(a, n) for a, n in enumerate(x.shape)), x.dtype) if sizes else x


def _crop(x: Tensor, fill: Tensor, planned: Any, treatment: Treatment) -> Tensor:
    """Crops and resizes. Pixels outside the input are then replaced by a `where` that fuses into the store."""
    y = resize_image(x, op := _operator(x, planned), treatment, _plain)
    for number, axis in op.open_axes(x.shape).items():
        first, end = axis.inside()
        if first == 0 and end == axis.size:
            continue
        places = positions(x.graph, axis.size) if dims_of([first, end, axis.size]) else np.arange(axis.size)
        mask = x.graph.tensor(((places >= first) & (places < end)).reshape(-1, *[1] * (x.ndim - 1 - number)), "roi")
        y = x.graph.add(Where(), [mask, y, fill], y.shape, y.dtype)
    return y
