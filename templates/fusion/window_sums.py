"""Emits the IR of a `Stencil` at one position."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import and_

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import maximum, minimum, select
from tuner.backends.ir.grammar import Expr, Type, splat
from tuner.templates.fusion.reads import Along, branches, is_vector
from tuner.templates.operators.window import Window

Load = Callable[[Sequence[Along]], Expr]


def window_sum(k: Builder, window: Window, at: Sequence[Along], source: Load, weights: Load, of: Type) -> Expr:
    """The result at (batch, channel, spatial axes). Only a window that reaches the padding tests its taps."""
    batch, channel, *pixel = at
    corner = [k.let(x.exact(k) * step - pad) for x, step, pad in zip(pixel, window.strides, window.before, strict=True)]
    padded = [axis for axis in range(len(pixel)) if window.pads(axis)]

    def total(tested: Sequence[int]) -> Expr:
        result = None
        for number, tap in enumerate(product(*map(range, window.kernel))):
            place = [x + t * dilation for x, t, dilation in zip(corner, tap, window.dilations, strict=True)]
            tests = [(place[axis] >= 0) & (place[axis] < window.lengths[axis]) for axis in tested]
            for axis in tested:
                place[axis] = k.let(minimum(maximum(place[axis], 0), window.lengths[axis] - 1))
            value = source([batch, channel, *map(Along, place)])
            value = select(reduce(and_, tests), value, 0.0) if tests else value
            term = value * weights([Along(number), channel])
            result = k.let(term if result is None else result + term)
        assert result is not None
        return result

    if not padded or any(map(is_vector, corner)):
        return total(padded)
    fits = ((corner[axis] >= 0) & (corner[axis] <= window.lengths[axis] - window.reach(axis, 1)) for axis in padded)
    return branches(
        k, of, [(reduce(and_, fits), lambda: splat(total(()), of.lanes))], lambda: splat(total(padded), of.lanes)
    )
