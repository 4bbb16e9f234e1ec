"""Each mistake gets an error that names the argument and the mend."""

import numpy as np
import pytest

import tuner
from tuner import ops

X = np.zeros((1, 3, 4, 4), "float32")
HW = {"sizes": (8, 8), "axes": (2, 3)}
CROP = {**HW, "coordinate_transformation_mode": "tf_crop_and_resize"}


def refused(call, message):
    with pytest.raises(tuner.TunerError, match=message) as caught:
        call()
    return isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": (8, 8)}, r"sizes has 2 entries but x has 4 axes; pass axes=\(2, 3\) for NCHW or axes=\(1, 2\)"),
        ({**HW, "scales": (2, 2)}, "sizes and scales are both given; pass exactly one"),
        ({}, "sizes and scales are both missing"),
        ({**HW, "sizes": (0, 8)}, r"sizes is \(0, 8\); pass whole numbers of at least 1"),
        ({**HW, "sizes": (-1, 8)}, "sizes is .* at least 1"),
        ({**HW, "sizes": (2.5, 8)}, "sizes is .* whole numbers"),
        ({**HW, "sizes": "88"}, "sizes is '88'; pass a sequence of numbers"),
        ({**HW, "sizes": (10**12, 1)}, "sizes would make axis 2"),
        ({**HW, "sizes": (10**7, 10**7)}, "over the limit"),
        ({"axes": (2, 3), "scales": (np.nan, 1)}, "scales is .* pass finite numbers"),
        ({"axes": (2, 3), "scales": (0, 1)}, "scales is .* above 0"),
        ({"axes": (2, 3), "scales": (0.01, 1)}, "scales would make axis 2, of length 4, 0 long"),
        ({**HW, "axes": (2, 4)}, "axes .* out of range"),
        ({**HW, "axes": (3, -1)}, "axes .* repeat"),
        ({**HW, "mode": "bilinear"}, r"mode 'bilinear' is unknown \(did you mean 'linear'\?\)"),
        ({**HW, "nearest_mode": "round"}, "nearest_mode 'round' is unknown"),
        ({**HW, "like": "pytorch"}, "like 'pytorch' is unknown .did you mean 'torch'"),
        ({**HW, "antialias": "no"}, "antialias is 'no'; pass True or False"),
        ({**HW, "cubic_coeff_a": np.nan}, "cubic_coeff_a is nan"),
        ({**HW, "roi": (0, 0, 1, 1)}, "roi needs coordinate_transformation_mode"),
        ({**CROP, "roi": (0, 1)}, "roi has 2 entries but needs 4"),
        ({**CROP, "mode": "area"}, "leave coordinate_transformation_mode out"),
    ],
)
def test_resize(options, message):
    assert refused(lambda: ops.resize(X, **options), message)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.resize(X.astype("int64"), mode="linear", **HW), "x has dtype int64; for mode 'linear' cast"),
        (lambda: ops.resize(np.zeros(0), [3]), "no pixels"),
        (lambda: ops.where(np.zeros(3), X, X), r"do not broadcast: condition \(3,\)"),
        (lambda: ops.where(X, X.astype("uint8"), 300), "y 300 does not fit in uint8"),
        (lambda: ops.where(X, X.astype("complex64"), 0), "x has dtype complex64"),
        (lambda: ops.select(np.zeros(4), X, X), r"condition has shape \(4,\)"),
        (lambda: ops.cast(X, "float31"), "dtype 'float31' is not a dtype"),
        (lambda: ops.transpose(X, (0, 1)), "must name each of the 4 axes"),
        (lambda: tuner.Spec((3, -1), "float32"), "negative length"),
        (lambda: tuner.compile(ops.argwhere, X)(X, out=X), "length depends on the data"),
        (lambda: tuner.compile(abs, X, target="cpu:zen9"), "target 'cpu:zen9' is unknown"),
        (lambda: tuner.compile(abs, X, threads=0), "threads is 0"),
        (lambda: tuner.compile(abs, X, casts="all"), "casts 'all' is unknown"),
        (lambda: tuner.compile(abs, X, configs=[]), "configs must be a list of 1"),
        (lambda: tuner.compile(abs, X, configs=[{}]), "exactly the knobs"),
        (lambda: tuner.jit(treads=2), "did you mean 'threads'"),
        (lambda: tuner.tune(abs, X, trials=0), "trials is 0"),
        (lambda: tuner.tune(abs, X, seconds=float("nan")), "seconds is nan"),
    ],
)
def test_other_calls(call, message):
    assert refused(call, message)
