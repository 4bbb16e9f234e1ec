import numpy as np
import pytest

import tuner
from support import ROOT, shared
from tuner.frontends.text.calls import parse_words
from tuner.frontends.text.workload_file import read_workloads

CLEAN = '[[workload]]\nname = "up"\nop = "resize"\ninputs = ["float32:1x3x8"]\nsizes = [1, 3, 16]\n'


def read(tmp_path, content):
    path = tmp_path / "work.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_workloads(path)


def test_the_projects_suite_is_the_shared_one():
    assert read_workloads(ROOT / "scripts" / "benchmarks" / "workloads.toml") == read_workloads(
        shared("workloads.toml")
    )
    assert read_workloads(ROOT / "scripts" / "benchmarks" / "dense.toml") == read_workloads(
        shared("workloads_dense.toml")
    )


@pytest.mark.parametrize(
    "text", ["\ufeff" + CLEAN.replace("\n", "\r\n"), CLEAN.replace("float32:1x3x8", "F32: 1 X 3 X 8"), CLEAN.strip()]
)
def test_a_file_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("sizes", "size"), "workload up: the resize argument 'size' is unknown .did you mean 'sizes'"),
        (CLEAN.replace("inputs", "input"), "'input' is unknown .did you mean 'inputs'"),
        (CLEAN.replace("name", "names"), "did you mean 'name'"),
        (CLEAN.replace("inputs", "tensors"), "needs a line such as inputs = .* 'tensors'"),
        (CLEAN.replace("workload", "workloads"), "did you mean 'workload'"),
        (CLEAN.replace("[1, 3, 16]", "[16]"), "sizes has 1 entries"),
        (CLEAN[:-4], "cannot read"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("", r"no \[\[workload\]\] table"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(tuner.TunerError, match=message) as caught:
        read(tmp_path, content)
    assert "work.toml" in str(caught.value)


def test_command_line_words(tmp_path):
    np.save(tmp_path / "a=b.npy", np.arange(3))
    call = parse_words("resize", ["sizes=4x5", str(tmp_path / "a=b.npy"), "axes=(-1,0)", "antialias=True", "mode=area"])
    assert call.inputs[0].tolist() == [0, 1, 2]
    assert call.arguments == {"sizes": [4, 5], "axes": [-1, 0], "antialias": True, "mode": "area"}
    assert parse_words("argwhere", ["float32:"]).inputs == (tuner.Spec((), "float32"),)
