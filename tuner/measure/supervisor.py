"""Starts the worker, asks it for measurements, and replaces it when it fails."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Launch, Plan, Prebuilt
from tuner.errors import DeviceError, TunerError
from tuner.measure import wire
from tuner.measure.races import Race, Raced
from tuner.measure.timing import Heat
from tuner.measure.worker import Build, Enter, Measure, Outcome, PlayOff, Setup

_START_TIMEOUT = 300.0
_STARTS = 3
_REQUESTS_PER_WORKER = 400
"""The worker is restarted after this many requests, since LLVM's memory grows with each module."""


class Played(NamedTuple):
    failures: dict[int, Outcome]  # by the index of the plan
    heats: list[Heat[float]]  # the timings of the plans that did not fail


class Supervisor:
    def __init__(self, target: str, threads: int | None) -> None:
        self._target = target, threads
        self._worker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._resources = ExitStack()
        self._served = 0
        self._token = ""

    def device(self) -> Device:
        """The worker's device. It starts the worker if that is not running."""
        self._prepare(None)
        return self._device

    def measure(self, setup: Setup, request: Measure, timeout: float) -> Outcome:
        outcome: Outcome = self._request(setup, request, timeout)
        return outcome

    def race(self, request: Race, timeout: float) -> Raced | Outcome:
        raced: Raced | Outcome = self._request(None, request, timeout)
        return raced

    def build(self, plan: Plan, trial: bool, timeout: float) -> Plan | Outcome:
        """The plan with its kernels compiled."""
        kernels = list(dict.fromkeys(plan.kernels))
        if isinstance(answer := self._request(None, Build(kernels, trial), timeout), Outcome):
            return answer
        built: dict[Any, Prebuilt] = {k: Prebuilt(k.signature, *code) for k, code in zip(kernels, answer, strict=True)}
        steps = (each._replace(kernel=built[each.kernel]) if isinstance(each, Launch) else each for each in plan.steps)
        return replace(plan, steps=tuple(steps))

    def _request(self, setup: Setup | None, request: object, timeout: float) -> Any:
        if self._served >= _REQUESTS_PER_WORKER:
            self.stop()
        self._prepare(setup)
        return self._ask(request, timeout)

    def play_off(self, setup: Setup, plans: Sequence[Plan], seconds: float, timeout: float) -> Played:
        """Times candidates side by side. One that fails is dropped, and the others start again."""
        failures: dict[int, Outcome] = {}
        while entrants := [number for number in range(len(plans)) if number not in failures]:
            self._prepare(setup)
            for number in entrants:
                outcome = self._ask(Enter(plans[number]), timeout)
                if outcome.status != "ok":
                    failures[number] = outcome
                    break
            else:
                heats = self._ask(PlayOff(seconds), seconds + timeout * len(plans))
                if isinstance(heats, Outcome):
                    raise TunerError(f"the play-off failed, and the measurements so far are kept: {heats.message}")
                return Played(failures, heats)
        return Played(failures, [])

    def _prepare(self, setup: Setup | None) -> None:
        """Starts a worker and sends it the setup. It retries after a crash, which no candidate can have caused."""
        for _ in range(_STARTS):
            ready, task = Outcome("ok") if self._worker else self._start(), "start"
            if ready.status == "ok" and setup and setup.token != self._token:
                ready, task, self._token = self._ask(setup, _START_TIMEOUT), "take the data", setup.token
            if ready.status != "crashed":
                break
        if ready.status != "ok":
            raise DeviceError(f"the measuring process could not {task}: {ready.message}")

    def _start(self) -> Outcome:
        ours, theirs = socket.socketpair()
        self._resources.enter_context(ours)
        self._errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # A subprocess needs no `__main__` guard in the user's script, and a daemonic process may start one.
        # A separate session shields the worker from Ctrl-C, which would otherwise be recorded as a crash.
        with theirs:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    "from tuner.measure.worker import main; main()",
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,
                stdout=self._errors,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
                },
                start_new_session=True,
            )
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        self._worker, self._served, self._token = (process, ours), 0, ""
        answer = self._ask(self._target, _START_TIMEOUT)
        if isinstance(answer, Outcome):
            return answer
        self._device: Device = answer
        return Outcome("ok")

    def stop(self) -> None:
        self._worker = None
        self._resources.close()

    def _ask(self, request: object, timeout: float) -> Any:
        assert self._worker
        process, channel = self._worker
        self._served += 1
        try:
            wire.send(channel, request)
            with selectors.DefaultSelector() as selector:
                selector.register(channel, selectors.EVENT_READ)
                has_answered = selector.select(timeout)
            if has_answered:
                answer = wire.receive(channel)
            else:
                answer = Outcome("timeout", message=f"no answer within {timeout:.0f} s")
        except (EOFError, OSError):
            status = process.wait()
            self._errors.seek(0)
            last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            answer = Outcome("crashed", message=": ".join([str(cause), *last_words]))
        # A candidate that went wrong may have damaged any of the worker's memory.
        if isinstance(answer, Outcome) and answer.status != "ok":
            self.stop()
        return answer
