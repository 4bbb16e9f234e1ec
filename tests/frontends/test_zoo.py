"""Tiny versions of the zoo's models, from PyTorch's exporters and ONNX Runtime's tools, beside ONNX Runtime."""

import importlib.util
import os
import subprocess
import sys

import pytest

from support import ROOT, unavailable

TRANSFORMERS = ["detr", "rt-detr", "swin", "llama", "llama-opset23", "whisper-encoder", "whisper-decoder", "t5"]
OTHERS = ["detector", "lstm", "silero-vad", "piper", "minilm-float16", "minilm-optimised"]


@pytest.mark.slow
@pytest.mark.parametrize("names", [TRANSFORMERS[:3], TRANSFORMERS[3:], OTHERS], ids="+".join)
def test_tiny_models_agree_on_both_targets(names, opencl, tmp_path):
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "onnxscript"))):
        unavailable("the models are exported with the packages of the zoo extra, which are not installed")
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, ROOT / "scripts" / "benchmarks" / "zoo.py", "--tiny", "--rounds", "0", "--only"]
    # PoCL builds slowly, and open lengths multiply the kernels.
    sample, fixed = (names, []) if "TUNER_TEST_EFFORT" in os.environ else (names[::2], ["--fixed"])
    for chosen, options in ((names, []), (sample, ["--target", opencl, *fixed])):
        done = subprocess.run([*command, *chosen, *options], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr[-4000:]
        assert all(f"| {name} | yes |" in done.stdout for name in chosen)
