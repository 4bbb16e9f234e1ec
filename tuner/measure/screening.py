"""Checks large results on the device, where their inputs and answers stay from one candidate to the next.

The kernels here only pass a result that is plainly right. Any other is fetched, and `Answer.fault` judges it.
They compare floats as integers, so a device that flushes subnormals, or has no float64, judges alike.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import count, minimum, select, zeros
from tuner.backends.ir.grammar import U8, Buffer, Expr, type_of
from tuner.backends.ir.sizes.symbols import Dim
from tuner.backends.runtime.device import Array, Backend, Device
from tuner.backends.runtime.plan import Launch, Plan, Slot
from tuner.backends.runtime.runner import Runner
from tuner.measure.checks import POISON, Answer, Check, usable

_LEAST_BYTES = 1 << 18
"""NumPy checks smaller results in less time than a launch takes."""
_LENGTH = Dim("length")
_DOUBTS = Buffer("doubts", U8)
_BYTE = np.dtype(np.uint8)


class Screen:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._memory = backend, backend.memory((), staged=True)
        self._resident: dict[int, tuple[Array, Any]] = {}

    def fault(self, check: Check, runner: Runner) -> str:
        """As `check.fault(runner)`."""
        if sum(array.nbytes for array in (*check.inputs, *(low for low, _ in check.answers))) < _LEAST_BYTES:
            return check.fault(runner)
        outputs = dict(enumerate(map(self._poisoned, check.answers)))
        results = runner(list(map(self._placed, check.inputs)), outputs, self._memory)
        doubted = (each for each in zip(check.answers, results, strict=True) if not self._passes(*each))
        return next(filter(None, (answer.fault(self._memory.fetch(result)) for answer, result in doubted)), "")

    def _placed(self, array: Array) -> Any:
        if id(array) not in self._resident:
            self._resident[id(array)] = array, self._memory.placed(usable([array])[0])
        return self._resident[id(array)][1]

    def _flat(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return self._memory.viewed(array, (array.nbytes // dtype.itemsize,), dtype)

    def _poisoned(self, answer: Answer) -> Any:
        output = self._memory.empty(answer.low.shape, answer.low.dtype.name)
        if output.size:
            low, target = (self._flat(array, _BYTE) for array in (self._placed(answer.low), output))
            _poisoner(self._backend)([low], {0: target}, self._memory, ((_LENGTH, low.size),))
        return output

    def _passes(self, answer: Answer, result: Any) -> bool:
        low, high = answer
        if result.shape != low.shape or not low.size:
            return False
        dtype = _BYTE if high is None else low.dtype
        arrays = result, self._placed(low), self._placed(low if high is None else high)
        flat = [self._flat(array, _integer(dtype)) for array in arrays]
        (doubts,) = _comparer(self._backend, dtype)(flat, {}, self._memory, ((_LENGTH, flat[0].size),))
        return not self._memory.fetch(doubts).any()


def _integer(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{'i' if dtype.kind in 'if' else 'u'}{dtype.itemsize}")


def _items(device: Device) -> int:
    return device.threads * (4 if device.is_host else 1024)


@contextmanager
def _item(k: Builder, device: Device) -> Iterator[Expr]:
    if device.groups:
        with k.grid([_items(device)], [1 if device.is_host else math.gcd(device.groups.items, 64)]) as (item,):
            yield item
    else:
        with k.parallel(_items(device)) as item:
            yield item


def _shares(k: Builder, device: Device, item: Expr, itemsize: int) -> Iterator[tuple[Expr, int]]:
    """Opens the loop over an item's vectors and then the one over the tail, and yields the position and the lanes.

    A CPU's item has adjacent vectors, and on a GPU adjacent items have.
    """
    lanes, items = 16 // itemsize, _items(device)
    vectors = k.let(k.index(_LENGTH) // lanes)
    each = k.let((vectors + (items - 1)) // items)
    span = (item * each, minimum((item + 1) * each, vectors), 1) if device.is_host else (item, vectors, items)
    with k.loop("vector", *span) as vector:
        yield vector * lanes, lanes
    with k.loop("tail", vectors * lanes + item, _LENGTH, items) as position:
        yield position, 1


@cache
def _poisoner(backend: Backend) -> Runner:
    k, device = Builder("poison"), backend.device
    with _item(k, device) as item:
        for position, lanes in _shares(k, device, item, 1):
            k.store(Buffer("result", U8), position, k.load(Buffer("low", U8), position, lanes) ^ POISON)
    low, result = (Slot(name, (_LENGTH,), "uint8") for name in ("low", "result"))
    return Runner(backend, Plan((low,), (result,), (Launch(k.finish()),)))


@cache
def _comparer(backend: Backend, dtype: np.dtype[Any]) -> Runner:
    """Each item says whether any of its elements is not plainly within its range."""
    k, device, stored = Builder("compare"), backend.device, _integer(dtype)
    slots = tuple(Slot(name, (_LENGTH,), stored.name) for name in ("result", "low", "high"))
    with _item(k, device) as item:
        k.store(_DOUBTS, item, zeros(U8))
        for position, lanes in _shares(k, device, item, dtype.itemsize):
            result, low, high = (k.load(Buffer(slot.name, type_of(stored)), position, lanes) for slot in slots)
            is_out = _floats_out(k, dtype, result, low, high) if dtype.kind == "f" else (result < low) | (result > high)
            with k.when(count(is_out) > 0 if lanes > 1 else is_out):
                k.store(_DOUBTS, item, zeros(U8) + 1)
    return Runner(backend, Plan(slots, (Slot(_DOUBTS.name, (_items(device),), "uint8"),), (Launch(k.finish()),)))


def _floats_out(k: Builder, dtype: np.dtype[Any], result: Expr, low: Expr, high: Expr) -> Expr:
    """Takes the floats' bits. Their signed magnitudes are in the floats' order, with NaN beyond the infinities."""
    infinity, most = int(np.array(np.inf, dtype).view(_integer(dtype))), int(np.iinfo(_integer(dtype)).max)
    value, least, greatest = (k.let(select(x < 0, 0 - (x & most), x)) for x in (result, low, high))
    is_out = (value < least) | (value > greatest) | (least < -infinity) | (greatest > infinity)
    return is_out & (result.ne(low) | ((low & most) <= infinity))
