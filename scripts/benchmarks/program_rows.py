"""The benchmark's rows that are whole programs, and each library's ways to compute them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from peers import Path, Row, onnxruntime_paths, openvino_paths

import tuner
from tuner import ops

MEAN, DEVIATION = np.array([123.675, 116.28, 103.53], "float32"), np.array([58.395, 57.12, 57.375], "float32")
GREY, SCALE, MASKED = 114, 0.125, -1e9


@dataclass(frozen=True)
class Program:
    """It stands in for a `Call`."""

    name: str
    function: Callable[..., Any]
    inputs: tuple[tuner.Spec, ...]
    peers: Mapping[str, Callable[[Row], Iterator[Path]]]
    tolerance: float = 0
    op = "program"

    def __call__(self, *tensors: Any) -> Any:
        return self.function(*tensors)


def camera(frame: Any) -> Any:
    rgb = ops.resize(frame, (360, 640), axes=(0, 1), mode="linear")[..., ::-1]
    boxed = ops.pad(rgb, ((140, 140), (0, 0), (0, 0)), constant_values=GREY)
    return ops.transpose((ops.cast(boxed, "float32") - MEAN) / DEVIATION, (2, 0, 1))


def camera_opencv(row: Row) -> Iterator[Path]:
    import cv2

    cv2.setNumThreads(row.threads)
    settings = cv2.dnn.Image2BlobParams()
    settings.size, settings.swapRB, settings.ddepth = (640, 640), True, cv2.CV_32F
    settings.mean, settings.scalefactor = tuple(MEAN.tolist()), tuple((1 / DEVIATION).tolist())
    settings.paddingmode, settings.borderValue = cv2.dnn.DNN_PMODE_LETTERBOX, (GREY,) * 3
    out = np.empty((1, *row.expected.shape), "float32")
    yield Path(lambda: cv2.dnn.blobFromImageWithParams(row.arrays[0], out, settings), lambda blob: blob[0])


def camera_torch(row: Row) -> Iterator[Path]:
    import torch

    torch.set_num_threads(row.threads)
    frame, out = torch.from_numpy(row.arrays[0]).permute(2, 0, 1)[None], torch.empty(row.expected.shape)
    mean, deviation = (torch.from_numpy(each)[:, None, None] for each in (MEAN, DEVIATION))
    border = (GREY - mean) / deviation

    def in_place() -> torch.Tensor:
        small = torch.nn.functional.interpolate(frame, (360, 640), mode="bilinear")[0]
        out[:, :140], out[:, 500:] = border, border
        for plane in range(3):
            out[plane, 140:500].copy_(small[2 - plane]).sub_(mean[plane]).div_(deviation[plane])
        return out

    def plainly() -> torch.Tensor:
        small = torch.nn.functional.interpolate(frame, (360, 640), mode="bilinear")[0].flip(0)
        return out.copy_(torch.nn.functional.pad(small, (0, 0, 140, 140), value=GREY)).sub_(mean).div_(deviation)

    yield from (Path(in_place), Path(plainly))


def masked_scores(mask: Any, scores: Any) -> Any:
    return ops.where(mask, scores * SCALE, MASKED)


def masked_numpy(row: Row) -> Iterator[Path]:
    (mask, scores), out = row.arrays, np.empty_like(row.expected)
    yield Path(lambda: np.where(mask, np.multiply(scores, SCALE, out), np.float32(MASKED)))


def masked_torch(row: Row) -> Iterator[Path]:
    import torch

    torch.set_num_threads(row.threads)
    (mask, scores), out = map(torch.from_numpy, row.arrays), torch.empty(row.expected.shape)
    fill, hidden = torch.tensor(MASKED), ~mask
    yield Path(lambda: torch.where(mask, torch.mul(scores, SCALE, out=out), fill, out=out))
    yield Path(lambda: torch.mul(scores, SCALE, out=out).masked_fill_(hidden, MASKED))


def to_channels_last(x: Any) -> Any:
    return ops.transpose(x, (0, 2, 3, 1))


def layout_numpy(row: Row) -> Iterator[Path]:
    out = np.empty_like(row.expected)
    yield Path(lambda: np.copyto(out, row.arrays[0].transpose(0, 2, 3, 1)), lambda _: out)


def layout_torch(row: Row) -> Iterator[Path]:
    import torch

    torch.set_num_threads(row.threads)
    x, out = torch.from_numpy(row.arrays[0]), torch.empty(row.expected.shape)
    yield Path(lambda: out.copy_(x.permute(0, 2, 3, 1)))
    yield Path(lambda: out.view(-1, x.shape[1]).copy_(x.view(x.shape[1], -1).T), lambda _: out.numpy())


def layout_opencv(row: Row) -> Iterator[Path]:
    import cv2

    cv2.setNumThreads(row.threads)
    planes = row.arrays[0].reshape(row.arrays[0].shape[1], -1)
    out = np.empty(planes.shape[::-1], planes.dtype)
    yield Path(lambda: cv2.transpose(planes, out), lambda y: y.reshape(row.expected.shape))


def runtimes(graph: str) -> dict[str, Callable[[Row], Iterator[Path]]]:
    """ONNX Runtime and OpenVINO on a graph in ONNX's text form, with the inputs x0, x1 and so on."""

    def models(row: Row) -> Iterator[Any]:
        from onnx import parser

        model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {graph}')
        yield model.SerializeToString(), {f"x{n}": array for n, array in enumerate(row.arrays)}, np.asarray

    return {
        "ONNX Runtime": partial(onnxruntime_paths, models=models),
        "OpenVINO": partial(openvino_paths, models=models),
    }


PROGRAMS = [
    Program(
        "camera-preprocessing",
        camera,
        (tuner.Spec((1080, 1920, 3), "uint8"),),
        {"OpenCV": camera_opencv, "PyTorch": camera_torch},
        tolerance=1.01 / DEVIATION.min(),
    ),
    Program(
        "masked-scores",
        masked_scores,
        (tuner.Spec((12, 512, 512), "bool"), tuner.Spec((12, 512, 512), "float32")),
        {"NumPy": masked_numpy, "PyTorch": masked_torch}
        | runtimes(
            f"""g (bool[12, 512, 512] x0, float[12, 512, 512] x1) => (float[12, 512, 512] y)
            <float scale = {{{SCALE}}}, float fill = {{{MASKED}}}> {{ z = Mul(x1, scale) \n y = Where(x0, z, fill) }}"""
        ),
    ),
    Program(
        "nchw-to-nhwc",
        to_channels_last,
        (tuner.Spec((1, 64, 224, 224), "float32"),),
        {"NumPy": layout_numpy, "OpenCV": layout_opencv, "PyTorch": layout_torch}
        | runtimes(
            "g (float[1, 64, 224, 224] x0) => (float[1, 224, 224, 64] y) { y = Transpose <perm = [0, 2, 3, 1]> (x0) }"
        ),
    ),
]
