import gc

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest

import tuner
from families import FAMILIES
from support import assert_same_bits, eventually, noise, run_python
from tuner import ops
from tuner.backends.opencl.devices import choose_device
from tuner.backends.opencl.queues import Queue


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


def carve(queue, arena, start, length, skip=0):
    """A float32 array in a sub-buffer of its own, which begins `skip` elements before it."""
    data = arena.base_data.get_sub_region(4 * (start - skip), 4 * (length + skip))
    return cla.Array(queue, (length,), "float32", data=data, offset=4 * skip)


@pytest.mark.parametrize(("start", "skip"), [(4096, 0), (1024, 0), (1280, 0), (4099, 3), (4352, 256), (1027, 3)])
def test_sub_buffers_of_one_arena(queue, start, skip):
    whole, free = noise((16384,)), iter(range(8192, 16384, 1024))
    arena = cla.to_device(queue, whole)
    x, out = carve(queue, arena, 1024, 500), carve(queue, arena, start, 500, skip)
    x.allocator = lambda nbytes: arena.base_data.get_sub_region(4 * next(free), nbytes)
    assert tuner.compile(lambda x: x[::-1] * 2, x, target="opencl")(x, out=out) is out
    whole[start : start + 500] = whole[1024:1524][::-1] * 2
    queue.finish()
    assert_same_bits(arena.get()[:8192], whole[:8192])


def test_outs_in_one_arena_overlap_only_where_their_bytes_do(queue):
    arena, x = cla.zeros(queue, 4096, "float32"), noise((500,))
    both = tuner.compile(lambda x: (x + 1, x * 2), x, target="opencl")
    arena.finish()
    first, second = both(x, out=(arena[:500], carve(queue, arena, 1024, 500)))
    assert_same_bits(first.get(), x + 1)
    assert_same_bits(second.get(), x * 2)
    with pytest.raises(ValueError, match="two arrays of out overlap"):
        both(x, out=(arena[1500:2000], carve(queue, arena, 1024, 500)))


def test_a_call_runs_on_its_inputs_queue(queue):
    x, other = cla.to_device(queue, noise((99,))), cl.CommandQueue(queue.context)
    out = cla.empty(other, 99, "float32")
    tuner.compile(ops.negative, x, target="opencl")(x, out=out)
    assert out.queue is other
    assert [event.command_queue for event in out.events] == [queue]
    assert_same_bits(out.get(), -x.get())


@pytest.mark.parametrize("late", [0, 1, 2], ids=["first input", "second input", "out"])
def test_a_call_keeps_its_place_in_every_arrays_queue(opencl, late):
    """The copies around it leave no event on the arrays, so only the queues can order them."""
    context = cl.Context([choose_device(None)])
    queues, start = [cl.CommandQueue(context) for _ in range(3)], np.ones(99, "float32")
    arrays = [cla.to_device(queue, start) for queue in queues]
    fives, nines, seen = (cla.to_device(queues[0], start * n) for n in (5, 9, 0))
    add, gate = tuner.compile(ops.add, start, start, target=opencl), cl.UserEvent(context)
    add(*arrays[:2]).finish()
    cl.enqueue_copy(queues[late], arrays[late].data, fives.data, wait_for=[gate])
    add(*arrays[:2], out=arrays[2])
    cl.enqueue_copy(queues[2], seen.data, arrays[2].data)
    overwritten = [cl.enqueue_copy(queues[n], arrays[n].data, nines.data) for n in (0, 1)]
    gate.set_status(cl.command_execution_status.COMPLETE)
    cl.wait_for_events(overwritten)
    assert_same_bits(seen.get(queues[2]), start * (2 if late == 2 else 6))


def test_a_queue_is_flushed_before_another_waits_for_it(queue, monkeypatch):
    producer, consumer, flushed = cl.CommandQueue(queue.context), cl.CommandQueue(queue.context), []
    x = (cla.to_device(producer, noise((9,))) + 1).with_queue(queue)
    negative = tuner.compile(ops.negative, x, target="opencl")
    monkeypatch.setattr(cl.CommandQueue, "flush", lambda self: flushed.append(self))
    negative(negative(cla.to_device(queue, noise((9,)))))
    assert flushed == []
    negative(x, out=cla.empty(consumer, 9, "float32"))
    assert flushed == [consumer, producer, queue]


def test_a_dropped_queue_frees_its_buffers(opencl):
    context, x = cl.Context([choose_device(None)]), noise((21, 33))
    compiled = tuner.compile(lambda x: two_kernels(x)[0], x, target=opencl)
    queue = cl.CommandQueue(context)
    compiled(cla.to_device(queue, x)).get()
    (temporary,) = Queue.of(queue).temporaries.take([1])
    watched = cl.Buffer.from_int_ptr(temporary.int_ptr)
    del temporary
    queue.finish()
    assert eventually(lambda: watched.reference_count == 2)
    gc.disable()
    try:
        del queue
        assert watched.reference_count == 1
    finally:
        gc.enable()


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


@pytest.mark.slow
def test_a_second_process_builds_from_the_cached_binary(opencl, tmp_path):
    code = """
        import numpy as np, tuner
        from tuner.backends.opencl.programs import Programs
        build, origins = Programs._program, []
        Programs._program = lambda self, *origin: origins.append(type(origin[0]).__name__) or build(self, *origin)
        x = np.arange(9, dtype="int32")
        print(tuner.compile(lambda x: x * 3, x, target="opencl")(x).sum(), "str" in origins)
    """
    assert [run_python(code, TUNER_CACHE=tmp_path) for _ in range(2)] == ["108 True", "108 False"]
