"""The native entry points, the staging of NumPy arrays, and timing."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest

import tuner
from support import assert_same_bits, noise
from tuner import ops
from tuner.backends.opencl import queues, staging
from tuner.backends.opencl.arrays import DeviceMemory
from tuner.backends.opencl.devices import choose_device
from tuner.backends.opencl.queues import Queue
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.compiled import Compiled


@pytest.fixture
def queue(opencl):
    return cl.CommandQueue(cl.Context([choose_device(None)]))


@pytest.fixture(scope="module")
def two_steps(opencl):
    """It has a temporary, two results and an open length."""
    return tuner.compile(lambda x: (ops.cumsum(ops.cumsum(x, 0), 0), x * 2), tuner.Spec(("n",), "int64"), target=opencl)


def check(results, x):
    for result, expected in zip(results, (x.cumsum().cumsum(), x * 2), strict=True):
        assert_same_bits(result if isinstance(result, np.ndarray) else result.get(), expected)


def numbers(length):
    return np.random.default_rng(length).integers(0, 3, length)


def test_later_calls_skip_the_checks_in_python(queue, two_steps, monkeypatch):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    there = cla.to_device(queue, x := numbers(50), pool)
    outs = two_steps(there)
    two_steps(there)
    monkeypatch.delattr(Compiled, "_call_checked")
    there.set(x := x[::-1].copy())
    results = two_steps(there)
    assert [(each.allocator, each.queue, len(each.events)) for each in results] == [(pool, queue, 1)] * 2
    check(results, x)
    assert vars(results[1]).keys() == vars(cla.empty_like(there)).keys()
    assert_same_bits((results[1][10:20] + 1).get(), x[10:20] * 2 + 1)
    assert two_steps(there, out=outs) == outs
    check(outs, x)


def test_a_later_call_still_notices_what_does_not_fit(queue):
    x = noise((8, 8))
    there, flip = cla.to_device(queue, x), tuner.compile(lambda x: x[::-1], x, target="opencl")
    for _ in range(3):
        flip(there)
    for wrong, message in (
        (there.T, "not contiguous"),
        (there.reshape(4, 16), "shape"),
        (there.view("int32"), "dtype"),
    ):
        with pytest.raises(tuner.TunerError, match=message):
            flip(wrong)
    assert_same_bits(flip(there, out=there).get(), x[::-1])
    larger = cla.to_device(queue, whole := noise((72, 8)))
    assert_same_bits(flip(larger[64:]).get(), whole[64:][::-1])
    part = cla.Array(queue, (8, 8), "float32", data=larger.base_data.get_sub_region(0, 256))
    assert_same_bits(flip(part, out=larger[:8]).get(), whole[:8][::-1])
    gate, other = cl.UserEvent(queue.context), cl.CommandQueue(queue.context)
    there.add_event(
        cl.enqueue_copy(other, there.data, larger.base_data, byte_count=256, src_offset=256, wait_for=[gate])
    )
    result = flip(there)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_same_bits(result.get(), whole[8:16][::-1])


@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_kernels_get_new_arguments_when_lengths_and_temporaries_change(queue, two_steps, kept, monkeypatch):
    monkeypatch.setattr(queues, "_KEPT_BYTES", kept)
    for length in (10, 10, 10, 20, 10, 5000, 10, 10, 20, 5000, 5000):
        check(two_steps(cla.to_device(queue, x := numbers(length))), x)


def test_threads_share_a_queue(queue, two_steps):
    def work(length):
        there = cla.to_device(queue, x := numbers(length))
        for turn in range(40):
            check(two_steps(there if turn % 4 else x), x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, (30, 30, 400, 9000)))


def test_calls_leak_no_reference(queue, two_steps):
    there = cla.to_device(queue, numbers(50))
    watched = queue, there, there.base_data, there.shape, Queue.of(queue).last

    def counts():
        outs = two_steps(there)
        for _ in range(200):
            two_steps(there), two_steps(there, out=outs)
        event, buffer = outs[0].events[0], cl.Buffer.from_int_ptr(outs[0].data.int_ptr)
        two_steps(there)[0].finish()
        del outs
        gc.collect()
        return [*map(sys.getrefcount, (*watched, event, buffer))], sys.getallocatedblocks()

    (before, blocks), (after, more_blocks) = counts(), counts()
    assert after == before
    assert more_blocks < blocks + 100


def test_an_allocators_error_reaches_the_caller(queue):
    there, negative = cla.zeros(queue, 9, "float32"), tuner.compile(ops.negative, noise((9,)), target="opencl")
    negative(there), negative(there)
    there.allocator = lambda nbytes: 1 / 0
    with pytest.raises(ZeroDivisionError):
        negative(there)


@pytest.mark.parametrize("length", [0, 1, 700, 1024, 9001])
def test_arrays_cross_a_small_pinned_ring(queue, two_steps, length, monkeypatch):
    monkeypatch.setattr(staging, "_RING_BYTES", 4096)
    monkeypatch.setattr(staging, "_PIECE_BYTES", 1000)
    own, memory = Queue.of(queue), DeviceMemory(queue)
    own.staging = staging.Staging(own.commands, is_pinned=True)
    placed = [(x := numbers(length + n), memory.placed(x)) for n in range(4)]
    for x, there in placed:
        assert_same_bits(memory.fetch(there), x)
        check(two_steps(there, out=(np.empty_like(x), np.empty_like(x))), x)


def test_argwhere_waits_once(queue, monkeypatch):
    x, copies = noise((40, 9), "bool"), []
    find, there, copy = tuner.compile(ops.argwhere, x, target="opencl"), cla.to_device(queue, x), cl.enqueue_copy
    monkeypatch.setattr(
        cl,
        "enqueue_copy",
        lambda _, target, *more, **named: copies.append(target.nbytes) or copy(_, target, *more, **named),
    )
    result = find(there)
    monkeypatch.undo()
    assert copies == [8]
    assert_same_bits(result.get(), np.argwhere(x))


def test_only_timing_uses_a_profiling_queue(opencl):
    backend, x = backend_for(resolve(opencl, 1)), noise((99,))
    compiled, out = tuner.compile(ops.negative, x, target=opencl), np.empty_like(x)
    assert not backend.commands.properties & cl.command_queue_properties.PROFILING_ENABLE
    timer = Runner(backend, compiled.kernels[0].plan).timer([x], [[out]])
    assert 0 < timer(600) < 1


def test_a_kernel_that_finds_a_count_is_timed_on_device_arrays(opencl):
    backend, x = backend_for(resolve(opencl, 1)), noise((40, 9), "bool")
    runner, memory = (
        Runner(backend, tuner.compile(ops.argwhere, x, target=opencl).kernels[0].plan),
        backend.memory((), True),
    )
    inputs = [memory.placed(x)]
    assert 0 < runner.timer(inputs, [runner(inputs, {}, memory)])(4) < 1


def test_pieces_that_have_been_sent_do_not_pile_up(queue):
    own, memory = Queue.of(queue), DeviceMemory(queue)
    own.staging = staging.Staging(own.commands, is_pinned=True)
    for _ in range(100):
        memory.placed(np.ones(1)).finish()
    assert len(own.staging._pending) < 20
