"""Each library's ways to compute a row of the benchmark.

A peer yields every path that might be its best: with a preallocated output, and with the data already laid out
channels-last. ONNX Runtime and OpenVINO may also take the second operand of a product as constant weights.
The benchmark checks each path's answer and reports the fastest that agrees.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:  # `compare.py` imports this file beside other versions of the package
    from tuner.templates.resize.meaning.operator import Resize

# Importing OpenVINO's converter sends telemetry.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]


class Path(NamedTuple):
    run: Callable[[], Any]
    answer: Callable[[Any], np.ndarray] = np.asarray  # turns what `run` returns into the row's layout
    finish: Callable[[], Any] | None = None  # waits for a device, where `run` only enqueues
    is_rearranged: bool = False  # it is given the data in another layout, and leaves its result in that


@dataclass(frozen=True)
class Row:
    op: str
    arrays: list[np.ndarray]
    expected: np.ndarray
    resize: Resize | None
    threads: int
    tolerance: float  # for a peer's answer
    arguments: Mapping[str, Any]

    def is_laid_out_as(self, x: np.ndarray) -> bool:
        """Whether a peer's input has the row's elements in the row's order."""
        return np.array_equal(x.ravel("K"), self.arrays[0].ravel())

    def channels_first(self) -> tuple[np.ndarray, Callable[[Any], np.ndarray]]:
        """The input as (batch, channels, resized axes...), and the way back for a result."""
        assert self.resize
        axes, x = self.resize.axes, self.arrays[0]
        order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
        moved = x.transpose(order)
        batch = x.shape[0] if x.ndim - len(axes) > 1 and 0 not in axes else 1
        shape = [self.expected.shape[axis] for axis in order]
        images = moved.reshape(batch, -1, *moved.shape[-len(axes) :])
        return images, lambda y: np.asarray(y).reshape(shape).transpose(np.argsort(order))


def channels_last(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(images, 1, -1))


def numpy_paths(row: Row) -> Iterator[Path]:
    if row.op in ("where", "argwhere"):
        function = getattr(np, row.op)
        yield Path(lambda: function(*row.arrays))
    if row.op == "matmul":
        product = np.empty_like(row.expected)
        yield Path(lambda: np.matmul(*row.arrays, out=product))
    if row.op == "argwhere":
        yield Path(lambda: np.nonzero(row.arrays[0]), np.transpose)
    if row.resize and row.resize.mode == "nearest":
        *tables, (last, taps) = reversed(row.resize.tables(row.arrays[0].shape, "float32").items())
        out = np.empty_like(row.expected, order="C")

        def take() -> np.ndarray:
            x = row.arrays[0]
            for axis, table in tables:
                x = x.take(table.starts, axis, mode="clip")
            return x.take(taps.starts, last, out, mode="clip")

        yield Path(take)


def torch_paths(row: Row, device: str = "cpu") -> Iterator[Path]:
    import torch

    torch.set_num_threads(row.threads)
    tensors = [torch.from_numpy(array).to(device) for array in row.arrays]
    if row.op in ("where", "matmul"):
        out, function = torch.from_numpy(np.empty_like(row.expected)).to(device), getattr(torch, row.op)
        yield Path(lambda: function(*tensors, out=out))
    if row.op == "conv" and tensors[0].ndim == 4:
        given = {"strides": 1, "pads": [0] * 4, "dilations": 1, "group": 1, **row.arguments}
        settings = {"stride": given["strides"], "padding": given["pads"][:2], "dilation": given["dilations"]}
        for layout in (torch.contiguous_format, torch.channels_last):
            held = [each.contiguous(memory_format=layout) if each.ndim == 4 else each for each in tensors]
            yield Path(lambda held=held: torch.conv2d(*held, **settings, groups=given["group"]))
    if row.op == "argwhere":
        yield Path(lambda: torch.nonzero(tensors[0]))
    if not (op := row.resize):
        return
    rank = len(op.axes)
    kind = {"linear": ("linear", "bilinear", "trilinear")[min(rank, 3) - 1], "cubic": "bicubic"}.get(op.mode, op.mode)
    function = getattr(torch._C._nn, f"{'_' * op.antialias}upsample_{kind}{rank}d{'_aa' * op.antialias}")
    corners = [] if op.mode == "nearest" else [op.coordinate_transformation_mode == "align_corners"]
    images, back = row.channels_first()
    for x in (np.ascontiguousarray(images), np.moveaxis(channels_last(images), -1, 1)):
        is_rearranged, x = not row.is_laid_out_as(x), torch.from_numpy(x).to(device)
        out = function(x, op.sizes, *corners)
        yield Path(lambda x=x, out=out: function(x, op.sizes, *corners, out=out), back, None, is_rearranged)


def opencv_paths(row: Row) -> Iterator[Path]:
    import cv2

    cv2.setNumThreads(row.threads)
    if row.op == "argwhere" and row.arrays[0].ndim == 2:
        mask = row.arrays[0].view(np.uint8)
        yield Path(lambda: cv2.findNonZero(mask), lambda points: points.reshape(-1, 2)[:, ::-1].astype(np.int64))
    if row.op == "where" and row.expected.ndim <= 2 and all(a.shape == row.expected.shape for a in row.arrays):
        mask, out = row.arrays[0].view(np.uint8), np.empty_like(row.expected)
        yield Path(
            lambda: (np.copyto(out, row.arrays[2]), cv2.copyTo(row.arrays[1], mask, out))[1],
            lambda y: y.reshape(out.shape),
        )
    if not (op := row.resize) or len(op.axes) != 2:
        return
    how = getattr(cv2, f"INTER_{op.mode.upper()}{'4' * (op.mode == 'lanczos')}")
    images, back = row.channels_first()
    planes = np.ascontiguousarray(images).reshape(-1, *images.shape[2:])
    for batch, restore in ((planes, back), (channels_last(images), lambda y: back(np.moveaxis(y, -1, 1)))):
        out = np.empty((len(batch), *op.sizes, *batch.shape[3:]), batch.dtype)
        pairs = list(zip(batch, out, strict=True))

        def run(pairs: Any = pairs, out: np.ndarray = out) -> np.ndarray:
            for source, target in pairs:
                cv2.resize(source, op.sizes[::-1], target, interpolation=how)
            return out

        yield Path(run, restore, None, not row.is_laid_out_as(batch))


def pillow_paths(row: Row) -> Iterator[Path]:
    from PIL import Image

    if not (op := row.resize) or len(op.axes) != 2:
        return
    names = {"linear": "BILINEAR", "cubic": "BICUBIC", "area": "BOX"}
    how = Image.Resampling[names.get(op.mode, op.mode.upper())]
    images, back = row.channels_first()
    colour = images.dtype == np.uint8 and images.shape[1] == 3
    given = channels_last(images) if colour else np.ascontiguousarray(images).reshape(-1, *images.shape[2:])
    held = [Image.fromarray(x) for x in given]
    yield Path(
        lambda: [image.resize(op.sizes[::-1], how) for image in held],
        lambda results: back(np.moveaxis(np.stack(results), -1, 1) if colour else np.stack(results)),
        is_rearranged=not row.is_laid_out_as(given),
    )


def _onnx_models(row: Row) -> Iterator[tuple[bytes, dict[str, np.ndarray], Callable[[Any], np.ndarray]]]:
    from onnx import helper, numpy_helper

    def model(op: str, feed: dict[str, np.ndarray], *constants: np.ndarray | None, **attributes: Any) -> bytes:
        names = [*feed, *("" if constant is None else f"c{n}" for n, constant in enumerate(constants))]
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feed.items()
        ]
        result = helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(row.expected.dtype), None)
        tables = [numpy_helper.from_array(each, f"c{n}") for n, each in enumerate(constants) if each is not None]
        graph = helper.make_graph([helper.make_node(op, names, ["y"], **attributes)], op, inputs, [result], tables)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()

    feed = {f"x{position}": array for position, array in enumerate(row.arrays)}
    if row.op == "where":
        yield model("Where", feed), feed, np.asarray
    if row.op == "argwhere":
        yield model("NonZero", feed), feed, np.transpose
    if name := {"matmul": "MatMul", "conv": "Conv"}.get(row.op):
        yield model(name, feed, **row.arguments), feed, np.asarray
        yield model(name, first := {"x0": row.arrays[0]}, *row.arrays[1:], **row.arguments), first, np.asarray
    if op := row.resize:
        names = ("mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "exclude_outside")
        attributes = {name: getattr(op, name) for name in names} | ({"antialias": 1} if op.antialias else {})
        images, back = row.channels_first()
        batch, channels = images.shape[:2]
        for x, sizes, restore in (
            (np.ascontiguousarray(images), [batch, channels, *op.sizes], back),
            (channels_last(images), [batch, *op.sizes, channels], lambda y: back(np.moveaxis(y, -1, 1))),
        ):
            yield model("Resize", {"x": x}, None, None, np.array(sizes), **attributes), {"x": x}, restore


def onnxruntime_paths(row: Row, models: Callable[[Row], Iterator[Any]] = _onnx_models) -> Iterator[Path]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = row.threads, 4
    for model, feed, back in models(row):
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        out, binding = np.array(session.run(None, feed)[0]), session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y", "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)
        yield Path(
            lambda s=session, b=binding, f=feed: s.run_with_iobinding(b),
            lambda _, y=out, back=back: back(y),
            None,
            not row.is_laid_out_as(next(iter(feed.values()))),
        )


def openvino_settings(threads: int) -> dict[str, Any]:
    return {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}


def openvino_paths(row: Row, models: Callable[[Row], Iterator[Any]] = _onnx_models) -> Iterator[Path]:
    import openvino

    core = openvino.Core()
    for model, feed, back in models(row):
        request = core.compile_model(
            core.read_model(model, b""), "CPU", openvino_settings(row.threads)
        ).create_infer_request()
        for name, array in feed.items():
            request.set_tensor(name, openvino.Tensor(array, shared_memory=array.ndim > 0))
        yield Path(
            lambda r=request, f=feed: r.infer(share_outputs=True),
            lambda _, r=request, back=back: back(r.get_output_tensor(0).data),
            is_rearranged=not row.is_laid_out_as(next(iter(feed.values()))),
        )


LIBRARIES = {
    "NumPy": numpy_paths,
    "OpenCV": opencv_paths,
    "PyTorch": torch_paths,
    "ONNX Runtime": onnxruntime_paths,
    "OpenVINO": openvino_paths,
    "Pillow": pillow_paths,
}
