"""`tune report`, as a browser shows it."""

import dataclasses
import html
import os
import re
import shutil
import subprocess

import numpy as np
from PIL import Image

import tuner
from support import made_up_run, schedule_of, unavailable, write
from tuner.database.location import locate
from tuner.database.records import Task
from tuner.database.sql.reader import Reader
from tuner.report.findings import findings

SCRIPT = "<script>document.title='ran'</script> $\\frac{ 猫"
X = tuner.Spec((500_000,), "float32")


def records():
    """Only `unroll` matters, and two trials fail."""
    schedule = schedule_of(abs, X)
    *trials, winner = made_up_run(schedule, 40, winner={"unroll": 2}, task=Task.of(schedule, SCRIPT))
    trials = [trial._replace(seconds=4e-3 / trial.config["unroll"]) for trial in trials]
    failed = [trial._replace(status="crashed", seconds=None, message=SCRIPT) for trial in trials[-2:]]
    return [*trials[:-2], *failed, winner]


def test_findings(db):
    write(db, records())
    with Reader(locate(db)) as reader:
        found = findings(reader, *reader.tasks())
    assert next(iter(found.knobs)) == "unroll"
    assert (found.best_so_far[-1], len(found.predictions)) == ((40, 1e-3), 38)
    assert found.failures == [(("crashed", SCRIPT), 2)]


def test_in_a_browser(db, tune, tmp_path):
    chromium = shutil.which("chromium") or unavailable("Chromium is not installed")
    other = schedule_of(abs, tuner.Spec((9,), "int8"))
    task = Task.of(other)
    elsewhere = dataclasses.replace(task, device=task.device._replace(model="Another CPU"))
    hopeless = [made_up_run(other, 1)[0]._replace(status="wrong", seconds=None, default_seconds=None)]
    write(db, records() + made_up_run(other, 1, task=elsewhere) + hopeless)
    assert tune("report", "my report.html")[0] == 0

    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,1500 --dump-dom --screenshot=page.png"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [
        chromium,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "my report.html").as_uri(),
    ]
    environment = {**os.environ, "TMPDIR": "/tmp"}  # its socket's path must be short
    dom = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=True).stdout
    assert ("<title>Tuning report</title>" in dom, "<script" in dom) == (True, False)
    assert {address[:5].rstrip("123") for address in re.findall(r'(?:src|href)="(.*?)"', dom)} == {"data:", "#w"}
    text = html.unescape(re.sub("<.*?>", "", dom))
    for expected in (SCRIPT, "2.00x", "crashed", "unroll=2", "define void @kernel", "kernel absolute_kernel("):
        assert expected in text
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == (0x1F, 0x6F, 0xB2)).all(axis=2).sum() > 5000  # the charts' bars
