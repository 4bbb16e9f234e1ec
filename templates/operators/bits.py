"""Elementwise operators on the bits of their operands."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert
from tuner.backends.ir.grammar import U32, U64, Expr, type_of, unify
from tuner.backends.runtime.device import Array
from tuner.templates.operators.elementwise import Elementwise

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 20


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits, as another dtype of the same width."""

    dtype: str

    copies_bits = True

    def reference(self, *operands: Array) -> Array:
        return operands[0].view(self.dtype)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        return bitcast(operands[0], type_of(self.dtype))


@dataclass(frozen=True)
class Threefry(Elementwise):
    """64 random bits for a uint64 counter and key: Threefry-2x32-20 (Salmon et al., 2011), with the low words first."""

    def reference(self, *operands: Array) -> Array:
        words = [(x >> np.uint64(shift)).astype(np.uint32) for x in operands for shift in (0, 32)]
        with np.errstate(over="ignore"):
            low, high = _encrypted(*words, keep=np.asarray)
        return np.asarray(low.astype(np.uint64) | high.astype(np.uint64) << np.uint64(32))

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        low, high = _encrypted(*(k.let(convert(x >> n, U32)) for x in unify(*operands) for n in (0, 32)), keep=k.let)
        return convert(low, U64) | convert(high, U64) << 32


def _encrypted(*words: Any, keep: Any) -> tuple[Any, Any]:
    """Works on NumPy's arrays and on IR alike. `words` are the counter's two, and then the key's."""
    keys = [*words[2:], keep(words[2] ^ words[3] ^ _PARITY)]
    low, high = keep(words[0] + keys[0]), keep(words[1] + keys[1])
    for number in range(_ROUNDS):
        rotation, low = _ROTATIONS[number % 8], keep(low + high)
        high = keep((high << rotation | high >> 32 - rotation) ^ low)
        if number % 4 == 3:
            turn = number // 4 + 1
            low, high = keep(low + keys[turn % 3]), keep(high + keys[(turn + 1) % 3] + turn)
    return low, high
