"""A fast path, with no tracing, from an 8-bit array to the kernels of `templates/resize/cpu/photos.py`."""

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for
from tuner.compiled.kernel import is_crop, memory_of
from tuner.ops.eager import environment
from tuner.templates.operators.workload import Input, Node, Workload
from tuner.templates.resize.cpu.photos import photo_plan
from tuner.templates.resize.meaning.operator import Resize


def resize_photo(x: Array, op: Resize) -> Array | None:
    """The resized photo, or None if the photo kernels do not apply, or if this shape has been tuned."""
    if op.like != "pillow" or x.dtype != np.uint8:
        return None
    pitch = x.strides[0] if op.axes == (0, 1) and is_crop(x) and x[0].flags.c_contiguous else None
    if pitch is None and is_crop(x):
        return None
    where, _, keys = environment()
    backend = backend_for(where)
    plan = photo_plan(op, x.shape, pitch, backend.device)
    if plan is None:
        return None
    if keys:
        nodes = Node(Input(0), (), x.shape, "uint8"), Node(op, (0,), plan.outputs[0].shape, "uint8")
        if Workload(nodes).key in keys:
            return None
    result: Array = Runner(backend, plan)([(x.ravel() if pitch is None else memory_of(x)).view("uint8")])[0]
    return result
