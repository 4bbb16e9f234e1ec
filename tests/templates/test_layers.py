"""Every config of a contraction, a pooling or a reduction is right, in any layout."""

import math
import os
import random

import pytest

import layers
from support import check_config, schedule_of
from tuner import Spec, ops
from tuner.backends.cpu.host import host_cpu

DRAWS = [layers.draw_matmul, layers.draw_conv, layers.draw_pool, layers.draw_reduction]


def seeds(count):
    effort = os.environ.get("TUNER_TEST_EFFORT")
    return random.sample(range(1 << 30), int(count * float(effort))) if effort else range(count)


@pytest.mark.parametrize("draw", DRAWS)
def test_sampled_configs(draw, target):
    for seed in seeds(60 if target == "cpu" else 10):
        check_config(*layers.random_layer(draw, seed), target, seed * bool(seed % 4))


@pytest.mark.skipif(host_cpu().is_arm, reason="it has one instruction set")
@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize("draw", DRAWS)
def test_narrower_vectors(draw, level):
    for seed in seeds(12):
        check_config(*layers.random_layer(draw, seed + 100), f"cpu:{level}", seed)


def test_a_space_of_millions_is_sampled_and_mutated(target):
    inputs = Spec((1, 256, 56, 56), "float32"), Spec((512, 256, 3, 3), "float32")
    space, rng = schedule_of(ops.conv, *inputs, target=target, threads=2).space, random.Random(0)
    configs = [space.sample(seed) for seed in range(300)]
    assert math.log10(space.size) > (8 if target == "cpu" else 5)
    assert len({str(config) for config in configs}) > 280
    assert all(space.draw(rng, config, 2)[0] in space for config in configs)
