"""The examples in the docs, and the package as it is installed."""

import doctest
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile

import onnx.parser
import pytest

from support import ROOT, needs_torch, run_python, unavailable
from tuner import ops

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = ["tuner", "tuner.api.jit", "tuner.graph.spec", "tuner.onnx_backend", "tuner.tuning.minimizing"]
WITH_EXAMPLES += sorted({getattr(ops, name).__module__ for name in ops.__all__})
MODEL = """<ir_version: 9, opset_import: ["" : 18]> g (float[1, 3, 224, 224] x) => (float[1, 2, 1, 1] y)
<float[2, 3, 1, 1] w = {1, 2, 3, 4, 5, 6}> {a = Conv(x, w)  y = GlobalAveragePool(a)}"""


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert (failed, attempted > 0) == (0, True)


def test_the_operator_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "upkeep" / "write_reference.py"))
    assert script["PATH"].read_text() == script["page"](), "run scripts/upkeep/write_reference.py"


@pytest.mark.slow
def test_the_scripts_that_bind_plans_themselves_run():
    code = f"""
        import sys, types, numpy as np
        sys.path += [{str(ROOT / "scripts" / "benchmarks")!r}, {str(ROOT / "scripts" / "search")!r}]
        import floor, measure_spaces
        x = np.ones(1024, "uint8")
        paths = floor.floor_paths(types.SimpleNamespace(arrays=[x], expected=x, threads=1), "cpu")
        print([path.run().shape for path in paths])
        configs = measure_spaces.draw(measure_spaces.schedules()["where-small"], 2)
        print([seconds > 0 for seconds in measure_spaces.measure("where-small", configs)[0]])
    """
    assert run_python(code, TUNER_THREADS=2).splitlines() == [str([(1024,)] * 3), "[True, True]"]


@pytest.mark.sweep(20)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```python|\ntune ", page.read_text())], ids=lambda page: page.name
)
def test_examples_on_a_page(page, tmp_path, request, tune, db):
    """Python blocks run as one script, then each `tune` and `cc` line runs. Budgets are cut to a second."""
    text = re.sub(r"seconds([= ])\d+", r"seconds\g<1>1", page.read_text())
    if any("opencl" in block for block in re.findall(r"```(?:python|sh)\n(.*?)```", text, re.DOTALL)):
        request.getfixturevalue("opencl")
    if "import torch" in text:
        needs_torch()
    if "```c\n" in text and not shutil.which("cc"):
        unavailable("there is no C compiler")
    for language, block in re.findall(r"```(toml|c)\n(.*?)```", text, re.DOTALL):
        (tmp_path / {"toml": "workloads.toml", "c": "main.c"}[language]).write_text(block)
    (tmp_path / "model.onnx").write_bytes(onnx.parser.parse_model(MODEL).SerializeToString())

    def run(*command):
        environment = {**os.environ, "TUNER_DB": str(db)}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    run(sys.executable, "-c", "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        if line.startswith("tune "):
            status, _, errors = tune(*shlex.split(line, comments=True)[1:])
            assert status == 0, errors
        elif line.startswith("cc "):
            run("sh", "-c", line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    def run(*command, cwd=tmp_path, **environment):
        result = subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    copy, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__py*"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", copy)  # by way of the source archive
        (package,) = (tmp_path / "dist").glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()} == {
            "tuner",
            "tensor_tuner",
        }
    else:
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            run("git", *words.split(), cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(copy)
    assert sorted(path.name for path in site.iterdir() if not path.name.endswith(".dist-info")) == ["bin", "tuner"]

    found = run(sys.executable, "-c", "import tuner.templates as t; print(t.__file__)", PYTHONPATH=str(site))
    assert found.startswith(str(site))
    for pattern in ("*.jsonl", "trials/*.jsonl.gz"):
        logs = [
            sorted(path.name for path in (folder / "tuning_logs").glob(pattern)) for folder in (site / "tuner", ROOT)
        ]
        assert logs[0] == logs[1] != []
    words = ["run", "resize", "uint8:20x20", "sizes=9,33", "mode=cubic", "--trials", "2", "--json", "--db", "new.db"]
    assert json.loads(run(site / "bin" / "tune", *words, PYTHONPATH=str(site)))["kernels"][0]["trials"] == 2
    run(site / "bin" / "tune", "report", "--db", "new.db", PYTHONPATH=str(site))
