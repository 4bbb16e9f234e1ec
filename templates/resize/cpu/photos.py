"""Pillow's resize for 8-bit images of any size on a CPU, with almost no planning for a new shape.

Planning a general kernel for a new shape takes longer than shrinking a photo, and a data loader brings a new
shape with every call. These three kernels take the sizes alone: one works out the weights, and the other two
each run a pass, in either order, through a temporary.
"""

import math
from dataclasses import replace
from functools import cache, lru_cache, partial

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import BLOCK_BYTES, convert, maximum, minimum, select
from tuner.backends.ir.grammar import F64, I16, I32, I64, U8, Buffer, Const, Expr, Index, Kernel, Var
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Launch, Plan, Slot
from tuner.templates.operators.workload import Shape
from tuner.templates.resize.arithmetic import LIMB_BITS, Fixed
from tuner.templates.resize.cpu.columns import Columns
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.options import Options
from tuner.templates.resize.meaning.precision import LIBRARY_BITS
from tuner.templates.resize.meaning.taps import filter_radius, polynomial_weight
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.loops import ceil_div, round_up, share, vectors

_MOST_TEMPORARY_BYTES = 4 << 20
"""Larger images take long enough to be worth planning for, and then need no temporary."""
_MOST_TAPS = 1024
_MOST_CHANNELS = 4
_LANES = 32
_LINEAR = Options(mode="linear", exclude_outside=True, antialias=True, like="pillow")
_SETTINGS = {"linear": _LINEAR, "cubic": replace(_LINEAR, mode="cubic", cubic_coeff_a=-0.5)}

_AXES = ("down", "across")
_SIZES = {axis: [f"{axis}_{name}" for name in ("length", "size", "taps", "above", "below")] for axis in _AXES}


def photo_plan(op: Resize, shape: Shape, pitch: int | None, device: Device) -> Plan | None:
    """The plan for a uint8 image, or None if these kernels do not apply. `pitch` is the stride of padded rows."""
    options = _SETTINGS.get(op.mode)
    if options is None or device.groups or not vars(options).items() <= vars(op).items():
        return None
    if len(op.axes) != 2 or op.axes[1] != op.axes[0] + 1:
        return None
    first = op.axes[0]
    planes, (height, width), channels = (
        math.prod(shape[:first]),
        shape[first : first + 2],
        math.prod(shape[first + 2 :]),
    )
    down_first = op.library_order(shape) == op.axes
    between = (op.sizes[0], width) if down_first else (height, op.sizes[1])
    temporary = Slot("between", (planes, *between, channels), "uint8")
    narrowest, widest = (channels * f(width, op.sizes[1]) for f in (min, max))
    if min(narrowest, planes * between[0]) < _LANES or channels > _MOST_CHANNELS:
        return None
    if max(temporary.nbytes, widest * _LANES) > _MOST_TEMPORARY_BYTES:
        return None

    sizes, temporaries = {"planes": planes}, [temporary]
    for axis, length, size, (above, below) in zip(_AXES, (height, width), op.sizes, op.scales, strict=True):
        taps = round_up(ceil_div(2 * filter_radius(options) * max(above, below), above), 2)
        if taps > min(length, _MOST_TAPS) or max(above, below) >> 53:
            return None
        sizes.update(zip(_SIZES[axis], (length, size, taps, above, below), strict=True))
        temporaries += [Slot(f"{axis}_starts", (size,), "int64"), Slot(f"{axis}_weights", (size, 2, taps), "int16")]

    row, between_row = width * channels, between[1] * channels
    pitch = row if pitch is None else pitch
    sizes |= {
        "down_row": between_row,
        "down_pitch": pitch if down_first else between_row,
        "down_tasks": min(4 * device.threads, ceil_div(temporary.nbytes, 32 << 10)),
        "across_rows": planes * between[0],
        "across_pitch": row if down_first else pitch,
    }
    vector_bytes = min(device.vector_bytes, _LANES)
    first_pass, second_pass = [_down(vector_bytes), _across(vector_bytes, channels)][:: 1 if down_first else -1]
    launches = (
        Launch(_weights(options)),
        Launch(first_pass, {"source": "x0", "result": "between"}),
        Launch(second_pass, {"source": "between", "result": "y"}),
    )
    source = Slot("x0", ((planes * height - 1) * pitch + row,), "uint8")
    result = Slot("y", (*shape[:first], *op.sizes, *shape[first + 2 :]), "uint8")
    return Plan((source,), (result,), launches, tuple(temporaries), sizes=sizes, opt_level="quick")


def _variables(*names: str) -> list[Var]:
    return [Var(I64, name) for name in names]


def _pass(axis: str, vector_bytes: int) -> Pass:
    return Pass(
        arithmetic=Fixed(I16, U8, LIBRARY_BITS, split=True, halves_to_even=False),
        starts=Buffer(f"{axis}_starts", I64),
        weights=Buffer(f"{axis}_weights", I16),
        steps=Var(I64, f"{axis}_taps") // 2,
        vector_bytes=vector_bytes,
    )


@cache
def _weights(options: Options) -> Kernel:
    """A kernel that computes the same tables as `taps_for` and `library_weights`. Each task does one axis."""
    k, radius = Builder("weights_kernel"), float(filter_radius(options))
    sizes = [_variables(*_SIZES[axis]) for axis in _AXES]
    down, across = (_pass(axis, BLOCK_BYTES) for axis in _AXES)
    raw = k.allocate("raw", F64, _MOST_TAPS)
    with k.parallel(2) as task:

        def store(tables: tuple[Buffer, Buffer], index: Expr, value: Expr) -> None:
            with k.when(task.eq(0)):
                k.store(tables[0], index, value)
            with k.otherwise():
                k.store(tables[1], index, value)

        length, size, taps, above, below = (k.let(select(task.eq(0), *pair)) for pair in zip(*sizes, strict=True))
        ratio = k.let(convert(below, F64) // convert(above, F64))
        widening = k.let(select(ratio > 1.0, ratio, 1.0))
        narrowing = k.let(1.0 // widening)
        with k.loop("pixel", 0, size) as pixel:
            centre = k.let((convert(pixel, F64) + 0.5) * ratio - 0.5)
            start = k.let(minimum(maximum(convert(centre - radius * widening + 1.0, I64), 0), length - taps))
            store((down.starts, across.starts), pixel, start)
            total = k.variable(Const(F64, 0.0), "total")
            with k.loop("tap", 0, taps) as tap:
                offset = k.let((convert(start + tap, F64) - centre) * narrowing)
                x = k.let(select(offset < 0.0, 0.0 - offset, offset))
                weight = k.let(select(x < radius, polynomial_weight(x, options, select), 0.0))
                k.store(raw, tap, weight)
                k.assign(total, total + weight)
            with k.loop("tap", 0, taps) as tap:
                scaled = k.let(k.load(raw, tap) // total * float(1 << LIBRARY_BITS))
                whole = k.let(convert(scaled + select(scaled < 0.0, Const(F64, -0.5), 0.5), I32))
                for limb, part in enumerate((whole & (1 << LIMB_BITS) - 1, whole >> LIMB_BITS)):
                    store((down.weights, across.weights), (2 * pixel + limb) * taps + tap, convert(part, I16))
    return k.finish([*sizes[0], *sizes[1]])


_SOURCE, _RESULT = Buffer("source", U8), Buffer("result", U8)


@cache
def _down(vector_bytes: int) -> Kernel:
    k, blend = Builder("down_kernel"), _pass("down", vector_bytes)
    sizes = _variables("planes", "down_length", "down_size", "down_row", "down_pitch", "down_tasks", "down_taps")
    planes, length, size, row, pitch, tasks, _ = sizes
    with k.parallel(tasks) as task, k.loop("line", *share(k, task, tasks, planes * size)) as line:
        top, y = k.let(line // size * length), k.let(line % size)

        def fetch(x: Index, tap: Index) -> Expr:
            return k.load(_SOURCE, (top + tap) * pitch + x, vector_bytes)

        for x in vectors(k, 0, row, vector_bytes):
            k.store(_RESULT, line * row + x, blend.blend(k, y, vector_bytes, partial(fetch, x)))
    return k.finish(sizes)


@lru_cache(maxsize=16)
def _across(vector_bytes: int, channels: int) -> Kernel:
    k = Builder("across_kernel")
    sizes = _variables("across_length", "across_size", "across_rows", "across_pitch", "across_taps")
    length, size, rows, pitch, _ = sizes
    columns = Columns(_pass("across", vector_bytes), channels, length, size, vector_bytes)
    with k.parallel(ceil_div(rows, columns.rows)) as band:
        top, row = k.let(minimum(band * columns.rows, rows - columns.rows)), k.let(size * channels)
        source, result = k.let(top * pitch), k.let(top * row)
        columns.resample(
            k,
            lambda i, x: k.load(_SOURCE, source + x + i * pitch, BLOCK_BYTES),
            lambda i, x, value: k.store(_RESULT, result + x + i * row, value),
            lambda offset: k.prefetch(_SOURCE, source + columns.rows * pitch + offset),
        )
    return k.finish(sizes)
