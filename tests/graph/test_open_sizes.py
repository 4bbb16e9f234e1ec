import pickle
import warnings

import numpy as np
import pytest

import tuner
from fences import fenced
from support import assert_same_bits, noise
from tuner import ops
from tuner.backends.cpu import backend as cpu
from tuner.backends.opencl import programs as opencl

IMAGE = tuner.Spec((None, None, 3), "uint8")
SIZES = [(1, 1), (1, 300), (2, 3), (56, 64), (56, 17), (168, 192), (97, 131), (700, 45), (45, 900), (0, 0), (300, 64)]


def shrink(mode, like):
    def program(x):
        y = ops.resize(x[..., ::-1], (56, 64), axes=(0, 1), mode=mode, like=like)
        return ops.transpose(ops.cast(y, "float32") - np.arange(3, dtype="float32"), (2, 0, 1))

    return program


def double(x):
    return ops.clip(ops.resize(ops.cast(x, "float32") / 2, scales=(2, 1.5), axes=(0, 1), mode="linear"), 5, 100)


def brighten(x):
    return ops.where(x > 200, x, x + np.array([1, 2, 3], "uint8"))


PROGRAMS = {
    "linear": (shrink("linear", None), 1),
    "pillow": (shrink("cubic", "pillow"), 0),
    "area": (shrink("area", "opencv"), 1),
    "nearest": (shrink("nearest", "torch"), 0),
    "scales": (double, 1e-4),
    "elementwise": (brighten, 0),
}


@pytest.mark.sweep(3, on_opencl=2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_size_runs_with_no_further_compilation(name, target, monkeypatch):
    program, tolerance = PROGRAMS[name]
    images = [noise((*size, 3), "uint8") for size in SIZES if all(size) or name in ("scales", "elementwise")]
    expected, compiled = list(map(program, images)), tuner.compile(program, IMAGE, target=target)
    assert len(compiled.kernels) == 1
    for module in (cpu, opencl):
        monkeypatch.setattr(module, "translate", lambda *_: pytest.fail("a kernel was built"))
    for number, (image, wanted) in enumerate(zip(images, expected, strict=True)):
        np.testing.assert_allclose(compiled(fenced(image, number % 2)), wanted, 0, tolerance, strict=True)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_photos_get_the_fast_kernel(name):
    rest_for = tuner.compile(PROGRAMS[name][0], IMAGE)._rest_for
    for size in [(480, 640), (1080, 1920), (333, 517), (2000, 300), (168, 192), (100, 80)]:
        assert "any_size" not in rest_for(((*size, 3),)).kernels[0].plan.kernels[0].name, size


def scaled(x, factor):
    return ops.resize(x, (4, 4), axes=(-2, -1)) * factor, x + 1, factor * 2


def test_an_open_program_takes_out_and_other_inputs_and_is_pickled():
    compiled = tuner.compile(scaled, tuner.Spec((None, None, None), "float32"), np.float32(1))
    assert "it takes any size" in compiled.explain()
    for shape in [(1, 8, 9), (3, 2, 2)]:
        x, out = (
            noise(shape),
            (np.empty((shape[0], 4, 4), "float32"), np.empty(shape, "float32"), np.empty((), "float32")),
        )
        pickle.loads(pickle.dumps(compiled))(x, 3, out=out)
        for actual, expected in zip(out, scaled(x, np.float32(3)), strict=True):
            assert_same_bits(actual, expected)
    with pytest.raises(ValueError, match=r"out has shape \(3, 4, 4\); pass shape \(2, 4, 4\)"):
        compiled(noise((2, 2, 2)), 3, out=out)


def test_an_open_program_is_tuned_at_its_stand_in_size(db):
    (result,) = tuner.tune(brighten, IMAGE, trials=3, db=db).kernels
    compiled = tuner.compile(brighten, IMAGE, db=db, strict=True)
    assert (result.failed, compiled.kernels[0].origin) == (0, "tuned")
    assert_same_bits(compiled(x := noise((9, 70, 3), "uint8")), brighten(x))


def test_mistakes():
    with pytest.raises(ValueError, match=r"has shape \(4, 4, 4\); pass shape \(None, None, 3\)"):
        tuner.compile(brighten, IMAGE)(noise((4, 4, 4), "uint8"))
    with pytest.raises(ValueError, match="do not broadcast"):
        tuner.compile(lambda a, b: a + b, IMAGE, IMAGE)(noise((4, 4, 3), "uint8"), noise((5, 4, 3), "uint8"))
    with pytest.raises(ValueError, match="add must work for any open length"):
        tuner.compile(lambda x: x + np.ones((7, 7, 3)), IMAGE)
    with pytest.raises(tuner.TunerError, match="open axis"):
        tuner.compile(lambda x: ops.resize(x, (x.shape[0] // 2, 5), axes=(0, 1)), IMAGE)


def test_jit_warns_once_when_it_keeps_recompiling():
    jitted = tuner.jit(brighten)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for height in [1, 2, 3] * 9:
            jitted(np.zeros((height, 1, 3), "uint8"))
        assert not caught
        for height in range(20):
            jitted(np.zeros((height, 1, 3), "uint8"))
    assert [(str(each.message)[:26], each.filename) for each in caught] == [("brighten keeps recompiling", __file__)]
