"""Starts the worker, asks it for measurements, and replaces it when it fails."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any, Self

from tuner.backends.plan import Plan
from tuner.errors import TunerError
from tuner.measure.worker import Enter, Measure, Outcome, PlayOff, Setup

FIRST_TIMEOUT = 300.0
"""Seconds allowed until some candidate has shown how long a trial takes."""
LEAST_TIMEOUT = 20.0
_TIMEOUT_FACTOR = 10
_TRIALS_A_WORKER = 200
"""LLVM's memory grows with each module that it has seen."""


class Supervisor:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._worker: tuple[subprocess.Popen[bytes], Connection[Any, Any]] | None = None
        self._resources = ExitStack()
        self._served = 0
        self._timeout: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def measure(self, plan: Plan, best_seconds: float = math.inf) -> Outcome:
        """A candidate far slower than `best_seconds` is timed only briefly."""
        if self._served >= _TRIALS_A_WORKER:
            self._stop()
        self._start()
        start = time.monotonic()
        outcome: Outcome = self._ask(Measure(plan, best_seconds), self._timeout or FIRST_TIMEOUT)
        if outcome.status == "ok" and self._timeout is None:
            self._timeout = max(LEAST_TIMEOUT, _TIMEOUT_FACTOR * (time.monotonic() - start))
        return outcome

    def play_off(self, plans: Sequence[Plan], seconds: float) -> list[Outcome]:
        """Times candidates side by side. One that fails is dropped, and the others start again."""
        failures: dict[int, Outcome] = {}
        timeout = self._timeout or FIRST_TIMEOUT
        while entrants := [number for number in range(len(plans)) if number not in failures]:
            self._start()
            for number in entrants:
                outcome = self._ask(Enter(plans[number]), timeout)
                if outcome.status != "ok":
                    failures[number] = outcome
                    break
            else:
                times = self._ask(PlayOff(seconds), seconds + timeout * len(plans))
                if isinstance(times, Outcome):
                    raise TunerError(f"the play-off failed, and the measurements so far are kept: {times.message}")
                failures |= {n: Outcome("ok", taken) for n, taken in zip(entrants, times, strict=True)}
        return [failures[number] for number in range(len(plans))]

    def _start(self) -> None:
        if self._worker:
            return
        ours, theirs = multiprocessing.Pipe()
        self._resources.enter_context(ours)
        self._errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # A subprocess needs no `__main__` guard in the user's script, and a daemonic process may start one.
        # Its own session keeps Ctrl-C from it, which would otherwise be recorded as a crash.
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
        self._worker, self._served = (process, ours), 0
        ready = self._ask(self._setup, FIRST_TIMEOUT)
        if ready.status != "ok":
            raise TunerError(f"the measuring process did not start: {ready.message}")

    def _stop(self) -> None:
        self._worker = None
        self._resources.close()

    def _ask(self, request: object, timeout: float) -> Any:
        assert self._worker
        process, connection = self._worker
        self._served += 1
        try:
            connection.send(request)
            if connection.poll(timeout):
                answer = connection.recv()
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
            self._stop()
        return answer
