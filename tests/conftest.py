import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import unavailable
from tuner.backends.opencl.devices import NO_DRIVER, list_devices
from tuner.cli.main import main
from tuner.database.choosing import lookup, shipped

# TUNER_TEST_EFFORT=10 draws ten times as many examples, and other ones each time.
settings.register_profile(
    "tuner",
    derandomize="TUNER_TEST_EFFORT" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tuner")
# TUNER_TEST_CPU=x86-64-v3 runs the CPU's tests with that level's instructions and vector width.
CPU = ":".join(filter(None, ("cpu", os.environ.get("TUNER_TEST_CPU"))))
# PoCL would compile each kernel a second time at its first launch, which doubles the time of the OpenCL tests.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# Many tests start Python again, and each would compile the whole package from source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sweep(n)`, each n-th case is quick and the others are slow.

    With `on_opencl=m`, OpenCL runs only each m-th case unless TUNER_TEST_EFFORT is set.
    """
    counts, kept = defaultdict(itertools.count), []
    for item in items:
        if sweep := item.get_closest_marker("sweep"):
            on_opencl = item.callspec.params.get("target") == "opencl"
            number = next(counts[item.function, on_opencl])
            if number % sweep.args[0]:
                item.add_marker(pytest.mark.slow)
            if on_opencl and number % sweep.kwargs.get("on_opencl", 1) and "TUNER_TEST_EFFORT" not in os.environ:
                continue
        kept.append(item)
    items[:] = kept


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test reads or writes the user's records or code cache, or takes turns with another test's tuning."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNER_DB", str(folder / "absent.db"))
        patch.setenv("TUNER_CACHE", str(folder / "cache"))
        patch.setenv("TMPDIR", str(folder))
        patch.setattr(tempfile, "tempdir", str(folder))
        patch.setattr(shipped, "FOLDER", folder)  # what is shipped differs from one CPU to the next
        patch.setenv("TUNER_TARGET", CPU)
        patch.delenv("TUNER_THREADS", raising=False)
        yield


@pytest.fixture(scope="session")
def opencl():
    if not list_devices():
        unavailable(NO_DRIVER)
    return "opencl"


@pytest.fixture(scope="session", params=["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def target(request):
    """PoCL takes half a second to build a kernel, so the OpenCL case is slow. `QUICK_ON_BOTH` overrides that."""
    return request.getfixturevalue("opencl") if request.param == "opencl" else CPU


@pytest.fixture
def eager(target, monkeypatch):
    """Makes `ops` on arrays run on each target."""
    monkeypatch.setenv("TUNER_TARGET", target)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "records é.db"


@pytest.fixture
def shipped_folder(tmp_path, monkeypatch):
    (tmp_path / "shipped" / "trials").mkdir(parents=True)
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "shipped")
    yield shipped.FOLDER
    lookup.recorded_keys.cache_clear()


@pytest.fixture
def tune(db, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and returns its status and what it printed on each stream."""

    def run(*words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("TUNER_DB", str(db))
        monkeypatch.setattr("sys.argv", ["tune", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


class Postgres:
    """A real server of the test's own, on loopback."""

    password = "hunter2-secret"

    def __init__(self, programs):
        self.programs, self.folder = programs, Path(tempfile.mkdtemp(dir="/tmp"))
        self.user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, self.user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (self.folder / "password").write_text(self.password)
        self.run(
            "initdb", "-D", "data", "-U", "owner", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "-N"
        )
        self.start()

    def run(self, program, *words):
        subprocess.run(
            [self.programs / program, *words], cwd=self.folder, user=self.user, check=True, capture_output=True
        )

    def start(self):
        self.run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k '' -F")

    def stop(self):
        self.run("pg_ctl", "stop", "-D", "data", "-m", "fast")

    def execute(self, url, sql):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        base, name = f"postgresql://owner:{self.password}@127.0.0.1:{self.port}", f"test_{uuid.uuid4().hex}"
        self.execute(f"{base}/postgres", f"CREATE DATABASE {name}")
        return f"{base}/{name}"


@pytest.fixture(scope="session")
def postgres():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        unavailable("PostgreSQL's server is not installed")
    server = Postgres(Path(initdb).parent)
    yield server
    server.stop()
    shutil.rmtree(server.folder)


@pytest.fixture(params=["sqlite", "postgresql"])
def any_db(request, db):
    """An empty database on each engine."""
    return str(db) if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
