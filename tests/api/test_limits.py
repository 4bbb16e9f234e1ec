"""The limits that the docs state, and large programs below them."""

import tracemalloc

import numpy as np
import onnx.parser
import pytest

import tuner
from support import noise
from tuner import Spec, ops


def chain(length):
    def program(x):
        for step in range(length):
            x = (
                ops.flip(x)
                if step % 3 == 0
                else x + step
                if step % 3 == 1
                else ops.cast(x, ["int32", "int64"][step % 2])
            )
        return x

    return program


def test_a_deep_chain_overflows_no_stack():
    x = noise((50,), "int8").astype("int32")
    np.testing.assert_array_equal(tuner.compile(chain(2000), x)(x), chain(2000)(x), strict=True)


@pytest.mark.parametrize(
    ("program", "shape", "message"),
    [
        (lambda x: x.reshape([1] * 33), (1,), "the limit is 32"),
        (lambda x: ops.broadcast_to(x, (1 << 20, 1 << 20, 1)), (1,), "limit of 1 TiB"),
        (lambda x: ops.resize(x, [1 << 28]), (1,), "2\\*\\*27|134217728|134,217,728"),
        (lambda x: ops.average_pool(x, 2, pads=1 << 39), (1, 1, 4), "limit"),
        (lambda x: ops.conv_transpose(x, x, strides=1 << 39), (1, 1, 4), "limit"),
        (lambda x: ops.split(x, 1 << 70), (0,), "1 to 20,000 parts"),
        (lambda x: ops.tile(x, 1 << 50), (2,), "limit"),
        (lambda x: ops.pad(x, 1 << 50, "reflect"), (2,), "limit"),
    ],
)
def test_input_past_a_limit_is_refused_before_anything_is_allocated(program, shape, message):
    tracemalloc.start()
    try:
        with pytest.raises(tuner.TunerError, match=message):
            tuner.compile(program, Spec(shape, "float32"))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_too_many_nodes():
    with pytest.raises(tuner.TunerError, match="over 20,000 operations"):
        tuner.compile(chain(10**9), Spec((5,), "int32"))
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Abs(x)}'
    )
    model.graph.node.extend([model.graph.node[0]] * 100_000)
    with pytest.raises(tuner.TunerError, match="100,001 nodes, and the limit is 100,000"):
        tuner.compile(model)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_folding_keeps_no_intermediate():
    def program(x):
        table = ops.cast(ops.arange(1 << 16), "float64")
        for step in range(300):
            table = table + step
        return x + table

    x = np.zeros(1 << 16)
    assert tuner.compile(program, x)(x)[5] == 5 + sum(range(300))
    assert peak_bytes(lambda: tuner.compile(program, x)) < 20 * x.nbytes


def test_folding_does_not_evaluate_a_huge_range():
    compiled = tuner.compile(lambda x: x + (ops.arange(1 << 36)[:: 1 << 35] + 1), np.zeros(2, "int64"))
    assert compiled(np.zeros(2, "int64")).tolist() == [1, (1 << 35) + 1]


def test_padding_far_wider_than_its_axis_needs_no_table():
    x = noise((5,))
    compiled = tuner.compile(lambda x: ops.pad(x, (1 << 32, 1 << 32), "wrap")[:: 1 << 31], x)
    assert compiled(x).tolist() == x[[(place - (1 << 32)) % 5 for place in range(0, 5 << 31, 1 << 31)]].tolist()
