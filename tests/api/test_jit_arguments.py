"""What a jitted function takes and returns."""

import enum
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import tuner
from support import assert_same_bits
from tuner import ops

X = np.arange(6, dtype="float32").reshape(2, 3)
Pair = namedtuple("Pair", "left right")
Side = enum.IntEnum("Side", "LEFT RIGHT")


def test_a_negative_power_and_a_branch_are_pythons(target):
    jit = tuner.jit(target=target)
    assert_same_bits(jit(lambda x, bits: x * 2**-bits)(X, 3), X / 8)
    flipped = jit(lambda x, flip: x[::-1] if flip is True else x)
    for flip in (True, 1, False, None, 1.0):
        assert_same_bits(flipped(X, flip), X[::-1] if flip is True else X)


def test_other_values_reach_the_function_as_they_are_and_once():
    seen = []
    jitted = tuner.jit(lambda x, value: seen.append(value) or x)

    def values():
        plain = [
            1,
            True,
            2**70,
            "1",
            b"1",
            None,
            Side.LEFT,
            np.dtype("f4"),
            np.float32,
            abs,
            ...,
            range(2),
            {1},
            {True},
        ]
        return [*plain, (1, 2), (True, 2), Pair(1, 2), slice(1, 2), slice(True, 2), {1: 2}, {True: 2}, ["a", None]]

    with pytest.warns(UserWarning, match="as a float or a NumPy scalar"):
        list(map(jitted, [X] * 99, values() + values()))
    assert repr(seen) == repr(values())


def test_sizes_and_axes_are_tuples_of_integers():
    def shrink(x, size, *, axes, mode="nearest"):
        return ops.resize(x, size, axes=axes, mode=mode)

    jitted = tuner.jit(shrink)
    for size, named in ((4, 5), {"axes": (0, 1)}), ((4, 5), {"axes": (1, 0), "mode": "linear"}):
        assert_same_bits(jitted(X, size, **named), shrink(X, size, **named))


@pytest.mark.parametrize("kind", [float, np.float32, np.int16, np.bool_, lambda n: [n, 1, 2], lambda n: [[n], [0.5]]])
def test_floats_scalars_and_lists_of_numbers_are_inputs(kind):
    traces = []
    jitted = tuner.jit(lambda x, value: traces.append(1) or x + value * 2)
    for n in (0, 3):
        assert_same_bits(jitted(X, kind(n)), X + (np.array(kind(n)) if isinstance(kind(n), list) else kind(n)) * 2)
    assert traces == [1]


def test_a_tuple_of_floats_is_an_operand():
    def program(x, mean):
        return ops.maximum(x - mean, mean) * mean[0]

    jitted = tuner.jit(program)
    for mean in (0.1, 0.2, 0.3), (0.5, 1, 2.5):
        assert_same_bits(jitted(X, mean), program(X, mean))


def test_structures_go_in_and_out(target):
    def program(pair, layers, *, extra):
        assert (type(pair), type(layers), type(extra)) == (Pair, list, OrderedDict)
        y = pair.left + pair.right
        return {"y": Pair(y, y), "scaled": [layer * extra["gain"] for layer in layers], "rank": (y.ndim, None)}

    jitted = tuner.jit(program, target=target)
    for gain in (2.0, 3.0):
        given = Pair(X, np.int8([1, 2, 3])), [X[0], X.astype("int32")]
        result = jitted(*given, extra=OrderedDict(gain=gain))
        assert repr(result) == repr(program(*given, extra=OrderedDict(gain=gain)))
    assert result["y"].left is result["y"].right


def test_subclasses_keep_their_type_and_attributes():
    class Settings(dict):
        def __init__(self, gain):
            super().__init__(gain=gain)
            self.__dict__ = self

    result = tuner.jit(lambda settings: Settings(settings.gain + 1))(Settings(X))
    assert_same_bits(result.gain, X + 1)


def test_keywords_go_by_their_names():
    jitted = tuner.jit(lambda a, b: a - b)
    for result in (jitted(X, 2 * X), jitted(a=X, b=2 * X), jitted(b=2 * X, a=X), jitted(X, b=2 * X)):
        assert_same_bits(result, X - 2 * X)


def test_a_function_of_integers_alone():
    assert tuner.jit(lambda n: ops.arange(n) * n)(3).tolist() == [0, 3, 6]


def test_out_has_the_structure_of_the_result():
    jitted = tuner.jit(lambda x: {"same": [y := x + 1, y], "x": x})
    a, b, c = np.zeros((3, 2, 3), "float32")
    result = jitted(X, out={"x": c, "same": (a, b)})
    assert [*map(id, result["same"]), id(result["x"])] == [id(a), id(b), id(c)]
    assert_same_bits(np.stack([a, b, c]), np.stack([X + 1, X + 1, X]))
    for out, message in ({"x": c}, "dict with the keys"), ({"x": c, "same": a}, r"out\['same'\] must be a tuple of 2"):
        with pytest.raises(tuner.TunerError, match=message):
            jitted(X, out=out)


def test_a_parameter_called_out_is_the_functions():
    assert_same_bits(tuner.jit(lambda x, out=1: x[:out] * 2)(X, out=2), X * 2)

    def accumulate(x, out):
        out += x
        return out

    total = X.copy()
    assert tuner.jit(accumulate)(X, out=total) is total
    assert_same_bits(total, X + X)


def test_a_nested_call_writes_to_out():
    inner = tuner.jit(lambda pair, weights: (pair[1], pair[0] + weights * 2))

    def outer(x):
        a, b = x + 1, x + 2
        result = inner((a, b), [np.float32(1)] * 3, out=(a, b))
        assert result[0] is a
        return a, b

    assert repr(tuner.jit(outer)(X)) == repr(outer(X))


@pytest.mark.parametrize("out", [lambda x: X.copy(), lambda x: x.astype("int8")])
def test_a_nested_call_refuses_an_out_that_it_cannot_write(out):
    inner = tuner.jit(lambda x: x + 1)
    with pytest.raises(tuner.TunerError, match=r"out (must|is)"):
        tuner.jit(lambda x: inner(x, out=out(x)))(X)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("program", "argument", "compiles"),
    [
        (lambda x, n: x * n, 3, True),
        (lambda x, flip: x[::-1] if flip else -x, True, False),
        (lambda x, pair: {"y": x * pair[0] + pair[1]}, (X[0], 0.5), False),
    ],
)
def test_the_records_of_tune_serve_the_jitted_call(program, argument, compiles, db):
    tuner.tune(program, X, argument, trials=4, db=db, sampler="random")
    assert repr(tuner.jit(program, db=db, strict=True)(X, argument)) == repr(program(X, argument))
    if compiles:
        assert_same_bits(tuner.compile(program, X, argument, db=db, strict=True)(X, argument), program(X, argument))


def test_a_method_is_compiled_for_each_instance():
    class Layer:
        def __init__(self, gain):
            self.gain = gain

        @tuner.jit
        def forward(self, x):
            return x * self.gain

    for gain in range(3):  # each is dropped, so that the next could get its id
        assert_same_bits(Layer(gain).forward(X), X * gain)
    layer = Layer(np.float32([1, 2, 3]))
    layer.forward(X)
    layer.gain[0] = 7
    assert_same_bits(layer.forward(X, out=np.empty_like(X)), X * layer.gain)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tuner.jit(lambda x: x)(X, y=1), "unexpected keyword argument 'y'"),
        (lambda: tuner.jit(lambda x: None)(X), "returned None"),
        (lambda: tuner.jit(lambda x: [x, object()])(X), r"the result\[1\] is <object"),
        (lambda: tuner.jit(3), "jit takes a function, or a model"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tuner.TunerError, match=message):
        call()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_refused_since_it_multiplies_otherwise():
    with pytest.raises(TypeError, match=r"input 0 is an np\.matrix"):
        tuner.jit(lambda a: a * a)(np.matrix([[1.0, 2.0], [3.0, 4.0]]))
