import numpy as np
import pytest
from scipy import stats

import tuner
from one_node import parsed, run_node
from support import FLOATS, assert_same_bits
from tuner import ops
from tuner.ops.random import random_bits


def test_the_generators_published_answers(target):
    """Random123's known answers for Threefry-2x32-20, with the low word second here."""
    counters, keys = np.array([[0, 2**64 - 1, 0x85A308D3243F6A88], [0, 2**64 - 1, 0x0370734413198A2E]], "uint64")
    found = tuner.compile(random_bits, counters, keys, target=target)(counters, keys)
    assert found.tolist() == [0x99BA4EFE6B200159, 0xBB002BE71CB996FC, 0x483DF7A0C4923A9C]


@pytest.mark.parametrize("dtype", FLOATS)
def test_distributions(dtype):
    uniform, normal = (
        ops.random_uniform(50_000, -2, 6, seed=3, dtype=dtype),
        ops.random_normal(50_000, 1, 3, seed=3, dtype=dtype),
    )
    assert uniform.dtype == normal.dtype == dtype
    assert -2 <= uniform.min() < uniform.max() < 6
    assert stats.kstest(uniform.astype(float), stats.uniform(-2, 8).cdf).pvalue > 0.001
    assert stats.kstest(normal.astype(float), stats.norm(1, 3).cdf).pvalue > 0.001


def test_a_seed_gives_the_same_numbers_at_any_size_on_any_target(target):
    def program(x, seed):
        return x + ops.random_normal(x.shape, seed=seed)

    compiled = tuner.compile(program, tuner.Spec(("n",), "float32"), np.int64(0), target=target)
    expected = ops.random_normal((40, 50), seed=-7).ravel()
    for n in (3, 2000):
        assert_same_bits(compiled(np.zeros(n, "float32"), -7), expected[:n])
    assert abs(np.corrcoef(compiled(np.zeros(2000, "float32"), -6), expected)[0, 1]) < 0.1


def test_each_node_and_each_iteration_draws_its_own_numbers():
    model = parsed("""g (float[500] x) => (float[] a, float[] b, float[] c, float[] d, float[] rows) <int64 n = {3}> {
        a = RandomUniformLike(x)  b = RandomUniformLike(x)
        c = RandomNormal <shape = [500], seed = 2.5> ()  d = RandomNormalLike <seed = 2.5> (x)
        rows = Loop(n, ) <body = step (int64 i, bool going) => (bool more, float[] row) {
            more = Identity(going)  row = RandomUniform <shape = [500], seed = 1.0> ()
        }>
    }""")
    a, b, c, d, rows = tuner.compile(model)(np.zeros(500, "float32"))
    assert_same_bits(c, d)
    assert abs(np.corrcoef([a, b, c, *rows]) - np.eye(6)).max() < 0.2


def test_bernoulli_and_multinomial_follow_their_probabilities():
    chances = np.float32([0, 0.1, 0.9, 1])
    np.testing.assert_allclose(run_node("Bernoulli", np.tile(chances, (5000, 1)), seed=1.0).mean(0), chances, atol=0.02)
    with np.errstate(divide="ignore"):
        picks = run_node("Multinomial", np.log(chances)[None], sample_size=5000)
    assert picks.dtype == np.int32
    np.testing.assert_allclose(np.bincount(picks[0]) / 5000, chances / 2, atol=0.02)
