"""The benchmark's contenders on an OpenCL device. Their data is already there, and their results stay there."""

import ctypes
import ctypes.util
import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
from peers import Path, Row, channels_last, torch_paths

from tuner.backends.opencl.devices import choose_device


@cache
def queue_of(target: str) -> cl.CommandQueue:
    number = target.partition(":")[2]
    return cl.CommandQueue(cl.Context([choose_device(int(number) if number else None)]))


def _fetched(array: Any) -> np.ndarray:
    return array.get()


def own_paths(compiled: Callable[..., Any], row: Row, queue: cl.CommandQueue) -> Iterator[Path]:
    """Like PyTorch's, a result comes from a pool."""
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    inputs = [cla.to_device(queue, array, pool) for array in row.arrays]
    yield Path(lambda: compiled(*inputs), _fetched, queue.finish)


def transfer_paths(row: Row, queue: cl.CommandQueue) -> Iterator[Path]:
    """The inputs to the device and the result back, which a call on NumPy arrays adds."""
    inputs, result = [cla.to_device(queue, array) for array in row.arrays], cla.to_device(queue, row.expected)
    fetched = np.empty_like(row.expected)
    yield Path(
        lambda: ([there.set(here) for there, here in zip(inputs, row.arrays, strict=True)], result.get(ary=fetched))
    )


def copy_paths(row: Row, queue: cl.CommandQueue) -> Iterator[Path]:
    """The driver's copy between buffers, reading and writing as many bytes in all as the row must."""
    half = max(1, sum(array.nbytes for array in (*row.arrays, row.expected)) // 2)
    source, target = (cla.zeros(queue, half, np.uint8).data for _ in range(2))
    yield Path(lambda: cl.enqueue_copy(queue, target, source), finish=queue.finish)


def pyopencl_paths(row: Row, queue: cl.CommandQueue) -> Iterator[Path]:
    """It does not broadcast, so its operands are broadcast beforehand, but for a scalar."""
    if row.op == "where":
        mask, x, y = (
            array[()] if not array.ndim else cla.to_device(queue, np.broadcast_to(array, row.expected.shape).copy())
            for array in (row.arrays[0].view(np.int8), *row.arrays[1:])
        )
        out = cla.empty(queue, row.expected.shape, row.expected.dtype)
        yield Path(lambda: cla.if_positive(mask, x, y, out=out), _fetched, queue.finish)


def opencv_paths(row: Row, queue: cl.CommandQueue) -> Iterator[Path]:
    """It has kernels for these modes and up to four channels, and silently takes anything else to the CPU."""
    if not (op := row.resize) or len(op.axes) != 2 or op.mode not in ("nearest", "linear") or op.antialias:
        return
    name = queue.device.name.strip()
    os.environ["OPENCV_OPENCL_DEVICE"] = f":{'GPU' if queue.device.type & cl.device_type.GPU else 'CPU'}:{name}"
    import cv2

    if not cv2.ocl.useOpenCL() or cv2.ocl.Device.getDefault().name().strip() != name:
        raise RuntimeError(f"it does not run on {name}")
    how, (images, back) = getattr(cv2, f"INTER_{op.mode.upper()}"), row.channels_first()
    planes = images.shape[0] * images.shape[1]
    for channels in (n for n in (1, 3, 4) if planes % n == 0):
        batch = channels_last(images.reshape(-1, channels, *images.shape[2:]))
        pairs = [(cv2.UMat(image), cv2.UMat(np.empty((*op.sizes, channels), image.dtype))) for image in batch]

        def answer(results: list[Any], channels: int = channels) -> np.ndarray:
            return back(np.moveaxis(np.stack([y.get().reshape(*op.sizes, channels) for y in results]), -1, 1))

        yield Path(
            lambda pairs=pairs: [cv2.resize(x, op.sizes[::-1], y, interpolation=how) for x, y in pairs],
            answer,
            cv2.ocl.finish,
        )


def clblast_paths(row: Row, queue: cl.CommandQueue) -> Iterator[Path]:
    """Through its C interface. Two-dimensional and batched products of float32."""
    if row.op != "matmul":
        return
    a, b, c = (cla.to_device(queue, array) for array in (*row.arrays, np.zeros_like(row.expected)))
    (m, k), n, size = a.shape[-2:], b.shape[-1], ctypes.c_size_t
    library, commands = ctypes.CDLL(ctypes.util.find_library("clblast")), ctypes.c_void_p(queue.int_ptr)
    batches, row_major, as_it_is = c.size // (m * n), 101, 111

    def matrix(array: Any) -> list[Any]:
        apart = [size(array.size // batches * (array.ndim > 2))] * (batches > 1)
        return [ctypes.c_void_p(array.data.int_ptr), size(0), size(array.shape[-1]), *apart]

    given = [row_major, as_it_is, as_it_is, size(m), size(n), size(k), ctypes.c_float(1), *matrix(a), *matrix(b)]
    given += [ctypes.c_float(0), *matrix(c), *[size(batches)] * (batches > 1), ctypes.byref(commands), None]
    function = library.CLBlastSgemmStridedBatched if batches > 1 else library.CLBlastSgemm
    yield Path(lambda held=(a, b): function(*given), lambda _: c.get(), queue.finish)


def cuda_paths(row: Row, queue: cl.CommandQueue) -> Iterator[Path]:
    """cuDNN searches for its fastest algorithm. By default it would round float32 operands to TF32's 11 bits."""
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    if (name := queue.device.name.strip()) in names:
        torch.cuda.set_device(names.index(name))
        for path in torch_paths(row, "cuda"):
            yield Path(path.run, lambda y, path=path: path.answer(y.cpu()), torch.cuda.synchronize)


LIBRARIES = {"OpenCV": opencv_paths, "PyOpenCL": pyopencl_paths, "CLBlast": clblast_paths, "PyTorch": cuda_paths}
