"""What a worker of a Dask cluster runs. It keeps a measuring process, since Dask cannot kill a task."""

import threading
from importlib.metadata import version
from typing import Any

from tuner.backends.runtime.device import Device
from tuner.errors import TunerError
from tuner.measure.device_lock import turn
from tuner.measure.races import Race
from tuner.measure.supervisor import Supervisor
from tuner.measure.worker import Setup

TargetOptions = tuple[str, int | None]

_lock = threading.Lock()
_supervisors: dict[TargetOptions, Supervisor] = {}


def describe(target: TargetOptions, release: str) -> Device:
    if (installed := version("tensor-tuner")) != release:
        raise TunerError(f"it has tensor-tuner {installed}, not {release}")
    with _lock, turn(None):
        return _supervisors.setdefault(target, Supervisor(*target)).device()


def call(target: TargetOptions, method: str, arguments: tuple[Any, ...], data: Setup | Race) -> Any:
    """Calls a method of `Supervisor` under the device lock, since several workers may share one device."""
    with _lock:
        supervisor = _supervisors.setdefault(target, Supervisor(*target))
        with turn(None):
            device = supervisor.device()
        with turn(device):
            return getattr(supervisor, method)(data, *arguments)


def release(target: TargetOptions) -> None:
    with _lock:
        if target in _supervisors:
            _supervisors.pop(target).stop()
