"""`Compiled.profile` says where a real run's time goes."""

import numpy as np
import pytest

import tuner
from support import noise
from tuner import ops

WEIGHTS = noise((512, 512))


def program(x, small):
    return x @ WEIGHTS, ops.exp(small), ops.argwhere(small > 0)


def test_each_kernel_gets_its_own_time(target, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.compiled.profiles._SECONDS", 0.05)
    compiled = tuner.compile(program, tuner.Spec(("rows", 512), "float32"), noise([9]), target=target)
    compiled.save(tmp_path / "saved")
    for each in (tuner.load(tmp_path / "saved"), compiled):
        profile = each.profile(noise((2048, 1024))[:, :512], noise([9]))
        assert [kernel.description for kernel in profile] == [kernel.description for kernel in compiled.kernels]
        assert all(kernel.seconds > 0 for kernel in profile)
        assert max(profile, key=lambda kernel: kernel.seconds).name == "matmul"  # by a factor of thousands
        assert "matmul" in str(profile).splitlines()[3]
    product = profile.kernels[0]
    assert product.arithmetic * product.seconds * profile.peak_flops == pytest.approx(2 * 2048 * 512 * 512)
    assert "arithmetic" in str(profile)
    with pytest.raises(tuner.TunerError, match="1 arrays were given"):
        compiled.profile(noise([9]))


def test_a_kernel_that_never_runs_takes_no_time(monkeypatch):
    monkeypatch.setattr("tuner.compiled.profiles._SECONDS", 0.05)
    compiled = tuner.compile(lambda c, x: ops.cond(c, ops.exp, ops.tanh, x), np.True_, WEIGHTS)
    for truth in (True, False):
        ran = {kernel.name for kernel in compiled.profile(np.bool_(truth), WEIGHTS) if kernel.seconds}
        assert ran == {"exp" if truth else "tanh"}
