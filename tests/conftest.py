import os

import pytest
from hypothesis import HealthCheck, settings

from tuner.backends.opencl.devices import NO_DRIVER, list_devices

# TUNER_TEST_EFFORT=10 draws ten times as many examples, and other ones each time.
settings.register_profile(
    "tuner",
    derandomize="TUNER_TEST_EFFORT" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tuner")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test reads or writes the user's records or code cache."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNER_DB", str(folder / "absent.db"))
        patch.setenv("TUNER_CACHE", str(folder / "cache"))
        patch.delenv("TUNER_TARGET", raising=False)
        patch.delenv("TUNER_THREADS", raising=False)
        yield


@pytest.fixture(scope="session")
def opencl():
    if not list_devices():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_DRIVER)
    return "opencl"


@pytest.fixture(scope="session", params=["cpu", "opencl"])
def target(request):
    return request.getfixturevalue("opencl") if request.param == "opencl" else "cpu"


@pytest.fixture
def eager(target, monkeypatch):
    """Makes `ops` on arrays run on each target."""
    monkeypatch.setenv("TUNER_TARGET", target)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "records é.db"
