"""Object files, linked into C programs that run with no Python, here and on an emulated arm64."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import tuner
from families import FAMILIES, workload_of
from support import assert_same_bits, noise, unavailable
from tuner import ops
from tuner.compiled.c_export import write_library
from tuner.measure.answers import check_for
from tuner.templates.registry import schedule_for

TOOLS = {"cpu": ("cc", []), "cpu:arm64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])}
_START = """
#include <stdio.h>
#include <stdlib.h>
#include "tuner_{name}.h"
static void *take(size_t size) {{
    void *data = malloc(size + 1);
    if (fread(data, 1, size, stdin) != size) abort();
    return data;
}}
int main(void) {{
"""


def run_in_c(folder, library, calls, target="cpu", threads=3):
    """Each call is a function and its arrays, which are changed in place. Returns the statuses."""
    compiler, emulator = TOOLS[target]
    for tool in (compiler, *emulator):
        if not shutil.which(tool):
            unavailable(f"{tool} is not installed")
    lines, given = [_START.format(name=library)], [array for _, arrays in calls for array in arrays]
    for function, arrays in calls:
        lines += ["{", *(f"void *a{n} = take({array.nbytes});" for n, array in enumerate(arrays))]
        passed = "".join(f"a{n}, " for n in range(len(arrays)))
        lines.append(f'fprintf(stderr, "%d ", tuner_{function}({passed}{threads}));')
        lines += [*(f"fwrite(a{n}, 1, {array.nbytes}, stdout);" for n, array in enumerate(arrays)), "}"]
    (folder / "main.c").write_text("\n".join([*lines, "return 0; }"]))
    words = ["-Wall", "-Wextra", "-Werror", "-std=c99", "main.c", f"tuner_{library}.o", "-lm", "-pthread"]
    subprocess.run([compiler, *words, *["-static"] * bool(emulator)], cwd=folder, check=True)
    data = b"".join(array.tobytes() for array in given)
    command = [*map(shutil.which, emulator), "./a.out"]
    result = subprocess.run(command, cwd=folder, input=data, capture_output=True, check=True, env={}, timeout=120)
    for array, end in zip(given, np.cumsum([array.nbytes for array in given]), strict=True):
        array[...] = np.frombuffer(result.stdout[end - array.nbytes : end], array.dtype).reshape(array.shape)
    return list(map(int, result.stderr.split()))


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
