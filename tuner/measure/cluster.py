"""Measures on the workers of a Dask cluster."""

import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Plan
from tuner.errors import ArgumentError, ClusterError
from tuner.measure import remote
from tuner.measure.races import Race, Raced
from tuner.measure.supervisor import Played
from tuner.measure.worker import Measure, Outcome, Setup

try:
    import distributed
except ImportError as error:
    raise ClusterError(f"--cluster needs Dask ({error}); install the `cluster` extra") from None

_SCHEDULER_SECONDS = 10
_POLL_SECONDS = 0.5
_SLACK_SECONDS = 300
"""Time allowed beyond a task's own limit, for sending data and for waiting while other runs use the device."""
_TLS_ADVICE = "check the tls:// address, and Dask's distributed.comm.tls settings (see docs/database.md)"

_log = logging.getLogger("tuner")


class _Lost(Exception):
    """A worker went away, or could not do its task."""


def _check_security(address: str) -> None:
    """Checks the TLS settings first: a client that fails on them is left half started, and delays the exit."""
    scheme, _ = distributed.comm.addressing.parse_address(address)
    try:
        settings = distributed.Security().get_connection_args("client")
    except OSError as error:
        raise ClusterError(f"cannot load the certificate or the key for {address} ({error}); {_TLS_ADVICE}") from None
    if scheme == "tls" and settings["ssl_context"] is None:
        raise ClusterError(f"there is no certificate to connect to {address} with; {_TLS_ADVICE}")
    if scheme == "tcp" and settings["require_encryption"]:
        raise ClusterError(f"Dask is set to require encryption, which {address} lacks; {_TLS_ADVICE}")


class Cluster:
    def __init__(self, address: str, target: remote.TargetOptions) -> None:
        self.address, self.target = address, target
        self._devices: dict[str, Device | None] = {}  # None for a worker that cannot be used
        for name in ("distributed", "distributed.client"):  # what matters is reported below, once
            logging.getLogger(name).setLevel(logging.CRITICAL)
        try:
            _check_security(address)
            self._client: Any = distributed.Client(address, timeout=_SCHEDULER_SECONDS, set_as_default=False)
        except ValueError as error:
            raise ArgumentError(f"--cluster {address} is not an address such as tls://HOST:8786: {error}") from None
        except OSError as error:
            advice = f"; {_TLS_ADVICE}" if address.startswith("tls://") else ""
            raise ClusterError(f"no Dask scheduler answers at {address}: {error}{advice}") from None

    def benches(self) -> list["ClusterBench"]:
        """A bench for each kind of device."""
        devices = dict.fromkeys(self.workers().values())
        if not devices:
            raise ClusterError(f"the cluster at {self.address} has no worker that can run {self.target[0]}")
        return [ClusterBench(self, device) for device in devices]

    def workers(self) -> dict[str, Device]:
        """The usable workers that are connected now, with their devices."""
        present = self._present()
        for worker in present:
            if worker not in self._devices:
                self._devices[worker] = None
                with suppress(_Lost):
                    task = self.submit(worker, remote.describe, self.target, version("tensor-tuner"))
                    self._devices[worker] = self.result(worker, task, 0)
        return {worker: device for worker in present if (device := self._devices[worker])}

    def _present(self) -> list[str]:
        with self._scheduler():
            if self._client.status != "running":
                raise OSError("the connection closed")
            return sorted(self._client.sync(self._client.scheduler.ncores, callback_timeout=_SCHEDULER_SECONDS))

    @contextmanager
    def _scheduler(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Dask has no common class for these
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise ClusterError(f"lost the scheduler at {self.address} ({cause}); the records so far are kept") from None

    def submit(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._scheduler():
            return self._client.submit(function, *arguments, workers=[worker], pure=False)

    def send(self, worker: str, data: Setup | Race) -> Any:
        """A future that holds the data on a worker."""
        try:
            sent = self._client.scatter(pickle.dumps(data), [worker], hash=False, timeout=_SCHEDULER_SECONDS)
        except Exception as error:
            raise self._lose(worker, error) from None
        return self.submit(worker, pickle.loads, sent)

    def result(self, worker: str, task: Any, timeout: float) -> Any:
        """Waits for a task's result, and polls its worker, since a task bound to a lost worker would wait for ever."""
        deadline = time.monotonic() + timeout + _SLACK_SECONDS
        while True:
            try:
                return task.result(_POLL_SECONDS)
            except TimeoutError:
                if worker not in self._present() or time.monotonic() > deadline:
                    raise self._lose(worker, "it no longer answers") from None
            except (Exception, CancelledError) as error:
                raise self._lose(worker, error) from None

    def _lose(self, worker: str, cause: object) -> _Lost:
        if worker not in self._present():
            cause = "it no longer answers"
        self._devices[worker] = None
        _log.warning("Going on without the worker %s: %s", worker, cause)
        return _Lost()

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be gone
            for worker in self._devices.keys() & self._present():
                distributed.fire_and_forget(self.submit(worker, remote.release, self.target))
        with suppress(Exception):
            self._client.close(timeout=_SCHEDULER_SECONDS)


class ClusterBench:
    """The workers that have one kind of device. Their times are comparable, as ratios to the baseline."""

    def __init__(self, cluster: Cluster, device: Device) -> None:
        self.device = device
        self._cluster = cluster
        self._sent: dict[str, tuple[str, Any]] = {}

    def _workers(self) -> list[str]:
        workers = [worker for worker, device in self._cluster.workers().items() if device == self.device]
        if not workers:
            raise ClusterError(f"no worker with {self.device} is left; the records so far are kept")
        return workers

    @property
    def width(self) -> int:
        return len(self._workers())

    def turn(self, deadline: float) -> AbstractContextManager[None]:
        return nullcontext()  # each worker takes the device lock on its own machine

    def build(self, plans: Iterable[Plan], trial: bool, timeout: float, deadline: float) -> list[Plan]:
        return list(plans)  # each worker compiles what it measures

    def _start(self, worker: str, setup: Setup, method: str, *arguments: Any) -> Any:
        if self._sent.get(worker, ("",))[0] != setup.token:
            self._sent[worker] = setup.token, self._cluster.send(worker, setup)
        # Dask would look inside arguments for tasks of its own, so they travel in a closure.
        return self._cluster.submit(
            worker, partial(remote.call, self._cluster.target, method, arguments), self._sent[worker][1]
        )

    def measure(
        self, setup: Setup, requests: Sequence[Measure], timeout: float, deadline: float
    ) -> list[Outcome | None]:
        tasks = {}
        for number, (worker, request) in enumerate(zip(self._workers(), requests, strict=False)):
            with suppress(_Lost):
                tasks[number] = worker, self._start(worker, setup, "measure", request, timeout)
        outcomes: list[Outcome | None] = [None] * len(requests)
        for number, (worker, task) in tasks.items():
            with suppress(_Lost):
                outcomes[number] = self._cluster.result(worker, task, timeout * len(tasks))
        return outcomes

    def play_off(self, setup: Setup, plans: Sequence[Plan], seconds: float, timeout: float) -> Played:
        while True:
            worker = self._workers()[0]
            with suppress(_Lost):
                task = self._start(worker, setup, "play_off", plans, seconds, timeout)
                played: Played = self._cluster.result(worker, task, seconds + 2 * timeout * len(plans))
                return played

    def race(self, request: Race, timeout: float) -> Raced | Outcome:
        while True:
            worker, cluster = self._workers()[0], self._cluster
            with suppress(_Lost):
                sent = cluster.send(worker, request)
                task = cluster.submit(worker, partial(remote.call, cluster.target, "race", (timeout,)), sent)
                raced: Raced | Outcome = cluster.result(worker, task, timeout)
                return raced

    def close(self) -> None:
        self._sent.clear()
