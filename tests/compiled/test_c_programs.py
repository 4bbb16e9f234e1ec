"""Object files, linked into C programs that run with no Python, here and on an emulated arm64."""

import json

import numpy as np
import pytest
from c_programs import run_in_c

import tuner
from families import FAMILIES, workload_of
from support import assert_same_bits, noise
from tuner import ops
from tuner.compiled.c_export import write_library
from tuner.measure.answers import check_for
from tuner.templates.registry import schedule_for


@pytest.mark.sweep(3)
@pytest.mark.parametrize(("target", "seeds"), [("cpu", [0]), ("cpu:arm64", [0, 1]), ("cpu:arm64", [2, 3])])
def test_every_family(target, seeds, tmp_path):
    programs, calls, checks = [], [], []
    for name, (program, inputs) in FAMILIES.items():
        (kernel,), (workload, operands) = (
            tuner.compile(program, *inputs, target=target, threads=3).kernels,
            workload_of(name),
        )
        answers = check_for(schedule_for(workload, kernel.backend.device).default_algorithm, operands).answers
        for seed in seeds:
            config = kernel.space.sample(seed) if seed else kernel.config
            compiled = tuner.compile(program, *inputs, target=target, threads=3, configs=[config])
            is_counted = bool(workload.count)
            rooms = [
                np.zeros(inputs[0].size * inputs[0].ndim if is_counted else low.size, low.dtype) for low, _ in answers
            ]
            programs.append((f"f{len(programs)}", compiled))
            # The kernel's first result is the last that the program computes.
            calls.append(
                (programs[-1][0], [*(x.copy() for x in inputs), *rooms[::-1], *[np.zeros((), "int64")] * is_counted])
            )
            for answer, room in zip(answers, rooms, strict=True):
                checks.append((name, config, answer, room[: answer.low.size].reshape(answer.low.shape)))
    write_library(tmp_path, "all", programs)
    assert run_in_c(tmp_path, "all", calls, target) == [0] * len(calls)
    for name, config, answer, result in checks:
        assert answer.fault(result) == "", (name, config)


@pytest.mark.parametrize("threads", [0, 1, 5])
def test_build_an_operator(tune, tmp_path, threads):
    status, out, _ = tune("build", "resize", "float32:300x400", "sizes=700,900", "mode=linear", "-o", "a b", "--json")
    assert (status, json.loads(out)["files"]) == (0, ["a b/tuner_resize.o", "a b/tuner_resize.h"])
    x, y = noise((300, 400)), np.zeros((700, 900), "float32")
    assert run_in_c(tmp_path / "a b", "resize", [("resize", [x, y])], threads=threads) == [0]
    np.testing.assert_allclose(y, ops.resize(x, (700, 900), mode="linear"), atol=1e-6)


def test_counts_and_bad_indices(tune, tmp_path):
    source = "from tuner import ops\ndef find(x, at):\n    return ops.take(x, at), ops.argwhere(x > 4)"
    (tmp_path / "mine.py").write_text(source)
    assert tune("build", "mine.py:find", "int32:9", "int64:2", "-o", ".")[0] == 0
    calls = [
        ("find", [np.arange(9, dtype="int32"), np.array(at), np.zeros(2, "int32"), np.zeros(9, int), np.zeros((), int)])
        for at in ([-1, 3], [9, 0])
    ]
    assert run_in_c(tmp_path, "find", calls) == [0, 2]
    assert [array.tolist() for array in calls[0][1][2:]] == [[8, 3], [5, 6, 7, 8, 0, 0, 0, 0, 0], 4]


def test_names_from_a_file_stay_names(tune, tmp_path):
    row = '[[workload]]\nname = "{}"\nop = "abs"\ninputs = ["int8:5"]\n'
    (tmp_path / "rows.toml").write_text(row.format("*/ int main(); é") + row.format("int-main"))
    assert tune("build", "rows.toml", "-o", ".")[0] == 0
    calls = [(name, [np.full(5, -3, "int8"), np.zeros(5, "int8")]) for name in ("int_main", "int_main_")]
    assert run_in_c(tmp_path, "rows", calls) == [0, 0]
    assert calls[1][1][1].tolist() == [3] * 5


def test_build_tunes_first_when_given_a_budget(tune, tmp_path):
    status, out, _ = tune("build", "abs", "float32:5000", "--trials", "3", "--save", "abs.tuner", "--json")
    assert (status, json.loads(out)["kernels"][0]["origin"]) == (0, "tuned")
    assert_same_bits(tuner.load(tmp_path / "abs.tuner")(noise((5000,))), abs(noise((5000,))))


def test_an_object_file_is_for_cpus(tune):
    status, _, error = tune("build", "abs", "float32:5", "-o", "out", "--target", "opencl")
    assert (status, "--save" in error) == (2, True)
