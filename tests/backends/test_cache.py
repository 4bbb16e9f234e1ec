"""The code cache."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tuner.backends.runtime import code_cache as cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A cache with one entry."""
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    umask = os.umask(0)
    assert cache.cached("recipe", lambda: b"first") == b"first"
    yield tmp_path / "cache"
    os.umask(umask)


def twice():
    return [cache.cached("recipe", lambda code=code: code) for code in (b"second", b"third")]


def test_it_is_private(folder):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))] == [0o700, 0o700, 0o600]


def test_folders_that_others_can_only_read_are_used(folder):
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    assert twice() == [b"first", b"first"]


@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.parametrize("pattern", ["cache/*/*", "cache/*", "cache"])
def test_what_others_can_write_is_ignored(folder, pattern, mode):
    next(folder.parent.glob(pattern)).chmod(mode)
    assert twice() == [b"second", b"second"]


def test_what_others_own_is_ignored(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert twice() == [b"second", b"third"]


def test_an_entry_of_another_user_is_replaced(folder):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(next(folder.glob("*/*")), 1234, -1)
    assert twice() == [b"second", b"second"]


@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_an_entry_that_is_no_plain_file_is_replaced(folder, kind):
    (entry,) = folder.glob("*/*")
    moved = entry.rename(folder / "moved")
    entry.symlink_to(moved) if kind == "link" else os.mkfifo(entry)
    assert twice() == [b"second", b"second"]
    assert moved.read_bytes().endswith(b"first")


def test_it_builds_once_and_rebuilds_what_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path))
    assert cache.cached("recipe", lambda: b"first") == b"first"
    assert cache.cached("recipe", lambda: b"second") == b"first"
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert cache.cached("recipe", lambda: b"third") == b"third"


def test_it_is_bounded_under_concurrent_writers(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 64_000)

    def use(turn):
        code = bytes([turn % 200]) * 1000
        return cache.cached(str(turn % 200), lambda: code) == code

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(800)))
    assert all(map(use, range(200)))
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 64_000


def test_it_is_optional(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "file" / "cache"))
    assert cache.cached("recipe", lambda: b"code") == b"code"


def test_processes_that_want_the_same_entry_build_it_once(tmp_path):
    code = f"""
import time
from tuner.backends.runtime.code_cache import cached
def build():
    with open({str(tmp_path / "builds")!r}, "a") as log:
        log.write("x")
    time.sleep(2)
    return b"code"
assert cached("shared", build) == b"code"
"""
    environment = {**os.environ, "TUNER_CACHE": str(tmp_path / "cache")}
    children = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(3)]
    assert [child.wait() for child in children] == [0] * 3
    assert (tmp_path / "builds").read_text() == "x"
    assert len([path for path in (tmp_path / "cache").rglob("*") if path.is_file()]) == 1
