"""The programs behind the files that release 0.1.0 wrote. They use only its public names."""

import numpy as np

from tuner import ops

_RNG = np.random.RandomState(0)
_KERNELS, _TAPS, _MATRIX = (_RNG.uniform(-1, 1, s).astype("float32") for s in [(20, 3, 3, 3), (20, 1, 3, 3), (20, 9)])
IMAGE = _RNG.uniform(-1, 1, (1, 3, 12, 10)).astype("float32")


def layers(x):
    """Its weights were packed while tracing, so its workloads had other keys."""
    y = ops.conv(ops.relu(ops.conv(x, _KERNELS, pads=1)), _TAPS, pads=1, group=20)
    return y.mean((2, 3)) @ _MATRIX


def centred(x):
    """It was two kernels, and is one now."""
    return x - x.mean(-1, keepdims=True)
