"""The thread pool and the pool of results."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tuner
from support import assert_same_bits, noise, run_python
from tuner import ops
from tuner.backends.cpu.host import default_threads
from tuner.backends.runtime import output_pool as outputs

SHAPE = (4, 200, 200)


def upsample(x):
    return ops.resize(x, (400, 400), axes=(1, 2))


def expected(x):
    return x.repeat(2, 1).repeat(2, 2)


@pytest.fixture(scope="module")
def compiled():
    return tuner.compile(upsample, tuner.Spec(SHAPE, "float32"), threads=4)


def test_threads_share_one_compiled(target):
    compiled = tuner.compile(upsample, tuner.Spec(SHAPE, "float32"), target=target, threads=4)

    def work(seed):
        x = noise(SHAPE, seed=seed)
        answer = expected(x)
        return all(np.array_equal(compiled(x), answer) for _ in range(25))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))


def test_a_result_is_not_reused_while_a_view_of_it_lives(compiled):
    x = noise(SHAPE)
    view = compiled(x)[1, ::2].T
    for seed in range(1, 5):
        compiled(noise(SHAPE, seed=seed))
    assert_same_bits(view, expected(x)[1, ::2].T)


def test_large_results_are_aligned_and_reused(compiled):
    x = noise(SHAPE)
    addresses = {compiled(x).ctypes.data for _ in range(5)}
    assert len(addresses) == 1
    assert addresses.pop() % 64 == 0


def test_the_pool_of_results_is_bounded(monkeypatch):
    monkeypatch.setattr(outputs, "POOL_BYTES", 3 << 20)
    held = [outputs.allocator((1 << 20,), "uint8")() for _ in range(8)]
    del held
    assert 0 < sum(len(memory) for memory, _ in outputs._pool.idle) <= 3 << 20


def in_child(compiled, queue):
    x = noise(SHAPE)
    queue.put((np.array_equal(compiled(x), expected(x)), np.array_equal(upsample(x), expected(x)), default_threads()))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_worker_processes(method):
    assert run_python(f"""
        import multiprocessing, sys
        sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]}
        from test_runtime import *
        compiled = tuner.compile(upsample, noise(SHAPE), threads=4)
        compiled(noise(SHAPE))
        context = multiprocessing.get_context({method!r})
        queue = context.Queue()
        context.Process(target=in_child, args=(compiled, queue), daemon=True).start()
        print(queue.get(timeout=120))
    """) == str((True, True, 1))


def test_pickling_keeps_the_config(target):
    x = noise((5, 9))
    program = lambda x: ops.resize(x * np.float32(2), (7, 4), mode="cubic")  # noqa: E731
    config = tuner.compile(program, x, target=target).kernels[0].space.sample(3)
    compiled = tuner.compile(program, x, target=target, configs=[config])
    copy = pickle.loads(pickle.dumps(compiled))
    assert (copy.kernels[0].config, copy.kernels[0].origin) == (config, "given")
    assert_same_bits(copy(pickle.loads(pickle.dumps(x))), compiled(x))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc to see threads")
def test_idle_workers_go_to_sleep():
    assert (
        run_python("""
        import os, time, numpy as np, tuner
        x = np.zeros((1000, 1000), "float32")
        compiled = tuner.compile(lambda x: -x, x, threads=4)
        before = set(os.listdir("/proc/self/task"))
        compiled(x)
        workers = set(os.listdir("/proc/self/task")) - before
        def states():
            return "".join(open(f"/proc/self/task/{t}/stat").read().rsplit(")")[-1].split()[0] for t in workers)
        for _ in range(200):
            if states() != "SSS":
                time.sleep(0.05)
        print(states())
    """)
        == "SSS"
    )


@pytest.mark.slow
def test_every_thread_takes_the_callers_float_mode():
    code = """
        import ctypes, ctypes.util, platform, numpy as np, tuner
        libm = ctypes.CDLL(ctypes.util.find_library("m"))
        downward = 0x400 if platform.machine() == "x86_64" else 0x800000
        x = np.ones(1 << 22, "float32")
        third = tuner.compile(lambda x: x / 3, x, threads=4)
        for mode in (downward, 0, downward):
            libm.fesetround(mode)
            print(*{f"{bits:x}" for _ in range(5) for bits in np.unique(third(x).view("uint32"))})
    """
    assert run_python(code).split() == ["3eaaaaaa", "3eaaaaab", "3eaaaaaa"]


@pytest.mark.slow
def test_code_outlives_its_linkers_turn_and_memory_stays_flat():
    code = """
        import resource, numpy as np, tuner
        from tuner.backends.cpu import host, jit, library
        x = np.float32([-1, 2])
        early = tuner.compile(abs, x)
        def held_after(count):
            for _ in range(count):
                library.Library(code := jit.build_object("define void @f() { ret void }", host.host_cpu()), ["f"])
                jit.link(code, ["f"], {})
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        before = held_after(300)
        print(held_after(1000) - before < 5 << 20, early(x).tolist())
    """
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    assert run_python(code, MALLOC_PERTURB_=170) == "True [1.0, 2.0]"


def test_the_native_entry_takes_an_equal_dtype_and_no_other():
    x = noise((9,), "int32")
    run = tuner.compile(lambda x: x + 1, x, target="cpu")._runner.bound().executable.run
    assert run(pickle.loads(pickle.dumps(x)), np.empty_like(x))
    assert not any(run(x.view(other), np.empty_like(x)) for other in ("uint32", "float32", ">i4", "V4"))
