"""Ten models under `torch.compile`, with our backend and with Inductor's freezing. Their weights are random.

Each first result is timed in a process of its own, with empty caches. Inductor needs a C++ compiler.
Beside PyTorch's CPU build, install the models with `pip install --no-deps torchvision timm`.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from networks import admit_torchvision
from timing import log, race, table

from tuner.compiled.explanation import format_seconds

Built = tuple[torch.nn.Module, torch.Tensor]


def _vision(library: str, name: str, side: int = 224, **options: Any) -> Built:
    module = __import__(library)
    net = module.create_model(name) if library == "timm" else module.models.get_model(name, **options)
    for layer in (each for each in net.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        layer.momentum = 1.0
    net(torch.randn(4, 3, side, side))  # sets the statistics, without which the output hardly depends on the input
    return net, torch.randn(1, 3, side, side)


def _text(family: str, **settings: Any) -> Built:
    import transformers

    config = getattr(transformers, f"{family}Config")(use_cache=False, **settings)
    return getattr(transformers, f"{family}Model")(config), torch.randint(1000, (1, 128))


MODELS: dict[str, Callable[[], Built]] = {
    "resnet50": partial(_vision, "torchvision", "resnet50"),
    "mobilenet_v3_large": partial(_vision, "torchvision", "mobilenet_v3_large"),
    "lraspp": partial(_vision, "torchvision", "lraspp_mobilenet_v3_large", 512, weights_backbone=None),
    "efficientnet_b0": partial(_vision, "timm", "efficientnet_b0"),
    "convnext_tiny": partial(_vision, "timm", "convnext_tiny"),
    "vit_small": partial(_vision, "timm", "vit_small_patch16_224"),
    "swin_tiny": partial(_vision, "timm", "swin_tiny_patch4_window7_224"),
    "bert": partial(_text, "Bert"),
    "gpt2": partial(_text, "GPT2"),
    "llama": partial(
        _text,
        "Llama",
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=12,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
}


def _first(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else next(iter(result.values()))


def measure(name: str, backends: list[str], rounds: int) -> dict[str, Any]:
    admit_torchvision()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    warnings.filterwarnings("error", "tensor-tuner")  # a fallback
    net, x = MODELS[name]()
    expected, runs, first = _first(net.eval()(x)), {"eager": partial(net, x)}, {}
    torch.compile(lambda x: x + 1, backend="aot_eager")(x)  # neither side pays for importing PyTorch's compiler
    for backend in backends:
        options = {"freezing": True} if backend == "inductor" else None
        runs[backend], start = (
            partial(torch.compile(copy.deepcopy(net), backend=backend, options=options), x),
            time.perf_counter(),
        )
        error = (_first(runs[backend]()) - expected).abs().max() / (expected.max() - expected.min())
        first[backend] = time.perf_counter() - start
        if not error < 1e-3:
            raise ValueError(f"with {backend}, {name} is off by {error:.1e} of its output's range")
    return {"times": race(runs, rounds) if len(backends) > 1 else {}, "first": first[backends[0]]}


def in_new_process(name: str, backends: list[str], rounds: int, folder: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--only", name, "--rounds", str(rounds), "--here", *backends]
    caches = {"TUNER_CACHE": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    settings = {**os.environ, **caches, "TORCHINDUCTOR_FREEZING": "1"}
    return json.loads(subprocess.check_output(command, env=settings).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--here", nargs="+", metavar="BACKEND", help="measure the first model in this process")
    options, lines, ratios = parser.parse_args(), [], []
    if options.here:
        print(json.dumps(measure(options.only[0], options.here, options.rounds)))
        return
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            capture, theirs, ours = (
                in_new_process(name, backends, options.rounds, folder)
                for backends in (["aot_eager"], ["inductor"], ["tuner", "inductor"])
            )
        times, waits = ours["times"], [each["first"] for each in (ours, theirs, capture)]
        ratios.append((times["inductor"] / times["tuner"], waits[0] / waits[1], waits[2] / waits[1]))
        cells = [*map(format_seconds, (times["tuner"], times["inductor"], times["eager"])), f"{ratios[-1][0]:.2f}"]
        lines.append([name, *cells, *(f"{n:.1f} s" for n in waits[:2]), *(f"{n:.2f}" for n in ratios[-1][1:])])
        log(" ".join(lines[-1]))
    speed, *shares = (f"{statistics.geometric_mean(each):.2f}" for each in zip(*ratios, strict=True))
    head = ["Model", "Ours", "Inductor", "Eager", "Against Inductor", "Our first result", "Inductor's", "Share"]
    table([*head, "aot_eager's share"], [*lines, ["Geometric mean", "", "", "", speed, "", "", *shares]])


if __name__ == "__main__":
    main()
