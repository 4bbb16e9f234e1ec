"""A list of nodes that folds constants, and never holds the same node twice."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError
from tuner.templates.evaluation import evaluate_node
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Input, Node, Operator

MAX_NODES = 20_000
_FOLDED_ELEMENTS = 1 << 16
"""Folding may grow a constant to this many elements. A larger one is cheaper to compute than to load."""
_EVALUATED_ELEMENTS = 1 << 24
"""The largest temporary that folding makes, in elements. A small part of a larger range is left to a kernel."""


class Lease:
    """Keeps a constant in memory."""

    def __init__(self, number: int, lapsed: list[int]) -> None:
        self._number, self._lapsed = number, lapsed

    def __del__(self) -> None:
        # Only note the release: the garbage collector may run between a constant's look-up and its next lease.
        self._lapsed.append(self._number)


class Nodes(list[Node]):
    """Nodes in the order they were made. Arguments and constants are both Input nodes, and arguments come first."""

    def __init__(self, folds: bool = True) -> None:
        self.folds = folds
        self.constants: dict[int, Array] = {}
        self.fixed: set[int] = set()  # the nodes that depend on no argument and no open length
        self.names: dict[int, str] = {}  # of the model's nodes that they come from
        self.current_name = ""  # for the nodes that are added next
        self._read, self._released = set[int](), set[int]()
        self._numbers: dict[object, int] = {}
        self._leases: WeakValueDictionary[int, Lease] = WeakValueDictionary()
        self._lapsed: list[int] = []

    def snapshot(self) -> "Nodes":
        """A copy to append to. It shares the constants' arrays, and merges no new node with an old one."""
        copy = Nodes(self.folds)
        copy += self
        copy.constants, copy.fixed, copy.names = dict(self.constants), set(self.fixed), self.names
        return copy

    def readers(self, live: Iterable[int]) -> defaultdict[int, list[int]]:
        """For each node, those among `live` that have it as an operand."""
        readers = defaultdict(list)
        for number in live:
            for operand in dict.fromkeys(self[number].operands):
                readers[operand].append(number)
        return readers

    def argument(self, shape: Shape, dtype: str) -> int:
        self.append(Node(Input(len(self)), (), shape, dtype))
        return len(self) - 1

    @property
    def arguments(self) -> list[int]:
        return [n for n, node in enumerate(self) if isinstance(node.op, Input) and n not in self.constants]

    def constant(self, array: Array) -> int:
        """Adds a constant, or finds an equal one. The array must not change afterwards."""
        self._free_unused()
        array = np.asarray(array, order="C")
        data = array.reshape(-1).view(np.uint8)
        key = array.shape, array.dtype.name, zlib.crc32(data[:: data.size >> 14 | 1].tobytes())  # a sample is enough
        number = self._numbers.get(key, -1)
        is_gone = number < 0 or number in self._released
        if is_gone or not np.array_equal(self.constants[number].reshape(-1).view(np.uint8), data):
            number = self._numbers[key] = self.argument(array.shape, array.dtype.name)
            self.constants[number] = array
            self.fixed.add(number)
        return number

    def lease(self, number: int) -> Lease | None:
        """A handle that keeps a constant alive. After the last one is dropped, it is freed unless a node reads it."""
        if number not in self.constants:
            return None
        return self._leases.get(number) or self._leases.setdefault(number, Lease(number, self._lapsed))

    def _free_unused(self) -> None:
        while self._lapsed:
            if (number := self._lapsed.pop()) not in self._read and number not in self._leases:
                array = self.constants[number]
                self._released.add(number)
                self.constants[number] = np.broadcast_to(np.zeros((), array.dtype), array.shape)

    def add(
        self, op: Operator, operands: Sequence[int], shape: Shape, dtype: str, label: str = "", note: str = ""
    ) -> int:
        node = Node(op, tuple(operands), shape, dtype, label, note)
        if (key := node[:4]) not in self._numbers or self._numbers[key] in self._released:
            is_fixed = self.fixed.issuperset(operands) and not (op.is_control or node.sizes())
            if is_fixed and self._worth_folding(node):
                self._numbers[key] = self.constant(evaluate_node(node, [self.value(each) for each in operands]))
            else:
                if len(self) - len(self.constants) >= MAX_NODES:
                    raise ArgumentError(f"the program has over {MAX_NODES:,} operations, which is the limit; split it")
                self._numbers[key], self.names[len(self)] = len(self), self.current_name
                self.fixed.update([len(self)] * is_fixed)
                self._read.update(operands)
                self.append(node)
        return self._numbers[key]

    def _worth_folding(self, node: Node) -> bool:
        """Whether to evaluate a constant node now. A range or a broadcast is not folded, since it needs no memory."""
        if node.op.decodes and _is_narrow_matrix(self[node.operands[0]]):
            return False
        stored = max((self.constants[each].size for each in node.operands if each in self.constants), default=-1)
        room = stored if isinstance(node.op, View) else max(stored, _FOLDED_ELEMENTS)
        if not (self.folds and node.operands and math.prod(node.shape) <= room):
            return False
        computed = (self[each] for each in self.sources(node.operands) if each not in self.constants)
        return all(math.prod(each.shape) <= _EVALUATED_ELEMENTS for each in computed)

    def sources(self, numbers: Iterable[int]) -> list[int]:
        """These nodes and all that they depend on, in order."""
        found, waiting = set[int](), list(numbers)
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                waiting += self[number].operands
        return sorted(found)

    def value(self, number: int, arguments: dict[int, Array] | None = None) -> Array:
        """Evaluates a node that depends on no argument, or only on the given `arguments`."""
        values, sources = dict(arguments or {}), self.sources([number])
        last_reader = {operand: each for each in sources for operand in self[each].operands}
        for each in sources:
            if each in self.constants:
                values[each] = self.constants[each]
            elif each not in values:
                values[each] = evaluate_node(self[each], [values[operand] for operand in self[each].operands])
            for spent in {operand for operand in self[each].operands if last_reader[operand] == each}:
                del values[spent]
        return values[number]


def _is_narrow_matrix(codes: Node) -> bool:
    """Quantised weights stay narrow, where a quantised bias is folded."""
    return np.dtype(codes.dtype).itemsize < 4 and sum(n != 1 for n in codes.shape) > 1
