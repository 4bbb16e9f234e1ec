"""ONNX's random operators. See `operators.py` for the form of each."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import onnx

from tuner import ops
from tuner.frontends.arithmetic import widened
from tuner.frontends.onnx.tensors import dtype_of
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing
from tuner.ops.random import random_bits


class Stream(NamedTuple):
    """What sets one node's random numbers apart from all others: where the node is, and the iterations of its loops."""

    path: tuple[str, ...] = ()
    tensors: tuple[Tensor, ...] = ()

    def of(self, name: str) -> "Stream":
        return self._replace(path=(*self.path, name))

    def key(self, seed: float | None) -> Tensor:
        graph, digest = (
            tracing.get(),
            hashlib.blake2b(repr(self.path if seed is None else seed).encode(), digest_size=8),
        )
        assert graph
        key = graph.tensor(np.uint64(int.from_bytes(digest.digest())))
        for iteration in self.tensors:
            key = random_bits(iteration, key)
        return key


def _uniform(
    *like: Tensor, stream: Stream, low: float, high: float, shape: Any = None, seed: Any = None, dtype: int = 0
) -> Any:
    return ops.random_uniform(
        like[0].shape if like else shape, low, high, seed=stream.key(seed), dtype=_dtype(like, dtype)
    )


def _normal(
    *like: Tensor, stream: Stream, mean: float, scale: float, shape: Any = None, seed: Any = None, dtype: int = 0
) -> Any:
    return ops.random_normal(
        like[0].shape if like else shape, mean, scale, seed=stream.key(seed), dtype=_dtype(like, dtype)
    )


def _dtype(like: tuple[Tensor, ...], dtype: int) -> np.dtype[Any]:
    return like[0].dtype if like and not dtype else dtype_of(dtype or onnx.TensorProto.FLOAT)


def _bernoulli(x: Tensor, *, stream: Stream, seed: Any = None, dtype: int = 0) -> Any:
    """ONNX's own definition gives 1 with the probability of 0, against its description."""
    draws = ops.random_uniform(x.shape, seed=stream.key(seed), dtype=widened(x).dtype)
    return (draws < x).astype(_dtype((x,), dtype))


def _multinomial(
    x: Tensor, *, stream: Stream, sample_size: int = 1, seed: Any = None, dtype: int = onnx.TensorProto.INT32
) -> Any:
    totals = ops.cumsum(ops.softmax(widened(x)), -1)[:, None]
    draws = ops.random_uniform(
        (x.shape[0], sample_size, 1), 0, totals[..., -1:], seed=stream.key(seed), dtype=totals.dtype
    )
    return (totals[..., :-1] <= draws).sum(-1).astype(dtype_of(dtype))


RANDOM: dict[str, Any] = {
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
}
