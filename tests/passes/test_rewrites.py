"""Attention, normalisations and sibling products, found in the nodes that spell them out."""

import numpy as np
import pytest

import tuner
from support import assert_same_bits, lowered, noise, opened_and_saved
from tuner import ops
from tuner.measure.answers import check_for
from tuner.templates.registry import schedule_for

Q, K, V = noise((2, 4, 19, 8)) * 2, noise((2, 4, 33, 8), seed=1) * 2, noise((2, 4, 33, 6), seed=2)
KEEPS = np.tri(19, 33, 5, bool)
KEEPS[3] = False


def anchors(program, inputs, **choices):
    steps = lowered(program, inputs, **choices).steps
    return [each.nodes[each.anchor].op.name for each, *_ in steps if each.anchor is not None]


def softmax(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def scores(q, k):
    return q @ k.transpose(0, 1, 3, 2)


def zeroing_nan(xp, weights):
    return xp.where(weights != weights, 0, weights)


def grouped(xp, x):
    return xp.broadcast_to(x[:, :2, None], (2, 2, 2, *x.shape[2:])).reshape(2, 4, *x.shape[2:])


BIAS = np.where(KEEPS, 0, -np.inf).astype("float32")
FORMS = {
    "scaled": lambda xp, soft, q, k, v: soft(scores(q, k) / 3) @ v,
    "masked rows are NaN": lambda xp, soft, q, k, v: soft(scores(q, k) + BIAS) @ v,
    "NaN becomes 0": lambda xp, soft, q, k, v: zeroing_nan(xp, soft(scores(q, k) + BIAS)) @ v,
    "a mask of rows": lambda xp, soft, q, k, v: xp.where(~KEEPS[:, :1], 0, soft(scores(q, k) + BIAS)) @ v,
    "the lowest number": lambda xp, soft, q, k, v: soft(xp.where(KEEPS, scores(q, k), np.finfo("f").min)) @ v,
    "capped": lambda xp, soft, q, k, v: soft(xp.tanh(scores(q, k) / 5) * 5) @ v,
    "grouped": lambda xp, soft, q, k, v: soft(scores(q, grouped(xp, k))) @ grouped(xp, v),
    "cached": lambda xp, soft, q, k, v: soft(scores(q, xp.concatenate([K, k], 2))) @ xp.concatenate([V, v], 2),
    "flat heads": lambda xp, soft, q, k, v: (
        soft((scores(q, k) + K[:, :1, None, :, 0]).reshape(8, 19, 33)) @ v.reshape(8, 33, 6)
    ),
    "shared keys": lambda xp, soft, q, k, v: soft(q @ k[0, 0].T) @ v[0, 0],
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_attention(form, target):
    def program(q, k, v):
        return FORMS[form](ops, ops.softmax, q, k, v)

    assert anchors(program, [Q, K, V]) == ["attention"]
    expected = FORMS[form](np, softmax, *(x.astype("float64") for x in (Q, K, V)))
    np.testing.assert_allclose(tuner.compile(program, Q, K, V, target=target)(Q, K, V), expected, atol=3e-6)


def attention(q, k, v):
    causal = ops.arange(k.shape[2]) <= ops.arange(q.shape[2])[:, None] + (k.shape[2] - q.shape[2])
    return ops.softmax(ops.where(causal, scores(q, k), -np.inf)) @ v


@pytest.mark.parametrize("typical", [None, 1])
def test_a_saved_program_takes_a_prompt_and_single_tokens(typical, target, tmp_path):
    specs = (tuner.Spec((1, 2, n, 16), "float32") for n in (tuner.Dim("new", typical=typical), "total", "total"))
    tuner.compile(attention, *specs, target=target).save(tmp_path / "saved")
    loaded = tuner.load(tmp_path / "saved")
    for new, total in ((1, 1), (1, 301), (3, 7), (5, 20), (400, 400), (0, 4)):
        q, k, v = (noise((1, 2, n, 16), seed=seed) * 2 for seed, n in enumerate((new, total, total)))
        masked = np.where(np.tri(new, total, total - new, bool), scores(q.astype("float64"), k), -np.inf)
        np.testing.assert_allclose(loaded(q, k, v), softmax(masked) @ v, atol=1e-5)


@pytest.mark.parametrize("fill", [-np.inf, -1e9, 0.5])
def test_attention_whose_masks_hide_whole_blocks(fill, target):
    """A band hides the first keys from late queries, and the last from early ones. A finite fill still has weight."""

    def program(q, k, v, bias, keeps, hides):
        return ops.softmax(ops.where(hides, fill, ops.where(keeps, scores(q, k) + bias, fill))) @ v

    q, k, v = (noise((1, 2, 333, 8), seed=seed) * 2 for seed in range(3))
    inputs = [q, k, v, noise((333, 333)), np.tri(333, dtype=bool), np.tri(333, k=-70, dtype=bool)]
    assert anchors(program, inputs) == ["attention"]
    masked = np.where(inputs[4] & ~inputs[5], scores(q.astype("float64"), k) + inputs[3], fill)
    np.testing.assert_allclose(tuner.compile(program, *inputs, target=target)(*inputs), softmax(masked) @ v, atol=1e-5)


def test_attention_without_keys_gives_zeros():
    specs = (tuner.Spec((1, 2, n, 8), "float32") for n in (9, "total", "total"))
    compiled = tuner.compile(lambda q, k, v: ops.softmax(scores(q, k)) @ v, *specs)
    assert not compiled(Q[:1, :2, :9].copy(), *[np.zeros((1, 2, 0, 8), "float32")] * 2).any()


def test_the_memory_of_attention_does_not_grow_with_the_scores():
    def held(length):
        (kernel,) = tuner.compile(attention, *[tuner.Spec((1, 2, length, 16), "float32")] * 3).kernels
        scratch = sum(nbytes for launch in kernel.plan.launches for nbytes, _ in launch.signature.scratch)
        return scratch + sum(slot.nbytes for slot in kernel.plan.temporaries)

    assert held(100_000) == held(4000) < 1 << 20


def test_weights_that_are_read_again_stay_as_they_are():
    def program(q, k, v):
        weights = ops.softmax(scores(q, k))
        return weights @ v, weights

    assert anchors(program, [Q, K, V]) == ["matmul", "normalise", "matmul"]


def test_the_bounds_of_attention_catch_a_lost_key():
    inputs = [noise((1, 1, n, 64), seed=seed) for seed, n in enumerate((100, 1500, 1500))]
    (step,) = lowered(lambda q, k, v: ops.softmax(scores(q, k)) @ v, inputs).steps
    schedule = schedule_for(step.workload, tuner.compile(abs, Q).kernels[0].backend.device)
    check, (q, k, v) = check_for(schedule.default_algorithm, inputs), inputs
    assert check.fault(lambda *_, **__: [softmax(scores(q, k)) @ v]) == ""
    assert check.fault(lambda *_, **__: [softmax(scores(q, k[:, :, 1:])) @ v[:, :, 1:]]) != ""


NORMALISATIONS = {
    "divided": (lambda c: c / ops.sqrt((c**2).mean(-1, keepdims=True) + 1e-3), True),
    "multiplied": (lambda c: (1 / ops.sqrt(1e-3 + (c * c).mean(-1, keepdims=True))) * c, True),
    "other axes": (lambda c: c / ops.sqrt((c**2).mean(-2, keepdims=True) + 1e-3), False),
    "unbiased": (lambda c: c / ops.sqrt((c**2).sum(-1, keepdims=True) / 7 + 1e-3), False),
    "fourth powers": (lambda c: c / ops.sqrt((c**4).mean(-1, keepdims=True) + 1e-3), False),
}


@pytest.mark.parametrize("form", NORMALISATIONS)
def test_normalisations(form):
    scale, is_one = NORMALISATIONS[form]

    def program(x):
        return scale(x - ops.mean(x, -1, keepdims=True))

    assert (anchors(program, [Q]) == ["normalise"]) == is_one
    np.testing.assert_allclose(tuner.compile(program, Q)(Q), program(Q.astype("float64")), atol=1e-5)


@pytest.mark.parametrize("biased", [(), (0, 2), (0, 1, 2)])
def test_sibling_products_are_merged(biased, target, tmp_path):
    weights = [(noise((8, n), seed=n) * 8).round() for n in (16, 6, 22)]  # whole numbers sum exactly in any order

    def program(x):
        products = (x @ w + w[0] if n in biased else x @ w for n, w in enumerate(weights))
        return tuple(y.transpose(0, 2, 1, 3) for y in products)

    x = (Q * 4).round()
    assert anchors(program, [x]) == ["matmul"]
    assert anchors(program, [x], siblings=False) == ["matmul"] * 3
    for found, expected in zip(opened_and_saved(program, [x], target, tmp_path, [8])(x), program(x), strict=True):
        assert_same_bits(found + 0, expected + 0)


ROOT_2, TANH_SCALE = 2**0.5, (2 / np.pi) ** 0.5
GELUS = {
    "halved last": (lambda x: x * (ops.erf(x / ROOT_2) + 1) * 0.5, True),
    "halved first": (lambda x: 0.5 * x * (1 + ops.erf(x * (1 / ROOT_2))), True),
    "halved gate": (lambda x: x * ((ops.erf(x / ROOT_2) + 1) / 2), True),
    "cubed": (lambda x: 0.5 * x * (1 + ops.tanh(TANH_SCALE * (x + 0.044715 * x**3))), True),
    "nested": (lambda x: 0.5 * x * (1 + ops.tanh(x * TANH_SCALE * (1 + 0.044715 * x * x))), True),
    "other scale": (lambda x: x * (ops.erf(x / 1.414) + 1) * 0.5, False),
    "other factor": (lambda x: abs(x) * (ops.erf(x / ROOT_2) + 1) * 0.5, False),
    "not halved": (lambda x: x * (ops.erf(x / ROOT_2) + 1), False),
}


@pytest.mark.parametrize("form", GELUS)
def test_gelu_is_recognised_and_keeps_its_bound(form, target):
    program, is_gelu = GELUS[form]
    x = np.concatenate([np.linspace(-7, 7, 200_001), [1e-20, -1e9, 1e9, np.inf, -np.inf, np.nan]]).astype("float32")
    compiled = tuner.compile(program, x, target=target)
    assert (compiled.kernels[0].name == "gelu") == (is_gelu and compiled.kernels[0].backend.device.has_fma)
    with np.errstate(invalid="ignore"):
        found, exact = compiled(x), program(x.astype("float64"))
    assert (abs(found[:-3] - exact[:-3]) <= 7 * 2.0**-24 * abs(x[:-3])).all()
    np.testing.assert_equal(found[-5:], exact[-5:].astype("float32"))


def test_silu_keeps_the_bound_of_a_sigmoid(target):
    x = np.concatenate([np.linspace(-80, 80, 200_001), [-110, np.inf, np.nan]]).astype("float32")
    found = tuner.compile(lambda x: x * ops.sigmoid(x), x, target=target)(x)
    np.testing.assert_allclose(found, x / (1 + np.exp(-x.astype("float64"))), rtol=3.5 * 2.0**-23, atol=1e-44)


def test_an_activation_after_a_reshape_stays_with_its_layer():
    up, down = noise((8, 32)), noise((32, 8))

    def program(x):
        hidden = GELUS["cubed"][0]((x.reshape(-1, 8) @ up).reshape(*x.shape[:-1], 32))
        return hidden.reshape(-1, 32) @ down

    compiled = tuner.compile(program, tuner.Spec((2, "tokens", 8), "float32"))
    assert [bool({"gelu", "tanh"} & {*kernel.name.split("+")}) for kernel in compiled.kernels] == [True, False]
    x = noise((2, 5, 8))
    np.testing.assert_allclose(compiled(x), program(x.astype("float64")), atol=1e-4)


def inverted_residual(x, shares=False):
    wide = ops.relu(ops.conv(x, (noise((64, 8, 1, 1)) * 2).round()))
    wide = ops.relu(ops.conv(wide, (noise((64, 1, 3, 3)) * 2).round(), group=64, pads=1, strides=2))
    narrow = ops.conv(wide, (noise((8, 64, 1, 1)) * 2).round())
    return (narrow, wide) if shares else narrow


def test_a_depthwise_convolution_of_a_large_image_fuses_into_the_next(target, tmp_path):
    large, small = tuner.Spec((1, 8, 500, 500), "float32"), tuner.Spec((1, 8, 7, 7), "float32")
    assert [len(anchors(inverted_residual, [x])) for x in (large, small)] == [2, 3]
    assert len(anchors(lambda x: inverted_residual(x, True), [large])) == 3
    image = tuner.Spec((1, 8, tuner.Dim("h", typical=500), tuner.Dim("w", typical=500)), "float32")
    tuner.compile(inverted_residual, image, target=target).save(tmp_path / "saved")
    for shape in [(1, 1), (2, 9), (37, 20)]:
        x = (noise((1, 8, *shape)) * 2).round()  # whole numbers sum exactly in any order
        assert_same_bits(tuner.load(tmp_path / "saved")(x) + 0, inverted_residual(x) + 0)


def test_a_large_causal_mask_with_two_readers_is_not_stored():
    def program(q, k, v):
        rows = ops.arange(q.shape[-2])
        mask = ops.where(rows[:, None] < rows, np.float32(-np.inf), np.float32(0))
        return ops.where(mask.max(-1, keepdims=True) == -np.inf, 0, ops.softmax(scores(q, k) + mask)) @ v

    steps = lowered(program, [tuner.Spec((1, 1, 4096, 8), "float32")] * 3).steps
    assert max(output.nbytes for step in steps for output in step.workload.outputs) == 4096 * 8 * 4


def test_attention_takes_a_mask_of_integers(target):
    def program(q, k, v, keeps):
        return ops.softmax(ops.where(keeps, scores(q, k), -1e9)) @ v

    inputs = [Q, K, V, KEEPS * np.int64(1 << 40)]
    assert anchors(program, inputs) == ["attention"]
    np.testing.assert_allclose(tuner.compile(program, *inputs, target=target)(*inputs), program(*inputs), atol=1e-5)
