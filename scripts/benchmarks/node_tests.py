"""Counts the node tests of the onnx package that we pass and that ONNX Runtime passes, and lists our mismatches."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from timing import table

import tuner
from tuner import onnx_backend

Run = Callable[[list[Any]], Sequence[Any]]
PASSED, REFUSED = "passes", "refused"


def _value(x: Any) -> Any:
    if isinstance(x, onnx.TensorProto):
        return onnx.numpy_helper.to_array(x)
    return list(map(_value, x)) if isinstance(x, list) else x if x is None else np.asarray(x)


def _ours(target: str | None, model: onnx.ModelProto) -> Run:
    return onnx_backend.prepare(model, target=target).run


def _theirs(model: onnx.ModelProto) -> Run:
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {each.name: x for each, x in zip(model.graph.input, inputs, strict=False)})


def outcome(case: Any, prepare: Callable[[onnx.ModelProto], Run], refusal: type[Exception]) -> str:
    try:
        run = prepare(case.model)
        pairs = [(_value([*outputs]), run(_value([*inputs]))) for inputs, outputs in case.data_sets]
    except refusal:
        return REFUSED
    for expected, found in pairs:
        try:
            Runner.assert_similar_outputs(expected, found, case.rtol, case.atol)
        except (AssertionError, TypeError):
            return _difference(expected, found)
    return PASSED


def _difference(expected: Sequence[Any], found: Sequence[Any]) -> str:
    try:
        pairs = zip(expected, found, strict=True)
        return f"off by {max(np.abs(np.subtract(a, b, dtype=float)).max() for a, b in pairs):.0e}"
    except (TypeError, ValueError):
        return "another shape or type"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target")
    ours = partial(_ours, parser.parse_args().target)
    onnxruntime.set_default_logger_severity(4)
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    rows = [[case.name, outcome(case, ours, tuner.TunerError), outcome(case, _theirs, Exception)] for case in cases]
    names, lines = ["tensor-tuner", f"ONNX Runtime {onnxruntime.__version__}"], []
    for name, column in zip(names, [*zip(*rows, strict=True)][1:], strict=True):
        passed, refused = column.count(PASSED), column.count(REFUSED)
        lines.append([name, *(f"{n:,}" for n in (passed, refused, len(column) - passed - refused))])
    table([f"Of {len(cases):,} in onnx {onnx.__version__}", "Passed", "Refused", "Outside the tolerance"], lines)
    table(["Test", *names], sorted(row for row in rows if row[1] not in (PASSED, REFUSED)))


if __name__ == "__main__":
    main()
