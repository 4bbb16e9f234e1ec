"""What many tests need."""

import os
import random
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import tuner
from fences import Fenced
from tuner.backends.cpu import backend as cpu_backend
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.opencl import programs as opencl_programs
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.database.location import locate
from tuner.database.records import Record, RunId, Task
from tuner.database.sql.reader import Reader
from tuner.database.sql.store import Store
from tuner.errors import OpenLengthError
from tuner.frontends.programs import trace_inputs
from tuner.measure.answers import Checks, check_for
from tuner.measure.inputs import random_array
from tuner.passes.lowering import lower_with
from tuner.templates.evaluation import evaluate
from tuner.templates.registry import algorithms_for, schedule_for
from tuner.templates.variants import Variants, Wish

ROOT = Path(__file__).parents[2]
TUNE = [sys.executable, "-c", "from tuner.cli.main import main; main()"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
QUICK_ON_BOTH = pytest.mark.parametrize("target", ["cpu", "opencl"], indirect=True)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def needs_torch():
    """The README's command does not install it. `.ci/run` does."""
    return pytest.importorskip("torch")


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        unavailable(f"../shared/{name} is absent")
    return path


def noise(shape, dtype="float32", seed=0):
    return random_array(tuple(shape), dtype, np.random.default_rng(seed))


def any_bits(shape, dtype, seed=0):
    """Every bit pattern, NaN payloads included."""
    if dtype == "bool":
        return noise(shape, dtype, seed)
    return noise(shape, f"u{np.dtype(dtype).itemsize}", seed).view(dtype)


def assert_same_bits(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def opened_and_saved(program, inputs, target, folder, fixed=()):
    """The program with every axis open, saved and loaded. Equal lengths share a `Dim`, but for those in `fixed`."""
    specs = [tuner.Spec([n if n in fixed else f"n{n}" for n in x.shape], x.dtype) for x in inputs]
    tuner.compile(program, *specs, target=target).save(folder / "saved")
    return tuner.load(folder / "saved")


def forbid_compiling(monkeypatch):
    for module in (cpu_backend, opencl_programs):
        monkeypatch.setattr(module, "translate", lambda *_: pytest.fail("a kernel was built"))


def sampled(program, *inputs, seed, **options):
    """Compiled with a config drawn for each kernel."""
    kernels = tuner.compile(program, *inputs, **options).kernels
    return tuner.compile(program, *inputs, configs=[k.space.sample(seed) for k in kernels], **options)


def lowered(program, inputs, device=None, **choices):
    """By default, for the CPU that the tests run on."""
    return lower_with(trace_inputs(program, inputs), device or backend_for(resolve(None, None)).device, choices)


def opened(program, inputs, rng, device):
    """The program lowered with some open axes, which have any typical length. Equal lengths may share a `Dim`."""
    dims = {}
    for attempt in range(8):
        specs = []
        for x in inputs:
            own = [
                tuner.Dim(f"n{len(dims)}_{a}", typical=rng.choice([n, n, 1, 200, None])) for a, n in enumerate(x.shape)
            ]
            own = [dims.setdefault(n if rng.random() < 0.7 else dim, dim) for n, dim in zip(x.shape, own, strict=True)]
            shape = [dim if rng.random() < 0.8 - attempt / 8 else n for n, dim in zip(x.shape, own, strict=True)]
            specs.append(tuner.Spec(shape, x.dtype))
        with suppress(OpenLengthError):  # such as the extents of weights
            return lowered(program, specs, device, small_separable=True)
    return lowered(program, inputs, device, small_separable=True)


def before_counts(traced):
    """The steps up to the first that finds a count."""
    last = next((n for n, step in enumerate(traced.steps) if step.workload.count), len(traced.steps))
    return traced.steps[: last + 1]


def check_open(program, inputs, target, seed, device=None, backend=None):
    """As `check_config`, for kernels with open lengths. The config is drawn for the first variant."""
    backend, rng = backend or backend_for(resolve(target, 3)), random.Random(seed)
    traced = opened(program, inputs, rng, device := device or backend.device)
    given, values = traced.lengths_of([x.shape for x in inputs]), {**dict(enumerate(inputs)), **traced.constants}
    lengths = Lengths(given)
    assert all(
        lengths[check.margin] >= 0 for check in traced.checks if dict(given).keys() >= dict(check.origins).keys()
    )
    for step in before_counts(traced):
        typical, workload = traced.typical[0].lengths, step.workload.at(lengths)
        space = Variants(step.workload, device, [Wish(typical)]).schedule().space
        variants = Variants(step.workload, device, [Wish(typical, config := space.sample(seed) if seed else None)])
        operands, is_fenced = [values[number] for number in step.reads], target.startswith("cpu") and seed % 4 != 1
        runner = Runner(Fenced(target) if is_fenced else backend, variants.lazy_plan(), trial=True)
        algorithm = next(
            a for a in algorithms_for(workload, device) if a.packings == variants.packings or not a.packings
        )
        assert check_for(algorithm, operands).fault(partial(runner, given=given)) == "", (str(step.workload), config)
        found = evaluate(workload, operands)
        values |= {n: np.array(found[node], order="C") for n, node in zip(step.writes, workload.results, strict=True)}


def check_config(program, inputs, target, seed, *, is_open=False, device=None):
    """Runs a drawn config of each of a program's kernels against the reference. Seed 0 is the default config."""
    backend = backend_for(resolve(target, 3))
    traced = lowered(program, inputs, device or backend.device, small_separable=True)
    if is_open:
        check_open(program, inputs, target, seed, device)
        return
    values = {**dict(enumerate(inputs)), **traced.constants}
    assert traced.steps
    for step in before_counts(traced):
        schedule = schedule_for(step.workload.at(Lengths()), device or backend.device)
        config = schedule.space.sample(seed) if seed else schedule.space.default
        operands, plan = [values[number] for number in step.reads], schedule.plan(config)
        check = check_for(schedule.algorithms[plan.algorithm], operands)
        # One case in four goes through the thread pool instead, where tasks could race.
        is_fenced = target.startswith("cpu") and seed % 4 != 1
        assert check.fault(Runner(Fenced(target) if is_fenced else backend, plan, trial=True)) == "", config
        if seed % 3 == 0:  # tuning also checks each candidate on data of its own
            for check in Checks(schedule, None, np.random.default_rng(seed))[plan.algorithm]:
                assert check.fault(Runner(backend, plan, trial=True)) == "", config
        if step is not traced.steps[-1]:
            found = evaluate(step.workload, operands)
            values |= {
                n: np.array(found[node], order="C") for n, node in zip(step.writes, step.workload.results, strict=True)
            }


def for_examples(target, on_cpu, *strategies):
    """Runs the decorated function at once on drawn examples. OpenCL builds are slow, so it gets fewer."""
    count = int(on_cpu * float(os.environ.get("TUNER_TEST_EFFORT", 1))) // (6 if target == "opencl" else 1)
    return lambda function: settings(max_examples=max(count, 1))(given(*strategies)(function))()


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def query(db, sql, *parameters):
    with closing(sqlite3.connect(db, timeout=30)) as connection, connection:
        return connection.execute(sql, parameters).fetchall()


def eventually(condition):
    for _ in range(6000):
        with suppress(sqlite3.Error, tuner.TunerError):
            if condition():
                return True
        time.sleep(0.02)
    return False


def schedule_of(program, *inputs, target="cpu", threads=None):
    device = backend_for(resolve(target, threads)).device
    (step,) = lowered(program, inputs, device).steps
    return schedule_for(step.workload.at(Lengths()), device)


def made_up_run(schedule, trials=5, *, day=0, winner=None, speed_up=2.0, task=None):
    """Records with invented times, for tests of what is done with records. `winner` changes the default's knobs."""
    task, space = task or Task.of(schedule), schedule.space
    run = RunId(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day), "cpu", day)
    records = [
        Record(
            task,
            run,
            run.started + timedelta(seconds=n),
            "search",
            space.sample(n % 50),
            "ok",
            1e-3 * (1 + n),
            2e-3,
            1e-3,
        )
        for n in range(trials)
    ]
    if winner is not None:
        records.append(
            Record(task, run, run.started, "winner", {**space.default, **winner}, "ok", 2e-3 / speed_up, 2e-3)
        )
    return records


def write(db, records):
    return Store(locate(db), migrates=True).add(records)


def read(db):
    with Reader(locate(db)) as reader:
        return list(reader.everything())
