"""Nothing but another run that is alive keeps a run from its turn."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import pytest

from tuner.measure import device_lock as turns
from tuner.measure.device_lock import OutOfTime, turn


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def holder():
    code = "from tuner.measure.device_lock import turn\nwith turn(None): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def is_free():
    try:
        with turn(None, time.monotonic()):
            return True
    except OutOfTime:
        return False


@pytest.mark.parametrize("kind", [fcntl.LOCK_SH, fcntl.LOCK_EX])
def test_readers_locks_neither_stall_a_run_nor_let_two_overlap(tmp_path, kind):
    with ExitStack() as reading:
        with turn(None):
            paths = list(tmp_path.rglob("*"))
            assert paths
            for path in paths:
                reading.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                fcntl.flock(descriptor, kind)
        with turn(None, time.monotonic()):
            assert not is_free()


def test_turns_are_taken_on_a_file_system_without_locks(monkeypatch, holder):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    for name in ("flock", "lockf", "fcntl"):
        monkeypatch.setattr(fcntl, name, refuse)
    assert not is_free()
    holder.communicate(b"\n")
    assert is_free()


def test_a_long_turn_is_kept_and_a_stopped_run_loses_its_own(monkeypatch, holder, tmp_path):
    tickets = list(tmp_path.glob("*/*"))
    for ticket in tickets:
        os.utime(ticket, (0, 0))
    while not all(ticket.stat().st_mtime for ticket in tickets):
        time.sleep(0.02)
    assert not is_free()
    holder.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(turns, "_EXPIRY_SECONDS", 0.2)
    with turn(None, time.monotonic() + 60):
        pass


def test_a_run_that_never_ends_its_turn_is_waited_for_only_once(monkeypatch, holder):
    monkeypatch.setattr(turns, "_LONGEST_WAIT_SECONDS", 0.05)
    assert not is_free()
    with turn(None, time.monotonic() + 60):
        pass
    assert is_free()


def test_a_run_that_cannot_queue_goes_on(tmp_path):
    assert is_free()
    (queue,) = tmp_path.iterdir()
    assert queue.stat().st_mode & 0o7777 == 0o1777
    queue.rmdir()
    queue.write_text("in the way")
    assert is_free()
    assert queue.read_text() == "in the way"
