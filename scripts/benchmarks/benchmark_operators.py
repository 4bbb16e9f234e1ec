"""Times sampling, top-k, recurrent networks and attention on the CPU, beside each library whose answer agrees."""

import argparse
import io
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
import torch
from benchmark import agreeing_paths
from benchmark_models import on_onnxruntime, ours
from networks import silero_path
from peers import Path, Row
from program_rows import runtimes
from timing import burst, log, table
from zoo_models import sound

from tuner import ops
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds

Peer = Callable[[Row], Iterator[Path]]


class Case(NamedTuple):
    program: Any
    inputs: list[np.ndarray]
    peers: Mapping[str, Peer]  # each is checked on the program's first result
    tolerance: float = 1e-4


def _runs(*runs: Callable[[], Any]) -> Peer:
    return lambda _: map(Path, runs)


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def _grid_sample(is_smooth: bool) -> Case:
    x, grid = _noise(1, 64, 128, 128), np.random.default_rng(1).uniform(-1, 1, (1, 128, 128, 2)).astype("float32")
    if is_smooth:  # a rotation, with a flow of a pixel or so
        grid = ops.affine_grid(np.float32([[[0.9, 0.2, 0.05], [-0.2, 0.9, 0]]]), x.shape) + grid / 64
    layouts = (torch.from_numpy(x).contiguous(memory_format=f) for f in (torch.contiguous_format, torch.channels_last))
    sample = partial(torch.nn.functional.grid_sample, grid=torch.from_numpy(grid), align_corners=False)
    graph = "g (float[1, 64, 128, 128] x0, float[1, 128, 128, 2] x1) => (float[] y) { y = GridSample(x0, x1) }"
    return Case(
        ops.grid_sample, [x, grid], {"PyTorch": _runs(*(partial(sample, each) for each in layouts))} | runtimes(graph)
    )


def _roi_align(count: int, bins: int, samples: int) -> Case:
    """One level of a feature pyramid, for a photo of 800 by 1088."""
    rng, attributes = np.random.default_rng(1), {"output_height": bins, "output_width": bins}
    attributes |= {"sampling_ratio": samples, "spatial_scale": 1 / 16}
    sizes = rng.uniform(60, 400, (count, 2))
    corners = rng.uniform(0, 1, (count, 2)) * ([1088, 800] - sizes)
    inputs = [_noise(1, 256, 50, 68), np.hstack([corners, corners + sizes], dtype="float32"), np.zeros(count, "int64")]
    graph = f"""g (float[1, 256, 50, 68] x0, float[{count}, 4] x1, int64[{count}] x2) => (float[] y) {{
        y = RoiAlign <{", ".join(f"{name} = {value}" for name, value in attributes.items())}> (x0, x1, x2)
    }}"""
    return Case(partial(ops.roi_align, **attributes), inputs, runtimes(graph))


def _warp_affine(channels: int) -> Case:
    photo = np.random.default_rng(0).integers(0, 256, (1080, 1920, channels), "uint8")
    matrix, out = cv2.getRotationMatrix2D((960, 540), 15, 1.1), np.empty_like(photo)
    peers = {"OpenCV": _runs(lambda: cv2.warpAffine(photo, matrix, (1920, 1080), out).reshape(out.shape))}
    return Case(partial(ops.warp_affine, dsize=(1920, 1080)), [photo, matrix], peers, 1)


def _top_k() -> Case:
    scores = torch.from_numpy(x := _noise(32, 50000))
    graph = "g (float[32, 50000] x0) => (float[32, 50] y, int64[32, 50] i) <int64[1] k = {50}> { y, i = TopK(x0, k) }"
    return Case(partial(ops.top_k, k=50), [x], {"PyTorch": _runs(lambda: scores.topk(50)[0])} | runtimes(graph), 0)


def _on_onnxruntime(model: Any) -> Peer:
    return lambda row: iter([Path(on_onnxruntime(model, row.arrays, row.threads))])


def _lstm(steps: int, batch: int, width: int) -> Case:
    torch.manual_seed(0)
    module, given = torch.nn.LSTM(width, width, 2).eval(), torch.from_numpy(x := _noise(steps, batch, width))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (given,), file := io.BytesIO(), opset_version=18, dynamo=False)
    peers = {"PyTorch": _runs(lambda: module(given)[0]), "ONNX Runtime": _on_onnxruntime(file.getvalue())}
    return Case(onnx.load_from_string(file.getvalue()), [x], peers)


def _silero() -> Case:
    """One chunk of 32 ms, with its context."""
    inputs = [sound(1, 576), _noise(2, 1, 128) / 4, np.array(16000)]
    module, given = torch.jit.load(silero_path("jit"))._model, [*map(torch.from_numpy, inputs[:2])]
    peers = {"PyTorch": _runs(lambda: module(*given)[0]), "ONNX Runtime": _on_onnxruntime(silero_path())}
    return Case(silero_path(), inputs, peers)


def _attention(heads: int, tokens: int, is_causal: bool) -> Case:
    def attention(q: Any, k: Any, v: Any) -> Any:
        scores, places = q @ k.transpose(0, 1, 3, 2) * 0.125, ops.arange(tokens)
        return ops.softmax(ops.where(places <= places[:, None], scores, -np.inf) if is_causal else scores) @ v

    inputs = list(_noise(3, 1, heads, tokens, 64))
    fused = partial(
        torch.nn.functional.scaled_dot_product_attention, *map(torch.from_numpy, inputs), is_causal=is_causal
    )
    return Case(attention, inputs, {"PyTorch": _runs(fused)})


CASES: dict[str, Callable[[], Case]] = {
    "grid-sample-flow": partial(_grid_sample, True),
    "grid-sample-random": partial(_grid_sample, False),
    "roi-align-7": partial(_roi_align, 300, 7, 2),
    "roi-align-14-adaptive": partial(_roi_align, 100, 14, 0),
    "warp-affine-rgb": partial(_warp_affine, 3),
    "warp-affine-grey": partial(_warp_affine, 1),
    "top-k": _top_k,
    "lstm-100x1x256": partial(_lstm, 100, 1, 256),
    "lstm-200x1x64": partial(_lstm, 200, 1, 64),
    "lstm-50x16x256": partial(_lstm, 50, 16, 256),
    "silero-vad": _silero,
    "attention-6x1500": partial(_attention, 6, 1500, False),
    "attention-6x1500-causal": partial(_attention, 6, 1500, True),
    "attention-12x197": partial(_attention, 12, 197, False),
}


def timed(case: Case, options: argparse.Namespace, settings: Mapping[str, Any]) -> list[str]:
    own = ours(case.program, case.inputs, options.seconds, settings)
    first = found[0] if isinstance(found := own["Tuned"](), tuple) else found
    row = Row("", case.inputs, first, None, settings["threads"], case.tolerance, {})
    runs = [(name, Path(run)) for name, run in own.items()]
    runs += [(name, path) for name, peer in case.peers.items() for path in agreeing_paths(name, peer(row), row)]
    rounds = [[burst(path) for _, path in runs] for _ in range(options.rounds)]
    tuned, default, *others = map(statistics.median, zip(*rounds, strict=True))
    if not others:
        raise SystemExit("no library agrees with the answer")
    seconds, name = min(zip(others, (name for name, _ in runs[2:]), strict=True))
    ratios = [f"{seconds / each:.2f}" for each in (tuned, default)]
    return [format_seconds(tuned), format_seconds(default), name, format_seconds(seconds), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of tuning for each row; 0 reuses --db")
    parser.add_argument("--db", help="where to keep the records (default: a temporary file)")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    where, lines = resolve(options.target, options.threads), []
    torch.set_num_threads(where.threads)
    cv2.setNumThreads(where.threads)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        settings = {"target": where.name, "threads": where.threads, "db": options.db or f"{folder}/tuning.db"}
        for name in options.only:
            lines.append([name, *timed(CASES[name](), options, settings)])
            log("  ".join(lines[-1]))
    print(f"{backend_for(where).device}\n")
    table(["Row", "Tuned", "Default", "Fastest library", "Its time", "Tuned against it", "Default against it"], lines)


if __name__ == "__main__":
    main()
