"""Devices that flush subnormals or divide roughly, and kernels with a lower work-group limit than their device."""

import numpy as np
import pyopencl as cl
import pytest

import tuner
from families import FAMILIES
from support import any_bits, assert_same_bits, noise
from tuner import Spec, ops
from tuner.backends.ir import builder, expressions
from tuner.backends.ir import grammar as ir
from tuner.backends.opencl.backend import open_backend
from tuner.backends.opencl.exact import Gap
from tuner.backends.opencl.programs import Programs
from tuner.backends.opencl.translate import needs_of
from tuner.backends.targets import backend_for, resolve

FLAGS = cl.device_fp_config


@pytest.fixture
def reopen(opencl):
    """The device is described and its kernels are built afresh, in the test and after it."""

    def clear():
        backend_for.cache_clear()
        open_backend.cache_clear()

    clear()
    yield clear
    clear()


@pytest.fixture
def lacking(reopen, monkeypatch):
    """Takes flags out of the device's description. Without DENORM, PoCL is also told to flush subnormals."""

    def take_out(flags):
        config, start = cl.Device.single_fp_config, Programs.__init__

        def flushing(self, *where):
            start(self, *where)
            self._options += ["-cl-denorms-are-zero"] * bool(flags & FLAGS.DENORM)

        monkeypatch.setattr(cl.Device, "single_fp_config", property(lambda device: config.fget(device) & ~flags))
        monkeypatch.setattr(Programs, "__init__", flushing)
        reopen()

    return take_out


def hard_pairs(count=20_000):
    """Every pair of special values, then random ones whose operands or results lie around the subnormals."""
    edges = [0, 1, 2, 3, 0x400000, 0x7FFFFF, 0x800000, 0x800001, 27 << 23, 0x3F000000, 0x3F7FFFFF, 0x3F800000]
    edges = np.array([*edges, 0x3FC00000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000], "uint32")
    edges, rng = np.concatenate([edges, edges | 1 << 31]), np.random.default_rng(0)
    exponents = [0, 0, 0, 1, 2, 24, 26, 27, 28, 50, 60, 64, 103, 110, 126, 127, 128, 150, 230, 254]
    pairs = []
    for seed, grid in enumerate(np.meshgrid(edges, edges)):
        digits = any_bits((count,), "uint32", seed) & 0x807FFFFF & (0xFFFFFFFF << rng.integers(0, 24, count))
        drawn = (digits | rng.choice(exponents, count) << 23).astype("uint32")
        pairs.append(np.concatenate([grid.ravel(), drawn, any_bits((count,), "uint32", seed + 2)]).view("float32"))
    return pairs


def assert_same_numbers(actual, expected):
    assert_same_bits(
        *(np.where(x != x, x.dtype.type(np.nan), x) if x.dtype.kind == "f" else x for x in (actual, expected))
    )


ROUNDED = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "sqrt": lambda a, b: ops.sqrt(a),
    "fmod": ops.fmod,
    "floor": lambda a, b: ops.floor(a),
    "rint": lambda a, b: ops.round(a),
    "float64": lambda a, b: (a.astype("float64") * b.astype("float64")).astype("float32"),
    "float16": lambda a, b: a.astype("float16"),
    "exp": lambda a, b: ops.exp(b * -90),
    "log": lambda a, b: ops.log(a),
}
MOVED = {
    "copy": lambda a, b: a[::-1],
    "where": lambda a, b: ops.where(a < b, a, b),
    "comparisons": lambda a, b: ops.stack([a == b, a != b, a <= b, a > 1e-40]),
    "maximum": ops.maximum,
}


@pytest.mark.sweep(16)
@pytest.mark.parametrize("name", [*ROUNDED, *MOVED])
def test_a_device_that_flushes_subnormals_is_exact(lacking, name):
    program, inputs = (ROUNDED | MOVED)[name], hard_pairs()
    expected = tuner.compile(program, *inputs, target="cpu")(*inputs)
    lacking(FLAGS.DENORM | FLAGS.CORRECTLY_ROUNDED_DIVIDE_SQRT)
    actual = tuner.compile(program, *inputs, target="opencl")(*inputs)
    (assert_same_bits if name in MOVED else assert_same_numbers)(actual, expected)


def test_the_mock_does_flush(lacking):
    lacking(FLAGS.DENORM)
    backend_for(resolve("opencl", 1)).queue.programs._gaps = frozenset()
    x = np.array([1e-40], "float32")
    assert tuner.compile(ops.add, x, x, target="opencl")(x, x) == 0


def test_a_product_keeps_its_subnormals(lacking):
    lacking(FLAGS.DENORM)
    a, b = np.full((2, 4), 2.0**-140, "float32"), np.full((4, 2), 2.0**100, "float32")
    assert (tuner.compile(ops.matmul, a, b, target="opencl")(a, b) == 2.0**-38).all()


def test_rough_division_is_replaced_and_nothing_else(lacking):
    lacking(FLAGS.CORRECTLY_ROUNDED_DIVIDE_SQRT)
    a, b = hard_pairs()
    compiled = tuner.compile(lambda a, b: ops.sqrt(a) / b + a, a, b, target="opencl")
    body = compiled.kernels[0].source.partition("__kernel")[2]
    assert ["exact_div" in body, "exact_sqrt" in body, "exact_add" in body] == [True, True, False]
    with np.errstate(all="ignore"):
        assert_same_numbers(compiled(a, b), np.sqrt(a) / b + a)


def test_what_cannot_be_replaced_is_refused_by_name(lacking, tmp_path):
    x = hard_pairs(0)[0]
    for name, program in {"divide": lambda x: x / 3, "copy": lambda x: x[::-1]}.items():
        tuner.compile(program, x, target="opencl").save(tmp_path / name)
    lacking(FLAGS.DENORM | FLAGS.CORRECTLY_ROUNDED_DIVIDE_SQRT)
    assert_same_bits(tuner.load(tmp_path / "copy")(x), x[::-1])
    with pytest.raises(tuner.TunerError, match=r"exact division and square root and subnormals.*compile it again"):
        tuner.load(tmp_path / "divide")
    k, buffer = builder.Builder("fused", ir.I32), ir.Buffer("y", ir.F32)
    with k.grid([8], [8]) as (item,):
        k.store(buffer, item, expressions.fma(k.load(buffer, item), 2.0, 1.0))
    with pytest.raises(tuner.TunerError, match=r"needs float32 with subnormals.*a \* b \+ c"):
        backend_for(resolve("opencl", 1)).queue.programs.built(k.finish())


@pytest.mark.parametrize(
    ("program", "dtype", "needs"),
    [(ops.add, "int32", set()), (ops.add, "float32", {Gap.SUBNORMALS}), (ops.divide, "float32", set(Gap))],
)
def test_needs_are_inferred_for_a_source_that_does_not_state_them(opencl, program, dtype, needs):
    source = tuner.compile(program, Spec((9, 1), dtype), Spec((9, 9), dtype), target=opencl).kernels[0].source
    assert needs_of(source) == needs_of(source[source.index("__kernel") :]) == needs


@pytest.fixture
def small_groups(reopen, monkeypatch):
    """The device poses as a GPU on which every kernel takes at most 32 work-items, and refuses to launch more."""
    launch = cl.enqueue_nd_range_kernel

    def checked(queue, kernel, items, group, **options):
        assert group is None or np.prod(group) <= 32
        return launch(queue, kernel, items, group, **options)

    monkeypatch.setattr(cl.Device, "type", cl.device_type.GPU)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 32)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", checked)


@pytest.mark.sweep(8)
@pytest.mark.parametrize("name", ["where", "transpose", "planes", "argwhere", "cumsum", "matmul", "sum", "scatter"])
def test_defaults_run_within_a_kernels_own_limit(small_groups, name):
    program, inputs = FAMILIES[name]
    actual = tuner.compile(program, *inputs, target="opencl")(*inputs)
    np.testing.assert_allclose(actual, tuner.compile(program, *inputs, target="cpu")(*inputs), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_open_and_saved_programs_run_within_a_kernels_own_limit(small_groups, tmp_path):
    x = noise((70, 301), "int32")
    compiled = tuner.compile(lambda x: ops.cumsum(x.T + 1, 1), Spec((None, None), "int32"), target="opencl")
    assert_same_bits(compiled(x), np.cumsum(x.T + 1, 1))
    tuner.compile(lambda x: (x + 1, ops.cumsum(x, 1)), x, target="opencl").save(tmp_path / "saved")
    assert_same_bits(np.array(tuner.load(tmp_path / "saved")(x)), [x + 1, np.cumsum(x, 1)])


@pytest.mark.slow
def test_a_given_config_beyond_a_kernels_own_limit_is_refused(small_groups):
    (kernel,) = tuner.compile(ops.sum, Spec((9999,), "float32"), target="opencl").kernels
    assert kernel.config["team"] == 32
    assert "work-groups of at most 32" in kernel.notes[0]
    with pytest.raises(tuner.TunerError, match="has 256 work-items, and the limit for this kernel is 32"):
        tuner.compile(ops.sum, Spec((9999,), "float32"), target="opencl", configs=[kernel.config | {"team": 256}])
