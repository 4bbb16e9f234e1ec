import json
import math
import random

import pytest

import tuner
from support import schedule_of
from tuner import Spec, ops
from tuner.templates.registry import workload_from_json


def kernel(shape, target="cpu", sizes=(256, 256), **options):
    options = {"axes": (2, 3), "mode": "linear", **options}
    return tuner.compile(lambda x: ops.resize(x, sizes, **options), Spec(shape, "float32"), target=target).kernels[0]


def test_spaces_hold_hundreds_of_valid_configs(target):
    masks = [Spec((2048, 2048), dtype) for dtype in ("bool", "float32", "float32")]
    where = tuner.compile(ops.where, *masks, target=target, threads=2).kernels[0]
    for space in (kernel((1, 64, 128, 128), target).space, where.space):
        configs = {json.dumps(space.sample(seed)) for seed in range(1000)}
        assert 200 < len(configs) <= space.size
        assert all(json.loads(config) in space for config in configs)
        assert space.sample(5) == space.sample(5)


def test_mutating_and_fitting_give_valid_configs(target):
    large, small = kernel((1, 64, 128, 128), target).space, kernel((1, 1, 3, 2), target, (2, 5)).space
    rng = random.Random(0)
    for seed in range(50):
        config = large.sample(seed)
        assert large.draw(rng, config, 2)[0] in large
        assert large.fit(config) == config
        assert small.fit(config) in small


@pytest.mark.parametrize("change", [{"lanes": 3}, {"lanes": "8"}, {"ring": 1}, {"colour": 1}, {"horizontal": "none"}])
def test_a_config_outside_the_space_is_refused(change):
    space = kernel((1, 2, 32, 32)).space
    with pytest.raises(ValueError, match="config"):
        space.read(space.default | change)


def test_equal_workloads_have_one_key():
    plain = kernel((1, 2, 8, 8), sizes=(16, 4)).workload
    respelt = kernel((1, 2, 8, 8), sizes=[4, 16], axes=[-1, -2], nearest_mode="ceil", antialias=0).workload
    other = kernel((1, 2, 9, 8), sizes=(16, 5)).workload
    assert plain.key == respelt.key != other.key
    assert plain.structure == other.structure != kernel((1, 2, 8, 8), mode="cubic").workload.structure
    assert workload_from_json(json.loads(json.dumps(plain.to_json()))).key == plain.key


def test_a_space_of_millions_is_sampled_and_mutated(target):
    inputs = Spec((1, 256, 56, 56), "float32"), Spec((512, 256, 3, 3), "float32")
    space, rng = schedule_of(ops.conv, *inputs, target=target, threads=2).space, random.Random(0)
    configs = [space.sample(seed) for seed in range(300)]
    assert math.log10(space.size) > (8 if target != "opencl" else 5)
    assert len({str(config) for config in configs}) > 280
    assert all(space.draw(rng, config, 2)[0] in space for config in configs)
