import os
import stat
import struct
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tuner.files import atomic_write


def write(path, content=b"new", **options):
    with atomic_write(path, **options) as file:
        file.write(content)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    return tmp_path / "old"


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_file_and_no_draft(old, error):
    def fail():
        with atomic_write(old) as file:
            file.write(b"half")
            raise error

    with pytest.raises(error):
        fail()
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])


def test_the_content_is_synced_before_the_rename_and_the_folder_after(old, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.fstat(descriptor), old.read_bytes())))
    write(old, b"newer")
    (file, before), (folder, after) = seen
    assert (file.st_size, before, folder.st_ino, after) == (5, b"old", old.parent.stat().st_ino, b"newer")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_the_mode_and_the_owner_stay(old, mode):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(old, *owner)
    old.chmod(mode)
    write(old)
    assert (old.read_bytes(), mode_of(old), old.stat().st_uid, old.stat().st_gid) == (b"new", mode, *owner)


@pytest.mark.skipif(sys.platform != "linux", reason="access lists are Linux's")
def test_an_access_list_stays(old):
    entries = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]  # owner, a user, group, mask, others
    listed = struct.pack("<I" + "HHi" * 5, 2, *(field for entry in entries for field in entry))
    try:
        os.setxattr(old, "system.posix_acl_access", listed)
    except OSError:
        pytest.skip("this file system has no access lists")
    write(old)
    assert os.getxattr(old, "system.posix_acl_access") == listed


def test_a_new_file_follows_the_umask(tmp_path):
    umask = os.umask(0o027)
    try:
        write(tmp_path / ("x" * 255))
        write(tmp_path / "private", mode=0o600)
    finally:
        os.umask(umask)
    assert (mode_of(tmp_path / ("x" * 255)), mode_of(tmp_path / "private")) == (0o640, 0o600)


@pytest.mark.parametrize("target", ["old", "absent"])
def test_links_are_followed(old, target):
    (link := old.with_name("link")).symlink_to("middle")
    old.with_name("middle").symlink_to(target)
    write(link)
    assert (link.is_symlink(), old.with_name(target).read_bytes()) == (True, b"new")


def test_a_pipe_and_a_nameless_file_are_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        write(pipe)
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        write(Path(f"/dev/fd/{file.fileno()}"))
        assert (received.result(), file.read(), list(tmp_path.iterdir())) == (b"new", b"new", [pipe])


@pytest.mark.parametrize("name", ["absent/file", "old/file", "loop", "."])
def test_an_error_names_the_path(old, name):
    old.with_name("loop").symlink_to("loop")
    with pytest.raises(OSError, match=old.parent.name) as raised:
        write(old.parent / name)
    assert raised.value.filename == str(old.parent / name)
