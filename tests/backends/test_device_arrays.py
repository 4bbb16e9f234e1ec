import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest

import tuner
from families import FAMILIES
from support import assert_same_bits, noise, run_python
from tuner import ops
from tuner.backends.opencl.devices import choose_device


@pytest.fixture(params=["in order", "out of order"])
def queue(opencl, request):
    device, unordered = choose_device(None), cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    wanted = unordered & device.queue_properties if request.param == "out of order" else 0
    return cl.CommandQueue(cl.Context([device]), properties=wanted)


def two_kernels(x):
    large = ops.resize(x, (40, 50), mode="linear")
    return ops.resize(large, (13, 31), mode="cubic") + 1, large


@pytest.mark.parametrize("name", ["where", "take", "camera", "argwhere", "scatter"])
def test_results_stay_on_the_callers_queue(queue, name):
    program, inputs = FAMILIES[name]
    compiled = tuner.compile(program, *inputs, target="opencl")
    result = compiled(*(cla.to_device(queue, x) for x in inputs))
    assert result.queue is queue
    assert_same_bits(result.get(), compiled(*inputs))


def test_a_call_neither_waits_nor_copies(queue, monkeypatch):
    x = noise((21, 33))
    compiled, there = tuner.compile(two_kernels, x, target="opencl"), cla.to_device(queue, x)
    expected, gate = compiled(x), cl.UserEvent(queue.context)
    there.events.append(gate)
    with monkeypatch.context() as patch:
        patch.delattr(cl, "enqueue_copy")
        results = compiled(there)
    assert results[0].events[0].command_execution_status != cl.command_execution_status.COMPLETE
    gate.set_status(cl.command_execution_status.COMPLETE)
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result.get(), wanted)


def test_many_calls_in_flight_keep_their_temporaries_apart(queue):
    inputs = [noise((21, 33), seed=seed) for seed in range(20)]
    compiled = tuner.compile(lambda x: two_kernels(x)[0], inputs[0], target="opencl")
    results = [compiled(there) for there in [cla.to_device(queue, x) for x in inputs]]
    for x, result in zip(inputs, results, strict=True):
        assert_same_bits(result.get(), compiled(x))


@pytest.mark.parametrize("start", [0, 3, 1024])
def test_slices_as_input_and_as_out(queue, start):
    whole, pool = noise((4000,)), cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    there = cla.to_device(queue, whole, pool)
    reverse = tuner.compile(lambda x: x[::-1] * 2, whole[:500], target="opencl")
    for first in (2048 + start, start + 100):  # apart from the input, then overlapping it
        out = there[first : first + 500]
        assert reverse(there[start : start + 500], out=out) is out
        whole[first : first + 500] = whole[start : start + 500][::-1] * 2
        queue.finish()
        assert_same_bits(there.get(), whole)


def test_host_and_device_arrays_mix(queue):
    x, y = noise((9, 9)), noise((9, 9), seed=1)
    there = cla.to_device(queue, x)
    assert_same_bits(tuner.jit(target="opencl")(ops.maximum)(there, y).get(), np.maximum(x, y))
    choose = tuner.compile(ops.where, x > 0, x, y, target="opencl")
    assert_same_bits(choose(there > 0, there, y, out=np.empty_like(x)), np.where(x > 0, x, y))


def test_an_index_out_of_range_still_raises(queue):
    take = tuner.compile(ops.take, noise((9,)), np.array([1]), target="opencl")
    with pytest.raises(IndexError, match="12"):
        take(cla.to_device(queue, noise((9,))), cla.to_device(queue, np.array([12])))


def test_unusable_arrays_are_explained(queue):
    x = noise((8, 8))
    add, there = tuner.compile(ops.add, x, x, target="opencl"), cla.to_device(queue, x)
    with pytest.raises(ValueError, match="not contiguous"):
        add(there.T, there)
    with pytest.raises(ValueError, match="different contexts"):
        add(there, cla.to_device(cl.CommandQueue(cl.Context([queue.device])), x))
    with pytest.raises(ValueError, match="shape"):
        add(there[:4], there)
    with pytest.raises(TypeError, match="opencl"):
        tuner.compile(ops.add, x, x)(there, there)


def test_a_second_process_builds_from_the_cached_binary(opencl, tmp_path):
    code = """
        import numpy as np, tuner
        from tuner.backends.opencl.queues import Queue
        build, origins = Queue._program, []
        Queue._program = lambda self, *origin: origins.append(type(origin[0]).__name__) or build(self, *origin)
        x = np.arange(9, dtype="int32")
        print(tuner.compile(lambda x: x * 3, x, target="opencl")(x).sum(), "str" in origins)
    """
    assert [run_python(code, TUNER_CACHE=tmp_path) for _ in range(2)] == ["108 True", "108 False"]
