"""Resizes 500 photos of 500 sizes to 224x224, as a data loader does, beside Pillow and PyTorch.

Each contender runs in a fresh process. `ops.resize` runs twice: with an empty code cache, and then with the cache
that the first run left. Compilation is in the time of the first photo, also for `tuner.compile`.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

_PHOTOS = 500
_SIZE = (224, 224)
_CONTENDERS = {
    "`ops.resize`, empty cache": "ops",
    "`ops.resize`, later process": "ops",
    "`tuner.compile`": "compiled",
    "PyTorch": "PyTorch",
    "Pillow": "Pillow",
}


def contender(name: str, threads: int) -> tuple[Callable[[np.ndarray], Any], Callable[[Any], Any]]:
    """How it holds a photo, which is not timed, and how it resizes one."""
    if name in ("ops", "compiled"):
        from tuner import Spec, compile, ops

        def shrink(x: Any) -> Any:
            return ops.resize(x, _SIZE, axes=(0, 1), mode="linear", like="pillow")

        program = cache(lambda: compile(shrink, Spec((None, None, 3), "uint8")))
        return np.asarray, shrink if name == "ops" else lambda x: program()(x)
    if name == "Pillow":
        from PIL import Image

        return Image.fromarray, lambda image: image.resize(_SIZE, Image.Resampling.BILINEAR)
    import torch

    torch.set_num_threads(threads)
    return (
        lambda x: torch.from_numpy(x)[None].permute(0, 3, 1, 2),
        lambda x: torch.nn.functional.interpolate(x, _SIZE, mode="bilinear", antialias=True),
    )


def run(name: str, threads: int) -> dict[str, float]:
    hold, resize = contender(name, threads)
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, 2000 * 2000 * 3, np.uint8)
    seconds, peaks = [], []
    for height, width in rng.integers(300, 2001, (_PHOTOS, 2)):
        photo = hold(pixels[: height * width * 3].reshape(height, width, 3).copy())
        start = time.perf_counter()
        resize(photo)
        seconds.append(time.perf_counter() - start)
        peaks.append(
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1024)
        )
    return {
        "total": sum(seconds),
        "first": seconds[0],
        "others": sum(seconds[1:]),
        "growth": peaks[-1] - peaks[_PHOTOS // 2],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", choices=set(_CONTENDERS.values()), help="run one contender in this process, and print JSON"
    )
    options = parser.parse_args()
    if options.only:
        print(json.dumps(run(options.only, options.threads)))
        return
    results: dict[str, list[dict[str, float]]] = {label: [] for label in _CONTENDERS}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            environment = {**os.environ, "TUNER_CACHE": folder, "TUNER_THREADS": str(options.threads)}
            for label, name in _CONTENDERS.items():
                command = [sys.executable, __file__, "--only", name, "--threads", str(options.threads)]
                results[label].append(json.loads(subprocess.check_output(command, env=environment)))
    print("| Library | All 500 | The first | The others | Growth of peak memory over the last 250 |")
    print("| --- | --: | --: | --: | --: |")
    for name, runs in results.items():
        total, first, others, growth = (statistics.median(each[key] for each in runs) for key in runs[0])
        print(f"| {name} | {total:.2f} s | {first * 1e3:.0f} ms | {others:.2f} s | {growth:.1f} MB |")


if __name__ == "__main__":
    main()
