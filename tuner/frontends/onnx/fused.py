"""The fused operators that ONNX Runtime's optimiser writes, each as the operators that it stands for.

See `operators.py` for the form of each. These have no schema in ONNX, so their defaults are here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner import ops
from tuner.frontends.arithmetic import rounded_once, widened
from tuner.frontends.onnx.activations import ACTIVATIONS
from tuner.frontends.onnx.fused_attention import ATTENTIONS
from tuner.frontends.onnx.layers import LAYERS
from tuner.graph.operations.arguments import as_axis, require_one_of
from tuner.graph.tensor import Tensor

_EPSILON = 1e-12
_DIRECT: dict[str, Any] = {"Relu": ops.relu, "Tanh": ops.tanh, "Sigmoid": ops.sigmoid, "": Tensor.copy}
_PARAMETERS: dict[str, dict[str, float]] = {
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "HardSwish": {},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732631921768188, "gamma": 1.0507009873390198},
    "Softplus": {},
    "Softsign": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Any:
    require_one_of(name, "activation", (*_DIRECT, "Clip", *_PARAMETERS))
    if name not in _PARAMETERS:
        return ops.clip(x, *parameters) if name == "Clip" else _DIRECT[name](x)
    return ACTIVATIONS[name](x, **_PARAMETERS[name] | dict(zip(_PARAMETERS[name], parameters, strict=False)))


@rounded_once
def _conv(
    x: Tensor,
    w: Tensor,
    bias: Any = None,
    added: Any = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **window: Any,
) -> Any:
    y = ops.conv(x, w, bias, **window)
    return _activated(y if added is None else y + added, activation, activation_params)


@rounded_once
def _gemm(*inputs: Any, activation: str = "", alpha: float = 1.0, beta: float = 1.0, **others: Any) -> Any:
    parameters = [
        others.pop(name) for name in ("activation_alpha", "activation_beta", "activation_gamma") if name in others
    ]
    return _activated(LAYERS["Gemm"](*inputs, alpha=alpha, beta=beta, **others), activation, parameters)


@rounded_once
def _matmul(
    a: Tensor,
    b: Tensor,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def arranged(x: Tensor, moves_first: int, transposes: int) -> Tensor:
        x = x.transpose(*range(1, x.ndim - 1), 0, -1) if moves_first and x.ndim > 2 else x
        return x.transpose(*range(x.ndim - 2), -1, -2) if transposes and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


def _sum(first: Tensor, *others: Tensor | None) -> Tensor:
    return sum((widened(x) for x in others if x is not None), widened(first))


def _root_mean_square(x: Tensor, scale: Tensor, epsilon: float = 1e-5, axis: int = -1, stash_type: int = 1) -> Any:
    wide = widened(x)
    root = ops.sqrt((wide**2).mean(range(as_axis(axis, x.ndim), x.ndim), keepdims=True) + epsilon)
    return [(wide / root * scale).astype(scale.dtype), 1 / root]


def _skip_layer_norm(
    x: Tensor, skip: Tensor, scale: Tensor, shift: Any = None, bias: Any = None, epsilon: float = _EPSILON
) -> Any:
    y, *statistics = LAYERS["LayerNormalization"](
        total := _sum(x, skip, bias), scale, shift, outputs=3, epsilon=epsilon
    )
    return [y.astype(x.dtype), *statistics, total.astype(x.dtype)]


def _skip_root_mean_square(x: Tensor, skip: Tensor, scale: Tensor, bias: Any = None, epsilon: float = _EPSILON) -> Any:
    y, inverse = _root_mean_square(total := _sum(x, skip, bias), scale, epsilon)
    return [y.astype(x.dtype), ops.full(inverse.shape, 0, inverse.dtype), inverse, total.astype(x.dtype)]


def _embed_layer_norm(
    ids: Tensor,
    segments: Any,
    words: Tensor,
    places: Tensor,
    kinds: Any,
    scale: Tensor,
    shift: Tensor,
    mask: Any = None,
    positions: Any = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> Any:
    placed = places[ops.arange(ids.shape[1]) if positions is None else positions]
    total = _sum(words[ids], placed, None if segments is None else kinds[segments])
    lengths = ops.full(ids.shape[:1], 0, np.int32) if mask is None else (mask == 1).sum(1, np.int32)
    return [ops.layer_norm(total, scale, shift, -1, epsilon).astype(words.dtype), lengths, total.astype(words.dtype)]


_MICROSOFT: dict[str, Any] = {
    **ATTENTIONS,
    "BiasGelu": lambda x, bias: ACTIVATIONS["Gelu"](_sum(x, bias)).astype(x.dtype),
    "EmbedLayerNormalization": _embed_layer_norm,
    "FastGelu": lambda x, bias=None: ACTIVATIONS["Gelu"](_sum(x, bias), approximate="tanh").astype(x.dtype),
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": ACTIVATIONS["Gelu"],
    "QuickGelu": lambda x, alpha=1.702: ACTIVATIONS["Swish"](x, alpha=alpha),
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_root_mean_square,
}
FUSED = {f"com.microsoft.{name}": each for name, each in _MICROSOFT.items()} | {
    "SimplifiedLayerNormalization": _root_mean_square
}
