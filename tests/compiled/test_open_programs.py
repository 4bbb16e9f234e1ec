"""Programs with open lengths are saved, loaded and built for C."""

import numpy as np
import pytest
from c_programs import run_in_c

import tuner
from support import assert_same_bits, forbid_compiling, noise
from tuner import Dim, Spec, ops
from tuner.compiled.c_export import write_library

WEIGHTS = noise((24, 40), "int32")
SPECS = Spec((Dim("rows", max=99, typical=(1, 30)), 24), "int32"), Spec((None, "rows"), "uint8")


def program(x, image):
    y = x @ WEIGHTS
    small = ops.resize(image, scales=(0.7, 2), mode="linear", like="torch")
    return y[1::2], small, ops.gather_nd(y, ops.argwhere(y > 0))[:50] + x[-1, 0]


def inputs(rows, height):
    return noise((rows, 24), "int32"), noise((height, rows), "uint8")


def test_a_saved_program_takes_any_size(target, tmp_path, monkeypatch):
    cases = [inputs(rows, height) for rows, height in [(1, 10), (37, 90), (4, 3)]]
    expected, compiled = [program(*case) for case in cases], tuner.compile(program, *SPECS, target=target)
    compiled.save(tmp_path / "saved")
    forbid_compiling(monkeypatch)
    loaded = tuner.load(tmp_path / "saved")
    assert (loaded.inputs, loaded.outputs) == (compiled.inputs, compiled.outputs)
    assert sum(table.nbytes >= WEIGHTS.nbytes for table in loaded._part.plan.constants.values()) == 1
    for case, wanted in zip(cases, expected, strict=True):
        for pair in zip(loaded(*case), wanted, strict=True):
            assert_same_bits(*pair)
    with pytest.raises(IndexError, match=r"index -1 is out of range.* rows is 0 \(axis 0 of x\)"):
        loaded(*inputs(0, 5))
    with pytest.raises(ValueError, match="'rows' is 100 on axis 0 of x"):
        loaded(*inputs(100, 5))


@pytest.mark.parametrize("target", ["cpu", pytest.param("cpu:arm64", marks=pytest.mark.slow)])
def test_a_c_function_takes_its_lengths_as_arguments(target, tmp_path):
    write_library(tmp_path, "f", [("f", tuner.compile(program, *SPECS, target=target))])
    header = (tmp_path / "tuner_f.h").read_text()
    assert "int64_t len_rows, /* {rows}, from 0 to 99 */" in header
    assert "int32:?, with room for ? = 10*min(4*rows, 5)" in header
    calls, expected = [], []
    for rows, height in [(1, 10), (37, 90), (4, 3)]:
        expected.append(program(*inputs(rows, height)))
        rooms = [*map(np.zeros_like, expected[-1][:2]), np.zeros(min(40 * rows, 50), "int32"), np.zeros((), "int64")]
        calls.append(("f", [*inputs(rows, height), rows, height, *rooms]))
    arrays, rooms = calls[0][1][:2], [room.copy() for room in calls[0][1][4:]]
    refused = [("f", [*arrays, *lengths, *rooms]) for lengths in [(100, 3), (-1, 3), (1, 1), (1, 1 << 62), (0, 3)]]
    assert run_in_c(tmp_path, "f", calls + refused, target) == [0, 0, 0, 4, 4, 4, 4, 2]
    shapes = [np.zeros(room.ndim, "int64") for room in rooms[:3]]
    asked = [("f_shapes", [1, 1, *map(np.copy, shapes)]), ("f_shapes", [37, 90, *shapes])]
    assert run_in_c(tmp_path, "f", asked, target, threads=None) == [4, 0]
    assert [tuple(shape) for shape in shapes] == [room.shape for room in calls[1][1][4:7]]
    for (_, (*_, odd, small, found, count)), wanted in zip(calls, expected, strict=True):
        for pair in zip((odd, small, found[:count]), wanted, strict=True):
            assert_same_bits(*pair)


def test_a_typical_length_that_no_call_can_have_leaves_the_estimates_positive():
    def program(x):
        return ops.broadcast_to(x[:1], (x.shape[0] - 500_000, 3)) * 2

    compiled = tuner.compile(program, tuner.Spec((tuner.Dim("n", typical=10), 3), "float32"))
    assert min(kernel.estimated_seconds for kernel in compiled.kernels) > 0
