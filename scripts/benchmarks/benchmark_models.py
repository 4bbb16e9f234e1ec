"""Times four networks, a segmentation output and a decoder beside ONNX Runtime, with compile times and memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import decoders
import numpy as np
import onnxruntime
from decoders import DECODERS, empty_cache
from networks import NETWORKS
from timing import log, race, table

import tuner
from tuner import ops
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds

_FRESH_PROCESS = """
import sys, time, numpy as np
model, data, target, threads, db = sys.argv[1:]
inputs, start = list(np.load(data).values()), time.perf_counter()
{prepare}
seconds = time.perf_counter() - start
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
before = peak()
with open("/proc/self/clear_refs", "w") as counter:
    counter.write("5")  # the peak starts again from what is held now
for _ in range(5):
    run(*inputs)
print([seconds, max(before, peak()), peak()])
"""
_PREPARE = {
    "compile": "import tuner; run = tuner.compile(model, *inputs, target=target, threads=int(threads), db=db)",
    "load": "import tuner; run = tuner.load(model, int(threads))",
    "peer": "import onnxruntime as o; s = o.SessionOptions(); s.intra_op_num_threads = int(threads)\n"
    "s = o.InferenceSession(model, s); run = lambda *x: s.run(None, {i.name: a for i, a in zip(s.get_inputs(), x)})",
}
_COLOURS = np.random.default_rng(0).integers(0, 256, (21, 3), "uint8")
_SEGMENTATION = """<ir_version: 9, opset_import: ["" : 18]>
g (float[1, 21, 135, 240] scores, uint8[1080, 1920, 3] frame, uint8[21, 3] colours) => (uint8[1, 1080, 1920, 3] y)
<int64[4] sizes = {1, 21, 1080, 1920}, int64 zero = {0}, int64[1] last = {-1}> {
    large = Resize <mode = "linear"> (scores, , , sizes)
    classes = ArgMax <axis = 1, keepdims = 0> (large)
    found = Greater(classes, zero)
    mask = Unsqueeze(found, last)
    painted = Gather(colours, classes)
    y = Where(mask, painted, frame)
}"""


def segmentation(scores: Any, frame: Any) -> Any:
    classes = ops.resize(scores, (1080, 1920), axes=(2, 3), mode="linear").argmax(1)
    return ops.where((classes > 0)[..., None], ops.take(_COLOURS, classes, 0), frame)


def on_onnxruntime(model: Path | bytes, inputs: list[np.ndarray], threads: int) -> Callable[[], np.ndarray]:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    feed = {declared.name: array for declared, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def ours(program: Any, inputs: list[np.ndarray], seconds: float, settings: Mapping[str, Any]) -> dict[str, Any]:
    if seconds:
        tuner.tune(program, *inputs, seconds=seconds, seed=0, **settings)
    tuned = tuner.compile(program, *inputs, **settings)
    default = tuner.compile(program, *inputs, configs=[k.space.default for k in tuned.kernels], **settings)
    return {"Tuned": lambda: tuned(*inputs), "Default": lambda: default(*inputs)}


def costs(path: Path, inputs: list[np.ndarray], settings: Mapping[str, Any]) -> list[str]:
    """Each from a process of its own: the time with its imports, then peak memory while it runs (and ever)."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := f"{folder}/inputs.npz", *inputs)
        tuner.compile(path, *inputs, **settings).save(saved := f"{folder}/saved")
        figures = []
        for how, file in (("compile", path), ("compile", path), ("load", saved), ("peer", path)):
            command = ["-c", _FRESH_PROCESS.format(prepare=_PREPARE[how]), file, data, *settings.values()]
            environment = {**os.environ, "TUNER_CACHE": f"{folder}/cache"}
            figures.append(json.loads(subprocess.check_output([sys.executable, *map(str, command)], env=environment)))
    return [f"{seconds:.1f} s; {running} ({ever}) MiB" for seconds, ever, running in figures]


def time_segmentation(options: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    import torch
    from onnx import parser

    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((1, 21, 135, 240), "float32"), rng.integers(0, 256, (1080, 1920, 3), "uint8")]
    scores, frame, colours = map(torch.from_numpy, (*inputs, _COLOURS))
    torch.set_num_threads(settings["threads"])

    def on_torch(layout: torch.memory_format) -> Callable[[], np.ndarray]:
        def run(held: torch.Tensor = scores.contiguous(memory_format=layout)) -> np.ndarray:  # noqa: B008
            classes = torch.nn.functional.interpolate(held, (1080, 1920), mode="bilinear").max(1).indices
            return torch.where((classes > 0)[..., None], colours[classes], frame).numpy()

        return run

    model = parser.parse_model(_SEGMENTATION).SerializeToString()
    runs = ours(segmentation, inputs, min(options.seconds, 60), settings)
    runs["ONNX Runtime"] = on_onnxruntime(model, [*inputs, _COLOURS], settings["threads"])
    runs |= {"PyTorch": on_torch(torch.contiguous_format), "PyTorch, channels last": on_torch(torch.channels_last)}
    for name, run in runs.items():
        if np.mean(run() != runs["Tuned"]()) > 1e-4:  # scores that tie to within rounding may go either way
            raise SystemExit(f"segmentation: {name} computes something else")
    table(["Row", *runs], [["segmentation", *map(format_seconds, race(runs, options.rounds).values())]])


def time_decoding(options: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    """A token reads every weight once, since this model's table of embeddings is also its last layer."""
    import torch

    decoder, past, threads = DECODERS["llama-dynamo"], 32, settings["threads"]
    nbytes = sum(weights.nbytes for weights in decoder.module().parameters())
    cache = {
        name: np.ones((*x.shape[:2], past, x.shape[3]), "float32") for name, x in empty_cache(decoder.path()).items()
    }
    feed = {"input_ids": [[1]], "attention_mask": [[1] * (past + 1)], "position_ids": [[past]]}
    feed = {name: np.array(each) for name, each in feed.items()} | cache
    memory, model = np.ones(nbytes // 4, "float32"), tuner.compile(decoder.path(), **settings)
    torch.set_num_threads(threads)
    runs = {
        "Default": partial(model.run, feed),
        "ONNX Runtime": partial(decoders.on_onnxruntime(decoder.path(), threads), feed),
    }
    runs |= {
        "our sum": partial(tuner.compile(ops.sum, memory, **settings), memory),
        "PyTorch's": torch.from_numpy(memory).sum,
    }
    own, peer, *reads = race(runs, options.rounds).values()
    head = ["Row", "Default", "ONNX Runtime", "Reading as many bytes", "Share of the bandwidth"]
    cells = [*map(format_seconds, (own, peer, min(reads))), f"{min(reads) / own:.2f}"]
    table(head, [[f"one token, {nbytes >> 20} MiB of weights", *cells]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of tuning for each network; 0 reuses --db")
    parser.add_argument("--db", help="where to keep the records (default: a temporary file)")
    parser.add_argument("--target")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=(names := [*NETWORKS, "segmentation", "decoding"]), default=names)
    options = parser.parse_args()
    where = resolve(options.target, options.threads)
    target, threads = where.name, where.threads
    print(f"{backend_for(resolve(target, threads)).device}\n")
    with tempfile.TemporaryDirectory() as folder:
        settings = {"target": target, "threads": threads, "db": options.db or f"{folder}/tuning.db"}
        speeds, spent = [], []
        for name in filter(NETWORKS.__contains__, options.only):
            log(name)
            path, inputs = NETWORKS[name]()
            runs = ours(path, inputs, options.seconds, settings) | {"peer": on_onnxruntime(path, inputs, threads)}
            *answers, expected = (run() for run in runs.values())
            if not (error := np.max(np.abs(np.stack(answers) - expected)) / np.ptp(expected)) <= 1e-3:
                raise SystemExit(f"{name}: the answer is off by {error:.1e} of its range")
            *own, peer = race(runs, options.rounds).values()
            ratios = [f"{peer / each:.2f}" for each in own]
            speeds.append([name, *map(format_seconds, (*own, peer)), *ratios, f"{error:.0e}"])
            spent.append([name, *costs(path, inputs, settings)])
        if speeds:
            table(
                ["Network", "Tuned", "Default", "ONNX Runtime", "Tuned against it", "Default against it", "Error"],
                speeds,
            )
            table(["Network", "First compile", "From the code cache", "`tuner.load`", "ONNX Runtime"], spent)
        if "segmentation" in options.only:
            time_segmentation(options, settings)
        if "decoding" in options.only:
            time_decoding(options, settings)


if __name__ == "__main__":
    main()
