"""`resize`: checks its arguments and brings them into one canonical form."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from numbers import Rational, Real
from typing import Any, ParamSpec, get_args

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError, not_one_of
from tuner.graph.spec import NUMBERS, as_array, check_size
from tuner.graph.tensor import Tensor, as_axes
from tuner.ops.dispatch import as_operand, dispatch
from tuner.ops.photos import resize_photo
from tuner.templates.injective.cast import Cast
from tuner.templates.injective.elementwise import Where
from tuner.templates.resize.coordinates import Axis, inside, simplest_fraction
from tuner.templates.resize.meaning import Resize
from tuner.templates.resize.options import Coordinates, Library, Mode, NearestMode, preset

P = ParamSpec("P")

MAX_LENGTH = 1 << 27
"""Of a resized axis of the result: each of its pixels has a row in a table."""

_CHOICES = {
    "mode": get_args(Mode),
    "coordinate_transformation_mode": get_args(Coordinates),
    "nearest_mode": get_args(NearestMode),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "like": get_args(Library),
}
_INTERPOLATED = ("float16", "float32", "float64", "int8", "uint8", "int16", "uint16", "int32")
_REAL = (int, float, Real)  # the first two are far quicker to test for
_WHOLE = (Fraction(0), Fraction(1))


def _with_presets(function: Callable[P, Any]) -> Callable[P, Any]:
    """Fills in a library's keywords where the caller passed none, which only a wrapper can tell."""

    @functools.wraps(function)
    def call(*args: P.args, **given: P.kwargs) -> Any:
        selectors = (
            "antialias" in given and np.asarray(given["antialias"]).any(),
            given.get("coordinate_transformation_mode"),
        )
        keywords: Any = {**preset(given.get("like"), given.get("mode", "nearest"), *selectors), **given}
        return function(*args, **keywords)

    return call


@_with_presets
def resize(
    x: Any,
    sizes: Sequence[int] | None = None,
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
    x = as_operand(x, "x")
    named = mode, coordinate_transformation_mode, nearest_mode, keep_aspect_ratio_policy, like or "torch"
    for (name, choices), value in zip(_CHOICES.items(), named, strict=True):
        if not isinstance(value, str) or value not in choices:
            raise not_one_of(name, value, choices)
    for name, flag in (("exclude_outside", exclude_outside), ("antialias", antialias)):
        if not isinstance(flag, (int, np.integer, np.bool_)) or flag not in (0, 1):
            raise ArgumentTypeError(f"{name} is {flag!r}; pass True or False")
    if not isinstance(cubic_coeff_a, _REAL) or not -4 <= float(cubic_coeff_a) <= 4:
        raise ArgumentError(f"cubic_coeff_a is {cubic_coeff_a!r}; pass a number from -4 to 4, usually -0.75 or -0.5")
    if not isinstance(extrapolation_value, _REAL) or (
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

    changed = _changed_axes(x.shape, sizes, scales, axes, roi, keep_aspect_ratio_policy, like)
    if like == "torch" and mode != "nearest" and not crops and (mode != "cubic" or antialias or dtype == np.uint8):
        # Whatever the scale was, torch skips an axis that keeps its length, except in plain float cubic.
        changed = {number: axis for number, axis in changed.items() if axis.size != axis.length}
    if like == "opencv" and not crops and all(axis.size == axis.length for axis in changed.values()):
        changed = {}  # OpenCV copies an image whose size stays as it is
    check_size(tuple(changed[a].size if a in changed else n for a, n in enumerate(x.shape)), dtype)
    filters = mode not in ("nearest", "area")
    op = Resize(
        axes=tuple(changed),
        sizes=tuple(axis.size for axis in changed.values()),
        scales=tuple(axis.scale.as_integer_ratio() for axis in changed.values()),
        roi=tuple((axis.roi[0].as_integer_ratio(), axis.roi[1].as_integer_ratio()) for axis in changed.values()),
        mode=mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode=nearest_mode if mode == "nearest" else Resize.nearest_mode,
        cubic_coeff_a=float(cubic_coeff_a) if mode == "cubic" else Resize.cubic_coeff_a,
        exclude_outside=filters and bool(exclude_outside),
        antialias=filters and bool(antialias),
        like=like or None,
    )
    if isinstance(x, np.ndarray) and (result := resize_photo(x, op)) is not None:
        return result
    if not crops:
        return dispatch(_resize, {"x": x}, op)
    with np.errstate(all="ignore"):
        number = np.array(float(extrapolation_value))
        fill = Cast(NUMBERS[dtype]).reference(np.rint(number) if dtype.kind in "iu" else number)
    return dispatch(_crop, {"x": x, "extrapolation_value": np.asarray(fill)}, op)


def _resize(x: Tensor, op: Resize) -> Tensor:
    sizes = dict(zip(op.axes, op.sizes, strict=True))
    return x.graph.add(op, [x], tuple(sizes.get(a, n) for a, n in enumerate(x.shape)), x.dtype) if sizes else x


def _crop(x: Tensor, fill: Tensor, op: Resize) -> Tensor:
    """Pixels outside the input are replaced afterwards, by a where that fuses into the store."""
    y = _resize(x, op)
    for number, axis in op.resized_axes(x.shape).items():
        kept = inside(axis)
        if not kept.all():
            mask = x.graph.tensor(kept.reshape(-1, *[1] * (x.ndim - 1 - number)), "roi")
            y = x.graph.add(Where(), [mask, y, fill], y.shape, y.dtype)
    return y


def _constant(value: Any, name: str) -> Any:
    if isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} depends on an input, which has no value while tracing; use a constant")
    return np.array(value) if isinstance(value, Rational) else as_array(value, name)


def _numbers(values: Any, name: str, count: int, mend: str) -> list[Any]:
    listed = values if isinstance(values, (list, tuple, range)) else np.atleast_1d(_constant(values, name))
    numbers = [n if isinstance(n, (int, float)) else _constant(n, name)[()] for n in listed]
    if any(isinstance(n, bool) or not isinstance(n, _REAL) for n in numbers):
        raise ArgumentTypeError(f"{name} is {values!r:.60}; pass a sequence of numbers")
    if len(numbers) != count:
        raise ArgumentError(f"{name} has {len(numbers)} entries but {mend}")
    if not all(isinstance(n, (int, Rational)) or math.isfinite(n) for n in numbers):
        raise ArgumentError(f"{name} is {values!r}; pass finite numbers")
    return numbers


def _fraction(number: Any) -> Fraction:
    if isinstance(number, Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    return simplest_fraction(number)


def _changed_axes(
    shape: Sequence[int], sizes: Any, scales: Any, axes: Any, roi: Any, policy: str, like: Library | None
) -> dict[int, Axis]:
    """The axes that the call changes, in order."""
    if (sizes is None) == (scales is None):
        raise ArgumentError(f"sizes and scales are both {'missing' if sizes is None else 'given'}; pass exactly one")
    rank = len(shape)
    chosen = tuple(range(rank)) if axes is None else as_axes(axes, rank)
    mend = f"axes has {len(chosen)}; give one for each"
    if axes is None:
        hints = {
            4: "axes=(2, 3) for NCHW or axes=(1, 2) for NHWC",
            3: "axes=(0, 1) for HWC or axes=(1, 2) for CHW",
        }
        mend = f"x has {rank} axes; pass {hints.get(rank, 'axes= to say which are resized')}"
    lengths = [shape[axis] for axis in chosen]

    if sizes is not None:
        sizes = _numbers(sizes, "sizes", len(chosen), mend)
        # An empty axis, such as a batch of none, may be named as long as it stays empty.
        if any(n != int(n) or (n < 1 and not n == length == 0) for n, length in zip(sizes, lengths, strict=True)):
            raise ArgumentError(f"sizes is {tuple(np.array(sizes).tolist())}; pass whole numbers of at least 1")
        sizes = [int(n) for n in sizes]
        if any(n and not length for n, length in zip(sizes, lengths, strict=True)):
            raise ArgumentError(f"x of shape {tuple(shape)} has no pixels to fill sizes {tuple(sizes)} from")
        ratios = [Fraction(n, length) if length else Fraction(1) for n, length in zip(sizes, lengths, strict=True)]
        if policy != "stretch" and ratios:
            ratios = [(min if policy == "not_larger" else max)(ratios)] * len(ratios)
            sizes = [math.floor(ratios[0] * length + Fraction(1, 2)) for length in lengths]
    else:
        scales = _numbers(scales, "scales", len(chosen), mend)
        if min(scales, default=1) <= 0 or max(scales, default=1) > MAX_LENGTH:
            raise ArgumentError(f"scales is {tuple(map(float, scales))}; pass numbers above 0, up to {MAX_LENGTH}")
        ratios = [_fraction(float(scale) if like else scale) for scale in scales]
        # A library works out the length in float64.
        rounding: Any = round if like == "opencv" else math.floor
        sizes = [rounding((float(r) if like else r) * length) for r, length in zip(ratios, lengths, strict=True)]

    regions = [_WHOLE] * len(chosen)
    if roi is not None:
        needed = f"needs {2 * len(chosen)}; give the start of each resized axis, then the end of each"
        corners = [_fraction(n) for n in _numbers(roi, "roi", 2 * len(chosen), needed)]
        regions = list(zip(corners[: len(chosen)], corners[len(chosen) :], strict=True))

    changed = {}
    for number, axis in sorted(zip(chosen, map(Axis, lengths, sizes, ratios, regions), strict=True)):
        if axis.length and (axis.size != axis.length or axis.scale != 1 or axis.roi != _WHOLE):
            if not 1 <= axis.size <= MAX_LENGTH:
                raise ArgumentError(
                    f"{'sizes' if scales is None else 'scales'} would make axis {number}, of length {axis.length}, "
                    f"{axis.size} long; choose a length from 1 to {MAX_LENGTH}"
                )
            changed[number] = axis
    return changed
