"""Arrays beside unreadable pages, and a backend that keeps every buffer of a kernel so."""

import ctypes
import mmap
from functools import partial
from types import SimpleNamespace

import numpy as np

from tuner.backends.cpu.jit import build_object
from tuner.backends.cpu.library import Library
from tuner.backends.cpu.translate import translate
from tuner.backends.runtime.plan import Block
from tuner.backends.targets import backend_for, resolve

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def fenced(array, at_end):
    """A copy that touches an unreadable page, so that any access past that end is a crash."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, page + (room - array.nbytes) * at_end)
    copy[...] = array
    return copy


def _unrolled(steps, lengths):
    for step in steps:
        yield from list(_unrolled(step.steps, lengths)) * lengths[step.most] if isinstance(step, Block) else [step]


class Fenced:
    """Runs a CPU's plan twice: with a fence before each array, table, temporary and scratch buffer, then after."""

    def __init__(self, target):
        self.cpu = backend_for(resolve(target, 1)).cpu

    def load(self, plan, trial=False, clock=None):
        libraries = {
            each: Library(build_object(translate(each, self.cpu), self.cpu), ["kernel"]) for each in plan.kernels
        }
        return lambda lengths: SimpleNamespace(run=partial(self._run, plan, libraries, lengths))

    def _run(self, plan, libraries, lengths, *arrays):
        given = {slot.name: array for slot, array in zip((*plan.inputs, *plan.written), arrays, strict=True)}
        given |= {
            slot.name: np.full(lengths[slot.nbytes], 0xFF, np.uint8) for slot in plan.temporaries + plan.tables
        } | dict(plan.constants)
        for at_end in (False, True):
            held = {name: fenced(array, at_end) for name, array in given.items()}
            for launch in _unrolled(plan.steps, lengths):
                if lengths[launch.when] <= 0:
                    continue
                sizes = lengths.of(nbytes for nbytes, _ in launch.signature.scratch)
                scratch = [fenced(np.full(n + -n % 64, 0xFF, np.uint8), at_end) for n in sizes]
                base = scratch[0].ctypes.data if scratch else 0
                words = [
                    *(held[name].ctypes.data for name in launch.slots),
                    *(lengths[each.size] for each in launch.kernel.sizes),
                ]
                words = np.array([*words, *(each.ctypes.data - base for each in scratch)], np.int64)
                for task in range(lengths[launch.kernel.grid[0].extent]):
                    _Kernel(libraries[launch.kernel]["kernel"])(words.ctypes.data, task, base)
        for slot in plan.written:
            given[slot.name][...] = held[slot.name]
        return True
