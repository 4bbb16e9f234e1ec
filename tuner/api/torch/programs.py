"""The compiled programs of a segment: one for each layout of its inputs, and each set of weights."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from tuner.backends.cpu.binding import share_threads_with
from tuner.compiled.compiled import Compiled
from tuner.frontends.torch.layouts import Layout, inverse, lengths_array
from tuner.frontends.torch.segment import Segment
from tuner.frontends.torch.weights import Snapshot, watched

_RESTLESS = 3
"""A weight that is touched before so many calls in a row becomes an input."""
_MOST_LAYOUTS = 16

Build = Callable[[Callable[..., Any], Sequence[Any]], Compiled]
"""Compiles a function for its inputs."""


class _Frozen(NamedTuple):
    """The programs for one value of each weight."""

    constants: list[int]  # positions among the segment's inputs
    given: list[int]  # all others
    snapshot: Snapshot
    by_layouts: dict[tuple[object, ...], Compiled]


class Programs:
    def __init__(self, segment: Segment, weights: Collection[int], build: Build, keeps_strides: bool) -> None:
        """`weights` are positions among the segment's inputs. See `Segment.program` for `keeps_strides`."""
        self._segment, self._weights, self._build, self._keeps_strides = segment, sorted(weights), build, keeps_strides
        self._frozen: dict[tuple[int, ...], _Frozen] = {}  # modules of one class share a graph
        self._streaks, self._restless, self._lock = Counter[int](), set[int](), threading.Lock()
        orders = segment.output_orders if keeps_strides else [()] * len(segment.outputs)
        self._finishes = [
            _finish(node.meta.get("val"), order) for node, order in zip(segment.outputs, orders, strict=True)
        ]
        share_threads_with(torch._C.__file__)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """The segment's outputs, as PyTorch would give them."""
        compiled, arrays = self.bound(values)
        results = compiled(*arrays)
        pairs = zip(self._finishes, results if isinstance(results, tuple) else [results], strict=True)
        return [finish(result) for finish, result in pairs]

    def bound(self, values: Sequence[Any], needs_arrays: bool = True) -> tuple[Compiled, list[Any]]:
        """The program for these values of the segment's inputs, and its arguments."""
        is_open = self._segment.is_open
        with self._lock:
            frozen = self._current(values)
            # A length cannot be negative, so such an integer is a constant.
            fixed = {n: values[n] for n in frozen.given if type(values[n]) is int and values[n] < 0}
            layouts = {n: Layout.of(values[n], is_open) for n in frozen.given if n not in fixed}
            if (compiled := frozen.by_layouts.get(key := (*layouts.values(), *fixed.items()))) is None:
                program = self._segment.program(values, layouts, self._keeps_strides)
                if len(frozen.by_layouts) == _MOST_LAYOUTS:
                    frozen.by_layouts.clear()
                compiled = frozen.by_layouts[key] = self._build(*program)
        pairs = layouts.items() if needs_arrays else ()
        return compiled, [array for n, layout in pairs for array in _arrays(values[n], layout, is_open)]

    def _current(self, values: Sequence[Any]) -> _Frozen:
        key = tuple([id(values[n]) for n in self._weights])
        if frozen := self._frozen.get(key):
            weights = [values[n] for n in frozen.constants]
            touched = frozen.snapshot.touched(weights)
            if touched or self._streaks:
                self._streaks = Counter({(n := frozen.constants[place]): self._streaks[n] + 1 for place in touched})
                self._restless.update(n for n, streak in self._streaks.items() if streak >= _RESTLESS)
            if not (touched and self._restless.intersection(frozen.constants)) and frozen.snapshot.holds(
                weights, touched
            ):
                return frozen
        else:
            for n in self._weights:
                weakref.finalize(values[n], _forget, weakref.ref(self), key)
        calm = [n for n in self._weights if n not in self._restless]
        constants = list(compress(calm, watched([values[n] for n in calm])))
        given = sorted(set(range(len(values))).difference(constants))
        self._frozen[key] = frozen = _Frozen(constants, given, Snapshot([values[n] for n in constants]), {})
        return frozen


def _forget(programs: "weakref.ref[Programs]", key: tuple[int, ...]) -> None:
    if alive := programs():
        alive._frozen.pop(key, None)


def _arrays(value: Any, layout: Layout, is_open: bool) -> list[Any]:
    return [lengths_array([value])] if type(value) is int else layout.arrays(value, is_open)


def _finish(example: Any, order: Sequence[int]) -> Callable[[Any], Any]:
    if not torch.is_tensor(example):
        return np.ndarray.item
    axes = inverse(order)
    return (lambda array: torch.from_numpy(array.transpose(axes))) if order else torch.from_numpy
