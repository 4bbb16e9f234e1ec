import json
import os
import resource
import signal
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import onnx
import pytest
from onnx import helper

import tuner
from support import QUICK_ON_BOTH, TUNE, eventually, made_up_run, query, schedule_of, write
from tuner import ops

WHERE = ["where", "bool:300x300", "float32:300x300", "float32:"]


@QUICK_ON_BOTH
def test_run_list_and_show(tune, target):
    status, out, err = tune("run", *WHERE, "--trials", 3, "--target", target)
    assert status == 0
    assert out.split()[:8] == ["Id", "Uses", "Trials", "Failed", "Default", "Tuned", "Speed-up", "Kernel"]
    assert out.splitlines()[-1].startswith("In all: ")
    assert err.startswith("Device: ")
    assert "kernel 1 of 1: where" in err
    listed = tune("list")[1].splitlines()[-1]
    assert "where bool:300x300 float32:300x300 float32: -> float32:300x300" in listed
    shown = tune("show", listed.split()[0])[1]
    assert '"lanes":' in shown
    code = "__kernel" if target == "opencl" else "define void @kernel"
    assert (code in shown, code in tune("show", "--code")[1], listed.split()[0] in out) == (False, True, True)
    assert "kernel where_kernel(" in tune("show", "where", "--ir")[1]


def test_the_version_is_the_installed_one(tune):
    assert tune("--version")[:2] == (0, f"tensor-tuner {version('tensor-tuner')}\n")


def test_a_kernel_that_was_not_searched_has_no_tuned_time(tune):
    assert tune("run", *WHERE, "--trials", 1)[1].splitlines()[1].split()[6:8] == ["-", "untuned"]


def test_list_filters_sorts_and_fits_the_terminal(tune, db, monkeypatch):
    for length, trials in ((5000, 2), (6000, 9), (7000, 4)):
        write(db, made_up_run(schedule_of(abs, tuner.Spec((length, *[1] * 30), "float32")), trials))
    listed = json.loads(tune("list", "--json", "--sort", "trials")[1])
    assert [each["trials"] for each in listed] == [9, 4, 2]
    assert [each["id"] for each in json.loads(tune("list", "--json", "--filter", "FLOAT32:7000")[1])] == [
        listed[1]["id"]
    ]
    assert "match 'resize'" in tune("list", "--filter", "resize")[1]
    assert tune("list", "--sort", "size")[0] == 2
    _, out, err = tune("show", "absolute")
    assert (all(each["id"] in out for each in listed), "Config" in out, "3 workloads match" in err) == (
        True,
        False,
        True,
    )
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "70")
    assert max(map(len, tune("list")[1].splitlines())) == 70


def test_a_models_rows_name_its_nodes(tune, tmp_path, monkeypatch):
    nodes = [helper.make_node("Softmax", ["x"], ["p"], "head"), helper.make_node("CumSum", ["p", "a"], ["y"], "total")]
    x, y = (helper.make_tensor_value_info(name, 1, ["rows", 50]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [helper.make_tensor("a", 7, [], [0])])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    monkeypatch.setattr("tuner.compiled.profiles._SECONDS", 0.01)
    for words in (["run", "m.onnx", "--trials", 2], ["profile", "m.onnx"]):
        status, out, _ = tune(*words, "--dim", "rows=7")
        assert (status, "(head)" in out, "(total)" in out) == (0, True, True)
    (profile,) = json.loads(tune("profile", "m.onnx", "--dim", "rows=7", "--json")[1])
    assert (profile["name"], [k["nodes"] for k in profile["kernels"]]) == ("m, rows = 7", [["head"], ["total"]])
    assert tune("report", "report.html")[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert ("<h2>m.onnx</h2>" in page, page.count("untuned"), "<img" in page) == (True, 2, False)


def test_a_workload_file_with_json_output(tune, tmp_path):
    path = tmp_path / "my work.toml"
    path.write_text(
        '[[workload]]\nname = "[red]\\u001b[2J\'); --"\nop = "cast"\ninputs = ["u8:99"]\ndtype = "f16"\n'
        '[[workload]]\nop = "resize"\ninputs = ["uint8:9x9"]\nscales = [2, 0.5]\nmode = "cubic"\n'
    )
    status, out, _ = tune("run", path, "--trials", 4, "--json")
    kernels = json.loads(out)["kernels"]
    assert (status, [k["name"] for k in kernels]) == (0, ["[red]\x1b[2J'); --", "resize"])
    assert list(kernels[0])[:6] == ["name", "trials", "failed", "default_seconds", "best_seconds", "config"]
    assert "[red]\\x1b[2J'); --" in tune("list")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "resise", "float32:4"], "did you mean 'resize'"),
        (["run", "resize", "float32:4x"], "neither DTYPE:SHAPE"),
        (["run", "resize", "float33:4", "sizes=8"], "did you mean 'float32'"),
        (["run", "resize", "float32:4x4", "sizes=8"], "sizes has 1 entries"),
        (["run", "resize", "absent.npy", "sizes=8"], "cannot read absent.npy"),
        (["run", "where", "bool:4"], "x or y is missing"),
        (["run", "cast", "bool:4"], "needs the argument dtype"),
        (["run", "cast", "bool:0x8", "dtype=int8"], "nothing to tune"),
        (["list", "--db", "."], "cannot use"),
        (["run", "absent.toml"], "cannot read absent.toml"),
        (["run", *WHERE, "--trials", "0"], "trials is 0"),
        (["run", *WHERE, "--trials", "many"], "--trials"),
        (["run", *WHERE, "--threads", "0"], "threads is 0"),
        (["run", *WHERE, "--target", "cuda"], "target 'cuda' is unknown"),
        (["run", *WHERE, "--sampler", "tpa"], "did you mean 'tpe'"),
        (["export", "out.jsonl"], "no tuning database"),
        (["import", "absent.jsonl"], "no such file"),
        (["prune"], "no tuning database"),
        (["report"], "no tuning database"),
        (["run", *WHERE, "--fast"], "--fast"),
        (["show", "nothing"], "no workload 'nothing'"),
        (["fly"], "fly"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tune, db, words, message):
    status, out, err = tune(*words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not db.exists()


def test_devices(tune, opencl):
    assert {"cpu", "opencl:0,"} <= {line.split()[0] for line in tune("devices")[1].splitlines()}


@pytest.mark.slow
def test_without_a_driver_the_cpu_works_and_opencl_says_how_to_get_one(db, tmp_path):
    def run(*words):
        environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path), "TUNER_DB": str(db)}
        return subprocess.run([*TUNE, *words], capture_output=True, text=True, env=environment)

    assert "pocl-opencl-icd" in run("devices").stdout
    failed = run("run", *WHERE, "--target", "opencl")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "pocl-opencl-icd" in failed.stderr
    assert run("run", *WHERE, "--trials", "1").returncode == 0


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    return False


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 3000])
def test_with_a_full_disk_compiling_works_and_tuning_says_why_not(tmp_path, room):
    def run(*words):
        return subprocess.run(
            [*TUNE, *words, *WHERE, "--db", "new.db"],
            cwd=tmp_path,
            env={**os.environ, "TUNER_CACHE": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"},
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        )

    assert run("build").returncode == 0  # which only compiles
    result = run("run", "--trials", "12")
    assert result.returncode == 1, result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: ")


def test_ctrl_c_during_the_imports(tmp_path):
    (tmp_path / "typer.py").write_text("raise KeyboardInterrupt")
    result = subprocess.run([*TUNE, "list"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
def test_an_interrupted_run_keeps_its_measurements_and_leaves_no_worker(db, how, status):
    with subprocess.Popen(
        [*TUNE, "run", *WHERE, "--seconds", "200", "--db", db],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert eventually(lambda: db.exists() and len(query(db, "SELECT id FROM measurements")) >= 3)
        workers = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True).stdout.split()
        process.send_signal(how)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == status
    assert workers
    assert eventually(lambda: not any(map(is_running, workers)))
    assert query(db, "SELECT DISTINCT status FROM measurements") == [("ok",)]
    specs = tuner.Spec((300, 300), bool), tuner.Spec((300, 300), "float32"), tuner.Spec((), "float32")
    assert tuner.compile(ops.where, *specs, db=db, strict=True).kernels[0].origin == "tuned"
