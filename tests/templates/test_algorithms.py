"""An anchor with several algorithms. The second is defined here, as a contributor would define one."""

import pickle
import re
from dataclasses import dataclass

import numpy as np
import pytest

import tuner
from support import ROOT, made_up_run, noise, read, schedule_of, write
from tuner import ops
from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, zeros
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.measure.answers import Checks
from tuner.templates import registry
from tuner.templates.contraction.meaning import Matmul
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.operators.tolerances import around
from tuner.templates.scheduling.algorithm import Packing
from tuner.templates.scheduling.grid import pick_grid

X, W = noise((13, 40)), noise((40, 21), seed=1)


@dataclass(frozen=True)
class Columns(Packing):
    def pack(self, weights):
        return np.ascontiguousarray(weights.T, self.dtype)


class Dots(AnchoredAlgorithm):
    """A dot product for each result."""

    name = "dots"
    stored = "float32"

    def applies(self):
        return self.workload.constant_weights is not None and [len(x.shape) for x in self.operands] == [2, 2]

    def packing(self):
        return Columns(self.operands[1].shape[::-1], self.stored)

    def knobs(self, pick):
        return pick("unroll", (1, 2, 3), 1), pick_grid(pick, self.device, *self.node.shape, self.bytes_moved)

    def lower(self, knobs):
        (unroll, grid), binder, axes = knobs, self.binder(), [[0], [1]]
        k = Builder(self.workload.symbol, binder.index_type)
        with grid.items(k) as (row, column):
            total = k.variable(zeros(self.element), "total")
            with k.loop("step", 0, self.operands[0].shape[1], unroll=unroll) as step:
                weight = convert(self.reader(1, axes).read(k, [column, step]), self.element)
                k.assign(total, total + self.reader(0, axes).read(k, [row, step]) * weight)
            self.writer(axes).write(k, [row, column], k.let(total))
        return self.finish(binder, [k.finish()])


class PreferredDots(Dots):
    def is_preferred(self):
        return True


class RoughDots(Dots):
    stored = "float16"


class HonestRoughDots(RoughDots):
    def bounds(self, x, w):
        return around(x.astype(float) @ w, abs(x).astype(float) @ abs(w), 2**14, x.dtype)


@pytest.fixture
def register(monkeypatch):
    return lambda kind: monkeypatch.setattr(registry, "ALGORITHMS", [*registry.ALGORITHMS, (kind, [Matmul])])


def layer(x):
    return ops.relu(x @ W) + 1


EXPECTED = np.maximum(X @ W, 0) + 1


def test_the_choice_is_a_knob(register, target, tmp_path):
    released = tuner.compile(layer, X, target=target).kernels[0].config
    register(Dots)
    (kernel,) = tuner.compile(layer, X, target=target).kernels
    others = ("matrix_vector",) if target == "opencl" else ()
    assert (kernel.config, kernel.space.knobs["algorithm"]) == (released, ("contraction", *others, "dots"))
    assert {kernel.space.sample(seed).get("algorithm") for seed in range(40)} == {None, *others, "dots"}
    compiled = tuner.compile(layer, X, target=target, configs=[kernel.space.fit({"algorithm": "dots", "unroll": 3})])
    assert compiled.kernels[0].plan.inputs[1].shape == (21, 40)
    assert compiled.kernels[0].description == kernel.description
    compiled.save(tmp_path / "saved")
    for each in (compiled, tuner.load(tmp_path / "saved"), pickle.loads(pickle.dumps(compiled))):
        np.testing.assert_allclose(each(X), EXPECTED, atol=1e-5)


def test_a_config_names_its_algorithm_and_only_its_knobs(register):
    register(Dots)
    space = tuner.compile(layer, X).kernels[0].space
    assert (
        tuner.compile(layer, X, configs=[space.default | {"algorithm": "contraction"}]).kernels[0].config
        == space.default
    )
    with pytest.raises(ValueError, match=r"algorithm='winograd'.*one of \['contraction', 'dots'\]"):
        tuner.compile(layer, X, configs=[space.default | {"algorithm": "winograd"}])
    with pytest.raises(ValueError, match="exactly the knobs unroll"):
        tuner.compile(layer, X, configs=[space.default | {"algorithm": "dots"}])


def test_an_algorithm_that_does_not_apply_adds_no_knob(register):
    register(PreferredDots)
    assert "algorithm" not in tuner.compile(ops.matmul, X, W).kernels[0].space.knobs


def test_a_preferred_algorithm_is_the_default_and_earlier_records_stay_in_use(register, db):
    write(db, made_up_run(schedule_of(layer, X, target=None), winner={"unroll": 4}))
    register(PreferredDots)
    default, tuned = tuner.compile(layer, X), tuner.compile(layer, X, db=db, strict=True)
    assert [each.kernels[0].plan.algorithm for each in (default, tuned)] == ["dots", "contraction"]
    for compiled in (default, tuned):
        np.testing.assert_allclose(compiled(X), EXPECTED, atol=1e-5)


def test_a_pickle_keeps_the_algorithm_that_its_weights_are_packed_for(register, monkeypatch):
    register(Dots)
    pickled = pickle.dumps(tuner.compile(layer, X))
    monkeypatch.setattr(Dots, "is_preferred", lambda self: True)
    np.testing.assert_allclose(pickle.loads(pickled)(X), EXPECTED, atol=1e-5)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("sampler", ["model", "random", "tpe"])
def test_the_search_measures_every_algorithm(register, db, sampler, tune):
    register(Dots)
    (result,) = tuner.tune(layer, X, db=db, trials=12, seed=1, sampler=sampler).kernels
    assert (result.trials, result.failed) == (12, 0)
    assert {record.config.get("algorithm") for record in read(db)} == {None, "dots"}
    compiled = tuner.compile(layer, X, db=db, strict=True)
    assert compiled.kernels[0].config == result.config
    np.testing.assert_allclose(compiled(X), EXPECTED, atol=1e-5)
    assert tune("report")[0] == 0


def test_a_neighbour_passes_on_its_algorithm(register, db):
    register(Dots)
    schedule = schedule_of(layer, X, target=None)
    (winner,) = made_up_run(schedule, 0, winner={})
    write(db, [winner._replace(config=schedule.space.fit({"algorithm": "dots", "unroll": 3}))])
    (kernel,) = tuner.compile(layer, X[:12], db=db).kernels
    assert (kernel.origin, kernel.config["algorithm"], kernel.config["unroll"]) == ("nearest", "dots", 3)


@pytest.mark.parametrize(("kind", "passes"), [(RoughDots, False), (HonestRoughDots, True)])
def test_an_algorithm_is_held_to_its_own_bounds(register, kind, passes):
    register(kind)
    schedule = schedule_of(layer, X, target=None)
    checks, backend = Checks(schedule, None, np.random.default_rng(0)), backend_for(resolve(None, None))
    runner = Runner(backend, schedule.plan(schedule.space.fit({"algorithm": "dots"})), trial=True)
    assert all(check.fault(runner) == "" for check in checks["dots"]) == passes
    widths = {name: np.ptp(checks[name][0].answers[0], axis=0).max() for name in schedule.algorithms}
    assert (widths["dots"] > 100 * widths["contraction"]) == passes


def test_weights_are_held_once_and_only_packed():
    square = noise((48, 48))
    compiled = tuner.compile(lambda x: ops.relu(x @ square) @ square, noise((5, 48)))
    assert [array.shape for array in compiled._program.constants.values() if array.ndim] == [(1, 3, 48, 16)]


def test_a_transpose_has_two_algorithms(target):
    x = noise((50, 70))
    space = tuner.compile(ops.transpose, x, target=target).kernels[0].space
    assert space.knobs["algorithm"] == ("transpose", "injective")
    plain = tuner.compile(ops.transpose, x, target=target, configs=[space.fit({"algorithm": "injective"})])
    np.testing.assert_array_equal(plain(x), x.T)


@pytest.mark.parametrize(("dtype", "accumulator"), [("float16", "float32"), ("int8", "int32"), ("bool", "int32")])
def test_narrow_factors_are_summed_in_an_accumulator(target, dtype, accumulator):
    x, w = noise((7, 300), dtype), noise((300, 9), dtype, seed=1)
    expected = (x.astype("float64" if dtype == "float16" else "int64") @ w).astype(dtype)
    for program, inputs in ((ops.matmul, [x, w]), (lambda x: x @ w, [x])):
        (kernel,) = (compiled := tuner.compile(program, *inputs, target=target)).kernels
        assert [slot.dtype for slot in kernel.workload.inputs] == [dtype] * 2
        assert kernel.workload.nodes[kernel.workload.anchor].op.accumulator == accumulator
        np.testing.assert_allclose(compiled(*inputs), expected, rtol=2**-10 * (dtype == "float16"), strict=True)


def test_the_algorithm_in_the_docs(register, target):
    page = (ROOT / "docs" / "architecture.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], defined := {"__name__": __name__})
    register(defined["Dots"])
    for program, inputs in ((layer, [X]), (ops.matmul, [X, W])):
        config = tuner.compile(program, *inputs, target=target).kernels[0].space.fit({"algorithm": "dots"})
        compiled = tuner.compile(program, *inputs, target=target, configs=[config])
        assert compiled.kernels[0].plan.algorithm == "dots"
        np.testing.assert_allclose(compiled(*inputs), program(*inputs), atol=1e-5)
