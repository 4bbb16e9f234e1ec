"""The tuner's check of a candidate passes every right kernel, and fails planted faults."""

import numpy as np
import pytest

import tuner
from support import lowered, noise, query
from tuner import ops
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.measure.answers import Checks
from tuner.templates.registry import schedule_for

BANK, W = abs(noise((96, 40), seed=1)), noise((96, 40), seed=2)
LOOKUP = noise((256,), seed=3)


def faults(program, inputs, kernel=None, seeds=(0,), target="cpu"):
    """What each check of a one-kernel program says of the code for `kernel`, by default the program itself."""
    traced, backend = lowered(program, inputs), backend_for(resolve(target, 2))
    (step,), (other,) = traced.steps, lowered(kernel or program, inputs).steps
    values = {**dict(enumerate(inputs)), **traced.constants}
    constants = {n: traced.constants[value] for n, value in enumerate(step.reads) if value in traced.constants}
    right, schedule = (schedule_for(each.workload, backend.device) for each in (step, other))
    checks = Checks(right, [values[n] for n in step.reads], np.random.default_rng(0), constants)
    plans = [schedule.plan(schedule.space.sample(seed) if seed else None) for seed in seeds]
    return [check.fault(Runner(backend, plan, trial=True)) for plan in plans for check in checks[plan.algorithm]]


EPILOGUES = {
    "log": lambda y: ops.log(y + 1e-6),
    "sqrt": ops.sqrt,
    "cosine": lambda y: ops.cos(y * 1e5),
    "reciprocal": lambda y: 1 / y,
    "square": lambda y: y * y,
    "guarded root": lambda y: ops.where(y > 0, ops.sqrt(y), 0),
    "power": lambda y: y**1.5,
    "sign of a zero": lambda y: 1 / ops.relu(y),
    "remainder": lambda y: y % 1e-4,
    "parity": lambda y: (y * 1e6).astype("int32") & 1,
    "wrapping": lambda y: (y * 1e6).astype("int32").astype("int8"),
    "equality": lambda y: ops.round(y * 1e5) == 0,
    "truth": lambda y: y.astype(bool),
    "look-up": lambda y: ops.take(LOOKUP, (abs(y) * 1e5 % 256).astype("uint8")),
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", EPILOGUES)
def test_right_kernels_pass_whatever_follows_the_sum(name):
    cancelling = np.concatenate([half := noise((300, 48)), -half], 1)  # each result is a rounding error
    weights = np.concatenate([W[:48], W[:48]])
    assert not any(faults(lambda x: EPILOGUES[name](x @ weights), [cancelling], seeds=(0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("program", [lambda x: ops.log(x @ BANK + 1e-6), lambda x: ops.sqrt(x @ W)])
def test_a_function_with_a_domain_is_tuned(db, program):
    (kernel,) = tuner.tune(program, abs(noise((200, 96))), db=db, trials=3, seed=0).kernels
    assert (kernel.trials, kernel.failed) == (3, 0)


def test_constants_are_kept():
    traced = lowered(lambda x: ops.log(x @ BANK + 1e-6), [x := abs(noise((9, 96)))])
    ((workload, reads, *_),), rng = traced.steps, np.random.default_rng(0)
    given = [traced.constants.get(number, x) for number in reads]
    checks = Checks(
        schedule_for(workload, backend_for(resolve(None, 1)).device), given, rng, {1: given[1], 2: given[2]}
    )
    given, drawn = (check.inputs for check in checks["contraction"][:2])
    assert [np.array_equal(a, b) for a, b in zip(given, drawn, strict=True)] == [False, True, True]


def test_bytes_that_may_be_one_off_pass_through_any_function():
    def program(x):
        return (ops.resize(x, (50, 70), axes=(0, 1), mode="cubic") * 77 + 3) % 5

    assert not any(faults(program, [noise((31, 45, 3), "uint8")], seeds=range(3)))
    assert all(faults(program, [noise((31, 45, 3), "uint8")], lambda x: program(x[::-1])))


HUGE = noise((40, 96)) * np.float32(3e38)
OVERFLOWING = {
    "sum": lambda x: x.sum(1),
    "product": lambda x: x @ W,
    "pool": lambda x: ops.average_pool(x[None], 5),
    "layer_norm": ops.layer_norm,
    "resize": lambda x: ops.resize(ops.sign(x) * np.float32(3.3e38), (70, 150), mode="cubic"),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_input_that_overflows_counts_against_no_config(target, name):
    assert not any(faults(OVERFLOWING[name], [HUGE], seeds=(0, 1), target=target))


def test_a_run_on_an_overflowing_input_bans_nothing(db):
    tuner.tune(OVERFLOWING["product"], HUGE, db=db, trials=2)
    assert query(db, "SELECT DISTINCT status FROM measurements") == [("ok",)]


def test_infinities_and_nan_are_still_checked():
    x = noise((40, 96))
    x[3, 5], x[7, 9] = np.inf, np.nan
    assert not any(faults(lambda x: x.sum(1), [x]))
    assert faults(lambda x: x.sum(1), [x], lambda x: ops.where(x == x, x, x != x).sum(1))[0]


def halved(x):
    return x.astype("float16").astype("float32")


DEEP, KERNEL = [noise((32, 1024)), noise((1024, 48), seed=1)], noise((8, 128, 3, 3), seed=1)
PLANTED = {
    "float16 factors": (lambda a, b: a @ b, lambda a, b: halved(a) @ halved(b), DEEP),
    "one float16 factor": (lambda a, b: a @ b, lambda a, b: a @ halved(b), DEEP),
    "float16 under tanh": (lambda a, b: ops.tanh(a @ b), lambda a, b: ops.tanh(halved(a) @ b), DEEP),
    "float16 under sin": (lambda a, b: ops.sin(a @ b), lambda a, b: ops.sin(halved(a) @ b), DEEP),
    "float16 in a square": (lambda a: a @ a.T, lambda a: halved(a) @ halved(a).T, DEEP[:1]),
    "float16 after a sum": (lambda a, b: (a + 1) @ (b + 1), lambda a, b: halved(a + 1) @ halved(b + 1), DEEP),
    "a maximum's lost tail": (ops.max, lambda x: x[:-1].max(), [noise((1 << 16,))]),
    "an argmin's lost tail": (lambda x: x.T.argmin(1), lambda x: x.T[:, :-1].argmin(1), [noise((9001, 3))]),
    "half of the bytes": (lambda x: x.max(1), lambda x: x[:, :2048].max(1), [noise((16, 4096), "uint8")]),
    "a mask's lost head": (lambda x: x.min(1), lambda x: x[:, 1:].min(1), [noise((16, 4096), bool)]),
    "float16 after abs": (lambda a: abs(a) @ DEEP[1], lambda a: halved(abs(a)) @ DEEP[1], DEEP[:1]),
    "float16 in conv": (lambda x: ops.conv(x, KERNEL), lambda x: ops.conv(halved(x), KERNEL), [noise((1, 128, 6, 6))]),
    "float16 in a dot": (lambda a, b: a @ b, lambda a, b: halved(a) @ b, [DEEP[0], noise((1024,))]),
    "float32 for float64": (ops.sum, lambda x: x.astype("float32").astype(float).sum(), [noise((999,), "float64")]),
    "a lost tail": (ops.sum, lambda x: x[:-1024].sum(), [np.zeros(1 << 24, "float32")]),
    "one lost term": (ops.sum, lambda x: x[1:].sum(), [np.zeros(1 << 22, "float32")]),
    "one lost square": (lambda x: (x * x).sum(), lambda x: (x * x)[1:].sum(), [np.zeros(1 << 20, "float32")]),
    "one lost product": (
        lambda a, b: a @ b,
        lambda a, b: a[:, 1:] @ b[1:],
        [np.zeros((2, 1 << 18), "float32"), np.zeros((1 << 18, 2), "float32")],
    ),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", PLANTED)
def test_planted_faults_are_caught(name):
    program, faulty, inputs = PLANTED[name]
    assert any(faults(program, inputs, faulty))
    if sum(x.size for x in inputs) < 1 << 22:
        assert not any(faults(program, inputs, seeds=(0, 1)))
