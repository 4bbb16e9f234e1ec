"""Hands a tensor of any strides to a program without a copy: as a contiguous array, which the program views."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tuner.backends.ir.sizes.symbols import Dim
from tuner.frontends.torch.tensors import strided
from tuner.graph.spec import Spec, as_array
from tuner.graph.tensor import Tensor

_OPEN = -1


class Layout(NamedTuple):
    order: tuple[int, ...] = ()  # of the axes in memory, if it is dense and not in C order
    strides: tuple[int, ...] = ()  # if it is not dense

    @classmethod
    def of(cls, x: Any, is_open: bool) -> "Layout":
        """If lengths are open, so are strides above 1."""
        if not isinstance(x, torch.Tensor) or x.is_contiguous():
            return PLAIN
        if order := dense_order(x.shape, x.stride()):
            return cls(order)
        return cls((), tuple(_OPEN if is_open and stride > 1 else stride for stride in x.stride()))

    def arrays(self, x: Any, is_open: bool) -> list[Any]:
        """An array without elements carries lengths to the program."""
        if not isinstance(x, torch.Tensor):
            return [x]
        x = x.detach() if x.requires_grad else x
        if not self.strides:
            return [as_array(x.permute(self.order) if self.order else x, "an input")]
        flat = as_array(x.as_strided((_span(x),), (1,)), "an input")
        return [flat, lengths_array(x.shape), lengths_array(x.stride())] if is_open else [flat]

    def specs(self, spec: Spec, x: Any, name: str, is_open: bool) -> list[Spec]:
        if not self.strides:
            return [Spec([spec.shape[axis] for axis in self.order], spec.dtype) if self.order else spec]
        if not is_open:
            return [Spec((_span(x),), spec.dtype)]
        pairs = enumerate(zip(self.strides, x.stride(), strict=True))
        strides = [Dim(f"{name} stride {axis}", typical=usual) if n == _OPEN else n for axis, (n, usual) in pairs]
        flat = Spec((Dim(f"{name} span", typical=_span(x)),), spec.dtype)
        return [flat, lengths_spec(spec.shape), lengths_spec(strides)]

    def traced(self, given: Iterator[Tensor], spec: Spec, is_open: bool) -> Tensor:
        """Takes the tensors for its `specs`."""
        x = next(given)
        if not self.strides:
            return x.transpose(inverse(self.order)) if self.order else x
        shape, strides = (next(given).shape[:-1] for _ in range(2)) if is_open else (spec.shape, self.strides)
        return strided(x, shape, strides)


PLAIN = Layout()


def _span(x: torch.Tensor) -> int:
    return 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))


def lengths_array(lengths: Sequence[int]) -> Any:
    return np.empty((*lengths, 0), np.uint8)


def lengths_spec(lengths: Sequence[Any]) -> Spec:
    return Spec((*lengths, 0), np.uint8)


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The order of the axes in memory. Empty if the elements do not fill their memory exactly, or are in C order."""

    def is_dense(order: Sequence[int]) -> bool:
        steps = (math.prod(shape[axis] for axis in order[n + 1 :]) for n in range(len(order)))
        return all(shape[axis] == 1 or strides[axis] == step for axis, step in zip(order, steps, strict=True))

    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    return order if is_dense(order) and not is_dense(range(len(shape))) else ()


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
