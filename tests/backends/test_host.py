"""What is read from the system: CPU quotas, and whether it can run the package at all."""

import pytest

from support import run_python
from tuner.backends.cpu import host

V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "31 24 0:27 {} /my\\040groups rw - cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "1000"}


def v2(folder, quota):
    return {f"/sys/fs/cgroup{folder}/cpu.max": f"{quota} 1000"}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores"),
    [
        ("", "", {}, host.MAX_THREADS),
        ("", "", v2("", 3000), 3),
        ("0::/a/b", V2.format("/"), v2("/a/b", 2500) | v2("/a", "max") | v2("/other", 1000), 3),
        ("0::/a/b:c", V2.format("/"), v2("/a/b:c", 8000) | v2("/a", 500), 1),
        ("0::/docker/x/job", V2.format("/docker/x"), v2("/job", 2000) | v2("", 4000), 2),
        ("0::/../outside", V2.format("/"), v2("/../outside", 1000), host.MAX_THREADS),
        (
            "3:cpuset:/no\n2:cpu,cpuacct:/a/b\n0::/",
            V1.format("/"),
            v1("/my groups/a/b", -1) | v1("/my groups/a", 5000),
            5,
        ),
        ("2:cpu,cpuacct:/a\n3:cpuset:/no", "", v1("/sys/fs/cgroup/cpu/a", 2000) | v1("/sys/fs/cgroup/cpu/no", 1), 2),
    ],
)
def test_the_least_quota_among_a_cgroup_and_its_ancestors(monkeypatch, groups, mounts, files, cores):
    files = files | {"/proc/self/cgroup": groups, "/proc/self/mountinfo": mounts}
    monkeypatch.setattr(host, "_read", lambda path: files.get(str(path), ""))
    assert host._quota.__wrapped__() == cores


def test_windows_is_pointed_to_wsl():
    code = """
        import os, sys
        sys.platform = "win32"
        del os.register_at_fork
        try:
            import tuner
        except ImportError as error:
            print(error)
    """
    assert "install it under WSL" in run_python(code)
