"""Turns the sizes or scales that a resize is given into its operator, in one canonical form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from numbers import Rational, Real
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.functions import either, in_lowest_terms, is_equal, scaled
from tuner.backends.ir.sizes.symbols import Size, Symbolic, dims_of, greatest, least, same
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Graph, Value
from tuner.graph.operations.arguments import as_axes, as_sizes, fixed_lengths, known
from tuner.graph.spec import as_array, check_size, nested
from tuner.templates.resize.meaning.coordinates import OpenAxis, simplest_fraction
from tuner.templates.resize.meaning.operator import Ratio, Resize
from tuner.templates.resize.meaning.options import Options

MAX_LENGTH = 1 << 27
"""The limit on a resized axis of the result, since each of its pixels has a row in a table."""
REAL = (int, float, Real)  # the first two are far quicker to test for

_WHOLE = (Fraction(0), Fraction(1))


class ModelScale(float):
    """A float32 scale from an ONNX model. It places pixels as usual, but lengths follow ONNX's shape inference."""


@dataclass(frozen=True)
class Request:
    """What a resize is asked for, whatever the input's lengths. `sizes`, `scales` and `regions` are per axis."""

    options: Options
    axes: tuple[int, ...]
    sizes: Shape | None
    scales: tuple[Fraction, ...]
    factors: tuple[Fraction | float, ...]  # the scales that multiply lengths; a library does that in float64
    regions: tuple[tuple[Fraction, Fraction], ...]
    policy: str

    @classmethod
    def of(cls, shape: Shape, sizes: Any, scales: Any, axes: Any, roi: Any, policy: str, options: Options) -> "Request":
        if (sizes is None) == (scales is None):
            raise ArgumentError(
                f"sizes and scales are both {'missing' if sizes is None else 'given'}; pass exactly one"
            )
        rank = len(shape)
        chosen = tuple(range(rank)) if axes is None else as_axes(axes, rank)
        advice = f"axes has {len(chosen)}; give one for each"
        if axes is None:
            hints = {4: "axes=(2, 3) for NCHW or axes=(1, 2) for NHWC", 3: "axes=(0, 1) for HWC or axes=(1, 2) for CHW"}
            advice = f"x has {rank} axes; pass {hints.get(rank, 'axes= to say which are resized')}"

        ratios, factors = [], []
        if sizes is not None:
            if any(x.dtype.kind in "iu" for x in nested(sizes, Value)):
                sizes = as_sizes(sizes, "sizes")
            sizes = _numbers(sizes, "sizes", len(chosen), advice)
            # An empty axis, such as a batch of none, may be named as long as it stays empty.
            numbers = [(n, shape[a]) for n, a in zip(sizes, chosen, strict=True) if not isinstance(n, Symbolic)]
            if any(n != int(n) or (n < 1 and not (n == 0 and same(length, 0))) for n, length in numbers):
                raise ArgumentError(f"sizes is {tuple(np.array(sizes).tolist())}; pass whole numbers of at least 1")
            sizes = tuple(n if isinstance(n, Symbolic) else int(n) for n in sizes)
        else:
            scales = fixed_lengths(tuple(_numbers(scales, "scales", len(chosen), advice)), "scales")
            if min(scales, default=1) <= 0 or max(scales, default=1) > MAX_LENGTH:
                raise ArgumentError(f"scales is {tuple(map(float, scales))}; pass numbers above 0, up to {MAX_LENGTH}")
            ratios = [_fraction(float(scale) if options.like else scale) for scale in scales]
            factors = [float(n) if options.like or isinstance(n, ModelScale) else _fraction(n) for n in scales]

        regions = [_WHOLE] * len(chosen)
        if roi is not None:
            needed = f"needs {2 * len(chosen)}; give the start of each resized axis, then the end of each"
            corners = [_fraction(n) for n in fixed_lengths(tuple(_numbers(roi, "roi", 2 * len(chosen), needed)), "roi")]
            regions = list(zip(corners[: len(chosen)], corners[len(chosen) :], strict=True))
        return cls(options, chosen, sizes, tuple(ratios), tuple(factors), tuple(regions), policy)

    def operator(self, shape: Shape, dtype: np.dtype[Any], graph: Graph) -> Resize:
        """`graph` gets the checks on open lengths."""
        options, changed = self.options, self._changed_axes(shape, graph)
        like, mode, crops = options.like, options.mode, options.coordinate_transformation_mode == "tf_crop_and_resize"
        keeps = {number: _keeps_length(axis) for number, axis in changed.items()}
        is_plain_cubic = mode == "cubic" and not options.antialias and dtype != np.uint8
        if like == "opencv" and not crops:  # OpenCV copies an image whose size stays as it is
            keeps = dict.fromkeys(keeps, math.prod(keeps.values()))
        elif like != "torch" or mode == "nearest" or crops or is_plain_cubic:
            keeps = dict.fromkeys(keeps, 0)  # otherwise torch skips an axis that keeps its length, whatever the scale
        changed = {
            number: axis._replace(
                above=either(keeps[number], 1, axis.above), below=either(keeps[number], 1, axis.below)
            )
            for number, axis in changed.items()
            if keeps[number] != 1
        }
        check_size(tuple(changed[a].size if a in changed else n for a, n in enumerate(shape)), dtype)
        return Resize(
            axes=tuple(changed),
            sizes=tuple(axis.size for axis in changed.values()),
            scales=tuple((axis.above, axis.below) for axis in changed.values()),
            roi=tuple((axis.roi[0].as_integer_ratio(), axis.roi[1].as_integer_ratio()) for axis in changed.values()),
            **vars(options),
        )

    def _changed_axes(self, shape: Shape, graph: Graph) -> dict[int, OpenAxis]:
        """The axes that the resize may change, in ascending order."""
        lengths = [shape[axis] for axis in self.axes]
        ratios: Sequence[Ratio]
        if self.sizes is None:
            ratios = [scale.as_integer_ratio() for scale in self.scales]
            sizes = [
                _scaled(n, factor, self.options.like == "opencv")
                for n, factor in zip(lengths, self.factors, strict=True)
            ]
        else:
            sizes, empty = list(self.sizes), f"x of shape {tuple(shape)} has no pixels to fill sizes {self.sizes} from"
            for n, length in zip(sizes, lengths, strict=True):
                graph.require(either(n, length - 1, 0) if n != length else 0, lambda: empty)
            ratios = [in_lowest_terms(n, length) for n, length in zip(sizes, lengths, strict=True)]
            if self.policy != "stretch" and ratios:
                ratios, sizes = _with_one_ratio(ratios, lengths, least if self.policy == "not_larger" else greatest)
        changed = {}
        for number, length, size, ratio, region in sorted(
            zip(self.axes, lengths, sizes, ratios, self.regions, strict=True)
        ):
            if length and (size, ratio, region) != (length, (1, 1), _WHOLE):
                message = partial(
                    "{} would make axis {}, of length {}, {} long; choose a length from 1 to {}".format,
                    *("scales" if self.sizes is None else "sizes", number, length, size, MAX_LENGTH),
                )
                graph.require(either(length, size - 1, size), message)
                graph.require(MAX_LENGTH - size, message)
                changed[number] = OpenAxis(length, size, *ratio, region)
        return changed


def _scaled(length: Size, factor: Fraction | float, rounds: bool) -> Size:
    if isinstance(factor, Fraction):
        return length * factor.numerator // factor.denominator
    return scaled(length, factor, "round" if rounds else "floor")


def _with_one_ratio(ratios: Sequence[Ratio], lengths: Sequence[Size], pick: Any) -> tuple[list[Ratio], list[Size]]:
    """The ratios and the sizes, if all axes take the least or the greatest of the ratios."""
    common = math.prod(below for _, below in ratios)
    ratio = in_lowest_terms(pick(*(above * (common // below) for above, below in ratios)), common)
    sizes = [pick(*((2 * above * n + below) // (2 * below) for above, below in ratios)) for n in lengths]
    return [ratio] * len(ratios), sizes


def _keeps_length(axis: OpenAxis) -> Size:
    """1 where the axis keeps its length, though its scale may not be 1."""
    length, size, above, below, _ = axis
    if dims_of([length, size]) and not dims_of([above, below]) and not below < 2 * above < 4 * below:
        return 0
    return 0 if dims_of([length, size]) and (above, below) == (size, length) else is_equal(length, size)


def _constant(value: Any, name: str) -> Any:
    value = known(value, name)
    if isinstance(value, Rational | Symbolic) or (isinstance(value, np.ndarray) and value.dtype == object):
        return np.array(value)
    return as_array(value, name)


def _numbers(values: Any, name: str, count: int, advice: str) -> list[Any]:
    listed = values if isinstance(values, (list, tuple, range)) else np.atleast_1d(_constant(values, name))
    numbers: list[Any] = [
        n if n is None or isinstance(n, (int, float, Symbolic)) else _constant(n, name)[()] for n in listed
    ]
    if any(isinstance(n, bool) or not isinstance(n, (*REAL, Symbolic)) for n in numbers):
        raise ArgumentTypeError(f"{name} is {values!r:.60}; pass a sequence of numbers")
    if len(numbers) != count:
        raise ArgumentError(f"{name} has {len(numbers)} entries but {advice}")
    if not all(isinstance(n, (int, Rational, Symbolic)) or math.isfinite(n) for n in numbers):
        raise ArgumentError(f"{name} is {values!r}; pass finite numbers")
    return numbers


def _fraction(number: Any) -> Fraction:
    if isinstance(number, Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    return simplest_fraction(np.float32(number) if isinstance(number, ModelScale) else number)
