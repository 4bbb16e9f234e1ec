"""Turns the sizes or scales that a resize is given into its operator, in one canonical form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Rational, Real
from typing import Any

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations.arguments import as_axes, known
from tuner.graph.spec import as_array, check_size
from tuner.templates.operators.workload import Shape
from tuner.templates.resize.meaning.coordinates import Axis, simplest_fraction
from tuner.templates.resize.meaning.operator import Resize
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
    open_axes: tuple[int, ...]  # kept in the operator even if unchanged, so that one kernel serves all sizes

    @classmethod
    def of(
        cls, shape: Sequence[int | None], sizes: Any, scales: Any, axes: Any, roi: Any, policy: str, options: Options
    ) -> "Request":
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
            sizes = _numbers(sizes, "sizes", len(chosen), advice)
            # An empty axis, such as a batch of none, may be named as long as it stays empty.
            if any(n != int(n) or (n < 1 and not n == shape[a] == 0) for n, a in zip(sizes, chosen, strict=True)):
                raise ArgumentError(f"sizes is {tuple(np.array(sizes).tolist())}; pass whole numbers of at least 1")
            sizes = tuple(map(int, sizes))
        else:
            scales = _numbers(scales, "scales", len(chosen), advice)
            if min(scales, default=1) <= 0 or max(scales, default=1) > MAX_LENGTH:
                raise ArgumentError(f"scales is {tuple(map(float, scales))}; pass numbers above 0, up to {MAX_LENGTH}")
            ratios = [_fraction(float(scale) if options.like else scale) for scale in scales]
            factors = [float(n) if options.like or isinstance(n, ModelScale) else _fraction(n) for n in scales]

        regions = [_WHOLE] * len(chosen)
        if roi is not None:
            needed = f"needs {2 * len(chosen)}; give the start of each resized axis, then the end of each"
            corners = [_fraction(n) for n in _numbers(roi, "roi", 2 * len(chosen), needed)]
            regions = list(zip(corners[: len(chosen)], corners[len(chosen) :], strict=True))
        changing = [
            axis for n, axis in enumerate(chosen) if sizes is not None or ratios[n] != 1 or regions[n] != _WHOLE
        ]
        open_axes = tuple(changing) if any(shape[axis] is None for axis in changing) else ()
        open_axes = tuple(axis for axis in open_axes if shape[axis] is None or policy != "stretch")
        return cls(options, chosen, sizes, tuple(ratios), tuple(factors), tuple(regions), policy, open_axes)

    def operator(self, shape: Shape, dtype: np.dtype[Any]) -> Resize:
        options, changed = self.options, self._changed_axes(shape)
        like, mode, crops = options.like, options.mode, options.coordinate_transformation_mode == "tf_crop_and_resize"
        if (
            like == "torch"
            and mode != "nearest"
            and not crops
            and (mode != "cubic" or options.antialias or dtype == np.uint8)
        ):
            # Whatever the scale was, torch skips an axis that keeps its length, except in plain float cubic.
            changed = {number: axis for number, axis in changed.items() if axis.size != axis.length}
        if like == "opencv" and not crops and all(axis.size == axis.length for axis in changed.values()):
            changed = {}  # OpenCV copies an image whose size stays as it is
        if self.open_axes:
            kept = {a: Axis(shape[a], shape[a], Fraction(1), _WHOLE) for a in self.open_axes if shape[a]}
            changed = dict(sorted((kept | changed).items()))
        check_size(tuple(changed[a].size if a in changed else n for a, n in enumerate(shape)), dtype)
        return Resize(
            axes=tuple(changed),
            sizes=tuple(axis.size for axis in changed.values()),
            scales=tuple(axis.scale.as_integer_ratio() for axis in changed.values()),
            roi=tuple((axis.roi[0].as_integer_ratio(), axis.roi[1].as_integer_ratio()) for axis in changed.values()),
            **vars(options),
        )

    def _changed_axes(self, shape: Shape) -> dict[int, Axis]:
        """The axes that the resize changes, in ascending order."""
        lengths, like = [shape[axis] for axis in self.axes], self.options.like
        if self.sizes is None:
            rounding: Any = round if like == "opencv" else math.floor
            ratios = list(self.scales)
            sizes = [rounding(factor * length) for factor, length in zip(self.factors, lengths, strict=True)]
        else:
            sizes = list(self.sizes)
            if any(n and not length for n, length in zip(sizes, lengths, strict=True)):
                raise ArgumentError(f"x of shape {tuple(shape)} has no pixels to fill sizes {self.sizes} from")
            ratios = [Fraction(n, length) if length else Fraction(1) for n, length in zip(sizes, lengths, strict=True)]
            if self.policy != "stretch" and ratios:
                ratios = [(min if self.policy == "not_larger" else max)(ratios)] * len(ratios)
                sizes = [math.floor(ratios[0] * length + Fraction(1, 2)) for length in lengths]

        changed = {}
        for number, axis in sorted(zip(self.axes, map(Axis, lengths, sizes, ratios, self.regions), strict=True)):
            if axis.length and not axis.is_unchanged:
                if not 1 <= axis.size <= MAX_LENGTH:
                    raise ArgumentError(
                        f"{'scales' if self.sizes is None else 'sizes'} would make axis {number}, of length "
                        f"{axis.length}, {axis.size} long; choose a length from 1 to {MAX_LENGTH}"
                    )
                changed[number] = axis
        return changed


def _constant(value: Any, name: str) -> Any:
    return np.array(value) if isinstance(value, Rational) else as_array(known(value, name), name)


def _numbers(values: Any, name: str, count: int, advice: str) -> list[Any]:
    listed = values if isinstance(values, (list, tuple, range)) else np.atleast_1d(_constant(values, name))
    if any(n is None for n in listed):
        raise ArgumentTypeError(f"{name} is {values!r:.60}; an open length is None, so leave its axis out of axes")
    numbers = [n if isinstance(n, (int, float)) else _constant(n, name)[()] for n in listed]
    if any(isinstance(n, bool) or not isinstance(n, REAL) for n in numbers):
        raise ArgumentTypeError(f"{name} is {values!r:.60}; pass a sequence of numbers")
    if len(numbers) != count:
        raise ArgumentError(f"{name} has {len(numbers)} entries but {advice}")
    if not all(isinstance(n, (int, Rational)) or math.isfinite(n) for n in numbers):
        raise ArgumentError(f"{name} is {values!r}; pass finite numbers")
    return numbers


def _fraction(number: Any) -> Fraction:
    if isinstance(number, Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    return simplest_fraction(np.float32(number) if isinstance(number, ModelScale) else number)
