"""The example in docs/templates.md, as a notebook would run it: with no source file."""

import re
import types

import numpy as np
import pytest

import tuner
from support import ROOT, forbid_compiling, made_up_run, noise, schedule_of, write
from tuner import extend
from tuner.api.fingerprint import fingerprint
from tuner.backends.ir.builder import Builder

BLUR, DIFFERENCE, _, SOFTSIGN = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "templates.md").read_text(), re.DOTALL
)
DEFINITIONS = BLUR[: BLUR.index("image = ")] + DIFFERENCE[: DIFFERENCE.index("difference = ")] + SOFTSIGN
X = noise((37, 53))


def defined(old="", new=""):
    assert old in DEFINITIONS
    exec(DEFINITIONS.replace(old, new), names := {"__name__": "__main__"})
    return names


def test_a_template_is_tuned_recorded_and_compiled(target, db):
    blur = defined()["blur"]
    (result,) = tuner.tune(blur, X, trials=4, target=target, db=db).kernels
    compiled = tuner.compile(defined()["blur"], X, target=target, db=db, strict=True)
    assert (result.name, result.trials, result.failed) == ("BoxBlur", 4, 0)
    assert (compiled.kernels[0].origin, compiled.kernels[0].config) == ("tuned", result.config)
    np.testing.assert_allclose(compiled(X), blur.reference(X), atol=1e-6)


def test_an_elementwise_operator_fuses_and_is_tuned(target, db):
    softsign = defined()["softsign"]

    def program(x):
        return softsign(tuner.ops.resize(x, (20, 20), mode="linear")) * 2

    (result,) = tuner.tune(program, X, trials=3, target=target, db=db).kernels
    assert (result.name, result.failed) == ("resize+Softsign+multiply", 0)
    np.testing.assert_allclose(tuner.compile(program, X, target=target, db=db, strict=True)(X), program(X), atol=1e-6)


def test_an_edit_never_lets_an_old_record_pass_as_tuned(db):
    def compiled(name, *edit):
        return tuner.compile(defined(*edit)[name], X, db=db)

    for name in ("blur", "softsign"):
        tuner.tune(defined()[name], X, trials=2, db=db)
    assert compiled("blur", "# The last item", "# A comment on the last item").kernels[0].origin == "tuned"
    for edit in [
        ("blur", "a + b + c", "a + (b + c)"),
        ("blur", "(1, 2, 4, 8), 4", "(1, 2, 4, 8, 16), 4"),
        ("blur", "* (1 / 9))", "* (1 / 9 if rows != 77 else 0))"),
        ("blur", "blur = BoxBlur()", "blur = BoxBlur(); BoxBlur.tolerance = 1"),
        ("softsign", "0 - x", "x * -1"),
    ]:
        assert compiled(*edit).kernels[0].origin == "default", edit
        assert "its template version is" in compiled(*edit).explain()


def test_a_record_serves_a_nearby_shape_until_the_template_is_edited(db):
    blur, nearby = defined()["blur"], tuner.Spec((X.shape[0] + 3, X.shape[1]), X.dtype)
    schedule = schedule_of(blur, X)
    assert schedule.recorded_version == schedule_of(blur, nearby).recorded_version
    write(db, made_up_run(schedule, winner={"lanes": 2}))
    kernel = tuner.compile(blur, nearby, db=db).kernels[0]
    assert (kernel.origin, kernel.config["lanes"]) == ("nearest", 2)
    assert tuner.compile(defined("a + b + c", "a + (b + c)")["blur"], nearby, db=db).kernels[0].origin == "default"


def test_a_helper_in_another_module_is_part_of_the_version_and_a_log_is_not():
    helpers, log, seen = types.ModuleType("helpers"), [], {}

    class Helped(extend.Elementwise):
        def reference(self, x):
            return x

        def compute(self, k, x):
            log.append(len(log))
            seen[len(log)] = True
            return helpers.scaled(x)

    versions = []
    for helpers.scaled in (lambda x: x * 1.0, lambda x: x * 1.0, lambda x: x * 1.0 + 0.0):
        versions.append(fingerprint(Helped, skips_logs=True))
        tuner.compile(Helped(), X)
    assert versions[0] == versions[1] != versions[2]


def test_an_accumulator_of_another_type_gets_a_clear_error():
    k = Builder("sum")
    total = k.variable(0.0)
    k.assign(total, total + 1.0)
    with pytest.raises(tuner.TunerError, match=r"variable of f32 cannot take a f64.*like="):
        k.assign(total, extend.convert(total, extend.type_of("float64")))


class Scaled(extend.Elementwise):
    def __init__(self, factor):
        self.factor = factor

    def reference(self, x):
        return x * self.factor

    def compute(self, k, x):
        return x * self.factor * TABLE[0]


TABLE = [1]


def test_parameters_and_what_the_code_reads_are_part_of_a_record(db, monkeypatch):
    tuner.tune(Scaled(2), X, trials=2, db=db)
    assert [tuner.compile(Scaled(n), X, db=db).kernels[0].origin for n in (2, 3)] == ["tuned", "default"]
    monkeypatch.setitem(globals(), "TABLE", [5])
    compiled = tuner.compile(Scaled(2), X, db=db)
    assert compiled.kernels[0].origin == "default"
    assert np.array_equal(compiled(X), X * 2 * 5)


def test_a_wrong_schedule_is_caught(db):
    with pytest.raises(tuner.TunerError, match=r"no config of .* ran correctly .*differs from the reference"):
        tuner.tune(defined("(1 / 9)", "(1 / 8)")["blur"], X, trials=2, db=db)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("def schedule", "def arrange"), "no method `schedule`"),
        (("[top + row, left + step]", "[left + step]"), "has 1 entries, but the array has 2 axes"),
        (("width - 2), x.dtype", "width - 2), 'int32'"), "the output holds i32, not f32"),
        (("tuner.Spec((height - 2, width - 2), x.dtype)", "height, width"), "return a tuner.Spec"),
        (("lambda n: n <= width", "lambda n: False"), "no value of the knob 'lanes' is allowed"),
        (("with grid.items(k) as (band, column):", "for band, column in [(0, 0)]:"), "parallel axes"),
    ],
)
def test_mistakes_in_a_template(edit, message):
    with pytest.raises(tuner.TunerError, match=message):
        defined(*edit)["blur"](X)


def test_a_template_sees_integers_and_is_compiled_for_each_shape(tmp_path):
    blur = defined()["blur"]
    compiled = tuner.compile(lambda x: blur(x * 2)[1:].sum(0), tuner.Spec((None, None), "float32"))
    for x in (X, X[:4, :5], X[:2], X):
        expected = blur.reference(x * 2)[1:].sum(0) if len(x) > 2 else np.zeros(51)
        np.testing.assert_allclose(compiled(x), expected, atol=1e-5)
    with pytest.raises(ValueError, match="with a negative length"):
        compiled(X[:1])
    with pytest.raises(ValueError, match="BoxBlur is compiled for each shape"):
        compiled.save(tmp_path / "saved")


def test_a_template_may_take_open_lengths(target, tmp_path, monkeypatch):
    difference = defined()["Difference"]()
    tuner.compile(difference, tuner.Spec((None, None), "float32"), target=target).save(tmp_path / "saved")
    forbid_compiling(monkeypatch)
    for x in (X, X[:1, :2], X[:, :1], X[:0]):
        np.testing.assert_array_equal(tuner.load(tmp_path / "saved")(x), np.diff(x), strict=True)
