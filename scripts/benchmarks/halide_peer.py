"""Float resizes in Halide: several hand schedules, and each of its CPU autoschedulers."""

import functools
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from peers import Path, Row

_AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016", "Li2018")


@functools.cache
def _halide(threads: int) -> Any:
    os.environ["HL_NUM_THREADS"] = str(threads)
    import halide

    for name in _AUTOSCHEDULERS:
        halide.load_plugin(str(next(pathlib.Path(halide.__file__).parent.rglob(f"libautoschedule_{name.lower()}.*"))))
    return halide


def _stages(hl: Any, row: Row, source: Any, inner_first: bool) -> tuple[list[Any], list[Any]]:
    """One stage for each resized axis, and the variables, innermost first as Halide counts them."""
    assert row.resize
    x = row.arrays[0]
    at = [hl.Var(f"axis{dimension}") for dimension in range(x.ndim)]
    stages = [source]
    for axis, taps in sorted(row.resize.tables(x.shape, x.dtype.name).items(), reverse=inner_first):
        d = x.ndim - 1 - axis
        # Halide makes the best code for a whole ratio from a formula, and needs a table for any other.
        ratio = taps.size // taps.length
        start = hl.Buffer(taps.starts.astype(np.int32)).copy()[at[d]]
        if row.resize.mode == "nearest" and np.array_equal(
            taps.starts * ratio, np.arange(taps.size) // max(ratio, 1) * ratio
        ):
            start = at[d] // ratio if ratio else start
        start = hl.unsafe_promise_clamped(start, 0, taps.length - taps.count)
        weights = hl.Buffer(np.ascontiguousarray(taps.weights.T, x.dtype)).copy()
        terms = [stages[-1][(*at[:d], start + tap, *at[d + 1 :])] for tap in range(taps.count)]
        if row.resize.mode != "nearest":
            terms = [term * weights[at[d], tap] for tap, term in enumerate(terms)]
        stages.append(hl.Func(f"pass{axis}"))
        stages[-1][tuple(at)] = sum(terms[1:], terms[0])
    return stages[1:], at


def _by_hand(hl: Any, row: Row, stages: list[Any], at: list[Any], strip: int, earlier_at: str) -> None:
    """Strips of rows in parallel, vectors along the rows, and earlier passes for each strip, sliding or inline."""
    assert row.resize
    shape = row.expected.shape[::-1]
    lanes = hl.get_host_target().natural_vector_size(hl.Float(32))
    down = len(shape) - 1 - row.resize.axes[max(len(row.resize.axes) - 2, 0)]
    task, line = hl.Var("task"), hl.Var("line")
    *earlier, output = stages
    output.split(at[down], task, line, min(strip, shape[down])).vectorize(at[0], min(lanes, shape[0]))
    for outer in at[down + 1 :]:
        output.fuse(task, outer, task)
    output.parallel(task)
    for stage in [] if earlier_at == "inline" else earlier:
        stage.store_at(output, task).compute_at(output, line if earlier_at == "line" else task)
        stage.vectorize(at[0], lanes, hl.TailStrategy.GuardWithIf)


def halide_paths(row: Row) -> Iterator[Path]:
    if not row.resize or row.expected.dtype != np.float32:
        return
    hl, x = _halide(row.threads), row.arrays[0]
    target = hl.get_host_target().with_feature(hl.TargetFeature.NoAsserts)
    schedules = [(8, "strip"), (32, "strip"), (32, "line"), (32, "inline"), *_AUTOSCHEDULERS]
    for inner_first, schedule in [(True, s) for s in schedules] + [(False, (1, "strip")), (False, "Adams2019")]:
        source = hl.ImageParam(hl.Float(32), x.ndim)
        stages, at = _stages(hl, row, source, inner_first)
        for d, (before, after) in enumerate(zip(x.shape[::-1], row.expected.shape[::-1], strict=True)):
            source.dim(d).set_bounds(0, before).set_estimate(0, before)
            stages[-1].set_estimate(at[d], 0, after).output_buffer().dim(d).set_bounds(0, after)
        pipeline = hl.Pipeline(stages[-1])
        if isinstance(schedule, str):
            pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(schedule, {"parallelism": str(row.threads)}))
        else:
            _by_hand(hl, row, stages, at, *schedule)
        function, out = pipeline.compile_to_callable([source], target), np.empty_like(row.expected, order="C")
        buffers = hl.Buffer(x), hl.Buffer(out)
        yield Path(lambda f=function, buffers=buffers: f(*buffers), lambda _, out=out: out)
