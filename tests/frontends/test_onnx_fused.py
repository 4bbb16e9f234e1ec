"""ONNX Runtime's fused operators, beside ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tuner
from one_node import beside_runtime, one_node
from support import noise
from tuner.frontends.onnx.operators import FUSED

_seeds = itertools.count()


def data(*shape):
    return noise(shape, seed=next(_seeds))


def ints(*values):
    return np.array(values, "int32")


def x():
    return data(2, 5, 16)


MASK = ints([1, 1, 1, 0, 0], [1, 1, 1, 1, 1])
HEADS, GROUPS = {"num_heads": 4}, {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
TABLES = data(12, 8), data(12, 8)
CASES = [
    ("BiasGelu", [x(), data(16)], {}),
    ("FastGelu", [x(), data(16)], {}),
    ("FastGelu", [x()], {}),
    ("Gelu", [x()], {}),
    ("QuickGelu", [x()], {"alpha": 1.0}),
    ("FusedMatMul", [x(), x()], {"transB": 1, "alpha": 0.25}),
    (
        "FusedMatMul",
        [data(3, 2, 4, 5), data(6, 2, 4, 3)],
        {"transA": 1, "transB": 1, "transBatchA": 1, "transBatchB": 1},
    ),
    (
        "FusedGemm",
        [data(3, 7), (data(5, 7),), data(5)],
        {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3},
    ),
    ("FusedConv", [data(1, 3, 6, 6), (data(4, 3, 3, 3),), data(4), data(1, 4, 4, 4)], {"activation": "Relu"}),
    ("FusedConv", [data(1, 3, 6, 6), (data(4, 3, 1, 1),)], {"activation": "Clip", "activation_params": [-0.5, 0.25]}),
    (
        "FusedConv",
        [data(1, 3, 6, 6), (data(4, 3, 1, 1),)],
        {"activation": "HardSigmoid", "activation_params": [0.4, 0.25]},
    ),
    ("SkipLayerNormalization", [x(), x(), data(16), data(16), data(16)], {}),
    ("SkipSimplifiedLayerNormalization", [x(), x(), data(16)], {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", [x(), data(16)], {"epsilon": 0.1}),
    (
        "EmbedLayerNormalization",
        [MASK * 7, MASK, data(9, 16), data(8, 16), data(2, 16), data(16), data(16), MASK],
        {"outputs": 3},
    ),
    ("Attention", [x(), (data(16, 48),), (data(48),), MASK], HEADS),
    (
        "Attention",
        [x(), data(16, 40), data(40), ints(3, 5), None, data(1, 4, 5, 5)],
        HEADS | {"qkv_hidden_sizes": [16, 16, 8]},
    ),
    ("Attention", [x(), data(16, 48), data(48), ints(4, 5, 1, 0)], HEADS | {"scale": 0.1}),
    (
        "Attention",
        [x(), data(16, 48), data(48), None, data(2, 2, 4, 3, 4)],
        HEADS | {"unidirectional": 1, "outputs": 2},
    ),
    ("MultiHeadAttention", [data(2, 3, 16), x(), x(), data(48), MASK], HEADS),
    ("MultiHeadAttention", [x(), data(2, 4, 7, 4), data(2, 4, 7, 4)], HEADS),
    (
        "MultiHeadAttention",
        [x(), x(), x(), None, None, data(2, 1, 5, 8), data(2, 4, 3, 4), data(2, 4, 3, 4)],
        HEADS | {"unidirectional": 1, "outputs": 3},
    ),
    ("RotaryEmbedding", [x(), np.array([3]), data(12, 2), data(12, 2)], {"interleaved": 1}),
    ("RotaryEmbedding", [data(2, 3, 5, 20), MASK.astype(int), *TABLES], {"rotary_embedding_dim": 16, "num_heads": 3}),
    (
        "GroupQueryAttention",
        [data(2, 5, 128), None, None, None, None, ints(4, 4), np.int32(5), *TABLES],
        GROUPS | {"do_rotary": 1},
    ),
    (
        "GroupQueryAttention",
        [
            data(2, 1, 64),
            data(2, 1, 32),
            data(2, 1, 32),
            data(2, 2, 6, 16),
            data(2, 2, 6, 16),
            ints(6, 3),
            np.int32(7),
            *TABLES,
        ],
        GROUPS | {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 0.5},
    ),
    (
        "GroupQueryAttention",
        [data(1, 3, 32), data(1, 3, 16), data(1, 3, 16), data(1, 2, 9, 8), data(1, 2, 9, 8), ints(6), np.int32(7)],
        GROUPS | {"local_window_size": 3},
    ),
]


def model_of(operator, operands, attributes):
    return one_node(operator, *operands, domain="" if operator in FUSED else "com.microsoft", **attributes)


@pytest.mark.sweep(2, on_opencl=5)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_beside_onnx_runtime(case, target):
    model, inputs = model_of(*case)
    beside_runtime(model, inputs.values(), target=target)


def test_every_fused_operator_has_a_case():
    assert {case[0] for case in CASES} == {name.removeprefix("com.microsoft.") for name in FUSED}


def test_what_is_not_supported_is_named():
    model, _ = model_of("Attention", [x(), data(16, 48)], HEADS | {"do_rotary": 1})
    with pytest.raises(tuner.TunerError, match="it has do_rotary, which is not supported"):
        tuner.compile(model)
