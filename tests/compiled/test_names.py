"""`Compiled.inputs`, `.outputs` and `.run`."""

import pickle

import numpy as np
import onnx.parser
import pytest

import tuner
from support import assert_same_bits, noise
from tuner import Spec, ops

MODEL = """<ir_version: 9, opset_import: ["" : 18]>
g (float[2, 3] scores, bool[3] mask) => (float[2, 3] kept, int64[2, ?] found) {
    negated = Neg(scores)  kept = Where(mask, scores, negated)  found = NonZero(scores) }"""
SCORES, MASK = noise((2, 3)), np.array([True, False, True])


def test_a_model_keeps_its_names_when_it_is_saved_or_pickled(target, tmp_path):
    compiled = tuner.compile(onnx.parser.parse_model(MODEL), target=target)
    compiled.save(tmp_path / "saved")
    for each in (compiled, tuner.load(tmp_path / "saved"), pickle.loads(pickle.dumps(compiled))):
        assert list(each.inputs.items()) == [("scores", Spec((2, 3), "float32")), ("mask", Spec((3,), bool))]
        assert list(each.outputs.items()) == [
            ("kept", Spec((2, 3), "float32")),
            ("found", Spec((2, tuner.Dim("count", max=6)), "int64")),
        ]
        results = each.run({"mask": MASK, "scores": SCORES})
        assert list(results) == ["kept", "found"]
        assert_same_bits(results["kept"], np.where(MASK, SCORES, -SCORES))
        assert_same_bits(results["found"], np.argwhere(SCORES).T)


def test_a_function_has_the_names_of_its_parameters(tmp_path):
    compiled = tuner.compile(lambda x, *others: ops.where(others[0], x, 0), SCORES, MASK)
    compiled.save(tmp_path / "saved")
    for each in (compiled, tuner.load(tmp_path / "saved")):
        assert (list(each.inputs), list(each.outputs)) == (["x", "input 1"], ["output 0"])
        assert_same_bits(each.run({"x": SCORES, "input 1": MASK})["output 0"], np.where(MASK, SCORES, 0))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"scores": SCORES}, r"feed lacks 'mask'; pass a dict with the keys \['scores', 'mask'\]"),
        ({"scores": SCORES, "masks": MASK}, "lacks 'mask' and has 'masks', which is no input"),
        ([SCORES, MASK], "feed is a list"),
        ({"scores": SCORES, "mask": MASK[:2]}, r"mask has shape \(2,\)"),
    ],
)
def test_a_bad_feed_is_refused_by_name(feed, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.compile(onnx.parser.parse_model(MODEL)).run(feed)
